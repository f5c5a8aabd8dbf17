//! Runs a cell in a session, and tells what happens as Jupyter's events.

use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use takeback_notebook::{Bundle, Event};
use takeback_session::{Error, Interrupter, Outcome, Result, Session};
use takeback_wire::{Cell, Output};

use super::checkpoints::CellKeys;
use crate::magic::Magic;

/// `started` is called once the cell has been sent, with the means to interrupt it.
pub(crate) async fn run(
    session: &Session,
    cell: Cell,
    step: Option<CellKeys>,
    started: impl FnOnce(Interrupter),
    mut emit: impl FnMut(Event),
) -> Result<Outcome> {
    let step = match step {
        Some(step) if step.starts_at(&session.history(false).await?) => Some(step),
        _ => None,
    };
    let (code, began) = (cell.code.clone(), Instant::now());
    let mut running = session.start(cell).await?;
    started(running.interrupter());
    let outcome = loop {
        match running.next().await? {
            takeback_session::Event::Running { number } => emit(Event::ExecuteInput {
                code: code.clone(),
                execution_count: Some(number.into()),
            }),
            takeback_session::Event::Output(output) => emit(event_of(output)),
            takeback_session::Event::Answer(outcome) => break outcome,
        }
    };
    drop(running);
    if let Some(failure) = &outcome.failure {
        let restored = outcome.restored.iter().map(ToString::to_string);
        let traceback = failure.to_string().lines().map(Into::into).chain(restored).collect();
        emit(Event::Error {
            ename: failure.error.name.clone(),
            evalue: failure.error.message.clone(),
            traceback,
        });
    } else if let Some(step) = step {
        session.mark(&step.after, began.elapsed()).await?;
    }
    Ok(outcome)
}

/// Runs the magic that `code` holds, and says what went wrong with it, if anything did.
pub(crate) async fn run_magic(
    session: &Session,
    code: &str,
    magic: &Magic,
    step: Option<CellKeys>,
    mut emit: impl FnMut(Event),
) -> Result<Option<String>> {
    let history = session.history(false).await?;
    let execution_count = Some(u64::from(history.cells) + 1);
    emit(Event::ExecuteInput { code: code.into(), execution_count });
    let text = match magic.run(session).await {
        Err(Error::Refused(refusal)) => {
            emit(Event::failure("UsageError", &refusal.to_string()));
            return Ok(Some(format!("UsageError: {refusal}")));
        }
        result => result?,
    };
    emit(Event::Stream { name: "stdout".into(), text: text + "\n" });
    if let Some(step) = step.filter(|step| step.starts_at(&history)) {
        session.mark(&step.after, Duration::ZERO).await?;
    }
    Ok(None)
}

/// The failure without its traceback, and the state that the session is now in.
pub(crate) fn what_went_wrong(outcome: &Outcome) -> Option<String> {
    let failure = outcome.failure.as_ref()?;
    let raised = || format!("{}: {}", failure.error.name, failure.error.message);
    let summary = failure.summary.clone().unwrap_or_else(raised);
    Some(match &outcome.restored {
        Some(restored) => format!("{summary}\n{restored}"),
        None => summary,
    })
}

fn event_of(output: Output) -> Event {
    let bundle = |data, metadata, display_id: Option<String>| {
        let transient: Map<_, _> =
            display_id.map(|id| ("display_id".to_owned(), Value::from(id))).into_iter().collect();
        Bundle { data, metadata, transient }
    };
    match output {
        Output::Stream { stderr, text } => {
            Event::Stream { name: if stderr { "stderr" } else { "stdout" }.into(), text }
        }
        Output::Result { data, metadata, execution_count } => Event::ExecuteResult {
            execution_count: execution_count.map(Into::into),
            bundle: bundle(data, metadata, None),
        },
        Output::Display { data, metadata, display_id } => {
            Event::DisplayData(bundle(data, metadata, display_id))
        }
        Output::Update { data, metadata, display_id } => {
            Event::UpdateDisplayData(bundle(data, metadata, display_id))
        }
        Output::Clear { wait } => Event::ClearOutput { wait },
    }
}
