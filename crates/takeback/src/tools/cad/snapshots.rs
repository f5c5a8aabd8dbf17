//! The core's tools for snapshots and state, with geometry added to their replies.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use takeback_session::Reason;
use takeback_wire::Point;

use super::call::CadCall;
use super::choice::choose;
use crate::tools::core::snapshots::{self, Name, point};
use crate::tools::core::{NoArguments, look};
use crate::tools::{Reply, Seconds};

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

pub(super) async fn reset(cad: CadCall, arguments: NoArguments) -> anyhow::Result<Reply> {
    snapshots::reset(cad.call, arguments).await
}

pub(super) async fn save_snapshot(cad: CadCall, Name { name }: Name) -> anyhow::Result<Reply> {
    let saved = cad.call.session.save(&name).await?;
    let replaced = if saved.replaced { " It replaces the earlier one." } else { "" };
    Ok(Reply::text(format!(
        "Snapshot '{name}' saved. Geometry captured: {}.{replaced}",
        items(&cad).await?
    )))
}

pub(super) async fn restore_snapshot(
    cad: CadCall,
    Restore { name, scope, files }: Restore,
) -> anyhow::Result<Reply> {
    let everything = choose("scope", &scope, &[("all", true), ("geometry", false)])?;
    anyhow::ensure!(everything || !files, "`files` needs scope=\"all\".");
    let snapshot = Point::Named(name.clone());
    let restoring = async {
        if everything {
            return Ok(cad.call.session.restore_with(snapshot, files).await?.to_string());
        }
        cad.model.restore_geometry(&name).await?;
        anyhow::Ok("Variables are as they were.".to_owned())
    };
    match restoring.await {
        Ok(rest) => Ok(Reply::text(format!(
            "Snapshot '{name}' restored. Active geometry: {}.\n{rest}",
            items(&cad).await?
        ))),
        Err(error) => missing_snapshot(error),
    }
}

pub(super) async fn diff_snapshot(cad: CadCall, diff: Diff) -> anyhow::Result<Reply> {
    compare_states(&cad, diff).await.or_else(missing_snapshot)
}

pub(super) async fn session_state(cad: CadCall, _: NoArguments) -> anyhow::Result<Reply> {
    let mut state = look::state(&cad.call, &HIDDEN_MODULES, Seconds(cad.model.timeout)).await?;
    let notes = cad.model.add_overview(&mut state).await.unwrap_or_else(|error| {
        // The rest is still worth having.
        state["geometry_error"] = format!("{error:#}").into();
        Vec::new()
    });
    Ok(Reply::json(&state).with_notes(&notes))
}

pub(super) fn text() -> String {
    "text".to_owned()
}

async fn compare_states(
    cad: &CadCall,
    Diff { snapshot_a, snapshot_b, format }: Diff,
) -> anyhow::Result<Reply> {
    let format =
        choose("format", &format, &[("text", look::Format::Text), ("json", look::Format::Json)])?;
    let old = cad.model.geometry(point(&snapshot_a)).await?;
    let new = cad.model.geometry(point(&snapshot_b)).await?;
    let diff = look::Diff { snapshot_a, snapshot_b, format, timeout: Seconds(cad.model.timeout) };
    let variables = diff.of_variables(&cad.call, &HIDDEN_MODULES).await?;
    let [a, b] = diff.labels();
    if format == look::Format::Json {
        let mut reply = json!({"a": old, "b": new, "variables": variables});
        (reply["a"]["label"], reply["b"]["label"]) = (a.into(), b.into());
        return Ok(Reply::json(&reply));
    }
    let mut lines = vec![format!("diff: {a} → {b}")];
    lines.extend(old.changes_to(&new));
    lines.push("variables:".to_owned());
    lines.extend(look::variable_lines(&variables).lines().map(|line| format!("  {line}")));
    Ok(Reply::text(lines.join("\n")))
}

async fn items(cad: &CadCall) -> anyhow::Result<String> {
    let names = cad.model.names().await?;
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
