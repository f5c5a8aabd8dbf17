//! In the keeper: answers the calls that seccomp hands over, where there are no namespaces.
//!
//! Another thread of the caller can change its memory at any time. So a call that holds a pointer
//! is either carried out here, on a copy, or sent on to Landlock, which judges it anew.

mod call;
mod files;
mod processes;
mod sockets;

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::Pid;
use takeback_wire::plan::Landlock;

use self::call::{Answer, Call, Listener};
use self::files::Files;
use self::processes::Processes;
use super::seccomp::FCHMODAT2;

pub(super) struct Broker {
    files: Files,
    processes: Processes,
}

impl Broker {
    /// Serves each listener that is handed over on `channel`. Should that fail, the listener is
    /// closed, and so the calls fail too.
    pub(super) fn start(channel: UnixStream, supervisor: Pid, rules: &Landlock, shm: &Path) {
        let processes = Processes { supervisor: supervisor.as_raw_pid() };
        let broker = Arc::new(Self { files: Files::new(rules, shm, processes), processes });
        let _ = thread::Builder::new().spawn(move || {
            while let Some(listener) = take_over(&channel) {
                let broker = broker.clone();
                let serve = move || Listener::new(listener).serve(|call| broker.answer(call));
                let _ = thread::Builder::new().spawn(serve);
            }
        });
    }

    fn answer(&self, call: &Call) -> io::Result<Answer> {
        let (files, here) = (&self.files, libc::AT_FDCWD as u64);
        let [a, b, c, d, e, _] = call.arguments;
        match call.number {
            libc::SYS_socket => {
                let socket = sockets::loopback_socket(a as i32, b as i32, c as i32)?;
                Ok(Answer::Descriptor(socket, b as i32 & libc::SOCK_CLOEXEC))
            }
            libc::SYS_openat => files.open(call, a, b, c, d),
            libc::SYS_linkat => files.link(call, b, d),
            libc::SYS_unlinkat => files.unlink(call, b),
            libc::SYS_fchmod => files.set_mode(call.descriptor(a)?, b),
            libc::SYS_fchmodat => files.set_mode(call.file(a, b, 0)?, c),
            FCHMODAT2 => files.set_mode(call.file(a, b, d)?, c),
            libc::SYS_fchown => files.set_owner(call.descriptor(a)?, b, c),
            libc::SYS_fchownat => files.set_owner(call.file(a, b, e)?, c, d),
            libc::SYS_utimensat if b == 0 => files.set_times(call, call.descriptor(a)?, c),
            libc::SYS_utimensat => files.set_times(call, call.file(a, b, d)?, c),
            libc::SYS_inotify_add_watch => files.watch(call, a, call.file(here, b, 0)?, c),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => files.open(call, here, a, b, c),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_link => files.link(call, a, b),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_unlink => files.unlink(call, a),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chmod => files.set_mode(call.file(here, a, 0)?, b),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chown => files.set_owner(call.file(here, a, 0)?, b, c),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_lchown => {
                files.set_owner(call.file(here, a, libc::AT_SYMLINK_NOFOLLOW as u64)?, b, c)
            }
            number => self.processes.judge(number, [a, b, c].map(|each| each as i32)),
        }
    }
}

/// In a new kernel: gives the broker its filter's listener. It does not allocate.
pub(super) fn hand_over(listener: OwnedFd, channel: BorrowedFd) -> io::Result<()> {
    let descriptors = [listener.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(channel, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

fn take_over(channel: &UnixStream) -> Option<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let data = &mut [IoSliceMut::new(&mut byte)];
    rustix::net::recvmsg(channel, data, &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
    match control.drain().next()? {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }
}
