//! What the server asks for. Each variant names the type of its answer.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The session that a sandbox starts with. Branches count up from it.
pub const TRUNK: u32 = 0;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answer: [`Started`](super::Started). Asking again gives the first answer again.
    Start(Box<Settings>),
    /// Runs after the branch's earlier operations.
    Branch { branch: u32, operation: Operation },
    /// Ends a branch at once, even in the middle of a cell. Answer: `()`.
    Close { branch: u32 },
    /// Answer: the numbers of the open branches.
    Branches,
    /// Followed by [`Chunk`]s. Answer: the size.
    Upload { path: String },
    /// A [`FileInfo`](super::FileInfo) answer, followed by [`Chunk`]s.
    Download { path: String, offset: u64, length: Option<u64> },
    /// Answer: `()`.
    Remove { path: String },
    /// Has restores leave a file alone from now on. Answer: `()`.
    Exempt { path: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub python: PathBuf,
    pub workspace: PathBuf,
    pub environment: BTreeMap<String, String>,
    /// Whether to carry the cells' connections to the server's proxy.
    pub proxy: bool,
    /// The toolsets' own Python: the source of each module, by a path such as `takeback_cad/model.py`.
    pub modules: BTreeMap<String, String>,
    pub preload: Vec<String>,
    pub snapshots: bool,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: u64,
    pub processes: u32,
    pub output_characters: usize,
    pub undo_steps: usize,
    pub file_history_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Operation {
    /// Answer: [`Outcome`](super::Outcome).
    Execute(Cell),
    /// Answer: [`Outcome`](super::Outcome), with the function's blob.
    Call(Call),
    /// Answer: [`Restored`](super::Restored).
    Undo { steps: usize, files: bool },
    /// Counts as a step. Answer: [`Restored`](super::Restored).
    Restore { point: Point, files: bool },
    /// Answer: [`Saved`](super::Saved).
    Save { name: String },
    /// Answer: `()`.
    Delete { name: String },
    /// Keeps the present state under a key, for as long as memory allows. Answer: its id.
    /// Where there are too many, those that took the least time to reach (`cost`) go first.
    Mark { key: String, cost: Duration },
    /// Answer: [`Difference`](super::Difference).
    Diff { old: Point, new: Point, hide_from: Vec<String>, timeout: Duration },
    /// Answer: [`Forked`](super::Forked).
    Fork(Point),
    /// Answer: [`History`](super::History).
    History { measure_memory: bool },
    /// Answer: the JSON of the `last_error` tool.
    LastError { evaluate: String, timeout: Duration },
}

/// A state that a branch has had.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Point {
    Present,
    /// With new random seeds each time.
    CleanStart,
    Named(String),
    Mark(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cell {
    pub code: String,
    pub timeout: Option<Duration>,
    pub on_error: OnError,
    /// Computes every MIME type, and sends each [`Output`](super::Output) as it comes.
    pub rich: bool,
    /// As in Jupyter: shows no result and takes no number.
    pub silent: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnError {
    #[default]
    Keep,
    Rollback,
    RollbackFiles,
}

/// Calls `takeback_kernel.<function>(**arguments)`, which returns JSON, or JSON and `bytes`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub function: String,
    pub arguments: Value,
    pub timeout: Duration,
    pub place: Place,
}

/// Where a call runs. A crash or a hang costs that call alone, in every place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Place {
    /// In the live process, as a step that `undo` takes back and whose failure is `last_error`.
    Step(OnError),
    /// A step whose function runs its `code` argument as a cell. Any failure is taken back, so at
    /// its timeout it gets only a moment to stop.
    Transaction,
    /// In the live process, for code that changes nothing but caches.
    Live,
    /// In a throw-away copy, which may write files.
    Copy(Point),
    /// In a throw-away copy that cannot write files, send signals or use the network.
    Look(Point),
}

/// Sent on a request's channel while it runs: stops the cell as Jupyter's button does.
#[derive(Debug, Serialize, Deserialize)]
pub struct Interrupt;

/// Part of a file, which is the message's blob.
#[derive(Debug, Serialize, Deserialize)]
pub enum Chunk {
    More,
    End,
    Failed(String),
}

/// How much of a file one [`Chunk`] carries.
pub const CHUNK_BYTES: usize = 512 << 10;
