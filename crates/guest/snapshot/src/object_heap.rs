//! Gives CPython's small objects huge pages, so that a snapshot copies one table entry for 512.
//!
//! A write after a snapshot still copies only the small page that it falls on.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::sys::{self, syscall};

const HUGE_PAGE: usize = 2 << 20;
/// What CPython asks for at a time, to hold objects. Its stacks of frames come in other sizes.
const OBJECT_ARENA: usize = HUGE_PAGE / 2;

/// The unused half of the last huge page, or 0.
static SPARE: AtomicUsize = AtomicUsize::new(0);

/// Returns memory that `munmap` frees, as CPython's own does.
pub(crate) fn allocate(size: usize) -> sys::Result<usize> {
    if size != OBJECT_ARENA {
        return sys::reserve(size);
    }
    if let spare @ 1.. = SPARE.swap(0, Relaxed) {
        return Ok(spare);
    }
    let page = huge_page()?;
    SPARE.store(page + OBJECT_ARENA, Relaxed);
    Ok(page)
}

fn huge_page() -> sys::Result<usize> {
    const MADV_HUGEPAGE: usize = 14;
    let start = sys::reserve(2 * HUGE_PAGE)?;
    // The highest that fits, which adjoins the one before and so merges with its mapping.
    let page = (start + HUGE_PAGE) / HUGE_PAGE * HUGE_PAGE;
    // SAFETY: all three ranges lie in the new mapping, which nothing uses yet. An empty range is
    // refused, and so is the advice where there are no huge pages.
    unsafe {
        let _ = syscall!(MUNMAP, start, page - start);
        let _ = syscall!(MUNMAP, page + HUGE_PAGE, start + HUGE_PAGE - page);
        let _ = syscall!(MADVISE, page, HUGE_PAGE, MADV_HUGEPAGE);
    }
    Ok(page)
}
