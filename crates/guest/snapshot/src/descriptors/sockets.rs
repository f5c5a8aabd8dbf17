//! Sockets: pairs are made afresh, listeners are bound again, and connections end.

use alloc::format;
use alloc::vec::Vec;

use super::Descriptor;
use crate::protocol::Wake;
use crate::report::{Loss, Report};
use crate::sys::{self, Owned, syscall};

#[derive(Default)]
pub(super) struct Sockets(Vec<Socket>);

impl Sockets {
    pub(super) fn add(&mut self, descriptor: Descriptor) {
        let identity = descriptor.stat.identity();
        match self.0.iter_mut().find(|socket| socket.descriptors[0].stat.identity() == identity) {
            Some(socket) => socket.descriptors.push(descriptor),
            None => self.0.push(Socket::of(descriptor)),
        }
        if let [earlier @ .., last] = &mut self.0[..]
            && last.descriptors[0].fd == descriptor.fd
            && let Some(index) = earlier.iter().position(|other| last.is_peer_of(other))
        {
            last.pending = peek(descriptor.fd);
            earlier[index].pending = peek(earlier[index].descriptors[0].fd);
            (last.partner, earlier[index].partner) = (Some(index), Some(earlier.len()));
        }
    }

    pub(super) fn attach(&self, wake: Wake, report: &mut Report) {
        for (index, socket) in self.0.iter().enumerate() {
            let restored = match (socket.partner, &socket.peer) {
                (Some(partner), _) if partner < index => Ok(()),
                (Some(partner), _) => {
                    socket.pair_with(&self.0[partner]).map_err(|_| Loss::Connection)
                }
                (None, Some(_)) => Err(Loss::Connection),
                (None, None) if wake.is_throwaway() => Err(Loss::Unbound),
                (None, None) => socket.bind_again().map_err(|_| Loss::Unbound),
            };
            if let Err(loss) = restored {
                socket.hang_up(loss);
                let address = socket.peer.as_ref().unwrap_or(&socket.address);
                report.add(loss, socket.descriptors[0].fd, &describe(address));
            }
        }
    }

    pub(super) fn claims_anything(&self) -> bool {
        self.0.iter().any(|socket| socket.peer.is_none() && is_bound(&socket.address))
    }
}

const AF_UNIX: i32 = 1;
const AF_INET: i32 = 2;
const AF_INET6: i32 = 10;
const SOCK_STREAM: i32 = 1;
const SHUT_RDWR: i32 = 2;

/// Socket options, each as its level and name.
const SO_REUSEADDR: [i32; 2] = [1, 2];
const SO_TYPE: [i32; 2] = [1, 3];
const SO_ACCEPTCONN: [i32; 2] = [1, 30];
const SO_PROTOCOL: [i32; 2] = [1, 38];
const SO_PEEK_OFF: [i32; 2] = [1, 42];
/// `SO_BROADCAST`, `SO_KEEPALIVE`, `SO_REUSEPORT`, `TCP_NODELAY` and `IPV6_V6ONLY`.
const CARRIED_OPTIONS: [[i32; 2]; 5] = [[1, 6], [1, 9], [1, 15], [6, 1], [41, 26]];

struct Socket {
    descriptors: Vec<Descriptor>,
    kind: i32,
    address: Vec<u8>,
    peer: Option<Vec<u8>>,
    /// The other end, where that is in this process too.
    partner: Option<usize>,
    pending: Vec<Vec<u8>>,
    unconnected: Option<Unconnected>,
}

struct Unconnected {
    protocol: i32,
    listening: bool,
    options: [Option<i32>; CARRIED_OPTIONS.len()],
}

