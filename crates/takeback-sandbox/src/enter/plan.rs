//! What the server tells `takeback enter-sandbox`, and what it answers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The variable that carries the [`Plan`], as JSON.
pub(crate) const VARIABLE: &str = "TAKEBACK_SANDBOX_PLAN";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub walls: Walls,
    /// takeback's own program, as seen from inside.
    pub program: PathBuf,
    /// The workspace, as seen from inside.
    pub workspace: PathBuf,
    /// The host folder to remove when the last process has ended.
    pub scratch: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Walls {
    Namespaces { steps: Vec<Step>, processes: u32 },
    None,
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
