//! The second layer of walls, around each kernel of a sandbox that has no namespaces.
//!
//! The supervisor stays outside it. It hides its memory, so the broker could not read its calls.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};
use takeback_wire::plan::LANDLOCK_UNIX_SOCKETS;

use super::seccomp::{self, Filter};
use super::{broker, landlock};

/// Carries the [`Walls`] to the supervisor, as JSON.
pub(super) const VARIABLE: &str = "TAKEBACK_CELL_WALLS";

#[derive(Serialize, Deserialize)]
pub(super) struct Walls {
    pub ruleset: RawFd,
    /// The socket on which the broker takes each new filter's calls.
    pub broker: RawFd,
    pub abi: u32,
    pub is_weak: bool,
}

/// In the supervisor: every program that will run a user's code must be started through this.
pub(crate) fn confine(mut command: Command) -> io::Result<Command> {
    let Ok(walls) = std::env::var(VARIABLE) else { return Ok(command) };
    let Walls { ruleset, broker, abi, is_weak } = serde_json::from_str(&walls)?;
    // SAFETY: an inherited descriptor has no safe handle. Only `enter` sets the variable, to
    // descriptors that it leaves open, and nothing closes them.
    let [ruleset, broker] = [ruleset, broker].map(|raw| unsafe { BorrowedFd::borrow_raw(raw) });
    fcntl_setfd(ruleset, FdFlags::CLOEXEC)?;
    fcntl_setfd(broker, FdFlags::CLOEXEC)?;

    let mut rules = vec![seccomp::WITHOUT_NAMESPACES];
    if abi < LANDLOCK_UNIX_SOCKETS {
        rules.push(seccomp::WITHOUT_UNIX_SOCKETS);
    }
    if !is_weak {
        rules.push(seccomp::PATHS);
    }
    let filter = Filter::new(&rules)?;
    // SAFETY: the standard library has no safe way to confine a child. The hook only makes system
    // calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            landlock::restrict(ruleset)?;
            broker::hand_over(filter.install_with_listener()?, broker)
        });
    }
    Ok(command)
}
