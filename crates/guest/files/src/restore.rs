//! Carries out a plan: backs up, writes the journal, sets aside, and only then changes the tree.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::process::{Flock, FlockType, fcntl_getlk};
use takeback_shared::set_aside::Original;
use takeback_wire::Unavailable;

use crate::journal::{Journal, Prior};
use crate::report::SpaceNeeded;
use crate::root::{Root, at};
use crate::rules::is_cache;
use crate::scratch::Pin;
use crate::stamp::Inode;
use crate::state::{Name, State, Version};
use crate::timeline::Delta;
use crate::tracker::{Node, Tracker};

pub(crate) type Moves = BTreeMap<Name, Delta>;

/// For an entry in the journal, or in a folder.
const BYTES_PER_PATH: u64 = 512;
/// For takeback's own folders.
const SPARE_BYTES: u64 = 32 << 10;

/// Returns the folder of what was set aside, if anything was.
pub(crate) fn apply(
    tracker: &mut Tracker,
    moves: &Moves,
    pins: &[Arc<Pin>],
) -> Result<Option<PathBuf>, Unavailable> {
    if moves.is_empty() {
        return Ok(None);
    }
    let root = tracker.root.clone();
    let mut restore = Restore::new(&root);
    let set_aside = restore.prepare(tracker, moves, pins).inspect_err(|_| restore.abandon())?;
    let outcome = restore.steps.iter().try_for_each(|step| step.run(&root));
    let reversal = outcome.as_ref().err().map(|error| (error, restore.journal.reverse(&root)));
    let discarded = Journal::discard(&root, &restore.scratch);
    if let Some((error, Err(reversal))) = reversal {
        let (error, reversal) = (error.to_string(), reversal.to_string());
        return Err(Unavailable::HalfRestored { error, reversal, set_aside });
    }
    discarded?;
    restore.remove_temporaries();
    Ok(outcome.map(|()| set_aside)?)
}

/// Sets aside versions that only the history has, and returns their names and their folder. Further
/// versions of one file, which must follow the first, are numbered.
pub(crate) fn set_aside_versions(
    tracker: &mut Tracker,
    versions: &[(Name, Arc<Version>)],
) -> io::Result<Option<(Vec<PathBuf>, PathBuf)>> {
    if versions.is_empty() {
        return Ok(None);
    }
    let mut named = Vec::new();
    for of_one_file in versions.chunk_by(|one, other| one.0 == other.0) {
        for (age, (name, version)) in of_one_file.iter().enumerate() {
            let mut name = name.as_os_str().to_owned();
            if age > 0 {
                name.push(format!(".~{age}~"));
            }
            named.push((PathBuf::from(name), version));
        }
    }
    let keep = tracker.set_aside.clone();
    let folder = keep(&mut named.iter().map(|(name, version)| {
        let place = tracker.scratch.fresh_name()?;
        let mut file = tracker.root.create(&place)?;
        tracker.root.remove(&place)?;
        version.content.write_to(&file).map_err(at(name))?;
        io::Seek::rewind(&mut file)?;
        Ok((name.clone(), Original::File(file)))
    }))?;
    Ok(Some((named.into_iter().map(|(name, _)| name).collect(), folder)))
}

/// What `apply` would take, at most. Nothing is freed before the end.
pub(crate) fn space_needed(tracker: &Tracker, moves: &Moves, pins: &[Arc<Pin>]) -> SpaceNeeded {
    if moves.is_empty() {
        return SpaceNeeded::default();
    }
    let files = wanted_files(tracker, moves, pins);
    let written = files.iter().filter(|file| file.needs_writing).map(|file| {
        let node = file.source.as_ref().and_then(|(inode, _)| tracker.nodes.get(inode));
        file.version.size.max(node.map_or(0, |node| node.stamp.size))
    });
    let reused = reused_inodes(&files);
    let lost = moves.values().filter(|delta| is_lost(delta, &reused));
    let mut sizes: Vec<_> =
        lost.filter_map(|delta| Some((delta.now.file()?.size, &delta.name))).collect();
    sizes.sort_unstable_by(|one, other| other.cmp(one));
    SpaceNeeded {
        in_workspace: SPARE_BYTES + BYTES_PER_PATH * moves.len() as u64 + written.sum::<u64>(),
        set_aside: sizes.iter().map(|(size, _)| size + BYTES_PER_PATH).sum(),
        largest: sizes.iter().take(3).map(|(size, name)| (*size, name.to_path_buf())).collect(),
    }
}

