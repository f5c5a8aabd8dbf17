//! Sees one command through: its timeout, interruption, cancellation and progress.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::process::Signal;
use takeback_wire::{Event, SnapshotError, clock};
use tokio::time::{Instant, sleep_until};

use super::{Command, Done, Ending, Kernel, Message, PATIENCE};
use crate::frozen::Frozen;
use crate::job::{Control, Job};
use crate::processes::{kill, ticks_since_boot};
use crate::threads;

/// How long an interrupted cell has to stop.
pub(crate) const GRACE: Duration = Duration::from_secs(1);
const LOOK_AT_CANCELLED_EVERY: Duration = Duration::from_millis(20);
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

/// How long a command has to stop once it is interrupted, by the reason.
#[derive(Clone, Copy)]
pub(crate) struct Grace {
    pub after_timeout: Duration,
    pub after_cancel: Duration,
    /// Ends that sooner, once the main thread has computed for this long since. A busy machine
    /// therefore cuts nothing short.
    pub computing_after_cancel: fn(age: Duration) -> Duration,
}

impl Kernel {
    /// With a `descriptor`, the kernel freezes a snapshot on it when the command is done.
    /// Unless the ending is `Done`, the kernel is of no more use.
    pub(crate) async fn run(
        &mut self,
        command: &Command<'_>,
        descriptor: Option<OwnedFd>,
        timeout: Option<Duration>,
        job: Option<&Job>,
    ) -> Ending {
        let grace = Grace {
            after_timeout: GRACE,
            after_cancel: Duration::ZERO,
            computing_after_cancel: |_| Duration::ZERO,
        };
        self.run_with_grace(command, descriptor, timeout, grace, job).await
    }

