//! Sees one command through: its timeout, interruption, cancellation and progress.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use takeback_wire::{Event, clock};
use tokio::time::{Instant, sleep_until};

use super::{Done, Ending, Kernel, Message};
use crate::job::{Control, Job};
use crate::processes::{kill, ticks_since_boot};

/// How long an interrupted cell has to stop.
pub(crate) const GRACE: Duration = Duration::from_secs(1);
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

impl Kernel {
    /// With a `descriptor`, the kernel freezes a snapshot on it straight after its answer.
    /// Unless the ending is `Done` or `Stirred`, the kernel is of no more use.
    pub(crate) async fn run(
        &mut self,
        command: &Value,
        descriptor: Option<OwnedFd>,
        timeout: Option<Duration>,
        job: Option<&Job>,
    ) -> Ending {
        self.run_with_grace(command, descriptor, timeout, GRACE, job).await
    }

    /// `grace` is how long the command has to stop after its timeout.
    pub(crate) async fn run_with_grace(
        &mut self,
        command: &Value,
        descriptor: Option<OwnedFd>,
        timeout: Option<Duration>,
        grace: Duration,
        job: Option<&Job>,
    ) -> Ending {
        while self.messages.try_recv().is_ok() {}
        let (started, now) = (ticks_since_boot(), Instant::now());
        let mut limit = timeout.unwrap_or(Duration::MAX);
        let mut deadline = std::pin::pin!(clock::sleep(limit));
        let mut next_progress = now + PROGRESS_EVERY;
        let (mut timeout, mut interrupted) = (None, false);
        let sending = clock::timeout(limit.saturating_add(GRACE), self.send(command, descriptor));
        if sending.await.is_err() {
            return self.give_up(Some(limit)).await;
        }
        let output = self.ends.output.clone();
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
                    Some((Message::Done(done), blob)) => return Ending::Done { done: Box::new(Done { blob, ..done }), timeout },
                    Some((Message::Stirred, _)) => return Ending::Stirred,
                    Some(_) => {}
                    None => return Ending::Died,
                },
                control = control => match control {
                    Control::Cancel => {
                        self.interrupt(started);
                        return Ending::Cancelled;
                    }
                    Control::Interrupt => {
                        if !std::mem::replace(&mut interrupted, true) {
                            deadline.set(clock::sleep(GRACE));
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
                    deadline.set(clock::sleep(grace));
                    if self.messages.is_empty() {
                        if interrupted {
                            return self.give_up(timeout).await;
                        }
                        (timeout, interrupted) = (Some(limit), true);
                        self.interrupt(started);
                    }
                }
                () = sleep_until(next_progress) => {
                    next_progress = Instant::now() + PROGRESS_EVERY;
                    job.inspect(|job| job.log.push(&Event::Progress(output.latest_line())));
                }
                () = output.queued.notified() => {
                    job.inspect(|job| job.forward(&output));
                }
            }
        }
    }

    /// Gives an interrupted cell its moment to stop, for when there is no snapshot to go back to.
    pub(crate) async fn has_stopped(&mut self) -> bool {
        matches!(clock::timeout(GRACE, self.next_message()).await, Ok(Some((Message::Done(_), _))))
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

    /// Has Python write down where it is, which it does even from inside a C call.
    async fn give_up(&mut self, timeout: Option<Duration>) -> Ending {
        self.process.signal(Signal::STKFLT);
        let mut heard = 0;
        for _ in 0..40 {
            tokio::time::sleep(Duration::from_millis(2)).await;
            let length = self.ends.last_words.borrow().len();
            if length > 0 && length == std::mem::replace(&mut heard, length) {
                break;
            }
        }
        Ending::Hung { timeout }
    }
}
