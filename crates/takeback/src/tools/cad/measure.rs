//! The tools that measure and compare shapes.

use anyhow::ensure;
use schemars::JsonSchema;
use serde::Deserialize;
use takeback_cad::Comparison;

use super::call::{CadCall, json_reply};
use super::choice::{choose, choose_word};
use super::snapshots::{self, Diff};
use crate::tools::Reply;
use crate::tools::core::NoArguments;

const MAX_SLICES: i64 = 1000;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Measure {
    /// bounding_box, volume, area, min_wall_thickness, clearance, topology or summary.
    #[serde(default = "bounding_box")]
    query: String,
    /// Empty: the current shape.
    #[serde(default)]
    object_name: String,
    /// The other object, for clearance.
    #[serde(default)]
    object_name2: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Object {
    /// Empty: the current shape.
    #[serde(default)]
    object_name: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Pair {
    object_a: String,
    object_b: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Sections {
    /// Empty: the current shape.
    #[serde(default)]
    object_name: String,
    /// X, Y or Z.
    #[serde(default = "z")]
    axis: String,
    #[serde(default = "ten")]
    num_slices: i64,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Compare {
    a: String,
    /// For a snapshot, empty is the live state.
    #[serde(default)]
    b: String,
    /// shape, fit (clearance and overlap) or snapshot.
    #[serde(default = "shape")]
    kind: String,
    /// For a snapshot: text or json.
    #[serde(default = "snapshots::text")]
    format: String,
}

pub(super) async fn measure(
    cad: CadCall,
    Measure { query, object_name, object_name2 }: Measure,
) -> anyhow::Result<Reply> {
    let queries = [
        "bounding_box",
        "volume",
        "area",
        "min_wall_thickness",
        "clearance",
        "topology",
        "summary",
    ];
    let query = choose_word("query", &query, queries)?;
    cad.model.measure(query, &object_name, &object_name2).await.map(json_reply)
}

pub(super) async fn list_objects(cad: CadCall, _: NoArguments) -> anyhow::Result<Reply> {
    let objects = cad.model.list_objects().await?;
    if objects.value.is_empty() {
        return Ok(Reply::text(
            "No named objects in session. Use show(shape, name) to register shapes.",
        ));
    }
    Ok(json_reply(objects))
}

pub(super) async fn validate(
    cad: CadCall,
    Object { object_name }: Object,
) -> anyhow::Result<Reply> {
    cad.model.validate(&object_name).await.map(json_reply)
}

pub(super) async fn find_holes(
    cad: CadCall,
    Object { object_name }: Object,
) -> anyhow::Result<Reply> {
    cad.model.find_holes(&object_name).await.map(json_reply)
}

pub(super) async fn cross_sections(
    cad: CadCall,
    Sections { object_name, axis, num_slices }: Sections,
) -> anyhow::Result<Reply> {
    let axis = choose("axis", &axis, &[("X", 0), ("Y", 1), ("Z", 2)])?;
    ensure!(
        (1..=MAX_SLICES).contains(&num_slices),
        "Wrong argument `num_slices`: expected 1 to {MAX_SLICES}."
    );
    cad.model.cross_sections(&object_name, axis, num_slices).await.map(json_reply)
}

pub(super) async fn interference(cad: CadCall, pair: Pair) -> anyhow::Result<Reply> {
    cad.model
        .compare(Comparison::Interference, &pair.object_a, &pair.object_b)
        .await
        .map(json_reply)
}

pub(super) async fn shape_compare(cad: CadCall, pair: Pair) -> anyhow::Result<Reply> {
    cad.model.compare(Comparison::Shape, &pair.object_a, &pair.object_b).await.map(json_reply)
}

pub(super) async fn compare(
    cad: CadCall,
    Compare { a, b, kind, format }: Compare,
) -> anyhow::Result<Reply> {
    let kinds =
        [("shape", Some(Comparison::Shape)), ("fit", Some(Comparison::Fit)), ("snapshot", None)];
    match choose("kind", &kind, &kinds)? {
        Some(kind) => cad.model.compare(kind, &a, &b).await.map(json_reply),
        None => snapshots::diff_snapshot(cad, Diff { snapshot_a: a, snapshot_b: b, format }).await,
    }
}

fn bounding_box() -> String {
    "bounding_box".to_owned()
}

fn shape() -> String {
    "shape".to_owned()
}

fn z() -> String {
    "Z".to_owned()
}

fn ten() -> i64 {
    10
}
