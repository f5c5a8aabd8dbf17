//! takeback's folder in the user's data folder, and how long things stay in it.
//!
//! Each entry has a lock file beside it, on which its users hold a shared lock. A killed server's
//! locks go with it, so an entry whose lock can be taken exclusively is no longer in use.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
pub(crate) use takeback_shared::entry::{lock_path, remove_entry, remove_tree};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// `$XDG_DATA_HOME/takeback`, by default `~/.local/share/takeback`.
#[derive(Clone, Debug)]
pub struct DataFolder {
    root: PathBuf,
}

/// The kinds of entry, each in a folder of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shelf {
    /// A sandbox's `/tmp`, home folder and package layer.
    Scratch,
    Workspaces,
    Environments,
}

/// Keeps an entry from being swept.
#[derive(Debug)]
pub(crate) struct Lease {
    path: PathBuf,
    shelf: Shelf,
    lock: File,
}

impl DataFolder {
    /// Finds the folder, and makes it if need be.
    pub fn open() -> anyhow::Result<Self> {
        let base = std::env::var_os("XDG_DATA_HOME")
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
            .or_else(|| Some(std::env::home_dir()?.join(".local/share")))
            .context("there is no home folder; set HOME or XDG_DATA_HOME")?;
        Self::at(&base.join("takeback"))
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Removes what nobody uses and has been kept long enough, and returns its paths.
    pub fn sweep(&self) -> Vec<PathBuf> {
        let mut removed = Vec::new();
        for shelf in [Shelf::Scratch, Shelf::Workspaces, Shelf::Environments] {
            for entry in fs::read_dir(self.root.join(shelf.name())).into_iter().flatten().flatten()
            {
                let lock = entry.path();
                if lock.extension().is_some_and(|extension| extension == "lock") {
                    let path = lock.with_extension("");
                    let existed = path.exists();
                    if retire(&path, shelf).unwrap_or(false) && existed {
                        removed.push(path);
                    }
                }
            }
        }
        removed
    }

    pub(crate) fn at(root: &Path) -> anyhow::Result<Self> {
        let root = make_private(root).and_then(|()| root.canonicalize()).with_context(|| {
            format!("cannot make '{}'; set XDG_DATA_HOME to a writable folder", root.display())
        })?;
        Ok(Self { root })
    }

    /// Makes or reopens an entry.
    pub(crate) fn lease(&self, shelf: Shelf, name: &str) -> anyhow::Result<Lease> {
        let path = self.root.join(shelf.name()).join(name);
        let take = || loop {
            make_private(&self.root.join(shelf.name()))?;
            let lock = File::create(lock_path(&path))?;
            lock.lock_shared()?;
            // A sweep may have removed the lock file while this waited for it.
            if lock.metadata()?.nlink() > 0 {
                fs::create_dir_all(&path)?;
                return io::Result::Ok(lock);
            }
        };
        let lock = take().with_context(|| format!("cannot make '{}'", path.display()))?;
        Ok(Lease { path, shelf, lock })
    }

    /// A fresh scratch folder. An earlier one for the same `id` may still be on its way out.
    pub(crate) fn scratch(&self, id: &str) -> anyhow::Result<Lease> {
        self.lease(Shelf::Scratch, &format!("{id}-{:08x}", uuid::Uuid::new_v4().as_fields().0))
    }

    pub(crate) fn is_leased(&self, shelf: Shelf, name: &str) -> bool {
        let lock = File::open(lock_path(&self.root.join(shelf.name()).join(name)));
        lock.is_ok_and(|lock| lock.try_lock().is_err())
    }

    /// The folder to show as `/app`, with a lease if it is one of ours.
    pub(crate) fn workspace(
        &self,
        chosen: Option<&Path>,
        id: &str,
    ) -> anyhow::Result<(PathBuf, Option<Lease>)> {
        let shelf = self.root.join(Shelf::Workspaces.name());
        let name = match chosen {
            None => id.into(),
            Some(path) if path.parent() == Some(&shelf) => {
                path.file_name().unwrap_or_default().to_string_lossy()
            }
            Some(path) => {
                let path = fs::create_dir_all(path)
                    .and_then(|()| path.canonicalize())
                    .with_context(|| format!("cannot use '{}' as the workspace", path.display()))?;
                return Ok((path, None));
            }
        };
        let lease = self.lease(Shelf::Workspaces, &name)?;
        Ok((lease.path.clone(), Some(lease)))
    }
}

impl Lease {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Scratch is removed by whoever sees the sandbox's last process end.
        if self.shelf != Shelf::Scratch && self.lock.unlock().is_ok() {
            let _ = retire(&self.path, self.shelf);
        }
    }
}

impl Shelf {
    fn name(self) -> &'static str {
        match self {
            Self::Scratch => "scratch",
            Self::Workspaces => "workspaces",
            Self::Environments => "environments",
        }
    }

    fn keeps(self, unused_for: Duration, holds_files: bool) -> bool {
        match self {
            Self::Scratch => false,
            Self::Workspaces => holds_files && unused_for < 7 * DAY,
            Self::Environments => holds_files && unused_for < 30 * DAY,
        }
    }
}

/// Removes an entry if it is unused and due, and says whether it did.
fn retire(path: &Path, shelf: Shelf) -> io::Result<bool> {
    let mut lock = File::options().write(true).open(lock_path(path))?;
    if lock.try_lock().is_err() {
        return Ok(false);
    }
    // A lease empties the lock file, so the time of this write is when it was first seen unused.
    if lock.metadata()?.len() == 0 {
        lock.write_all(b"unused\n")?;
    }
    let unused_for = lock.metadata()?.modified()?.elapsed().unwrap_or_default();
    let holds_files = match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| entry.file_name() != ".takeback"),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    };
    if shelf.keeps(unused_for, holds_files) {
        return Ok(false);
    }
    remove_entry(path).map(|()| true)
}

fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn folder() -> (tempfile::TempDir, DataFolder) {
        let root = tempfile::tempdir().unwrap();
        let data = DataFolder::at(root.path()).unwrap();
        (root, data)
    }

    #[test]
    fn scratch_is_swept_once_its_lease_is_gone() {
        let (_root, data) = folder();
        let lease = data.lease(Shelf::Scratch, "a").unwrap();
        let path = lease.path().to_owned();
        assert!(data.sweep().is_empty());
        drop(lease);
        assert_eq!(data.sweep(), [path]);
    }

    #[test]
    fn a_workspace_with_only_our_files_goes_at_once() {
        let (_root, data) = folder();
        let (path, lease) = data.workspace(None, "a").unwrap();
        fs::create_dir(path.join(".takeback")).unwrap();
        drop(lease);
        assert!(!path.exists());
    }

    #[test]
    fn a_workspace_with_files_stays_for_seven_days() {
        let (_root, data) = folder();
        let (path, lease) = data.workspace(None, "a").unwrap();
        fs::write(path.join("result.csv"), "1").unwrap();
        drop(lease);
        let lock = File::options().write(true).open(lock_path(&path)).unwrap();
        lock.set_modified(SystemTime::now() - 6 * DAY).unwrap();
        assert!(data.sweep().is_empty());
        lock.set_modified(SystemTime::now() - 8 * DAY).unwrap();
        assert_eq!(data.sweep(), [path]);
    }

    #[test]
    fn a_workspace_that_is_used_again_is_held_again() {
        let (_root, data) = folder();
        let (path, first) = data.workspace(None, "a").unwrap();
        let (again, _second) = data.workspace(Some(&path), "b").unwrap();
        drop(first);
        assert_eq!(again, path);
        assert!(path.exists());
    }
}
