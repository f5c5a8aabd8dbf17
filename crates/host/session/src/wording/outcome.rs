//! What came of a cell or a call.

use std::time::Duration;

use serde_json::{Value, json};
use takeback_wire::{self as wire, Image, LastError};

use super::failure::Failure;
use super::note::note;
use super::refusal::Refusal;
use super::state::Restored;

#[derive(Debug, Default)]
pub struct Outcome {
    /// What was printed or shown, as a terminal would leave it, cut to the limit.
    pub text: String,
    pub images: Vec<Image>,
    /// Set if the middle of the text is left out.
    pub cut: Option<wire::Cut>,
    /// What a called function returned.
    pub value: Value,
    /// The number that the code ran under. None for a call that ran no cell.
    pub cell: Option<u32>,
    pub duration: Duration,
    pub failure: Option<Failure>,
    /// Set if the cell was taken back.
    pub restored: Option<Restored>,
    /// What the caller should know that this cell did not cause, a sentence each.
    pub notes: Vec<String>,
    /// The id of the state that the branch is now in.
    pub state: u64,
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

/// The reply of the `last_error` tool.
pub fn last_error(last: LastError) -> Value {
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

impl From<wire::Outcome> for Outcome {
    fn from(outcome: wire::Outcome) -> Self {
        Self {
            text: outcome.text,
            images: outcome.images,
            cut: outcome.cut,
            value: outcome.value,
            cell: outcome.cell,
            duration: outcome.duration,
            failure: outcome.failure.map(|failure| Failure::new(failure, outcome.cell)),
            restored: outcome.restored.map(Restored::from),
            notes: outcome.notes.into_iter().map(note).collect(),
            state: outcome.state,
        }
    }
}
