//! `session_state`, `diff_snapshot` and `last_error`. Each runs in a throw-away copy.

use std::fmt::Write;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use takeback_session::{Error, file_name, no_history};
use takeback_wire::{self as wire, Difference, FileChanges, Place, Point};

use super::snapshots::point;
use crate::tools::long_cell::Cells;
use crate::tools::{Call, Reply, Seconds, cell_reply};

const MAX_DIFF_LINES: usize = 200;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct State {
    #[serde(default = "Seconds::of::<10>")]
    pub timeout: Seconds,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Diff {
    pub snapshot_a: String,
    /// Empty: the live state.
    #[serde(default)]
    pub snapshot_b: String,
    #[serde(default)]
    pub format: Format,
    #[serde(default = "Seconds::of::<120>")]
    pub timeout: Seconds,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    #[default]
    #[serde(alias = "TEXT", alias = "Text")]
    Text,
    #[serde(alias = "JSON", alias = "Json")]
    Json,
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct LastError {
    /// An expression to run in the failing frame. It changes nothing.
    #[serde(default)]
    evaluate: String,
    #[serde(default = "Seconds::of::<30>")]
    timeout: Seconds,
}

pub(crate) async fn session_state(call: Call, State { timeout }: State) -> anyhow::Result<Reply> {
    Ok(Reply::json(&state(&call, &[], timeout).await?))
}

pub(crate) async fn diff_snapshot(call: Call, diff: Diff) -> anyhow::Result<Reply> {
    let difference = diff.of_variables(&call, &[]).await?;
    let [a, b] = diff.labels();
    Ok(match diff.format {
        Format::Text => Reply::text(format!("diff: {a} → {b}\n{}", variable_lines(&difference))),
        Format::Json => Reply::json(
            &json!({"a": {"label": a}, "b": {"label": b}, "variables": difference, "files": file_json(&difference.files)}),
        ),
    })
}

pub(crate) async fn last_error(
    call: Call,
    LastError { evaluate, timeout }: LastError,
) -> anyhow::Result<Reply> {
    Ok(Reply::json(&call.session.last_error(&evaluate, timeout.0).await?))
}

/// The reply of `session_state`, less what `from module import *` brought from `hide_from`.
pub(crate) async fn state(
    call: &Call,
    hide_from: &[&str],
    timeout: Seconds,
) -> anyhow::Result<Value> {
    let (function, arguments) = ("variables.overview".to_owned(), json!({"hide_from": hide_from}));
    let look =
        wire::Call { function, arguments, timeout: timeout.0, place: Place::Look(Point::Present) };
    let running = Cells::of(&call.session).running();
    let variables = match call.session.call(look).await {
        // Without snapshots there is no state before a running cell to look at.
        Err(Error::Refused(refusal)) if running.is_some() => Err(refusal),
        called => called?.0.into_value(),
    };
    let mut state = match variables {
        Ok(variables) if variables.is_object() => variables,
        // The rest is still worth having when a `__repr__` hangs.
        other => {
            json!({"variables": {}, "variables_error": other.err().map(|refusal| refusal.message)})
        }
    };
    let history = call.session.history(true).await?;
    state["snapshots"] = json!(history.snapshots);
    state["session"] = json!(call.session.handle());
    state["sessions"] = json!(call.sessions.all_handles(&call.session).await?);
    state["saved"] = super::saved::listing(call).await;
    state["memory"] =
        json!({"used_bytes": history.memory_bytes, "limit_bytes": history.memory_limit_bytes});
    state["undo_steps"] = json!(history.undo_steps);
    state["state"] = json!(takeback_session::wording::label(history.label));
    state["running"] = Value::Null;
    if let Some(cell) = running.filter(|cell| cell.is_running()) {
        let status = cell.execution.status().await;
        state["running"] = json!({
            "cell": status.number,
            "seconds": cell_reply::seconds(status.elapsed),
            "seconds_left": status.left.map(cell_reply::seconds),
        });
    }
    state["workspace"] =
        json!(call.session.host_workspace().await?.map(|folder| folder.display().to_string()));
    Ok(state)
}

impl Diff {
    pub(crate) fn labels(&self) -> [&str; 2] {
        [&self.snapshot_a, &self.snapshot_b]
            .map(|name| if name.is_empty() { "current" } else { name })
    }

    pub(crate) async fn of_variables(
        &self,
        call: &Call,
        hide_from: &[&str],
    ) -> anyhow::Result<Difference> {
        let hide_from = hide_from.iter().map(ToString::to_string).collect();
        Ok(call
            .session
            .diff(point(&self.snapshot_a), point(&self.snapshot_b), hide_from, self.timeout.0)
            .await?)
    }
}

pub(crate) fn variable_lines(difference: &Difference) -> String {
    let kinds = [('~', &difference.changed), ('+', &difference.added), ('-', &difference.removed)];
    let all: Vec<_> =
        kinds.iter().flat_map(|(sign, lines)| lines.iter().map(move |line| (sign, line))).collect();
    let mut text = String::new();
    for (sign, (name, line)) in all.iter().take(MAX_DIFF_LINES) {
        let _ = writeln!(text, "{sign} {name}: {}", line.replace('\n', " "));
    }
    if all.len() > MAX_DIFF_LINES {
        let _ = writeln!(text, "… and {} more", all.len() - MAX_DIFF_LINES);
    }
    text + &format!("{} unchanged", difference.unchanged) + &file_lines(&difference.files)
}

fn file_json(files: &FileChanges) -> Value {
    let mut value = json!(files);
    if let Some(cause) = &files.unknown {
        value["unknown"] = no_history(cause).into();
    }
    value
}

fn file_lines(files: &FileChanges) -> String {
    let kinds = [('~', &files.changed), ('+', &files.added), ('-', &files.removed)];
    let lines = kinds.iter().flat_map(|(sign, names)| {
        names.iter().map(move |name| format!("\n{sign} {}", file_name(name)))
    });
    match (lines.collect::<String>(), files.unknown.as_ref().map(no_history)) {
        (_, Some(cause)) => format!("\nfiles: not known, as there is no history of them ({cause})"),
        (lines, None) if lines.is_empty() => lines,
        (lines, None) if files.more == 0 => format!("\nfiles:{lines}"),
        (lines, None) => format!("\nfiles:{lines}\n… and {} more", files.more),
    }
}
