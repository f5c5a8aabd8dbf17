//! One owner's share of the server.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::resident::{Tenancy, Tenant};
use crate::{Pool, Reason, Refusal, Result};

/// The handle of the session that a call uses when it names none.
pub const DEFAULT_SESSION: &str = "default";

/// What one owner's sandboxes have in common.
pub(crate) struct Owner {
    pub pool: Arc<Pool>,
    pub workspace: Option<PathBuf>,
    /// Present where sandboxes outlive this server.
    pub tenancy: Option<Tenancy>,
    pub most_sandboxes: usize,
    /// For all but the default session, whose place is always kept free.
    places: Arc<Semaphore>,
}

impl Owner {
    pub(crate) fn new(
        pool: Arc<Pool>,
        workspace: Option<PathBuf>,
        most_sandboxes: usize,
        tenant: Option<Tenant>,
    ) -> Self {
        let tenancy = tenant.and_then(|tenant| Tenancy::new(&pool.launcher, tenant));
        let places = Arc::new(Semaphore::new(most_sandboxes.saturating_sub(1)));
        Self { pool, workspace, tenancy, most_sandboxes, places }
    }

    /// One sandbox's share of the owner's limit and of the pool's.
    pub(crate) fn places(&self, handle: &str) -> Result<Vec<OwnedSemaphorePermit>> {
        if handle == DEFAULT_SESSION {
            return Ok(vec![self.pool.place()?]);
        }
        let own = self.places.clone().try_acquire_owned().map_err(|_| self.too_many())?;
        Ok(vec![own, self.pool.place()?])
    }

    pub(crate) fn too_many(&self) -> Refusal {
        let message = format!(
            "There are {} sandboxes, which is the limit (--max-sessions). End one with close_session, or use fork_session.",
            self.most_sandboxes
        );
        Refusal::new(Reason::Limit, message)
    }
}
