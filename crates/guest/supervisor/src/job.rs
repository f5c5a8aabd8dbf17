//! One operation in a branch, from its start until its log is dropped.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use serde_json::Value;
use takeback_wire::{Cancellation, CellStatus, Event, JobId, Link, Note};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::log::Log;
use crate::output::Collector;

const MAX_ENDED_JOBS: usize = 64;
const MAX_BYTES_OF_ENDED_JOBS: usize = 8 << 20;
const MAX_CONTROLS: usize = 16;
/// How long a detached cell has to stop, so that it can write a checkpoint.
const MIN_GRACE: Duration = Duration::from_secs(5);
const MAX_GRACE: Duration = Duration::from_secs(30);

pub(crate) struct Job {
    pub id: JobId,
    pub branch: u32,
    /// To the host that started it.
    pub link: Link,
    pub log: Log,
    /// When its cell began to run.
    pub began: Cell<Instant>,
    pub cancelled: CancellationToken,
    /// What the next reply must say, should nobody read this job's answer.
    pub if_unread: RefCell<Vec<Note>>,
    /// Where its cell prints, once that has begun.
    pub output: RefCell<Weak<Collector>>,
    /// The start of what has been taken from there while the cell ran, for the tree of states.
    pub read_so_far: RefCell<String>,
    /// What its host said of it, if it has been detached.
    pub origin: RefCell<Option<Value>>,
    pub is_collected: Cell<bool>,
    /// Whether an interrupt has reached its cell.
    pub was_interrupted: Cell<bool>,
    number: Cell<Option<u32>>,
    deadline: Cell<Option<Instant>>,
    begun: CancellationToken,
    controls: RefCell<VecDeque<Control>>,
    controlled: Notify,
}

/// What a host can ask of a running cell.
pub(crate) enum Control {
    Interrupt,
    SetDeadline(Option<Duration>),
    Cancel,
}

/// The jobs that have not ended and the latest that have, oldest first.
#[derive(Default)]
pub(crate) struct Jobs {
    all: RefCell<Vec<Rc<Job>>>,
    added: Notify,
}

impl Job {
    /// `number` is the one that its cell runs under.
    pub(crate) fn begin(
        &self,
        number: Option<u32>,
        timeout: Option<Duration>,
        output: &Rc<Collector>,
    ) {
        self.began.set(Instant::now());
        self.number.set(number);
        self.output.replace(Rc::downgrade(output));
        self.deadline.set(self.deadline.get().or_else(|| deadline_after(timeout)));
        self.begun.cancel();
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.begun.is_cancelled()
    }

    pub(crate) async fn beginning(&self) {
        self.begun.cancelled().await;
    }

    pub(crate) fn is_detached(&self) -> bool {
        self.origin.borrow().is_some()
    }

    /// How long its cell has to stop, if it is detached: the more work is at stake, the longer.
    pub(crate) fn grace(&self) -> Option<Duration> {
        self.is_detached().then(|| (self.began.get().elapsed() / 10).clamp(MIN_GRACE, MAX_GRACE))
    }

    pub(crate) fn status(&self) -> CellStatus {
        CellStatus {
            number: self.number.get(),
            elapsed: self.began.get().elapsed(),
            left: self.deadline.get().map(|end| end.saturating_duration_since(Instant::now())),
            has_ended: self.log.is_complete(),
        }
    }

    /// Waits for the cell, if that has not begun.
    pub(crate) fn control(&self, control: Control) {
        if let Control::SetDeadline(timeout) = control {
            self.deadline.set(deadline_after(timeout));
        }
        let mut controls = self.controls.borrow_mut();
        if controls.len() == MAX_CONTROLS {
            controls.pop_front();
        }
        controls.push_back(control);
        self.controlled.notify_one();
    }

    /// Whether an interrupt waits for its cell to begin.
    pub(crate) fn is_interrupted(&self) -> bool {
        self.controls.borrow().iter().any(|control| matches!(control, Control::Interrupt))
    }

    pub(crate) async fn next_control(&self) -> Control {
        while !self.cancelled.is_cancelled() {
            if let Some(control) = self.controls.borrow_mut().pop_front() {
                self.was_interrupted.update(|was| was || matches!(control, Control::Interrupt));
                return control;
            }
            self.cancelled.run_until_cancelled(self.controlled.notified()).await;
        }
        Control::Cancel
    }

    /// Leaves word of what it did, for the next reply should nobody read this one.
    pub(crate) fn if_cancelled(&self, result: Cancellation) {
        self.if_unread.borrow_mut().push(Note::Cancelled { result });
    }

    /// Moves the outputs so far into the log.
    pub(crate) fn forward(&self, collector: &Collector) {
        for output in collector.take_queued() {
            self.log.push(&Event::Output(output));
        }
    }
}

impl Jobs {
    pub(crate) fn add(&self, id: JobId, branch: u32, link: Link) -> Rc<Job> {
        let job = Rc::new(Job {
            id,
            branch,
            link,
            log: Log::default(),
            began: Instant::now().into(),
            cancelled: CancellationToken::new(),
            if_unread: RefCell::default(),
            output: RefCell::default(),
            read_so_far: RefCell::default(),
            origin: RefCell::default(),
            is_collected: Cell::new(false),
            was_interrupted: Cell::new(false),
            number: Cell::new(None),
            deadline: Cell::new(None),
            begun: CancellationToken::new(),
            controls: RefCell::default(),
            controlled: Notify::new(),
        });
        self.all.borrow_mut().push(job.clone());
        self.added.notify_waiters();
        job
    }

    /// Waits until there is such a job.
    pub(crate) async fn arrival(&self, id: JobId) -> Rc<Job> {
        loop {
            if let Some(job) = self.find(|job| job.id == id) {
                return job;
            }
            self.added.notified().await;
        }
    }

    pub(crate) fn started_by(&self, link: &Link) -> Vec<Rc<Job>> {
        self.all.borrow().iter().filter(|job| job.link.is(link)).cloned().collect()
    }

    /// The latest one that is `wanted`.
    pub(crate) fn find(&self, wanted: impl Fn(&Job) -> bool) -> Option<Rc<Job>> {
        self.all.borrow().iter().rfind(|job| wanted(job)).cloned()
    }

    /// Drops the oldest of those that have ended and that no channel holds.
    pub(crate) fn trim(&self) {
        let mut jobs = self.all.borrow_mut();
        let (mut count, mut bytes) = (0, 0);
        for index in (0..jobs.len()).rev() {
            if Rc::strong_count(&jobs[index]) == 1 {
                (count, bytes) = (count + 1, bytes + jobs[index].log.bytes());
                if count > MAX_ENDED_JOBS || bytes > MAX_BYTES_OF_ENDED_JOBS {
                    jobs.remove(index);
                }
            }
        }
    }
}

fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}
