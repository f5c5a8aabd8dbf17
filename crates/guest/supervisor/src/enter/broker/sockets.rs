//! Keeps a sandbox that has no network namespace off the network.
//!
//! Landlock knows ports but not addresses, so alone it would let a cell reach any machine that
//! listens on the proxy's port number. So each internet socket is made here, and tied to the
//! loopback device. Only a capability can undo that.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::enter::check;

/// Only TCP, as Landlock's port rule covers nothing else.
pub(super) fn loopback_socket(family: i32, kind: i32, protocol: i32) -> io::Result<OwnedFd> {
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
