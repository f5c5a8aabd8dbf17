//! States, and what comes of going back to one.

use serde::{Deserialize, Serialize};

use crate::{FileChange, FileNote};

/// Where a state stands among the cells. Saves store it, so its variants must keep their shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Label {
    CleanStart,
    AfterCell(u32),
    /// After a step that took no number, when this many cells had had one.
    AfterCall(u32),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Restored {
    pub state: u64,
    /// None if no snapshot was left and Python started afresh.
    pub label: Option<Label>,
    /// Why the state asked for would not wake, if this is an older one.
    pub fell_back: Option<SnapshotError>,
    pub losses: Vec<Loss>,
    pub removed_variables: Vec<String>,
    pub files: Vec<FileNote>,
    /// Where files were to be taken back, the binds that the history does not cover.
    pub uncovered_binds: Vec<String>,
}

/// Something that a restore or a fork could not bring along.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Loss {
    /// An open file has grown at its end. The handle works.
    Appended {
        path: String,
    },
    /// An open file has changed otherwise, so the handle is disabled.
    Changed {
        path: String,
    },
    /// Another process has the lock now, so the handle is disabled.
    Locked {
        path: String,
    },
    /// The parent of a branch keeps the handle.
    Left {
        path: String,
    },
    /// A writable shared mapping, whose contents no snapshot holds.
    Mapping {
        path: String,
    },
    /// A socket could not be bound again.
    Unbound {
        address: String,
    },
    /// A device, or a file that could not be opened again.
    Closed {
        path: String,
    },
    /// The address is that of the other end, or empty if that has none.
    Connection {
        address: String,
    },
    /// A pipe to another process.
    Pipe,
    SubprocessesEnded {
        names: Vec<String>,
    },
    /// The parent of a branch keeps the subprocess.
    SubprocessStays {
        name: String,
    },
    /// It had crashed, exited, hung or outgrown the memory.
    ThreadStopped {
        name: String,
    },
    TasksCancelled {
        names: Vec<String>,
    },
    /// One of these threads and tasks had done so, and nothing showed which.
    SuspectsStopped {
        names: Vec<String>,
    },
    /// They were under way in the snapshot, and go on from there.
    Rewound {
        threads: Vec<String>,
        tasks: Vec<String>,
    },
    /// They were under way, and go on in both a branch and its parent.
    Doubled {
        threads: Vec<String>,
        tasks: Vec<String>,
    },
    File(FileChange),
    MoreFiles {
        count: usize,
    },
}

/// Why there is no snapshot, or why one would not wake.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SnapshotError {
    /// By `--no-snapshots`.
    Disabled,
    Unsupported,
    ThreadWouldNotPause,
    NotTaken,
    /// Its process has ended, or was dropped to free memory.
    Gone,
    CloneDidNotAnswer,
    CloneDied,
    /// No image can hold it.
    MapsDevice {
        path: String,
    },
    /// Of the commands that its kernel takes.
    OtherVersion {
        theirs: u32,
        ours: u32,
    },
    Os(String),
}

impl From<std::io::Error> for SnapshotError {
    fn from(error: std::io::Error) -> Self {
        Self::Os(error.to_string())
    }
}
