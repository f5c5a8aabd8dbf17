//! Runs a cell or a call in the live kernel, and takes it back if it must be.

use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use takeback_wire::{
    Call, Cancellation, Cell, Event, Failure, Label, Node, Note, OnError, Outcome, Place, Refusal,
    Restored,
};

use super::live::Branch;
use super::restore::Extras;
use super::states::LastFailure;
use crate::frozen::Frozen;
use crate::job::Job;
use crate::kernel::{Done, Ending, GRACE, call_command};
use crate::state::State;
use crate::uplink::Route;

/// Enough for Python code to raise, which gives `last_error` its frames.
const TRANSACTION_GRACE: Duration = Duration::from_millis(20);

/// Something for the live kernel to run.
struct Work<'a> {
    command: Value,
    /// The code that it runs as a cell.
    code: Option<&'a str>,
    timeout: Option<Duration>,
    kind: Kind,
    on_error: OnError,
    rich: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A step, which is to say something that `undo` takes back.
    Cell,
    /// A step that a tool makes.
    Call,
    /// As [`Place::Transaction`].
    Transaction,
    /// A cell that is no step. Its effects join the present state.
    Unrecorded,
    /// A call that changes nothing but caches.
    Query,
}

/// What becomes of the state that the work has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Nothing,
    Keep,
    /// It should be taken back, but there is no snapshot.
    KeepAndSaySo,
    /// Keep it if the cancelled cell stops, since the other choice is to lose everything.
    KeepIfStopped,
    TakeBack {
        files: bool,
    },
}

impl Branch {
    pub(crate) async fn execute(&mut self, cell: &Cell, job: &Rc<Job>) -> Result<Outcome, Refusal> {
        let Cell { ref code, timeout, on_error, rich, silent, store_history } = *cell;
        let store_history = store_history && !silent;
        let command = json!({
            "do": "run", "code": code, "rich": rich, "silent": silent, "store_history": store_history,
        });
        let kind = if store_history { Kind::Cell } else { Kind::Unrecorded };
        let work = Work { command, code: Some(code), timeout, kind, on_error, rich };
        Ok(self.run(work, job).await?.0)
    }

    pub(crate) async fn call(
        &mut self,
        call: &Call,
        job: &Rc<Job>,
    ) -> Result<(Outcome, Vec<u8>), Refusal> {
        let (kind, on_error, code) = match call.place {
            Place::Step(on_error) => (Kind::Call, on_error, None),
            Place::Transaction => {
                (Kind::Transaction, OnError::Rollback, call.arguments["code"].as_str())
            }
            _ => (Kind::Query, OnError::Keep, None),
        };
        let command = call_command(&call.function, &call.arguments);
        let work = Work { command, code, timeout: Some(call.timeout), kind, on_error, rich: false };
        self.run(work, job).await
    }

    async fn run(
        &mut self,
        mut work: Work<'_>,
        job: &Rc<Job>,
    ) -> Result<(Outcome, Vec<u8>), Refusal> {
        self.settle().await?;
        let (context, began) = (self.context.clone(), Instant::now());
        let _vigil = context.watchdog.vigil();
        if work.rich {
            let number = self.present().cells + u32::from(work.kind == Kind::Cell);
            job.log.push(&Event::Running { number });
            self.output.start_forwarding();
        }
        let (ending, after) = self.run_in_kernel(&mut work, job).await?;

        let before = self.present();
        let running = work.code.map(|code| (before.cells + 1, code));
        let (cell, failure) = (running.unzip().0, self.live()?.failure(&ending, running));
        let done = ending.into_done();
        let after = after.filter(|_| done.is_some());
        let done = done.unwrap_or_default();
        if work.kind.is_step() && !matches!(failure, Some(Failure::Cancelled)) {
            let last = |failure| LastFailure { failure, cell, frozen: after.clone() };
            self.states.last_error.replace(failure.clone().map(last));
        }

        let mut outcome = Outcome { cell, ..Outcome::default() };
        let mut unread = None;
        match action(failure.as_ref(), work.kind, work.on_error, before.may_wake()) {
            Action::Nothing => {}
            Action::Keep => self.advance(&done, after, work.kind),
            Action::KeepAndSaySo => {
                self.note(Note::NoRollback);
                self.advance(&done, after, work.kind);
            }
            Action::KeepIfStopped => match self.live()?.has_stopped().await {
                true => unread = Some(Cancellation::Stopped),
                false => outcome.restored = Some(self.take_back(after, false).await?),
            },
            Action::TakeBack { files } => {
                outcome.restored = Some(self.take_back(after, files).await?);
            }
        }
        self.end_writing().await;

        let State { id: state, label, .. } = self.present();
        if work.kind != Kind::Query || failure.is_some() {
            job.forward(&self.output);
            (outcome.text, outcome.images) = self.output.finish();
        }
        if work.kind.is_step() {
            outcome.notes = self.states.take_notes();
        }
        if let Some(restored) = &outcome.restored {
            unread = Some(Cancellation::TakenBack(restored.clone()));
        } else if state != before.id {
            unread = Some(Cancellation::Finished(label));
            context.tree.add(Node {
                state,
                parent: (before.label != Label::CleanStart).then_some(before.id),
                label,
                branch: job.branch,
                job: job.id,
                code: work.code.map(str::to_owned),
                output: outcome.text.clone(),
                failed: failure.is_some(),
                duration: began.elapsed(),
            });
        }
        let unread = unread.map(|result| Note::Cancelled { result });
        job.if_unread.borrow_mut().extend(outcome.notes.iter().cloned().chain(unread));
        Ok((Outcome { value: done.value, failure, state, ..outcome }, done.blob))
    }