impl Socket {
    fn of(descriptor: Descriptor) -> Self {
        let fd = descriptor.fd;
        let peer = name(sys::number::GETPEERNAME, fd);
        let mut address = name(sys::number::GETSOCKNAME, fd).unwrap_or_default();
        // The ends of a pair have no names to match them by, so have the kernel give one.
        if peer.is_some() && family(&address) == AF_UNIX && !is_bound(&address) {
            let _ = bind(fd, &address);
            address = name(sys::number::GETSOCKNAME, fd).unwrap_or_default();
        }
        let unconnected = peer.is_none().then(|| Unconnected {
            protocol: option(fd, SO_PROTOCOL).unwrap_or(0),
            listening: option(fd, SO_ACCEPTCONN) == Some(1),
            options: CARRIED_OPTIONS.map(|name| option(fd, name)),
        });
        let (descriptors, kind) = (alloc::vec![descriptor], option(fd, SO_TYPE).unwrap_or(0));
        Self { descriptors, kind, address, peer, partner: None, pending: Vec::new(), unconnected }
    }

    /// `other` was surveyed first, so it has its name by now.
    fn is_peer_of(&self, other: &Self) -> bool {
        if other.partner.is_some() || other.peer.is_none() || family(&other.address) != AF_UNIX {
            return false;
        }
        if !is_bound(&other.address) {
            // Where a connected socket cannot be named, a pair still has neighbouring inodes.
            return self.descriptors[0].stat.inode.abs_diff(other.descriptors[0].stat.inode) == 1;
        }
        self.peer.as_ref() == Some(&other.address)
            && name(sys::number::GETPEERNAME, other.descriptors[0].fd).as_ref()
                == Some(&self.address)
    }

    fn pair_with(&self, other: &Self) -> sys::Result<()> {
        let [ours, theirs] = pair(self.kind)?;
        self.pending.iter().try_for_each(|message| sys::write(theirs.0, message).map(drop))?;
        other.pending.iter().try_for_each(|message| sys::write(ours.0, message).map(drop))?;
        self.restore(&ours);
        other.restore(&theirs);
        Ok(())
    }

    fn bind_again(&self) -> sys::Result<()> {
        let settings = self.unconnected.as_ref().ok_or(sys::EINVAL)?;
        let socket = self.fresh(settings.protocol)?;
        for (name, value) in CARRIED_OPTIONS.into_iter().zip(settings.options) {
            let _ = value.map(|value| set_option(socket.0, name, value));
        }
        if is_bound(&self.address) {
            if settings.listening {
                // Connections of the process that we replace may still be closing.
                let _ = set_option(socket.0, SO_REUSEADDR, 1);
            }
            self.remove_stale_socket_file();
            bind(socket.0, &self.address)?;
        }
        if settings.listening {
            // SAFETY: takes no address.
            unsafe { syscall!(LISTEN, socket.0, 4096) }?;
        }
        self.restore(&socket);
        Ok(())
    }

    fn remove_stale_socket_file(&self) {
        let (AF_UNIX, [_, _, path @ .., 0]) = (family(&self.address), &self.address[..]) else {
            return;
        };
        let is_socket =
            sys::stat(path).is_ok_and(|stat| stat.mode & super::FILE_TYPE == super::SOCKET);
        if is_socket && let Ok(probe) = self.fresh(0) {
            // SAFETY: the address is as long as stated.
            let result =
                unsafe { syscall!(CONNECT, probe.0, &self.address[..], self.address.len()) };
            if result == Err(sys::ECONNREFUSED) {
                let _ = sys::unlink(path);
            }
        }
    }

    /// A connection is left at end of file, which pools take as their cue to reconnect. A listener
    /// is left silent, since an event loop would spin on one that is always ready.
    fn hang_up(&self, loss: Loss) {
        // Libraries ask a connection for its peer, and take the answer to be of its own family.
        if matches!(
            (loss, family(&self.address), self.kind),
            (Loss::Connection, AF_INET | AF_INET6, SOCK_STREAM)
        ) && let Ok(socket) = self.fresh(0)
        {
            // SAFETY: takes no address. It fails, as nothing is connected, but still takes effect.
            let _ = unsafe { syscall!(SHUTDOWN, socket.0, SHUT_RDWR) };
            return self.restore(&socket);
        }
        const SOCK_DGRAM: i32 = 2;
        if let Ok([socket, _]) =
            pair(if matches!(loss, Loss::Unbound) { SOCK_DGRAM } else { SOCK_STREAM })
        {
            self.restore(&socket);
        }
    }

