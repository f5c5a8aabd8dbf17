//! Copies, straight after a snapshot, the pages that every cell writes.
//!
//! Running any cell touches a few hundred pages of IPython's, and each would fault on its own while
//! the caller waits. Copying them in batches is cheaper, and happens while nobody waits.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::mappings;
use crate::sys::{self, PAGE, syscall};

/// Records the pages that this process no longer shares with a snapshot.
pub(crate) fn learn() {
    const PRESENT_AND_EXCLUSIVE: u64 = 1 << 63 | 1 << 56;
    let Ok(page_map) = sys::open(b"/proc/self/pagemap", sys::O_RDONLY) else { return };
    let (mut count, mut pages, mut run_end, mut entries) = (0, 0, 0, [0u8; 4096]);
    for mapping in mappings::all() {
        if mapping.permissions != *b"rw-p" || mapping.length > MAX_MAPPING_BYTES {
            continue;
        }
        let end = mapping.start + mapping.length;
        for first in (mapping.start..end).step_by(entries.len() / 8 * PAGE) {
            let length = sys::read_at(page_map.0, &mut entries, (first / PAGE * 8) as u64);
            let entries = entries[..length.unwrap_or(0)].as_chunks::<8>().0;
            for (address, entry) in (first..end).step_by(PAGE).zip(entries) {
                if u64::from_ne_bytes(*entry) & PRESENT_AND_EXCLUSIVE != PRESENT_AND_EXCLUSIVE {
                    continue;
                }
                pages += 1;
                if pages > MAX_PAGES {
                    // Something other than IPython wrote them, so they say nothing of later cells.
                    return COUNT.store(0, Relaxed);
                }
                if count == 0 || run_end != address {
                    RUNS[count][0].store(address, Relaxed);
                    RUNS[count][1].store(0, Relaxed);
                    count += 1;
                }
                RUNS[count - 1][1].fetch_add(PAGE, Relaxed);
                run_end = address + PAGE;
            }
        }
    }
    COUNT.store(count, Relaxed);
}

pub(crate) fn copy_ahead() {
    const MADV_POPULATE_WRITE: usize = 23;
    const PIDFD_SELF: i32 = -10000;
    let runs = &RUNS[..COUNT.load(Relaxed)];
    let length = |run: &[AtomicUsize; 2]| run[1].load(Relaxed);
    // One call for all needs Linux 6.15, and stops at a range that is gone.
    // SAFETY: a run has the layout of an `iovec`, and this advice changes no contents.
    let mut done =
        unsafe { syscall!(PROCESS_MADVISE, PIDFD_SELF, runs, runs.len(), MADV_POPULATE_WRITE, 0) }
            .unwrap_or(0);
    for run in runs {
        if done < length(run) {
            // SAFETY: this changes no contents, and fails harmlessly on a range that is gone.
            let _ = unsafe {
                syscall!(MADVISE, run[0].load(Relaxed), length(run), MADV_POPULATE_WRITE)
            };
        }
        done = done.saturating_sub(length(run));
    }
}

const MAX_PAGES: usize = 1024;
const MAX_MAPPING_BYTES: usize = 256 << 20;

/// The start and the length of each run of pages.
static RUNS: [[AtomicUsize; 2]; MAX_PAGES] =
    [const { [const { AtomicUsize::new(0) }; 2] }; MAX_PAGES];
static COUNT: AtomicUsize = AtomicUsize::new(0);
