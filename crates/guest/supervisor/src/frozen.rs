//! Snapshots: frozen processes, each of which can wake any number of clones.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::time::Duration;

use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use takeback_snapshot::protocol::{EXPORT, WakeRequest};
use takeback_wire::{SnapshotError, clock};
use tokio::net::UnixDatagram;
use tokio::sync::{Mutex, OnceCell};

use super::processes::Processes;

/// Longer than the library waits for a thread to park, four times over.
const FREEZE_DEADLINE: Duration = Duration::from_secs(20);
const MAX_SNAPSHOTS: usize = 512;

/// The frozen process exits when this is dropped.
pub(super) struct Frozen {
    /// Tokio has no type for `SOCK_SEQPACKET`, and this one reads it alike.
    channel: UnixDatagram,
    ready: OnceCell<Result<Ready, SnapshotError>>,
    processes: Rc<Processes>,
    /// True while the answer to a request has not been read.
    waking: Mutex<bool>,
    /// Each [`Pin`] is a clone of this.
    pins: Pin,
    is_released: Cell<bool>,
    is_resumed: Cell<bool>,
}

pub(super) struct Ready {
    pub pid: i32,
    /// Whether a clone needs files, locks or ports that the process it replaces may hold.
    pub claims_anything: bool,
    /// Whether it has a thread, a task or an alarm that goes on by itself.
    pub is_busy: bool,
    pub write_locked: Option<String>,
}

/// Every snapshot in the sandbox, oldest first.
pub(super) struct Freezer {
    all: RefCell<Vec<Weak<Frozen>>>,
    processes: Rc<Processes>,
    /// The next snapshot's channel, made ahead so that a cell need not wait for it.
    spare: Rc<Cell<Option<(UnixDatagram, OwnedFd)>>>,
}

/// Keeps a snapshot from being dropped to free memory.
pub(super) type Pin = Rc<()>;

impl Freezer {
    pub(super) fn new(processes: Rc<Processes>) -> Self {
        Self { all: RefCell::default(), processes, spare: Rc::default() }
    }

    /// A snapshot that is yet to be taken, and the descriptor to give the kernel for it.
    pub(super) fn prepare(&self) -> io::Result<(Rc<Frozen>, OwnedFd)> {
        let (channel, theirs) = self.spare.take().map_or_else(new_channel, Ok)?;
        // This runs once the caller waits for the kernel.
        let spare = self.spare.clone();
        tokio::task::spawn_local(async move { spare.set(new_channel().ok()) });
        let frozen = Rc::new(Frozen {
            channel,
            ready: OnceCell::new(),
            processes: self.processes.clone(),
            waking: Mutex::new(false),
            pins: Pin::default(),
            is_released: Cell::new(false),
            is_resumed: Cell::new(false),
        });
        self.all
            .borrow_mut()
            .retain(|other| other.upgrade().is_some_and(|other| !other.is_released.get()));
        self.all.borrow_mut().push(Rc::downgrade(&frozen));
        if self.all.borrow().len() > MAX_SNAPSHOTS
            && let Some(oldest) = self.all().into_iter().find(|other| other.is_automatic())
        {
            oldest.release();
        }
        Ok((frozen, theirs))
    }

    /// Has a process that is being saved or resumed count as a snapshot, while the result lives.
    /// It is then no subprocess of any cell, and is ended first when memory runs short.
    pub(super) fn stand_in(&self, pid: i32) -> io::Result<Rc<Frozen>> {
        let (frozen, _) = self.prepare()?;
        let ready = Ready { pid, claims_anything: false, is_busy: false, write_locked: None };
        let _ = frozen.ready.set(Ok(ready));
        self.processes.track_frozen(pid);
        Ok(frozen)
    }

    /// Those that have been taken and are still there.
    pub(super) fn all(&self) -> Vec<Rc<Frozen>> {
        let all = self.all.borrow();
        all.iter().filter_map(Weak::upgrade).filter(|frozen| frozen.pid().is_some()).collect()
    }
}

impl Frozen {
    /// Waits until the snapshot has been taken, or has failed.
    pub(super) async fn ready(&self) -> Result<&Ready, SnapshotError> {
        let ready = self.ready.get_or_init(|| async {
            let message = clock::timeout(FREEZE_DEADLINE, self.receive()).await;
            let ready = parse_ready(&message.ok().and_then(Result::ok).unwrap_or_default())?;
            self.processes.track_frozen(ready.pid);
            Ok(ready)
        });
        match ready.await {
            Ok(_) if self.pid().is_none() => Err(SnapshotError::Gone),
            ready => ready.as_ref().map_err(Clone::clone),
        }
    }

    /// Waits, however long it takes, until [`Self::ready`] has something to read.
    pub(super) async fn arrival(&self) {
        let _ = self.channel.readable().await;
    }

