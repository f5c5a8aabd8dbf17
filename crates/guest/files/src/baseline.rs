//! Copies the files that were there at the start, while Python starts.

use std::sync::Arc;

use rustix::fs::OFlags;
use takeback_wire::Gap;

use crate::root::Root;
use crate::stamp::{Inode, Stamp};
use crate::state::Name;
use crate::store::{Content, Store};
use crate::tracker::Tracker;

/// A file to copy, as the first scan saw it.
pub(crate) struct Job {
    pub(crate) stamp: Stamp,
    name: Name,
    content: Content,
}

/// Smallest first, which covers the most files soonest, and the most within the budget.
pub(crate) fn order(tracker: &Tracker) -> Vec<Inode> {
    let sized = tracker.nodes.iter().map(|(&inode, node)| (node.stamp.size.checked_ilog2(), inode));
    let mut files: Vec<_> = sized.collect();
    files.sort_unstable();
    files.into_iter().map(|(_, inode)| inode).collect()
}

impl Job {
    /// `None` if the file has been copied or deleted meanwhile.
    pub(crate) fn new(tracker: &Tracker, inode: Inode) -> Option<Self> {
        let node = tracker.nodes.get(&inode)?;
        let (name, content) = (node.names.first()?.clone(), node.version.content.clone());
        (content.gap() == Some(Gap::NotYetCopied)).then_some(Self {
            stamp: node.stamp,
            name,
            content,
        })
    }

    /// Needs no lock. If the file changes meanwhile, the tracker hears of that and copies it.
    pub(crate) fn run(&self, root: &Root, store: &Arc<Store>) -> Option<Gap> {
        // A quarter of the budget is left for what cells write.
        let has_room = |needed| store.used() + needed <= store.budget - store.budget / 4;
        let file = root.open(&self.name, OFlags::RDONLY).map_err(|_| Gap::Unreadable);
        let chunks = file.and_then(|file| store.capture(&file, self.stamp.size, &[], has_room));
        if root.stamp(&self.name).is_ok_and(|stamp| stamp == self.stamp) {
            self.content.fill(chunks);
        }
        self.content.gap()
    }
}
