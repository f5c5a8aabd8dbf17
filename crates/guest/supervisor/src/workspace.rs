//! Paths in `/app`, judged after resolving symlinks.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use takeback_shared::paths::resolve;
use takeback_shared::set_aside::{Original, same_bytes};
use takeback_wire::{Access, FileInfo, Overwrite, Refusal, Settings, Uploaded};
use tempfile::NamedTempFile;

use crate::files::SetAside;

#[derive(Clone)]
pub(super) struct Workspace {
    root: PathBuf,
    /// The copies in it can be read like the files of the workspace.
    set_aside: PathBuf,
}

/// A file that replaces its target only once it is complete.
pub(super) struct Replacement {
    /// The target, relative to the workspace.
    pub name: PathBuf,
    file: NamedTempFile,
    target: PathBuf,
    /// Both paths go through this descriptor, so a folder swapped for a symlink changes nothing.
    _folder: File,
}

impl Workspace {
    pub(super) fn new(settings: &Settings) -> io::Result<Self> {
        let set_aside = settings.set_aside.path().clone();
        Ok(Self { root: settings.workspace.canonicalize()?, set_aside })
    }

    pub(super) fn open(&self, path: &str) -> Result<File, Refusal> {
        let resolved = self.judge(path, Access::Read)?;
        if fs::metadata(&resolved).is_ok_and(|found| !found.is_file()) {
            return Err(not_a_file(path));
        }
        let file = open_resolved(&resolved).map_err(|error| failed(path, &error))?;
        self.confirm(&file, path, Access::Read)?;
        Ok(file)
    }

    /// Follows no symlink below the folder, and leaves our own folder out.
    pub(super) fn list(&self, path: &str, limit: usize) -> Result<Vec<String>, Refusal> {
        let top = self.judge(path, Access::Read)?;
        let (mut names, mut folders) = (Vec::new(), vec![top.clone()]);
        while let Some(folder) = folders.pop().filter(|_| names.len() < limit) {
            for entry in fs::read_dir(folder).map_err(|error| failed(path, &error))? {
                let inner = entry.map_err(|error| failed(path, &error))?.path();
                if !inner.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                    names.push(inner.strip_prefix(&top).unwrap_or(&inner).display().to_string());
                } else if inner != self.root.join(".takeback") {
                    folders.push(inner);
                }
            }
        }
        names.truncate(limit);
        Ok(names)
    }

    pub(super) fn replace(&self, path: &str) -> Result<Replacement, Refusal> {
        let resolved = self.judge(path, Access::Write)?;
        let old = fs::metadata(&resolved).ok();
        if path.ends_with('/') || old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(not_a_file(path));
        }
        let (Some(parent), Some(name)) = (resolved.parent(), resolved.file_name()) else {
            return Err(not_a_file(path));
        };
        let cannot = |error: io::Error| Refusal::io(Access::Write, path, &error);
        let folder =
            fs::create_dir_all(parent).and_then(|()| File::open(parent)).map_err(cannot)?;
        self.confirm(&folder, path, Access::Write)?;
        let through = through(&folder);
        let mode = old.map_or(0o644, |old| old.permissions().mode());
        let file = tempfile::Builder::new()
            .prefix(".takeback-upload-")
            .tempfile_in(&through)
            .map_err(|error| cannot(why_not_created(&error, &folder)))?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode)).map_err(cannot)?;
        let (target, name) = (through.join(name), self.relative(path));
        Ok(Replacement { name, file, target, _folder: folder })
    }

    pub(super) fn remove(&self, path: &str) -> Result<(), Refusal> {
        self.open(path)?;
        // A symlink is removed itself, and not what it points to.
        let named = self.join(path);
        let (Some(parent), Some(name)) = (named.parent(), named.file_name()) else {
            return Err(not_a_file(path));
        };
        let folder = File::open(parent).map_err(|error| failed(path, &error))?;
        self.confirm(&folder, path, Access::Delete)?;
        fs::remove_file(through(&folder).join(name)).map_err(|error| failed(path, &error))
    }

    /// The name by which the file history knows `path`.
    pub(super) fn relative(&self, path: &str) -> PathBuf {
        let resolved = resolve(&self.join(path)).unwrap_or_default();
        resolved.strip_prefix(&self.root).map(Path::to_owned).unwrap_or_default()
    }

    /// `/app/x` means `x` even where the workspace has another path.
    fn join(&self, path: &str) -> PathBuf {
        self.root.join(Path::new(path).strip_prefix("/app").unwrap_or(Path::new(path)))
    }

    fn judge(&self, path: &str, access: Access) -> Result<PathBuf, Refusal> {
        let resolved = resolve(&self.join(path)).map_err(|error| failed(path, &error))?;
        if self.allows(&resolved, access) { Ok(resolved) } else { Err(outside(path, access)) }
    }

    fn allows(&self, real: &Path, access: Access) -> bool {
        real.starts_with(&self.root) || access == Access::Read && real.starts_with(&self.set_aside)
    }

    /// A cell may have changed the path since it was judged, so look at what was really opened.
    fn confirm(&self, opened: &File, path: &str, access: Access) -> Result<(), Refusal> {
        match fs::read_link(through(opened)) {
            Ok(real) if self.allows(&real, access) => Ok(()),
            _ => Err(outside(path, access)),
        }
    }
}

