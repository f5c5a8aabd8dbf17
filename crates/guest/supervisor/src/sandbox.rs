//! The branches of a sandbox, and the order in which each does its jobs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use takeback_wire::saved::SaveError;
use takeback_wire::{
    BranchInfo, Cancellation, Event, Forked, JobId, Link, Operation, Point, Refusal, Started, TRUNK,
};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::branch::{Branch, Kept, States, look};
use crate::context::Context;
use crate::files::FilePoint;
use crate::job::{Job, Jobs};
use crate::processes::Process;

const MAX_BRANCHES: usize = 128;
/// Between looks at background work. Each snapshot slows it, so steady writing gets fewer.
const MIN_PAUSE: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(30);

pub(crate) struct Sandbox {
    pub context: Rc<Context>,
    pub started: RefCell<Started>,
    pub jobs: Jobs,
    /// When the latest job was started.
    pub latest_job: Cell<Option<Instant>>,
    pub last_branch: Cell<u32>,
    branches: RefCell<BTreeMap<u32, Rc<Entry>>>,
}

/// A branch as it was after its last finished step.
pub(crate) struct Captured {
    pub number: u32,
    pub parent: Option<u32>,
    pub kept: Kept,
    /// What the branch has written since is no part of the save. None beside a running cell,
    /// whose files stay, as they do after a crash.
    pub files: Option<FilePoint>,
    pub subprocesses: Vec<String>,
}

struct Entry {
    /// Jobs take turns at the live kernel.
    branch: Mutex<Branch>,
    /// The rest of the branch, which is never locked.
    states: Rc<States>,
    author: u64,
    /// The branch and the job that forked it.
    origin: Option<(u32, JobId)>,
    closed: CancellationToken,
    is_followed: Cell<bool>,
    last_cell: RefCell<Option<Rc<Job>>>,
}

/// An answer, and its blob.
type Answer = Result<(Box<RawValue>, Vec<u8>), Refusal>;

impl Sandbox {
    pub(crate) async fn start(context: Rc<Context>) -> Result<Rc<Self>, Refusal> {
        let (trunk, started) = Branch::trunk(context.clone()).await?;
        let (jobs, latest_job, branches) = Default::default();
        let (started, last_branch) = (started.into(), Cell::new(TRUNK));
        let sandbox = Self { context, started, jobs, latest_job, last_branch, branches };
        sandbox.add(TRUNK, trunk, None);
        Ok(Rc::new(sandbox))
    }

    pub(crate) async fn run(self: Rc<Self>, job: Rc<Job>, operation: Operation) {
        self.latest_job.set(Some(Instant::now()));
        let answer = match self.entry(job.branch) {
            Some(entry) => {
                let work = self.carry_out(&entry, &job, operation);
                let answer = entry.closed.run_until_cancelled(work).await;
                entry.follow_background();
                answer.unwrap_or(Err(Refusal::BranchClosed))
            }
            None => Err(Refusal::UnknownBranch),
        };
        job.log.finish(answer);
        if job.cancelled.is_cancelled() {
            self.cancel(&job);
        }
    }

    /// A job that has ended leaves word of what it did. One that has not does so when it ends.
    pub(crate) fn cancel(&self, job: &Job) {
        job.cancelled.cancel();
        if !job.log.is_complete() {
            return;
        }
        self.leave_word(job);
        // Nobody has learnt its handle.
        self.branches.borrow_mut().retain(|_, entry| entry.origin != Some((job.branch, job.id)));
    }

    /// An answer that was sent may have gone down with the link, so it leaves word too.
    pub(crate) fn cancel_jobs_of(&self, link: &Link) {
        for job in self.jobs.started_by(link).into_iter().filter(|job| !job.is_detached()) {
            if job.log.is_answered() { self.leave_word(&job) } else { self.cancel(&job) }
        }
    }

    pub(crate) fn last_cell(&self, branch: u32) -> Option<Rc<Job>> {
        self.entry(branch).and_then(|entry| entry.last_cell.borrow().clone())
    }

    pub(crate) fn set_last_cell(&self, job: &Rc<Job>) {
        if let Some(entry) = self.entry(job.branch) {
            entry.last_cell.replace(Some(job.clone()));
        }
    }

    pub(crate) fn branches(&self) -> Vec<BranchInfo> {
        let info = |(&branch, entry): (&u32, &Rc<Entry>)| {
            let job = self.jobs.find(|job| job.branch == branch && !job.log.is_complete());
            let parent = entry.origin.map(|(parent, _)| parent);
            BranchInfo { branch, parent, job: job.map(|job| job.id) }
        };
        self.branches.borrow().iter().map(info).collect()
    }

