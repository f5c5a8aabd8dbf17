//! The descriptors that event loops are made of: epoll sets, event counters and timers.

use alloc::vec::Vec;

use super::Descriptor;
use crate::sys::{self, Owned, syscall};

#[derive(Default)]
pub(super) struct Events(Vec<(Vec<Descriptor>, Event)>);

enum Event {
    Epoll(Vec<Interest>),
    Counter { count: u64, is_semaphore: bool },
    Timer { clock: usize, setting: [u64; 4] },
}

struct Interest {
    fd: i32,
    /// The kernel's packed `struct epoll_event`.
    event: [u32; 3],
}

impl Events {
    /// Returns false for a kind that cannot be recreated.
    pub(super) fn add(&mut self, descriptor: Descriptor, name: &[u8]) -> bool {
        let event = match name {
            b"anon_inode:[eventpoll]" => Event::Epoll(interests(&descriptor.info())),
            b"anon_inode:[eventfd]" => {
                let info = descriptor.info();
                let is_semaphore = field(&info, b"eventfd-semaphore:") == 1;
                Event::Counter { count: field(&info, b"eventfd-count:"), is_semaphore }
            }
            b"anon_inode:[timerfd]" => {
                let (info, mut setting) = (descriptor.info(), [0u64; 4]);
                // SAFETY: four words have the layout of `struct itimerspec`.
                let _ = unsafe { syscall!(TIMERFD_GETTIME, descriptor.fd, &mut setting) };
                if field(&info, b"ticks:") != 0 {
                    // It had fired unread, so have it fire again at once.
                    setting[2..].copy_from_slice(&[0, 1]);
                }
                Event::Timer { clock: field(&info, b"clockid:") as usize, setting }
            }
            _ => return false,
        };
        match self.0.iter_mut().find(|(known, _)| known[0].is_duplicate_of(&descriptor)) {
            Some((known, _)) => known.push(descriptor),
            None => self.0.push((alloc::vec![descriptor], event)),
        }
        true
    }

    pub(super) fn attach(&self) {
        for (descriptors, event) in &self.0 {
            let Ok(fresh) = event.recreate() else { sys::exit(1) };
            descriptors.iter().for_each(|descriptor| descriptor.restore(&fresh));
        }
        for (descriptors, event) in &self.0 {
            let Event::Epoll(interests) = event else { continue };
            for Interest { fd, event } in interests {
                // SAFETY: the event has the kernel's layout. Adding fails for a dead descriptor,
                // whose loss is reported already.
                let _ = unsafe { syscall!(EPOLL_CTL, descriptors[0].fd, 1, *fd, event) };
            }
        }
    }
}

impl Event {
    fn recreate(&self) -> sys::Result<Owned> {
        // SAFETY: only the timer's setting is an address, and it is a `struct itimerspec`.
        unsafe {
            match self {
                Self::Epoll(_) => sys::owned(syscall!(EPOLL_CREATE, 0)),
                Self::Counter { count, is_semaphore } => {
                    let counter = sys::owned(syscall!(EVENTFD, 0, usize::from(*is_semaphore)))?;
                    sys::write(counter.0, &count.to_ne_bytes()).map(|_| counter)
                }
                Self::Timer { clock, setting } => {
                    let timer = sys::owned(syscall!(TIMERFD_CREATE, *clock, 0))?;
                    syscall!(TIMERFD_SETTIME, timer.0, 0, setting, 0).map(|_| timer)
                }
            }
        }
    }
}

/// Reads lines such as `tfd: 7 events: 19 data: 7f0000000007 pos:0 ino:2a sdev:9`.
fn interests(fdinfo: &[u8]) -> Vec<Interest> {
    let parse = |row: Vec<&[u8]>| {
        let [b"tfd:", fd, _, events, _, data, ..] = row[..] else { return None };
        let (events, data) = (sys::parse(events, 16)?, sys::parse(data, 16)?);
        let event = [events as u32, data as u32, (data >> 32) as u32];
        Some(Interest { fd: sys::parse(fd, 10)? as i32, event })
    };
    sys::rows(fdinfo).filter_map(parse).collect()
}

fn field(fdinfo: &[u8], name: &[u8]) -> u64 {
    let row = sys::rows(fdinfo).find(|row| row.first() == Some(&name));
    row.and_then(|row| sys::parse(row.get(1)?, 16)).unwrap_or(0)
}
