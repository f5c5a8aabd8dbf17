//! The record that lets a restore be reversed, at once if it fails or at the next start.
//!
//! The store dies with its process, so an interrupted restore cannot be finished. But before it
//! changes anything, a restore has put every file that it will replace somewhere on disk.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags};
use serde::{Deserialize, Serialize};

use crate::root::{Root, at};
use crate::rules::OWN_FOLDER;
use crate::scratch::{self, JOURNAL, Scratch};
use crate::stamp::Time;

const FORMAT: u32 = 1;

/// What stood at each path before the restore. A folder comes before what it holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct Journal {
    format: u32,
    entries: Vec<(OsString, Prior)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Prior {
    Absent,
    Folder {
        mode: u32,
    },
    Symlink {
        target: OsString,
    },
    /// With no `backup`, the restore touches only the mode and time.
    File {
        inode: u64,
        mode: u32,
        modified: Time,
        backup: Option<OsString>,
    },
}

/// A fresh folder for what a restore replaces or removes, made on first use.
pub(crate) struct SetAside<'a> {
    root: &'a Root,
    pub(crate) folder: Option<PathBuf>,
}

/// Reverses the restores that dead processes left half done, and says what it did.
pub(crate) fn recover(root: &Root) -> Vec<String> {
    let mut notes = Vec::new();
    for (folder, _lock) in Scratch::abandoned(root) {
        if scratch::has_journal(root, &folder) {
            // Someone may have worked on the half-restored files since.
            let mut aside = SetAside::new(root);
            let outcome = Journal::read(root, &folder)
                .and_then(|found| found.reverse(root, Some(&mut aside)));
            if let Err(error) = outcome {
                notes.push(format!(
                    "A restore of files was interrupted and could not be reversed ({error}). \
                     What it replaced is in {OWN_FOLDER}/set-aside/ and {}/.",
                    folder.display()
                ));
                continue;
            }
            let place = aside.folder.map_or_else(String::new, |folder| {
                format!(" What stood in their place is in {}/.", folder.display())
            });
            notes.push(format!(
                "A restore of files was interrupted, and has been reversed: \
                 the files are as they were before it.{place}"
            ));
        }
        scratch::clear(root, &folder);
    }
    notes
}

impl Journal {
    pub(crate) fn new() -> Self {
        Self { format: FORMAT, entries: Vec::new() }
    }

    pub(crate) fn push(&mut self, path: &Path, prior: Prior) {
        let index = self.entries.partition_point(|(other, _)| Path::new(other) < path);
        self.entries.insert(index, (path.into(), prior));
    }

    pub(crate) fn write(&self, root: &Root, scratch: &Path) -> io::Result<()> {
        let draft = scratch.join("journal.draft");
        let mut file = root.open(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        root.rename(&draft, &scratch.join(JOURNAL))
    }

    pub(crate) fn discard(root: &Root, scratch: &Path) -> io::Result<()> {
        root.remove(&scratch.join(JOURNAL))
    }

    /// Can itself be interrupted and run again.
    pub(crate) fn reverse(&self, root: &Root, mut aside: Option<&mut SetAside>) -> io::Result<()> {
        let entries = || self.entries.iter().map(|(path, prior)| (Path::new(path), prior));
        for (path, _) in entries() {
            if let Some(found) = root.stamp(path).ok().filter(|at| at.kind == FileType::Directory) {
                root.set_mode(path, found.mode | 0o700).map_err(at(path))?;
            }
        }
        for (path, prior) in entries().rev() {
            make_way(root, path, prior, aside.as_deref_mut()).map_err(at(path))?;
        }
        for (path, prior) in entries() {
            put_back(root, path, prior).map_err(at(path))?;
        }
        for (path, prior) in entries().rev() {
            if let Prior::Folder { mode } = prior {
                root.set_mode(path, *mode).map_err(at(path))?;
            }
        }
        Ok(())
    }

    fn read(root: &Root, scratch: &Path) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let mut text = Vec::new();
        root.open(&scratch.join(JOURNAL), OFlags::RDONLY)?.take(1 << 30).read_to_end(&mut text)?;
        if serde_json::from_slice::<Header>(&text)?.format != FORMAT {
            return Err(io::Error::other("its journal was written by a later release"));
        }
        let journal: Self = serde_json::from_slice(&text)?;
        // Nothing is moved unless everything can be put back.
        for (_, prior) in &journal.entries {
            if let Prior::File { backup: Some(backup), .. } = prior {
                root.stamp(backup.as_ref()).map_err(at(backup.as_ref()))?;
            }
        }
        Ok(journal)
    }
}

