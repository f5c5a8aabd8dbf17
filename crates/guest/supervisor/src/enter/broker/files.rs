//! The calls on files that the broker carries out for cells.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, Timespec, Timestamps, inotify};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use takeback_wire::plan::Landlock;

use super::call::{Answer, Call};
use super::processes::{Processes, process_of};

pub(super) struct Files {
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
    /// Stands in for `/dev/shm`.
    shared_memory: PathBuf,
    processes: Processes,
}

impl Files {
    pub(super) fn new(rules: &Landlock, shared_memory: &Path, processes: Processes) -> Self {
        let writable = [&rules.write[..], &[shared_memory.to_owned()]].concat();
        let readable = [&rules.read[..], &writable].concat();
        Self { readable, writable, shared_memory: shared_memory.to_owned(), processes }
    }

    pub(super) fn open(
        &self,
        call: &Call,
        folder: u64,
        address: u64,
        flags: u64,
        mode: u64,
    ) -> io::Result<Answer> {
        let Ok(path) = call.absolute_path(folder, address) else { return Ok(Answer::Proceed) };
        let flags = OFlags::from_bits_retain(flags as u32);
        let file = match self.in_shared_memory(&path) {
            Some(path) => {
                Some(rustix::fs::open(path, flags | OFlags::NOFOLLOW, permissions(mode))?)
            }
            None if flags.intersects(OFlags::ACCMODE | OFlags::CREATE) => None,
            None => self.in_proc(call.thread, &path).transpose()?,
        };
        let flags = (flags & OFlags::CLOEXEC).bits() as i32;
        Ok(file.map_or(Answer::Proceed, |file| Answer::Descriptor(file, flags)))
    }

    /// libc gives a semaphore its name this way.
    pub(super) fn link(&self, call: &Call, from: u64, to: u64) -> io::Result<Answer> {
        match [from, to].map(|address| self.in_shared_memory(&call.path(address).ok()?)) {
            [Some(from), Some(to)] => done(fs::hard_link(from, to)),
            _ => Ok(Answer::Proceed),
        }
    }

    pub(super) fn unlink(&self, call: &Call, address: u64) -> io::Result<Answer> {
        let path = call.path(address).ok().and_then(|path| self.in_shared_memory(&path));
        path.map_or(Ok(Answer::Proceed), |path| done(fs::remove_file(path)))
    }

    pub(super) fn set_mode(&self, file: OwnedFd, mode: u64) -> io::Result<Answer> {
        done(rustix::fs::chmod(within(&self.writable, &file)?, permissions(mode)))
    }

    pub(super) fn set_owner(&self, file: OwnedFd, user: u64, group: u64) -> io::Result<Answer> {
        let path = within(&self.writable, &file)?;
        done(std::os::unix::fs::chown(path, Some(user as u32), Some(group as u32)))
    }

    pub(super) fn set_times(&self, call: &Call, file: OwnedFd, address: u64) -> io::Result<Answer> {
        let mut times = [Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW }; 2];
        if address != 0 {
            let mut bytes = [0; 32];
            if call.read(address, &mut bytes)? < bytes.len() {
                return Err(Errno::FAULT.into());
            }
            let word = |at: usize| i64::from_ne_bytes(bytes.as_chunks().0[at]);
            times = [0, 2].map(|at| Timespec { tv_sec: word(at), tv_nsec: word(at + 1) });
        }
        let times = Timestamps { last_access: times[0], last_modification: times[1] };
        done(rustix::fs::utimensat(CWD, within(&self.writable, &file)?, &times, AtFlags::empty()))
    }

    /// A watch on a folder tells the name of each file that is used in it.
    pub(super) fn watch(
        &self,
        call: &Call,
        queue: u64,
        file: OwnedFd,
        events: u64,
    ) -> io::Result<Answer> {
        let path = within(&self.readable, &file)?;
        let caller = process_of(call.thread).and_then(Pid::from_raw).ok_or(Errno::SRCH)?;
        let caller = pidfd_open(caller, PidfdFlags::empty())?;
        let queue = pidfd_getfd(caller, queue as i32, PidfdGetfdFlags::empty())?;
        let events = inotify::WatchFlags::from_bits_retain(events as u32 & !libc::IN_DONT_FOLLOW);
        Ok(Answer::Value(inotify::add_watch(queue, path, events)?))
    }

    fn in_shared_memory(&self, path: &Path) -> Option<PathBuf> {
        (path.parent()? == Path::new("/dev/shm")).then_some(())?;
        Some(self.shared_memory.join(path.file_name()?))
    }

    /// Opens a file of the sandbox's own processes, or a public one about the machine. A host's
    /// process seems to have ended, which those who list processes expect.
    fn in_proc(&self, thread: u32, path: &Path) -> Option<io::Result<OwnedFd>> {
        let is_mounts = ["/proc/mounts", "/etc/mtab"].iter().any(|name| path == Path::new(name));
        let path =
            if is_mounts { Path::new("self/mounts") } else { path.strip_prefix("/proc").ok()? };
        // Under any process, `net` lists the host's connections.
        if path.components().any(|part| part == Component::ParentDir || part.as_os_str() == "net") {
            return None;
        }
        let mut parts = path.components();
        let first = parts.next()?.as_os_str().to_str()?;
        let (folder, named) = match (first, first.parse::<i32>()) {
            ("self", _) => (format!("/proc/{}", process_of(thread)?), None),
            ("thread-self", _) => (format!("/proc/{thread}/task/{thread}"), None),
            (_, Ok(id)) => (format!("/proc/{id}"), Some(id)),
            // A root server owns the private ones.
            _ => return open_in("/proc", path).filter(is_public).map(Ok),
        };
        // Judged after it is open, so that it cannot belong to a later process with this id.
        let file = open_in(&folder, parts.as_path());
        match named.is_none_or(|id| id == self.processes.supervisor || self.processes.has(id)) {
            true => file.map(Ok),
            false => Some(Err(Errno::NOENT.into())),
        }
    }
}

/// A path that leads to just this file, if that lies in one of the `folders` or has no name.
fn within(folders: &[PathBuf], file: &OwnedFd) -> io::Result<String> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let location = fs::read_link(&path)?;
    let is_inside = folders.iter().any(|folder| location.starts_with(folder));
    if is_inside || rustix::fs::fstat(file)?.st_nlink == 0 {
        return Ok(path);
    }
    Err(Errno::PERM.into())
}

fn open_in(folder: &str, path: &Path) -> Option<OwnedFd> {
    let (flags, no_links) = (OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
    rustix::fs::openat2(File::open(folder).ok()?, path, flags, Mode::empty(), no_links).ok()
}

fn is_public(file: &OwnedFd) -> bool {
    rustix::fs::fstat(file).is_ok_and(|stat| stat.st_mode & 0o004 != 0)
}

fn permissions(mode: u64) -> Mode {
    Mode::from_raw_mode(mode as u32 & 0o7777)
}

fn done(result: Result<(), impl Into<io::Error>>) -> io::Result<Answer> {
    result.map(|()| Answer::Value(0)).map_err(Into::into)
}
