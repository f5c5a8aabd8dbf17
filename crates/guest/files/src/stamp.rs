//! What `stat` says of a path.

use rustix::fs::{FileType, Stat};

/// Device and inode number.
pub(crate) type Inode = (u64, u64);

/// Seconds and nanoseconds since 1970.
pub(crate) type Time = (i64, i64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    pub(crate) kind: FileType,
    pub(crate) inode: Inode,
    pub(crate) mode: u32,
    pub(crate) owner: u32,
    pub(crate) size: u64,
    pub(crate) links: u64,
    pub(crate) modified: Time,
    pub(crate) changed: Time,
}

impl From<Stat> for Stamp {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between architectures")]
    fn from(stat: Stat) -> Self {
        Self {
            kind: FileType::from_raw_mode(stat.st_mode),
            inode: (stat.st_dev as u64, stat.st_ino as u64),
            mode: stat.st_mode & 0o7777,
            owner: stat.st_uid,
            size: stat.st_size as u64,
            links: stat.st_nlink as u64,
            modified: (stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            changed: (stat.st_ctime as i64, stat.st_ctime_nsec as i64),
        }
    }
}
