//! Holds one sandbox, which is started on first use and again after it is lost or expires.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use takeback_sandbox::Report;
use takeback_shared::lock;
use takeback_wire::TRUNK;
use tokio::sync::OwnedSemaphorePermit;

use crate::branch::Branch;
use crate::error::{Error, LinkFailure, Result};
use crate::launch::Launch;
use crate::owner::Owner;
use crate::sandbox::Sandbox;
use crate::spec::Spec;
use crate::streams::one_line;

pub(crate) struct Slot {
    /// The first session, which outlasts each sandbox.
    pub trunk: Arc<Branch>,
    owner: Arc<Owner>,
    state: Mutex<State>,
}

struct State {
    spec: Arc<Spec>,
    launch: Option<Launch>,
    /// Its share of each limit on sandboxes. A lost sandbox leaves them to its successor.
    permits: Option<Vec<OwnedSemaphorePermit>>,
    /// The open branches but for the trunk.
    branches: Vec<Arc<Branch>>,
    /// A loss of state that the agent has yet to hear of.
    unreported: Option<Error>,
    /// The id of a sandbox that outlives our connections, to tell it from a successor.
    known: Option<String>,
    last_used: Instant,
}

impl Slot {
    pub(crate) fn new(handle: String, spec: Arc<Spec>, owner: Arc<Owner>) -> Arc<Self> {
        let (launch, permits, branches, unreported, known) = Default::default();
        let last_used = Instant::now();
        let state = State { spec, launch, permits, branches, unreported, known, last_used };
        Arc::new(Self { trunk: Branch::new(handle, TRUNK), owner, state: state.into() })
    }

    /// Starts the sandbox if there is none, and counts as a use.
    pub(crate) fn start(&self) -> Result<Launch> {
        self.drop_broken_connection();
        let State { spec, launch, permits, known, last_used, .. } = &mut *lock(&self.state);
        self.trunk.require_open()?;
        *last_used = Instant::now();
        let handle = &self.trunk.handle;
        if permits.is_none() {
            *permits = Some(self.owner.permits(handle)?);
        }
        let new = || match self.owner.persistent.clone() {
            Some(persistent) => Launch::spawn(|report| {
                persistent.open(handle.clone(), known.clone(), spec.clone(), report)
            }),
            None => self.owner.pool.take(spec),
        };
        Ok(launch.get_or_insert_with(new).clone())
    }

    pub(crate) async fn sandbox(&self, report: &Report) -> Result<Arc<Sandbox>> {
        let started = self.start()?.wait(report).await;
        if let Err(error) = &started {
            // The next call tries again.
            let mut state = lock(&self.state);
            if state.launch.take_if(|launch| matches!(launch.outcome(), Some(Err(_)))).is_some() {
                state.permits = None;
                if matches!(error, Error::Lost(_)) {
                    self.owner.pool.counts().lost += 1;
                    state.forget_sandbox(error.clone());
                }
            }
        }
        started
    }

    /// Fails once for each loss of state that no call of the agent's has met.
    pub(crate) fn report_loss(&self) -> Result<()> {
        lock(&self.state).unreported.take().map_or(Ok(()), Err)
    }

    /// Ends a sandbox whose link has failed, unless it can be reached afresh.
    pub(crate) async fn lose(&self, sandbox: &Sandbox, cause: &io::Error) -> Error {
        if let Err(closed) = self.trunk.require_open() {
            return closed;
        }
        tracing::warn!(
            "The link to sandbox {} failed: {}",
            sandbox.id,
            one_line(&cause.to_string())
        );
        let fault = LinkFailure::guests_fault(cause);
        let handle = &self.trunk.handle;
        let error = Error::Lost(match &self.owner.persistent {
            None => fault.unwrap_or(LinkFailure::Killed),
            Some(persistent) if persistent.has_lost(handle, &sandbox.id, fault.is_some()).await => {
                fault.unwrap_or(LinkFailure::PodGone)
            }
            Some(_) => return Error::Disconnected(fault.unwrap_or(LinkFailure::Cut)),
        });
        let mut state = lock(&self.state);
        let is_current = state.sandbox().is_some_and(|current| std::ptr::eq(&*current, sandbox));
        if is_current || (state.launch.is_none() && state.known.as_ref() == Some(&sandbox.id)) {
            self.owner.pool.counts().lost += 1;
            state.end(sandbox, error.clone());
        }
        error
    }

