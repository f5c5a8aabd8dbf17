//! Files: reopened in a clone, unless writing through the old handle could damage them.
//!
//! A database and its journals are judged as one group. A library that caches pages would write
//! stale ones over newer data, so a group that changed is disabled whole.

use alloc::format;
use alloc::vec::Vec;

use super::locks::Lock;
use super::sqlite::{self, Database};
use super::{DEAD, Descriptor, FILE_TYPE, FOLDER, REGULAR, dead};
use crate::protocol::Wake;
use crate::report::{Loss, Report};
use crate::sys::{self, Owned, Stat};

#[derive(Default)]
pub(super) struct Files(Vec<File>);

impl Files {
    pub(super) fn add(&mut self, descriptor: Descriptor) {
        if let Some(file) = self.0.iter_mut().find(|file| file.first.is_duplicate_of(&descriptor)) {
            return file.duplicates.push(descriptor);
        }
        let is_regular = descriptor.stat.mode & FILE_TYPE == REGULAR;
        let locks = if is_regular { Lock::all_in(&descriptor.info()) } else { Vec::new() };
        self.0.push(File {
            first: descriptor,
            duplicates: Vec::new(),
            path: sys::path_of(descriptor.fd),
            offset: sys::tell(descriptor.fd),
            guarded: is_regular && (descriptor.is_writable() || !locks.is_empty()),
            locks,
            sample: Sample::default(),
            journals: Vec::new(),
            saved: None,
            is_stranger: false,
        });
    }

    /// Swaps each handle for one that only names the file. Closing any handle on a file drops
    /// the process's POSIX locks on it, so files are read here, in the copy, and not in `add`.
    pub(super) fn detach(&mut self, dead: &Owned) {
        for file in &mut self.0 {
            if file.guarded {
                file.sample = Sample::of(file.first.fd, file.first.stat.size);
            }
            if !file.locks.is_empty() {
                file.journals = file.journal_versions();
            }
            let name = sys::reopen(file.first.fd, sys::O_PATH);
            file.descriptors().for_each(|each| each.replace(name.as_ref().unwrap_or(dead)));
        }
    }

    pub(super) fn note_versions(&mut self) {
        for file in &mut self.0 {
            file.saved = sys::fstat(file.first.fd).ok().filter(|_| !file.is_stranger);
        }
    }

    /// Each file may now be a copy, with a new inode and path, or missing, or another file by the
    /// same name. A guarded one is judged by its contents at each wake, as ever.
    pub(super) fn adopt(&mut self) {
        let dead = sys::stat(DEAD).map(|dead| dead.identity());
        let mut databases = Vec::new();
        for file in &mut self.0 {
            let found = sys::fstat(file.first.fd).ok().filter(|now| Ok(now.identity()) != dead);
            let Some(now) = found else {
                (file.is_stranger, file.first.stat.device) = (true, NO_DEVICE);
                continue;
            };
            let is_as_saved =
                |saved: Stat| saved.inode == now.inode || version(&saved) == version(&now);
            file.is_stranger = !file.guarded
                && now.mode & FILE_TYPE == REGULAR
                && !file.saved.is_some_and(is_as_saved);
            let identities = [file.first.stat.identity(), now.identity()];
            (file.first.stat.device, file.first.stat.inode) = now.identity();
            let path = sys::path_of(file.first.fd);
            if path.ends_with(GONE) {
                continue;
            }
            let paths = [core::mem::replace(&mut file.path, path.clone()), path];
            if (identities[0] != identities[1] || paths[0] != paths[1]) && file.may_be_sqlite() {
                databases.push(Database { fd: file.first.fd, identities, paths });
            }
        }
        let stranded = sqlite::follow(databases);
        for file in self.0.iter_mut().filter(|file| stranded.contains(&file.first.fd)) {
            file.first.stat.device = NO_DEVICE;
        }
    }

    pub(super) fn attach(&self, wake: Wake, report: &mut Report) -> Vec<u64> {
        // All reading comes before any lock is taken, for the same reason.
        self.0.iter().for_each(File::find_again);
        let changes: Vec<Change> = self.0.iter().map(File::change).collect();
        let mut disabled = Vec::new();
        for (index, file) in self.0.iter().enumerate() {
            if !file.guarded || wake.is_throwaway() {
                // Writing to a device such as `/dev/null` changes nothing, in any clone.
                let refused = if file.guarded { sys::O_ACCMODE } else { 0 };
                if file.reopen(file.first.flags & !refused, file.offset).is_err() {
                    file.disable();
                    report.add(Loss::Closed, file.first.fd, &file.path);
                }
            } else if !self.0[..index].iter().any(|earlier| earlier.is_grouped_with(file)) {
                let all = self.0.iter().zip(changes.iter().copied());
                let group: Vec<_> = all.filter(|(other, _)| other.is_grouped_with(file)).collect();
                if let Err(loss) = attach_group(&group, wake, report) {
                    for (member, _) in group {
                        member.disable();
                        disabled.push(member.first.stat.inode);
                        report.add(loss, member.first.fd, member.database());
                    }
                }
            }
        }
        // Only now, as each reopening above closed a handle.
        for file in self.0.iter().filter(|file| !disabled.contains(&file.first.stat.inode)) {
            if !wake.is_throwaway() {
                let _ = file.lock();
            }
        }
        disabled
    }

