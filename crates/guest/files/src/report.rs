//! What the history tells its caller.

use std::path::PathBuf;

use takeback_wire::{Change, FileNote, Gap, Obstacle, Unavailable};

/// What the history could not record of a cell's work.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// Files that were written and whose new contents could not be copied.
    pub gaps: Vec<(PathBuf, Gap)>,
    /// Set while the disk is full, and once for any other cause.
    pub off: Option<Unavailable>,
    /// Interrupted restores that were found at the start, given once.
    pub recovered: Vec<FileNote>,
}

/// A path that is not as it was.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub path: PathBuf,
    pub change: Change,
    pub is_folder: bool,
}

/// The outcome of a restore.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Restored {
    /// The changes that were taken back.
    pub taken_back: Vec<Difference>,
    /// Those of them that went back only as far as the version that someone else last wrote.
    pub partly: Vec<PathBuf>,
    /// Files of another user that had to be made anew, and so are now ours.
    pub new_owner: Vec<PathBuf>,
    pub left_alone: Vec<(PathBuf, Obstacle)>,
    /// The folder that holds what was replaced or removed.
    pub set_aside: Option<PathBuf>,
    /// Files that were left alone and whose earlier versions were set aside, with the folder.
    pub earlier: Option<(Vec<PathBuf>, PathBuf)>,
}

/// The disk space that a restore takes while it runs.
#[derive(Debug, Default)]
pub struct SpaceNeeded {
    pub in_workspace: u64,
    pub set_aside: u64,
    /// The largest of the files that it sets aside, with their sizes.
    pub largest: Vec<(u64, PathBuf)>,
}
