//! Runs `takeback enter-sandbox`, and holds on to the sandbox that it makes.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::enter::plan::{self, Plan, Status};

/// A running supervisor's stream and its keeper.
pub(super) struct Started {
    pub reader: BufReader<ChildStdout>,
    pub writer: ChildStdin,
    pub keeper: Keeper,
}

/// When dropped, has the keeper end the sandbox and remove its scratch folder.
pub(super) struct Keeper(Child);

/// This machine does not allow the namespaces that a plan asks for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refused(pub String);

pub(super) async fn start(program: &Path, plan: &Plan) -> anyhow::Result<Started> {
    let mut child = Command::new(program)
        .arg("enter-sandbox")
        .env_clear()
        .env(plan::VARIABLE, serde_json::to_string(plan)?)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        // Clients signal the server's whole group, and the keeper must outlive it to clean up.
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run '{}'", program.display()))?;
    let writer = child.stdin.take().context("no pipe to the sandbox")?;
    let mut reader = BufReader::new(child.stdout.take().context("no pipe from the sandbox")?);
    let keeper = Keeper(child);

    let mut line = String::new();
    reader.read_line(&mut line).await?;
    match serde_json::from_str(&line).context("the sandbox ended while it was being set up")? {
        Status::Ready => Ok(Started { reader, writer, keeper }),
        Status::Refused(reason) => Err(Refused(reason).into()),
        Status::Failed(reason) => bail!("cannot start the sandbox: {reason}"),
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // The child has not been waited for, so its id cannot have been given to another process.
        if let Some(pid) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }
}
