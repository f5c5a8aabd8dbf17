//! What the guest answers. All of it is data, which the host puts into words.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Failure, Image, JobId, Label, Loss, Note, Output, Refusal, Restored, SnapshotError, Unavailable,
};

/// An entry of a job's log. Any other request gets just an `Answer` or a `Refused`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event<T> {
    /// A rich cell's turn has come, and this is the number that it will get.
    Running {
        number: u32,
    },
    /// The latest line of output. Only the latest is kept, and no cursor counts it.
    Progress(String),
    Output(Output),
    /// For the next reply, whichever tool gives it.
    Note(Note),
    /// Stands for events that the log had to drop, and moves the cursor by that many.
    Skipped {
        events: u64,
    },
    Answer(T),
    Refused(Refusal),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Started {
    pub python_version: String,
    /// Why there are no snapshots, if there are none.
    pub snapshots_off: Option<SnapshotError>,
    pub failed_preloads: Vec<FailedPreload>,
}

/// A module of `--preload`, and the exception that it raised.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedPreload {
    pub module: String,
    #[serde(rename = "type")]
    pub name: String,
    pub message: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// What was printed or shown, as a terminal would leave it, cut to the limit.
    pub text: String,
    pub images: Vec<Image>,
    pub cut: Option<crate::Cut>,
    /// What a called function returned.
    pub value: Value,
    /// The number that the code ran under. None for a call that ran no cell.
    pub cell: Option<u32>,
    /// How long it ran in the live kernel.
    pub duration: Duration,
    pub failure: Option<Failure>,
    /// Set if the cell was taken back.
    pub restored: Option<Restored>,
    pub notes: Vec<Note>,
    /// The id of the state that the branch is now in.
    pub state: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum LastError {
    None,
    /// The error with its frame's locals, as the kernel gives them.
    Frame(Value),
    NoFrame {
        failure: Failure,
        /// As in [`Outcome`].
        cell: Option<u32>,
        /// None if no snapshot holds the frame.
        cause: Option<Refusal>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Evaluation {
    /// The innermost frame of the user's code. None if none of that was running.
    pub frame: Option<crate::Frame>,
    #[serde(default)]
    pub printed: String,
    /// The value's `repr`, or the exception.
    pub value: Result<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    pub label: Label,
    pub replaced: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Forked {
    pub branch: u32,
    pub losses: Vec<Loss>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BranchInfo {
    pub branch: u32,
    pub parent: Option<u32>,
    /// The latest job that was started in it, if that has not ended.
    pub job: Option<JobId>,
}

/// Each map goes from a variable's name to a line about it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Difference {
    pub added: BTreeMap<String, String>,
    pub removed: BTreeMap<String, String>,
    pub changed: BTreeMap<String, String>,
    pub unchanged: usize,
    /// Replies give these beside the variables, not among them.
    #[serde(default, skip_serializing)]
    pub files: FileChanges,
}

/// A folder's name ends with a slash.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FileChanges {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub changed: Vec<String>,
    /// How many more there are than the lists hold.
    pub more: usize,
    /// Why there is no history to tell, if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown: Option<Unavailable>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct History {
    pub state: u64,
    pub label: Label,
    /// How many cells have had a number.
    pub cells: u32,
    pub undo_steps: usize,
    pub snapshots: Vec<String>,
    /// The id of the state under each key.
    pub marks: BTreeMap<String, u64>,
    pub memory_bytes: Option<u64>,
    pub memory_limit_bytes: u64,
}

/// A state in the sandbox's tree, and the step that made it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub state: u64,
    /// The state that the step began in. None for a clean start.
    pub parent: Option<u64>,
    pub label: Label,
    pub branch: u32,
    pub job: JobId,
    /// None for a call that ran no cell.
    pub code: Option<String>,
    pub output: String,
    /// Whether the step failed, and its effects were kept.
    pub failed: bool,
    pub duration: Duration,
}
