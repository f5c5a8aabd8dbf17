//! The `enter-sandbox` command: the step between the server and the supervisor.
//!
//! Only a process with one thread can enter a user namespace, hence a program of its own. It forks.
//! The child builds the walls and becomes the supervisor, and the parent stays outside as its
//! keeper.

#![allow(unsafe_code)]

mod broker;
mod cells;
mod keeper;
mod landlock;
mod mounts;
mod namespaces;
mod seccomp;

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use takeback_shared::entry::remove_entry;
use takeback_wire::attach::RESIDENCY;
use takeback_wire::plan::{self, Landlock, Plan, Status, Task, Walls};

use self::broker::Broker;
pub(crate) use self::cells::confine;
use self::keeper::Keeper;
use self::landlock::Layer;

/// Tells the supervisor the descriptor of the one port that the sandbox may connect to.
const PROXY_LISTENER: &str = "TAKEBACK_PROXY_LISTENER";

/// Call it before any thread is started.
pub(crate) fn enter() -> ! {
    let status = match run() {
        Ok(()) => Status::Ready,
        Err(error) if error.is::<Refused>() => Status::Refused(format!("{error:#}")),
        Err(error) => Status::Failed(format!("{error:#}")),
    };
    announce(&status);
    std::process::exit(i32::from(!matches!(status, Status::Ready)))
}

/// In the supervisor: the port that [`enter`] opened for the proxy, if it did. Call it only once.
pub(crate) fn proxy_listener() -> Option<TcpListener> {
    let descriptor = std::env::var(PROXY_LISTENER).ok()?.parse().ok()?;
    // SAFETY: an inherited descriptor has no safe handle. Only `start` sets the variable, to a
    // listener that it leaves open for this process, and nothing else here takes it.
    let listener = unsafe { TcpListener::from_raw_fd(descriptor) };
    rustix::io::fcntl_setfd(&listener, rustix::io::FdFlags::CLOEXEC).ok()?;
    Some(listener)
}

/// Marks a failure as the machine's refusal of namespaces, after which other walls may do.
#[derive(Debug, thiserror::Error)]
#[error("cannot {0}")]
struct Refused(&'static str);

fn run() -> anyhow::Result<()> {
    let task = std::env::var(plan::VARIABLE).context("only takeback itself runs this command")?;
    close_inherited_descriptors()?;
    match serde_json::from_str(&task)? {
        Task::Start(plan) => match start(&plan)? {},
        Task::Probe => namespaces::create().and_then(|()| namespaces::separate()),
    }
}

fn start(plan: &Plan) -> anyhow::Result<Infallible> {
    let is_root = process::getuid().is_root();
    if let Walls::Namespaces { scratch, .. } = &plan.walls {
        namespaces::create().inspect_err(|_| drop(remove_entry(scratch)))?;
    }
    // A crash is routine here, and a core dump would stall it and fill the workspace.
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let mut supervisor = Command::new(&plan.program);
    supervisor.arg("supervisor").env_clear();

    match &plan.walls {
        Walls::Namespaces { scratch, steps, processes } => {
            leave_keeper(scratch, |_| {})?;
            namespaces::furnish(scratch, steps, *processes, is_root)?;
            drop_capabilities()?;
            seccomp::install(&[seccomp::ALWAYS])?;
        }
        Walls::Landlock { scratch, rules } => under_landlock(scratch, rules, &mut supervisor)?,
        Walls::Container => {
            rustix::fs::access(&plan.workspace, rustix::fs::Access::WRITE_OK).with_context(
                || {
                    let user = process::getuid().as_raw();
                    format!("the container's user, {user}, cannot write to the workspace")
                },
            )?;
            drop_capabilities()?;
            seccomp::install(&[seccomp::ALWAYS])?;
            supervisor.envs(std::env::var_os(RESIDENCY).map(|terms| (RESIDENCY, terms)));
        }
        Walls::None { scratch } => leave_keeper(scratch, |_| {})?,
    }
    std::env::set_current_dir(&plan.workspace).context("cannot enter the workspace")?;
    announce(&Status::Ready);
    let error = supervisor.exec();
    eprintln!("takeback: cannot run '{}' in the sandbox: {error}", plan.program.display());
    std::process::exit(1)
}

/// Confines the supervisor, and leaves it the means to confine each kernel further.
fn under_landlock(
    scratch: &Path,
    rules: &Landlock,
    supervisor: &mut Command,
) -> anyhow::Result<()> {
    // The keeper acts for cells, so must have no right that they lack.
    drop_capabilities()?;
    let shared_memory = scratch.join("shm");
    std::fs::create_dir(&shared_memory)?;
    let (outer, inner) = UnixStream::pair()?;
    leave_keeper(scratch, |child| Broker::start(outer, child, rules, &shared_memory))?;

    let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot open a port")?;
    let port = proxy.local_addr()?.port();
    let ruleset = |layer| landlock::ruleset(rules, layer, &shared_memory, port);
    let walls = cells::Walls {
        ruleset: keep_open(ruleset(Layer::Cells)?)?,
        broker: keep_open(inner.into())?,
        abi: rules.abi,
        is_weak: rules.is_weak,
    };
    landlock::restrict(ruleset(Layer::Supervisor)?.as_fd())?;
    seccomp::install(&[seccomp::ALWAYS])?;
    supervisor.env(cells::VARIABLE, serde_json::to_string(&walls)?);
    supervisor.env(PROXY_LISTENER, keep_open(proxy.into())?.to_string());
    Ok(())
}

/// Leaves a descriptor open for the supervisor.
fn keep_open(descriptor: OwnedFd) -> io::Result<RawFd> {
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::empty())?;
    Ok(descriptor.into_raw_fd())
}

/// Forks, and returns only in the child. The parent first calls `in_keeper` with the child's id.
fn leave_keeper(scratch: &Path, in_keeper: impl FnOnce(Pid)) -> anyhow::Result<()> {
    let keeper = Keeper::new()?;
    // SAFETY: the standard library cannot fork. This process has one thread, so the child may do
    // whatever the parent could.
    let child = unsafe { libc::fork() };
    check(child).context("cannot start a process")?;
    if let Some(child) = Pid::from_raw(child) {
        in_keeper(child);
        keeper.keep(child, scratch);
    }
    keeper.leave()?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // Without a controlling terminal, nothing inside can type into the user's.
    process::setsid()?;
    Ok(())
}

fn drop_capabilities() -> anyhow::Result<()> {
    use rustix::thread::{self, CapabilitySet, CapabilitySets};

    // Fails at the first capability that this kernel does not know, or if there were none.
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        if thread::remove_capability_from_bounding_set(capability).is_err() {
            break;
        }
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    Ok(thread::set_no_new_privs(true)?)
}

fn announce(status: &Status) {
    let line = serde_json::to_string(status).unwrap_or_default();
    // If the server has gone, the keeper notices.
    let _ = writeln!(io::stdout(), "{line}");
}

/// The server's own parent may have left it descriptors, and each would be a way out.
fn close_inherited_descriptors() -> anyhow::Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd").context("cannot read /proc")?.flatten();
    let open: Vec<i32> = entries.filter_map(|e| e.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: no value owns these descriptors, so there is no safe handle to drop and none
        // that is left dangling.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

/// Turns the result of a C call into Rust's.
fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
