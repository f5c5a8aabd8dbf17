//! What the host tells the guest's `enter-sandbox` command, and what that answers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The variable that carries the [`Task`], as JSON.
pub const VARIABLE: &str = "TAKEBACK_SANDBOX_TASK";

/// The user and group id that cells run as in a user namespace. Outside, it is the server's own.
pub const GUEST_ID: u32 = 1000;

/// The name of the account that cells run as, and of their machine.
pub const USER: &str = "takeback";

/// The first version of Landlock that can keep a sandbox from the host's TCP servers.
pub const LANDLOCK_PORTS: u32 = 4;

/// The first version of Landlock that can keep a sandbox from the host's Unix sockets.
pub const LANDLOCK_UNIX_SOCKETS: u32 = 9;

#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    Start(Plan),
    /// Only says whether this machine gives namespaces.
    Probe,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub walls: Walls,
    /// takeback's own program, as seen from inside.
    pub program: PathBuf,
    /// The workspace, as seen from inside.
    pub workspace: PathBuf,
}

/// Each `scratch` is a host folder to remove when the last process has ended.
#[derive(Debug, Serialize, Deserialize)]
pub enum Walls {
    Namespaces {
        scratch: PathBuf,
        steps: Vec<Step>,
        processes: u32,
    },
    Landlock {
        scratch: PathBuf,
        rules: Landlock,
    },
    /// A container runtime has built them, and only the seccomp filter is added.
    Container,
    None {
        scratch: PathBuf,
    },
}

/// What a sandbox without namespaces may touch.
#[derive(Debug, Serialize, Deserialize)]
pub struct Landlock {
    /// The version of Landlock to use, which is at most the kernel's.
    pub abi: u32,
    /// Leaves `/proc`, `/dev/shm` and files' attributes open, as the kernel cannot guard them.
    pub is_weak: bool,
    pub read: Vec<PathBuf>,
    /// With no symbolic link in them.
    pub write: Vec<PathBuf>,
    pub devices: Vec<PathBuf>,
}

/// One thing to put into the sandbox's file tree, which starts empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub guest: PathBuf,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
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
pub enum Access {
    Read,
    Write,
    Device,
}

/// The first line of the output. After `Ready`, the rest is the supervisor's.
#[derive(Debug, Serialize, Deserialize)]
pub enum Status {
    Ready,
    /// This machine does not let us have namespaces.
    Refused(String),
    Failed(String),
}
