//! Paths in `/app`, judged after resolving symlinks.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use takeback_shared::paths::resolve;
use takeback_shared::replace::{Opened, Replacement};
use takeback_wire::{Access, Refusal, Settings};

#[derive(Clone)]
pub(super) struct Workspace {
    root: PathBuf,
    /// The copies in it can be read like the files of the workspace.
    set_aside: PathBuf,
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
        let opened = Opened::new(&resolved).map_err(|error| failed(path, Access::Read, &error))?;
        self.confirm(&opened, path, Access::Read).map(|()| opened.file)
    }

    /// Follows no symlink below the folder, and leaves our own folder out.
    pub(super) fn list(&self, path: &str, limit: usize) -> Result<Vec<String>, Refusal> {
        let top = self.judge(path, Access::Read)?;
        let (mut names, mut folders) = (Vec::new(), vec![top.clone()]);
        while let Some(folder) = folders.pop().filter(|_| names.len() < limit) {
            for entry in fs::read_dir(folder).map_err(|error| failed(path, Access::Read, &error))? {
                let inner = entry.map_err(|error| failed(path, Access::Read, &error))?.path();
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
        if path.ends_with('/') || fs::metadata(&resolved).is_ok_and(|old| !old.is_file()) {
            return Err(not_a_file(path));
        }
        let (Some(parent), Some(name)) = (resolved.parent(), resolved.file_name()) else {
            return Err(not_a_file(path));
        };
        let cannot = |error: io::Error| Refusal::io(Access::Write, path, &error);
        let folder =
            fs::create_dir_all(parent).and_then(|()| Opened::new(parent)).map_err(cannot)?;
        self.confirm(&folder, path, Access::Write)?;
        Replacement::new(folder, name, ".takeback-upload-").map_err(cannot)
    }

    pub(super) fn remove(&self, path: &str) -> Result<(), Refusal> {
        let found = fs::metadata(self.judge(path, Access::Delete)?);
        if !found.map_err(|error| failed(path, Access::Delete, &error))?.is_file() {
            return Err(not_a_file(path));
        }
        // A symlink is removed itself, and not what it points to.
        let named = self.join(path);
        let (Some(parent), Some(name)) = (named.parent(), named.file_name()) else {
            return Err(not_a_file(path));
        };
        let folder = resolve(parent).and_then(|parent| Opened::new(&parent));
        let folder = folder.map_err(|error| failed(path, Access::Delete, &error))?;
        self.confirm(&folder, path, Access::Delete)?;
        fs::remove_file(folder.path.join(name))
            .map_err(|error| failed(path, Access::Delete, &error))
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
        let resolved = resolve(&self.join(path)).map_err(|error| failed(path, access, &error))?;
        if self.allows(&resolved, access) { Ok(resolved) } else { Err(outside(path, access)) }
    }

    fn allows(&self, real: &Path, access: Access) -> bool {
        real.starts_with(&self.root) || access == Access::Read && real.starts_with(&self.set_aside)
    }

    /// A cell may have changed the path since it was judged, so look at what was really opened.
    fn confirm(&self, opened: &Opened, path: &str, access: Access) -> Result<(), Refusal> {
        match opened.real_path() {
            Ok(real) if self.allows(&real, access) => Ok(()),
            _ => Err(outside(path, access)),
        }
    }
}

fn outside(path: &str, access: Access) -> Refusal {
    Refusal::OutsideWorkspace { path: path.to_owned(), access }
}

fn not_a_file(path: &str) -> Refusal {
    Refusal::NotAFile { path: path.to_owned() }
}

fn failed(path: &str, access: Access, error: &io::Error) -> Refusal {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => {
            Refusal::FileNotFound { path: path.to_owned() }
        }
        _ => Refusal::io(access, path, error),
    }
}
