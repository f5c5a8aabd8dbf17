//! The first process in the sandbox, and the Python kernel that it runs.
//!
//! The supervisor runs no user code. It holds each session's kernel, snapshots and history, so the
//! server needs no state of its own to use a sandbox. Its main loop runs on one thread.

#![cfg(target_os = "linux")]

mod activity;
mod attach;
mod branch;
mod context;
mod detached;
mod enter;
mod files;
mod frozen;
mod image;
mod job;
mod kernel;
mod log;
mod memory;
mod network;
mod output;
mod processes;
mod resident;
mod sandbox;
mod saved;
mod state;
mod stored;
mod supervisor;
mod threads;
mod trace;
mod transfer;
mod tree;
mod uplink;
mod watchdog;
mod workspace;

use std::io;
use std::rc::Rc;

use rustix::process::{DumpableBehavior, Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::LocalSet;

pub use self::saved::{MANIFEST_SAMPLES, read_manifest};
use self::supervisor::Supervisor;

/// Runs the guest's command that the arguments name, if they name one. Call it before any thread
/// is started.
pub fn run_command() -> Option<anyhow::Result<()>> {
    Some(match std::env::args_os().nth(1)?.to_str()? {
        "enter-sandbox" => enter::enter(),
        "supervisor" => run(enter::proxy_listener()).map_err(Into::into),
        "attach" => attach::attach(),
        _ => return None,
    })
}

/// Serves standard input and output, and ends every process in the sandbox when they close.
/// In a pod, it serves whichever servers attach, until the sandbox has been idle for too long.
///
/// `proxy` is a port that was opened for the proxy beforehand, where cells may reach no other.
fn run(proxy: Option<std::net::TcpListener>) -> io::Result<()> {
    // Cells run as the same user, and must not reach our descriptors or memory through /proc.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let current = Some(most.map_or(65_536, |most| most.min(65_536)));
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum: most });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = LocalSet::new().block_on(&runtime, async {
        let supervisor = Rc::new(Supervisor::new(proxy)?);
        let mut terminate = signal(SignalKind::terminate())?;
        // In a terminal, Ctrl-C is the server's to handle.
        let _interrupt = signal(SignalKind::interrupt())?;
        let serving = async {
            if let Ok(residency) = std::env::var(takeback_wire::attach::RESIDENCY) {
                return resident::serve(serde_json::from_str(&residency)?, &supervisor).await;
            }
            let (reader, writer) = takeback_wire::stdio::streams();
            supervisor.serve(reader, writer).await;
            Ok(())
        };
        tokio::select! {
            served = serving => served?,
            // As the first process we ignore it, since then only a cell can have sent it.
            _ = terminate.recv(), if !rustix::process::getpid().is_init() => {}
        }
        supervisor.shut_down().await;
        Ok(())
    });
    runtime.shutdown_background();
    result
}
