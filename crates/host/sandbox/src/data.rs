//! takeback's folder in the user's data folder, and how long things stay in it.
//!
//! Each entry has a lock file beside it, on which its users hold a shared lock. A killed server's
//! locks go with it, so an entry whose lock can be taken exclusively is no longer in use.
//!
//! Only what takeback itself made expires. Users' files stay until someone asks for their removal.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
pub(crate) use takeback_shared::entry::{lock_path, remove_entry, remove_tree};

const MAX_ENVIRONMENT_AGE: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// In an environment, a folder of links to the saved sessions that ran on it.
const NEEDED_BY: &str = "needed-by";

/// `$XDG_DATA_HOME/takeback`, by default `~/.local/share/takeback`.
#[derive(Clone, Debug)]
pub struct DataFolder {
    root: PathBuf,
}

/// The kinds of entry, each in a folder of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Category {
    /// A sandbox's `/tmp`, home folder and package layer.
    Scratch,
    Workspaces,
    Environments,
    /// For each workspace, a folder of the copies that were set aside from it.
    SetAside,
}

/// A sandbox's `/app` on the host, and the folder that takes copies of the files replaced in it.
pub(crate) struct Workspace {
    pub path: PathBuf,
    pub set_aside: Lease,
    _lease: Option<Lease>,
}

/// Keeps an entry from being swept.
#[derive(Debug)]
pub(crate) struct Lease {
    path: PathBuf,
    category: Category,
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

    /// Takes the copies of the host's own files. No sandbox is shown it.
    pub fn set_aside_from_host(&self) -> PathBuf {
        self.folder(Category::SetAside).join("host")
    }

    /// Removes what takeback made and nobody uses any more, and returns its paths.
    pub fn sweep(&self) -> Vec<PathBuf> {
        let categories =
            [Category::Scratch, Category::Workspaces, Category::Environments, Category::SetAside];
        categories
            .into_iter()
            .flat_map(|category| self.expire(category, category.max_age()))
            .collect()
    }

    /// Removes the default workspaces that no server has used for `age`, and returns their paths.
    pub fn remove_workspaces(&self, age: Duration) -> Vec<PathBuf> {
        self.expire(Category::Workspaces, age)
    }

    /// Removes the copies that were set aside at least `age` ago, and returns their folders.
    pub fn remove_set_aside(&self, age: Duration) -> Vec<PathBuf> {
        let batches = entries(&self.folder(Category::SetAside)).flat_map(|home| entries(&home));
        let is_old = |batch: &Path| batch.metadata().and_then(age_of).is_ok_and(|its| its >= age);
        batches.filter(|batch| is_old(batch) && remove_tree(batch).is_ok()).collect()
    }

    /// The bytes that default workspaces hold, and those that set-aside copies do.
    pub fn size_of_users_files(&self) -> [u64; 2] {
        [Category::Workspaces, Category::SetAside].map(|category| {
            let mut bytes = 0;
            let mut pending: Vec<_> =
                entries(&self.folder(category)).filter(|at| at.is_dir()).collect();
            while let Some(path) = pending.pop() {
                match path.symlink_metadata() {
                    Ok(found) if found.is_dir() => pending.extend(entries(&path)),
                    found => bytes += found.map_or(0, |found| found.len()),
                }
            }
            bytes
        })
    }

    pub(crate) fn at(root: &Path) -> anyhow::Result<Self> {
        let root = make_private(root).and_then(|()| root.canonicalize()).with_context(|| {
            format!("cannot make '{}'; set XDG_DATA_HOME to a writable folder", root.display())
        })?;
        Ok(Self { root })
    }

    /// Makes or reopens an entry.
    pub(crate) fn lease(&self, category: Category, name: &str) -> anyhow::Result<Lease> {
        let path = self.folder(category).join(name);
        let take = || loop {
            make_private(&self.folder(category))?;
            let lock = File::create(lock_path(&path))?;
            lock.lock_shared()?;
            // A sweep may have removed the lock file while this waited for it.
            if lock.metadata()?.nlink() > 0 {
                fs::create_dir_all(&path)?;
                return io::Result::Ok(lock);
            }
        };
        let lock = take().with_context(|| format!("cannot make '{}'", path.display()))?;
        Ok(Lease { path, category, lock })
    }

    /// A fresh scratch folder. An earlier one for the same `id` may still be on its way out.
    pub(crate) fn scratch(&self, id: &str) -> anyhow::Result<Lease> {
        self.lease(Category::Scratch, &format!("{id}-{:08x}", uuid::Uuid::new_v4().as_fields().0))
    }

    pub(crate) fn is_leased(&self, category: Category, name: &str) -> bool {
        let lock = File::open(lock_path(&self.folder(category).join(name)));
        lock.is_ok_and(|lock| lock.try_lock().is_err())
    }

