//! Runs the guest's `enter-sandbox`, and holds on to the sandbox that it makes.

use std::path::Path;
use std::process::Stdio;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};
use takeback_wire::plan::{self, Plan, Task, Walls};
use tokio::io::BufReader;
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::{Guest, status};

/// A running supervisor's stream and its keeper.
pub(super) struct Started {
    pub reader: BufReader<ChildStdout>,
    pub writer: ChildStdin,
    pub keeper: Keeper,
}

/// When dropped, has the keeper end the sandbox and remove its scratch folder. The child is not
/// waited for until then, so its id cannot be given to another process.
pub(super) struct Keeper(Child);

/// Starts the supervisor. `program` is takeback's own, which the sandbox sees at `seen_at`.
pub(super) async fn start(
    program: &Path,
    walls: Walls,
    seen_at: &Path,
    guest: &Guest,
) -> anyhow::Result<Started> {
    let plan = Plan { walls, program: seen_at.to_owned(), workspace: guest.workspace.clone() };
    let mut child = Command::from(enter_sandbox(program, &Task::Start(plan))?)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        // Clients signal the server's whole group, and the keeper must outlive it to clean up.
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run '{}'", program.display()))?;
    let writer = child.stdin.take().context("no pipe to the sandbox")?;
    let mut reader = BufReader::new(child.stdout.take().context("no pipe from the sandbox")?);
    let keeper = Keeper(child);
    status::ready(&mut reader).await?;
    Ok(Started { reader, writer, keeper })
}

/// Fails with [`status::Refused`] if this machine refuses namespaces. Blocks.
pub(super) fn probe(program: &Path) -> anyhow::Result<()> {
    status::parse(&enter_sandbox(program, &Task::Probe)?.output()?.stdout)
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some(pid) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }
}

fn enter_sandbox(program: &Path, task: &Task) -> anyhow::Result<std::process::Command> {
    let mut command = std::process::Command::new(program);
    command.arg("enter-sandbox").env_clear().env(plan::VARIABLE, serde_json::to_string(task)?);
    Ok(command)
}