impl<'a> SetAside<'a> {
    pub(crate) fn new(root: &'a Root) -> Self {
        Self { root, folder: None }
    }

    /// Where to put what stands at `path`. The folders on the way exist.
    pub(crate) fn place_for(&mut self, path: &Path) -> io::Result<PathBuf> {
        let folder = match &self.folder {
            Some(folder) => folder,
            None => self.folder.insert(self.make_folder()?),
        };
        let place = folder.join(path);
        self.root.make_folders(place.parent().unwrap_or(folder))?;
        Ok(place)
    }

    fn make_folder(&self) -> io::Result<PathBuf> {
        let home = Path::new(OWN_FOLDER).join("set-aside");
        self.root.make_folders(&home).map_err(at(&home))?;
        let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S").to_string();
        let mut folder = home.join(&time);
        for attempt in 2.. {
            match self.root.make_folder(&folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    folder = home.join(format!("{time}-{attempt}"));
                }
                outcome => return outcome.map(|()| folder),
            }
        }
        Ok(folder)
    }
}

/// Clears `path` of anything but the very folder or file that stood there.
fn make_way(
    root: &Root,
    path: &Path,
    prior: &Prior,
    aside: Option<&mut SetAside>,
) -> io::Result<()> {
    let Ok(found) = root.stamp(path) else { return Ok(()) };
    match (prior, found.kind, aside) {
        (Prior::Folder { .. }, FileType::Directory, _) => Ok(()),
        (Prior::File { backup: None, .. }, ..) => Ok(()),
        (Prior::File { inode, .. }, FileType::RegularFile, aside) if *inode == found.inode.1 => {
            aside.map_or(Ok(()), |aside| root.copy(path, &aside.place_for(path)?))
        }
        (Prior::Absent, FileType::Directory, _) => match root.remove(path) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            other => other,
        },
        (_, FileType::Directory, _) | (.., None) => root.remove(path),
        (_, FileType::RegularFile, Some(aside)) if found.links > 1 => {
            root.copy(path, &aside.place_for(path)?)?;
            root.remove(path)
        }
        (.., Some(aside)) => root.rename(path, &aside.place_for(path)?),
    }
}

fn put_back(root: &Root, path: &Path, prior: &Prior) -> io::Result<()> {
    match prior {
        Prior::Absent => Ok(()),
        Prior::Folder { .. } => root.make_folders(path),
        Prior::Symlink { target } => root.symlink(target.as_ref(), path),
        Prior::File { inode, mode, modified, backup } => {
            let found = root.stamp(path).ok();
            match (backup.as_ref().map(Path::new), found) {
                (None, Some(found)) if found.inode.1 == *inode => {}
                (None, _) => return Ok(()),
                (Some(backup), None) => root.link_or_copy(backup, path)?,
                (Some(backup), Some(found)) if root.stamp(backup)?.inode == found.inode => {}
                (Some(backup), Some(_)) => {
                    let mut target = root.force_open(path, OFlags::WRONLY)?;
                    let size =
                        io::copy(&mut root.force_open(backup, OFlags::RDONLY)?, &mut target)?;
                    target.set_len(size)?;
                }
            }
            root.set_attributes(path, *mode, *modified)
        }
    }
}
