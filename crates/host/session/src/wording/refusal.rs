//! Why a request was not carried out.

use std::fmt;

use takeback_wire::{self as wire, Access, list, size};

use super::failure::Failure;
use super::files::no_room;
use super::state::{self, snapshot_error};

/// A request that was not carried out, and so changed nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

/// The refusals that a caller may want to treat apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    UnknownSnapshot,
    FileNotFound,
    FileChanged,
    NotAFile,
    OutsideWorkspace,
    Limit,
    Other,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn other(message: impl fmt::Display) -> Self {
        Self::new(Reason::Other, message.to_string())
    }

    pub(crate) fn failed_in_copy(failure: &Failure) -> Self {
        Self::other(format!("{failure}\nThis ran in a copy, so the session is unchanged."))
    }
}

impl From<wire::Refusal> for Refusal {
    fn from(refusal: wire::Refusal) -> Self {
        use wire::Refusal::*;
        let reason = match refusal {
            UnknownSnapshot { .. } | UnknownMark => Reason::UnknownSnapshot,
            FileNotFound { .. } => Reason::FileNotFound,
            FileChanged { .. } => Reason::FileChanged,
            NotAFile { .. } => Reason::NotAFile,
            OutsideWorkspace { .. } => Reason::OutsideWorkspace,
            TooManyBranches { .. }
            | TooManySnapshots { .. }
            | NoRoomForSnapshot { .. }
            | UndoTooFar { .. } => Reason::Limit,
            _ => Reason::Other,
        };
        Self { reason, message: message(refusal) }
    }
}

fn message(refusal: wire::Refusal) -> String {
    use wire::Refusal::*;
    match refusal {
        NotBooted => "The sandbox has not been started.".to_owned(),
        ProxyNotStarted { error } => format!("Cannot start the proxy: {error}"),
        PythonNotStarted { python, failure, printed } => {
            let how = Failure::of("Python", *failure, None).summary.unwrap_or_default();
            format!("{python} did not start. {how}\n{printed}").trim_end().to_owned()
        }
        StartTimedOut { module, after } => {
            let (seconds, more) = (after.as_secs_f64(), "llow more time with --preload-timeout.");
            match module {
                Some(module) => format!(
                    "After {seconds} s Python was still importing '{module}'. Take it out of --preload, or a{more}"
                ),
                None => format!("After {seconds} s Python had not started. A{more}"),
            }
        }
        PythonNotRunning => "Python is not running.".to_owned(),
        PythonBusy => {
            "Python is busy with a thread or a task, which was left to run. Try again later."
                .to_owned()
        }
        InNativeCode => "The cell is in native code, and did not come back to Python in time. It runs on: try again later.".to_owned(),

        UnknownBranch => "The session has been closed.".to_owned(),
        BranchClosed => "The session was closed while this call ran.".to_owned(),
        TooManyBranches { limit } => format!(
            "This sandbox has {limit} sessions, which is the limit. End one with close_session."
        ),
        BranchNotStarted(cause) => format!("The branch did not start: {}.", snapshot_error(&cause)),
        WriteLocked { path } => format!(
            "Cannot branch while {path} is locked for writing: both sessions would write to it. Close it or commit, then branch."
        ),
        Image(error) => super::image::image_error(&error),
        Save(error) => super::save::save_error(&error),
        UnknownJob => "The sandbox no longer has the answer to this call.".to_owned(),
        Cancelled => "Cancelled.".to_owned(),
        AnswerTooLarge => format!(
            "The answer could not be sent: it is over the limit of {} MB of text and {} MB of data.",
            wire::MAX_JSON_BYTES >> 20,
            wire::MAX_BLOB_BYTES >> 20
        ),

        SnapshotsOff(cause) => {
            format!("Snapshots are off: {}. `takeback doctor` says more.", snapshot_error(&cause))
        }
        NoSnapshot { label, cause } => format!(
            "There is no snapshot of the state {}: {}. Nothing was changed.",
            state::label(label),
            snapshot_error(&cause)
        ),
        UnknownSnapshot { name, known } => {
            format!("No snapshot named '{name}'. Known snapshots: {}.", quoted(&known))
        }
        UnknownMark => "That state is no longer kept.".to_owned(),
        BadSnapshotName { longest } => {
            format!("A snapshot's name must be 1 to {longest} characters, on one line.")
        }
        TooManySnapshots { known } => format!(
            "A session may have {} named snapshots. Free one with delete_snapshot: {}.",
            known.len(),
            quoted(&known)
        ),
        NoRoomForSnapshot { used, limit, named } => {
            let share = |(bytes, name): (u64, String)| format!("'{name}' (about {})", size(bytes));
            format!(
                "There is no room for another named snapshot: {} of {} is in use. Free one with delete_snapshot: {}.",
                size(used),
                size(limit),
                list(&named.into_iter().map(share).collect::<Vec<_>>(), ", "),
            )
        }
        NoStepsGiven => "Give 1 or more `steps` to undo.".to_owned(),
        UndoTooFar { oldest: None, .. } => {
            "There is nothing to undo: undo reaches 0 steps back.".to_owned()
        }
        UndoTooFar { steps, reach, oldest: Some(oldest) } => format!(
            "Cannot undo {steps} steps: undo reaches {reach} {} back, to {}.",
            if reach == 1 { "step" } else { "steps" },
            state::label(oldest)
        ),
        CopyNotStarted(cause) => {
            format!("A copy of the session did not start: {}.", snapshot_error(&cause))
        }
        FailedInCopy(failure) => Refusal::failed_in_copy(&Failure::new(*failure, None)).message,

        FileNotFound { path } => format!("File not found: {path}"),
        FileChanged { path } => format!("{path} has changed meanwhile, so it was not saved."),
        NoRoomToRestore(shortfall) => format!("Nothing was changed. {}", no_room(&shortfall)),
        NotAFile { path } => format!("Not a file: {path}"),
        OutsideWorkspace { path, access } => {
            let purpose = match access {
                Access::Read | Access::Run => "download",
                Access::Write => "upload",
                Access::Delete => "deletion",
            };
            format!(
                "Path '{path}' is not within allowed directories for {purpose}. Give a path inside /app."
            )
        }
        Io { access, path, error } => match access {
            Access::Read => format!("Cannot read {path}: {error}"),
            Access::Write => format!("Cannot write {path}: {error}. It was left as it was."),
            Access::Delete => format!("Cannot delete {path}: {error}"),
            Access::Run => format!("Cannot run {path}: {error}"),
        },
    }
}

fn quoted(names: &[String]) -> String {
    list(&names.iter().map(|name| format!("'{name}'")).collect::<Vec<_>>(), ", ")
}
