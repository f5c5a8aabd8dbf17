//! What the host keeps for one branch of a sandbox. A sandbox's first session is a branch too.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use takeback_shared::lock;

use crate::error::{Error, Result};
use crate::queue::Queue;

/// The handle of the session that a call uses when it names none.
pub const DEFAULT_SESSION: &str = "default";

#[derive(Default)]
pub(crate) struct Branch {
    /// What callers know it by. Only the registry's table of names says where it is.
    pub handle: String,
    /// What the guest knows it by.
    pub number: u32,
    pub queue: Queue,
    /// Set when a call reads the state before a cell that runs on, until its reply has said so.
    pub has_looked: AtomicBool,
    /// Set when a job is cancelled, until the next call has asked what became of it.
    pub has_cancelled: AtomicBool,
    attachments: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    ended: OnceLock<Error>,
}

impl Branch {
    pub(crate) fn new(handle: String, number: u32) -> Arc<Self> {
        Arc::new(Self { handle, number, ..Self::default() })
    }

    pub(crate) fn require_open(&self) -> Result<()> {
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    /// Every later call fails with `reason`.
    pub(crate) fn end(&self, reason: Error) {
        let _ = self.ended.set(reason);
        // An attachment may hold its session, and so this branch.
        lock(&self.attachments).clear();
    }

    pub(crate) fn attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut attachments = lock(&self.attachments);
        let found = attachments.iter().find_map(|value| value.clone().downcast().ok());
        found.unwrap_or_else(|| {
            let value = Arc::new(T::default());
            if self.ended.get().is_none() {
                attachments.push(value.clone());
            }
            value
        })
    }
}
