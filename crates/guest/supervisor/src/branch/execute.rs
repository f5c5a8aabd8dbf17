//! Runs a cell or a call in the live kernel, and takes it back if it must be.

use std::rc::{Rc, Weak};
use std::time::Duration;

use takeback_wire::saved::Unfinished;
use takeback_wire::{
    Call, Cancellation, Cell, Event, Failure, Label, Node, Note, OnError, Outcome, Place, Refusal,
    Restored,
};

use super::live::Branch;
use super::restore::Extras;
use super::states::LastFailure;
use crate::frozen::Frozen;
use crate::job::Job;
use crate::kernel::{Command, Done, Ending, GRACE, Grace, PATIENCE};
use crate::state::State;
use crate::uplink::Route;

/// Enough for Python code to raise, which gives `last_error` its frames.
const TRANSACTION_GRACE: Duration = Duration::from_millis(20);
/// Many times the processor time that Python needs to raise and to answer, slow page faults included.
const STOPPING_TIME: Duration = Duration::from_millis(500);
/// Of a cancelled cell's output, which shares a reply with the next cell's.
const CANCELLED_OUTPUT_CHARACTERS: usize = 4000;

/// Something for the live kernel to run.
struct Work<'a> {
    command: Command<'a>,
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

/// What the kernel made of some work.
struct Run {
    failure: Option<Failure>,
    /// The number that its code ran under.
    cell: Option<u32>,
    /// Whether the kernel answered, and so can go on.
    is_done: bool,
    done: Done,
    /// The snapshot that the kernel took when it was done.
    after: Option<Rc<Frozen>>,
}

/// What became of the state that the work left.
enum Effect {
    Unchanged,
    Kept,
    /// A cancelled cell stopped, and there was no snapshot to go back to.
    Stopped,
    TakenBack(Restored),
}

impl Branch {
    pub(crate) async fn execute(&mut self, cell: &Cell, job: &Rc<Job>) -> Result<Outcome, Refusal> {
        let Cell { ref code, timeout, on_error, rich, silent, store_history } = *cell;
        let store_history = store_history && !silent;
        let command = Command::Run { code, rich, silent, store_history };
        let kind = if store_history { Kind::Cell } else { Kind::Unrecorded };
        let work = Work { command, code: Some(code), timeout, kind, on_error, rich };
        Ok(self.run(work, job).await?.0)
    }

    pub(crate) async fn call(
        &mut self,
        call: &Call,
        job: &Rc<Job>,
    ) -> Result<(Outcome, Vec<u8>), Refusal> {
        let in_fork = matches!(call.place, Place::Copy(_) | Place::Look(_));
        if in_fork && let Some(answer) = self.call_in_one_off_copy(call, job).await? {
            return Ok(answer);
        }
        let (kind, on_error, code) = match call.place {
            Place::Step(on_error) => (Kind::Call, on_error, None),
            Place::Transaction => {
                (Kind::Transaction, OnError::Rollback, call.arguments["code"].as_str())
            }
            _ => (Kind::Query, OnError::Keep, None),
        };
        let command =
            Command::Call { function: &call.function, arguments: &call.arguments, in_fork };
        let work = Work { command, code, timeout: Some(call.timeout), kind, on_error, rich: false };
        self.run(work, job).await
    }

    async fn run(&mut self, work: Work<'_>, job: &Rc<Job>) -> Result<(Outcome, Vec<u8>), Refusal> {
        use Failure::{Cancelled, Died, Interrupted, Raised, TimedOut};
        let run = self.attempt(&work, job).await?;
        let before = self.present();
        let can_go_back = before.may_wake();
        let kept_as = self.keep_if_cancelled(&run, work.kind).await;
        // The first row that fits decides.
        let effect = match (&run.failure, work.on_error) {
            (Some(Cancelled), _) if !can_go_back && run.is_done => Effect::Stopped,
            (Some(Cancelled | Died { .. }), _) => self.take_back(&run, work.on_error).await?,
            _ if work.kind == Kind::Query => Effect::Unchanged,
            (None, _) => self.keep(&run, work.kind),
            (Some(Raised(_) | TimedOut { .. } | Interrupted { .. }), OnError::Keep) => {
                self.keep(&run, work.kind)
            }
            (Some(_), _) if can_go_back => self.take_back(&run, work.on_error).await?,
            (Some(_), _) => {
                self.note(Note::NoRollback);
                self.keep(&run, work.kind)
            }
        };
        self.end_writing().await;
        let Run { failure, cell, done, .. } = run;
        let mut outcome = Outcome { value: done.value, cell, failure, ..Outcome::default() };
        self.report(&mut outcome, &effect, work.kind, job);
        if work.code.is_some() && work.kind.is_step() {
            let cell = self.states.unfinished.take();
            let stopped = cell.filter(|_| matches!(outcome.failure, Some(Cancelled))).map(|cell| {
                let snapshot = kept_as.as_ref().map(|(name, _)| name.clone());
                Unfinished { was_stopped: true, snapshot, printed: outcome.text.clone(), ..cell }
            });
            self.states.unfinished.replace(stopped);
        }
        if let Effect::Kept = effect {
            self.add_to_tree(&before, &self.present(), work.code, &outcome, job);
        }
        if let Some((name, stopped)) = kept_as {
            self.add_to_tree(&before, &stopped, work.code, &outcome, job);
            job.if_cancelled(Cancellation::StateKept(name));
        }
        // A notebook has had its cell's outputs already.
        if work.code.is_some() && !work.rich && !outcome.text.is_empty() {
            job.if_cancelled(Cancellation::Printed(outcome.text.clone()));
        }
        Ok((outcome, done.blob))
    }

