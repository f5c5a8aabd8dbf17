//! A bump allocator that takes no lock and is emptied before each snapshot.

use core::alloc::{GlobalAlloc, Layout};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::sys;

#[cfg_attr(shared_object, global_allocator)]
pub(crate) static ARENA: Arena = Arena { start: AtomicUsize::new(0), used: AtomicUsize::new(0) };

pub(crate) struct Arena {
    start: AtomicUsize,
    used: AtomicUsize,
}

/// Address space only: pages cost nothing until they are touched.
const CAPACITY: usize = 1 << 30;

impl Arena {
    /// # Safety
    /// Nothing allocated so far may be used again.
    pub(crate) unsafe fn reset(&self) -> sys::Result<()> {
        if self.start.load(Relaxed) == 0 {
            self.start.store(sys::reserve(CAPACITY)?, Relaxed);
        }
        self.used.store(0, Relaxed);
        Ok(())
    }
}

// SAFETY: only the thread that holds the GIL allocates, and blocks are handed out in rising order
// from one mapping, so none overlap.
unsafe impl GlobalAlloc for Arena {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (start, offset) = (self.start.load(Relaxed), self.used.load(Relaxed));
        let offset = offset.next_multiple_of(layout.align());
        if start == 0 || offset + layout.size() > CAPACITY {
            return core::ptr::null_mut();
        }
        self.used.store(offset + layout.size(), Relaxed);
        (start + offset) as *mut u8
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // Giving back the newest block lets scratch buffers share pages.
        let offset = pointer as usize - self.start.load(Relaxed);
        if offset + layout.size() == self.used.load(Relaxed) {
            self.used.store(offset, Relaxed);
        }
    }
}