/// Whether another process holds a lock of the kind that SQLite and DuckDB use.
pub(crate) fn is_locked(root: &Root, path: &Path) -> bool {
    root.open(path, OFlags::RDONLY).is_ok_and(|file| {
        matches!(fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)), Ok(Some(_)))
    })
}

struct Restore<'a> {
    root: &'a Root,
    scratch: PathBuf,
    journal: Journal,
    /// Folders that were given their owner's permissions for the work, with their modes.
    opened: Vec<(Name, u32)>,
    temporaries: Vec<PathBuf>,
    steps: Vec<Step>,
}

/// A file to bring back, under all of its names.
struct Wanted<'a> {
    version: &'a Arc<Version>,
    names: Vec<&'a Name>,
    /// The inode to use, and a path that leads to it now.
    source: Option<(Inode, PathBuf)>,
    needs_writing: bool,
}

enum Step {
    Remove(Name),
    MakeFolder(Name),
    Symlink(Name, Arc<Path>),
    Create(Name),
    Link(Name, PathBuf),
    Write(Name, Arc<Version>),
    SetAttributes(Name, Arc<Version>),
    SetMode(Name, u32),
}

impl<'a> Restore<'a> {
    fn new(root: &'a Root) -> Self {
        Self {
            root,
            scratch: PathBuf::new(),
            journal: Journal::new(),
            opened: Vec::new(),
            temporaries: Vec::new(),
            steps: Vec::new(),
        }
    }

    /// Returns the folder of what was set aside.
    fn prepare(
        &mut self,
        tracker: &mut Tracker,
        moves: &Moves,
        pins: &[Arc<Pin>],
    ) -> io::Result<Option<PathBuf>> {
        self.scratch = tracker.scratch.folder().map_err(at(Path::new(".takeback")))?.to_owned();
        self.open_folders(tracker, moves)?;
        let files = wanted_files(tracker, moves, pins);
        let mut staying = HashSet::new();
        let reused = reused_inodes(&files);
        for file in &files {
            if let Some((inode, _)) = file.source {
                staying
                    .extend(file.names.iter().filter(|name| inode_at(moves, name) == Some(inode)));
            }
        }
        for (name, delta) in moves {
            let prior = self.back_up(tracker, delta, staying.contains(&name), &reused);
            self.journal.push(name, prior.map_err(at(name))?);
        }
        for (name, delta) in moves.iter().rev() {
            let stays = staying.contains(&name) || delta.now.is_folder() && delta.then.is_folder();
            if !stays && delta.now != State::Absent {
                self.steps.push(Step::Remove(name.clone()));
            }
        }
        for (name, Delta { now, then, .. }) in moves {
            match then {
                State::Folder { .. } if !now.is_folder() => {
                    self.steps.push(Step::MakeFolder(name.clone()));
                }
                State::Symlink(to) => self.steps.push(Step::Symlink(name.clone(), to.clone())),
                _ => {}
            }
        }
        for file in &files {
            self.add_file_steps(tracker, file, &staying).map_err(at(file.names[0]))?;
        }
        let mut modes: BTreeMap<&Name, u32> = BTreeMap::new();
        modes.extend(self.opened.iter().map(|(name, mode)| (name, *mode)));
        for (name, delta) in moves {
            match delta.then {
                State::Folder { mode } => modes.insert(name, mode),
                _ => modes.remove(name),
            };
        }
        self.steps
            .extend(modes.iter().rev().map(|(&name, &mode)| Step::SetMode(name.clone(), mode)));
        self.journal.write(self.root, &self.scratch)?;
        let lost = moves.values().filter(|delta| is_lost(delta, &reused));
        self.root.set_aside(&lost.map(|delta| &*delta.name).collect::<Vec<_>>(), &tracker.set_aside)
    }

