//! What the host says about saved sessions.

use std::fmt::Display;

use takeback_store::{Holder, LastReply, Name, Summary};
use takeback_wire::saved::{LeftOut, Resumed, Unfinished};
use takeback_wire::{SnapshotError, TRUNK, list, size};

use super::refusal::Refusal;
use super::save::{left_out, unfinished};
use super::state::{label, losses, snapshot_error};

pub(crate) const RESTARTED_ELSEWHERE: &str = "This session's pod had ended, and another server has started a new one, from its last save if that could be used. session_state shows what it holds.";

/// How a resumed session's surroundings may differ from those that it was saved in.
pub(crate) struct Today<'a> {
    pub workspace: Option<&'a str>,
    pub has_other_environment: bool,
    pub with_process: bool,
}

/// `cause` may be a clause or whole sentences.
pub(crate) fn because(outcome: &str, cause: &impl Display) -> String {
    format!("{outcome}: {}.", cause.to_string().trim_end_matches('.'))
}

pub(crate) fn saved(
    name: &Name,
    summary: &Summary,
    replaced: bool,
    no_process: Option<&SnapshotError>,
    missing: &[LeftOut],
) -> String {
    let replaced = if replaced { ", in place of the earlier one" } else { "" };
    let (cells, bytes) = (counted(summary.cells, "cell"), size(summary.bytes));
    let mut sentences = vec![format!("Session saved as '{name}'{replaced}: {cells}, {bytes}.")];
    sentences.extend(no_process.map(|cause| {
        let cause = snapshot_error(cause);
        format!("It holds the files and the cells' text, but no variables: {cause}.")
    }));
    sentences.extend(missing.iter().take(10).map(left_out));
    sentences.join(" ")
}

pub(crate) fn resumed(name: &Name, summary: &Summary, resumed: &Resumed, today: &Today) -> String {
    let mut sentences = vec![format!("Resumed '{name}', saved at {}.", summary.time_as_text())];
    let trunk = resumed.branches.iter().find(|branch| branch.branch == TRUNK);
    if let Some(trunk) = trunk.filter(|_| today.with_process) {
        let variables = names(&resumed.variables);
        sentences.push(format!("State: {}. Variables: {variables}.", label(trunk.label)));
        if !trunk.snapshots.is_empty() {
            sentences.push(format!("Snapshots: {}.", names(&trunk.snapshots)));
        }
    } else {
        sentences.push(
            "Only its files and packages came back, and Python started afresh. `takeback sessions show` prints its cells."
                .to_owned(),
        );
    }
    let lost: Vec<_> = resumed.branches.iter().flat_map(|branch| branch.losses.clone()).collect();
    if !lost.is_empty() {
        sentences.push(format!("Not restored: {}.", list(&losses(&lost), "; ")));
    }
    sentences.extend(resumed.left_out.iter().take(10).map(left_out));
    match (summary.workspace.as_deref(), today.workspace) {
        (Some(then), now) if now != Some(then) => sentences.push(format!(
            "Its files are in {then}, which is not this server's --workspace, so they are not in /app."
        )),
        (None, Some(_)) if summary.has_files => sentences.push(
            "Its copy of /app stays in the save, since /app is this server's --workspace. A server without that flag brings it back."
                .to_owned(),
        ),
        _ => {}
    }
    if today.has_other_environment {
        sentences.push(
            "The Python environment that it ran on is not here, so later imports come from this server's."
                .to_owned(),
        );
    }
    let cells = resumed.unfinished.iter().take(10).map(|(branch, cell)| unfinished(*branch, cell));
    [sentences.join(" ")].into_iter().chain(cells).collect::<Vec<_>>().join("\n")
}

pub(crate) fn cell_before_resume(
    name: &Name,
    last: Option<&LastReply>,
    running: Option<&(u32, Unfinished)>,
) -> String {
    let now = format!("No cell is running, and none has ended since '{name}' was resumed.");
    match (running, last) {
        (Some((branch, cell)), _) => format!("{now} {}", unfinished(*branch, cell)),
        (None, Some(LastReply { cell, failed, text })) => {
            let how = if *failed { "with an error" } else { "without an error" };
            let reply = if text.is_empty() { "" } else { " Its last reply:\n" };
            format!("{now} Cell {cell} had ended before that was saved, {how}.{reply}{text}")
        }
        (None, None) => now,
    }
}

pub(crate) fn nothing_to_save(name: &Name) -> Refusal {
    Refusal::other(format!(
        "it has run no cell, and would replace the work that is saved as '{name}'. To go on with that, call {}",
        resume_call(name)
    ))
}

pub(crate) fn not_resumed(name: &Name, cause: &impl Display) -> String {
    because(&format!("'{name}' was not resumed, and nothing was changed"), cause)
}

/// Ends a sentence that names something which the save has.
pub(crate) fn pointer(name: &Name, summary: &Summary) -> String {
    format!("a session saved at {}. {} brings it back.", summary.time_as_text(), resume_call(name))
}

pub(crate) fn resume_call(name: &Name) -> String {
    format!("resume_session(name={})", serde_json::Value::from(name.as_str()))
}

pub(crate) fn would_lose_variables(name: &Name, cause: &SnapshotError) -> Refusal {
    Refusal::other(format!(
        "'{name}' holds variables, and a save made now would not, as {}",
        snapshot_error(cause)
    ))
}

pub(crate) fn has_own_files(name: &Name) -> Refusal {
    Refusal::other(format!(
        "--session '{name}' holds its own copy of /app, which saving it with --workspace would drop. Start takeback without --workspace, or with another name."
    ))
}

pub(crate) fn session_held(name: &Name, holder: &Holder) -> Refusal {
    Refusal::other(format!(
        "The session '{name}' is in use by {}, so nothing was run. Stop that server, give --session another name, or work on a copy with {}.",
        server(holder),
        resume_call(name)
    ))
}

pub(crate) fn handle_held(handle: &str, holder: &Holder) -> Refusal {
    Refusal::other(format!(
        "The session '{handle}' is running in {}. It works here once it has gone idle there, or that server has stopped.",
        server(holder)
    ))
}

pub(crate) fn name_held(name: &Name, holder: &Holder) -> Refusal {
    Refusal::other(format!("'{name}' is the --session of {}. Choose another name", server(holder)))
}

pub fn server(holder: &Holder) -> String {
    let Holder { process, host, folder, .. } = holder;
    match folder {
        _ if *process == 0 => "another server".to_owned(),
        Some(folder) => {
            format!("the server with process id {process} on {host}, started in {folder}")
        }
        None => format!("the server with process id {process} on {host}"),
    }
}

fn names(names: &[String]) -> String {
    list(&names.iter().map(|name| format!("{name:.100}")).collect::<Vec<_>>(), ", ")
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
