//! The first process in the sandbox, and the Python kernel that it runs.
//!
//! The supervisor runs no user code. It holds each session's kernel, snapshots and history, so the
//! server needs no state of its own to use a sandbox. Its main loop runs on one thread.

#![cfg(target_os = "linux")]

mod branch;
mod caller;
mod files;
mod frozen;
mod kernel;
mod memory;
mod network;
mod output;
mod processes;
mod resident;
mod sandbox;
mod transfer;
mod watchdog;
mod workspace;

use std::io;
use std::rc::Rc;

use rustix::process::{DumpableBehavior, Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::OnceCell;
use tokio::task::{LocalSet, spawn_local};

use self::caller::Caller;
use self::network::Uplink;
use self::processes::Processes;
use self::resident::{Activity, Residency};
use self::sandbox::Sandbox;
use takeback_wire::stdio::{self, Reader, Writer};
use takeback_wire::{Channel, Link, Refusal, Request, Side};

/// Serves standard input and output, and ends every process in the sandbox when they close.
/// In a pod, it serves whichever servers attach, until the sandbox has been idle for too long.
///
/// `proxy` is a port that was opened for the proxy beforehand, where cells may reach no other.
pub fn run(proxy: Option<std::net::TcpListener>) -> io::Result<()> {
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
            if let Some(residency) = Residency::from_environment()? {
                return residency.serve(&supervisor).await;
            }
            let (reader, writer) = stdio::streams();
            supervisor.serve(reader, writer).await;
            Ok(())
        };
        tokio::select! {
            served = serving => served?,
            // As the first process we ignore it, since then only a cell can have sent it.
            _ = terminate.recv(), if !rustix::process::getpid().is_init() => {}
        }
        supervisor.processes.end_all();
        if let Some(Ok(sandbox)) = supervisor.sandbox.get() {
            sandbox.host.files.close();
        }
        Ok(())
    });
    runtime.shutdown_background();
    result
}

struct Supervisor {
    processes: Rc<Processes>,
    uplink: Rc<Uplink>,
    activity: Activity,
    sandbox: OnceCell<Result<Rc<Sandbox>, Refusal>>,
}

impl Supervisor {
    fn new(proxy: Option<std::net::TcpListener>) -> io::Result<Self> {
        Ok(Self {
            processes: Processes::start()?,
            uplink: Rc::new(Uplink::new(proxy)),
            activity: Activity::default(),
            sandbox: OnceCell::new(),
        })
    }

    /// Serves one connection from a server, until it closes.
    async fn serve(self: &Rc<Self>, reader: Reader, writer: Writer) {
        let (link, mut streams) = Link::start(reader, writer, Side::Supervisor);
        while let Some(stream) = streams.recv().await {
            self.uplink.prefer(&link);
            let (supervisor, request) = (self.clone(), self.clone().answer(Channel::new(stream)));
            spawn_local(async move { supervisor.activity.during(request).await });
        }
    }

    async fn answer(self: Rc<Self>, mut channel: Channel) {
        let Ok((request, _)) = channel.receiver.receive().await else { return };
        if let Request::Start(settings) = &request {
            let start = || Sandbox::start(*settings.clone(), self.processes.clone(), &self.uplink);
            self.sandbox.get_or_init(start).await;
        }
        let not_started = Err(Refusal::other("The sandbox has not been started."));
        let sandbox = match self.sandbox.get().unwrap_or(&not_started) {
            Ok(sandbox) => sandbox,
            Err(refusal) => return Caller::new(channel).refuse(refusal.clone()).await,
        };
        let workspace = &sandbox.host.workspace;
        match request {
            Request::Start(_) => Caller::new(channel).answer(Ok(&sandbox.started)).await,
            Request::Branch { branch, operation } => {
                sandbox.operate(branch, operation, Caller::new(channel)).await;
            }
            Request::Close { branch } => Caller::new(channel).answer(sandbox.close(branch)).await,
            Request::Branches => Caller::new(channel).answer(Ok(sandbox.branch_numbers())).await,
            Request::Upload { path } => transfer::upload(&sandbox.host, &path, channel).await,
            Request::Download { path, offset, length } => {
                transfer::download(workspace, &path, offset, length, channel).await;
            }
            Request::Remove { path } => transfer::remove(&sandbox.host, path, channel).await,
            Request::Exempt { path } => {
                sandbox.host.files.exempt(workspace.relative(&path)).await;
                Caller::new(channel).answer(Ok(())).await;
            }
        }
    }
}
