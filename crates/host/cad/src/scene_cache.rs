//! Keeps recent meshes, so that another view of the same geometry only has to be drawn.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use takeback_render::Scene;
use takeback_shared::lock;

const MAX_SCENES: usize = 32;
const MAX_BYTES: usize = 256 << 20;

pub(crate) struct Meshed {
    pub scene: Scene,
    /// What could not be meshed, a sentence each.
    pub faults: Vec<String>,
}

/// A digest is only the sandbox's word, so it is never taken for another sandbox's geometry.
#[derive(PartialEq, Eq)]
pub(crate) struct Key {
    pub sandbox: String,
    pub digest: String,
}

/// The most recently used comes last.
#[derive(Default)]
pub struct SceneCache(Mutex<VecDeque<(Key, Arc<Meshed>)>>);

impl SceneCache {
    pub(crate) fn get(&self, key: &Key) -> Option<Arc<Meshed>> {
        let mut entries = lock(&self.0);
        let index = entries.iter().position(|(other, _)| other == key)?;
        let entry = entries.remove(index)?;
        let meshed = entry.1.clone();
        entries.push_back(entry);
        Some(meshed)
    }

    pub(crate) fn insert(&self, key: Key, meshed: Meshed) -> Arc<Meshed> {
        let meshed = Arc::new(meshed);
        let mut entries = lock(&self.0);
        entries.push_back((key, meshed.clone()));
        while entries.len() > MAX_SCENES
            || entries.iter().map(|(_, meshed)| meshed.scene.bytes()).sum::<usize>() > MAX_BYTES
        {
            entries.pop_front();
        }
        meshed
    }
}
