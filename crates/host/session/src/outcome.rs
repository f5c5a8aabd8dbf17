//! What a session's calls return: the guest's answers, with their wording.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use takeback_wire::{self as wire, FailedPreload, Image, Label, LastError};

use crate::wording::failure::Failure;
use crate::wording::note::{failed_preload, note};
use crate::wording::refusal::Refusal;
use crate::wording::state::{self, Restored};

#[derive(Clone, Debug)]
pub struct Started {
    pub python_version: String,
    /// Why there are no snapshots, if there are none.
    pub snapshots_off: Option<String>,
    pub failed_preloads: Vec<FailedPreload>,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// What was printed or shown, as a terminal would leave it, cut to the limit.
    pub text: String,
    pub images: Vec<Image>,
    /// What a called function returned.
    pub value: Value,
    pub failure: Option<Failure>,
    /// Set if the cell was taken back.
    pub restored: Option<Restored>,
    /// What the caller should know that this cell did not cause, a sentence each.
    pub notes: Vec<String>,
    /// The id of the state that the branch is now in.
    pub state: u64,
}

#[derive(Debug)]
pub struct Saved {
    pub replaced: bool,
    pub(crate) label: Label,
}

#[derive(Debug)]
pub struct History {
    pub state: u64,
    /// Such as `after cell 3`.
    pub label: String,
    pub is_clean_start: bool,
    /// How many cells have had a number.
    pub cells: u32,
    pub undo_steps: usize,
    pub snapshots: Vec<String>,
    /// The id of the state under each key.
    pub marks: BTreeMap<String, u64>,
    pub memory_bytes: Option<u64>,
    pub memory_limit_bytes: u64,
}

impl Started {
    /// A sentence on each module that could not be preloaded.
    pub fn preload_errors(&self) -> Vec<String> {
        self.failed_preloads.iter().map(failed_preload).collect()
    }
}

impl Outcome {
    /// For a call in a throw-away copy.
    pub fn into_value(self) -> Result<Value, Refusal> {
        self.failure.map_or(Ok(self.value), |failure| Err(Refusal::failed_in_copy(&failure)))
    }

    /// The output, then what went wrong, then what the state is now.
    pub fn report(&self) -> String {
        let failure = self.failure.as_ref().map(Failure::to_string);
        let restored = self.restored.as_ref().map(Restored::to_string);
        let parts = [Some(self.text.clone()), failure, restored];
        parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
    }
}

impl Saved {
    pub fn report(&self, name: &str) -> String {
        let replaced = if self.replaced { ", in place of the earlier one" } else { "" };
        let moment = state::moment(self.label);
        format!("Snapshot '{name}' saved. It holds the state as of {moment}{replaced}.")
    }
}

/// The reply of the `last_error` tool.
pub(crate) fn last_error(last: LastError) -> Value {
    match last {
        LastError::None => json!({"error": null}),
        LastError::Frame(frame) => frame,
        LastError::NoFrame { failure, cell, cause } => {
            let error = Failure::new(failure, cell).error;
            let cause = cause.map_or(
                "the process did not survive the error, or there is no snapshot of it".to_owned(),
                |cause| Refusal::from(cause).message,
            );
            json!({
                "type": error.name, "message": error.message, "line": error.line, "excerpt": error.excerpt,
                "locals": null, "note": format!("The frame cannot be shown or evaluated in: {cause}"),
            })
        }
    }
}

impl From<wire::Started> for Started {
    fn from(started: wire::Started) -> Self {
        Self {
            python_version: started.python_version,
            snapshots_off: started.snapshots_off.map(|cause| state::snapshot_error(&cause)),
            failed_preloads: started.failed_preloads,
        }
    }
}

impl From<wire::Outcome> for Outcome {
    fn from(outcome: wire::Outcome) -> Self {
        Self {
            text: outcome.text,
            images: outcome.images,
            value: outcome.value,
            failure: outcome.failure.map(|failure| Failure::new(failure, outcome.cell)),
            restored: outcome.restored.map(Restored::from),
            notes: outcome.notes.into_iter().map(note).collect(),
            state: outcome.state,
        }
    }
}

impl From<wire::History> for History {
    fn from(history: wire::History) -> Self {
        Self {
            state: history.state,
            label: state::label(history.label),
            is_clean_start: history.label == Label::CleanStart,
            cells: history.cells,
            undo_steps: history.undo_steps,
            snapshots: history.snapshots,
            marks: history.marks,
            memory_bytes: history.memory_bytes,
            memory_limit_bytes: history.memory_limit_bytes,
        }
    }
}
