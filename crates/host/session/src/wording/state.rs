//! States, and what came of going back to one.

use std::collections::HashSet;
use std::fmt;

use takeback_wire::{self as wire, Label, Loss, SnapshotError, list};

use super::files;

#[derive(Clone, Debug)]
pub struct Restored {
    pub state: u64,
    /// Whether the state asked for would not wake, so that this is an older one.
    pub fell_back: bool,
    /// A clause each.
    pub not_restored: Vec<String>,
    report: String,
}

impl From<wire::Restored> for Restored {
    fn from(restored: wire::Restored) -> Self {
        let mut report = match (restored.label.map(label), &restored.fell_back) {
            (None, None | Some(SnapshotError::NotTaken)) => "There was no snapshot to go back to, so Python was started again and all variables are lost.".to_owned(),
            (None, Some(cause)) => format!(
                "No snapshot would wake ({}), so Python was started again and all variables are lost.",
                snapshot_error(cause)
            ),
            (Some(label), Some(cause)) => format!(
                "The right snapshot would not wake: {}. State restored to {label}, which is older.",
                snapshot_error(cause)
            ),
            (Some(label), None) => format!("State restored to {label}."),
        };
        if !restored.removed_variables.is_empty() {
            report += &format!(" Variables removed: {}.", list(&restored.removed_variables, ", "));
        }
        let (rewound, lost): (Vec<_>, Vec<_>) =
            restored.losses.iter().cloned().partition(|loss| matches!(loss, Loss::Rewound { .. }));
        if !lost.is_empty() {
            report += &format!(" Not restored: {}.", list(&losses(&lost), "; "));
        }
        for clause in losses(&rewound) {
            report += &format!(" Background {clause}.");
        }
        for note in &restored.files {
            report += &format!("\n{}", files::sentence(note));
        }
        if !restored.uncovered_binds.is_empty() {
            report += &format!(
                "\nThis covers /app alone. Any change in these binds (--container-bind) stays: {}.",
                list(&restored.uncovered_binds, ", ")
            );
        }
        Self {
            state: restored.state,
            fell_back: restored.fell_back.is_some(),
            not_restored: losses(&restored.losses),
            report,
        }
    }
}

impl fmt::Display for Restored {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.report)
    }
}

pub fn saved(name: &str, saved: &wire::Saved) -> String {
    let replaced = if saved.replaced { ", in place of the earlier one" } else { "" };
    format!("Snapshot '{name}' saved. It holds the state as of {}{replaced}.", moment(saved.label))
}

/// Follows "restored to" and "the state".
pub fn label(label: Label) -> String {
    match label {
        Label::AfterCell(_) | Label::AfterCall(1..) => format!("after {}", moment(label)),
        _ => moment(label),
    }
}

/// Follows "as of".
pub(crate) fn moment(label: Label) -> String {
    match label {
        Label::CleanStart => "the clean start".to_owned(),
        Label::AfterCell(cell) => format!("cell {cell}"),
        Label::AfterCall(0) => "before cell 1".to_owned(),
        Label::AfterCall(cell) => format!("the call that followed cell {cell}"),
    }
}

/// A clause for each, without repeats.
pub(crate) fn losses(losses: &[Loss]) -> Vec<String> {
    let mut seen = HashSet::new();
    losses.iter().map(loss).filter(|clause| seen.insert(clause.clone())).collect()
}

pub fn snapshot_error(error: &SnapshotError) -> String {
    let words = match error {
        SnapshotError::Disabled => "takeback was started with --no-snapshots",
        SnapshotError::Unsupported => {
            "their library needs glibc on x86-64, and leave to run code from memory"
        }
        SnapshotError::ThreadWouldNotPause => "a thread would not pause",
        SnapshotError::NotTaken => "Python did not take it",
        SnapshotError::Gone => "its process has ended",
        SnapshotError::CloneDidNotAnswer => "its clone did not answer",
        SnapshotError::CloneDied => "its clone died as it woke",
        SnapshotError::MapsDevice { path } => {
            &format!("it maps the memory of the device {path:.200}, which no save can hold")
        }
        SnapshotError::OtherVersion { theirs, ours } => &format!(
            "its kernel takes version {theirs} of the commands, and this is version {ours}"
        ),
        SnapshotError::Os(error) => error,
    };
    words.to_owned()
}

fn loss(loss: &Loss) -> String {
    match loss {
        Loss::Appended { path } => format!("{path} was written"),
        Loss::Changed { path } => {
            format!("{path} has changed, so its handle is closed: open or connect to it again")
        }
        Loss::Locked { path } => {
            format!("another process has locked {path}, so its handle is closed")
        }
        Loss::Left { path } => format!("{path} stays open in the parent session only"),
        Loss::Mapping { path } => {
            format!("the contents of {path}, which is mapped as shared memory")
        }
        Loss::Unbound { address } => format!("{address} is in use, so its socket is closed"),
        Loss::Closed { path } => format!("{path} is closed"),
        Loss::Connection { address } if address.is_empty() => {
            "a socket to another process is closed".to_owned()
        }
        Loss::Connection { address } => format!("the connection to {address} is closed"),
        Loss::Pipe => "a pipe to another process is closed".to_owned(),
        Loss::SubprocessesEnded { names } => {
            let mut kinds = names.clone();
            kinds.sort();
            kinds.dedup();
            match names.as_slice() {
                [name] => format!("subprocess {name} was ended"),
                _ => format!("{} subprocesses were ended ({})", names.len(), list(&kinds, ", ")),
            }
        }
        Loss::SubprocessStays { name } => {
            format!("subprocess {name} stays with the parent session")
        }
        Loss::ThreadStopped { name } => {
            format!("the thread that crashed, which was stopped: {name}")
        }
        Loss::TasksCancelled { names } => {
            format!(
                "the background tasks that crashed, which were cancelled: {}",
                list(names, ", ")
            )
        }
        Loss::SuspectsStopped { names } => format!(
            "the background work that may have been the cause, which was stopped: {}",
            list(names, ", ")
        ),
        Loss::Rewound { threads, tasks } => under_way(threads, tasks, "were rewound"),
        Loss::Doubled { threads, tasks } => under_way(threads, tasks, "now run in both sessions"),
        Loss::File(file) => files::not_restored(file),
        Loss::MoreFiles { count } => format!("{count} more"),
    }
}

fn under_way(threads: &[String], tasks: &[String], fate: &str) -> String {
    let kinds = match (threads, tasks) {
        (_, []) => "threads",
        ([], _) => "tasks",
        _ => "threads and tasks",
    };
    format!("{kinds} {fate} and may repeat work: {}", list(&[threads, tasks].concat(), ", "))
}
