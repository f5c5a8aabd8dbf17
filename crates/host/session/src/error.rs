//! Why a call has no outcome.

use std::io;
use std::time::Duration;

use takeback_wire::VERSION;

use crate::wording::refusal::{Reason, Refusal};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("The sandbox did not start: {0}")]
    NotStarted(String),
    #[error(
        "The sandbox speaks version {guest} of takeback's wire protocol, and this server speaks version {VERSION}, so nothing was run. Use an image of the server's own release: `takeback build` makes one. If another release left this session running, use that release, or end the session with close_session."
    )]
    OtherVersion { guest: u32 },
    #[error(
        "The sandbox has ended ({0}), so its state is lost: variables, snapshots and branches. The next call starts a new one."
    )]
    Lost(LinkFailure),
    #[error(
        "The session expired after {} without a call, so its state is lost: variables, snapshots and branches. {} Nothing was run. The next call starts a new sandbox.",
        span(*after),
        if *keeps_files { "The files in /app are kept." } else { "So are the files in /app." }
    )]
    Expired { after: Duration, keeps_files: bool },
    #[error(
        "The session was saved when it went idle, and that save has since expired or been deleted, so its state is lost. Nothing was run. The next call starts a new sandbox."
    )]
    SaveGone,
    #[error(
        "The branch '{0}' went with its sandbox, which expired or ended, so its state is lost. fork_session makes a new one."
    )]
    BranchLost(String),
    #[error(
        "The connection to the sandbox failed ({0}), and this call was cancelled. The next call connects again, and says whether this one had taken effect."
    )]
    Disconnected(LinkFailure),
    #[error(
        "The connection to the sandbox failed ({0}), and the cell may still be running. wait_for_cell connects again."
    )]
    Unreachable(LinkFailure),
    #[error("Unknown session '{handle:.200}'. Known sessions: {known}.{hint}")]
    UnknownSession { handle: String, known: String, hint: String },
}

/// Why a sandbox cannot be reached.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkFailure {
    #[error("it stopped answering for longer than --heartbeat-timeout")]
    Silent,
    #[error("it sent a message that makes no sense: {0}")]
    Invalid(String),
    #[error("it was killed or removed")]
    Killed,
    #[error("its pod was deleted or expired, with the files in /app")]
    PodGone,
    #[error("it was cut")]
    Cut,
}

impl LinkFailure {
    /// None if the link has merely ended.
    pub(crate) fn guests_fault(cause: &io::Error) -> Option<Self> {
        match cause.kind() {
            io::ErrorKind::TimedOut => Some(Self::Silent),
            io::ErrorKind::InvalidData => {
                Some(Self::Invalid(format!("{:.200}", cause.to_string())))
            }
            _ => None,
        }
    }
}

impl Error {
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Refused(refusal) => Some(refusal.reason),
            _ => None,
        }
    }

    /// The end of a link cancels nothing that has been detached.
    pub(crate) fn beside_running_cell(self) -> Self {
        match self {
            Self::Disconnected(failure) => Self::Unreachable(failure),
            other => other,
        }
    }

    pub(crate) fn no_answer(cause: &io::Error) -> Self {
        let cause = cause.to_string();
        Self::NotStarted(format!(
            "its supervisor did not answer ({cause:.200}). Run `takeback doctor`."
        ))
    }

    pub(crate) fn too_large(cause: io::Error) -> Self {
        Refusal::other(format!("The call could not be sent: {cause}.")).into()
    }

    pub(crate) fn closed() -> Self {
        Refusal::other("The session was closed while this call ran.").into()
    }
}

fn span(time: Duration) -> String {
    match time.as_secs() {
        seconds @ 60.. if seconds % 60 == 0 => format!("{} min", seconds / 60),
        _ => format!("{} s", time.as_secs_f64()),
    }
}
