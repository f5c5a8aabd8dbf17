//! This server's place in a store that other servers may share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use takeback_sandbox::Report;
use takeback_shared::lock;
use takeback_store::{Holder, Name, RESERVE_BYTES, Room, Running, Servers, Serving, Store};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::error::Result;
use crate::wording::refusal::Refusal;

/// How often another server's lock is looked at.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Work that nobody asked for is followed by a pause this many times as long.
pub(crate) const PAUSE_FACTOR: u32 = 9;
/// A server that is stopping waits little for other saves to get out of the way.
const LAST_TIDY_ATTEMPTS: usize = 5;
const TIDY_DELAY: Duration = Duration::from_secs(5);
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);

pub struct Storage {
    pub(crate) store: Store,
    /// None if automatic saves are off.
    pub(crate) budget: Option<u64>,
    /// The save that each owner's default session is.
    pub(crate) session: Option<Name>,
    pub(crate) holder: Holder,
    presence: Mutex<(Option<Serving>, Option<Running>)>,
    has_written: AtomicBool,
    written: Notify,
}

impl Storage {
    /// `front` is this server's id, if another process holds its [`Serving`].
    pub fn start(
        store: Store,
        budget: Option<u64>,
        session: Option<Name>,
        front: Option<String>,
    ) -> Arc<Self> {
        let (servers, has_front) = (store.servers(), front.is_some());
        let id = front.unwrap_or_else(Self::new_server_id);
        // On a full disk these fail, and then so does the save that others would wait for.
        let saves_at_stop = budget.is_some() || session.is_some();
        let serving = (saves_at_stop && !has_front).then(|| servers.serving(&id).ok()).flatten();
        let running = saves_at_stop.then(|| servers.running(&id).ok()).flatten();
        let storage = Arc::new(Self {
            store,
            budget,
            session,
            holder: Holder::this_process(id),
            presence: Mutex::new((serving, running)),
            has_written: false.into(),
            written: Notify::new(),
        });
        tokio::spawn(storage.clone().keep_tidy());
        storage
    }

    /// The servers that share the store.
    pub fn servers(&self) -> Servers {
        self.store.servers()
    }

    pub fn new_server_id() -> String {
        uuid::Uuid::new_v4().simple().to_string()
    }

    /// From now on, other servers wait for this one's saves.
    pub fn begin_stop(&self) {
        self.store.servers().stop_serving(&self.holder.server);
    }

    /// Call it once the last save is written.
    pub async fn finish_stop(self: &Arc<Self>) {
        *lock(&self.presence) = (None, None);
        let attempts =
            if self.has_written.load(Ordering::Relaxed) { LAST_TIDY_ATTEMPTS } else { 0 };
        for _ in 0..attempts {
            if self.tidy().await {
                break;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits for the servers that are stopping now, as they may be about to write a save.
    pub async fn await_stopping(&self, report: &Report) {
        let servers = self.store.servers();
        let looking = servers.clone();
        let stopping = blocking(move || Ok(looking.stopping())).await.unwrap_or_default();
        for id in stopping.iter().filter(|id| **id != self.holder.server) {
            report("Waiting for a server that is stopping to finish its save");
            while servers.is_stopping(id) {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    pub(crate) fn room_for(&self, name: &Name) -> Room {
        match self.budget {
            Some(max_bytes) if name.is_automatic() => {
                Room { max_bytes, reserve_bytes: RESERVE_BYTES }
            }
            _ => Room::ANY,
        }
    }

    pub(crate) fn note_written(&self) {
        self.has_written.store(true, Ordering::Relaxed);
        self.written.notify_one();
    }

    async fn keep_tidy(self: Arc<Self>) {
        let mut pause = Duration::ZERO;
        loop {
            sleep(TIDY_DELAY + pause).await;
            let began = Instant::now();
            let is_done = self.tidy().await;
            pause = PAUSE_FACTOR * began.elapsed();
            if is_done {
                let _ = timeout(TIDY_INTERVAL, self.written.notified()).await;
            }
        }
    }

    /// False if it is worth trying again soon.
    async fn tidy(self: &Arc<Self>) -> bool {
        let storage = self.clone();
        let tidied = blocking(move || storage.store.tidy_if_due(storage.budget)).await;
        tidied
            .inspect_err(|error| tracing::warn!("Old saves were not removed: {error}"))
            .unwrap_or(true)
    }
}

/// Runs a call of the store, whose error becomes a refusal.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> takeback_store::Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await.map_err(Refusal::other)?;
    Ok(done.map_err(Refusal::other)?)
}
