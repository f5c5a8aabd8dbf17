//! The core toolset.

pub(crate) mod execute;
pub(crate) mod look;
mod read_file;
mod saved;
mod sessions;
pub(crate) mod snapshots;
mod transfer;
mod wait;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Effect::{Adds, Changes, Reads, RunsCode};
use super::{Tool, Toolbox, cell_reply};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct NoArguments {}

pub(crate) fn add_to(toolbox: &mut Toolbox) {
    let tools = [
        Tool::new(
            "execute_ipython_cell",
            RunsCode,
            "Run Python in stateful IPython, in /app: magics, !shell, !pip install, top-level await. \
             Returns the output, the last value and plots. A cell that crashes, will not stop or runs \
             out of memory is taken back, and all earlier state is kept.",
            execute::execute_ipython_cell,
        )
        .wrap(saved::with_hint_for_variable)
        .with_wait()
        .with_error_reply(cell_reply::failed)
        .with_output_schema(cell_reply::schema()),
        Tool::new(
            "wait_for_cell",
            RunsCode,
            "Get a running cell's new output, and its result once it ends.",
            wait::wait_for_cell,
        )
        .with_wait_argument()
        .following_a_cell(),
        Tool::new("interrupt_cell", Changes, "Stop the running cell with KeyboardInterrupt.", wait::interrupt_cell)
            .following_a_cell(),
        Tool::new("upload_file", Changes, "Copy a file from the host to /app.", transfer::upload_file)
            .with_check(transfer::check_upload),
        Tool::new("download_file", Changes, "Copy a file from /app to the host.", transfer::download_file)
            .with_check(transfer::check_download),
        Tool::new("read_file", Reads, "Show a file in /app: an image as an image, text in pages.", read_file::read_file),
        Tool::new("reset", Changes, "Clear all variables and imports. Files, packages and named snapshots stay.", snapshots::reset),
        Tool::new(
            "undo",
            Changes,
            "Take back the last cells, with every change they made in memory. A restore or reset counts as a step.",
            snapshots::undo,
        ),
        Tool::new("save_snapshot", Adds, "Keep all of Python's present state under a name. Takes milliseconds.", snapshots::save_snapshot),
        Tool::new("restore_snapshot", Changes, "Go back to a named snapshot. Works any number of times.", snapshots::restore_snapshot),
        Tool::new("delete_snapshot", Changes, "Free a named snapshot.", snapshots::delete_snapshot),
        Tool::new(
            "diff_snapshot",
            Reads,
            "List the variables and files added, removed and changed between two states, down to the element.",
            look::diff_snapshot,
        ),
        Tool::new(
            "fork_session",
            Adds,
            "Branch the session, to try something beside it without loading anything again. Pass the \
             returned handle as `session` to any tool. Branches run at the same time, each with its own \
             variables, but they share /app.",
            sessions::fork_session,
        ),
        Tool::new(
            "new_session",
            Adds,
            "Start a separate, empty sandbox. Pass the returned handle as `session` to any tool.",
            sessions::new_session,
        )
        .without_session(),
        Tool::new("close_session", Changes, "End a branch, or a session with its branches.", sessions::close_session).with_named_session(),
        Tool::new("save_session", Changes, "Save the whole session to disk, to outlive this server.", saved::save_session)
            .taking_own_turn(),
        Tool::new("resume_session", Changes, "Make this session a saved one. session_state lists them.", saved::resume_session),
        Tool::new("session_state", Reads, "List variables, snapshots, sessions, memory in use and how far undo reaches.", look::session_state),
        Tool::new(
            "last_error",
            Reads,
            "If the last cell failed: its line and the failing frame's locals, even after a rollback.",
            look::last_error,
        ),
    ];
    tools.into_iter().for_each(|tool| toolbox.add(tool));
}
