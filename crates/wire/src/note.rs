//! What the next reply should tell, though its own cell did not cause it.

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
    /// The cell was stopped, but there was no snapshot to go back to.
    Stopped,
    /// The step had finished.
    Finished(Label),
    /// An undo, a restore or a reset, which cannot stop half-way.
    Restored(Restored),
    Saved(String),
    Deleted(String),
}
