use takeback_supervisor::wire::{Reason, Refusal};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("The sandbox did not start: {0}")]
    NotStarted(String),
    #[error(
        "The sandbox has ended ({0}), so its state is lost: variables, snapshots and branches. The next call starts a new one."
    )]
    Lost(String),
    #[error("Unknown session '{handle:.200}'. Known sessions: {known}.")]
    UnknownSession { handle: String, known: String },
}

impl Error {
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Refused(refusal) => Some(refusal.reason),
            _ => None,
        }
    }
}
