//! A folder of this process's own under `.takeback/`, for what needs a name on disk.
//!
//! It is locked while its process lives, which tells the next start whether to clear it.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, OFlags};

use crate::root::Root;
use crate::rules::OWN_FOLDER;
use crate::stamp::{Inode, Stamp};

/// A scratch folder that holds this file has a restore under way, or interrupted.
pub(crate) const JOURNAL: &str = "journal.json";

pub(crate) struct Scratch {
    root: Arc<Root>,
    path: PathBuf,
    lock: Option<File>,
    names_given: u64,
}

/// A hard link that keeps an open file's inode alive if a cell deletes or replaces it.
///
/// A recreated file would not do: mappings would still show the old inode, and SQLite refuses to
/// write to a database whose inode number has changed.
#[derive(Debug)]
pub(crate) struct Pin {
    root: Arc<Root>,
    pub(crate) path: PathBuf,
    pub(crate) inode: Inode,
}

impl Scratch {
    pub(crate) fn new(root: Arc<Root>) -> Self {
        Self { root, path: PathBuf::new(), lock: None, names_given: 0 }
    }

    /// The folders that processes left behind when they died, each with its lock.
    pub(crate) fn abandoned(root: &Root) -> Vec<(PathBuf, File)> {
        let names = root.list(&home()).unwrap_or_default();
        let take_lock = |path: PathBuf| {
            let folder = root.open(&path, OFlags::DIRECTORY).ok()?;
            folder.try_lock().is_ok().then_some((path, folder))
        };
        names.iter().filter_map(|name| take_lock(home().join(name))).collect()
    }

    /// Makes the folder on first use, and again if a cell has removed it.
    pub(crate) fn folder(&mut self) -> io::Result<&Path> {
        let locked = self.lock.as_ref().and_then(|lock| fs::fstat(lock).ok()).map(Stamp::from);
        let found = self.root.stamp(&self.path).ok();
        if locked.zip(found).is_none_or(|(locked, found)| locked.inode != found.inode) {
            self.path = home().join(uuid::Uuid::new_v4().simple().to_string());
            make_own_folder(&self.root)?;
            self.root.make_folders(&self.path)?;
            let folder = self.root.open(&self.path, OFlags::DIRECTORY)?;
            // A file system with no locks refuses the next start's attempt too.
            let _ = folder.try_lock();
            self.lock = Some(folder);
        }
        Ok(&self.path)
    }

    pub(crate) fn fresh_name(&mut self) -> io::Result<PathBuf> {
        self.names_given += 1;
        let name = self.names_given.to_string();
        Ok(self.folder()?.join(name))
    }

    pub(crate) fn pin(&mut self, file: &Path, inode: Inode) -> io::Result<Arc<Pin>> {
        let path = self.fresh_name()?;
        self.root.link(file, &path)?;
        Ok(Arc::new(Pin { root: self.root.clone(), path, inode }))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.lock.is_some() && !has_journal(&self.root, &self.path) {
            clear(&self.root, &self.path);
        }
    }
}

impl Pin {
    pub(crate) fn is_intact(&self) -> bool {
        self.root.stamp(&self.path).is_ok_and(|stamp| stamp.inode == self.inode)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = self.root.remove(&self.path);
    }
}

pub(crate) fn has_journal(root: &Root, folder: &Path) -> bool {
    root.stamp(&folder.join(JOURNAL)).is_ok()
}

/// Removes a scratch folder, and its parents if that leaves nothing in them.
pub(crate) fn clear(root: &Root, folder: &Path) {
    let own = Path::new(OWN_FOLDER);
    let cleared = root.remove_tree(folder).and_then(|()| root.remove(&home()));
    if cleared.and_then(|()| root.list(own)).is_ok_and(|left| left == [IGNORE_FILE]) {
        let _ = root.remove(&own.join(IGNORE_FILE)).and_then(|()| root.remove(own));
    }
}

const IGNORE_FILE: &str = ".gitignore";

fn make_own_folder(root: &Root) -> io::Result<()> {
    let own = Path::new(OWN_FOLDER);
    if root.make_folder(own).is_ok() {
        root.create(&own.join(IGNORE_FILE))?.write_all(b"*\n")?;
        root.set_mode(&own.join(IGNORE_FILE), 0o644)?;
    }
    Ok(())
}

pub(crate) fn home() -> PathBuf {
    Path::new(OWN_FOLDER).join("work")
}
