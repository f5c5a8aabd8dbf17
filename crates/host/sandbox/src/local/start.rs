//! Runs `takeback enter-sandbox`, and holds on to the sandbox that it makes.

use std::path::Path;
use std::process::Stdio;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};
use takeback_wire::SetAsideFolder;
use takeback_wire::plan::{self, Plan, Task, Walls};
use tokio::io::BufReader;
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::host::Folders;
use super::view;
use crate::watch::{Watch, Watched};
use crate::{Guest, Launched, status};

/// A running supervisor's stream and its keeper.
pub(super) struct Started {
    reader: BufReader<ChildStdout>,
    writer: ChildStdin,
    keeper: Keeper,
}

/// When dropped, has the keeper end the sandbox and remove its scratch folder. The child is not
/// waited for until then, so its id cannot be given to another process.
struct Keeper(Child);

/// Starts the supervisor. `program` is takeback's own, which the sandbox sees at `seen_at`.
pub(super) async fn start(
    program: &Path,
    walls: Walls,
    seen_at: &Path,
    guest: &Guest,
) -> anyhow::Result<Started> {
    let plan = Plan { walls, program: seen_at.to_owned(), workspace: guest.workspace.clone() };
    run(program, &Task::Start(plan)).await
}

impl Started {
    /// Mounts the covers again whenever one is lost, and ends the sandbox if that fails.
    pub(super) fn keep_covered(&self, program: &Path, watched: Watched) -> Watch {
        let (program, keeper) = (program.to_owned(), self.keeper.0.id().unwrap_or_default());
        watched.start(move |lost| {
            let task = Task::Cover { keeper, steps: lost.iter().map(view::cover).collect() };
            let program = program.clone();
            async move { run(&program, &task).await.map(drop).inspect_err(|_| end(keeper)) }
        })
    }

    pub(super) fn into_launched(
        self,
        guest: Guest,
        folders: Folders,
        watch: Option<Watch>,
    ) -> Launched {
        let set_aside = SetAsideFolder::Host(folders.workspace.set_aside.path().to_owned());
        Launched {
            reader: Box::new(self.reader),
            writer: Box::new(self.writer),
            guest: Guest { set_aside, ..guest },
            host_workspace: Some(folders.workspace.path.clone()),
            guard: Box::new((watch, self.keeper, folders)),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.0.id().into_iter().for_each(end);
    }
}

async fn run(program: &Path, task: &Task) -> anyhow::Result<Started> {
    let mut child = Command::new(program)
        .arg("enter-sandbox")
        .env_clear()
        .env(plan::VARIABLE, serde_json::to_string(task)?)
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

fn end(keeper: u32) {
    if let Some(pid) = keeper.try_into().ok().and_then(Pid::from_raw) {
        let _ = kill_process(pid, Signal::TERM);
    }
}
