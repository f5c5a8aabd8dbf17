//! The first process in the sandbox, its wire messages, and the Python kernel that it runs.
//!
//! The supervisor runs no user code. It holds each session's kernel, snapshots and history, so the
//! server needs no state of its own to use a sandbox.

pub mod paths;
#[cfg(target_os = "linux")]
mod runtime;
pub mod stdio;
pub mod wire;

#[cfg(target_os = "linux")]
pub use runtime::run;