    fn open_folders(&mut self, tracker: &Tracker, moves: &Moves) -> io::Result<()> {
        let folders: BTreeSet<&Path> = moves.keys().flat_map(|name| name.ancestors()).collect();
        for folder in folders {
            if let State::Folder { mode } = *tracker.timeline.get(folder)
                && mode & 0o700 != 0o700
            {
                self.root.set_mode(folder, mode | 0o700).map_err(at(folder))?;
                self.opened.push((folder.into(), mode));
                if !moves.contains_key(folder) {
                    self.journal.push(folder, Prior::Folder { mode });
                }
            }
        }
        Ok(())
    }

    fn back_up(
        &mut self,
        tracker: &mut Tracker,
        Delta { name, now, .. }: &Delta,
        stays: bool,
        reused: &HashMap<Inode, bool>,
    ) -> io::Result<Prior> {
        let file = match now {
            State::Absent | State::Untracked => return Ok(Prior::Absent),
            State::Folder { mode } => return Ok(Prior::Folder { mode: *mode }),
            State::Symlink(target) => {
                return Ok(Prior::Symlink { target: target.as_os_str().into() });
            }
            State::File(file) => file,
        };
        let is_written = reused.get(&file.inode).copied();
        let backup = if stays && is_written == Some(false) {
            None
        } else {
            let place = self.temporary(tracker)?;
            if is_written == Some(true) {
                self.root.copy(name, &place)?;
            } else {
                self.root.link_or_copy(name, &place)?;
            }
            Some(place.into())
        };
        Ok(Prior::File { inode: file.inode.1, mode: file.mode, modified: file.modified, backup })
    }

    fn add_file_steps(
        &mut self,
        tracker: &mut Tracker,
        file: &Wanted,
        staying: &HashSet<&&Name>,
    ) -> io::Result<()> {
        let first =
            *file.names.iter().find(|name| staying.contains(name)).unwrap_or(&file.names[0]);
        match &file.source {
            None => self.steps.push(Step::Create(first.clone())),
            Some(_) if staying.contains(&first) => {}
            Some((_, path)) => {
                // Its present name may be gone by the time that it is needed.
                let carrier = self.temporary(tracker)?;
                self.root.link_or_copy(path, &carrier)?;
                self.steps.push(Step::Link(first.clone(), carrier));
            }
        }
        if file.needs_writing {
            self.steps.push(Step::Write(first.clone(), file.version.clone()));
        }
        self.steps.push(Step::SetAttributes(first.clone(), file.version.clone()));
        for &name in file.names.iter().filter(|&name| *name != first && !staying.contains(name)) {
            self.steps.push(Step::Link(name.clone(), first.to_path_buf()));
        }
        Ok(())
    }

    fn temporary(&mut self, tracker: &mut Tracker) -> io::Result<PathBuf> {
        let path = tracker.scratch.fresh_name()?;
        self.temporaries.push(path.clone());
        Ok(path)
    }

    fn remove_temporaries(&self) {
        for path in &self.temporaries {
            let _ = self.root.remove(path);
        }
    }

    /// Clears up after `prepare` failed.
    fn abandon(&self) {
        if !self.scratch.as_os_str().is_empty() {
            let _ = Journal::discard(self.root, &self.scratch);
        }
        self.remove_temporaries();
        for (name, mode) in self.opened.iter().rev() {
            let _ = self.root.set_mode(name, *mode);
        }
    }
}

