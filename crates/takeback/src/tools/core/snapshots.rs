//! `reset`, `undo`, and saving, restoring and deleting named snapshots.

use schemars::JsonSchema;
use serde::Deserialize;
use takeback_session::wording;
use takeback_wire::Point;

use super::NoArguments;
use super::saved::with_hint_for_snapshot;
use crate::tools::{Call, Reply};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Undo {
    #[serde(default = "one")]
    steps: usize,
    /// Take back files in /app too. With steps=0: those that the last crash or restore left.
    #[serde(default)]
    files: bool,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Restore {
    pub name: String,
    /// Take back files in /app too.
    #[serde(default)]
    pub files: bool,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Name {
    pub name: String,
}

pub(crate) async fn reset(call: Call, _: NoArguments) -> anyhow::Result<Reply> {
    call.session.restore(Point::CleanStart).await?;
    Ok(Reply::text("Session reset."))
}

pub(crate) async fn undo(call: Call, Undo { steps, files }: Undo) -> anyhow::Result<Reply> {
    let restored = call.session.undo(steps, files).await?;
    Ok(Reply::text(match steps {
        0 => restored.to_string(),
        1 => format!("Took back 1 step. {restored}"),
        _ => format!("Took back {steps} steps. {restored}"),
    }))
}

pub(crate) async fn save_snapshot(call: Call, Name { name }: Name) -> anyhow::Result<Reply> {
    Ok(Reply::text(wording::saved(&name, &call.session.save(&name).await?)))
}

pub(crate) async fn restore_snapshot(
    call: Call,
    Restore { name, files }: Restore,
) -> anyhow::Result<Reply> {
    let restored = call.session.restore_with(Point::Named(name.clone()), files);
    let restored = with_hint_for_snapshot(&call, &name, restored).await?;
    Ok(Reply::text(format!("Snapshot '{name}' restored. {restored}")))
}

pub(crate) async fn delete_snapshot(call: Call, Name { name }: Name) -> anyhow::Result<Reply> {
    call.session.delete(&name).await?;
    Ok(Reply::text(format!("Snapshot '{name}' deleted.")))
}

/// An empty name is the live state.
pub(crate) fn point(name: &str) -> Point {
    if name.is_empty() { Point::Present } else { Point::Named(name.to_owned()) }
}

fn one() -> usize {
    1
}
