//! What a wake could not restore, for the kernel to act on and put into words.

use alloc::format;
use alloc::vec::Vec;

/// Entries of three fields, each ended by a zero byte: a kind, a descriptor, and a subject.
#[derive(Default)]
pub(crate) struct Report(pub Vec<u8>);

#[derive(Clone, Copy)]
pub(crate) enum Loss {
    /// A file grew at its end. The handle works. The subject is its old size, a space, its path.
    Appended,
    /// A file was changed, so the handle is disabled.
    Changed,
    /// Another process has the lock now, so the handle is disabled.
    Locked,
    /// The parent of a branch keeps the handle, so this one is disabled.
    LeftToParent,
    /// A branch and its parent both append to the file.
    SharedWithParent,
    /// A connection, a pipe to another process or a device.
    Closed,
    /// A socket could not be bound again.
    Unbound,
    /// A writable shared mapping, whose contents no snapshot holds.
    Mapping,
}

impl Report {
    pub(crate) fn add(&mut self, loss: Loss, fd: i32, subject: &[u8]) {
        let kind = match loss {
            Loss::Appended => "appended",
            Loss::Changed => "changed",
            Loss::Locked => "locked",
            Loss::LeftToParent => "left",
            Loss::SharedWithParent => "shared",
            Loss::Closed => "closed",
            Loss::Unbound => "unbound",
            Loss::Mapping => "mapping",
        };
        self.0.extend_from_slice(format!("{kind}\0{fd}\0").as_bytes());
        self.0.extend(subject.iter().map(|byte| if *byte == 0 { b'@' } else { *byte }));
        self.0.push(0);
    }
}
