//! Saving a whole session and resuming it, as pieces that are named by their content.
//!
//! After [`Request::SaveSession`](crate::Request) or `ResumeSession`, the guest leads: it sends
//! [`Message`]s up to its answer. The host never reads a piece, and only checks it against its name.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Label, Loss, Refusal, SnapshotError, Started};

pub const MAX_PIECE_BYTES: usize = 1 << 20;
/// The most digests in one [`Message`].
pub const MAX_BATCH: usize = 1024;

/// The BLAKE3 hash of a piece.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest(pub [u8; 32]);

#[derive(Debug, Serialize, Deserialize)]
pub enum Message<T> {
    /// The save needs these pieces. The host answers with the list of those that it lacks.
    /// By the first offer, the states that the save holds have been chosen.
    Offer(Vec<Digest>),
    /// Each piece's name and length. The blob holds them one after another.
    Put(Vec<(Digest, usize)>),
    /// The host answers each, in order, with a `()` whose blob is the piece.
    Get(Vec<Digest>),
    Answer(T),
    Refused(Refusal),
}

/// All that the host may know of a save.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// The piece from which the guest finds all the others.
    pub root: Digest,
    /// The id of the trunk's state.
    pub state: u64,
    /// The text of the cells that led to that state, oldest first.
    pub cells: Vec<String>,
    /// The indexes of those that failed, and whose effects were kept.
    pub failed_cells: Vec<usize>,
    /// The trunk's.
    pub unfinished: Option<Unfinished>,
    /// The trunk's, without its modules.
    pub variables: Vec<String>,
    /// The trunk's named ones.
    pub snapshots: Vec<String>,
    /// Without the trunk.
    pub branches: Vec<u32>,
    /// Whether it holds a copy of `/app` with anything in it.
    pub has_workspace: bool,
    /// Set, to the reason, if it holds only the files and the cells' text.
    pub no_process: Option<SnapshotError>,
    pub left_out: Vec<LeftOut>,
}

/// A branch's latest cell, if it had not run to its end. It is stored too, so it must keep its shape.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unfinished {
    pub number: u32,
    pub code: String,
    /// False if it was still running.
    pub was_stopped: bool,
    /// The name of the state in which it stopped.
    pub snapshot: Option<String>,
    /// What no reply had shown when it stopped.
    pub printed: String,
}

/// What a save had to do without. It is stored too, so its variants must keep their shapes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeftOut {
    /// Its process had ended.
    Snapshot { name: String },
    /// Files and folders that could not be read. `paths` has the first few.
    Files { paths: Vec<String>, count: usize },
    /// The files as the named snapshots had them.
    FileHistory,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resume {
    pub root: Digest,
    /// Whether to fill `/app`, which is new, from the save's copy if it has one.
    pub workspace: bool,
    /// If false, only the files come back, and Python starts afresh.
    pub process: bool,
    /// Only shows that the save resumes, in a sandbox that is then ended. Its threads and tasks do
    /// not go on, as their work would be done again in the real resume.
    pub is_trial: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resumed {
    /// Takes the place of the answer to `Boot`.
    pub started: Started,
    /// The trunk comes first.
    pub branches: Vec<ResumedBranch>,
    /// The trunk's.
    pub variables: Vec<String>,
    /// Each with its branch.
    pub unfinished: Vec<(u32, Unfinished)>,
    pub left_out: Vec<LeftOut>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResumedBranch {
    pub branch: u32,
    pub label: Label,
    pub snapshots: Vec<String>,
    pub losses: Vec<Loss>,
}

/// Why a session was not saved, or not resumed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SaveError {
    /// The sandbox has done work, which a resume would throw away.
    SandboxInUse,
    Damaged(String),
    /// Of the guest's manifest.
    NewerFormat {
        theirs: u32,
        ours: u32,
    },
    /// The save holds no process.
    NoProcess,
    /// Memory was so short that the snapshot was dropped each time before it had been saved.
    SnapshotDropped,
    /// The host stopped taking or giving pieces.
    Interrupted,
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl FromStr for Digest {
    type Err = blake3::HexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        blake3::Hash::from_hex(text).map(|hash| Self(hash.into()))
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl From<SaveError> for Refusal {
    fn from(error: SaveError) -> Self {
        Self::Save(error)
    }
}
