//! What the host asks for. Each variant names the type of its answer.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::saved::Resume;
use crate::{Overwrite, SetAsideFolder};

/// The session that a sandbox starts with. Branches count up from it.
pub const TRUNK: u32 = 0;

/// Names a job. The host picks it, so that it can start and watch a job in one write.
pub type JobId = u64;

/// The requests about a job may follow one another on a channel, and only `Watch` is answered.
/// The guest closes that channel once it has acted on all of them.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Comes first. The answer is the guest's [`Hello`], bare.
    Hello(Hello),
    /// Answer: `()`, for as long as the guest's main loop runs.
    Heartbeat,
    /// Answer: [`Started`](super::Started). Asking again gives the first answer again.
    Boot(Box<Settings>),
    /// Queues a job, which belongs to its branch and outlives this channel. It is cancelled if
    /// the whole link ends, since its host has then gone, unless it has been detached.
    Start { job: JobId, branch: u32, operation: Operation },
    /// Sends the job's [`Event`](super::Event)s up to its answer, but for the first `cursor`.
    Watch { job: JobId, cursor: u64 },
    /// Stops a cell as Jupyter's button does: its effects stay, if it stops in time.
    Interrupt { job: JobId },
    /// Replaces a cell's timeout with one that counts from now.
    SetDeadline { job: JobId, timeout: Option<Duration> },
    /// Says that nobody will read the answer. A cell is taken back, and a note tells the next job.
    Cancel { job: JobId },
    /// Has a cell outlast the link of its host, and gives it longer to stop. The guest only keeps
    /// `origin`. Answer: false if the job was still behind another cell, and has been cancelled.
    Detach { job: JobId, origin: Value },
    /// Takes a cell's output so far, which its outcome then lacks. Answer: [`Part`](super::Part).
    Read { job: JobId },
    /// Says that a detached cell's outcome has been passed on. Answer: whether nobody had said so.
    Collect { job: JobId },
    /// Answer: the branch's [`LastCell`](super::LastCell), if it has had one.
    LastCell { branch: u32 },
    /// Ends a branch at once, even in the middle of a cell. Answer: `()`.
    Close { branch: u32 },
    /// Answer: a [`BranchInfo`](super::BranchInfo) for each open branch.
    Branches,
    /// Answer: the [`Node`](super::Node)s of the tree of states, oldest first.
    Tree,
    /// Followed by [`Chunk`]s. Answer: [`Uploaded`](super::Uploaded).
    Upload { path: String, overwrite: Overwrite },
    /// A [`FileInfo`](super::FileInfo) answer, followed by [`Chunk`]s.
    Download { path: String, offset: u64, length: Option<u64> },
    /// Followed by one [`Chunk::End`], with the bytes. Answer: [`OutputPath`](super::OutputPath).
    SaveOutput(super::Omitted),
    /// Answer: the paths, from this folder, of all that lies under it and is no folder. It stops
    /// after `limit` of them.
    List { path: String, limit: usize },
    /// Answer: `()`.
    Remove { path: String },
    /// Has restores leave a file alone from now on. Answer: `()`.
    Exempt { path: String },
    /// Answered as in [`saved`](super::saved), with a `Summary`. `workspace` asks for a copy of `/app`.
    SaveSession { workspace: bool },
    /// For a sandbox that has had no job. Answered as in [`saved`](super::saved), with a `Resumed`.
    ResumeSession(Resume),
    /// Cancels every cell, since the sandbox is about to end, and waits this long for them.
    /// Answer: whether all have stopped.
    StopCells { patience: Duration },
}

/// The one message that must keep its shape in every version.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub python: PathBuf,
    pub workspace: PathBuf,
    /// The sandbox's own, whatever `HOME` has been set to.
    pub home: PathBuf,
    pub set_aside: SetAsideFolder,
    /// Where cells see the other host folders that they may write to.
    pub binds: Vec<PathBuf>,
    pub environment: BTreeMap<String, String>,
    /// Whether to carry the cells' connections to the server's proxy.
    pub proxy: bool,
    /// The toolsets' own Python: the source of each module, by a path such as `takeback_cad/model.py`.
    pub modules: BTreeMap<String, String>,
    pub preload: Vec<String>,
    /// How long Python may take to start and import `preload`.
    pub preload_timeout: Duration,
    pub snapshots: bool,
    /// Whether `ResumeSession` comes next, so that Python need not be started.
    pub awaits_resume: bool,
    /// Whether the host's log takes lines of the level `debug`.
    pub debug: bool,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: u64,
    pub processes: u32,
    /// The free space that cells must leave on each disk. None lets the guest choose.
    pub disk_reserve_bytes: Option<u64>,
    pub output_characters: usize,
    pub undo_steps: usize,
    pub file_history_bytes: u64,
}

/// What a job does. A branch does its jobs in order, but those that need no live kernel do not
/// wait for a running cell: they see the state before it.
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
    /// Answer: [`LastError`](super::LastError).
    LastError { evaluate: String, timeout: Duration },
    /// In a throw-away copy of the running cell, or else of the present state. It waits for no
    /// other job. Answer: [`Evaluation`](super::Evaluation).
    Evaluate { expression: String, timeout: Duration },
}

impl Operation {
    /// Whether it runs a caller's code as a cell.
    pub fn is_cell(&self) -> bool {
        matches!(self, Self::Execute(_) | Self::Call(Call { place: Place::Transaction, .. }))
    }

    /// Whether it must wait for a running cell.
    pub fn needs_kernel(&self, has_snapshots: bool) -> bool {
        match self {
            Self::Call(Call { place: Place::Copy(at) | Place::Look(at), .. }) => {
                *at == Point::Present && !has_snapshots
            }
            Self::Execute(_) | Self::Call(_) | Self::Undo { .. } | Self::Restore { .. } => true,
            _ => false,
        }
    }

    /// Whether it wakes or keeps the present snapshot.
    pub fn reads_the_present(&self) -> bool {
        match self {
            Self::Save { .. } => true,
            Self::Fork(at) | Self::Call(Call { place: Place::Copy(at) | Place::Look(at), .. }) => {
                *at == Point::Present
            }
            Self::Diff { old, new, .. } => [old, new].contains(&&Point::Present),
            _ => false,
        }
    }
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cell {
    pub code: String,
    pub timeout: Option<Duration>,
    pub on_error: OnError,
    /// Computes every MIME type, and sends each [`Output`](super::Output) as it comes.
    pub rich: bool,
    /// As in Jupyter: shows no result, and turns `store_history` off.
    pub silent: bool,
    /// If false, the cell is no step and takes no number. Its effects join the present state.
    pub store_history: bool,
}

impl Default for Cell {
    fn default() -> Self {
        Self {
            code: String::new(),
            timeout: None,
            on_error: OnError::Keep,
            rich: false,
            silent: false,
            store_history: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnError {
    #[default]
    Keep,
    Rollback,
    RollbackFiles,
}

/// Calls a function that the kernel or a toolset has marked `@command`. It returns JSON, or JSON and `bytes`.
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

/// Part of a file, which is the message's blob.
#[derive(Debug, Serialize, Deserialize)]
pub enum Chunk {
    More,
    End,
    Failed(String),
}

/// How much of a file one [`Chunk`] carries.
pub const CHUNK_BYTES: usize = 512 << 10;