    fn fresh(&self, protocol: i32) -> sys::Result<Owned> {
        let kind = self.kind as usize | sys::O_NONBLOCK;
        // SAFETY: takes no address.
        sys::owned(unsafe { syscall!(SOCKET, family(&self.address), kind, protocol) })
    }

    fn restore(&self, source: &Owned) {
        self.descriptors.iter().for_each(|descriptor| descriptor.restore(source));
    }
}

fn family(address: &[u8]) -> i32 {
    address.first().copied().unwrap_or(0).into()
}

fn is_bound(address: &[u8]) -> bool {
    match family(address) {
        AF_UNIX => address.len() > 2,
        AF_INET | AF_INET6 => address[2..4] != [0, 0],
        _ => false,
    }
}

fn describe(address: &[u8]) -> Vec<u8> {
    match (family(address), address) {
        (AF_INET | AF_INET6, [_, _, high, low, ..]) => {
            format!("port {}", u16::from_be_bytes([*high, *low])).into_bytes()
        }
        (AF_UNIX, [_, _, path @ .., 0]) => path.to_vec(),
        _ => Vec::new(),
    }
}

fn name(call: usize, fd: i32) -> Option<Vec<u8>> {
    let (mut address, mut length) = ([0u8; 128], 128u32);
    // SAFETY: the buffer is as long as stated.
    unsafe { sys::raw(call, &[fd as usize, &raw mut address as usize, &raw mut length as usize]) }
        .ok()?;
    address.get(..length as usize).map(<[u8]>::to_vec)
}

fn bind(fd: i32, address: &[u8]) -> sys::Result<usize> {
    // SAFETY: the address is as long as stated.
    unsafe { syscall!(BIND, fd, address, address.len()) }
}

fn option(fd: i32, [level, name]: [i32; 2]) -> Option<i32> {
    let (mut value, mut length) = (0i32, 4u32);
    // SAFETY: the value is as long as stated.
    unsafe { syscall!(GETSOCKOPT, fd, level, name, &mut value, &mut length) }.ok().map(|_| value)
}

fn set_option(fd: i32, [level, name]: [i32; 2], value: i32) -> sys::Result<usize> {
    // SAFETY: the value is as long as stated.
    unsafe { syscall!(SETSOCKOPT, fd, level, name, &value, 4) }
}

fn pair(kind: i32) -> sys::Result<[Owned; 2]> {
    let mut ends = [0i32; 2];
    // SAFETY: the array holds the two descriptors.
    unsafe { syscall!(SOCKETPAIR, AF_UNIX, kind as usize | sys::O_NONBLOCK, 0, &mut ends) }?;
    Ok(ends.map(Owned))
}

/// Reads the messages that wait in a socket without taking them out.
fn peek(fd: i32) -> Vec<Vec<u8>> {
    const PEEK_WITHOUT_WAITING: usize = 0x2 | 0x40;
    let receive = |buffer: &mut [u8]| {
        let length = buffer.len();
        // SAFETY: the buffer is as long as stated.
        unsafe { syscall!(RECVFROM, fd, buffer, length, PEEK_WITHOUT_WAITING) }.unwrap_or(0)
    };
    let mut messages = Vec::new();
    if receive(&mut [0]) == 0 {
        return messages;
    }
    let mut buffer = alloc::vec![0u8; 256 << 10];
    let advances = set_option(fd, SO_PEEK_OFF, 0).is_ok();
    while let length @ 1.. = receive(&mut buffer) {
        messages.push(buffer[..length].to_vec());
        if !advances {
            break;
        }
    }
    let _ = set_option(fd, SO_PEEK_OFF, -1);
    messages
}
