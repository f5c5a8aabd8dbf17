//! What can stand at a path.

use std::path::Path;
use std::sync::Arc;

use crate::stamp::{Inode, Time};
use crate::store::Content;

/// A path relative to the root. The root itself is the empty path.
pub(crate) type Name = Arc<Path>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum State {
    Absent,
    Folder {
        mode: u32,
    },
    Symlink(Arc<Path>),
    File(Arc<Version>),
    /// A socket, pipe or device, or a folder whose contents have no history.
    Untracked,
}

/// A regular file at one time. Hard links share it.
#[derive(Debug, PartialEq)]
pub(crate) struct Version {
    pub(crate) inode: Inode,
    pub(crate) mode: u32,
    pub(crate) owner: u32,
    pub(crate) size: u64,
    pub(crate) modified: Time,
    pub(crate) content: Content,
}

impl State {
    pub(crate) fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub(crate) fn file(&self) -> Option<&Arc<Version>> {
        match self {
            Self::File(version) => Some(version),
            _ => None,
        }
    }

    /// Whether nothing stands here, or an empty file.
    pub(crate) fn is_blank(&self) -> bool {
        *self == Self::Absent || self.file().is_some_and(|file| file.size == 0)
    }

    /// Whether the two are the same apart from times and inode numbers.
    pub(crate) fn looks_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(one), Self::File(other)) => {
                one.mode == other.mode && one.content.has_bytes_of(&other.content)
            }
            _ => self == other,
        }
    }
}
