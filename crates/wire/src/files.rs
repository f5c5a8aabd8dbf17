//! What the history of the workspace reports.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Each becomes one sentence of a reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileNote {
    TakenBack {
        changes: Vec<FileChange>,
        more: usize,
    },
    NothingChanged,
    /// These went back only as far as the version that someone else last wrote.
    Partly(Paths),
    /// These were another user's, and came back as those of the `user` that cells run as.
    NewOwner {
        user: u32,
        paths: Paths,
    },
    LeftAlone(Obstacle, Paths),
    /// The folder that holds what was replaced or removed.
    SetAside(PathBuf),
    /// Versions that could not go back in place, and the folder that holds them.
    EarlierVersions(Paths, PathBuf),
    NotTakenBack(Unavailable),
    NoRoom(Shortfall),
    /// A restore of memory alone cannot name the files that differ.
    MayDiffer(Unavailable),
    HistoryOff(Unavailable),
    /// A cell wrote these, and the history has no copy of them.
    NotCovered {
        gap: Gap,
        paths: Paths,
        budget: u64,
    },
    /// An interrupted restore was found at the start, and reversed.
    Reversed {
        set_aside: Option<PathBuf>,
    },
    /// The journal in `folder` lists the backups.
    NotReversed {
        error: String,
        folder: PathBuf,
    },
}

/// A path that is not as it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileChange {
    pub path: String,
    pub change: Change,
    pub is_folder: bool,
    /// How many paths came or went with this folder, and are not listed.
    pub inside: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Created,
    Changed,
    Deleted,
}

/// The first few of some paths, and how many more there are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paths {
    pub listed: Vec<String>,
    pub more: usize,
}

/// The disk space that a restore lacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortfall {
    pub bytes: u64,
    /// The largest of the files that it would set aside, with their sizes.
    pub largest: Vec<(u64, String)>,
}

/// Why a path was not restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Obstacle {
    ChangedOutside,
    ChangedByBranch,
    ChangedDuringOverlap,
    /// By a step after the crash or restore that left it.
    ChangedLater,
    /// An open notebook changed while a cell ran, which may have been a person's save.
    Notebook,
    Locked,
    PartOfDatabase,
    InTheWay,
    NotCovered(Gap),
}

/// Why the history has no copy of a file's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Gap {
    TooLarge,
    NoRoom,
    Dropped,
    DiskFull,
    Unreadable,
    NotYetCopied,
    Untracked,
}

/// Why the history cannot be used. Each text is the operating system's error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unavailable {
    /// By `--file-history 0`.
    Disabled,
    DiskFull,
    StillScanning,
    TooManyPaths {
        limit: usize,
    },
    Closed,
    Failed(String),
    /// A restore failed part of the way through, and so did its reversal.
    HalfRestored {
        error: String,
        reversal: String,
        set_aside: Option<PathBuf>,
    },
}

/// Where copies of replaced files are kept. Cells can read the folder under this same path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SetAsideFolder {
    /// The guest sends the copies to the host, which alone can write there.
    Host(PathBuf),
    /// A pod has no folder of the host's, and outlives its servers, so it keeps them itself.
    Pod(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    pub size: u64,
    pub modified_nanoseconds: i64,
    pub inode: u64,
}

/// What an upload does about the file that is there.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Overwrite {
    SetAside,
    /// For the save of an edit. It keeps no copy, and is refused unless the file is still this one.
    IfUnchanged(Option<FileInfo>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Uploaded {
    pub info: FileInfo,
    /// The copy of the file that was replaced, if that differed.
    pub set_aside: Option<PathBuf>,
}

impl SetAsideFolder {
    pub fn path(&self) -> &PathBuf {
        let (Self::Host(path) | Self::Pod(path)) = self;
        path
    }
}

impl From<std::io::Error> for Unavailable {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
