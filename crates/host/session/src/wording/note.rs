//! What a reply tells beside its cell's output.

use takeback_wire::{Cancellation, FailedPreload, Note};

use super::failure::{Failure, signal_name};
use super::state::{self, Restored, snapshot_error};

/// Within what a waiting note may hold.
const MAX_PRINTED_BYTES: usize = 30 << 10;

pub(crate) fn note(note: Note) -> String {
    match note {
        Note::NoSnapshot { label, cause } => format!(
            "There is no snapshot of the state {} ({}), so a crash or an undo goes further back.",
            state::label(label),
            snapshot_error(&cause)
        ),
        Note::NoRollback => {
            "There was no snapshot to go back to, so the cell's effects stay.".to_owned()
        }
        Note::EndedBetweenCells { failure, restored } => {
            let how =
                failure.and_then(|failure| Failure::of("background work", failure, None).summary);
            let (how, restored) = (how.unwrap_or_default(), Restored::from(restored));
            format!("Between cells, Python ended. {how} {restored}")
        }
        Note::BackgroundBlocked { restored: None } => {
            "Background work kept the cell from starting, so it was interrupted.".to_owned()
        }
        Note::BackgroundBlocked { restored: Some(restored) } => format!(
            "Background work blocked Python and kept the cell from starting, so it was ended. {}",
            Restored::from(restored)
        ),
        Note::UndoStepsDropped { dropped, left } => format!(
            "To stay within the memory limit (--memory), undo steps were dropped, oldest first: {dropped} of {}.",
            dropped.saturating_add(left)
        ),
        Note::ExitStatus { command, status: signal @ ..0 } => {
            format!("`{command:.200}` was ended by {}.", signal_name(signal.saturating_neg()))
        }
        Note::ExitStatus { command, status } => {
            format!("`{command:.200}` ended with exit status {status}.")
        }
        Note::Cancelled { result } => cancellation(result),
        Note::Files { note } => super::files::sentence(&note),
    }
}

pub fn failed_preload(FailedPreload { module, name, message }: &FailedPreload) -> String {
    format!("Could not preload '{module}': {name}: {message}")
}

fn cancellation(result: Cancellation) -> String {
    const TOO_LATE: &str = "The cancelled call had gone too far to stop";
    match result {
        Cancellation::TakenBack(restored) => {
            format!("The cancelled call was taken back. {}", Restored::from(restored))
        }
        Cancellation::StateKept(name) => format!(
            "The cancelled cell's work is kept: restore_snapshot(\"{name:.100}\") gives the state in which it stopped, until another cell is cancelled or memory runs short."
        ),
        Cancellation::Printed(text) => {
            let shown = &text[..text.floor_char_boundary(MAX_PRINTED_BYTES)];
            let mark = if shown.len() < text.len() { "\n[… The rest is cut. …]" } else { "" };
            format!("The cancelled cell had printed:\n{shown}{mark}")
        }
        Cancellation::Stopped => {
            "The cancelled cell was stopped. There was no snapshot, so its effects stay.".to_owned()
        }
        Cancellation::Finished(label) => format!(
            "{TOO_LATE}, so its effects stay: this is the state as of {}. `undo` takes it back.",
            state::moment(label)
        ),
        Cancellation::Restored(restored) => {
            format!("{TOO_LATE}, and the restore was completed. {}", Restored::from(restored))
        }
        Cancellation::Saved(name) => format!("{TOO_LATE}, and snapshot '{name}' was saved."),
        Cancellation::Deleted(name) => format!("{TOO_LATE}, and snapshot '{name}' was deleted."),
    }
}
