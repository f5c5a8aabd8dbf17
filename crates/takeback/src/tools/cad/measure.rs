//! The tools that measure and compare shapes.

use anyhow::ensure;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::choice::{choose, choose_word};
use super::job::{COPY, Job, LOOK};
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
    job: Job,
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
    job.report(
        LOOK,
        "measure.measure",
        json!({"query": query, "name": object_name, "other": object_name2}),
    )
    .await
}

pub(super) async fn list_objects(job: Job, _: NoArguments) -> anyhow::Result<Reply> {
    let objects: Vec<Value> = job.ask(LOOK, "model.list_objects", json!({})).await?;
    if objects.is_empty() {
        return Ok(Reply::text(
            "No named objects in session. Use show(shape, name) to register shapes.",
        ));
    }
    Ok(Reply::json(&objects))
}

pub(super) async fn validate(job: Job, Object { object_name }: Object) -> anyhow::Result<Reply> {
    job.report(COPY, "features.validate", json!({"name": object_name})).await
}

pub(super) async fn find_holes(job: Job, Object { object_name }: Object) -> anyhow::Result<Reply> {
    job.report(LOOK, "holes.find_holes", json!({"name": object_name})).await
}

pub(super) async fn cross_sections(
    job: Job,
    Sections { object_name, axis, num_slices }: Sections,
) -> anyhow::Result<Reply> {
    let axis = choose("axis", &axis, &[("X", 0), ("Y", 1), ("Z", 2)])?;
    ensure!(
        (1..=MAX_SLICES).contains(&num_slices),
        "Wrong argument `num_slices`: expected 1 to {MAX_SLICES}."
    );
    job.report(
        LOOK,
        "features.cross_sections",
        json!({"name": object_name, "axis": axis, "count": num_slices}),
    )
    .await
}

pub(super) async fn interference(job: Job, pair: Pair) -> anyhow::Result<Reply> {
    pair.report(&job, "measure.interference").await
}

pub(super) async fn shape_compare(job: Job, pair: Pair) -> anyhow::Result<Reply> {
    pair.report(&job, "measure.compare").await
}

pub(super) async fn compare(
    job: Job,
    Compare { a, b, kind, format }: Compare,
) -> anyhow::Result<Reply> {
    let kinds =
        [("shape", Some("measure.compare")), ("fit", Some("measure.fit")), ("snapshot", None)];
    match choose("kind", &kind, &kinds)? {
        Some(function) => Pair { object_a: a, object_b: b }.report(&job, function).await,
        None => snapshots::diff_snapshot(job, Diff { snapshot_a: a, snapshot_b: b, format }).await,
    }
}

impl Pair {
    async fn report(&self, job: &Job, function: &str) -> anyhow::Result<Reply> {
        job.report(LOOK, function, json!({"first": self.object_a, "second": self.object_b})).await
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
