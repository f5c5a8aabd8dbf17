//! Has another process make system calls. The snapshot library's `agent.rs` is the other end.

use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::c_long;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sockopt};
use takeback_snapshot::protocol::Order;
use takeback_wire::{ImageError, ImageStep};

use crate::Result;

/// The agent never waits for anything but us, unless a cell has stopped it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);
const BUFFER_BYTES: usize = 16 << 10;
/// Stands for the agent's own socket.
const SOCKET: u64 = u64::MAX;

pub(crate) struct Agent {
    socket: UnixStream,
    unsent: Vec<u8>,
    /// What each call that must succeed was for. The agent names one by its index.
    steps: Vec<ImageStep>,
}

impl Agent {
    pub(crate) fn new(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let _ = sockopt::set_socket_send_buffer_size(&socket, 4 << 20);
        Ok(Self { socket, unsent: Vec::new(), steps: Vec::new() })
    }

    /// Does not wait. If the call fails, so does a later use of the agent.
    pub(crate) fn require(&mut self, step: ImageStep, call: c_long, arguments: &[u64]) {
        self.push(Order::Require as u64 | (self.steps.len() as u64) << 8, call as u64, arguments);
        self.steps.push(step);
    }

    pub(crate) fn attempt(&mut self, call: c_long, arguments: &[u64]) {
        self.push(Order::Attempt as u64, call as u64, arguments);
    }

    pub(crate) fn ask(&mut self, call: c_long, arguments: &[u64]) -> Result<io::Result<u64>> {
        self.push(Order::Ask as u64, call as u64, arguments);
        match self.read_words()? {
            [order, result] if order == Order::Ask as u64 => Ok(outcome(result)),
            failure => Err(self.explain(failure)),
        }
    }

    /// Waits until it has done all that it was told.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.ask(libc::SYS_getpid, &[]).map(drop)
    }

    pub(crate) fn write_memory(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.push(
            Order::Transfer as u64,
            libc::SYS_read as u64,
            &[SOCKET, address, bytes.len() as u64],
        );
        if self.unsent.len() + bytes.len() <= BUFFER_BYTES {
            self.unsent.extend_from_slice(bytes);
            return Ok(());
        }
        self.flush()?;
        self.socket.write_all(bytes).map_err(|error| self.last_words(error))
    }

    /// Has it fill the range from another descriptor, starting now.
    pub(crate) fn fill_from(&mut self, descriptor: u64, range: &Range<u64>) -> Result<()> {
        let arguments = [descriptor, range.start, range.end - range.start];
        self.push(Order::Transfer as u64, libc::SYS_read as u64, &arguments);
        self.flush()
    }

    /// The bytes then come from [`Self::read`]. It reads no command while they wait, so a few
    /// hundred ranges at a time is the most that is sure to fit.
    pub(crate) fn request_memory(&mut self, range: &Range<u64>) {
        let arguments = [SOCKET, range.start, range.end - range.start];
        self.push(Order::Transfer as u64, libc::SYS_write as u64, &arguments);
    }

    pub(crate) fn read(&mut self, length: u64) -> Result<Vec<u8>> {
        self.flush()?;
        let mut bytes = vec![0; length as usize];
        self.socket.read_exact(&mut bytes).map_err(ended)?;
        Ok(bytes)
    }

    pub(crate) fn read_words<const COUNT: usize>(&mut self) -> Result<[u64; COUNT]> {
        let bytes = self.read(8 * COUNT as u64)?;
        Ok(std::array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at])))
    }

    /// It gets the descriptor on its lowest free number. `scratch` is memory that it can spare.
    pub(crate) fn give(&mut self, file: BorrowedFd<'_>, socket: u64, scratch: u64) -> Result<()> {
        // A `msghdr`, and its `iovec` of one byte. That byte and the `cmsghdr` follow.
        let header = [0, 0, scratch + 56, 1, scratch + 80, 24, 0, scratch + 72, 1];
        self.write_memory(scratch, header.map(u64::to_ne_bytes).as_flattened())?;
        self.require(ImageStep::Descriptors, libc::SYS_recvmsg, &[socket, scratch]);
        self.flush()?;
        let (mut space, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        let sent = rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(
                &self.socket,
                &[IoSlice::new(&[0])],
                &mut rights,
                SendFlags::NOSIGNAL,
            )
        });
        sent.map(drop).map_err(|error| self.last_words(error.into()))
    }

    pub(crate) fn jump(mut self, address: u64, argument: u64) -> Result<()> {
        self.finish()?;
        self.push(Order::Jump as u64, address, &[argument]);
        self.flush()
    }

    fn push(&mut self, order: u64, call: u64, arguments: &[u64]) {
        let mut words = [order, call, 0, 0, 0, 0, 0, 0];
        words[2..2 + arguments.len()].copy_from_slice(arguments);
        self.unsent.extend_from_slice(words.map(u64::to_ne_bytes).as_flattened());
    }

    fn flush(&mut self) -> Result<()> {
        let written = self.socket.write_all(&self.unsent);
        self.unsent.clear();
        written.map_err(|error| self.last_words(error))
    }

    /// Why it has stopped reading.
    pub(crate) fn last_words(&self, error: io::Error) -> ImageError {
        let mut words = [[0; 8]; 2];
        let flags = rustix::net::RecvFlags::DONTWAIT;
        match rustix::net::recv(&self.socket, words.as_flattened_mut(), flags) {
            Ok((16, _)) => self.explain(words.map(u64::from_ne_bytes)),
            _ => ended(error),
        }
    }

    fn explain(&self, [order, result]: [u64; 2]) -> ImageError {
        match (self.steps.get((order >> 8) as usize), outcome(result)) {
            (Some(&step), Err(error)) => ImageError::Refused { step, error: error.to_string() },
            _ => ImageError::ProcessEnded,
        }
    }
}

fn outcome(result: u64) -> io::Result<u64> {
    match result as i64 {
        error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
        _ => Ok(result),
    }
}

fn ended(error: io::Error) -> ImageError {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof | WouldBlock => ImageError::ProcessEnded,
        _ => error.into(),
    }
}
