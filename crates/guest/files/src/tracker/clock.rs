//! How far a file's timestamps can be trusted.

use std::thread;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::root::Root;
use crate::stamp::Time;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileSystem {
    /// The first write to a clean mapped page sets the file's time.
    Disk,
    /// Others can change it with no word from inotify, by a clock that is not ours.
    Remote,
    Other,
}

impl FileSystem {
    pub(crate) fn of(root: &Root) -> Self {
        const EXT4: u32 = 0xef53;
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683e;
        const F2FS: u32 = 0xf2f5_2010;
        const NFS: u32 = 0x6969;
        const CIFS: u32 = 0xff53_4d42;
        const SMB2: u32 = 0xfe53_4d42;
        const CEPH: u32 = 0x00c3_6400;
        const FUSE: u32 = 0x6573_5546;
        const PLAN9: u32 = 0x0102_1997;
        match rustix::fs::fstatfs(root).map(|found| found.f_type as u32) {
            Ok(EXT4 | XFS | BTRFS | F2FS) => Self::Disk,
            Ok(NFS | CIFS | SMB2 | CEPH | FUSE | PLAN9) => Self::Remote,
            _ => Self::Other,
        }
    }

    pub(super) fn stamps_mapped_writes(self) -> bool {
        self == Self::Disk
    }

    /// Whether a write from now on would get a later time than `changed`. Files are stamped by a
    /// clock that moves in steps of some milliseconds, or of up to two seconds.
    pub(crate) fn has_moved_on(self, changed: Time) -> bool {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let margin = if self == Self::Remote || changed.1 == 0 { 2 } else { 0 };
        (now.tv_sec - margin, now.tv_nsec) > changed
    }

    /// Waits out a step of the clock, which is cheaper than reading a large file twice.
    pub(super) fn let_move_on(self, changed: Time) {
        for _ in 0..10 {
            if self != Self::Remote && changed.1 != 0 && !self.has_moved_on(changed) {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

pub(super) fn now() -> Time {
    let now = clock_gettime(ClockId::Realtime);
    (now.tv_sec, now.tv_nsec)
}
