//! Paths in `/app`, judged after resolving symlinks.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use tempfile::NamedTempFile;

use takeback_shared::paths::resolve;
use takeback_wire::{Access, Refusal};

/// Holds images and long output.
const OUR_FOLDER: &str = ".takeback";

#[derive(Clone)]
pub(super) struct Workspace {
    root: PathBuf,
}

/// A file that replaces its target only once it is complete.
pub(super) struct Replacement {
    pub file: NamedTempFile,
    target: PathBuf,
    /// Both paths go through this descriptor, so a folder swapped for a symlink changes nothing.
    _folder: File,
}

impl Workspace {
    pub(super) fn new(root: &Path) -> io::Result<Self> {
        Ok(Self { root: root.canonicalize()? })
    }

    pub(super) fn open(&self, path: &str) -> Result<File, Refusal> {
        let resolved = self.judge(path, Access::Read)?;
        if fs::metadata(&resolved).is_ok_and(|found| !found.is_file()) {
            return Err(not_a_file(path));
        }
        // A pipe put here since the check would block an ordinary open for ever.
        let flags = OFlags::NONBLOCK.bits() as i32;
        let opened = File::options().read(true).custom_flags(flags).open(resolved);
        let file = opened.map_err(|error| failed(path, &error))?;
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
                } else if inner != self.root.join(OUR_FOLDER) {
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
            .map_err(cannot)?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode)).map_err(cannot)?;
        Ok(Replacement { file, target: through.join(name), _folder: folder })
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

    /// Makes a new file in our own folder, and returns it with the path to show for it.
    pub(super) fn create_ours(&self, stem: &str, extension: &str) -> io::Result<(File, String)> {
        let folder = self.root.join(OUR_FOLDER);
        if fs::create_dir(&folder).is_ok() {
            fs::write(folder.join(".gitignore"), "*\n")?;
        }
        let opened = File::open(&folder)?;
        self.confirm(&opened, OUR_FOLDER, Access::Write)
            .map_err(|_| ErrorKind::PermissionDenied)?;
        let name = format!("{stem}-{:08x}.{extension}", uuid::Uuid::new_v4().as_fields().0);
        Ok((
            File::create_new(through(&opened).join(&name))?,
            folder.join(name).display().to_string(),
        ))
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
        if resolved.starts_with(&self.root) { Ok(resolved) } else { Err(outside(path, access)) }
    }

    /// A cell may have changed the path since it was judged, so look at what was really opened.
    fn confirm(&self, opened: &File, path: &str, access: Access) -> Result<(), Refusal> {
        match fs::read_link(through(opened)) {
            Ok(real) if real.starts_with(&self.root) => Ok(()),
            _ => Err(outside(path, access)),
        }
    }
}

impl Replacement {
    pub(super) fn finish(self) -> io::Result<()> {
        self.file.persist(self.target).map(drop).map_err(|failure| failure.error)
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
