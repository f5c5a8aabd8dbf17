//! Tells when a sandbox that outlives its servers has been idle for too long.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// How long a new sandbox waits for the server that asked for it.
const FIRST_WAIT: Duration = Duration::from_secs(120);

/// Whether any server has a request or a job under way, or when the last one ended.
#[derive(Default)]
pub(super) struct Activity {
    requests: Cell<usize>,
    last_ended: Cell<Option<Instant>>,
}

impl Activity {
    pub(super) async fn during(&self, request: impl Future<Output = ()>) {
        self.requests.update(|count| count + 1);
        request.await;
        self.requests.update(|count| count - 1);
        self.last_ended.set(Some(Instant::now()));
    }

    pub(super) async fn expiry(&self, idle: Option<Duration>) {
        let born = Instant::now();
        loop {
            let left = match self.last_ended.get() {
                _ if self.requests.get() > 0 => Duration::from_secs(1),
                Some(ended) => idle.unwrap_or(Duration::MAX).saturating_sub(ended.elapsed()),
                None => FIRST_WAIT.saturating_sub(born.elapsed()).min(Duration::from_secs(1)),
            };
            if left.is_zero() {
                return;
            }
            sleep(left).await;
        }
    }
}