    async fn attempt(&mut self, work: &Work<'_>, job: &Rc<Job>) -> Result<Run, Refusal> {
        self.make_way(work.timeout, job).await?;
        // That can be slow, and a cell that nobody wants any more must not begin.
        if job.cancelled.is_cancelled() {
            return Err(Refusal::Cancelled);
        }
        if let Some(code) = work.code.filter(|_| work.kind.is_step()) {
            let (number, code) = (self.present().cells + 1, code.to_owned());
            self.states.unfinished.replace(Some(Unfinished { number, code, ..Default::default() }));
        }
        job.begin(work.code.map(|_| self.present().cells + 1), work.timeout, &self.output);
        if work.rich {
            let number = self.present().cells + u32::from(work.kind == Kind::Cell);
            job.log.push(&Event::Running { number });
            self.output.start_forwarding();
        }
        let (ending, after) = self.run_in_kernel(work, job).await?;
        let running = work.code.map(|code| (self.present().cells + 1, code));
        let (cell, mut failure) = (running.unzip().0, self.live()?.failure(&ending, running));
        // As at a timeout, even a cell that caught the interrupt has not done all of its work.
        if let Ending::Done { done, timeout: None } = &ending
            && job.is_detached()
            && job.was_interrupted.get()
        {
            let (after, raised) = (job.began.get().elapsed(), done.error.clone());
            failure = Some(Failure::Interrupted { after, raised });
        }
        let done = ending.into_done();
        let is_done = done.is_some();
        let after = after.filter(|_| is_done);
        let is_told = work.kind.is_step() && !matches!(failure, Some(Failure::Cancelled));
        if is_told {
            let last = |failure| LastFailure { failure, cell, frozen: after.clone() };
            self.states.last_error.replace(failure.clone().map(last));
        }
        let mut done = done.unwrap_or_default();
        done.notes.drain(..).filter(|_| is_told).for_each(|note| self.note(note));
        Ok(Run { failure, cell, is_done, done, after })
    }

    /// Also returns the snapshot that the kernel takes when it is done.
    async fn run_in_kernel(
        &mut self,
        work: &Work<'_>,
        job: &Rc<Job>,
    ) -> Result<(Ending, Option<Rc<Frozen>>), Refusal> {
        let (context, states) = (self.context.clone(), self.states.clone());
        let (mut after, mut descriptor) = (None, None);
        if work.kind != Kind::Query {
            self.begin_writing().await;
            (after, descriptor) = self.prepare_snapshot().unzip();
        }
        let grace = work.kind.grace(self.present().may_wake());
        let kernel = self.live()?;
        let route = Route { link: job.link.clone(), kernel: kernel.pid(), cell: Some(job.id) };
        context.uplink.set_route(job.branch, route);
        states.running.replace(Rc::downgrade(job));
        states.busy_kernel.replace(Some(kernel.while_busy()));
        states.began_running.notify_waiters();
        let watch = context.watchdog.watch(kernel.pid());
        let ending =
            kernel.run_with_grace(&work.command, descriptor, work.timeout, grace, Some(job)).await;
        states.running.replace(Weak::new());
        states.busy_kernel.take();
        context.uplink.end_cell(job.branch);
        let is_done = matches!(ending, Ending::Done { .. } | Ending::Cancelled(Some(_)));
        let has_passed_a_limit = watch.finish(after.as_ref().filter(|_| is_done)).await;
        let ending = match ending {
            Ending::Done { .. } if has_passed_a_limit => Ending::Died,
            Ending::Cancelled(_) if has_passed_a_limit => Ending::Cancelled(None),
            ending => ending,
        };
        Ok((ending, after))
    }

