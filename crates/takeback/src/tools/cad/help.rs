//! `health_check`, `repair_hints`, `workflow_hints` and `version`.

use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use takeback_render::{Scene, View};

use super::hints;
use super::job::{COPY, Job};
use super::render::{Format, draw};
use super::scene_cache::Meshed;
use crate::tools::Reply;
use crate::tools::core::NoArguments;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Repair {
    error_text: String,
}

pub(super) async fn health_check(job: Job, _: NoArguments) -> anyhow::Result<Reply> {
    let trials = [
        ("render_png", try_render(&job, &[Format::Png]).await),
        ("render_svg", try_render(&job, &[Format::Svg]).await),
        ("export_step", job.ask(COPY, "export.sample_size", json!({"format": "step"})).await),
        ("export_stl", job.ask(COPY, "export.sample_size", json!({"format": "stl"})).await),
    ];
    let ok = trials.iter().all(|(_, result)| result.is_ok());
    let entries = trials.into_iter().map(|(name, result)| match result {
        Ok(bytes) => (name.to_owned(), json!({"ok": true, "bytes": bytes})),
        Err(error) => (name.to_owned(), json!({"ok": false, "error": format!("{error:#}")})),
    });
    Ok(Reply::json(&entries.chain([("ok".to_owned(), ok.into())]).collect::<Map<_, Value>>()))
}

pub(super) async fn repair_hints(_: Job, Repair { error_text }: Repair) -> anyhow::Result<Reply> {
    let hints = Some(hints::matching(&error_text)).filter(|hints| !hints.is_empty());
    Ok(Reply::json(&json!({"hints": hints.unwrap_or(vec![hints::NO_MATCH])})))
}

pub(super) async fn workflow_hints(_: Job, _: NoArguments) -> anyhow::Result<Reply> {
    Ok(Reply::text(hints::WORKFLOW))
}

pub(super) async fn version(_: Job, _: NoArguments) -> anyhow::Result<Reply> {
    Ok(Reply::text(env!("CARGO_PKG_VERSION")))
}

async fn try_render(job: &Job, format: &'static [Format; 1]) -> anyhow::Result<usize> {
    let (faults, bytes) = job.fetch(COPY, "scene.sample", json!({})).await?;
    let scene = tokio::task::spawn_blocking(move || Scene::read(&bytes)).await??;
    let deadline = Instant::now() + job.timeout.0;
    let pictures =
        draw(Arc::new(Meshed { scene, faults }), View::default(), Vec::new(), format, deadline)
            .await?;
    Ok(pictures.iter().map(Vec::len).sum())
}
