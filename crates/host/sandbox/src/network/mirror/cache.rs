//! A small cache, which forgets what is old, and the oldest when it is full.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const MAX_CACHED: usize = 200;
/// Links may be signed for a short time, and a name may move to another address.
const CACHE_TIME: Duration = Duration::from_secs(120);

pub(super) struct Cache<K, V>(Mutex<HashMap<K, (Instant, V)>>);

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(super) fn get(&self, key: &K) -> Option<V> {
        let entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.get(key).filter(|(at, _)| at.elapsed() < CACHE_TIME).map(|(_, value)| value.clone())
    }

    pub(super) fn insert(&self, key: K, value: V) {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let oldest =
            entries.values().map(|(at, _)| *at).min().filter(|_| entries.len() >= MAX_CACHED);
        entries.retain(|_, (at, _)| at.elapsed() < CACHE_TIME && Some(*at) != oldest);
        entries.insert(key, (Instant::now(), value));
    }
}
