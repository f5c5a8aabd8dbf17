//! Makes room in the disk budget by dropping the oldest versions.

use std::collections::{HashSet, VecDeque};

use super::Tracker;
use crate::store::Content;
use crate::timeline::Tick;

/// What one pass may drop. Present contents, and those that this pass replaced, always stay.
pub(super) struct Eviction {
    oldest_first: VecDeque<(Content, u64)>,
    /// An upper bound, since versions share chunks.
    bytes: u64,
}

impl Eviction {
    pub(super) fn new(tracker: &Tracker, tick: Tick) -> Self {
        let present = tracker.nodes.values().map(|node| node.version.content.identity());
        let mut spared: HashSet<usize> = present.collect();
        let mut eviction = Self { oldest_first: VecDeque::new(), bytes: 0 };
        let replaced: Vec<_> = tracker.timeline.replaced().collect();
        for (when, state) in replaced.into_iter().rev() {
            if let Some(file) = state.file()
                && spared.insert(file.content.identity())
                && when < tick
                && file.content.gap().is_none()
            {
                eviction.oldest_first.push_front((file.content.clone(), file.size));
                eviction.bytes += file.size;
            }
        }
        eviction
    }

    /// Drops nothing if dropping everything would not be enough.
    pub(super) fn make_room(&mut self, tracker: &Tracker, needed: u64) -> bool {
        let excess = || (tracker.store.used() + needed).saturating_sub(tracker.store.budget);
        while (1..=self.bytes).contains(&excess())
            && let Some((content, size)) = self.oldest_first.pop_front()
        {
            content.evict();
            self.bytes -= size;
        }
        excess() == 0
    }
}
