//! Private files, their locks, and getting them safely onto the disk.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::NamedTempFile;

/// The extension of a file that is being written, or whose writer was killed.
pub(crate) const PARTIAL: &str = "partial";

/// Tells a file from its replacement, and from itself after a change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub modified: SystemTime,
    pub bytes: u64,
    inode: u64,
}

/// An exclusive lock on a file that exists only while it is held, or until it is swept.
pub(crate) struct Held {
    pub file: File,
    path: PathBuf,
}

impl Stamp {
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        let found = path.metadata()?;
        Ok(Self { modified: found.modified()?, bytes: found.len(), inode: found.ino() })
    }
}

impl Held {
    /// None if someone else has it.
    pub(crate) fn try_take(path: &Path) -> io::Result<Option<Self>> {
        loop {
            let file = open_lock(path)?;
            if !was_granted(file.try_lock())? {
                return Ok(None);
            }
            // Its last holder may have removed it after we opened it.
            if file.metadata()?.nlink() > 0 {
                return Ok(Some(Self { file, path: path.to_owned() }));
            }
        }
    }

    /// For a path that is ours alone, so that others lock it only to look.
    pub(crate) fn take(path: &Path) -> io::Result<Self> {
        loop {
            let file = open_lock(path)?;
            file.lock()?;
            if file.metadata()?.nlink() > 0 {
                return Ok(Self { file, path: path.to_owned() });
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // A child between fork and exec shares the lock, so closing alone may not release it.
        let _ = self.file.unlock();
    }
}

pub(crate) fn was_granted(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

pub(crate) fn open_lock(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Makes a folder, and those above it, for their owner alone.
pub(crate) fn make_folder(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = path.parent().ok_or(ErrorKind::NotFound)?;
    make_folder(parent)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// It vanishes when it is dropped, unless it is given to [`publish`].
pub(crate) fn partial_file(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().suffix(&format!(".{PARTIAL}")).tempfile_in(folder)
}

/// Gives a file its name, once its contents are on disk. The name lasts only after [`sync`].
pub(crate) fn publish(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_data()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

pub(crate) fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Says whether it was there.
pub(crate) fn remove(path: &Path) -> io::Result<bool> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        removed => removed.map(|()| true),
    }
}

/// In order of name. A folder that is not there has none.
pub(crate) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths: Vec<_> = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        entries => entries?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?,
    };
    paths.sort_unstable();
    Ok(paths)
}

pub(crate) fn files_in(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let mut paths = entries(folder)?;
    paths.retain(|path| path.extension().is_some_and(|its| its == extension));
    Ok(paths)
}

pub(crate) fn free_bytes(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}
