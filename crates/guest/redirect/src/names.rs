//! Placeholder addresses for names, from the reserved block 240.0.0.0/20.
//!
//! The table takes no lock, since a process may fork or be frozen at any point.

use core::net::{IpAddr, Ipv4Addr};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicUsize};

pub(crate) const MAX_NAME: usize = 255;

/// `None` if the name is too long or the table is full.
pub(crate) fn placeholder(name: &[u8]) -> Option<Ipv4Addr> {
    let length = u8::try_from(name.len()).ok()?;
    let known = TABLE
        .iter()
        .take(USED.load(Relaxed))
        .position(|slot| slot.bytes().eq(name.iter().copied()));
    let place = known.unwrap_or_else(|| USED.fetch_add(1, Relaxed));
    let slot = TABLE.get(place)?;
    if known.is_none() {
        slot.name.iter().zip(name).for_each(|(cell, byte)| cell.store(*byte, Relaxed));
        slot.length.store(length, Release);
    }
    Some(Ipv4Addr::from_bits(FIRST + place as u32))
}

/// The name that an address stands in for.
pub(crate) fn name_of(address: IpAddr) -> Option<impl ExactSizeIterator<Item = u8>> {
    let IpAddr::V4(address) = address.to_canonical() else { return None };
    let slot = TABLE.get(address.to_bits().checked_sub(FIRST)? as usize)?;
    Some(slot.bytes()).filter(|bytes| bytes.len() > 0)
}

const FIRST: u32 = Ipv4Addr::new(240, 0, 0, 1).to_bits();

static USED: AtomicUsize = AtomicUsize::new(0);
static TABLE: [Slot; 4095] =
    [const { Slot { length: AtomicU8::new(0), name: [const { AtomicU8::new(0) }; MAX_NAME] } }; _];

struct Slot {
    /// Zero until the name is whole.
    length: AtomicU8,
    name: [AtomicU8; MAX_NAME],
}

impl Slot {
    fn bytes(&self) -> impl ExactSizeIterator<Item = u8> {
        self.name.iter().take(self.length.load(Acquire).into()).map(|cell| cell.load(Relaxed))
    }
}
