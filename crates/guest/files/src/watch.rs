//! Turns inotify's events into places to look.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::{self, MaybeUninit};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::rules::is_notebook_draft;
use crate::stamp::Inode;
use crate::state::Name;

/// A folder's watch misses writes through a hard link that lies elsewhere. A file's own watch does
/// not, but watches are scarce and shared with the user's other programs.
const FILE_WATCHES: usize = 2048;

/// A busy writer could otherwise keep one drain going for ever.
const EVENTS_PER_DRAIN: usize = 100_000;

pub(crate) struct Watcher {
    root: PathBuf,
    inotify: Option<OwnedFd>,
    limit: usize,
    targets: HashMap<i32, Target>,
    folders: HashMap<Name, i32>,
    files: HashMap<Inode, i32>,
    /// Pairs the two events of the latest rename of a notebook's draft.
    save_cookie: Option<u32>,
    /// Folders with no watch, which have to be listed each time.
    pub(crate) polled: BTreeSet<Name>,
    pub(crate) events: Events,
    /// Files known to be held, with their names. Each snapshot opens them, which is not worth a look.
    pub(crate) held: (HashSet<Inode>, HashSet<Name>),
}

#[derive(Default)]
pub(crate) struct Events {
    pub(crate) paths: BTreeMap<Name, Hint>,
    pub(crate) files: HashMap<Inode, Hint>,
    /// A file was opened or closed, so those held for writing may be different ones.
    pub(crate) opened: bool,
    /// A name came and went. It may have been a hard link through which a file was written.
    pub(crate) short_lived: bool,
    pub(crate) overflowed: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Hint {
    /// Something else may stand at the path now, so all beneath it is in question.
    pub(crate) replaced: bool,
    pub(crate) written: bool,
    /// Closed after being open for writing, which is all that a mapping shows.
    pub(crate) closed: bool,
    /// The notebook tools put a file here.
    pub(crate) saved: bool,
    /// Something else wrote, replaced or removed it.
    pub(crate) touched: bool,
}

impl Hint {
    pub(crate) fn is_only_saved(self) -> bool {
        self.saved && !self.touched
    }
}

impl Watcher {
    /// With a `limit` of zero, or where inotify is not to be had, every folder is polled.
    pub(crate) fn new(root: PathBuf, limit: usize) -> Self {
        let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
        Self {
            root,
            inotify: (limit > 0).then(|| inotify::init(flags).ok()).flatten(),
            limit,
            targets: HashMap::new(),
            folders: HashMap::new(),
            files: HashMap::new(),
            save_cookie: None,
            polled: BTreeSet::new(),
            events: Events::default(),
            held: Default::default(),
        }
    }

    pub(crate) fn files_watched(&self) -> usize {
        self.files.len()
    }

    pub(crate) fn watch_folder(&mut self, name: &Name) {
        let flags = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MOVE_SELF
            | WatchFlags::ONLYDIR;
        let watch = self.add(name, flags);
        if watch.is_none() || self.folders.get(name) != watch.as_ref() {
            self.forget_folder(name);
        }
        if let Some(watch) = watch {
            self.folders.insert(name.clone(), watch);
            self.targets.insert(watch, Target::Folder(name.clone()));
        } else {
            self.polled.insert(name.clone());
        }
    }

    pub(crate) fn forget_folder(&mut self, name: &Name) {
        self.polled.remove(name);
        // A folder that was renamed has taken its watch along.
        if let Some(watch) = self.folders.remove(name)
            && matches!(self.targets.get(&watch), Some(Target::Folder(owner)) if owner == name)
        {
            self.remove(watch);
        }
    }

    pub(crate) fn watch_file(&mut self, path: &Path, inode: Inode, has_links: bool) {
        let allowance = if has_links { self.limit / 2 } else { FILE_WATCHES.min(self.limit / 8) };
        if self.files.len() < allowance
            && !self.files.contains_key(&inode)
            // MASK_ADD spares a folder's watch, should a folder have just taken this path.
            && let Some(watch) = self.add(path, WatchFlags::MASK_ADD)
            && !self.targets.contains_key(&watch)
        {
            self.files.insert(inode, watch);
            self.targets.insert(watch, Target::File(inode));
        }
    }

