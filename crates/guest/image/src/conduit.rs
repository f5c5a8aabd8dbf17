//! A pipe to the restorer that carries pages by reference, so that each byte is copied only once.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};

pub(crate) struct Conduit {
    pipe: OwnedFd,
    capacity: usize,
    /// Those that may still be in the pipe, oldest first, and the sum of their lengths.
    lent: VecDeque<Vec<u8>>,
    lent_bytes: usize,
    patience: Timespec,
}

impl Conduit {
    /// Also returns the end to read from.
    pub(crate) fn new(patience: Duration) -> io::Result<(Self, OwnedFd)> {
        let (reader, pipe) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let _ = pipe::fcntl_setpipe_size(&pipe, 1 << 20);
        let capacity = pipe::fcntl_getpipe_size(&pipe)?;
        let patience = patience.try_into().map_err(io::Error::other)?;
        Ok((Self { pipe, capacity, lent: VecDeque::new(), lent_bytes: 0, patience }, reader))
    }

    /// The reader sees other bytes than these if this is dropped before it has read them.
    pub(crate) fn send(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let slices = [IoSliceRaw::from_slice(rest)];
            // SAFETY: this is the pipe's writing end, so Linux only reads the bytes.
            let sent = match unsafe { pipe::vmsplice(&self.pipe, &slices, SpliceFlags::NONBLOCK) } {
                Err(Errno::NOSYS | Errno::PERM) => rustix::io::write(&self.pipe, rest),
                sent => sent,
            };
            match sent {
                Ok(length) => rest = &rest[length..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait_for_room()?,
                Err(error) => return Err(error.into()),
            }
        }
        self.lent_bytes += bytes.len();
        self.lent.push_back(bytes);
        while let Some(oldest) =
            self.lent.pop_front_if(|it| self.lent_bytes - it.len() >= self.capacity)
        {
            self.lent_bytes -= oldest.len();
        }
        Ok(())
    }

    fn wait_for_room(&self) -> io::Result<()> {
        match poll(&mut [PollFd::new(&self.pipe, PollFlags::OUT)], Some(&self.patience)) {
            Ok(0) => Err(io::ErrorKind::WouldBlock.into()),
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
