//! The record that lets a restore be reversed, at once if it fails or at the next start.
//!
//! The store dies with its process, so an interrupted restore cannot be finished. But before it
//! changes anything, a restore has put every file that it will replace somewhere on disk.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags};
use serde::{Deserialize, Serialize};
use takeback_shared::set_aside::same_bytes;
use takeback_wire::FileNote;

use crate::options::SetAside;
use crate::root::{Root, at};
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

/// Reverses the restores that dead processes left half done, and says what it did.
pub(crate) fn recover(root: &Root, set_aside: &SetAside) -> Vec<FileNote> {
    let mut notes = Vec::new();
    for (folder, _lock) in Scratch::abandoned(root) {
        if scratch::has_journal(root, &folder) {
            let reversed = Journal::read(root, &folder).and_then(|journal| {
                // Someone may have worked on the half-restored files since.
                let kept = root.set_aside(&journal.displaced(root), set_aside)?;
                journal.reverse(root).map(|()| kept)
            });
            match reversed {
                Ok(set_aside) => notes.push(FileNote::Reversed { set_aside }),
                Err(error) => {
                    notes.push(FileNote::NotReversed { error: error.to_string(), folder });
                    continue;
                }
            }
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

    /// A journal that has its name is whole, and so are its backups, even after a loss of power.
    pub(crate) fn write(&self, root: &Root, scratch: &Path) -> io::Result<()> {
        let draft = scratch.join("journal.draft");
        let mut file = root.open(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        root.flush(&[draft.clone()].into_iter().chain(self.backups()).collect::<Vec<_>>())?;
        root.rename(&draft, &scratch.join(JOURNAL))?;
        root.flush(&scratch.ancestors().map(Path::to_owned).collect::<Vec<_>>())
    }

    pub(crate) fn discard(root: &Root, scratch: &Path) -> io::Result<()> {
        root.remove(&scratch.join(JOURNAL))
    }

    /// Can itself be interrupted and run again.
    pub(crate) fn reverse(&self, root: &Root) -> io::Result<()> {
        let entries = || self.entries.iter().map(|(path, prior)| (Path::new(path), prior));
        for (path, _) in entries() {
            if let Some(found) = root.stamp(path).ok().filter(|at| at.kind == FileType::Directory) {
                root.set_mode(path, found.mode | 0o700).map_err(at(path))?;
            }
        }
        for (path, prior) in entries().rev() {
            make_way(root, path, prior).map_err(at(path))?;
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

    /// The files and symlinks whose present contents a reversal would destroy.
    fn displaced(&self, root: &Root) -> Vec<&Path> {
        let open = |path: &Path| root.force_open(path, OFlags::RDONLY);
        let is_lost = |path: &Path, prior: &Prior| match (root.stamp(path).map(|at| at.kind), prior)
        {
            (_, Prior::File { backup: None, .. }) => false,
            (Ok(FileType::RegularFile), Prior::File { backup: Some(backup), .. }) => {
                !open(path).and_then(|now| same_bytes(now, open(backup.as_ref())?)).unwrap_or(false)
            }
            (Ok(FileType::Symlink), Prior::Symlink { target }) => {
                !root.read_link(path).is_ok_and(|now| now.as_os_str() == target)
            }
            (kind, _) => matches!(kind, Ok(FileType::RegularFile | FileType::Symlink)),
        };
        let lost = self.entries.iter().filter(|(path, prior)| is_lost(path.as_ref(), prior));
        lost.map(|(path, _)| Path::new(path)).collect()
    }

    fn backups(&self) -> impl Iterator<Item = PathBuf> {
        self.entries.iter().filter_map(|(_, prior)| match prior {
            Prior::File { backup, .. } => backup.as_ref().map(PathBuf::from),
            _ => None,
        })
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
        for backup in journal.backups() {
            root.stamp(&backup).map_err(at(&backup))?;
        }
        Ok(journal)
    }
}

/// Clears `path` of anything but the very folder or file that stood there.
fn make_way(root: &Root, path: &Path, prior: &Prior) -> io::Result<()> {
    let Ok(found) = root.stamp(path) else { return Ok(()) };
    match (prior, found.kind) {
        (Prior::Folder { .. }, FileType::Directory) | (Prior::File { backup: None, .. }, _) => {
            Ok(())
        }
        (Prior::File { inode, .. }, FileType::RegularFile) if *inode == found.inode.1 => Ok(()),
        (Prior::Absent, FileType::Directory) => match root.remove(path) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            other => other,
        },
        _ => root.remove(path),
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
