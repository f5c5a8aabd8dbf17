//! One owner's share of the server.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::archive::Archive;
use crate::branch::DEFAULT_SESSION;
use crate::persistent::{PersistentSandboxes, Tenant};
use crate::{Pool, Reason, Refusal, Result};

/// What one owner's sandboxes have in common.
pub(crate) struct Owner {
    pub pool: Arc<Pool>,
    /// Present where sandboxes outlive this server.
    pub persistent: Option<PersistentSandboxes>,
    /// None where nothing is saved.
    pub archive: Option<Arc<Archive>>,
    pub max_sandboxes: usize,
    /// For all but the default session, for which there is always room.
    permits: Arc<Semaphore>,
}

impl Owner {
    pub(crate) fn new(
        pool: Arc<Pool>,
        max_sandboxes: usize,
        tenant: Option<Tenant>,
        archive: Option<Arc<Archive>>,
    ) -> Self {
        let persistent = tenant.and_then(|tenant| PersistentSandboxes::new(&pool.backend, tenant));
        let permits = Arc::new(Semaphore::new(max_sandboxes.saturating_sub(1)));
        Self { pool, persistent, archive, max_sandboxes, permits }
    }

    /// One sandbox's share of the owner's limit and of the pool's.
    pub(crate) fn permits(&self, handle: &str) -> Result<Vec<OwnedSemaphorePermit>> {
        if handle == DEFAULT_SESSION {
            return Ok(vec![self.pool.permit()?]);
        }
        let own = self.permits.clone().try_acquire_owned().map_err(|_| self.too_many())?;
        Ok(vec![own, self.pool.permit()?])
    }

    pub(crate) fn too_many(&self) -> Refusal {
        let message = format!(
            "There are {} sandboxes, which is the limit (--max-sessions). End one with close_session, or use fork_session.",
            self.max_sandboxes
        );
        Refusal::new(Reason::Limit, message)
    }
}
