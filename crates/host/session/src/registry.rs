//! One owner's sessions, in a table by name.

mod hints;
mod saves;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use scopeguard::ScopeGuard;
use takeback_sandbox::Report;
use takeback_shared::lock;
use takeback_wire::{BranchInfo, Forked, MAX_STREAMS, Operation, Point, Request, TRUNK, list};

use crate::archive::Archive;
use crate::branch::{Branch, DEFAULT_SESSION};
use crate::owner::Owner;
use crate::resuming::Origin;
use crate::sandbox::new_id;
use crate::slot::Slot;
use crate::wording::state::losses;
use crate::{Error, Pool, Result, Session, Spec, Tenant};

/// How many expired sessions can still be named, to hear why they ended and to reach their files.
const MAX_EXPIRED: usize = 1000;

/// Every sandbox ends when this is dropped, but for those of a [`Tenant`].
pub struct Registry {
    owner: Arc<Owner>,
    /// What each new sandbox starts with.
    spec: Arc<Spec>,
    names: Mutex<Names>,
}

/// The sandbox and the branch that each handle stands for.
type Names = BTreeMap<String, (Arc<Slot>, Arc<Branch>)>;

impl Registry {
    pub fn new(
        pool: Arc<Pool>,
        spec: Arc<Spec>,
        max_sandboxes: usize,
        tenant: Option<Tenant>,
        archive: Option<Arc<Archive>>,
    ) -> Self {
        let session = archive.as_ref().and_then(|archive| archive.storage.session.clone());
        let owner = Arc::new(Owner::new(pool, max_sandboxes, tenant, archive));
        let registry = Self { owner, spec, names: Mutex::default() };
        if let Some(name) = session {
            registry.slot_from(DEFAULT_SESSION, Origin::Session(name));
        }
        registry
    }

    /// Starts the default session's sandbox without waiting for it.
    pub fn warm_up(&self) {
        // The first call meets any refusal again.
        let _ = self.slot(DEFAULT_SESSION).start();
    }

    /// An empty handle is the default session. `report` takes the progress of its calls.
    pub fn session(&self, handle: &str, report: Report) -> Result<Session> {
        if handle.is_empty() || handle == DEFAULT_SESSION {
            let slot = self.slot(DEFAULT_SESSION);
            return Ok(Session::new(slot.clone(), slot.trunk.clone(), report));
        }
        let found = self.open_branch(handle).or_else(|| lock(&self.names).get(handle).cloned());
        let (slot, branch) = found.ok_or_else(|| Error::UnknownSession {
            handle: handle.to_owned(),
            known: list(&self.handles(), ", "),
            hint: String::new(),
        })?;
        branch.require_open()?;
        Ok(Session::new(slot, branch, report))
    }

    /// As [`Self::session`], but also finds the sessions that other servers have made or saved.
    pub async fn find(&self, handle: &str, report: Report) -> Result<Session> {
        match self.find_running(handle, report.clone()).await {
            Err(error) => self.find_saved(handle, error, report).await,
            found => found,
        }
    }

    async fn find_running(&self, handle: &str, report: Report) -> Result<Session> {
        let known = self.session(handle, report.clone());
        if known.is_ok() || self.owner.persistent.is_none() {
            return known;
        }
        // Asking a sandbox keeps it alive, so only one that can have given this name is asked.
        let roots = self.adopt_all().await?;
        if let Some(root) = roots.iter().find(|root| handle.starts_with(&format!("{root}."))) {
            self.adopt_branches(&self.session(root, report.clone())?.in_background()).await?;
        }
        self.session(handle, report)
    }

    /// The open sessions, with other servers' sandboxes and their branches of this session.
    pub async fn all_handles(&self, session: &Session) -> Result<Vec<String>> {
        if self.owner.persistent.is_none() {
            return Ok(self.handles());
        }
        self.adopt_branches(session).await?;
        let mut roots = self.adopt_all().await?;
        roots.insert(DEFAULT_SESSION.to_owned());
        Ok(roots.iter().flat_map(|root| handles_in(&self.slot(root))).collect())
    }

    /// Starts a separate sandbox, and waits until it is ready.
    pub async fn new_session(&self, report: Report) -> Result<Session> {
        let roots = self.adopt_all().await?;
        let named = roots.iter().filter(|handle| *handle != DEFAULT_SESSION).count();
        if named > 0 && named + 1 >= self.owner.max_sandboxes {
            return Err(self.owner.too_many().into());
        }
        let slot = self.slot(&format!("s-{}", new_id()));
        // If the start fails or is cancelled, nobody has learnt the handle.
        let unclaimed = scopeguard::guard(&slot, |slot| {
            self.close_sandbox(slot);
            if let Some(persistent) = self.owner.persistent.clone() {
                let handle = slot.trunk.handle.clone();
                tokio::spawn(async move { persistent.remove(&handle, None).await });
            }
        });
        let session = Session::new(slot.clone(), slot.trunk.clone(), report);
        session.started().await?;
        ScopeGuard::into_inner(unclaimed);
        Ok(session)
    }

    /// Returns the new branch, and what it could not take along.
    pub async fn fork(&self, parent: &Session, point: Point) -> Result<(Session, Vec<String>)> {
        let forked: Forked = parent.operate(Operation::Fork(point)).await?;
        let branch = self.add_branch(&parent.slot, forked.branch);
        let session = Session::new(parent.slot.clone(), branch, parent.report.clone());
        Ok((session, losses(&forked.losses)))
    }

