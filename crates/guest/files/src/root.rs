//! File operations beneath one folder that never follow a symlink.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;
use takeback_shared::set_aside::{self, Original};

use crate::options::SetAside;
use crate::stamp::{Stamp, Time};

#[derive(Debug)]
pub(crate) struct Root {
    pub(crate) path: PathBuf,
    folder: OwnedFd,
}

impl Root {
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let folder = fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { path, folder })
    }

    /// The folder that holds `path`, and its name there.
    pub(crate) fn parent<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let mut folder = self.folder.try_clone()?;
        let mut name = None;
        for component in path.components() {
            let Component::Normal(next) = component else { return Err(Errno::INVAL.into()) };
            if let Some(passed) = name.replace(next) {
                folder = open_in(&folder, passed, OFlags::PATH | OFlags::DIRECTORY)?.into();
            }
        }
        Ok((folder, name.unwrap_or(OsStr::new("."))))
    }

    pub(crate) fn stamp(&self, path: &Path) -> io::Result<Stamp> {
        let (folder, name) = self.parent(path)?;
        stamp_in(folder, name)
    }

    pub(crate) fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let (folder, name) = self.parent(path)?;
        open_in(folder, name, flags)
    }

    /// Opens a file even if its mode forbids that, which its owner can change for a moment.
    pub(crate) fn force_open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        match self.open(path, flags) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let mode = self.stamp(path)?.mode;
                self.set_mode(path, mode | 0o600)?;
                let file = self.open(path, flags);
                self.set_mode(path, mode)?;
                file
            }
            other => other,
        }
    }

    pub(crate) fn create(&self, path: &Path) -> io::Result<File> {
        self.open(path, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)
    }

    pub(crate) fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        list(&self.open(path, OFlags::DIRECTORY)?)
    }

    pub(crate) fn make_folder(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = self.parent(path)?;
        Ok(fs::mkdirat(folder, name, Mode::from(0o777))?)
    }

    pub(crate) fn make_folders(&self, path: &Path) -> io::Result<()> {
        match (self.make_folder(path), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
                self.make_folders(parent)?;
                self.make_folder(path)
            }
            (Err(error), _) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            (other, _) => other,
        }
    }

    pub(crate) fn symlink(&self, target: &Path, path: &Path) -> io::Result<()> {
        let (folder, name) = self.parent(path)?;
        Ok(fs::symlinkat(target, folder, name)?)
    }

    pub(crate) fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let ((from_folder, from), (to_folder, to)) = (self.parent(from)?, self.parent(to)?);
        Ok(fs::linkat(from_folder, from, to_folder, to, AtFlags::empty())?)
    }

    pub(crate) fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let ((from_folder, from), (to_folder, to)) = (self.parent(from)?, self.parent(to)?);
        Ok(fs::renameat(from_folder, from, to_folder, to)?)
    }

    /// Copies a file with its mode and time. `io::copy` makes a reflink where it can.
    pub(crate) fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut source = self.force_open(from, OFlags::RDONLY)?;
        let stamp = Stamp::from(fs::fstat(&source)?);
        io::copy(&mut source, &mut self.create(to)?)?;
        self.set_attributes(to, stamp.mode, stamp.modified)
    }

    pub(crate) fn link_or_copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.link(from, to).or_else(|_| self.copy(from, to))
    }

    pub(crate) fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        let (folder, name) = self.parent(path)?;
        read_link_in(folder, name)
    }

    /// Returns the folder of the copies, unless there was nothing to copy.
    pub(crate) fn set_aside(&self, paths: &[&Path], to: &SetAside) -> io::Result<Option<PathBuf>> {
        if paths.is_empty() {
            return Ok(None);
        }
        let mut originals = paths.iter().map(|&path| {
            let link = self.read_link(path).map(Original::Symlink);
            let file = |_| self.force_open(path, OFlags::RDONLY).map(Original::File);
            Ok((path.to_owned(), link.or_else(file).map_err(at(path))?))
        });
        to(&mut originals).map(Some)
    }

    pub(crate) fn flush(&self, paths: &[PathBuf]) -> io::Result<()> {
        set_aside::flush(paths, |path| self.force_open(path, OFlags::RDONLY))
    }

    /// Removes a file, a symlink or an empty folder.
    pub(crate) fn remove(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = self.parent(path)?;
        match fs::unlinkat(&folder, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => Ok(fs::unlinkat(&folder, name, AtFlags::REMOVEDIR)?),
            other => Ok(other?),
        }
    }

    pub(crate) fn remove_tree(&self, path: &Path) -> io::Result<()> {
        self.parent(path)?;
        std::fs::remove_dir_all(self.path.join(path))
    }

    pub(crate) fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        // `chmod` follows a symlink, which a cell could put here after the check.
        let file = self.open(path, OFlags::PATH)?;
        let stamp = Stamp::from(fs::fstat(&file)?);
        if stamp.kind == FileType::Symlink {
            return Err(Errno::LOOP.into());
        }
        if stamp.mode != mode {
            fs::chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), Mode::from(mode))?;
        }
        Ok(())
    }

    pub(crate) fn set_attributes(&self, path: &Path, mode: u32, modified: Time) -> io::Result<()> {
        self.set_mode(path, mode)?;
        let (folder, name) = self.parent(path)?;
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            last_modification: Timespec { tv_sec: modified.0, tv_nsec: modified.1 },
        };
        match fs::utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW) {
            // Only a file's owner may set its time, though others may write it.
            Ok(()) | Err(Errno::PERM) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

pub(crate) fn open_in(folder: impl AsFd, name: &OsStr, flags: OFlags) -> io::Result<File> {
    // Without NONBLOCK, a named pipe put in a file's place would hang the call.
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(fs::openat(folder, name, flags, Mode::from(0o600))?.into())
}

pub(crate) fn stamp_in(folder: impl AsFd, name: &OsStr) -> io::Result<Stamp> {
    Ok(fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?.into())
}

pub(crate) fn read_link_in(folder: impl AsFd, name: &OsStr) -> io::Result<PathBuf> {
    Ok(OsString::from_vec(fs::readlinkat(folder, name, Vec::new())?.into_bytes()).into())
}

pub(crate) fn list(folder: &File) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}

/// Whether the error means that nothing is at the path, as opposed to that we may not look.
pub(crate) fn is_missing(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}

/// For `map_err`: adds the path to an error's message.
pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
