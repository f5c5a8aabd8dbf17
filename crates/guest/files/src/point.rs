//! Handles on moments of the history.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use takeback_shared::lock;

use crate::scratch::Pin;
use crate::timeline::Tick;

/// A moment that can be restored for as long as a clone of this is kept.
#[derive(Clone, Debug)]
pub struct Point(pub(crate) Arc<Moment>, Option<Arc<Moment>>);

#[derive(Debug)]
pub(crate) struct Moment {
    pub(crate) tick: Tick,
    /// The files that were open for writing.
    pub(crate) pins: Vec<Arc<Pin>>,
    registry: Arc<Mutex<Registry>>,
}

#[derive(Debug, Default)]
pub(crate) struct Registry {
    /// How many points there are at each tick.
    pub(crate) live: BTreeMap<Tick, usize>,
    /// Ticks that have lost their last point since the timeline was pruned.
    pub(crate) released: Vec<Tick>,
}

impl Point {
    /// The same moment, but a restore to it takes back only what was written up to `end`.
    pub fn until(&self, end: &Self) -> Self {
        Self(self.0.clone(), Some(end.0.clone()))
    }

    /// The number by which [`Past`](crate::archive::Past) knows it.
    pub fn tick(&self) -> u64 {
        self.0.tick
    }

    pub(crate) fn end(&self) -> Option<Tick> {
        self.1.as_ref().map(|end| end.tick)
    }

    pub(crate) fn new(registry: &Arc<Mutex<Registry>>, tick: Tick, pins: Vec<Arc<Pin>>) -> Self {
        *lock(registry).live.entry(tick).or_default() += 1;
        Self(Arc::new(Moment { tick, pins, registry: registry.clone() }), None)
    }
}

impl Drop for Moment {
    fn drop(&mut self) {
        let mut registry = lock(&self.registry);
        match registry.live.get_mut(&self.tick) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                registry.live.remove(&self.tick);
                registry.released.push(self.tick);
            }
        }
    }
}