impl Replacement {
    pub(super) fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Blocks. None if the target is not the file that `overwrite` expects.
    pub(super) fn finish(
        self,
        overwrite: Overwrite,
        to: &SetAside,
    ) -> io::Result<Option<Uploaded>> {
        let old = match open_resolved(&self.target) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            old => Some(old?),
        };
        let old_info = old.as_ref().map(File::metadata).transpose()?.as_ref().map(file_info);
        if matches!(overwrite, Overwrite::IfUnchanged(expected) if expected != old_info) {
            return Ok(None);
        }
        let mut set_aside = None;
        if let Some(mut old) = old {
            // After a loss of power, the name must lead to one whole file or the other.
            self.file().sync_data()?;
            self.file().rewind()?;
            if matches!(overwrite, Overwrite::SetAside) && !same_bytes(&old, self.file())? {
                old.rewind()?;
                let mut originals = std::iter::once(Ok((self.name.clone(), Original::File(old))));
                let cannot =
                    |error| io::Error::other(format!("it could not be set aside: {error}"));
                set_aside = Some(to(&mut originals).map_err(cannot)?.join(&self.name));
            }
        }
        let info = file_info(&self.file().metadata()?);
        self.file.persist(&self.target).map_err(|failure| failure.error)?;
        Ok(Some(Uploaded { info, set_aside }))
    }
}

pub(super) fn file_info(found: &Metadata) -> FileInfo {
    let modified_nanoseconds =
        found.mtime().saturating_mul(1_000_000_000).saturating_add(found.mtime_nsec());
    FileInfo { size: found.len(), modified_nanoseconds, inode: found.ino() }
}

/// A pipe put here since the path was judged would block an ordinary open for ever.
fn open_resolved(path: &Path) -> io::Result<File> {
    let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW;
    File::options().read(true).custom_flags(flags.bits() as i32).open(path)
}

/// The error of `tempfile` names a path under `/proc`, which means nothing to the caller.
fn why_not_created(error: &io::Error, folder: &File) -> io::Error {
    let user = rustix::process::geteuid().as_raw();
    match folder.metadata().map(|found| found.uid()) {
        Ok(owner) if owner != user && error.kind() == ErrorKind::PermissionDenied => {
            io::Error::other(format!(
                "its folder's owner is user {owner}, and cells run as user {user}"
            ))
        }
        _ => error.kind().into(),
    }
}

fn through(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn outside(path: &str, access: Access) -> Refusal {
    Refusal::OutsideWorkspace { path: path.to_owned(), access }
}

fn not_a_file(path: &str) -> Refusal {
    Refusal::NotAFile { path: path.to_owned() }
}

fn failed(path: &str, error: &io::Error) -> Refusal {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => {
            Refusal::FileNotFound { path: path.to_owned() }
        }
        _ => Refusal::io(Access::Read, path, error),
    }
}
