//! Starts a job in a branch, and reads its log into a reply.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::de::DeserializeOwned;
use takeback_sandbox::Report;
use takeback_wire::{self as wire, JobId, Operation, Output, Request};
use tokio::sync::Notify;

use crate::branch::Branch;
use crate::changes::Change;
use crate::error::{Error, Result};
use crate::exchange::Exchange;
use crate::execution::Execution;
use crate::wording::note::note;
use crate::wording::outcome::Outcome;

/// A job whose answer has not come yet. Dropping this cancels it, unless it is a cell that runs on.
pub struct Running {
    exchange: Exchange,
    job: JobId,
    branch: Arc<Branch>,
    report: Report,
    interrupter: Interrupter,
    /// Set if it is the cell of a call that may reply before it ends.
    execution: Option<Arc<Execution>>,
    is_answered: bool,
    change: Option<Change>,
}

pub enum Event<T = Outcome> {
    /// The cell's turn has come, and this is the number that it will get.
    Running {
        number: u32,
    },
    Output(Output),
    Answer(T),
}

/// Stops a running cell as Jupyter's button does: its effects stay, if it stops within a second.
#[derive(Clone, Default)]
pub struct Interrupter(Arc<Notify>);

impl Running {
    pub fn interrupter(&self) -> Interrupter {
        self.interrupter.clone()
    }

    /// Not safe to cancel and call again.
    pub async fn next(&mut self) -> Result<Event> {
        Ok(match self.event().await?.0 {
            Event::Running { number } => Event::Running { number },
            Event::Output(output) => Event::Output(output),
            Event::Answer(outcome) => Event::Answer(self.word(outcome)),
        })
    }

    pub(crate) async fn start(
        mut exchange: Exchange,
        branch: Arc<Branch>,
        operation: Operation,
        report: Report,
        execution: Option<Arc<Execution>>,
    ) -> Result<Self> {
        let job = exchange.sandbox.new_job_id();
        let change = exchange.sandbox.changes.begin(&operation);
        exchange.queue(&Request::Start { job, branch: branch.number, operation })?;
        let mut running = Self::watching(exchange, branch, job, report, None);
        running.change = change;
        running.exchange.ask(&Request::Watch { job, cursor: 0 }).await?;
        if let Some(execution) = &execution {
            execution.add(job).await?;
        }
        running.execution = execution;
        Ok(running)
    }

    pub(crate) fn watching(
        exchange: Exchange,
        branch: Arc<Branch>,
        job: JobId,
        report: Report,
        execution: Option<Arc<Execution>>,
    ) -> Self {
        let interrupter = Interrupter::default();
        Self {
            exchange,
            job,
            branch,
            report,
            interrupter,
            execution,
            is_answered: false,
            change: None,
        }
    }

    pub(crate) async fn outcome(mut self) -> Result<(Outcome, Vec<u8>)> {
        let (outcome, blob) = self.answer().await?;
        Ok((self.word(outcome), blob))
    }

    pub(crate) async fn answer<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>)> {
        loop {
            if let (Event::Answer(answer), blob) = self.event().await? {
                return Ok((answer, blob));
            }
        }
    }

    async fn event<T: DeserializeOwned>(&mut self) -> Result<(Event<T>, Vec<u8>)> {
        let (job, interrupts) = (self.job, &self.interrupter.0);
        let interrupt = || async move {
            interrupts.notified().await;
            Request::Interrupt { job }
        };
        loop {
            let (event, blob) = match self.exchange.receive_or(&interrupt).await {
                Ok(message) => message,
                Err(error) => return Err(self.lose(error)),
            };
            self.is_answered = matches!(event, wire::Event::Answer(_) | wire::Event::Refused(_));
            let event = match event {
                wire::Event::Running { number } => Event::Running { number },
                wire::Event::Output(output) => Event::Output(output),
                wire::Event::Skipped { .. } => Event::Output(Output::Stream {
                    stderr: true,
                    text: "\n[Output cut here: it came faster than it could be sent.]\n".to_owned(),
                }),
                wire::Event::Answer(answer) => Event::Answer(answer),
                wire::Event::Refused(refusal) => return Err(Error::Refused(refusal.into())),
                wire::Event::Progress(line) => {
                    (self.report)(&format!("{line:.200}"));
                    continue;
                }
                wire::Event::Note(urgent) => {
                    self.exchange.sandbox.urgent_notes.add(Some(self.branch.number), &note(urgent));
                    continue;
                }
            };
            return Ok((event, blob));
        }
    }

    fn running_on(&self) -> Option<&Execution> {
        self.execution.as_deref().filter(|execution| execution.runs_on())
    }

    /// Nobody may be waiting for a cell that runs on, so a loss of state is for the next call too.
    fn lose(&self, error: Error) -> Error {
        let Some(execution) = self.running_on() else { return error };
        execution.has_lost_its_cell.store(true, Ordering::Relaxed);
        if matches!(error, Error::Lost(_)) {
            execution.slot.keep_loss(error.clone());
        }
        error.beside_running_cell()
    }

    fn word(&self, outcome: wire::Outcome) -> Outcome {
        let (mut outcome, sandbox) = (Outcome::from(outcome), &self.exchange.sandbox);
        if let Some(cell) = outcome.cell {
            let failed = outcome.failure.is_some();
            sandbox.last_cells.record(self.branch.number, cell, failed, outcome.report());
        }
        // A tool that asked for a value makes its own reply, which has no place for notes.
        if outcome.value.is_null() {
            outcome.notes.splice(..0, sandbox.urgent_notes.take(self.branch.number));
            outcome.notes.extend(sandbox.notes.take(self.branch.number));
        }
        outcome
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.is_answered {
            self.exchange.close_after_reply();
        } else if self.running_on().is_none_or(|it| it.is_task.load(Ordering::Relaxed)) {
            self.branch.has_cancelled.store(true, Ordering::Relaxed);
            self.exchange.close_with(Request::Cancel { job: self.job });
        }
    }
}

impl Interrupter {
    pub fn interrupt(&self) {
        self.0.notify_one();
    }
}