    pub(crate) fn close(&self, branch: u32) -> Result<(), Refusal> {
        let entry = self.branches.borrow_mut().remove(&branch).ok_or(Refusal::UnknownBranch)?;
        entry.closed.cancel();
        self.context.uplink.remove_route(branch);
        Ok(())
    }

    /// Waits for no cell. The trunk comes first.
    pub(crate) async fn capture(&self) -> Vec<Captured> {
        let (entries, mut captured) = (self.branches.borrow().clone(), Vec::new());
        for (number, entry) in entries {
            let capture = entry.capture(&self.context, number);
            captured.extend(entry.closed.run_until_cancelled(capture).await);
        }
        captured
    }

    /// Returns whether they have all stopped within `patience`.
    pub(crate) async fn stop_cells(&self, patience: Duration) -> bool {
        let entries: Vec<_> = self.branches.borrow().values().cloned().collect();
        let cells = entries.iter().filter_map(|entry| entry.last_cell.borrow().clone());
        let running: Vec<_> = cells.filter(|job| !job.log.is_complete()).collect();
        running.iter().for_each(|job| self.cancel(job));
        let stopped = async {
            while running.iter().any(|job| !job.log.is_complete()) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(patience, stopped).await.is_ok()
    }

    /// Runs a resume. Jobs wait for it, and fail if it has put other branches in the trunk's place.
    pub(crate) async fn while_unused<T>(
        &self,
        work: impl AsyncFnOnce(&mut Branch) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let trunk = self.entry(TRUNK).ok_or(Refusal::UnknownBranch)?;
        let is_unused = self.context.tree.is_empty() && self.last_branch.get() == TRUNK;
        let branch = trunk.branch.try_lock().ok().filter(|_| is_unused);
        work(&mut *branch.ok_or(SaveError::SandboxInUse)?).await
    }

    /// Takes each branch with its number and its parent's.
    pub(crate) fn replace_branches(&self, branches: Vec<(u32, Option<u32>, Branch)>) {
        self.branches.take().values().for_each(|entry| entry.closed.cancel());
        for (number, parent, branch) in branches {
            self.add(number, branch, parent.map(|parent| (parent, JobId::default())));
        }
    }

    async fn carry_out(&self, entry: &Entry, job: &Rc<Job>, operation: Operation) -> Answer {
        if let Operation::Evaluate { expression, timeout } = &operation {
            let is_idle = || entry.branch.try_lock().is_ok();
            return plain(
                &look::evaluate(&entry.states, expression, *timeout, is_idle, job).await?,
            );
        }
        let needs_kernel = operation.needs_kernel(self.context.has_snapshots());
        if !needs_kernel && entry.states.is_running_a_cell() {
            return self.use_states(&entry.states, job, operation).await;
        }
        let mut branch = tokio::select! {
            biased;
            () = job.cancelled.cancelled() => return Err(Refusal::Cancelled),
            branch = entry.branch.lock() => branch,
            // The job ahead was a cell that had yet to begin.
            () = entry.states.cell_running(), if !needs_kernel => {
                return self.use_states(&entry.states, job, operation).await;
            }
        };
        if operation.is_cell() {
            self.set_last_cell(job);
        }
        for note in entry.states.take_cancellations() {
            job.log.push(&Event::Note(note.clone()));
            job.if_unread.borrow_mut().push(note);
        }
        let restored = match operation {
            Operation::Execute(cell) => return plain(&branch.execute(&cell, job).await?),
            Operation::Call(call) if needs_kernel => {
                return with_blob(branch.call(&call, job).await?);
            }
            Operation::Undo { steps, files } => branch.undo(steps, files).await?,
            Operation::Restore { point, files } => branch.restore(&point, files).await?,
            operation => {
                // Background work may have outdated the snapshot.
                if operation.reads_the_present() && self.context.has_snapshots() {
                    branch.refresh().await?;
                }
                return self.use_states(&entry.states, job, operation).await;
            }
        };
        let answer = plain(&restored);
        job.if_cancelled(Cancellation::Restored(restored));
        answer
    }

    /// Does a job that needs no live kernel.
    async fn use_states(&self, states: &States, job: &Job, operation: Operation) -> Answer {
        match operation {
            Operation::Call(call) => with_blob(look::call(states, &call, job).await?),
            Operation::Diff { old, new, hide_from, timeout } => {
                plain(&look::diff(states, [&old, &new], &hide_from, timeout, job).await?)
            }
            Operation::LastError { evaluate, timeout } => {
                plain(&look::last_error(states, &evaluate, timeout, job).await)
            }
            Operation::Save { name } => {
                let saved = states.save(&name).await?;
                job.if_cancelled(Cancellation::Saved(name));
                plain(&saved)
            }
            Operation::Delete { name } => {
                states.delete(&name)?;
                job.if_cancelled(Cancellation::Deleted(name));
                plain(&())
            }
            Operation::Mark { key, cost } => plain(&states.mark(key, cost)),
            Operation::History { measure_memory } => plain(&states.history(measure_memory).await),
            Operation::Fork(point) => plain(&self.fork(states, &point, job).await?),
            Operation::Execute(_)
            | Operation::Evaluate { .. }
            | Operation::Undo { .. }
            | Operation::Restore { .. } => Err(Refusal::PythonNotRunning),
        }
    }

    async fn fork(&self, parent: &States, point: &Point, job: &Job) -> Result<Forked, Refusal> {
        if self.context.branches.get() >= MAX_BRANCHES {
            return Err(Refusal::TooManyBranches { limit: MAX_BRANCHES });
        }
        let (child, losses) = Branch::fork(parent, point).await?;
        self.last_branch.update(|last| last + 1);
        let branch = self.last_branch.get();
        self.add(branch, child, Some((job.branch, job.id)));
        Ok(Forked { branch, losses })
    }

    fn leave_word(&self, job: &Job) {
        if let Some(entry) = self.entry(job.branch) {
            job.if_unread.take().into_iter().for_each(|note| entry.states.note(note));
        }
    }

    fn add(&self, number: u32, branch: Branch, origin: Option<(u32, JobId)>) {
        let (states, closed) = (branch.states.clone(), CancellationToken::new());
        let (author, (is_followed, last_cell)) = (branch.author_id(), Default::default());
        let branch = Mutex::new(branch);
        let entry =
            Rc::new(Entry { branch, states, author, origin, closed, is_followed, last_cell });
        entry.follow_background();
        self.branches.borrow_mut().insert(number, entry);
    }

    fn entry(&self, branch: u32) -> Option<Rc<Entry>> {
        self.branches.borrow().get(&branch).cloned()
    }
}

impl Entry {
    fn follow_background(self: &Rc<Self>) {
        if self.branch.try_lock().is_ok_and(|branch| branch.has_background())
            && !self.is_followed.replace(true)
        {
            tokio::task::spawn_local(follow_background(Rc::downgrade(self)));
        }
    }

