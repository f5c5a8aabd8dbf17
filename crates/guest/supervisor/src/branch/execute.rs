//! Runs a cell or a call in the live kernel, and takes it back if it must be.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};

use super::restore::Extras;
use super::{Branch, LastError, State};
use crate::caller::Caller;
use crate::frozen::Frozen;
use crate::kernel::{Done, Ending, GRACE, Kernel};
use takeback_wire::{Call, Cause, Cell, OnError, Outcome, Place, Point, Refusal};

const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough for Python code to raise, which gives `last_error` its frames.
const TRANSACTION_GRACE: Duration = Duration::from_millis(20);

struct Job<'a> {
    command: Value,
    timeout: Option<Duration>,
    /// Set for a step, which is to say anything that `undo` takes back.
    on_error: Option<OnError>,
    cell: Option<&'a Cell>,
    /// The code of a [`Place::Transaction`].
    transaction: Option<&'a str>,
}

impl Branch {
    pub(crate) async fn execute(
        &mut self,
        cell: Cell,
        caller: &mut Caller,
    ) -> Result<Outcome, Refusal> {
        if let Some(outcome) = self.run_magic(&cell, caller).await {
            return Ok(outcome);
        }
        let command =
            json!({"do": "run", "code": cell.code, "rich": cell.rich, "silent": cell.silent});
        let job = Job {
            command,
            timeout: cell.timeout,
            on_error: Some(cell.on_error),
            cell: Some(&cell),
            transaction: None,
        };
        Ok(self.run(job, caller).await?.0)
    }

    pub(crate) async fn call(
        &mut self,
        call: Call,
        caller: &mut Caller,
    ) -> Result<(Outcome, Vec<u8>), Refusal> {
        let on_error = match &call.place {
            Place::Step(on_error) => Some(*on_error),
            Place::Transaction => Some(OnError::Rollback),
            // Without snapshots there is only the live process to look in.
            Place::Copy(Point::Present) | Place::Look(Point::Present)
                if self.host.snapshots_off.get().is_some() =>
            {
                None
            }
            Place::Live => None,
            Place::Copy(point) | Place::Look(point) => {
                return self.call_in_copy(point, &call, caller).await;
            }
        };
        let command = call_command(&call.function, &call.arguments);
        let transaction =
            call.arguments["code"].as_str().filter(|_| matches!(call.place, Place::Transaction));
        let job = Job { command, timeout: Some(call.timeout), on_error, cell: None, transaction };
        self.run(job, caller).await
    }

    /// Makes sure that a kernel is alive and that `present` has been frozen, or has failed to be.
    pub(super) async fn settle(&mut self) -> Result<(), Refusal> {
        if let Some(dying) = self.dying.take() {
            super::restore::wait_for_exit(&dying).await;
        }
        if let Some(frozen) = self.present.frozen.clone()
            && let Err(reason) = frozen.ready().await
        {
            let label = &self.present.label;
            self.notes.push(format!("There is no snapshot of the state {label} ({reason}), so a crash or an undo goes further back."));
            self.present = State { frozen: None, ..self.present.clone() }.pinned();
        }
        if !self.kernel.as_ref().is_some_and(Kernel::is_alive) {
            let limits = &self.host.settings.limits;
            let death = self
                .kernel
                .as_ref()
                .and_then(|kernel| kernel.describe_death(limits, "background work").summary);
            let crashed_thread = self.kernel.as_ref().and_then(Kernel::crashed_thread);
            let extras = Extras { crashed_thread, ..Extras::default() };
            let restored = self.go_back(self.present.clone(), extras).await?;
            self.notes.push(format!(
                "Between cells, Python ended. {} {restored}",
                death.unwrap_or_default()
            ));
        }
        Ok(())
    }

    /// Takes the snapshot of `present` again, if background work has moved on since.
    pub(super) async fn refresh(&mut self) -> Result<(), Refusal> {
        self.settle().await?;
        let command = json!({"do": "nothing", "unless_stirred": true});
        let ending = self.live()?.run(&command, None, Some(FREEZE_TIMEOUT), None).await;
        if !matches!(ending, Ending::Done { .. }) || self.present.frozen.is_none() {
            self.freeze_again().await?;
        }
        Ok(())
    }

