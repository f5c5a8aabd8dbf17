//! Copies of files' contents, in one file that has no name.
//!
//! It lies on the workspace's file system, so that reflinks work, and no path leads to it, so that
//! cells cannot alter it. Contents are cut into chunks, and a new version of a file shares the
//! chunks that did not change.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use takeback_shared::lock;
use takeback_shared::set_aside::lacking_space;
use takeback_wire::Gap;

use crate::root::Root;

const CHUNK: u64 = 256 << 10;
const BLOCK: u64 = 4 << 10;

#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) budget: u64,
    root: Arc<Root>,
    file: OnceLock<File>,
    space: Mutex<Space>,
    chunks_made: AtomicU64,
}

/// A file's bytes at one time. Clones are equal to each other, and to nothing else.
#[derive(Clone, Debug)]
pub(crate) struct Content(Arc<Mutex<Result<Chunks, Gap>>>);

pub(crate) type Chunks = Arc<[Arc<Chunk>]>;

#[derive(Debug)]
pub(crate) struct Chunk {
    /// No other chunk of its store has had it.
    pub(crate) serial: u64,
    store: Arc<Store>,
    offset: u64,
    length: u64,
}

impl Store {
    pub(crate) fn new(root: Arc<Root>, budget: u64) -> Arc<Self> {
        let (file, space, chunks_made) = Default::default();
        Arc::new(Self { budget, root, file, space, chunks_made })
    }

    pub(crate) fn used(&self) -> u64 {
        lock(&self.space).used
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        lacking_space(&*self.root, 1) > 0
    }

    /// Copies `size` bytes of `source`, sharing what it can with `base`. Before it stores anything
    /// it asks `has_room` about the number of bytes that it is now sure to need.
    pub(crate) fn capture(
        self: &Arc<Self>,
        source: &File,
        size: u64,
        base: &[Arc<Chunk>],
        mut has_room: impl FnMut(u64) -> bool,
    ) -> Result<Chunks, Gap> {
        if size > self.budget {
            return Err(Gap::TooLarge);
        }
        let mut comparer = Comparer::default();
        let mut chunks = Vec::new();
        for (index, start) in (0..size).step_by(CHUNK as usize).enumerate() {
            let length = CHUNK.min(size - start);
            let old = base.get(index);
            chunks.push(match old {
                Some(old) if old.length == length && comparer.matches(old, source, start) => {
                    old.clone()
                }
                _ if !has_room(if old.is_some() { length } else { size - start }) => {
                    return Err(Gap::NoRoom);
                }
                _ if self.is_disk_full() => return Err(Gap::DiskFull),
                _ => self.add(source, start, length).map_err(|error| match error.kind() {
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Gap::DiskFull,
                    _ => Gap::Unreadable,
                })?,
            });
        }
        Ok(chunks.into())
    }

    fn add(self: &Arc<Self>, source: &File, start: u64, length: u64) -> io::Result<Arc<Chunk>> {
        let file = self.file()?;
        let offset = lock(&self.space).take(length);
        let serial = self.chunks_made.fetch_add(1, Ordering::Relaxed);
        let chunk = Chunk { serial, store: self.clone(), offset, length };
        copy_range(source, start, file, offset, length)?;
        Ok(Arc::new(chunk))
    }

    /// Made on first use, so that a disk that is full at the start can be used once it has room.
    fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        // EXCL forbids ever giving the file a name.
        let flags = OFlags::TMPFILE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
        let file = match fs::openat(&*self.root, ".", flags, Mode::empty()) {
            Ok(file) => file.into(),
            Err(_) => {
                let name = PathBuf::from(format!(".takeback-{}", uuid::Uuid::new_v4()));
                let file = self.root.create(&name)?;
                self.root.remove(&name)?;
                file
            }
        };
        Ok(self.file.get_or_init(|| file))
    }
}

impl Content {
    pub(crate) fn new(chunks: Result<Chunks, Gap>) -> Self {
        Self(Arc::new(Mutex::new(chunks)))
    }

    pub(crate) fn chunks(&self) -> Result<Chunks, Gap> {
        lock(&self.0).clone()
    }

    pub(crate) fn gap(&self) -> Option<Gap> {
        lock(&self.0).as_ref().err().copied()
    }

    /// Supplies a copy that was missing, or a newer reason why it is.
    pub(crate) fn fill(&self, chunks: Result<Chunks, Gap>) {
        let mut kept = lock(&self.0);
        if kept.is_err() {
            *kept = chunks;
        }
    }

