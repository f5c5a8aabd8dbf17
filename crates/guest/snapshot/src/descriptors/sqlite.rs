//! Tells SQLite, in a resumed process, that its database is now a copy.
//!
//! It notes the inode and the path of each database that it opens. Once the path leads to another
//! inode it refuses to write, and a second connection no longer shares the first one's locks. It
//! has no call to change that, and any library may hold a copy of it, so its records are looked for
//! in memory. Their first fields have been the same since version 3.7.

use alloc::vec::Vec;
use core::slice;

use crate::mappings;
use crate::sys::{PAGE, syscall};

pub(super) struct Database {
    pub fd: i32,
    /// The device and inode, and the path: as they were, and as they are.
    pub identities: [(u64, u64); 2],
    pub paths: [Vec<u8>; 2],
}

/// The start of SQLite's `unixFile`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Record {
    methods: usize,
    file_system: usize,
    /// Starts with the device and the inode.
    inode: usize,
    fd: i32,
    rest: [u32; 7],
    path: usize,
}

/// Returns the descriptors of those that SQLite would still look for in the wrong place.
pub(super) fn follow(mut wanted: Vec<Database>) -> Vec<i32> {
    let mut stranded = Vec::new();
    // The heap comes early, so the search seldom reaches large arrays.
    let heaps = mappings::all().into_iter().filter(|mapping| mapping.permissions == *b"rw-p");
    for page in heaps.flat_map(|heap| heap.resident_pages()) {
        if wanted.is_empty() {
            break;
        }
        for address in (page..page + PAGE).step_by(8) {
            // SAFETY: the page is in memory. It may be a part of our own stack, hence volatile.
            let number = unsafe { (address as *const i32).read_volatile() };
            let start = address - core::mem::offset_of!(Record, fd);
            if let Some(index) = wanted.iter().position(|database| database.fd == number)
                && let Some(record) = wanted[index].recognize(start)
            {
                let database = wanted.swap_remove(index);
                stranded.extend((!database.update(&record)).then_some(database.fd));
            }
        }
    }
    stranded
}

impl Database {
    fn recognize(&self, address: usize) -> Option<Record> {
        let is_pointer = |word: usize| (1 << 16..1 << 47).contains(&word) && word.is_multiple_of(8);
        let is_within_page = address % PAGE + size_of::<Record>() <= PAGE;
        if !is_within_page && !is_readable(address, size_of::<Record>()) {
            return None;
        }
        // SAFETY: the bytes are readable, and any will do for these fields.
        let record = unsafe { (address as *const Record).read_volatile() };
        if ![record.methods, record.file_system, record.inode].into_iter().all(is_pointer)
            || !is_readable(record.inode, 16)
        {
            return None;
        }
        // SAFETY: as above.
        let [device, inode] = unsafe { (record.inode as *const [u64; 2]).read_volatile() };
        // Connections to one file share this, so it may have been changed already.
        self.identities.contains(&(device, inode)).then_some(record)
    }

    fn update(&self, record: &Record) -> bool {
        // SAFETY: it is SQLite's record of the file's identity, and no other thread runs.
        unsafe { *(record.inode as *mut [u64; 2]) = self.identities[1].into() };
        let [old, new] = &self.paths;
        if old == new {
            return true;
        }
        // One block has the path, any parameters of a URI, and the paths of both kinds of journal.
        let mut length = 3 * old.len() + 512;
        while length > 0 && !is_readable(record.path, length) {
            length = length.saturating_sub(8);
        }
        if old.len() != new.len() || length == 0 {
            return false;
        }
        // SAFETY: the bytes are readable, and only those that hold the old path are written.
        let block = unsafe { slice::from_raw_parts_mut(record.path as *mut u8, length) };
        let places = [&b"\0"[..], b"-journal\0", b"-wal\0"].map(|suffix| {
            let name = [old, suffix].concat();
            block.windows(name.len()).position(|window| window == name)
        });
        let [Some(0), Some(journal), Some(log)] = places else { return false };
        for place in [0, journal, log] {
            block[place..][..new.len()].copy_from_slice(new);
        }
        true
    }
}

fn is_readable(start: usize, length: usize) -> bool {
    (start / PAGE..=start.saturating_add(length - 1) / PAGE).all(|page| {
        // SAFETY: it reads eight bytes, and blocks signals that are all blocked already.
        page != 0 && unsafe { syscall!(RT_SIGPROCMASK, 0, page * PAGE, 0, 8) }.is_ok()
    })
}