    /// Also returns the snapshot that the kernel takes straight after its answer.
    async fn run_in_kernel(
        &mut self,
        work: &mut Work<'_>,
        job: &Rc<Job>,
    ) -> Result<(Ending, Option<Rc<Frozen>>), Refusal> {
        let (context, states) = (self.context.clone(), self.states.clone());
        work.command["unless_stirred"] = context.has_snapshots().into();
        loop {
            let (mut after, mut descriptor) = (None, None);
            if work.kind != Kind::Query {
                self.begin_writing().await;
                (after, descriptor) = self.prepare_snapshot().unzip();
            }
            let is_doomed = work.kind == Kind::Transaction && self.present().may_wake();
            let grace = if is_doomed { TRANSACTION_GRACE } else { GRACE };
            let kernel = self.live()?;
            let route = Route { link: job.link.clone(), kernel: kernel.pid(), cell: Some(job.id) };
            context.uplink.set_route(job.branch, route);
            states.running.replace(Rc::downgrade(job));
            let ending = kernel
                .run_with_grace(&work.command, descriptor, work.timeout, grace, Some(job))
                .await;
            states.running.replace(Weak::new());
            context.uplink.end_cell(job.branch);
            if !matches!(ending, Ending::Stirred) {
                return Ok((ending, after));
            }
            work.command["unless_stirred"] = false.into();
            self.freeze_again().await?;
        }
    }

    fn advance(&mut self, done: &Done, frozen: Option<Rc<Frozen>>, kind: Kind) {
        let before = self.present();
        let mut state = State { frozen, seed: None, files: None, ..before.clone() };
        let replaced = if kind.is_step() {
            state.label = match done.cells {
                cells if cells != before.cells => Label::AfterCell(cells),
                1.. if kind == Kind::Cell => before.label,
                cells => Label::AfterCall(cells),
            };
            (state.id, state.cells) = (self.context.tree.new_id(), done.cells);
            self.states.record_step(before)
        } else {
            Some(before)
        };
        // Freeing a snapshot takes a core, which the reply needs more just now.
        state.frozen.iter().for_each(|frozen| frozen.expect_soon(replaced.clone()));
        self.states.set_present(state);
    }

    async fn take_back(
        &mut self,
        after: Option<Rc<Frozen>>,
        files: bool,
    ) -> Result<Restored, Refusal> {
        if let Some(after) = after {
            // The kernel is about to be ended, and `last_error` needs this copy of it.
            let _ = after.ready().await;
            // That copy keeps the cell's mappings open, so no closing will betray a write to one.
            self.context.files.now().await;
        }
        self.go_back(self.present(), Extras { files, ..Extras::default() }).await
    }
}

impl Kind {
    fn is_step(self) -> bool {
        matches!(self, Self::Cell | Self::Call | Self::Transaction)
    }
}

/// The first row that fits decides.
fn action(failure: Option<&Failure>, kind: Kind, on_error: OnError, has_snapshot: bool) -> Action {
    use Failure::{Cancelled, Died, Raised, TimedOut};
    let take_back = Action::TakeBack { files: on_error == OnError::RollbackFiles };
    match (failure, on_error) {
        (Some(Cancelled), _) if !has_snapshot => Action::KeepIfStopped,
        (Some(Cancelled | Died { .. }), _) => take_back,
        _ if kind == Kind::Query => Action::Nothing,
        (None, _) | (Some(Raised(_) | TimedOut { .. }), OnError::Keep) => Action::Keep,
        (Some(_), _) if has_snapshot => take_back,
        (Some(_), _) => Action::KeepAndSaySo,
    }
}
