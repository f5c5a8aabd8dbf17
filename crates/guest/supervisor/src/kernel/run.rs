//! Sees one command through: its timeout, interruption, cancellation and progress.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Done, Ending, Kernel, Message};
use crate::caller::{Caller, Wish};
use crate::processes::{kill, ticks_since_boot};
use takeback_wire::Event;

/// How long an interrupted cell has to stop.
pub(crate) const GRACE: Duration = Duration::from_secs(1);
const PROGRESS_EVERY: Duration = Duration::from_millis(500);
const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

impl Kernel {
    /// With a `descriptor`, the kernel freezes a snapshot on it straight after its answer.
    /// Unless the ending is `Done` or `Stirred`, the kernel is of no more use.
    pub(crate) async fn run(
        &mut self,
        command: &Value,
        descriptor: Option<OwnedFd>,
        timeout: Option<Duration>,
        caller: Option<&mut Caller>,
    ) -> Ending {
        self.run_with_grace(command, descriptor, timeout, GRACE, caller).await
    }

    /// `grace` is how long the command has to stop after its timeout.
    pub(crate) async fn run_with_grace(
        &mut self,
        command: &Value,
        descriptor: Option<OwnedFd>,
        timeout: Option<Duration>,
        grace: Duration,
        mut caller: Option<&mut Caller>,
    ) -> Ending {
        while self.messages.try_recv().is_ok() {}
        let (started, now) = (ticks_since_boot(), Instant::now());
        let mut deadline = now + timeout.unwrap_or(NEVER).min(NEVER);
        let mut next_progress = now + PROGRESS_EVERY;
        let (mut timed_out, mut interrupted) = (false, false);
        if timeout_at(deadline + GRACE, self.send(command, descriptor)).await.is_err() {
            return self.give_up(true).await;
        }
        let output = self.ends.output.clone();
        loop {
            let wish = async {
                match &mut caller {
                    Some(caller) => caller.wish().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                message = self.next_message() => match message {
                    Some((Message::Done(done), blob)) => return Ending::Done { done: Box::new(Done { blob, ..done }), timed_out },
                    Some((Message::Stirred, _)) => return Ending::Stirred,
                    Some(_) => {}
                    None => return Ending::Died,
                },
                wish = wish => {
                    if wish == Wish::Cancel {
                        self.interrupt(started);
                        return Ending::Cancelled;
                    }
                    if !std::mem::replace(&mut interrupted, true) {
                        deadline = Instant::now() + GRACE;
                    }
                    self.interrupt(started);
                }
                () = sleep_until(deadline) => {
                    if interrupted {
                        return self.give_up(timed_out).await;
                    }
                    (timed_out, interrupted, deadline) = (true, true, Instant::now() + grace);
                    self.interrupt(started);
                }
                () = sleep_until(next_progress) => {
                    next_progress = Instant::now() + PROGRESS_EVERY;
                    if let Some(caller) = &mut caller {
                        caller.tell(Event::Progress(output.latest_line())).await;
                    }
                }
                () = output.queued.notified() => if let Some(caller) = &mut caller {
                    caller.forward(&output).await;
                },
            }
        }
    }

    /// Gives an interrupted cell its moment to stop, for when there is no snapshot to go back to.
    pub(crate) async fn has_stopped(&mut self) -> bool {
        matches!(
            tokio::time::timeout(GRACE, self.next_message()).await,
            Ok(Some((Message::Done(_), _)))
        )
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
    async fn give_up(&mut self, timed_out: bool) -> Ending {
        self.process.signal(Signal::STKFLT);
        let mut heard = 0;
        for _ in 0..40 {
            tokio::time::sleep(Duration::from_millis(2)).await;
            let length = self.ends.last_words.borrow().len();
            if length > 0 && length == std::mem::replace(&mut heard, length) {
                break;
            }
        }
        Ending::Hung { timed_out }
    }
}
