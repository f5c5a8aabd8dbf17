//! `wait_for_cell` and `interrupt_cell`.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use takeback_policy::{Arguments, Outcome};
use takeback_session::Session;
use takeback_wire::Part;

use super::NoArguments;
use crate::code::check_size;
use crate::tools::long_cell::{self, Cells, LongCell, Origin};
use crate::tools::{Call, Reply, Seconds, cell_reply};

/// Under the limit of every known client, and over the time that an interrupted cell has to stop.
const DEFAULT_WAIT: Duration = Duration::from_secs(50);
const EVALUATION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize, JsonSchema)]
pub(super) struct Waiting {
    /// An expression to run first, in a copy of the cell's frame.
    #[serde(default)]
    evaluate: String,
    /// A new limit, from now.
    #[serde(default)]
    #[schemars(with = "f64", skip_serializing_if = "Option::is_none")]
    timeout: Option<Seconds>,
}

pub(super) async fn wait_for_cell(call: Call, waiting: Waiting) -> anyhow::Result<Reply> {
    check_size(&waiting.evaluate)?;
    let (session, deadline) = (&call.session, call.arrived + call.wait.unwrap_or(DEFAULT_WAIT));
    let Some(turn) = long_cell::turn(session, false, Some(deadline)).await else {
        let note = "An earlier call is still open, so nothing was done. Its reply has its output.";
        return Ok(cell_reply::running(Part::default()).with_notes(&[note.into()]));
    };
    let cell = match last_cell(session).await? {
        Ok(cell) => cell,
        Err(reply) => return Ok(reply),
    };
    // Other calls need not wait with this one.
    drop(turn);
    let value = act(&call, &cell, &waiting).await?;
    let reply = cell.next_reply(session, deadline).await;
    Ok(match value {
        Some(value) => cell_reply::with_value(reply, value),
        None => reply,
    })
}

pub(super) async fn interrupt_cell(call: Call, _: NoArguments) -> anyhow::Result<Reply> {
    let session = &call.session;
    let turn = long_cell::turn(session, false, None).await;
    let cell = match last_cell(session).await? {
        Ok(cell) => cell,
        Err(reply) => return Ok(reply),
    };
    drop(turn);
    let was_running = cell.is_running();
    if was_running {
        cell.execution.interrupt().await?;
    }
    let reply = cell.next_reply(session, tokio::time::Instant::now() + DEFAULT_WAIT).await;
    let note = (!was_running).then(|| "No cell was running, so none was interrupted.".to_owned());
    Ok(reply.with_notes(note.as_slice()))
}

/// Sets the new timeout and evaluates the expression, if the policy lets the cell's own tool do so.
async fn act(call: &Call, cell: &LongCell, waiting: &Waiting) -> anyhow::Result<Option<String>> {
    let evaluates = !waiting.evaluate.is_empty();
    let too_late = evaluates.then(|| "Not evaluated: the cell has ended.".to_owned());
    if !cell.is_running() || (!evaluates && waiting.timeout.is_none()) {
        return Ok(too_late);
    }
    let ticket = call.admit_as(&cell.origin.tool, as_calls(&cell.origin, waiting)).await?;
    // A person may have taken long to approve.
    if !cell.is_running() {
        ticket.finish(Outcome::NotRun);
        return Ok(too_late);
    }
    let acting = async {
        if let Some(Seconds(timeout)) = waiting.timeout {
            cell.execution.set_timeout(timeout).await?;
        }
        if !evaluates {
            return anyhow::Ok((None, false));
        }
        if cell.execution.job().is_none() {
            return Ok((Some("Not evaluated: no cell is running in the sandbox.".into()), true));
        }
        let evaluation = call.session.evaluate(&waiting.evaluate, EVALUATION_TIMEOUT).await?;
        Ok((Some(evaluation.text), evaluation.is_error))
    };
    let acted = acting.await;
    ticket.finish(if matches!(acted, Ok((_, false))) { Outcome::Ok } else { Outcome::Error });
    Ok(acted?.0)
}

/// The arguments with which the cell's own tool would have done the same, for the policy to judge.
fn as_calls(origin: &Origin, Waiting { evaluate, timeout }: &Waiting) -> Vec<Arguments> {
    let mut extended = origin.arguments.clone();
    extended.extend(timeout.map(|timeout| ("timeout".to_owned(), serde_json::json!(timeout))));
    let mut evaluated = extended.clone();
    evaluated.insert("code".to_owned(), evaluate.as_str().into());
    // That is what the notebook tools call their code.
    evaluated.entry("content").and_modify(|content| *content = evaluate.as_str().into());
    let calls = [(!evaluate.is_empty()).then_some(evaluated), timeout.map(|_| extended)];
    calls.into_iter().flatten().collect()
}

/// The inner error is the reply, where this server has no cell to follow.
async fn last_cell(session: &Session) -> anyhow::Result<Result<Arc<LongCell>, Reply>> {
    let last = Cells::of(session).last(session).await;
    let text = match last {
        Some(cell) if cell.is_running() || !cell.is_collected() => return Ok(Ok(cell)),
        last => match (session.cell_before_resume().await?, last) {
            (Some(text), _) => text,
            (None, Some(cell)) => return Ok(Ok(cell)),
            (None, None) => "No cell is running, and none has run in this session.".to_owned(),
        },
    };
    Ok(Err(cell_reply::structured(Reply::text(text))))
}
