//! Keeps a sandbox that has no network namespace off the network.
//!
//! Landlock knows ports but not addresses, so alone it would let a cell reach any machine that
//! listens on the proxy's port number. Seccomp therefore hands each request for an internet socket
//! to the keeper, which answers with one that is tied to the loopback device. Only a capability
//! can undo that. The request holds no pointers, so it cannot change after it has been judged.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use super::check;

/// In the sandbox: gives the keeper the descriptor on which seccomp's requests arrive.
pub(super) fn hand_over(requests: OwnedFd, keeper: UnixStream) -> io::Result<()> {
    let descriptors = [requests.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(keeper, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

/// In the keeper: takes that descriptor, if the sandbox sends one before it closes the channel.
pub(super) fn take_over(sandbox: UnixStream) -> Option<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let data = &mut [IoSliceMut::new(&mut byte)];
    rustix::net::recvmsg(sandbox, data, &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
    match control.drain().next()? {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }
}

/// Answers one waiting `socket` call. It fails only if the caller has gone or was interrupted.
pub(super) fn answer(requests: &OwnedFd) -> io::Result<()> {
    // SAFETY: all zeroes is a valid request, and the kernel insists on it.
    let mut request: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    control(requests, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut request)?;
    let [family, kind, protocol, ..] = request.data.args.map(|argument| argument as i32);

    let given = loopback_socket(family, kind, protocol).and_then(|socket| {
        let mut gift = libc::seccomp_notif_addfd {
            id: request.id,
            flags: 0,
            srcfd: socket.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: (kind & libc::SOCK_CLOEXEC) as u32,
        };
        control(requests, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut gift)
    });
    let (val, error) = match given {
        Ok(descriptor) => (descriptor.into(), 0),
        Err(error) => (0, -error.raw_os_error().unwrap_or(libc::EACCES)),
    };
    let mut response = libc::seccomp_notif_resp { id: request.id, val, error, flags: 0 };
    control(requests, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response).map(drop)
}

/// Only TCP, as Landlock's port rule covers nothing else.
fn loopback_socket(family: i32, kind: i32, protocol: i32) -> io::Result<OwnedFd> {
    let flags = kind & (libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    if kind != libc::SOCK_STREAM | flags || !matches!(protocol, 0 | libc::IPPROTO_TCP) {
        return Err(io::Error::from_raw_os_error(libc::EACCES));
    }
    let family = if family == libc::AF_INET6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let flags = SocketFlags::from_bits_retain(flags as u32);
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    let (level, option) = (libc::SOL_SOCKET, libc::SO_BINDTODEVICE);
    // SAFETY: rustix does not wrap this option. The name is two bytes long, and is only read.
    check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, option, c"lo".as_ptr().cast(), 2)
    })?;
    Ok(socket)
}

fn control<T>(requests: &OwnedFd, operation: libc::Ioctl, argument: &mut T) -> io::Result<i32> {
    // SAFETY: rustix does not wrap these operations. Each caller passes the structure that its
    // operation is defined to take.
    let result =
        unsafe { libc::ioctl(requests.as_raw_fd(), operation, std::ptr::from_mut(argument)) };
    check(result).map(|()| result)
}
