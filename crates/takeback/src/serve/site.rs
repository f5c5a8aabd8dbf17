//! What all the routes share.

use std::sync::Arc;

use axum::http::StatusCode;
use takeback_session::Pool;
use tokio_util::task::TaskTracker;

use super::grants::Grants;
use super::metrics::Metrics;
use super::options::HttpOptions;
use super::refusal::Refusal;

pub(super) struct Site {
    pub options: HttpOptions,
    pub port: u16,
    pub grants: Grants,
    pub pool: Arc<Pool>,
    pub metrics: Arc<Metrics>,
    pub connections: TaskTracker,
    /// The calls and transfers that a stop waits for. Closed once the server is stopping.
    pub work: TaskTracker,
}

impl Site {
    pub(super) fn check_running(&self) -> Result<(), Refusal> {
        if self.work.is_closed() {
            let refusal = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "The server is stopping.");
            return Err(refusal.retry_after(1));
        }
        Ok(())
    }
}
