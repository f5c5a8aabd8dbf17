//! Takes a snapshot of a kernel in the middle of a command. `inside.py` has the other side.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::Signal;
use takeback_wire::{Refusal, clock, encode};

use super::{Command, Ends, Kernel, PATIENCE};
use crate::frozen::Frozen;
use crate::processes::Tracked;

const FIRST_PAUSE: Duration = Duration::from_millis(20);

/// Reaches a kernel while the job that runs in it has the [`Kernel`].
#[derive(Clone)]
pub(crate) struct BusyKernel {
    process: Rc<Tracked>,
    ends: Rc<Ends>,
}

impl Kernel {
    pub(crate) fn while_busy(&self) -> BusyKernel {
        BusyKernel { process: self.process.clone(), ends: self.ends.clone() }
    }
}

impl BusyKernel {
    pub(crate) fn pid(&self) -> i32 {
        self.process.pid
    }

    /// Ends once the snapshot has been taken or has failed. If the command ends first, the
    /// snapshot is of the state that it left.
    pub(crate) async fn freeze(&self, frozen: &Frozen, descriptor: OwnedFd) -> Result<(), Refusal> {
        let asking = async {
            let command = encode(&Command::Freeze, 0).unwrap_or_default();
            let _ = self.ends.send(&command, Some(descriptor)).await;
            // Python misses a signal that comes just before it starts to wait.
            let mut pause = FIRST_PAUSE;
            loop {
                if !would_wake_early(self.process.pid) {
                    self.process.signal(Signal::URG);
                    pause *= 2;
                }
                tokio::time::sleep(pause).await;
            }
        };
        let answered = async {
            tokio::select! {
                biased;
                () = frozen.arrival() => {}
                () = self.process.exit() => {}
                () = asking => {}
            }
        };
        clock::timeout(PATIENCE, answered).await.map_err(|_| Refusal::InNativeCode)
    }
}

/// Whether the main thread is in a wait that a signal would end for good, as C's `sleep` is.
/// Python's own sleeps name a moment to wake at, and go on after the handler.
fn would_wake_early(pid: i32) -> bool {
    let call = std::fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap_or_default();
    let mut words = call.split(' ');
    match words.next().and_then(|number| number.parse().ok()) {
        Some(libc::SYS_nanosleep | libc::SYS_pause) => true,
        Some(libc::SYS_clock_nanosleep) => words.nth(1) == Some("0x0"),
        _ => false,
    }
}
