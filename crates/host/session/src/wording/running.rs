//! What replies say while a cell runs on after the reply to its own call.

use std::time::Duration;

use takeback_wire::CellStatus;

use super::refusal::Refusal;

/// `handle` is that of the cell's session, unless it is the default one.
pub fn still_running(status: &CellStatus, handle: Option<&str>) -> String {
    let state = match (status.number, status.left) {
        (None, _) => "The call is still under way, and goes on by itself".to_owned(),
        (Some(number), left) => {
            let left = left.map(|left| format!(", with {} left until its timeout", span(left)));
            let (so_far, left) = (span(status.elapsed), left.unwrap_or_default());
            format!("Cell {number} is still running after {so_far}{left}")
        }
    };
    let session = handle.map(|handle| format!(" with session=\"{handle}\"")).unwrap_or_default();
    format!(
        "{state}. Do not send it again: call wait_for_cell{session} for the rest, or interrupt_cell to stop it."
    )
}

/// For a call that read the session's state. `status` is from after it did.
pub fn state_before(status: &CellStatus) -> String {
    let cell = name(status.number);
    if status.has_ended {
        format!("{cell} ended during this call, which may have used the state before it.")
    } else {
        format!("{cell} is still running, so this call used the state before it.")
    }
}

pub fn has_ended(number: Option<u32>) -> String {
    format!("{} has ended. wait_for_cell gives the rest of its reply.", name(number))
}

/// How a sentence about this cell begins.
pub fn name(number: Option<u32>) -> String {
    number.map_or("The last cell".to_owned(), |number| format!("Cell {number}"))
}

pub fn no_turn(is_behind_a_cell: bool) -> Refusal {
    Refusal::other(if is_behind_a_cell {
        "Not run: an earlier cell is still running, and did not end within `wait`. This one never \
         will run, so send it again after wait_for_cell or interrupt_cell, or in a branch from \
         fork_session."
    } else {
        "Not run: an earlier call is still open, and did not end within `wait`. This one never \
         will run, so send it again."
    })
}

pub(crate) fn needs_the_kernel() -> Refusal {
    Refusal::other(
        "A cell is still running, so nothing was done. Stop it with interrupt_cell, or wait for it \
         with wait_for_cell.",
    )
}

pub(crate) fn interrupted_before_it_began() -> Refusal {
    Refusal::other("Not run: interrupt_cell stopped the cell before it began.")
}

fn span(time: Duration) -> String {
    match time.as_secs() {
        ..10 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ 10..600 => format!("{seconds} s"),
        seconds => format!("{} min", seconds / 60),
    }
}
