//! Keeps the timeline in step with the disk: decides where to look, and whose change it is.

mod budget;
mod clock;
mod visit;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use takeback_wire::Gap;

use self::budget::Eviction;
pub(crate) use self::clock::FileSystem;
use self::visit::Depth;
use crate::holders::held_for_writing;
use crate::options::{Options, SetAside};
use crate::root::Root;
use crate::scratch::{Pin, Scratch};
use crate::stamp::{Inode, Stamp, Time};
use crate::state::{Name, Version};
use crate::store::{Content, Store};
use crate::timeline::{Author, Tick, Timeline};
use crate::watch::{Events, Hint, Watcher};

/// Past this many paths the history is given up, since it would take too much memory.
pub(crate) const MAX_PATHS: usize = 1_000_000;

const MAX_BLIND_SPOTS: usize = 4096;

pub(crate) struct Tracker {
    pub(crate) root: Arc<Root>,
    pub(crate) store: Arc<Store>,
    pub(crate) scratch: Scratch,
    pub(crate) set_aside: SetAside,
    pub(crate) watcher: Watcher,
    pub(crate) timeline: Timeline,
    pub(crate) nodes: HashMap<Inode, Node>,
    /// The last tick at which anything changed.
    pub(crate) tick: Tick,
    /// Files that cells wrote and that could not be copied, until that is reported.
    pub(crate) gaps: HashMap<PathBuf, Gap>,
    /// Files to copy once the disk has room.
    pub(crate) awaiting_space: HashSet<Inode>,
    /// Set whenever the tracker itself opens a file.
    pub(crate) has_read: bool,
    /// Files that a process has open or mapped for writing, each with its pin.
    held: HashMap<Inode, Option<Arc<Pin>>>,
    blind_spots: Vec<BlindSpot>,
    file_system: FileSystem,
    processes: Box<dyn Fn() -> Vec<i32> + Send>,
}

/// A regular file that exists now.
pub(crate) struct Node {
    pub(crate) names: Vec<Name>,
    pub(crate) stamp: Stamp,
    pub(crate) version: Arc<Version>,
    /// Whether any further write is sure to change the stamp.
    is_settled: bool,
    is_written: bool,
}

/// Paths whose author is known, whoever is running a cell.
pub(crate) struct Attribution {
    pub(crate) author: Author,
    /// With the contents that each probably has, which then need no second copy.
    pub(crate) paths: HashMap<Name, Option<Content>>,
}

impl Tracker {
    /// Lists the whole tree. Contents are left for `baseline` to copy.
    pub(crate) fn scan(root: Arc<Root>, options: Options) -> Self {
        let file_system = FileSystem::of(&root);
        let watches = if file_system == FileSystem::Remote { 0 } else { options.watches };
        let mut tracker = Self {
            store: Store::new(root.clone(), options.budget),
            scratch: Scratch::new(root.clone()),
            watcher: Watcher::new(root.path.clone(), watches),
            root,
            timeline: Timeline::default(),
            nodes: HashMap::new(),
            tick: 0,
            gaps: HashMap::new(),
            awaiting_space: HashSet::new(),
            has_read: false,
            held: HashMap::new(),
            blind_spots: Vec::new(),
            file_system,
            processes: options.processes,
            set_aside: options.set_aside,
        };
        let mut pass = Pass { is_first: true, ..Pass::new(0, Author::Outside) };
        tracker.visit(&mut pass, &top(), Depth::Everything);
        tracker
    }

