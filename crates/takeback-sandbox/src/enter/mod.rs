//! `takeback enter-sandbox`: the step between the server and the supervisor.
//!
//! Only a process with one thread can enter a user namespace, hence a program of its own. It forks.
//! The child builds the walls and becomes the supervisor, and the parent stays outside as its
//! keeper.

#![allow(unsafe_code)]

mod keeper;
mod mounts;
mod namespaces;
pub(crate) mod plan;
mod seccomp;

use std::convert::Infallible;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};

use self::keeper::Keeper;
use self::plan::{Plan, Status, Walls};

/// The body of the hidden `enter-sandbox` command. Call it before any thread is started.
pub fn enter() -> ! {
    let Err(error) = run();
    announce(&match error.is::<namespaces::Refused>() {
        true => Status::Refused(format!("{error:#}")),
        false => Status::Failed(format!("{error:#}")),
    });
    std::process::exit(1)
}

fn run() -> anyhow::Result<Infallible> {
    let plan = std::env::var(plan::VARIABLE).context("only takeback itself runs this command")?;
    let plan: Plan = serde_json::from_str(&plan)?;
    close_inherited_descriptors()?;
    let is_root = process::getuid().is_root();
    if let Walls::Namespaces { .. } = plan.walls {
        namespaces::create()?;
    }

    let keeper = Keeper::new()?;
    // SAFETY: the standard library cannot fork. This process has one thread, so the child may do
    // whatever the parent could.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error()).context("cannot start a process");
    }
    if let Some(child) = Pid::from_raw(child) {
        keeper.keep(child, &plan);
    }
    keeper.leave()?;

    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // Without a controlling terminal, nothing inside can type into the user's.
    process::setsid()?;
    // A crash is routine here, and a core dump would stall it and fill the workspace.
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    match &plan.walls {
        Walls::Namespaces { steps, processes } => {
            namespaces::furnish(&plan.scratch, steps, *processes, is_root)?;
            namespaces::drop_capabilities()?;
            seccomp::install(&[seccomp::ALWAYS])?;
        }
        Walls::None => {}
    }
    std::env::set_current_dir(&plan.workspace).context("cannot enter the workspace")?;
    announce(&Status::Ready);
    let error = Command::new(&plan.program).arg("supervisor").env_clear().exec();
    eprintln!("takeback: cannot run '{}' in the sandbox: {error}", plan.program.display());
    std::process::exit(1)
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
