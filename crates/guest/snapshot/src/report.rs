//! What a wake could not restore and what became of each thread, for the kernel to act on.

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
    /// A device, or a file that could not be opened again.
    Closed,
    /// The subject is the address of its other end, if that has one.
    Connection,
    /// A pipe to another process.
    Pipe,
    /// A socket could not be bound again.
    Unbound,
    /// A writable shared mapping, whose contents no snapshot holds.
    Mapping,
    /// A thread's subject is its `ident`, and these two have its new id for a descriptor.
    IdleThread,
    BusyThread,
    /// It was named as a suspect.
    StoppedThread,
    /// It was stopped with all the busy ones, as none was named.
    SuspectedThread,
    /// A new suspect was stopped.
    Explained,
    /// The process comes from an image. The subject is what the supervisor noted then.
    Resumed,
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
            Loss::Connection => "connection",
            Loss::Pipe => "pipe",
            Loss::IdleThread => "idle",
            Loss::BusyThread => "busy",
            Loss::StoppedThread => "stopped",
            Loss::SuspectedThread => "suspected",
            Loss::Explained => "explained",
            Loss::Resumed => "resumed",
        };
        self.0.extend_from_slice(format!("{kind}\0{fd}\0").as_bytes());
        self.0.extend(subject.iter().map(|byte| if *byte == 0 { b'@' } else { *byte }));
        self.0.push(0);
    }
}