    /// Whether `sync` would be over in a moment.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.watcher.drain();
        let events = &self.watcher.events;
        events.paths.is_empty()
            && events.files.is_empty()
            && !(events.opened || events.overflowed)
            && self.watcher.polled.is_empty()
            && self.held.is_empty()
            && self.awaiting_space.is_empty()
    }

    /// Records what has changed since the last call as the work of `author`.
    pub(crate) fn sync(&mut self, author: Author, attribution: Option<Attribution>) {
        if attribution.is_none() && self.is_quiet() {
            return;
        }
        let mut events = self.watcher.take();
        let mut pass = Pass { attribution, ..Pass::new(self.tick + 1, author) };
        for name in pass.attribution.iter().flat_map(|attribution| attribution.paths.keys()) {
            events.paths.entry(name.clone()).or_default();
        }
        let saved = events.paths.iter().filter(|(_, hint)| hint.is_only_saved());
        pass.saved = saved.filter(|_| !events.overflowed).map(|(name, _)| name.clone()).collect();
        self.suspect_files(&mut pass, &events);
        if events.overflowed {
            self.visit(&mut pass, &top(), Depth::Everything);
        }
        for (name, hint) in &events.paths {
            let depth = if hint.replaced { Depth::Everything } else { Depth::Itself };
            self.visit(&mut pass, name, depth);
        }
        for name in self.watcher.polled.clone() {
            self.visit(&mut pass, &name, Depth::Children);
        }
        self.finish(pass);
        if events.short_lived && self.watcher.files_watched() < self.nodes.len() {
            self.tick += 1;
            self.blind_spots.push(BlindSpot { until: clock::now(), tick: self.tick, author });
            if self.blind_spots.len() > MAX_BLIND_SPOTS {
                self.check_blind_spots();
            }
        }
    }

    /// Looks for writes through hard links that came and went unseen. That means a look at every
    /// file, and any temporary file leaves a blind spot, so it waits until a restore needs it.
    pub(crate) fn check_blind_spots(&mut self) {
        if !self.blind_spots.is_empty() {
            let blind_spots = mem::take(&mut self.blind_spots);
            let mut pass = Pass { blind_spots, ..Pass::new(self.tick + 1, Author::Outside) };
            self.visit(&mut pass, &top(), Depth::Everything);
            self.finish(pass);
        }
    }

    pub(crate) fn pins(&self) -> Vec<Arc<Pin>> {
        self.held.values().flatten().cloned().collect()
    }

    /// Works out which files may have been written, whatever their names are now.
    fn suspect_files(&mut self, pass: &mut Pass, events: &Events) {
        let mut suspects: Vec<(Inode, Hint)> = events.files.clone().into_iter().collect();
        for (name, &hint) in &events.paths {
            suspects.extend(self.timeline.get(name).file().map(|file| (file.inode, hint)));
        }
        suspects.extend(self.held.keys().map(|&inode| (inode, Hint::default())));
        if events.opened || events.overflowed || !self.watcher.polled.is_empty() {
            let held = held_for_writing(&self.root, &(self.processes)());
            self.held.retain(|inode, _| held.contains(inode));
            for inode in held {
                if let Entry::Vacant(entry) = self.held.entry(inode) {
                    entry.insert(None);
                    suspects.push((inode, Hint { closed: true, ..Hint::default() }));
                }
            }
        }
        if !self.awaiting_space.is_empty() && !self.store.is_disk_full() {
            for inode in self.awaiting_space.drain() {
                self.nodes.entry(inode).and_modify(|node| node.is_settled = false);
                pass.suspects.push(inode);
            }
        }
        for (inode, hint) in suspects {
            if let Some(node) = self.nodes.get_mut(&inode) {
                node.is_written |= hint.written;
                node.is_settled &= !hint.written;
                node.is_settled &= !hint.closed || self.file_system.stamps_mapped_writes();
                pass.suspects.push(inode);
            }
        }
    }

    fn finish(&mut self, mut pass: Pass) {
        let mut done = HashSet::new();
        while let Some(inode) = pass.suspects.pop() {
            let Some(node) = self.nodes.get(&inode).filter(|_| done.insert(inode)) else {
                continue;
            };
            // One name brings the node up to date. The others only need to follow it.
            for name in node.names.clone() {
                let version = &self.nodes[&inode].version;
                if !pass.seen.contains(&inode) || self.timeline.get(&name).file() != Some(version) {
                    self.visit(&mut pass, &name, Depth::Itself);
                }
            }
        }
        for inode in pass.unlinked {
            if self.nodes.get(&inode).is_some_and(|node| node.names.is_empty()) {
                self.nodes.remove(&inode);
                self.watcher.forget_file(inode);
            }
        }
        self.held.retain(|inode, _| self.nodes.contains_key(inode));
        let names = self.held.keys().flat_map(|inode| &self.nodes[inode].names);
        self.watcher.held = (self.held.keys().copied().collect(), names.cloned().collect());
        if pass.has_changes {
            self.tick = pass.tick;
        }
    }
}

/// One look at the tree.
struct Pass {
    tick: Tick,
    author: Author,
    attribution: Option<Attribution>,
    /// Paths that only the notebook tools wrote.
    saved: HashSet<Name>,
    blind_spots: Vec<BlindSpot>,
    is_first: bool,
    has_changes: bool,
    /// Files whose nodes are up to date.
    seen: HashSet<Inode>,
    /// Files all of whose names need a visit.
    suspects: Vec<Inode>,
    /// Files that lost a name. Their nodes stay until the end, in case it was a rename.
    unlinked: Vec<Inode>,
    eviction: Option<Eviction>,
}

/// A stretch of time in which a file may have been written unseen.
struct BlindSpot {
    until: Time,
    tick: Tick,
    author: Author,
}

impl Pass {
    fn new(tick: Tick, author: Author) -> Self {
        Self {
            tick,
            author,
            attribution: None,
            saved: HashSet::new(),
            blind_spots: Vec::new(),
            is_first: false,
            has_changes: false,
            seen: HashSet::new(),
            suspects: Vec::new(),
            unlinked: Vec::new(),
            eviction: None,
        }
    }

    /// When and by whom `name` was changed, given the time that its file shows.
    fn blame(&self, name: &Name, changed: Option<Time>) -> (Tick, Author) {
        let spot = changed.and_then(|time| self.blind_spots.iter().find(|spot| time <= spot.until));
        match (spot, &self.attribution) {
            (Some(spot), _) => (spot.tick, spot.author),
            (_, Some(attribution)) if attribution.paths.contains_key(name) => {
                (self.tick, attribution.author)
            }
            _ if self.saved.contains(name) => (self.tick, Author::Outside),
            _ => (self.tick, self.author),
        }
    }
}

fn top() -> Name {
    Path::new("").into()
}
