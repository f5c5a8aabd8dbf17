//! Writes an [`Archive`] into a folder that nobody else is writing to.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::{self, FileType, Mode, Timespec, Timestamps};

use super::contents::{NextPiece, Reader};
use super::{Archive, Kind, mount_points};
use crate::root::{Root, at};

/// What becomes of a file that is there already. Folders are merged, and mounts are left alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Keep,
    Replace,
}

pub fn unpack(
    folder: &Path,
    archive: &Archive,
    existing: Existing,
    next: NextPiece,
) -> io::Result<()> {
    let root = Root::new(folder)?;
    let (mounts, mut passed_over) = (mount_points(&root.path), HashSet::new());
    let (mut contents, mut modes) = (Reader::new(&archive.pieces, next), Vec::new());
    for (path, kind) in &archive.entries {
        let path = path.as_path();
        let is_barred = mounts.contains(path)
            || path.parent().is_some_and(|parent| passed_over.contains(parent))
            || matches!(kind, Kind::HardLink(first) if passed_over.contains(first.as_path()));
        let made = if is_barred { Made::Nothing } else { place(&root, path, kind, existing)? };
        match (made, kind) {
            (Made::File(file), &Kind::File { mode, size, modified: (tv_sec, tv_nsec) }) => {
                contents.copy(size, Some(&file)).map_err(at(path))?;
                // A process that wakes judges its open files by size and time.
                let time = Timespec { tv_sec, tv_nsec };
                fs::futimens(&file, &Timestamps { last_access: time, last_modification: time })?;
                fs::fchmod(&file, Mode::from(mode))?;
            }
            (Made::Nothing, _) => {
                passed_over.insert(path);
                if let Kind::File { size, .. } = kind {
                    contents.copy(*size, None)?;
                }
            }
            (Made::Other, Kind::Folder { mode } | Kind::Pipe { mode }) => modes.push((path, *mode)),
            _ => {}
        }
    }
    // Last, as a folder's mode may forbid writing in it.
    modes.into_iter().rev().try_for_each(|(path, mode)| root.set_mode(path, mode).map_err(at(path)))
}

enum Made {
    /// It is still empty.
    File(File),
    Other,
    /// The folder was there already.
    Merged,
    Nothing,
}

fn place(root: &Root, path: &Path, kind: &Kind, existing: Existing) -> io::Result<Made> {
    let made = match make(root, path, kind) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            match (root.stamp(path)?.kind, kind) {
                (FileType::Directory, Kind::Folder { .. }) => Ok(Made::Merged),
                (found, _) if found == FileType::Directory || existing == Existing::Keep => {
                    Ok(Made::Nothing)
                }
                _ => root.remove(path).and_then(|()| make(root, path, kind)),
            }
        }
        made => made,
    };
    made.map_err(at(path))
}

fn make(root: &Root, path: &Path, kind: &Kind) -> io::Result<Made> {
    match kind {
        Kind::File { .. } => return root.create(path).map(Made::File),
        Kind::Folder { .. } => root.make_folder(path)?,
        Kind::HardLink(first) => root.link_or_copy(first.as_path(), path)?,
        Kind::Symlink(target) => root.symlink(target.as_path(), path)?,
        Kind::Pipe { .. } => {
            let (folder, name) = root.parent(path)?;
            fs::mknodat(folder, name, FileType::Fifo, Mode::from(0o600), 0)?;
        }
    }
    Ok(Made::Other)
}