    pub(crate) fn evict(&self) {
        let mut kept = lock(&self.0);
        if kept.as_ref().is_ok_and(|chunks| !chunks.is_empty()) {
            *kept = Err(Gap::Dropped);
        }
    }

    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn is_made_of(&self, chunks: &Chunks) -> bool {
        self.chunks().is_ok_and(|own| {
            own.len() == chunks.len() && own.iter().zip(&**chunks).all(|(a, b)| Arc::ptr_eq(a, b))
        })
    }

    pub(crate) fn has_bytes_of(&self, other: &Self) -> bool {
        let (Ok(own), Ok(others)) = (self.chunks(), other.chunks()) else { return self == other };
        let mut comparer = Comparer::default();
        own.len() == others.len()
            && own.iter().zip(&*others).all(|(a, b)| {
                Arc::ptr_eq(a, b)
                    || a.length == b.length
                        && b.store.file().is_ok_and(|file| comparer.matches(a, file, b.offset))
            })
    }

    /// Makes `target` hold these bytes, writing only the chunks that differ.
    pub(crate) fn write_to(&self, target: &File) -> io::Result<()> {
        let chunks = self.chunks().map_err(|_| io::Error::from(io::ErrorKind::NotFound))?;
        target.set_len(chunks.iter().map(|chunk| chunk.length).sum())?;
        let mut comparer = Comparer::default();
        for (chunk, start) in chunks.iter().zip((0..).step_by(CHUNK as usize)) {
            if !comparer.matches(chunk, target, start) {
                copy_range(chunk.store.file()?, chunk.offset, target, start, chunk.length)?;
            }
        }
        Ok(())
    }
}

impl PartialEq for Content {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Chunk {
    /// The file that holds it, with its offset and length there.
    pub(crate) fn place(&self) -> io::Result<(&File, u64, u64)> {
        Ok((self.store.file()?, self.offset, self.length))
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let slot = slot_size(self.length);
        if let Some(file) = self.store.file.get().filter(|_| slot >= BLOCK) {
            // Where holes cannot be punched, the slot is still used again.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fs::fallocate(file, flags, self.offset, slot);
        }
        lock(&self.store.space).give_back(self.offset, self.length);
    }
}

/// Hands out slots whose sizes are powers of two. The unused end of a large one is a hole.
#[derive(Debug, Default)]
struct Space {
    used: u64,
    end: u64,
    free: HashMap<u64, Vec<u64>>,
}

impl Space {
    fn take(&mut self, length: u64) -> u64 {
        self.used += length;
        let slot = slot_size(length);
        self.free.get_mut(&slot).and_then(Vec::pop).unwrap_or_else(|| {
            // A reflink needs both of its ends on a block boundary.
            let offset = self.end.next_multiple_of(if slot >= BLOCK { BLOCK } else { 1 });
            self.end = offset + slot;
            offset
        })
    }

    fn give_back(&mut self, offset: u64, length: u64) {
        self.used -= length;
        self.free.entry(slot_size(length)).or_default().push(offset);
    }
}

fn slot_size(length: u64) -> u64 {
    length.next_power_of_two()
}

#[derive(Default)]
struct Comparer(Vec<u8>, Vec<u8>);

impl Comparer {
    fn matches(&mut self, chunk: &Chunk, file: &File, start: u64) -> bool {
        let Self(kept, found) = self;
        if kept.len() != chunk.length as usize {
            (*kept, *found) = (vec![0; chunk.length as usize], vec![0; chunk.length as usize]);
        }
        chunk.store.file().and_then(|store| store.read_exact_at(kept, chunk.offset)).is_ok()
            && file.read_exact_at(found, start).is_ok()
            && kept == found
    }
}

/// `copy_file_range` makes a reflink where the file system can, and else copies in the kernel.
fn copy_range(from: &File, mut start: u64, to: &File, mut at: u64, length: u64) -> io::Result<()> {
    let end = start + length;
    while end - start >= BLOCK {
        let left = (end - start) as usize;
        if !matches!(fs::copy_file_range(from, Some(&mut start), to, Some(&mut at), left), Ok(1..))
        {
            break;
        }
    }
    let mut rest = vec![0; (end - start) as usize];
    from.read_exact_at(&mut rest, start)?;
    to.write_all_at(&rest, at)
}