    /// Without a `chosen` folder, it makes a default workspace.
    pub(crate) fn workspace(&self, chosen: Option<&Path>, id: &str) -> anyhow::Result<Workspace> {
        let default = |name: &str| {
            self.lease(Category::Workspaces, name).map(|lease| (lease.path.clone(), Some(lease)))
        };
        let (path, lease) = match chosen {
            None => default(id)?,
            Some(path) if path.parent() == Some(&self.folder(Category::Workspaces)) => {
                default(&path.file_name().unwrap_or_default().to_string_lossy())?
            }
            Some(path) => {
                let path = fs::create_dir_all(path)
                    .and_then(|()| path.canonicalize())
                    .with_context(|| format!("cannot use '{}' as the workspace", path.display()))?;
                (path, None)
            }
        };
        let set_aside = self.lease(Category::SetAside, &short_hash(&path))?;
        Ok(Workspace { path, set_aside, _lease: lease })
    }

    fn folder(&self, category: Category) -> PathBuf {
        self.root.join(category.name())
    }

    fn expire(&self, category: Category, max_age: Duration) -> Vec<PathBuf> {
        let locks =
            entries(&self.folder(category)).filter(|at| at.extension() == Some("lock".as_ref()));
        let is_removed = |path: &PathBuf| {
            let existed = path.exists();
            retire(path, category, max_age).unwrap_or(false) && existed
        };
        locks.map(|lock| lock.with_extension("")).filter(is_removed).collect()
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
        if self.category != Category::Scratch && self.lock.unlock().is_ok() {
            let _ = retire(&self.path, self.category, self.category.max_age());
        }
    }
}

impl Category {
    fn name(self) -> &'static str {
        match self {
            Self::Scratch => "scratch",
            Self::Workspaces => "workspaces",
            Self::Environments => "environments",
            Self::SetAside => "set-aside",
        }
    }

    /// How long an unused entry that holds files stays, if nobody asks for its removal.
    fn max_age(self) -> Duration {
        match self {
            Self::Scratch => Duration::ZERO,
            Self::Environments => MAX_ENVIRONMENT_AGE,
            Self::Workspaces | Self::SetAside => Duration::MAX,
        }
    }
}

/// Keeps the Python environment in this folder from expiring for as long as `file` exists.
pub fn keep_environment(environment: &Path, file: &Path) -> io::Result<()> {
    let links = environment.join(NEEDED_BY);
    fs::create_dir_all(&links)?;
    match std::os::unix::fs::symlink(file, links.join(short_hash(file))) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}

fn is_needed(environment: &Path) -> bool {
    let has_gone = |link: &PathBuf| link.try_exists().is_ok_and(|exists| !exists);
    let (gone, kept): (Vec<_>, Vec<_>) = entries(&environment.join(NEEDED_BY)).partition(has_gone);
    gone.iter().for_each(|link| drop(fs::remove_file(link)));
    !kept.is_empty()
}

/// Replies give paths under this name, so it must be the same in every release.
fn short_hash(path: &Path) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, path.as_os_str().as_encoded_bytes());
    let key = digest.as_ref()[..8].iter().fold(0, |key, &byte| key << 8 | u64::from(byte));
    format!("{key:016x}")
}

/// Removes an unused entry if it is empty or old enough, and says whether it did.
fn retire(path: &Path, category: Category, max_age: Duration) -> io::Result<bool> {
    let mut lock = File::options().write(true).open(lock_path(path))?;
    if lock.try_lock().is_err() || category == Category::Environments && is_needed(path) {
        return Ok(false);
    }
    // A lease empties the lock file, so the time of this write is when it was first seen unused.
    if lock.metadata()?.len() == 0 {
        lock.write_all(b"unused\n")?;
    }
    let holds_files = match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| entry.file_name() != ".takeback"),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    };
    // Earlier releases kept their copies in the workspace.
    let holds_copies =
        category == Category::Workspaces && path.join(".takeback/set-aside").exists();
    if (holds_files || holds_copies) && age_of(lock.metadata()?)? < max_age {
        return Ok(false);
    }
    remove_entry(path).map(|()| true)
}

fn age_of(found: fs::Metadata) -> io::Result<Duration> {
    Ok(found.modified()?.elapsed().unwrap_or_default())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder() -> (tempfile::TempDir, DataFolder) {
        let root = tempfile::tempdir().unwrap();
        let data = DataFolder::at(root.path()).unwrap();
        (root, data)
    }

    #[test]
    fn scratch_is_swept_once_its_lease_is_gone() {
        let (_root, data) = folder();
        let lease = data.lease(Category::Scratch, "a").unwrap();
        let path = lease.path().to_owned();
        assert!(data.sweep().is_empty());
        drop(lease);
        assert_eq!(data.sweep(), [path]);
    }

    #[test]
    fn a_workspace_with_only_our_files_goes_at_once() {
        let (_root, data) = folder();
        let workspace = data.workspace(None, "a").unwrap();
        let paths = [workspace.path.clone(), workspace.set_aside.path().to_owned()];
        fs::create_dir(workspace.path.join(".takeback")).unwrap();
        drop(workspace);
        assert!(!paths.iter().any(|path| path.exists()));
    }

    #[test]
    fn a_workspace_that_is_used_again_is_held_again() {
        let (_root, data) = folder();
        let first = data.workspace(None, "a").unwrap();
        let again = data.workspace(Some(&first.path), "b").unwrap();
        assert_eq!(again.path, first.path);
        drop(first);
        assert!(again.path.exists() && again.set_aside.path().exists());
    }
}