    fn keep(&mut self, Run { done, after, .. }: &Run, kind: Kind) -> Effect {
        let before = self.present();
        let mut state = State { frozen: after.clone(), seed: None, files: None, ..before.clone() };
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
        if kind.is_step() { Effect::Kept } else { Effect::Unchanged }
    }

    /// Keeps the state in which a cancelled cell stopped, before it is taken back, under a name.
    async fn keep_if_cancelled(&self, run: &Run, kind: Kind) -> Option<(String, State)> {
        let is_cancelled = matches!(run.failure, Some(Failure::Cancelled));
        if !(is_cancelled && kind == Kind::Cell && self.present().may_wake()) {
            return None;
        }
        run.after.as_ref()?.ready().await.ok()?;
        let stopped = State {
            id: self.context.tree.new_id(),
            label: Label::AfterCell(run.done.cells),
            cells: run.done.cells,
            frozen: run.after.clone(),
            seed: None,
            files: Some(self.context.files.now().await),
        };
        Some((self.states.keep_cancelled(stopped.clone()), stopped))
    }

    async fn take_back(&mut self, run: &Run, on_error: OnError) -> Result<Effect, Refusal> {
        if let Some(after) = &run.after {
            // The kernel is about to be ended, and `last_error` needs this copy of it.
            let _ = after.ready().await;
            // That copy keeps the cell's mappings open, so no closing will betray a write to one.
            self.context.files.now().await;
        }
        let extras = Extras { files: on_error == OnError::RollbackFiles, ..Extras::default() };
        self.go_back(self.present(), extras).await.map(Effect::TakenBack)
    }

    /// Completes the outcome, and leaves word for the next reply in case nobody reads this one.
    fn report(&self, outcome: &mut Outcome, effect: &Effect, kind: Kind, job: &Job) {
        let State { id, label, .. } = self.present();
        (outcome.state, outcome.duration) = (id, job.began.get().elapsed());
        if kind != Kind::Query || outcome.failure.is_some() {
            job.forward(&self.output);
            if job.cancelled.is_cancelled() {
                self.output.shorten(CANCELLED_OUTPUT_CHARACTERS);
            }
            (outcome.text, outcome.images, outcome.cut) = self.output.finish();
        }
        if kind.is_step() {
            outcome.notes = self.states.take_notes();
        }
        job.if_unread.borrow_mut().extend(outcome.notes.iter().cloned());
        match effect {
            Effect::Unchanged => {}
            Effect::Kept => job.if_cancelled(Cancellation::Finished(label)),
            Effect::Stopped => job.if_cancelled(Cancellation::Stopped),
            Effect::TakenBack(restored) => {
                job.if_cancelled(Cancellation::TakenBack(restored.clone()));
                outcome.restored = Some(restored.clone());
            }
        }
    }

    fn add_to_tree(
        &self,
        before: &State,
        after: &State,
        code: Option<&str>,
        outcome: &Outcome,
        job: &Job,
    ) {
        self.context.tree.add(Node {
            state: after.id,
            parent: (before.label != Label::CleanStart).then_some(before.id),
            label: after.label,
            branch: job.branch,
            job: job.id,
            code: code.map(str::to_owned),
            output: job.read_so_far.borrow().clone() + &outcome.text,
            failed: outcome.failure.is_some(),
            duration: job.began.get().elapsed(),
        });
    }
}

impl Kind {
    fn grace(self, can_go_back: bool) -> Grace {
        let patient = Grace {
            after_timeout: GRACE,
            after_cancel: PATIENCE,
            computing_after_cancel: |_| Duration::MAX,
        };
        let hasty = Grace { after_cancel: Duration::ZERO, ..patient };
        match self {
            // The other choice is to lose everything.
            _ if !can_go_back => patient,
            // Its work is worth a wait as long as itself.
            Self::Cell => Grace { computing_after_cancel: |age| age.max(STOPPING_TIME), ..patient },
            Self::Transaction => Grace { after_timeout: TRANSACTION_GRACE, ..hasty },
            _ => hasty,
        }
    }

    fn is_step(self) -> bool {
        matches!(self, Self::Cell | Self::Call | Self::Transaction)
    }
}
