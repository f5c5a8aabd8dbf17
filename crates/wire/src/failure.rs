//! The ways in which a cell or a call can fail.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Failure {
    Raised(Raised),
    /// It raised `SystemExit`.
    Exited(Raised),
    /// It was interrupted at its timeout, and stopped.
    TimedOut {
        after: Duration,
        raised: Option<Raised>,
    },
    /// It was detached, was interrupted on request, and stopped.
    Interrupted {
        after: Duration,
        raised: Option<Raised>,
    },
    /// Its process is gone. The stack has the innermost frame first.
    Died {
        death: Death,
        stack: Vec<Frame>,
    },
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Death {
    /// It would not stop, and was ended. Without a `timeout`, someone had interrupted it.
    Hung {
        timeout: Option<Duration>,
    },
    Signal(i32),
    Exit(i32),
    Limit(Limit),
}

/// A limit that was passed, and its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    Memory { bytes: u64 },
    Processes { count: u32 },
    DiskReserve { bytes: u64 },
}

/// A Python exception.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Raised {
    #[serde(rename = "type")]
    pub name: String,
    pub message: String,
    /// In the deepest frame that belongs to a cell.
    pub line: Option<u32>,
    pub excerpt: String,
    /// Empty if it stands in the cell's output, as that of a script that `%run` ran.
    pub traceback: String,
}

/// Where Python was when its process died.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    /// Set if the file is a cell.
    pub cell: Option<u32>,
    pub line: u32,
    pub function: String,
    /// The lines around it, for the innermost frame in the running cell.
    pub excerpt: String,
}
