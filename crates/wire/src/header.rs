//! The streams that the guest opens.

use serde::{Deserialize, Serialize};

use crate::JobId;

/// The first message on such a stream. The guest may lie, so nothing is allowed on its word.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Header {
    pub kind: StreamKind,
    /// None where the stream is the whole sandbox's, or a daemon's.
    pub branch: Option<u32>,
    /// The job of the cell that the branch is running.
    pub cell: Option<JobId>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum StreamKind {
    /// The bytes of a connection to the proxy follow.
    Network,
    /// [`LogLine`]s follow.
    Log,
    /// Copies of files follow, as in [`set_aside`](super::set_aside).
    SetAside,
}

/// A line of the supervisor's tracing. It is for the operator, and never part of a reply.
#[derive(Debug, Serialize, Deserialize)]
pub struct LogLine {
    pub level: Level,
    pub text: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Level {
    Debug,
    Info,
    Warning,
}

impl Header {
    pub fn new(kind: StreamKind) -> Self {
        Self { kind, branch: None, cell: None }
    }
}

impl LogLine {
    pub const MAX_CHARACTERS: usize = 2000;
}
