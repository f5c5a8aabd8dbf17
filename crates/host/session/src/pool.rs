//! Where all owners get their sandboxes: a few warm ones, and a limit on the total.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::sandbox::Launcher;
use crate::start::Start;
use crate::{Reason, Refusal, Result};

/// Lets the first cell of a sandbox that was just handed out run before its successor starts.
const REFILL_DELAY: Duration = Duration::from_millis(50);

/// A sandbox leaves the pool for one owner, and never comes back.
pub struct Pool {
    pub(crate) launcher: Arc<Launcher>,
    most: usize,
    places: Arc<Semaphore>,
    warm: Mutex<Warm>,
    taken: Notify,
    pub(crate) counts: Counts,
}

/// The pool's present state, and what has happened since it was made.
pub struct Usage {
    pub in_use: usize,
    pub most: usize,
    pub warm: usize,
    pub warm_starts: u64,
    pub cold_starts: u64,
    pub refused: u64,
    pub expired: u64,
    pub lost: u64,
}

#[derive(Default)]
pub(crate) struct Counts {
    warm_starts: AtomicU64,
    cold_starts: AtomicU64,
    refused: AtomicU64,
    pub expired: AtomicU64,
    pub lost: AtomicU64,
}

#[derive(Default)]
struct Warm {
    /// A running sandbox cannot be given another.
    workspace: Option<PathBuf>,
    starts: Vec<Start>,
}

impl Pool {
    /// `most` limits the sandboxes in use. Warm ones come on top.
    pub fn new(launcher: Arc<Launcher>, most: Option<usize>) -> Arc<Self> {
        let most = most.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        Arc::new(Self {
            launcher,
            most,
            places: Arc::new(Semaphore::new(most)),
            warm: Mutex::default(),
            taken: Notify::new(),
            counts: Counts::default(),
        })
    }

    /// Keeps `count` sandboxes ready for sessions with this `workspace`. One that fails to start
    /// is tried again only when another is asked for, so a broken set-up does not spin.
    pub async fn keep_warm(&self, count: usize, workspace: Option<PathBuf>) -> Infallible {
        self.warm().workspace = workspace;
        loop {
            {
                let Warm { workspace, starts } = &mut *self.warm();
                let new = || Start::new(self.launcher.clone(), workspace.clone());
                starts.resize_with(count, new);
            }
            self.taken.notified().await;
            tokio::time::sleep(REFILL_DELAY).await;
        }
    }

    /// Ends the warm sandboxes.
    pub fn close(&self) {
        std::mem::take(&mut self.warm().starts).into_iter().for_each(Start::end);
    }

    pub fn usage(&self) -> Usage {
        let read = |count: &AtomicU64| count.load(Ordering::Relaxed);
        Usage {
            in_use: self.most - self.places.available_permits(),
            most: self.most,
            warm: self.warm().starts.iter().filter(|start| is_alive(start) == Some(true)).count(),
            warm_starts: read(&self.counts.warm_starts),
            cold_starts: read(&self.counts.cold_starts),
            refused: read(&self.counts.refused),
            expired: read(&self.counts.expired),
            lost: read(&self.counts.lost),
        }
    }

    /// The right to one sandbox, for as long as it is held.
    pub(crate) fn place(&self) -> Result<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_owned().map_err(|_| {
            count(&self.counts.refused);
            let message = format!(
                "The server is full: it is at its limit of sandboxes (--max-total-sessions {}). End one of yours with close_session, or try again later.",
                self.most
            );
            Refusal::new(Reason::Limit, message).into()
        })
    }

    pub(crate) fn start(&self, workspace: Option<PathBuf>) -> Start {
        let mut warm = self.warm();
        if warm.workspace == workspace {
            self.taken.notify_one();
            warm.starts.retain(|start| is_alive(start) != Some(false));
            let ready = warm.starts.iter().position(|start| is_alive(start).is_some());
            if !warm.starts.is_empty() {
                let Counts { warm_starts, cold_starts, .. } = &self.counts;
                count(if ready.is_some() { warm_starts } else { cold_starts });
                return warm.starts.remove(ready.unwrap_or(0));
            }
        }
        count(&self.counts.cold_starts);
        Start::new(self.launcher.clone(), workspace)
    }

    fn warm(&self) -> MutexGuard<'_, Warm> {
        self.warm.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn count(count: &AtomicU64) {
    count.fetch_add(1, Ordering::Relaxed);
}

/// None while it is still starting.
fn is_alive(start: &Start) -> Option<bool> {
    Some(start.outcome()?.is_ok_and(|sandbox| !sandbox.connection.has_ended()))
}