    async fn capture(&self, context: &Context, number: u32) -> Captured {
        let (files, kernel) = tokio::select! {
            biased;
            mut branch = self.branch.lock() => {
                // So that what threads have done is not done again. If it fails, the snapshot tells.
                if context.has_snapshots() {
                    let _ = branch.refresh().await;
                }
                (Some(context.files.now().await), branch.pid())
            }
            kernel = self.states.kernel_busy() => (None, Some(kernel)),
        };
        let is_subprocess = |each: &Process| {
            let is_ours = each.kernel.map_or(number == TRUNK, |owner| Some(owner) == kernel);
            is_ours && Some(each.pid) != kernel && !each.may_be_clone()
        };
        let running = context.processes.running().into_iter();
        let subprocesses = running.filter(is_subprocess).map(|each| each.name).collect();
        let parent = self.origin.map(|(parent, _)| parent);
        Captured { number, parent, kept: self.states.kept(self.author), files, subprocesses }
    }
}

/// Takes the snapshot again once background work has written, so that a crash between cells does
/// not rewind it to the last cell.
async fn follow_background(entry: Weak<Entry>) {
    let mut pause = MIN_PAUSE;
    loop {
        tokio::time::sleep(pause).await;
        let Some(entry) = entry.upgrade() else { return };
        let Ok(mut branch) = entry.branch.try_lock() else { continue };
        if !branch.has_background() {
            return entry.is_followed.set(false);
        } else if branch.has_written() {
            entry.closed.run_until_cancelled(branch.refresh()).await;
            pause = MAX_PAUSE.min(pause * 2);
        } else {
            pause = MIN_PAUSE;
        }
    }
}

fn plain(answer: &impl Serialize) -> Answer {
    with_blob((answer, Vec::new()))
}

fn with_blob((answer, blob): (impl Serialize, Vec<u8>)) -> Answer {
    Ok((to_raw_value(&answer).map_err(|_| Refusal::AnswerTooLarge)?, blob))
}
