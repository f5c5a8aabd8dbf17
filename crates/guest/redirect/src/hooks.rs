//! The two functions of libc that the library replaces.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::net::{IpAddr, Ipv4Addr, SocketAddr};

pub use crate::libc::Hints;
use crate::libc::{
    self, EACCES, ECONNREFUSED, EINPROGRESS, Errno, POLLERR, POLLOUT, RawAddress, Socket,
};
use crate::{names, socks};

/// # Safety
///
/// As for libc's `connect`.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub unsafe extern "C" fn connect(descriptor: c_int, address: *const u8, length: u32) -> c_int {
    let address = match address.is_null() {
        true => &[],
        // SAFETY: the caller gives the address's length.
        false => unsafe { core::slice::from_raw_parts(address, length as usize) },
    };
    let socket = Socket(descriptor);
    let result = match (RawAddress::parse(address), libc::proxy_port()) {
        (Some(target), Some(proxy)) if socket.is_idle_tcp() => {
            route(socket, address, target, proxy)
        }
        _ => socket.connect(address),
    };
    result.map_err(libc::set_errno).map_or(-1, |()| 0)
}

/// # Safety
///
/// As for libc's `getaddrinfo`.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub unsafe extern "C" fn getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const Hints,
    results: *mut c_void,
) -> c_int {
    type Lookup =
        unsafe extern "C" fn(*const c_char, *const c_char, *const Hints, *mut c_void) -> c_int;
    // SAFETY: that is the function's type, and each of the caller's pointers is null or valid.
    let (real, name, mut ours) = unsafe {
        (
            core::mem::transmute::<*mut c_void, Lookup>(libc::next(c"getaddrinfo")),
            node.as_ref().map(|_| CStr::from_ptr(node).to_bytes()),
            hints.as_ref().copied().unwrap_or_default(),
        )
    };
    let wants_lookup = ours.flags & AI_NUMERICHOST == 0 && libc::proxy_port().is_some();
    let Some(address) =
        name.filter(|name| wants_lookup && is_outside(name)).and_then(names::placeholder)
    else {
        // SAFETY: these are the caller's own arguments.
        return unsafe { real(node, service, hints, results) };
    };
    // libc builds the list, so that its `freeaddrinfo` can free it.
    ours.flags = ours.flags & !AI_ADDRCONFIG | AI_NUMERICHOST | AI_V4MAPPED;
    // SAFETY: the text ends in a NUL, and it and the hints outlive the call.
    unsafe { real(hexadecimal(address).as_ptr().cast(), service, &ours, results) }
}

const AI_NUMERICHOST: c_int = 0x4;
const AI_V4MAPPED: c_int = 0x8;
const AI_ADDRCONFIG: c_int = 0x20;
/// Loopback answers at once unless a listener's queue is full, and then there is a listener.
const LOOPBACK_MILLISECONDS: c_int = 20;

fn route(socket: Socket, address: &[u8], target: SocketAddr, proxy: u16) -> Result<(), Errno> {
    match target.ip().to_canonical() {
        IpAddr::V4(host) if host.is_loopback() && target.port() != proxy => {}
        // `localhost` is tried as ::1 first, which must fail for a server on 127.0.0.1 to be found.
        host if host.is_loopback() || host.is_unspecified() => return socket.connect(address),
        _ => return socks::connect(socket, proxy, target),
    }
    // A server in the sandbox comes before one on the host's loopback.
    let mut local = socket.connect(address);
    if local == Err(EINPROGRESS) && socket.wait(POLLOUT, LOOPBACK_MILLISECONDS) & POLLERR != 0 {
        // The second call returns the first one's error, and resets the socket.
        local = socket.connect(address);
    }
    match local {
        Err(ECONNREFUSED | EACCES) => socks::connect(socket, proxy, target).or(local),
        _ => local,
    }
}

/// Whether this is a name, and not of the sandbox itself.
fn is_outside(name: &[u8]) -> bool {
    let is_numeric = name.contains(&b':') || name.iter().all(|byte| b"0123456789.".contains(byte));
    let is_local = name.eq_ignore_ascii_case(b"localhost") || name.starts_with(b"ip6-");
    !(is_numeric || is_local || name == b"*" || libc::is_own_hostname(name))
}

/// One of the forms of an address that libc reads, and the simplest to write.
fn hexadecimal(address: Ipv4Addr) -> [u8; 11] {
    let mut text = *b"0x00000000\0";
    for (digit, shift) in text[2..10].iter_mut().zip([28, 24, 20, 16, 12, 8, 4, 0]) {
        *digit = b"0123456789abcdef"[(address.to_bits() >> shift) as usize & 0xf];
    }
    text
}