    /// Ends the sandbox if no call has used it for `limit`.
    pub(crate) fn expire_if_idle(&self, now: Instant, limit: Duration) {
        self.drop_broken_connection();
        let mut state = lock(&self.state);
        let is_starting = state.launch.as_ref().is_some_and(|launch| launch.outcome().is_none());
        let sandbox = state.sandbox();
        if is_starting
            || sandbox.as_ref().is_some_and(|sandbox| sandbox.connection.is_busy())
            || state.branches.iter().chain([&self.trunk]).any(|each| each.queue.is_busy())
        {
            state.last_used = now;
        } else if now.saturating_duration_since(state.last_used) > limit {
            (state.launch, state.permits) = (None, None);
            match sandbox {
                // Another server may be using it. If none is, it ends itself.
                Some(sandbox) if self.owner.persistent.is_some() => state.disconnect(&sandbox),
                Some(sandbox) => {
                    self.owner.pool.counts().expired += 1;
                    let keeps_files = sandbox.host_workspace.is_some();
                    state.end(&sandbox, Error::Expired { after: limit, keeps_files });
                }
                None => {}
            }
        }
    }

    /// Whether other servers may be using its sandbox.
    pub(crate) fn is_shared(&self) -> bool {
        self.owner.persistent.is_some()
    }

    /// Whether it is shared and has a sandbox, which another server may have started.
    pub(crate) async fn has_shared_sandbox(&self) -> bool {
        let Some(persistent) = &self.owner.persistent else { return false };
        let is_ours = |(handle, _): &(String, String)| *handle == self.trunk.handle;
        self.current().is_some() || persistent.list().await.is_ok_and(|all| all.iter().any(is_ours))
    }

    /// Leaves a loss for the next call to report, as the one that met it has already replied.
    pub(crate) fn keep_loss(&self, loss: Error) {
        lock(&self.state).unreported = Some(loss);
    }

    /// The sandbox, if one has started.
    pub(crate) fn current(&self) -> Option<Arc<Sandbox>> {
        lock(&self.state).sandbox()
    }

    /// Notes a sandbox that another server started, unless we have one of our own to account for.
    pub(crate) fn adopt(&self, id: String) {
        let mut state = lock(&self.state);
        if state.launch.is_none() {
            state.known.get_or_insert(id);
        }
    }

    /// Where a sandbox outlives our connection, the next call finds out whether it is still there.
    pub(crate) fn drop_broken_connection(&self) {
        if self.owner.persistent.is_some() {
            let mut state = lock(&self.state);
            if let Some(sandbox) = state.sandbox().filter(|each| each.connection.has_ended()) {
                state.disconnect(&sandbox);
            }
        }
    }

    /// When it was last used, if it has no sandbox and counts against no limit.
    pub(crate) fn vacant_since(&self) -> Option<Instant> {
        let state = lock(&self.state);
        state.permits.is_none().then_some(state.last_used)
    }

    pub(crate) fn close(&self) {
        let mut state = lock(&self.state);
        state.permits = None;
        state.branches.drain(..).for_each(|branch| branch.end(Error::closed()));
        self.trunk.end(Error::closed());
        state.launch.take().into_iter().for_each(Launch::end);
    }

    /// The trunk first, and then in the order in which they were made.
    pub(crate) fn branches(&self) -> Vec<Arc<Branch>> {
        [&self.trunk].into_iter().chain(&lock(&self.state).branches).cloned().collect()
    }

    /// Gives the one that is open under this number, if there is one.
    pub(crate) fn add_branch(&self, handle: String, number: u32) -> Arc<Branch> {
        let branches = &mut lock(&self.state).branches;
        let index = branches.binary_search_by_key(&number, |branch| branch.number);
        let index = index.inspect_err(|&at| branches.insert(at, Branch::new(handle, number)));
        branches[index.unwrap_or_else(|at| at)].clone()
    }

    pub(crate) fn remove_branch(&self, branch: &Arc<Branch>) {
        lock(&self.state).branches.retain(|other| !Arc::ptr_eq(other, branch));
        branch.end(Error::closed());
    }
}

impl State {
    fn sandbox(&self) -> Option<Arc<Sandbox>> {
        self.launch.as_ref()?.outcome()?.ok()
    }

    fn disconnect(&mut self, sandbox: &Sandbox) {
        sandbox.end();
        (self.launch, self.permits, self.known) = (None, None, Some(sandbox.id.clone()));
    }

    /// Its workspace goes to the next one.
    fn end(&mut self, sandbox: &Sandbox, loss: Error) {
        sandbox.end();
        self.forget_sandbox(loss);
        if sandbox.host_workspace.as_ref().is_some_and(|folder| folder.exists()) {
            self.spec = self.spec.with_workspace(sandbox.host_workspace.clone());
        }
    }

    fn forget_sandbox(&mut self, loss: Error) {
        (self.launch, self.known, self.unreported) = (None, None, Some(loss));
        for branch in self.branches.drain(..) {
            branch.end(Error::BranchLost(branch.handle.clone()));
        }
    }
}
