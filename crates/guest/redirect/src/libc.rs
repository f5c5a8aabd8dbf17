//! The few parts of libc that are needed, declared here so that one call of `rustc` builds the crate.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use core::ptr;

pub(crate) type Errno = c_int;

pub(crate) const EINTR: Errno = 4;
pub(crate) const EAGAIN: Errno = 11;
pub(crate) const EACCES: Errno = 13;
pub(crate) const ENETUNREACH: Errno = 101;
pub(crate) const ETIMEDOUT: Errno = 110;
pub(crate) const ECONNREFUSED: Errno = 111;
pub(crate) const EHOSTUNREACH: Errno = 113;
pub(crate) const EALREADY: Errno = 114;
pub(crate) const EINPROGRESS: Errno = 115;

pub(crate) const POLLIN: i16 = 1;
pub(crate) const POLLOUT: i16 = 4;
pub(crate) const POLLERR: i16 = 8;

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// `struct addrinfo`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Hints {
    pub(crate) flags: c_int,
    family: c_int,
    socket_type: c_int,
    protocol: c_int,
    results: [usize; 4],
}

/// A `struct sockaddr_in` or `sockaddr_in6`.
#[repr(C, align(4))]
pub(crate) struct RawAddress([u8; 28]);

impl RawAddress {
    pub(crate) fn parse(bytes: &[u8]) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
        let address: IpAddr = match u16::from_ne_bytes(*bytes.first_chunk()?) {
            AF_INET => (*bytes.get(4..)?.first_chunk::<4>()?).into(),
            AF_INET6 => (*bytes.get(8..)?.first_chunk::<16>()?).into(),
            _ => return None,
        };
        Some(SocketAddr::new(address, port))
    }

    /// 127.0.0.1, as a socket of either family names it.
    pub(crate) fn loopback(port: u16, for_ipv6: bool) -> Self {
        let mut bytes = [0; 28];
        bytes[..2].copy_from_slice(&if for_ipv6 { AF_INET6 } else { AF_INET }.to_ne_bytes());
        bytes[2..4].copy_from_slice(&port.to_be_bytes());
        if for_ipv6 {
            bytes[8..24].copy_from_slice(&Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets());
        } else {
            bytes[4..8].copy_from_slice(&Ipv4Addr::LOCALHOST.octets());
        }
        Self(bytes)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Socket(pub c_int);

impl Socket {
    /// Whether this is a TCP socket that is neither connected nor on its way there.
    pub(crate) fn is_idle_tcp(self) -> bool {
        const IPPROTO_TCP: c_int = 6;
        const TCP_INFO: c_int = 11;
        const TCP_CLOSE: u8 = 7;
        let (mut state, mut length) = (0_u8, 1);
        // SAFETY: one byte is asked for, which is the state.
        let status = unsafe { getsockopt(self.0, IPPROTO_TCP, TCP_INFO, &mut state, &mut length) };
        status == 0 && state == TCP_CLOSE
    }

    /// libc's own `connect`.
    pub(crate) fn connect(self, address: &[u8]) -> Result<(), Errno> {
        type Connect = unsafe extern "C" fn(c_int, *const u8, u32) -> c_int;
        // SAFETY: that is the function's type, and the length is the slice's.
        let status = unsafe {
            let real = core::mem::transmute::<*mut c_void, Connect>(next(c"connect"));
            real(self.0, address.as_ptr(), address.len() as u32)
        };
        check(status as isize).map(drop)
    }

    /// Connecting to no address makes the socket as good as new.
    pub(crate) fn disconnect(self) {
        let _ = self.connect(&[0; 16]);
    }

    /// Waits for events, and returns those that came: none if the time ran out.
    pub(crate) fn wait(self, events: i16, milliseconds: c_int) -> i16 {
        let mut request = PollRequest { descriptor: self.0, events, happened: 0 };
        // SAFETY: the pointer is to one valid request.
        while check(unsafe { poll(&mut request, 1, milliseconds) } as isize) == Err(EINTR) {}
        request.happened
    }

    pub(crate) fn send(self, bytes: &[u8]) -> Result<usize, Errno> {
        // SAFETY: the length is the slice's.
        check(unsafe { send(self.0, bytes.as_ptr(), bytes.len(), MSG_DONTWAIT | MSG_NOSIGNAL) })
    }

    pub(crate) fn receive(self, buffer: &mut [u8]) -> Result<usize, Errno> {
        // SAFETY: the length is the slice's.
        check(unsafe { recv(self.0, buffer.as_mut_ptr(), buffer.len(), MSG_DONTWAIT) })
    }
}

pub(crate) fn proxy_port() -> Option<u16> {
    // SAFETY: the result is null or a C string, and is read at once.
    let text = unsafe { CStr::from_ptr(getenv(crate::PORT_VARIABLE.as_ptr()).as_ref()?) };
    text.to_str().ok()?.parse().ok()
}

pub(crate) fn is_own_hostname(name: &[u8]) -> bool {
    let mut own = [0; 256];
    // SAFETY: the length is the buffer's.
    unsafe { gethostname(own.as_mut_ptr(), own.len()) };
    CStr::from_bytes_until_nul(&own).is_ok_and(|own| own.to_bytes().eq_ignore_ascii_case(name))
}

/// The definition that this library hides.
pub(crate) fn next(symbol: &CStr) -> *mut c_void {
    const RTLD_NEXT: *mut c_void = ptr::without_provenance_mut(usize::MAX);
    // SAFETY: the name is a C string.
    let found = unsafe { dlsym(RTLD_NEXT, symbol.as_ptr()) };
    if found.is_null() { abort() } else { found }
}

pub(crate) fn set_errno(errno: Errno) {
    // SAFETY: each thread's errno is valid for as long as the thread is.
    unsafe { *__errno_location() = errno }
}

const MSG_DONTWAIT: c_int = 0x40;
const MSG_NOSIGNAL: c_int = 0x4000;

#[repr(C)]
struct PollRequest {
    descriptor: c_int,
    events: i16,
    happened: i16,
}

unsafe extern "C" {
    pub(crate) safe fn abort() -> !;
    safe fn __errno_location() -> *mut c_int;
    fn dlsym(handle: *mut c_void, symbol: *const c_char) -> *mut c_void;
    fn getenv(name: *const c_char) -> *const c_char;
    fn gethostname(name: *mut u8, length: usize) -> c_int;
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut u8, length: *mut u32) -> c_int;
    fn poll(requests: *mut PollRequest, count: usize, milliseconds: c_int) -> c_int;
    fn recv(fd: c_int, buffer: *mut u8, length: usize, flags: c_int) -> isize;
    fn send(fd: c_int, bytes: *const u8, length: usize, flags: c_int) -> isize;
}

fn check(result: isize) -> Result<usize, Errno> {
    // SAFETY: as in `set_errno`.
    usize::try_from(result).map_err(|_| unsafe { *__errno_location() })
}
