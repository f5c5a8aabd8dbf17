//! Reads a folder into an [`Archive`], while others may be writing to it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags};

use super::contents::{self, Cache, Origin, Outcome, PieceSink, Source};
use super::past::Cut;
use super::{Archive, Kind, RawPath, mount_points};
use crate::holders::mapped_for_writing;
use crate::root::{Root, is_missing, list, read_link_in, stamp_in};
use crate::stamp::{Inode, Stamp};
use crate::state::State;
use crate::tracker::FileSystem;
use crate::{rules, scratch};

/// A file that changed while it was read comes from the history in the next pass.
const MAX_PASSES: usize = 3;

pub struct Packed {
    pub archive: Archive,
    pub unreadable: Vec<PathBuf>,
}

/// With a `cut`, whatever the folder's history covers is packed as it was then. `processes` lists
/// those that may have files mapped. Sockets, devices and mounts are passed over.
pub fn pack(
    folder: &Path,
    cut: Option<&Cut>,
    processes: &dyn Fn() -> Vec<i32>,
    cache: &mut Cache,
    sink: &mut dyn PieceSink,
) -> io::Result<Packed> {
    let root = Root::new(folder)?;
    let mut passes_left = if cut.is_some() { MAX_PASSES } else { 1 };
    loop {
        let (mut found, mut unreadable) = walk(&root, processes);
        // Only now, so that the history has heard of any change that the walk saw.
        for (name, state) in cut.map(Cut::states).unwrap_or_default() {
            rewind(&mut found, &name, state);
        }
        let (entries, sources) = arrange(found);
        let (pieces, outcomes) = contents::write(&root, &sources, cache, sink)?;
        passes_left -= 1;
        let has_changed =
            |outcome: &Outcome| matches!(outcome, Outcome::Changed(_) | Outcome::Gone);
        if passes_left == 0 || !outcomes.iter().any(has_changed) {
            let entries = amend(entries, outcomes, &mut unreadable);
            return Ok(Packed { archive: Archive { entries, pieces }, unreadable });
        }
    }
}

enum Found {
    /// With its inode, if it has other names.
    File(Kind, Option<Inode>, Origin),
    Other(Kind),
}

fn walk(root: &Root, processes: &dyn Fn() -> Vec<i32>) -> (BTreeMap<PathBuf, Found>, Vec<PathBuf>) {
    let (mounts, clock) = (mount_points(&root.path), FileSystem::of(root));
    // A mapped page that is already dirty takes writes without a trace.
    let mapped = mapped_for_writing(root, &processes());
    let (mut found, mut unreadable) = (BTreeMap::new(), Vec::new());
    let mut folders = vec![PathBuf::new()];
    while let Some(parent) = folders.pop() {
        let opened = root.open(&parent, OFlags::DIRECTORY);
        let (leaves, folder) = match opened.and_then(|folder| Ok((list(&folder)?, folder))) {
            Ok(listed) => listed,
            Err(error) => {
                unreadable.extend((!is_missing(&error)).then_some(parent));
                continue;
            }
        };
        for leaf in leaves {
            let path = parent.join(&leaf);
            if mounts.contains(&path) || rules::is_temporary(&path) || path == scratch::home() {
                continue;
            }
            let stamp = match stamp_in(&folder, &leaf) {
                Ok(stamp) => stamp,
                Err(error) => {
                    unreadable.extend((!is_missing(&error)).then_some(path));
                    continue;
                }
            };
            let Stamp { mode, size, modified, inode, .. } = stamp;
            let entry = match stamp.kind {
                FileType::RegularFile => {
                    let is_settled = clock.has_moved_on(stamp.changed) && !mapped.contains(&inode);
                    let shared = (stamp.links > 1).then_some(inode);
                    let origin = Origin::Disk { stamp, is_settled };
                    Found::File(Kind::File { mode, size, modified }, shared, origin)
                }
                FileType::Directory => {
                    folders.push(path.clone());
                    Found::Other(Kind::Folder { mode })
                }
                FileType::Symlink => match read_link_in(&folder, &leaf) {
                    Ok(target) => Found::Other(Kind::Symlink(RawPath::new(&target))),
                    Err(_) => continue,
                },
                FileType::Fifo => Found::Other(Kind::Pipe { mode }),
                _ => continue,
            };
            found.insert(path, entry);
        }
    }
    (found, unreadable)
}

/// Where the history has no copy, what is on the disk stays.
fn rewind(found: &mut BTreeMap<PathBuf, Found>, path: &Path, state: State) {
    let entry = match state {
        State::Absent => return drop(found.remove(path)),
        State::Untracked => return,
        State::Folder { mode } => Found::Other(Kind::Folder { mode }),
        State::Symlink(target) => Found::Other(Kind::Symlink(RawPath::new(&target))),
        State::File(file) => {
            let Ok(chunks) = file.content.chunks() else { return };
            let kind = Kind::File { mode: file.mode, size: file.size, modified: file.modified };
            Found::File(kind, None, Origin::History(chunks))
        }
    };
    found.insert(path.to_owned(), entry);
}

/// There is a source for each entry that is a `Kind::File`.
fn arrange(found: BTreeMap<PathBuf, Found>) -> (Vec<(RawPath, Kind)>, Vec<Source>) {
    let (mut entries, mut sources) = (Vec::new(), Vec::new());
    let mut folders = HashSet::from([PathBuf::new()]);
    let mut first_names: HashMap<Inode, PathBuf> = HashMap::new();
    for (path, entry) in found {
        if !path.parent().is_some_and(|parent| folders.contains(parent)) {
            continue;
        }
        let kind = match entry {
            Found::File(_, Some(inode), _) if first_names.contains_key(&inode) => {
                Kind::HardLink(RawPath::new(&first_names[&inode]))
            }
            Found::File(kind, shared, origin) => {
                first_names.extend(shared.map(|inode| (inode, path.clone())));
                if let Kind::File { size, .. } = kind {
                    sources.push(Source { path: path.clone(), size, origin });
                }
                kind
            }
            Found::Other(kind) => kind,
        };
        if let Kind::Folder { .. } = kind {
            folders.insert(path.clone());
        }
        entries.push((RawPath::new(&path), kind));
    }
    (entries, sources)
}

/// Makes the entries say what the pieces really hold.
fn amend(
    mut entries: Vec<(RawPath, Kind)>,
    outcomes: Vec<Outcome>,
    unreadable: &mut Vec<PathBuf>,
) -> Vec<(RawPath, Kind)> {
    let (mut outcomes, mut dropped) = (outcomes.into_iter(), HashSet::new());
    entries.retain_mut(|(path, kind)| match kind {
        Kind::HardLink(first) => !dropped.contains(first.as_path()),
        Kind::File { size, .. } => match outcomes.next() {
            Some(Outcome::Whole) => true,
            Some(Outcome::Changed(length)) => {
                *size = length;
                true
            }
            other => {
                let path = path.as_path().to_owned();
                unreadable.extend((other == Some(Outcome::Unreadable)).then(|| path.clone()));
                dropped.insert(path);
                false
            }
        },
        _ => true,
    });
    entries
}
