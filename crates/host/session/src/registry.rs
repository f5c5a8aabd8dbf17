//! One owner's sessions, each named by a handle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use takeback_sandbox::Report;
use takeback_wire::{TRUNK, list};

use crate::owner::{DEFAULT_SESSION, Owner};
use crate::resident::Tenant;
use crate::sandbox::new_id;
use crate::slot::Slot;
use crate::{Error, Pool, Result, Session};

/// How many expired sessions can still be named, to hear why they ended and to reach their files.
const MAX_EXPIRED: usize = 1000;

/// Every sandbox ends when this is dropped, but for those of a [`Tenant`].
pub struct Registry {
    owner: Arc<Owner>,
    slots: Mutex<BTreeMap<String, Arc<Slot>>>,
}

impl Registry {
    /// With a `workspace`, every sandbox sees that folder. Without, each gets its own.
    pub fn new(
        pool: Arc<Pool>,
        workspace: Option<PathBuf>,
        most_sandboxes: usize,
        tenant: Option<Tenant>,
    ) -> Self {
        let owner = Arc::new(Owner::new(pool, workspace, most_sandboxes, tenant));
        Self { owner, slots: Mutex::default() }
    }

    /// Starts the default session's sandbox without waiting for it.
    pub fn warm_up(&self) {
        // The first call meets any refusal again.
        let _ = self.default_slot().start();
    }

    /// An empty handle is the default session. `report` takes the progress of its calls.
    pub fn session(&self, handle: &str, report: Report) -> Result<Session> {
        let (root, branch) = handle
            .split_once('.')
            .map_or((handle, Ok(TRUNK)), |(root, branch)| (root, branch.parse()));
        let slot = match root {
            _ if handle.is_empty() || root == DEFAULT_SESSION => Some(self.default_slot()),
            _ => self.slots().get(root).cloned(),
        };
        if let Some((slot, branch)) = slot.zip(branch.ok()) {
            if let Some(queue) = slot.queue(branch) {
                return Ok(Session::new(slot, branch, queue, report));
            }
            if slot.has_ended_branch(branch) {
                return Err(Error::BranchLost(handle.to_owned()));
            }
        }
        Err(Error::UnknownSession { handle: handle.to_owned(), known: list(&self.handles(), ", ") })
    }

    /// As [`Self::session`], but also finds the sessions that other servers have made.
    pub async fn find(&self, handle: &str, report: Report) -> Result<Session> {
        let known = self.session(handle, report.clone());
        if known.is_ok() || self.owner.tenancy.is_none() {
            return known;
        }
        let present = self.adopt_all().await?;
        if let Some((root, _)) = handle.split_once('.')
            && present.contains(root)
        {
            self.session(root, report.clone())?.in_background().learn_branches().await?;
        }
        self.session(handle, report)
    }

    /// As [`Self::handles`], with other servers' sandboxes and their branches of this session.
    pub async fn all_handles(&self, session: &Session) -> Result<Vec<String>> {
        if self.owner.tenancy.is_none() {
            return Ok(self.handles());
        }
        session.learn_branches().await?;
        let mut present = self.adopt_all().await?;
        present.insert(self.default_slot().handle.clone());
        let slots = self.slots();
        Ok(present
            .iter()
            .filter_map(|root| slots.get(root))
            .flat_map(|slot| slot.handles())
            .collect())
    }

    /// Starts a separate sandbox, and waits until it is ready.
    pub async fn new_session(&self, report: Report) -> Result<Session> {
        let present = self.adopt_all().await?;
        let named = present.iter().filter(|handle| *handle != DEFAULT_SESSION).count();
        if named > 0 && named + 1 >= self.owner.most_sandboxes {
            return Err(self.owner.too_many().into());
        }
        let handle = format!("s-{}", new_id());
        let slot = Slot::new(handle.clone(), self.owner.clone());
        slot.start()?;
        self.slots().insert(handle.clone(), slot);
        // If the start fails or is cancelled, nobody has learnt the handle.
        let mut unclaimed = Unclaimed(self, Some(&handle));
        let session = self.session(&handle, report)?;
        session.started().await?;
        unclaimed.1 = None;
        Ok(session)
    }

    /// Ends a branch, or a sandbox with all of its branches. Returns the handles that went.
    pub async fn close(&self, session: &Session) -> Result<Vec<String>> {
        if session.handle() == session.root_handle() {
            let closed = self.close_sandbox(session.root_handle());
            if let Some(tenancy) = &self.owner.tenancy {
                tenancy.remove(session.root_handle(), None).await?;
            }
            return Ok(closed);
        }
        session.close_branch().await?;
        Ok(vec![session.handle()])
    }

    pub fn handles(&self) -> Vec<String> {
        self.default_slot();
        let is_open =
            |slot: &&Arc<Slot>| slot.handle == DEFAULT_SESSION || slot.vacant_since().is_none();
        self.slots().values().filter(is_open).flat_map(|slot| slot.handles()).collect()
    }

    /// Ends each sandbox that no call has used for `limit`. Call it often, as it also notes which
    /// are busy. The next call in such a session says that it expired, and the one after works.
    pub fn expire_idle(&self, now: Instant, limit: Duration) {
        let slots: Vec<_> = self.slots().values().cloned().collect();
        slots.iter().for_each(|slot| slot.expire_if_idle(now, limit));
        let named = slots.iter().filter(|slot| slot.handle != DEFAULT_SESSION);
        let mut expired: Vec<_> =
            named.filter_map(|slot| Some((slot.vacant_since()?, &slot.handle))).collect();
        expired.sort_unstable();
        for (_, handle) in expired.into_iter().rev().skip(MAX_EXPIRED) {
            self.close_sandbox(handle);
        }
    }

    /// How many count against the owner's limit or the pool's.
    pub fn sandboxes(&self) -> usize {
        self.slots().values().filter(|slot| slot.vacant_since().is_none()).count()
    }

    pub fn close_all(&self) {
        std::mem::take(&mut *self.slots()).values().for_each(|slot| slot.close());
    }

    /// Gives a slot to each sandbox that the back end keeps for us, and returns their handles.
    async fn adopt_all(&self) -> Result<BTreeSet<String>> {
        let Some(tenancy) = &self.owner.tenancy else { return Ok(BTreeSet::new()) };
        let listed = tenancy.list().await?;
        let mut slots = self.slots();
        slots.values().for_each(|slot| slot.drop_broken_connection());
        for (handle, id) in &listed {
            let new = || Slot::new(handle.clone(), self.owner.clone());
            slots.entry(handle.clone()).or_insert_with(new).adopt(id.clone());
        }
        Ok(listed.into_iter().map(|(handle, _)| handle).collect())
    }

    fn close_sandbox(&self, handle: &str) -> Vec<String> {
        let Some(slot) = self.slots().remove(handle) else { return Vec::new() };
        slot.close();
        slot.handles()
    }

    fn default_slot(&self) -> Arc<Slot> {
        let new = || Slot::new(DEFAULT_SESSION.to_owned(), self.owner.clone());
        self.slots().entry(DEFAULT_SESSION.to_owned()).or_insert_with(new).clone()
    }

    fn slots(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Slot>>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.close_all();
    }
}

struct Unclaimed<'a>(&'a Registry, Option<&'a str>);

impl Drop for Unclaimed<'_> {
    fn drop(&mut self) {
        if let Some(handle) = self.1 {
            self.0.close_sandbox(handle);
            if let Some(tenancy) = self.0.owner.tenancy.clone() {
                let handle = handle.to_owned();
                tokio::spawn(async move { tenancy.remove(&handle, None).await });
            }
        }
    }
}
