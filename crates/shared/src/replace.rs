//! Opens and replaces files whose paths a cell can change after they have been judged.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;

use crate::set_aside::same_bytes;

/// A file or folder that is open for reading.
pub struct Opened {
    pub file: File,
    /// On Linux it leads through the descriptor, so a folder swapped for a symlink changes nothing.
    pub path: PathBuf,
}

/// A file that takes its target's place when it is complete, and vanishes if it never is.
pub struct Replacement {
    file: NamedTempFile,
    target: PathBuf,
    _folder: Opened,
}

impl Opened {
    pub fn new(resolved: &Path) -> io::Result<Self> {
        // A pipe put here since the path was judged would block an ordinary open for ever.
        let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(resolved, flags, Mode::empty())?);
        let path = match cfg!(target_os = "linux") {
            true => format!("/proc/self/fd/{}", file.as_raw_fd()).into(),
            false => resolved.to_owned(),
        };
        Ok(Self { file, path })
    }

    /// What was really opened, to be judged again.
    pub fn real_path(&self) -> io::Result<PathBuf> {
        // Not `canonicalize`, which would go on to follow a symlink that has since been put there.
        if cfg!(target_os = "linux") { self.path.read_link() } else { Ok(self.path.clone()) }
    }
}

impl Replacement {
    /// Until it is complete, its name starts with `prefix`. It gets the mode of the old file.
    pub fn new(folder: Opened, name: &OsStr, prefix: &str) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(prefix).permissions(Permissions::from_mode(0o666));
        let file = builder.tempfile_in(&folder.path).map_err(|error| why_not(&error, &folder))?;
        let target = folder.path.join(name);
        if let Ok(old) = fs::metadata(&target) {
            file.as_file().set_permissions(old.permissions())?;
        }
        Ok(Self { file, target, _folder: folder })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn old_metadata(&self) -> Option<Metadata> {
        self.target.symlink_metadata().ok()
    }

    /// The old file, if there is one and its contents differ.
    pub fn displaced(&self) -> io::Result<Option<File>> {
        let mut old = match Opened::new(&self.target) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            old => old?.file,
        };
        self.file().rewind()?;
        let differs = !same_bytes(&old, self.file())?;
        old.rewind().map(|()| differs.then_some(old))
    }

    pub fn finish(self) -> io::Result<()> {
        if self.old_metadata().is_some() {
            // After a loss of power, the name must lead to one whole file or the other.
            self.file().sync_data()?;
        }
        self.file.persist(&self.target).map(drop).map_err(|failure| failure.error)
    }
}

/// The error of `tempfile` names a path under `/proc`, which means nothing to the caller.
fn why_not(error: &io::Error, folder: &Opened) -> io::Error {
    let user = rustix::process::geteuid().as_raw();
    match folder.file.metadata().map(|found| found.uid()) {
        Ok(owner) if owner != user && error.kind() == ErrorKind::PermissionDenied => {
            io::Error::other(format!("its folder's owner is user {owner}, and not user {user}"))
        }
        _ => error.kind().into(),
    }
}