    pub(crate) async fn run_with_grace(
        &mut self,
        command: &Command<'_>,
        descriptor: Option<OwnedFd>,
        timeout: Option<Duration>,
        grace: Grace,
        job: Option<&Job>,
    ) -> Ending {
        while self.messages.try_recv().is_ok() {}
        let (started, now) = (ticks_since_boot(), Instant::now());
        let mut limit = timeout.unwrap_or(Duration::MAX);
        let mut deadline = std::pin::pin!(clock::sleep(limit));
        let mut next_progress = now + PROGRESS_EVERY;
        let (mut timeout, mut interrupted, mut is_cancelled) = (None, false, false);
        let (mut progress, mut last_chance) = (String::new(), Duration::MAX);
        let sending = clock::timeout(limit.saturating_add(GRACE), self.send(command, descriptor));
        if sending.await.is_err() {
            return self.give_up(Some(limit)).await;
        }
        let output = self.ends.output.clone();
        // Work that is taken back whatever it does has nothing to save.
        let longer_grace = || job.filter(|_| grace.after_timeout >= GRACE).and_then(Job::grace);
        loop {
            let control = async {
                match job {
                    Some(job) => job.next_control().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                message = self.next_message() => match message {
                    Some((Message::Done(done), blob)) => {
                        self.note_background(done.writes);
                        let done = Box::new(Done { blob, ..done });
                        return match is_cancelled {
                            true => Ending::Cancelled(Some(done)),
                            false => Ending::Done { done, timeout },
                        };
                    }
                    Some((Message::MissedInterrupt, _)) if interrupted || is_cancelled => {
                        self.interrupt(started);
                    }
                    Some(_) => {}
                    None if is_cancelled => return Ending::Cancelled(None),
                    None => return Ending::Died,
                },
                control = control, if !is_cancelled => match control {
                    Control::Cancel => {
                        // A second interrupt would cut short the cleaning up after the first.
                        if !interrupted {
                            self.interrupt(started);
                        }
                        is_cancelled = true;
                        let allowed = (grace.computing_after_cancel)(now.elapsed());
                        last_chance = threads::time_computed(self.pid()).saturating_add(allowed);
                        deadline.set(clock::sleep(grace.after_cancel));
                    }
                    Control::Interrupt => {
                        if !std::mem::replace(&mut interrupted, true) {
                            deadline.set(clock::sleep(longer_grace().unwrap_or(GRACE)));
                        }
                        self.interrupt(started);
                    }
                    Control::SetDeadline(_) if interrupted => {}
                    Control::SetDeadline(left) => {
                        let left = left.unwrap_or(Duration::MAX);
                        limit = left.saturating_add(Duration::from_secs(now.elapsed().as_secs()));
                        deadline.set(clock::sleep(left));
                    }
                },
                () = &mut deadline => {
                    // An answer that is already in the pipe came in time.
                    self.ends.drain();
                    deadline.set(clock::sleep(longer_grace().unwrap_or(grace.after_timeout)));
                    if self.messages.is_empty() {
                        if is_cancelled {
                            return Ending::Cancelled(None);
                        }
                        if interrupted {
                            return self.give_up(timeout).await;
                        }
                        (timeout, interrupted) = (Some(limit), true);
                        self.interrupt(started);
                    }
                }
                () = tokio::time::sleep(LOOK_AT_CANCELLED_EVERY), if is_cancelled => {
                    if threads::time_computed(self.pid()) > last_chance {
                        deadline.set(clock::sleep(Duration::ZERO));
                    }
                }
                () = sleep_until(next_progress) => {
                    next_progress = Instant::now() + PROGRESS_EVERY;
                    let line = output.latest_line();
                    if line != std::mem::replace(&mut progress, line.clone()) {
                        job.inspect(|job| job.log.push(&Event::Progress(line)));
                    }
                }
                () = output.queued.notified() => {
                    job.inspect(|job| job.forward(&output));
                }
            }
        }
    }

    /// Ends once the snapshot has been taken or has failed, or the kernel has died. If this future
    /// is dropped with the snapshot, the kernel takes it when it can, and it exits at once.
    pub(crate) async fn freeze(&mut self, frozen: &Frozen, descriptor: OwnedFd) {
        self.note_background(self.writes.map(|old| threads::writes(self.pid()).unwrap_or(old)));
        let _ = self.send(&Command::Freeze, Some(descriptor)).await;
        tokio::select! {
            biased;
            () = frozen.arrival() => {}
            () = self.process.exit() => return,
        }
        if matches!(frozen.ready().await, Err(SnapshotError::NotTaken)) {
            // A dying process closes its descriptors some time before it is seen to exit.
            let _ = clock::timeout(PATIENCE, self.process.exit()).await;
        }
    }

    pub(crate) fn has_background(&self) -> bool {
        self.writes.is_some() && self.is_alive()
    }

    /// Whether background work has written anything since the latest snapshot.
    pub(crate) fn has_written(&self) -> bool {
        self.writes.is_some_and(|before| threads::writes(self.pid()) > Some(before))
    }

    /// Growth and writes count from now.
    pub(super) fn note_background(&mut self, writes: Option<u64>) {
        self.writes = writes;
        if writes.is_some() {
            self.process.note_faults();
        }
    }

    /// Between cells, this ends the task that has the event loop, if that is in Python code.
    pub(crate) fn interrupt_task(&self) {
        self.process.signal(Signal::INT);
    }

    /// Notes the suspects of a kernel that does not answer. True if they are other threads.
    pub(crate) async fn find_blockers(&self, is_background: bool) -> bool {
        let blockers = threads::blockers(self.pid(), is_background).await;
        let is_named = blockers.iter().any(|tid| *tid != self.pid());
        self.process.suspects.set(Some(blockers));
        is_named
    }

    /// Has Python write down where it is, which it does even from inside a C call.
    pub(crate) async fn dump_stacks(&self) {
        let length = || self.ends.last_words.borrow().len();
        let before = length();
        let mut heard = before;
        self.process.signal(Signal::STKFLT);
        for _ in 0..100 {
            tokio::time::sleep(Duration::from_millis(2)).await;
            if length() > before && length() == std::mem::replace(&mut heard, length()) {
                break;
            }
        }
    }

    pub(crate) fn clear_suspects(&self) {
        self.process.suspects.take();
    }

    /// Subprocesses of earlier cells, such as a server, are left alone.
    fn interrupt(&self, cell_started: u64) {
        self.process.signal(Signal::INT);
        for process in self.processes.running() {
            if process.kernel == Some(self.process.pid)
                && process.pid != self.process.pid
                && process.started >= cell_started
            {
                kill(process.pid, Signal::INT);
            }
        }
    }

    async fn give_up(&self, timeout: Option<Duration>) -> Ending {
        self.find_blockers(false).await;
        self.dump_stacks().await;
        Ending::Hung { timeout }
    }
}