    async fn run(
        &mut self,
        mut job: Job<'_>,
        caller: &mut Caller,
    ) -> Result<(Outcome, Vec<u8>), Refusal> {
        self.settle().await?;
        let host = self.host.clone();
        let _vigil = host.watchdog.vigil();
        if job.cell.is_some_and(|cell| cell.rich) {
            self.output.start_forwarding();
        }
        job.command["unless_stirred"] = host.snapshots_off.get().is_none().into();
        let (ending, after) = loop {
            if job.on_error.is_some() {
                self.begin_writing().await;
            }
            let (after, descriptor) =
                if job.on_error.is_some() { self.prepare_snapshot() } else { None }.unzip();
            let is_doomed = job.transaction.is_some() && self.present.may_wake();
            let grace = if is_doomed { TRANSACTION_GRACE } else { GRACE };
            match self
                .live()?
                .run_with_grace(&job.command, descriptor, job.timeout, grace, Some(caller))
                .await
            {
                Ending::Stirred => {
                    job.command["unless_stirred"] = false.into();
                    self.freeze_again().await?;
                }
                ending => break (ending, after),
            }
        };
        let code = job.cell.map(|cell| cell.code.as_str()).or(job.transaction);
        let code = code.map(|code| (self.next_cell_number(), code));
        let subject = if code.is_some() { "the cell" } else { "the call" };
        let failure =
            self.live()?.explain(&ending, &host.settings.limits, job.timeout, subject, code);
        let mut done = match ending {
            Ending::Done { done, .. } => Some(*done),
            _ => None,
        };
        let cause = failure.as_ref().map(|failure| failure.cause);
        let after = after.filter(|_| done.is_some());
        if job.on_error.is_some() && cause != Some(Cause::Cancelled) {
            self.last_error = failure
                .as_ref()
                .map(|failure| LastError { error: failure.error.clone(), scene: after.clone() });
        }

        let mut outcome = Outcome { failure, ..Outcome::default() };
        let wants_rollback = job.on_error.is_some()
            && (cause == Some(Cause::Exit)
                || (cause.is_some() && job.on_error != Some(OnError::Keep)));
        let can_rollback = self.present.may_wake();
        if cause == Some(Cause::Cancelled) && !can_rollback && self.live()?.has_stopped().await {
            self.notes.push(
                "The cancelled cell was stopped. There was no snapshot, so its effects stay."
                    .to_owned(),
            );
        } else if done.is_none() || (wants_rollback && can_rollback) {
            if let Some(scene) = &after {
                // The kernel is about to be ended, and `last_error` needs this copy of it.
                let _ = scene.ready().await;
                // That copy keeps the cell's mappings open, so no closing will betray a write to one.
                host.files.now().await;
            }
            let files = job.on_error == Some(OnError::RollbackFiles);
            let extras = Extras { files, ..Extras::default() };
            outcome.restored = Some(self.go_back(self.present.clone(), extras).await?);
        } else if let (Some(done), Some(_)) = (&done, job.on_error) {
            if wants_rollback {
                self.notes.push(
                    "There was no snapshot to go back to, so the cell's effects stay.".to_owned(),
                );
            }
            self.advance(done, after, job.cell.is_some());
        }
        self.end_writing().await;

        if job.on_error.is_some() || outcome.failure.is_some() {
            caller.forward(&self.output).await;
            (outcome.text, outcome.images) = self.output.finish();
        }
        match (&outcome.restored, cause) {
            // Nobody reads this reply, so the next one tells.
            (Some(restored), Some(Cause::Cancelled)) => {
                self.notes.push(format!("The cancelled call was taken back. {restored}"))
            }
            _ if job.on_error.is_some() && !caller.has_left() => {
                outcome.notes = std::mem::take(&mut self.notes)
            }
            _ => {}
        }
        outcome.state = self.present.id;
        let Done { value, blob, .. } = done.take().unwrap_or_default();
        Ok((Outcome { value, ..outcome }, blob))
    }

    fn advance(&mut self, done: &Done, frozen: Option<Rc<Frozen>>, is_cell: bool) {
        let label = match done.cells {
            cells if cells != self.present.cells => format!("after cell {cells}"),
            _ if is_cell && self.present.cells > 0 => self.present.label.clone(),
            0 => "before cell 1".to_owned(),
            cells => format!("after the call that followed cell {cells}"),
        };
        let state = State {
            id: self.host.new_state_id(),
            label,
            cells: done.cells,
            frozen,
            seed: None,
            files: None,
        };
        let before = std::mem::replace(&mut self.present, state.pinned());
        let oldest = self.record_step(before.clone());
        // Freeing the oldest snapshot takes a core, which the reply needs more just now.
        self.present.frozen.iter().for_each(|frozen| frozen.expect_soon(oldest.clone()));
    }

    /// If this fails, the older snapshot of the same step stays.
    async fn freeze_again(&mut self) -> Result<(), Refusal> {
        let Some((frozen, descriptor)) = self.prepare_snapshot() else { return Ok(()) };
        let kernel = self.live()?;
        match kernel
            .run(&json!({"do": "nothing"}), Some(descriptor), Some(FREEZE_TIMEOUT), None)
            .await
        {
            Ending::Done { .. } if frozen.ready().await.is_ok() => {
                self.present =
                    State { frozen: Some(frozen), seed: None, ..self.present.clone() }.pinned();
            }
            Ending::Done { .. } => {}
            _ => {
                let restored = self.go_back(self.present.clone(), Extras::default()).await?;
                self.notes.push(format!(
                    "Background work blocked or crashed Python, so it was ended. {restored}"
                ));
            }
        }
        Ok(())
    }

    fn prepare_snapshot(&self) -> Option<(Rc<Frozen>, OwnedFd)> {
        self.host.snapshots_off.get().is_none().then(|| self.host.freezer.prepare().ok()).flatten()
    }

    pub(super) fn live(&mut self) -> Result<&mut Kernel, Refusal> {
        self.kernel.as_mut().ok_or_else(|| Refusal::other("Python is not running."))
    }
}

pub(super) fn call_command(function: &str, arguments: &Value) -> Value {
    json!({"do": "call", "function": function, "arguments": arguments})
}
