//! One operation in a branch, from its start until its log is dropped.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use takeback_wire::{Cancellation, Event, JobId, Link, Note};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::log::Log;
use crate::output::Collector;

const MAX_ENDED_JOBS: usize = 64;
const MAX_BYTES_OF_ENDED_JOBS: usize = 8 << 20;
const MAX_CONTROLS: usize = 16;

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
pub(crate) struct Jobs(RefCell<Vec<Rc<Job>>>);

impl Job {
    /// Waits for the cell, if that has not begun.
    pub(crate) fn control(&self, control: Control) {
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
            controls: RefCell::default(),
            controlled: Notify::new(),
        });
        self.0.borrow_mut().push(job.clone());
        job
    }

    pub(crate) fn started_by(&self, link: &Link) -> Vec<Rc<Job>> {
        self.0.borrow().iter().filter(|job| job.link.is(link)).cloned().collect()
    }

    /// The latest one that is `wanted`.
    pub(crate) fn find(&self, wanted: impl Fn(&Job) -> bool) -> Option<Rc<Job>> {
        self.0.borrow().iter().rfind(|job| wanted(job)).cloned()
    }

    /// Drops the oldest of those that have ended and that no channel holds.
    pub(crate) fn trim(&self) {
        let mut jobs = self.0.borrow_mut();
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
