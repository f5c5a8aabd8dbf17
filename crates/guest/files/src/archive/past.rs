//! Carries a folder's history to another sandbox, so that its points can still be restored there.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use takeback_wire::{Digest, Gap};

use super::RawPath;
use super::contents::{self, Cache, NextPiece, Origin, PieceSink, Reader, Source};
use crate::Branch;
use crate::history::History;
use crate::point::Point;
use crate::stamp::{Inode, Time};
use crate::state::{Name, State, Version};
use crate::store::Content;
use crate::timeline::{Author, Edit, Tick, Timeline, condense};
use crate::tracker::Tracker;

/// No file system has this device, so a file from the past is never taken for one that exists.
const PAST_DEVICE: u64 = u64::MAX;
const MAX_TICK: Tick = 1 << 62;

/// The moment that a save holds. It leaves out what was written later, and what a branch has
/// written since its own point.
#[derive(Clone)]
pub struct Cut {
    pub history: History,
    pub point: Point,
    pub branches: Vec<(Branch, Point)>,
}

/// The changes that led from some points to a [`Cut`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Past {
    tick: Tick,
    paths: Vec<PathHistory>,
    /// The contents of each `before` that is kept, one after another.
    pieces: Vec<Option<Digest>>,
}

impl Cut {
    /// `points` are those to keep within reach. None if there is no history.
    pub fn past(
        &self,
        points: &[Point],
        cache: &mut Cache,
        sink: &mut dyn PieceSink,
    ) -> io::Result<Option<Past>> {
        let live: BTreeMap<Tick, ()> = points.iter().map(|point| (point.tick(), ())).collect();
        let Some(&oldest) = live.keys().next() else { return Ok(None) };
        let found = self.history.with_tracker(|Tracker { timeline, root, .. }| {
            let histories = timeline.changed_after(oldest).into_iter().map(|name| {
                let (edits, left) = self.split(timeline, name);
                (name.clone(), condense(edits.to_vec(), &live), left.clone())
            });
            (root.clone(), histories.collect::<Vec<_>>())
        });
        let Some((root, histories)) = found else { return Ok(None) };

        let (mut paths, mut sources, mut inodes) = (Vec::new(), Vec::new(), HashMap::new());
        for (name, edits, left) in histories.into_iter().filter(|(_, edits, _)| !edits.is_empty()) {
            let mut saved = Vec::new();
            for Edit { began, tick, first_author, author, before } in edits {
                // No restore goes back past a person's change.
                let file = before.file().filter(|_| author != Author::Outside);
                let kept = file.and_then(|file| Some((file.size, file.content.chunks().ok()?)));
                let before = Stood::new(&before, kept.is_some(), &mut inodes);
                sources.extend(kept.map(|(size, chunks)| Source {
                    path: name.to_path_buf(),
                    size,
                    origin: Origin::History(chunks),
                }));
                let authors = [first_author, author].map(Writer::from);
                saved.push(Change { ticks: [began, tick], authors, before });
            }
            let left = Stood::new(&left, false, &mut inodes);
            paths.push(PathHistory { path: RawPath::new(&name), changes: saved, left });
        }
        let (pieces, _) = contents::write(&root, &sources, cache, sink)?;
        Ok(Some(Past { tick: self.point.tick(), paths, pieces }))
    }

    /// What stood at each path that has changed since.
    pub(super) fn states(&self) -> Vec<(Name, State)> {
        let ticks = self.branches.iter().map(|(_, point)| point.tick());
        let oldest = ticks.fold(self.point.tick(), Tick::min);
        let states = self.history.with_tracker(|Tracker { timeline, .. }| {
            let names = timeline.changed_after(oldest).into_iter();
            names.map(|name| (name.clone(), self.split(timeline, name).1.clone())).collect()
        });
        states.unwrap_or_default()
    }

    /// The edits that come before the cut, and the state that they left.
    fn split<'a>(&self, timeline: &'a Timeline, name: &Name) -> (&'a [Edit], &'a State) {
        let is_later = |edit: &Edit| {
            let is_unfinished = |(branch, point): &(Branch, Point)| {
                edit.author == Author::Branch(*branch) && edit.tick > point.tick()
            };
            edit.tick > self.point.tick() || self.branches.iter().any(is_unfinished)
        };
        let edits = timeline.edits_after(name, 0);
        let count = edits.iter().rposition(|edit| !is_later(edit)).map_or(0, |last| last + 1);
        (&edits[..count], edits.get(count).map_or_else(|| timeline.get(name), |edit| &edit.before))
    }
}

impl Past {
    /// What [`Self::import`] will ask for, in order.
    pub fn wanted(&self) -> Vec<Digest> {
        self.pieces.iter().flatten().copied().collect()
    }

    pub fn is_valid(&self) -> bool {
        let is_in_order = |changes: &[Change]| {
            let ticks = changes.iter().flat_map(|change| change.ticks);
            [1].into_iter().chain(ticks).chain([self.tick]).is_sorted()
        };
        self.tick < MAX_TICK
            && self.paths.iter().all(|each| each.path.is_inside() && is_in_order(&each.changes))
    }

