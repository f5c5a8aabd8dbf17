//! The client's side of SOCKS5, on the program's own socket, whether it blocks or not.

use core::net::{IpAddr, SocketAddr};

use crate::libc::{
    EACCES, EAGAIN, EALREADY, ECONNREFUSED, EHOSTUNREACH, EINPROGRESS, EINTR, ENETUNREACH,
    ETIMEDOUT, Errno, POLLIN, POLLOUT, RawAddress, Socket,
};
use crate::names::{MAX_NAME, name_of};

/// Returns only when the proxy has answered, as the program must never read that answer.
pub(crate) fn connect(socket: Socket, proxy_port: u16, target: SocketAddr) -> Result<(), Errno> {
    handshake(socket, proxy_port, target).inspect_err(|_| socket.disconnect())
}

/// Longer than the proxy itself tries.
const TIMEOUT_MILLISECONDS: i32 = 35_000;

fn handshake(socket: Socket, proxy_port: u16, target: SocketAddr) -> Result<(), Errno> {
    let proxy = RawAddress::loopback(proxy_port, target.is_ipv6());
    while let Err(error) = socket.connect(proxy.bytes()) {
        if ![EINPROGRESS, EALREADY, EINTR].contains(&error)
            || socket.wait(POLLOUT, TIMEOUT_MILLISECONDS) == 0
        {
            return Err(ENETUNREACH);
        }
    }

    // The greeting and the request go together, which saves a round trip out of the sandbox.
    let mut request = Request { bytes: [0; _], length: 0 };
    request.push([5, 1, 0, 5, 1, 0]);
    match (name_of(target.ip()), target.ip().to_canonical()) {
        (Some(name), _) => request.push([3, name.len() as u8].into_iter().chain(name)),
        (None, IpAddr::V4(address)) => request.push([1].into_iter().chain(address.octets())),
        (None, IpAddr::V6(address)) => request.push([4].into_iter().chain(address.octets())),
    }
    request.push(target.port().to_be_bytes());
    if socket.send(request.bytes.get(..request.length).unwrap_or_default())? < request.length {
        return Err(ENETUNREACH);
    }

    let mut reply = [0; 12];
    let mut missing = &mut reply[..];
    while !missing.is_empty() {
        match socket.receive(missing) {
            Ok(count @ 1..) => missing = missing.get_mut(count..).unwrap_or_default(),
            Err(EAGAIN) if socket.wait(POLLIN, TIMEOUT_MILLISECONDS) == 0 => return Err(ETIMEDOUT),
            Err(EAGAIN | EINTR) => {}
            _ => return Err(ENETUNREACH),
        }
    }
    match reply[3] {
        0 => Ok(()),
        2 => Err(EACCES),
        5 => Err(ECONNREFUSED),
        6 => Err(ETIMEDOUT),
        _ => Err(EHOSTUNREACH),
    }
}

struct Request {
    bytes: [u8; MAX_NAME + 10],
    length: usize,
}

impl Request {
    fn push(&mut self, bytes: impl IntoIterator<Item = u8>) {
        for (place, byte) in self.bytes.iter_mut().skip(self.length).zip(bytes) {
            *place = byte;
            self.length += 1;
        }
    }
}