    pub(super) fn claims_anything(&self) -> bool {
        self.0.iter().any(|file| file.guarded)
    }

    pub(super) fn write_locked_path(&self) -> Option<&[u8]> {
        self.0.iter().find(|file| file.locks.iter().any(|lock| lock.exclusive)).map(File::database)
    }
}

/// A file that was on it counts as deleted.
const NO_DEVICE: u64 = u64::MAX;
const GONE: &[u8] = b" (deleted)";
const JOURNAL_SUFFIXES: [&[u8]; 4] = [b"-wal", b"-shm", b"-journal", b".wal"];

struct File {
    first: Descriptor,
    duplicates: Vec<Descriptor>,
    path: Vec<u8>,
    offset: u64,
    locks: Vec<Lock>,
    /// Writable or locked, so that it matters whether the file has changed.
    guarded: bool,
    sample: Sample,
    /// Of a locked file: the journals beside it, which need not be open or even exist.
    journals: Vec<Option<Version>>,
    /// How it was when the process was saved.
    saved: Option<Stat>,
    /// A resume did not find it as it was saved. It will do only as it was at the snapshot.
    is_stranger: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    None,
    /// Longer, and its old start and end are as they were.
    Appended {
        size: u64,
    },
    Rewritten {
        size: u64,
    },
    Deleted,
}

type Version = (u64, [i64; 2]);

fn version(stat: &Stat) -> Version {
    (stat.size, stat.modified)
}

fn attach_group(group: &[(&File, Change)], wake: Wake, report: &mut Report) -> Result<(), Loss> {
    let idle_sqlite = is_idle_sqlite(group);
    let is_database = group.iter().any(|(file, _)| !file.locks.is_empty() || file.sample.is_sqlite);
    for &(file, change) in group {
        let appends = file.first.flags & sys::O_APPEND != 0;
        let at_end = appends || file.offset == file.first.stat.size;
        let offset = match change {
            _ if idle_sqlite => file.offset,
            _ if wake == Wake::Branch && file.first.is_writable() && !appends => {
                return Err(Loss::LeftToParent);
            }
            Change::None => file.offset,
            Change::Appended { size } if at_end && (appends || !is_database) => size,
            _ => return Err(Loss::Changed),
        };
        file.reopen(file.first.flags, offset).map_err(|_| Loss::Changed)?;
        file.lock().map_err(|_| Loss::Locked)?;
        if wake == Wake::Branch && appends {
            report.add(Loss::SharedWithParent, file.first.fd, &file.path);
        } else if offset != file.offset {
            let subject = [format!("{} ", file.first.stat.size).as_bytes(), &file.path].concat();
            report.add(Loss::Appended, file.first.fd, &subject);
        }
    }
    Ok(())
}

/// SQLite outside a transaction expects other processes to write, and checks its cache before
/// each use. To it, the cell that was taken back is one such process.
fn is_idle_sqlite(group: &[(&File, Change)]) -> bool {
    /// The byte of the WAL index that every connection keeps locked while it is open.
    const PRESENCE_BYTE: u64 = 128;
    let is_index = |file: &File| file.path.ends_with(b"-shm");
    let uses_wal = group.iter().any(|(file, _)| is_index(file));
    let is_idle = |file: &File, lock: &Lock| {
        uses_wal && !lock.exclusive && (!is_index(file) || lock.start == PRESENCE_BYTE)
    };
    let is_usable = |file: &File, change: Change| match change {
        Change::Deleted => false,
        Change::Rewritten { size } if is_index(file) && size < file.first.stat.size => false,
        _ => file.locks.iter().all(|lock| is_idle(file, lock)),
    };
    group.iter().any(|(file, _)| file.sample.is_sqlite)
        && group.iter().all(|(file, change)| is_usable(file, *change))
}

