//! Where all owners get their sandboxes: a few warm ones, and a limit on the total.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use takeback_sandbox::Backend;
use takeback_shared::lock;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::launch::Launch;
use crate::sandbox::{Purpose, Sandbox};
use crate::{Reason, Refusal, Result, Spec};

/// Lets the first cell of a sandbox that was just handed out run before its successor starts.
const REFILL_DELAY: Duration = Duration::from_millis(50);

/// A sandbox leaves the pool for one owner, and never comes back.
pub struct Pool {
    pub(crate) backend: Arc<dyn Backend>,
    limit: usize,
    permits: Arc<Semaphore>,
    warm: Mutex<Vec<(Arc<Spec>, Launch)>>,
    taken: Notify,
    counts: Mutex<Usage>,
}

/// The pool's present state, and what has happened since it was made.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub in_use: usize,
    pub limit: usize,
    pub warm: usize,
    pub warm_starts: u64,
    pub cold_starts: u64,
    pub refused: u64,
    pub expired: u64,
    pub lost: u64,
}

impl Pool {
    /// `limit` is on the sandboxes in use. Warm ones come on top.
    pub fn new(backend: Arc<dyn Backend>, limit: Option<usize>) -> Arc<Self> {
        let limit = limit.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        let (permits, (warm, taken, counts)) = (Semaphore::new(limit).into(), Default::default());
        Arc::new(Self { backend, limit, permits, warm, taken, counts })
    }

    /// Keeps `count` sandboxes ready for sessions with this `spec`. One that fails to start is
    /// tried again only when another is asked for, so a broken set-up does not spin.
    pub async fn keep_warm(&self, count: usize, spec: Arc<Spec>) -> Infallible {
        loop {
            lock(&self.warm).resize_with(count, || (spec.clone(), self.launch(spec.clone())));
            self.taken.notified().await;
            tokio::time::sleep(REFILL_DELAY).await;
        }
    }

    /// Ends the warm sandboxes.
    pub fn close(&self) {
        lock(&self.warm).drain(..).for_each(|(_, launch)| launch.end());
    }

    pub fn usage(&self) -> Usage {
        let warm =
            lock(&self.warm).iter().filter(|(_, launch)| is_alive(launch) == Some(true)).count();
        let in_use = self.limit - self.permits.available_permits();
        Usage { in_use, limit: self.limit, warm, ..*self.counts() }
    }

    /// The right to one sandbox, for as long as it is held.
    pub(crate) fn permit(&self) -> Result<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_owned().map_err(|_| {
            self.counts().refused += 1;
            let message = format!(
                "The server is full: it is at its limit of sandboxes (--max-total-sessions {}). End one of yours with close_session, or try again later.",
                self.limit
            );
            Refusal::new(Reason::Limit, message).into()
        })
    }

    /// A warm sandbox if one has this very `spec`, or else a new one.
    pub(crate) fn take(&self, spec: &Arc<Spec>) -> Launch {
        let mut warm = lock(&self.warm);
        self.taken.notify_one();
        warm.retain(|(_, launch)| is_alive(launch) != Some(false));
        let fits = (0..warm.len()).filter(|&index| Arc::ptr_eq(&warm[index].0, spec));
        let readiest = fits.min_by_key(|&index| warm[index].1.outcome().is_none());
        let found = readiest.map(|index| warm.remove(index).1);
        match found.as_ref().and_then(Launch::outcome) {
            Some(_) => self.counts().warm_starts += 1,
            None => self.counts().cold_starts += 1,
        }
        found.unwrap_or_else(|| self.launch(spec.clone()))
    }

    pub(crate) fn counts(&self) -> MutexGuard<'_, Usage> {
        lock(&self.counts)
    }

    fn launch(&self, spec: Arc<Spec>) -> Launch {
        Launch::spawn(|report| Sandbox::launch(self.backend.clone(), spec, Purpose::Clean, report))
    }
}

/// None while it is still starting.
fn is_alive(launch: &Launch) -> Option<bool> {
    Some(launch.outcome()?.is_ok_and(|sandbox| !sandbox.connection.has_ended()))
}