    pub(crate) fn forget_file(&mut self, inode: Inode) {
        if let Some(watch) = self.files.remove(&inode) {
            self.remove(watch);
        }
    }

    /// Moves the kernel's queue into `events`.
    pub(crate) fn drain(&mut self) {
        let Some(inotify) = self.inotify.take() else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&inotify, &mut buffer);
        for count in 0.. {
            if count > EVENTS_PER_DRAIN && reader.is_buffer_empty() {
                break;
            }
            match reader.next() {
                Ok(event) => {
                    let child = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
                    self.note(event.wd(), event.events(), event.cookie(), child);
                }
                Err(Errno::INTR) => {}
                Err(error) => {
                    self.events.overflowed |= error != Errno::AGAIN;
                    break;
                }
            }
        }
        self.inotify = Some(inotify);
    }

    pub(crate) fn take(&mut self) -> Events {
        self.drain();
        mem::take(&mut self.events)
    }

    fn note(&mut self, watch: i32, flags: ReadFlags, cookie: u32, child: Option<&OsStr>) {
        let events = &mut self.events;
        events.overflowed |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
        events.opened |= flags == ReadFlags::CLOSE_WRITE;
        if flags.contains(ReadFlags::OPEN) {
            let is_held = || match (self.targets.get(&watch), child) {
                (Some(Target::Folder(name)), Some(child)) => {
                    self.held.1.contains(&*name.join(child))
                }
                (Some(Target::File(inode)), _) => self.held.0.contains(inode),
                _ => false,
            };
            events.opened = events.opened || !flags.contains(ReadFlags::ISDIR) && !is_held();
            return;
        }
        // A file in a new folder can be opened before the folder has its watch.
        events.opened |= flags.contains(ReadFlags::ISDIR);
        let hint = match self.targets.get(&watch) {
            Some(Target::Folder(name)) => {
                let name = child.map_or_else(|| name.clone(), |child| name.join(child).into());
                events.paths.entry(name).or_default()
            }
            Some(Target::File(inode)) => events.files.entry(*inode).or_default(),
            None => return,
        };
        events.short_lived |= hint.replaced && flags.contains(ReadFlags::DELETE);
        if flags.contains(ReadFlags::MOVED_FROM) && child.is_some_and(is_notebook_draft) {
            self.save_cookie = Some(cookie);
        }
        let is_save = flags.contains(ReadFlags::MOVED_TO) && self.save_cookie == Some(cookie);
        let moved = ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO;
        let changes = ReadFlags::MODIFY | ReadFlags::CREATE | ReadFlags::DELETE | moved;
        hint.saved |= is_save;
        hint.touched |= !is_save && flags.intersects(changes);
        hint.written |= flags.contains(ReadFlags::MODIFY);
        hint.closed |= flags.contains(ReadFlags::CLOSE_WRITE);
        hint.replaced |= flags.intersects(
            ReadFlags::CREATE | ReadFlags::MOVED_TO | ReadFlags::MOVE_SELF | ReadFlags::IGNORED,
        );
        if flags.contains(ReadFlags::IGNORED)
            && let Some(Target::File(inode)) = self.targets.remove(&watch)
        {
            self.files.remove(&inode);
        }
    }

    fn add(&self, path: &Path, flags: WatchFlags) -> Option<i32> {
        let inotify = self.inotify.as_ref().filter(|_| self.targets.len() < self.limit)?;
        let always = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::OPEN
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::DONT_FOLLOW;
        inotify::add_watch(inotify, self.root.join(path), flags | always).ok()
    }

    fn remove(&mut self, watch: i32) {
        self.targets.remove(&watch);
        if let Some(inotify) = &self.inotify {
            // The kernel has already dropped the watch of anything that was deleted.
            let _ = inotify::remove_watch(inotify, watch);
        }
    }
}

enum Target {
    Folder(Name),
    File(Inode),
}