impl File {
    fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        core::iter::once(&self.first).chain(&self.duplicates)
    }

    /// The path of the database if this is a journal, or else its own.
    fn database(&self) -> &[u8] {
        let stem = JOURNAL_SUFFIXES.iter().find_map(|suffix| self.path.strip_suffix(*suffix));
        stem.unwrap_or(&self.path)
    }

    /// A new database is empty until its first commit.
    fn may_be_sqlite(&self) -> bool {
        const O_RDWR: usize = 2;
        let Descriptor { fd, flags, stat, .. } = self.first;
        let is_new = stat.size == 0 && flags & sys::O_ACCMODE == O_RDWR;
        stat.mode & FILE_TYPE == REGULAR
            && self.database() == self.path
            && (is_new || Sample::of(fd, 16).is_sqlite)
    }

    fn is_grouped_with(&self, other: &Self) -> bool {
        self.guarded && other.guarded && self.database() == other.database()
    }

    fn journal_versions(&self) -> Vec<Option<Version>> {
        let of = |suffix: &&[u8]| sys::stat(&[&self.path[..], suffix].concat()).ok();
        JOURNAL_SUFFIXES.iter().map(|suffix| of(suffix).as_ref().map(version)).collect()
    }

    /// The count of links does not tell, since the file history keeps one to each open file.
    fn has_lost_its_name(&self) -> bool {
        !self.path.ends_with(GONE) && sys::path_of(self.first.fd).ends_with(GONE)
    }

    /// Goes by path to a file that was deleted and that a restore of files has brought back. One
    /// that was only being read has a new inode then, but its old size and time.
    fn find_again(&self) {
        let then = &self.first.stat;
        let is_it = |now: Stat| {
            let is_folder = [now.mode, then.mode].iter().all(|mode| mode & FILE_TYPE == FOLDER);
            now.identity() == then.identity()
                || !self.guarded && (is_folder || version(&now) == version(then))
        };
        if self.has_lost_its_name()
            && let Ok(found) = sys::open(&self.path, sys::O_PATH)
            && sys::fstat(found.0).is_ok_and(is_it)
        {
            self.descriptors().for_each(|descriptor| descriptor.replace(&found));
        }
    }

    fn change(&self) -> Change {
        if !self.guarded {
            return Change::None;
        }
        let then = &self.first.stat;
        let Ok(now) = sys::fstat(self.first.fd) else { return Change::Deleted };
        if now.identity() != then.identity() || self.has_lost_its_name() {
            return Change::Deleted;
        }
        let journals_differ = !self.locks.is_empty() && self.journal_versions() != self.journals;
        if journals_differ || Sample::of(self.first.fd, then.size).hash != self.sample.hash {
            Change::Rewritten { size: now.size }
        } else if version(&now) == version(then) {
            Change::None
        } else if now.size > then.size {
            Change::Appended { size: now.size }
        } else {
            Change::Rewritten { size: now.size }
        }
    }

    fn reopen(&self, flags: usize, offset: u64) -> sys::Result<()> {
        /// `O_NOFOLLOW` and `O_TMPFILE` describe the first opening, and would fail this one.
        const FIRST_OPENING: usize = 0o400000 | 0o20200000;
        let handle = sys::reopen(self.first.fd, flags & !FIRST_OPENING)?;
        let now = sys::fstat(handle.0)?;
        let then = &self.first.stat;
        let is_another =
            self.is_stranger && now.mode & FILE_TYPE == REGULAR && version(&now) != version(then);
        // A descriptor that could not be kept was replaced by a dead one.
        if is_another || now.mode & FILE_TYPE != then.mode & FILE_TYPE {
            return Err(sys::EINVAL);
        }
        let _ = sys::seek(handle.0, offset);
        self.descriptors().for_each(|descriptor| descriptor.replace(&handle));
        Ok(())
    }

    fn lock(&self) -> sys::Result<()> {
        self.locks.iter().try_for_each(|lock| lock.retake(self.first.fd).map(drop))
    }

    fn disable(&self) {
        let Ok(dead) = dead() else { sys::exit(1) };
        self.descriptors().for_each(|descriptor| descriptor.replace(&dead));
    }
}

/// The start and end of a file. Timestamps can be too coarse to show a write just after the
/// snapshot, and databases count their changes in a header.
#[derive(Default)]
struct Sample {
    hash: u64,
    is_sqlite: bool,
}

impl Sample {
    fn of(fd: i32, size: u64) -> Self {
        const SPAN: u64 = 16 << 10;
        let Ok(file) = sys::reopen(fd, sys::O_RDONLY) else { return Self::default() };
        let mut bytes = alloc::vec![0u8; size.min(SPAN) as usize];
        let mut sample = Self::default();
        for offset in [size.saturating_sub(SPAN), 0] {
            let length = sys::read_at(file.0, &mut bytes, offset).unwrap_or(0);
            let mix =
                |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
            sample.hash = bytes[..length].iter().fold(sample.hash ^ length as u64, mix);
        }
        sample.is_sqlite = bytes.starts_with(b"SQLite format 3\0");
        sample
    }
}
