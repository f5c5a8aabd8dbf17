//! File locks, none of which a clone inherits in a usable form.

use alloc::vec::Vec;

use crate::sys::{self, syscall};

pub(super) struct Lock {
    kind: Kind,
    pub exclusive: bool,
    pub start: u64,
    /// Zero reaches to the end of the file.
    length: u64,
}

enum Kind {
    Flock,
    Posix,
    OpenFile,
}

impl Lock {
    /// Reads lines such as `lock: 1: POSIX ADVISORY WRITE 7 fe:00:12 0 EOF`.
    pub(super) fn all_in(fdinfo: &[u8]) -> Vec<Self> {
        let parse = |row: Vec<&[u8]>| {
            let [b"lock:", _, kind, _, access, _, _, start, end] = row[..] else { return None };
            let kind = match kind {
                b"FLOCK" => Kind::Flock,
                b"POSIX" => Kind::Posix,
                b"OFDLCK" => Kind::OpenFile,
                _ => return None,
            };
            let start = sys::parse(start, 10)?;
            let length = sys::parse(end, 10).map_or(0, |end| end - start + 1);
            Some(Self { kind, exclusive: access == b"WRITE", start, length })
        };
        sys::rows(fdinfo).filter_map(parse).collect()
    }

    /// Fails at once if another process has it.
    pub(super) fn retake(&self, fd: i32) -> sys::Result<usize> {
        const WITHOUT_WAITING: usize = 4;
        const F_SETLK: usize = 6;
        const F_OFD_SETLK: usize = 37;
        let range = [u64::from(self.exclusive), self.start, self.length, 0];
        // SAFETY: four words have the layout of `struct flock`.
        unsafe {
            match self.kind {
                Kind::Flock => {
                    syscall!(FLOCK, fd, (1 + usize::from(self.exclusive)) | WITHOUT_WAITING)
                }
                Kind::Posix => syscall!(FCNTL, fd, F_SETLK, &range),
                Kind::OpenFile => syscall!(FCNTL, fd, F_OFD_SETLK, &range),
            }
        }
    }
}
