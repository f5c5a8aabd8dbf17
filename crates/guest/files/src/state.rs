//! What can stand at a path.

use std::path::Path;
use std::sync::Arc;

use rustix::fs::{FileType, Stat};

use crate::store::Content;

/// A path relative to the root. The root itself is the empty path.
pub(crate) type Name = Arc<Path>;

/// Device and inode number.
pub(crate) type Inode = (u64, u64);

/// Seconds and nanoseconds since 1970.
pub(crate) type Time = (i64, i64);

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
    pub(crate) size: u64,
    pub(crate) modified: Time,
    pub(crate) content: Content,
}

/// What `stat` says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    pub(crate) kind: FileType,
    pub(crate) inode: Inode,
    pub(crate) mode: u32,
    pub(crate) size: u64,
    pub(crate) links: u64,
    pub(crate) modified: Time,
    pub(crate) changed: Time,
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

impl From<Stat> for Stamp {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between architectures")]
    fn from(stat: Stat) -> Self {
        Self {
            kind: FileType::from_raw_mode(stat.st_mode),
            inode: (stat.st_dev as u64, stat.st_ino as u64),
            mode: stat.st_mode & 0o7777,
            size: stat.st_size as u64,
            links: stat.st_nlink as u64,
            modified: (stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            changed: (stat.st_ctime as i64, stat.st_ctime_nsec as i64),
        }
    }
}
