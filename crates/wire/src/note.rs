//! What a reply should tell beside its cell's output.

use serde::{Deserialize, Serialize};

use crate::{Failure, FileNote, Label, Restored, SnapshotError};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Note {
    NoSnapshot {
        label: Label,
        cause: SnapshotError,
    },
    /// A failed cell was to be taken back, but there was no snapshot.
    NoRollback,
    EndedBetweenCells {
        failure: Option<Failure>,
        restored: Restored,
    },
    /// Background work kept a cell from starting. If nothing was `restored`, an interrupt did.
    BackgroundBlocked {
        restored: Option<Restored>,
    },
    /// To stay within the memory limit.
    UndoStepsDropped {
        dropped: usize,
        left: usize,
    },
    /// A `!command` of the cell failed. A negative status is a signal.
    ExitStatus {
        command: String,
        status: i32,
    },
    Cancelled {
        result: Cancellation,
    },
    Files {
        note: FileNote,
    },
}

/// What became of a job whose answer nobody read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Cancellation {
    TakenBack(Restored),
    /// Follows `TakenBack`: the state in which the cell stopped can be restored by this name.
    StateKept(String),
    /// What the cell had printed that no reply has shown.
    Printed(String),
    /// The cell was stopped, but there was no snapshot to go back to.
    Stopped,
    /// The step had finished.
    Finished(Label),
    /// An undo, a restore or a reset, which cannot stop half-way.
    Restored(Restored),
    Saved(String),
    Deleted(String),
}
