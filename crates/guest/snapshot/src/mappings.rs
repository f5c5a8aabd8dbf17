//! Writable shared mappings, the one kind of memory that a clone does not get a copy of.

use alloc::vec::Vec;

use crate::protocol::Wake;
use crate::report::{Loss, Report};
use crate::sys::{self, PAGE, syscall};

pub(crate) struct Mapping {
    pub start: usize,
    pub length: usize,
    pub permissions: [u8; 4],
    inode: u64,
    path: Vec<u8>,
}

/// Reports each such mapping, and cuts off those through which a clone could do harm.
pub(crate) fn review(wake: Wake, disabled_inodes: &[u64], report: &mut Report) {
    for mapping in matching(|line| line.windows(6).any(|word| word == b" rw-s ")) {
        // A resume puts a memory file, named by the path, in place of a file that is gone.
        let stand_in = mapping.path.strip_prefix(b"/memfd:").filter(|path| path.starts_with(b"/"));
        let path = stand_in.unwrap_or(&mapping.path);
        let is_wal_index = path.ends_with(b"-shm");
        let is_semaphore = path.windows(9).any(|part| part == b"/shm/sem.");
        let is_disabled = stand_in.is_some() || disabled_inodes.contains(&mapping.inode);
        if is_wal_index && (wake.is_throwaway() || is_disabled) {
            // SQLite treats zeros as a damaged index.
            mapping.make_private(&[]);
        } else if is_semaphore && wake.is_throwaway() {
            // SAFETY: the range is mapped and readable.
            let bytes =
                unsafe { core::slice::from_raw_parts(mapping.start as *const u8, mapping.length) };
            // A running cell may be using the real one.
            mapping.make_private(&Vec::from(bytes));
        } else if is_wal_index || is_semaphore {
            // Shared on purpose, and holds none of the user's data.
        } else if wake.is_throwaway() {
            // SAFETY: a write now ends this clone, where it would have changed the live state.
            let _ = unsafe { syscall!(MPROTECT, mapping.start, mapping.length, 1) };
        } else {
            report.add(Loss::Mapping, -1, path);
        }
    }
}

pub(crate) fn all() -> Vec<Mapping> {
    matching(|_| true)
}

impl Mapping {
    /// The addresses of those that are in memory, and so can be read at no cost. None of a file's.
    pub(crate) fn resident_pages(&self) -> impl Iterator<Item = usize> + use<> {
        const AT_ONCE: usize = 512;
        let (start, end) = (self.start, self.start + if self.inode == 0 { self.length } else { 0 });
        (start..end).step_by(AT_ONCE * PAGE).flat_map(move |first| {
            let mut states = [0u8; AT_ONCE];
            // SAFETY: there is a byte for each page.
            let _ =
                unsafe { syscall!(MINCORE, first, (end - first).min(AT_ONCE * PAGE), &mut states) };
            (0..AT_ONCE).filter(move |at| states[*at] & 1 != 0).map(move |at| first + at * PAGE)
        })
    }

    /// Replaces it by memory of this process alone, which starts with `bytes`.
    fn make_private(&self, bytes: &[u8]) {
        const PRIVATE_FIXED_ANONYMOUS: usize = 0x2 | 0x10 | 0x20;
        // SAFETY: the range stays mapped and writable, and the bytes are no more than it holds.
        unsafe {
            if syscall!(MMAP, self.start, self.length, 3, PRIVATE_FIXED_ANONYMOUS, -1, 0).is_ok() {
                core::ptr::copy_nonoverlapping(bytes.as_ptr(), self.start as *mut u8, bytes.len());
            }
        }
    }
}

fn matching(wanted: impl Fn(&[u8]) -> bool) -> Vec<Mapping> {
    let text = sys::read_file(b"/proc/self/maps");
    text.split(|byte| *byte == b'\n').filter(|line| wanted(line)).filter_map(parse).collect()
}

fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut range = fields.next()?.split(|byte| *byte == b'-').map(|end| sys::parse(end, 16));
    let (start, end) = (range.next()?? as usize, range.next()?? as usize);
    let permissions = fields.next()?.try_into().ok()?;
    let inode = sys::parse(fields.nth(2)?, 10)?;
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    let path = path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec();
    Some(Mapping { start, length: end - start, permissions, inode, path })
}