    /// Has [`Self::ready`] noticed as soon as it happens, though nobody waits for it yet.
    /// Drops `then` at that moment.
    pub(super) fn expect_soon(self: &Rc<Self>, then: impl Sized + 'static) {
        let frozen = self.clone();
        tokio::task::spawn_local(async move {
            let _ = frozen.ready().await;
            drop(then);
        });
    }

    pub(super) fn pid(&self) -> Option<i32> {
        let pid = self.ready.get()?.as_ref().ok()?.pid;
        (!self.is_released.get() && self.processes.is_frozen(pid)).then_some(pid)
    }

    /// False once it has failed or gone. True while it is still being taken.
    pub(super) fn may_wake(&self) -> bool {
        !self.ready.initialized() || self.pid().is_some()
    }

    pub(super) fn is_released(&self) -> bool {
        self.is_released.get()
    }

    /// Whether it comes from an image, and so may hold the toolsets of another release.
    pub(super) fn is_resumed(&self) -> bool {
        self.is_resumed.get()
    }

    pub(super) fn mark_resumed(&self) {
        self.is_resumed.set(true);
    }

    pub(super) fn is_automatic(&self) -> bool {
        Rc::strong_count(&self.pins) == 1
    }

    pub(super) fn pin(&self) -> Pin {
        self.pins.clone()
    }

    /// Ends the process now, whoever still refers to it.
    pub(super) fn release(&self) {
        self.is_released.set(true);
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Both);
    }

    /// Returns the pid of a clone that talks on these descriptors.
    pub(super) async fn wake(
        &self,
        request: &WakeRequest,
        plumbing: [BorrowedFd<'_>; 2],
    ) -> Result<i32, SnapshotError> {
        self.make_clone(&request.encode().collect::<Vec<_>>(), &plumbing).await
    }

    /// Returns the pid of a clone that lets itself be read through this socket.
    pub(super) async fn export(&self, socket: BorrowedFd<'_>) -> Result<i32, SnapshotError> {
        self.make_clone(&[EXPORT], &[socket]).await
    }

    async fn make_clone(
        &self,
        request: &[u8],
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<i32, SnapshotError> {
        self.ready().await?;
        let mut is_answer_due = self.waking.lock().await;
        if *is_answer_due {
            // Its caller gave up, and that clone exits as nobody talks to it.
            self.receive_pid().await.map(drop).or_else(|error| match error {
                SnapshotError::Os(_) => Ok(()),
                error => Err(error),
            })?;
            *is_answer_due = false;
        }
        send_with(self.channel.as_fd(), request, descriptors)?;
        *is_answer_due = true;
        let pid = self.receive_pid().await;
        *is_answer_due = false;
        pid
    }

    async fn receive_pid(&self) -> Result<i32, SnapshotError> {
        let Ok(answer) = clock::timeout(FREEZE_DEADLINE, self.receive()).await else {
            // A late answer would be taken for the next one.
            self.release();
            return Err(SnapshotError::CloneDidNotAnswer);
        };
        match answer?.first_chunk().map(|pid| i32::from_ne_bytes(*pid)) {
            Some(pid @ 2..) => Ok(pid),
            Some(error) => Err(io::Error::from_raw_os_error(error.saturating_neg()).into()),
            None => Err(SnapshotError::Gone),
        }
    }

    async fn receive(&self) -> io::Result<Vec<u8>> {
        let mut buffer = [0; 4200];
        let length = self.channel.recv(&mut buffer).await?;
        Ok(buffer[..length].to_vec())
    }
}

/// Sends bytes with up to two descriptors.
pub(super) fn send_with(
    socket: BorrowedFd,
    bytes: &[u8],
    descriptors: &[BorrowedFd],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        rights.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut rights, SendFlags::NOSIGNAL)?)
}

/// Our end, and the kernel's.
fn new_channel() -> io::Result<(UnixDatagram, OwnedFd)> {
    let (ours, theirs) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok((UnixDatagram::from_std(ours.into())?, theirs))
}

fn parse_ready(message: &[u8]) -> Result<Ready, SnapshotError> {
    use rustix::io::Errno;
    match message.split_first_chunk().map(|(pid, rest)| (i32::from_ne_bytes(*pid), rest)) {
        Some((pid @ 2.., [claims, busy, path @ ..])) => {
            let write_locked =
                (!path.is_empty()).then(|| String::from_utf8_lossy(path).into_owned());
            Ok(Ready { pid, claims_anything: *claims != 0, is_busy: *busy != 0, write_locked })
        }
        Some((error @ -4095..0, _)) => Err(match Errno::from_raw_os_error(-error) {
            Errno::TIMEDOUT => SnapshotError::ThreadWouldNotPause,
            Errno::NOSYS => SnapshotError::Unsupported,
            other => SnapshotError::Os(other.to_string()),
        }),
        _ => Err(SnapshotError::NotTaken),
    }
}