impl Step {
    fn run(&self, root: &Root) -> io::Result<()> {
        let (name, outcome) = match self {
            Self::Remove(name) => (name, root.remove(name)),
            Self::MakeFolder(name) => (name, root.make_folder(name)),
            Self::Symlink(name, target) => (name, root.symlink(target, name)),
            Self::Create(name) => (name, root.create(name).map(drop)),
            Self::Link(name, from) => (name, root.link_or_copy(from, name)),
            Self::Write(name, version) => {
                let file = root.force_open(name, OFlags::RDWR);
                (name, file.and_then(|file| version.content.write_to(&file)))
            }
            // The time too: a process that wakes judges its open files by size and time.
            Self::SetAttributes(name, version) => {
                (name, root.set_attributes(name, version.mode, version.modified))
            }
            Self::SetMode(name, mode) => (name, root.set_mode(name, *mode)),
        };
        outcome.map_err(at(name))
    }
}

/// Groups hard links, and finds each file an inode: its own if that still exists, so that open
/// handles stay good, or else the one that has its name now.
fn wanted_files<'a>(tracker: &Tracker, moves: &'a Moves, pins: &[Arc<Pin>]) -> Vec<Wanted<'a>> {
    let mut groups = BTreeMap::new();
    for (name, version) in moves.iter().filter_map(|(name, delta)| Some((name, delta.then.file()?)))
    {
        let key = (version.inode, version.content.identity(), version.mode);
        let new = || Wanted { version, names: Vec::new(), source: None, needs_writing: true };
        groups.entry(key).or_insert_with(new).names.push(name);
    }
    let mut files: Vec<Wanted> = groups.into_values().collect();
    let is_ours = |node: &Node| node.names.iter().all(|name| moves.contains_key(name));
    let mut taken = HashSet::new();
    for file in &mut files {
        let inode = file.version.inode;
        let path = match tracker.nodes.get(&inode) {
            Some(node) if is_ours(node) || node.version == *file.version => Some(&*node.names[0]),
            Some(_) => None,
            None => {
                pins.iter().find(|pin| pin.inode == inode && pin.is_intact()).map(|pin| &*pin.path)
            }
        };
        file.source = path.filter(|_| taken.insert(inode)).map(|path| (inode, path.to_owned()));
    }
    for file in &mut files {
        if file.source.is_none()
            && let Some(node) = inode_at(moves, file.names[0]).and_then(|at| tracker.nodes.get(&at))
            // Writing must not reach a link outside the workspace.
            && node.stamp.links == node.names.len() as u64
            && is_ours(node)
            && taken.insert(node.stamp.inode)
        {
            file.source = Some((node.stamp.inode, file.names[0].to_path_buf()));
        }
        let node = file.source.as_ref().and_then(|(inode, _)| tracker.nodes.get(inode));
        file.needs_writing =
            node.is_none_or(|node| !node.version.content.has_bytes_of(&file.version.content));
    }
    files
}

/// The inodes that the restore keeps, and whether it writes to each.
fn reused_inodes(files: &[Wanted]) -> HashMap<Inode, bool> {
    files.iter().filter_map(|file| Some((file.source.as_ref()?.0, file.needs_writing))).collect()
}

/// Whether what stands at the path now would be gone after the restore, and is worth keeping.
fn is_lost(Delta { name, now, then, .. }: &Delta, reused: &HashMap<Inode, bool>) -> bool {
    let survives = match now {
        State::Symlink(_) => false,
        State::File(file) => {
            reused.get(&file.inode) == Some(&false)
                || then.file().is_some_and(|then| then.content.has_bytes_of(&file.content))
        }
        _ => true,
    };
    !survives && !is_cache(name)
}

fn inode_at(moves: &Moves, name: &Path) -> Option<Inode> {
    Some(moves.get(name)?.now.file()?.inode)
}

#[cfg(test)]
mod tests;
