//! What the history tells its caller.

use std::fmt;
use std::path::PathBuf;

/// What the history could not record of a cell's work.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// Files that were written and whose new contents could not be copied.
    pub gaps: Vec<(PathBuf, Gap)>,
    /// Set while the disk is full, and once for any other cause.
    pub off: Option<Unavailable>,
    /// Interrupted restores that were found at the start, each as a sentence. Given once.
    pub recovered: Vec<String>,
}

/// A path that is not as it was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub path: PathBuf,
    pub change: Change,
    pub is_folder: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Created,
    Changed,
    Deleted,
}

/// The outcome of a restore.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Restored {
    /// The changes that were taken back.
    pub taken_back: Vec<Difference>,
    /// Those of them that went back only as far as the version that someone else last wrote.
    pub partly: Vec<PathBuf>,
    pub left_alone: Vec<(PathBuf, Obstacle)>,
    /// The folder, relative to the root, that holds what was replaced or removed.
    pub set_aside: Option<PathBuf>,
}

/// Why a path was not restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    ChangedOutside,
    ChangedByBranch,
    ChangedDuringOverlap,
    Locked,
    PartOfDatabase,
    InTheWay,
    NotCovered(Gap),
}

/// Why the history has no copy of a file's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    TooLarge,
    NoRoom,
    Dropped,
    DiskFull,
    Unreadable,
    NotYetCopied,
    Untracked,
}

/// Why there is no history to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unavailable {
    DiskFull,
    StillScanning,
    Failed(String),
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Created => "created",
            Self::Changed => "changed",
            Self::Deleted => "deleted",
        })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::ChangedOutside => "changed from outside, between cells",
            Self::ChangedByBranch => "changed by another branch",
            Self::ChangedDuringOverlap => "changed while another branch ran a cell too",
            Self::Locked => "locked by another process",
            Self::PartOfDatabase => "part of a database that cannot go back as a whole",
            Self::InTheWay => "it would displace something that stays",
            Self::NotCovered(gap) => return write!(formatter, "not covered: {gap}"),
        })
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::TooLarge => "larger than the disk budget",
            Self::NoRoom => "no room left in the disk budget",
            Self::Dropped => "its old contents were dropped to stay within the disk budget",
            Self::DiskFull => "no room on the disk for a copy",
            Self::Unreadable => "it could not be read",
            Self::NotYetCopied => "it changed before the first scan had copied it",
            Self::Untracked => "installed packages and special files have no history",
        })
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::DiskFull => "the disk is full",
            Self::StillScanning => "the first scan of the workspace had not finished",
            Self::Failed(cause) => cause,
        })
    }
}

impl std::error::Error for Unavailable {}