    /// Ends a branch, or a sandbox with all of its branches. Returns the handles that went.
    pub async fn close(&self, session: &Session) -> Result<Vec<String>> {
        let Session { slot, branch, .. } = session;
        if branch.number == TRUNK {
            let closed = self.close_with_saves(slot).await;
            if let Some(persistent) = &self.owner.persistent {
                persistent.remove(&branch.handle, None).await?;
            }
            return closed;
        }
        let mut exchange = session.request(&Request::Close { branch: branch.number }).await?;
        self.remove_branch(slot, branch);
        exchange.answer().await.map(|()| vec![session.handle()])
    }

    /// Ends each sandbox that no call has used for `limit`. Call it often, as it also notes which
    /// are busy. The next call in such a session resumes its save. Where it has none, that call says
    /// that it expired, and the one after works.
    pub fn expire_idle(&self, now: Instant, limit: Duration) {
        let slots = self.slots();
        slots.iter().for_each(|slot| slot.expire_if_idle(now, limit));
        let named = slots.iter().filter(|slot| slot.trunk.handle != DEFAULT_SESSION);
        let mut expired: Vec<_> =
            named.filter_map(|slot| Some((slot.vacant_since()?, slot))).collect();
        expired.sort_unstable_by_key(|(since, _)| *since);
        for (_, slot) in expired.into_iter().rev().skip(MAX_EXPIRED) {
            self.close_sandbox(slot);
        }
    }

    pub fn close_all(&self) {
        let names = std::mem::take(&mut *lock(&self.names));
        names.values().for_each(|(slot, _)| slot.close());
    }

    fn handles(&self) -> Vec<String> {
        let default = self.slot(DEFAULT_SESSION);
        let is_open = |slot: &Arc<Slot>| {
            Arc::ptr_eq(slot, &default) || slot.vacant_since().is_none() || slot.is_resuming()
        };
        self.slots().into_iter().filter(is_open).flat_map(|slot| handles_in(&slot)).collect()
    }

    /// Gives a slot to each sandbox that the back end keeps for us, and returns their handles.
    async fn adopt_all(&self) -> Result<BTreeSet<String>> {
        let Some(persistent) = &self.owner.persistent else { return Ok(BTreeSet::new()) };
        let listed = persistent.list().await?;
        self.slots().iter().for_each(|slot| slot.drop_broken_connection());
        listed.iter().for_each(|(handle, id)| self.slot(handle).adopt(id.clone()));
        Ok(listed.into_iter().map(|(handle, _)| handle).collect())
    }

    /// Catches up with the branches that other servers have made and closed.
    async fn adopt_branches(&self, session: &Session) -> Result<()> {
        let (slot, before) = (&session.slot, session.slot.branches());
        let open: Vec<BranchInfo> = session.request(&Request::Branches).await?.answer().await?;
        let open = open.iter().map(|info| info.branch).filter(|number| *number != TRUNK);
        let open: Vec<_> = open.take(MAX_STREAMS).collect();
        for closed in before.iter().skip(1).filter(|branch| !open.contains(&branch.number)) {
            self.remove_branch(slot, closed);
        }
        for number in open {
            self.add_branch(slot, number);
        }
        Ok(())
    }

    /// Every server gives a branch the same name, so they need not tell each other.
    fn add_branch(&self, slot: &Arc<Slot>, number: u32) -> Arc<Branch> {
        let branch = slot.add_branch(format!("{}.{number}", slot.trunk.handle), number);
        let mut names = lock(&self.names);
        if names.len() > 2 * MAX_EXPIRED {
            names.retain(|_, (_, branch)| branch.require_open().is_ok());
        }
        names.insert(branch.handle.clone(), (slot.clone(), branch.clone()));
        branch
    }

    fn remove_branch(&self, slot: &Slot, branch: &Arc<Branch>) {
        lock(&self.names).retain(|_, (_, other)| !Arc::ptr_eq(other, branch));
        slot.remove_branch(branch);
    }

    fn close_sandbox(&self, slot: &Arc<Slot>) -> Vec<String> {
        lock(&self.names).retain(|_, (other, _)| !Arc::ptr_eq(other, slot));
        let closed = handles_in(slot);
        slot.close();
        closed
    }

    /// Branches that came with a resumed save are known only to their slot.
    fn open_branch(&self, handle: &str) -> Option<(Arc<Slot>, Arc<Branch>)> {
        let slot = lock(&self.names).get(handle.split_once('.')?.0)?.0.clone();
        let branch = slot.branches().into_iter().find(|branch| branch.handle == handle)?;
        Some((slot, branch))
    }

    /// Makes one if there is none of that name.
    fn slot(&self, handle: &str) -> Arc<Slot> {
        self.slot_from(handle, Origin::Clean)
    }

    fn slot_from(&self, handle: &str, origin: Origin) -> Arc<Slot> {
        let new = || {
            let slot = Slot::new(handle.to_owned(), self.spec.clone(), self.owner.clone(), origin);
            (slot.clone(), slot.trunk.clone())
        };
        lock(&self.names).entry(handle.to_owned()).or_insert_with(new).0.clone()
    }

    fn slots(&self) -> Vec<Arc<Slot>> {
        let names = lock(&self.names);
        let trunks = names.values().filter(|(slot, branch)| Arc::ptr_eq(&slot.trunk, branch));
        trunks.map(|(slot, _)| slot.clone()).collect()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.close_all();
    }
}

fn handles_in(slot: &Slot) -> Vec<String> {
    slot.branches().iter().map(|branch| branch.handle.clone()).collect()
}
