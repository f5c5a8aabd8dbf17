//! Keeps recent meshes, so that another view of the same geometry only has to be drawn.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use takeback_render::Scene;

const MAX_SCENES: usize = 32;
const MAX_BYTES: usize = 256 << 20;

pub(super) struct Meshed {
    pub scene: Scene,
    /// What could not be meshed, a sentence each.
    pub faults: Vec<String>,
}

/// A digest is only the sandbox's word, so it is never taken for another sandbox's geometry.
#[derive(PartialEq, Eq)]
pub(super) struct Key {
    pub sandbox: String,
    pub digest: String,
}

/// The most recently used comes last.
#[derive(Default)]
pub(super) struct SceneCache(Mutex<VecDeque<(Key, Arc<Meshed>)>>);

impl SceneCache {
    pub(super) fn get(&self, key: &Key) -> Option<Arc<Meshed>> {
        let mut entries = self.entries();
        let index = entries.iter().position(|(other, _)| other == key)?;
        let entry = entries.remove(index)?;
        let meshed = entry.1.clone();
        entries.push_back(entry);
        Some(meshed)
    }

    pub(super) fn insert(&self, key: Key, meshed: Arc<Meshed>) {
        let mut entries = self.entries();
        entries.push_back((key, meshed));
        while entries.len() > MAX_SCENES
            || entries.iter().map(|(_, meshed)| meshed.scene.bytes()).sum::<usize>() > MAX_BYTES
        {
            entries.pop_front();
        }
    }

    fn entries(&self) -> MutexGuard<'_, VecDeque<(Key, Arc<Meshed>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