    /// Makes this the whole past of `history`, and returns a point for each of `ticks`. A path
    /// that is not as the save left it has been changed from outside. None if there is no history.
    pub fn import(
        &self,
        history: &History,
        ticks: &[Tick],
        next: NextPiece,
    ) -> io::Result<Option<Vec<Point>>> {
        history.wait_for_first_copy();
        let mut contents = Reader::new(&self.pieces, next);
        // They come first, or the changes would be pruned as soon as they were recorded.
        let points = ticks.iter().map(|&tick| history.point_at(tick.min(self.tick))).collect();
        let imported = history.with_tracker(|tracker| {
            tracker.timeline.forget_edits();
            tracker.tick = tracker.tick.max(self.tick + 1);
            self.paths.iter().try_for_each(|each| each.import(tracker, &mut contents))
        });
        imported.map(|imported| imported.map(|()| points)).transpose()
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct PathHistory {
    path: RawPath,
    changes: Vec<Change>,
    left: Stood,
}

/// An [`Edit`]. Each pair is for the first and the last of the changes that it stands for.
#[derive(Debug, Serialize, Deserialize)]
struct Change {
    ticks: [Tick; 2],
    authors: [Writer; 2],
    before: Stood,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Writer {
    Branch(Branch),
    Overlap,
    Outside,
}

/// A [`State`].
#[derive(Debug, Serialize, Deserialize)]
enum Stood {
    Absent,
    Folder { mode: u32 },
    Symlink(RawPath),
    File { inode: u64, mode: u32, size: u64, modified: Time, is_kept: bool },
    Untracked,
}

impl PathHistory {
    fn import(&self, tracker: &mut Tracker, contents: &mut Reader) -> io::Result<()> {
        let name: Name = self.path.as_path().into();
        let now = tracker.timeline.get(&name).clone();
        for Change { ticks: [began, tick], authors, before } in &self.changes {
            let content = match before {
                Stood::File { size, is_kept: true, .. } => keep(tracker, contents, *size, &now)?,
                _ => Content::new(Err(Gap::Dropped)),
            };
            let ([first_author, author], before) =
                (authors.map(Author::from), before.state(content));
            let edit = Edit { began: *began, tick: *tick, first_author, author, before };
            tracker.timeline.push(&name, edit);
        }
        if !self.left.matches(&now) {
            let left = self.left.state(Content::new(Err(Gap::Dropped)));
            tracker.timeline.record(&name, left, tracker.tick, Author::Outside);
        }
        Ok(())
    }
}

/// Moves the next `size` bytes into the store, where they share what they can with `now`.
fn keep(tracker: &mut Tracker, from: &mut Reader, size: u64, now: &State) -> io::Result<Content> {
    let place = tracker.scratch.fresh_name()?;
    let file = tracker.root.create(&place)?;
    tracker.root.remove(&place)?;
    from.copy(size, Some(&file))?;
    let (store, base) = (&tracker.store, now.file().and_then(|now| now.content.chunks().ok()));
    let has_room = |needed| store.used() + needed <= store.budget;
    Ok(Content::new(store.capture(&file, size, base.as_deref().unwrap_or_default(), has_room)))
}

impl Stood {
    /// `inodes` numbers the files, so that hard links stay together.
    fn new(state: &State, is_kept: bool, inodes: &mut HashMap<Inode, u64>) -> Self {
        match state {
            State::Absent => Self::Absent,
            State::Folder { mode } => Self::Folder { mode: *mode },
            State::Symlink(target) => Self::Symlink(RawPath::new(target)),
            State::File(file) => {
                let unused = inodes.len() as u64;
                let inode = *inodes.entry(file.inode).or_insert(unused);
                let Version { mode, size, modified, .. } = **file;
                Self::File { inode, mode, size, modified, is_kept }
            }
            State::Untracked => Self::Untracked,
        }
    }

    fn state(&self, content: Content) -> State {
        match *self {
            Self::Absent => State::Absent,
            Self::Folder { mode } => State::Folder { mode },
            Self::Symlink(ref target) => State::Symlink(Arc::<Path>::from(target.as_path())),
            Self::File { inode, mode, size, modified, .. } => {
                let (inode, owner) = ((PAST_DEVICE, inode), rustix::process::geteuid().as_raw());
                State::File(Arc::new(Version { inode, mode, owner, size, modified, content }))
            }
            Self::Untracked => State::Untracked,
        }
    }

    fn matches(&self, state: &State) -> bool {
        match (self, state) {
            (&Self::File { mode, size, modified, .. }, State::File(file)) => {
                (mode, size, modified) == (file.mode, file.size, file.modified)
            }
            _ => self.state(Content::new(Err(Gap::Dropped))) == *state,
        }
    }
}

impl From<Author> for Writer {
    fn from(author: Author) -> Self {
        match author {
            Author::Branch(branch) => Self::Branch(branch),
            Author::Overlap | Author::LaterStep => Self::Overlap,
            Author::Outside => Self::Outside,
        }
    }
}

impl From<Writer> for Author {
    fn from(writer: Writer) -> Self {
        match writer {
            Writer::Branch(branch) => Self::Branch(branch),
            Writer::Overlap => Self::Overlap,
            Writer::Outside => Self::Outside,
        }
    }
}
