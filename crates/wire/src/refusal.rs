//! Requests that were not carried out, and so changed nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::saved::SaveError;
use crate::{Failure, Label, Shortfall, SnapshotError};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Refusal {
    NotBooted,
    ProxyNotStarted {
        error: String,
    },
    PythonNotStarted {
        python: String,
        failure: Box<Failure>,
        printed: String,
    },
    /// Without a `module`, Python had not got as far as importing one.
    StartTimedOut {
        module: Option<String>,
        after: Duration,
    },
    PythonNotRunning,
    /// Background work kept it from answering, and there is no snapshot to ask instead.
    PythonBusy,
    /// The running cell did not come back to Python, so nothing could look inside it.
    InNativeCode,

    UnknownBranch,
    /// The branch was closed while the job ran.
    BranchClosed,
    TooManyBranches {
        limit: usize,
    },
    BranchNotStarted(SnapshotError),
    /// A parent and its branch would both write to this file.
    WriteLocked {
        path: String,
    },
    /// There was no such job, or its log has been dropped.
    UnknownJob,
    Cancelled,
    AnswerTooLarge,

    SnapshotsOff(SnapshotError),
    NoSnapshot {
        label: Label,
        cause: SnapshotError,
    },
    UnknownSnapshot {
        name: String,
        known: Vec<String>,
    },
    UnknownMark,
    BadSnapshotName {
        longest: usize,
    },
    TooManySnapshots {
        known: Vec<String>,
    },
    /// `named` has each snapshot's share of the memory, largest first.
    NoRoomForSnapshot {
        used: u64,
        limit: u64,
        named: Vec<(u64, String)>,
    },
    NoStepsGiven,
    UndoTooFar {
        steps: usize,
        reach: usize,
        oldest: Option<Label>,
    },
    CopyNotStarted(SnapshotError),
    FailedInCopy(Box<Failure>),
    Save(SaveError),
    Image(crate::ImageError),

    FileNotFound {
        path: String,
    },
    /// It is not the one that [`Overwrite::IfUnchanged`](super::Overwrite) expected.
    FileChanged {
        path: String,
    },
    NoRoomToRestore(Shortfall),
    NotAFile {
        path: String,
    },
    OutsideWorkspace {
        path: String,
        access: Access,
    },
    /// `error` is the operating system's.
    Io {
        access: Access,
        path: String,
        error: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    Read,
    Write,
    Delete,
    Run,
}

impl Refusal {
    pub fn io(access: Access, path: impl ToString, error: &std::io::Error) -> Self {
        Self::Io { access, path: path.to_string(), error: error.to_string() }
    }
}
