//! What the server tells `takeback enter-sandbox`, and what it answers.

use std::path::PathBuf;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt};

/// The variable that carries the [`Task`], as JSON.
pub(crate) const VARIABLE: &str = "TAKEBACK_SANDBOX_TASK";

/// The first version of Landlock that can keep a sandbox from the host's Unix sockets.
pub(crate) const LANDLOCK_UNIX_SOCKETS: u32 = 9;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Task {
    Start(Plan),
    /// Mounts more in the running sandbox that has this keeper.
    Cover {
        keeper: u32,
        steps: Vec<Step>,
    },
    PrepareImage,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub walls: Walls,
    /// takeback's own program, as seen from inside.
    pub program: PathBuf,
    /// The workspace, as seen from inside.
    pub workspace: PathBuf,
}

/// Each `scratch` is a host folder to remove when the last process has ended.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Walls {
    Namespaces {
        scratch: PathBuf,
        steps: Vec<Step>,
        processes: u32,
    },
    Landlock {
        scratch: PathBuf,
        read: Vec<PathBuf>,
        write: Vec<PathBuf>,
    },
    /// A container runtime has built them, and only the seccomp filter is added.
    Container,
    None {
        scratch: PathBuf,
    },
}

/// One thing to put into the sandbox's file tree, which starts empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Step {
    pub guest: PathBuf,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Content {
    Host {
        path: PathBuf,
        access: Access,
    },
    /// What is there already, as a mount point, which can be neither renamed nor removed.
    Pinned(Access),
    /// An unreadable blank over what is there.
    Masked,
    Link(PathBuf),
    Text(String),
    Processes,
    Terminals,
    SharedMemory {
        size: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Access {
    Read,
    Write,
    Device,
}

/// The first line of the output. After `Ready`, the rest is the supervisor's.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Status {
    Ready,
    /// This machine does not let us have namespaces.
    Refused(String),
    Failed(String),
}

/// Marks a failure as the machine's refusal of namespaces, after which weaker walls may do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refused(pub String);

impl Refused {
    pub(crate) fn to(action: &str) -> Self {
        Self(format!("cannot {action}"))
    }
}

impl Task {
    /// `VARIABLE=value`, for a container's environment.
    pub(crate) fn assignment(&self) -> serde_json::Result<String> {
        Ok(format!("{VARIABLE}={}", serde_json::to_string(self)?))
    }
}

impl Status {
    /// Waits for the first line, and fails unless it is `Ready`.
    pub(crate) async fn read(output: &mut (impl AsyncBufRead + Unpin)) -> anyhow::Result<()> {
        let mut line = String::new();
        output.read_line(&mut line).await?;
        match serde_json::from_str(&line).ok().context("the sandbox did not start")? {
            Self::Ready => Ok(()),
            Self::Refused(reason) => Err(Refused(reason).into()),
            Self::Failed(reason) => bail!("cannot start the sandbox: {reason}"),
        }
    }
}
