//! What kept a session from being saved or resumed, and what a save had to do without.

use takeback_wire::TRUNK;
use takeback_wire::saved::{LeftOut, SaveError, Unfinished};

const MAX_CODE_BYTES: usize = 1000;
const MAX_PRINTED_BYTES: usize = 2000;

pub fn left_out(left_out: &LeftOut) -> String {
    match left_out {
        LeftOut::Snapshot { name } => {
            format!("The snapshot '{name:.100}' is not in the save: its process had ended.")
        }
        LeftOut::FileHistory => {
            "The files had no history, so restoring a saved snapshot with files=true takes back only what is written after the resume."
                .to_owned()
        }
        LeftOut::Files { paths, count } => {
            let mut named: Vec<_> =
                paths.iter().take(5).map(|path| format!("{path:.200}")).collect();
            if let more @ 1.. = count.saturating_sub(named.len()) {
                named.push(format!("{more} more"));
            }
            format!("These could not be read, so they are not in the save: {}.", named.join(", "))
        }
    }
}

pub(super) fn unfinished(branch: u32, cell: &Unfinished) -> String {
    let Unfinished { number, code, was_stopped, snapshot, printed } = cell;
    let place = if branch == TRUNK { String::new() } else { format!(" of branch {branch}") };
    let fate = if *was_stopped { "was stopped before its end" } else { "was still running" };
    let mut text = format!(
        "Cell {number}{place} {fate} when the session was saved, so it is not in this state. It may have had effects, and the files that it had written are kept: look before you run it again."
    );
    if let Some(name) = snapshot {
        text += &format!(" restore_snapshot(\"{name:.100}\") gives the state in which it stopped.");
    }
    let start = &code[..code.floor_char_boundary(MAX_CODE_BYTES)];
    let mark = if start.len() < code.len() { "…" } else { "" };
    text += &format!(" Its code:\n{}{mark}", start.trim());
    let end =
        &printed[printed.ceil_char_boundary(printed.len().saturating_sub(MAX_PRINTED_BYTES))..];
    if !end.is_empty() {
        text += &format!("\nIts last output:\n{end}");
    }
    text
}

pub(super) fn save_error(error: &SaveError) -> String {
    match error {
        SaveError::SandboxInUse => {
            "Another call has just used this session, so nothing was resumed. Try again.".to_owned()
        }
        SaveError::Damaged(cause) => format!("The save is damaged: {cause:.200}."),
        SaveError::NewerFormat { theirs, ours } => format!(
            "The save is in version {theirs} of its format, and this release reads up to version {ours}. Upgrade takeback."
        ),
        SaveError::NoProcess => {
            "The save holds files and the cells' text but no variables, since its session had no snapshots."
                .to_owned()
        }
        SaveError::SnapshotDropped => {
            "Cells needed the memory of the state that was being saved. Save again between cells, or raise --memory."
                .to_owned()
        }
        SaveError::Interrupted => "The transfer of the save was cut off.".to_owned(),
    }
}
