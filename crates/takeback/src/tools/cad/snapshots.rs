//! The core's tools for snapshots and state, with geometry added to their replies.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use takeback_wire::{Place, Point, Reason};

use super::choice::choose;
use super::difference::{self, Geometry};
use super::job::{Job, LOOK, STEP};
use crate::tools::Reply;
use crate::tools::core::snapshots::{self, Name, point};
use crate::tools::core::{NoArguments, look};

/// What `from build123d import *` brings is not the user's.
const HIDDEN_MODULES: [&str; 1] = ["build123d"];

#[derive(Deserialize, JsonSchema)]
pub(super) struct Restore {
    name: String,
    /// all, or geometry to leave the variables as they are.
    #[serde(default = "all")]
    scope: String,
    /// Take back files in /app too.
    #[serde(default)]
    files: bool,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Diff {
    pub snapshot_a: String,
    /// Empty: the live state.
    #[serde(default)]
    pub snapshot_b: String,
    /// text or json.
    #[serde(default = "text")]
    pub format: String,
}

pub(super) async fn reset(job: Job, arguments: NoArguments) -> anyhow::Result<Reply> {
    snapshots::reset(job.call, arguments).await
}

pub(super) async fn save_snapshot(job: Job, Name { name }: Name) -> anyhow::Result<Reply> {
    let saved = job.call.session.save(&name).await?;
    let replaced = if saved.replaced { " It replaces the earlier one." } else { "" };
    Ok(Reply::text(format!(
        "Snapshot '{name}' saved. Geometry captured: {}.{replaced}",
        items(&job).await?
    )))
}

pub(super) async fn restore_snapshot(
    job: Job,
    Restore { name, scope, files }: Restore,
) -> anyhow::Result<Reply> {
    let everything = choose("scope", &scope, &[("all", true), ("geometry", false)])?;
    anyhow::ensure!(everything || !files, "`files` needs scope=\"all\".");
    let snapshot = Point::Named(name.clone());
    let restoring = async {
        if everything {
            return Ok(job.call.session.restore_with(snapshot, files).await?.to_string());
        }
        let packed: String = job.ask(Place::Look(snapshot), "model.pack", json!({})).await?;
        job.ask::<()>(STEP, "script.restore_geometry", json!({"snapshot": name, "packed": packed}))
            .await?;
        anyhow::Ok("Variables are as they were.".to_owned())
    };
    match restoring.await {
        Ok(rest) => Ok(Reply::text(format!(
            "Snapshot '{name}' restored. Active geometry: {}.\n{rest}",
            items(&job).await?
        ))),
        Err(error) => missing_snapshot(error),
    }
}

pub(super) async fn diff_snapshot(job: Job, diff: Diff) -> anyhow::Result<Reply> {
    compare_states(&job, diff).await.or_else(missing_snapshot)
}

pub(super) async fn session_state(job: Job, _: NoArguments) -> anyhow::Result<Reply> {
    let mut state = look::state(&job.call, &HIDDEN_MODULES, job.timeout).await?;
    match job.ask::<Overview>(LOOK, "model.overview", json!({})).await {
        Ok(Overview { current_shape, objects, variables }) => {
            (state["current_shape"], state["objects"]) = (current_shape, objects);
            let listed = state["variables"].as_object_mut().into_iter().flatten();
            listed.for_each(|(name, facts)| *facts = variables.get(name).unwrap_or(facts).clone());
        }
        // The rest is still worth having.
        Err(error) => state["geometry_error"] = format!("{error:#}").into(),
    }
    Ok(Reply::json(&state))
}

pub(super) fn text() -> String {
    "text".to_owned()
}

#[derive(Deserialize)]
struct Overview {
    current_shape: Value,
    objects: Value,
    /// Those that hold shapes.
    variables: Map<String, Value>,
}

async fn compare_states(
    job: &Job,
    Diff { snapshot_a, snapshot_b, format }: Diff,
) -> anyhow::Result<Reply> {
    let format =
        choose("format", &format, &[("text", look::Format::Text), ("json", look::Format::Json)])?;
    let (old, new) = (geometry(job, &snapshot_a).await?, geometry(job, &snapshot_b).await?);
    let diff = look::Diff { snapshot_a, snapshot_b, format, timeout: job.timeout };
    let variables = diff.of_variables(&job.call, &HIDDEN_MODULES).await?;
    let [a, b] = diff.labels();
    if format == look::Format::Json {
        let mut reply = json!({"a": old, "b": new, "variables": variables});
        (reply["a"]["label"], reply["b"]["label"]) = (a.into(), b.into());
        return Ok(Reply::json(&reply));
    }
    let mut lines = vec![format!("diff: {a} → {b}")];
    lines.extend(difference::lines(&old, &new));
    lines.push("variables:".to_owned());
    lines.extend(look::variable_lines(&variables).lines().map(|line| format!("  {line}")));
    Ok(Reply::text(lines.join("\n")))
}

async fn geometry(job: &Job, snapshot: &str) -> anyhow::Result<Geometry> {
    match job.trouble().await? {
        Some(_) => Ok(Geometry::default()),
        None => {
            job.ask(Place::Look(point(snapshot)), "model.describe", json!({"placed": true})).await
        }
    }
}

async fn items(job: &Job) -> anyhow::Result<String> {
    let names: Vec<String> = match job.trouble().await? {
        Some(_) => Vec::new(),
        None => job.ask(Place::Live, "model.names", json!({})).await?,
    };
    Ok(if names.is_empty() { "none".to_owned() } else { names.join(", ") })
}

/// Clients of build123d-mcp expect this one as plain text, without `isError`.
fn missing_snapshot(error: anyhow::Error) -> anyhow::Result<Reply> {
    match error.downcast_ref().and_then(takeback_session::Error::reason) {
        Some(Reason::UnknownSnapshot) => Ok(Reply::text(format!("Error: {error}"))),
        _ => Err(error),
    }
}

fn all() -> String {
    "all".to_owned()
}
