//! Holds one sandbox, which is started on first use and again after it is lost or expires.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use takeback_sandbox::Report;
use takeback_shared::lock;
use takeback_store::Name;
use takeback_wire::TRUNK;
use tokio::sync::OwnedSemaphorePermit;

use crate::branch::{Branch, DEFAULT_SESSION};
use crate::error::{Error, LinkFailure, Result};
use crate::launch::Launch;
use crate::owner::Owner;
use crate::resuming::{Origin, Start};
use crate::sandbox::Sandbox;
use crate::saving;
use crate::spec::Spec;
use crate::streams::one_line;
use crate::wording::refusal::Refusal;
use crate::wording::saves::resume_call;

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
    origin: Origin,
    /// The time of the save that was made as the last sandbox went idle.
    left_at: Option<u64>,
    is_saving_idle: bool,
    /// The last automatic save of a sandbox that was lost, for its successor to mention.
    lost_save: Option<Name>,
}

impl Slot {
    pub(crate) fn new(
        handle: String,
        spec: Arc<Spec>,
        owner: Arc<Owner>,
        origin: Origin,
    ) -> Arc<Self> {
        let (launch, permits, branches, unreported, known) = Default::default();
        let (left_at, is_saving_idle, lost_save) = Default::default();
        let last_used = Instant::now();
        let state = State {
            spec,
            launch,
            permits,
            branches,
            unreported,
            known,
            last_used,
            origin,
            left_at,
            is_saving_idle,
            lost_save,
        };
        Arc::new(Self { trunk: Branch::new(handle, TRUNK), owner, state: state.into() })
    }

    /// Starts the sandbox if there is none, and counts as a use.
    pub(crate) fn start(&self) -> Result<Launch> {
        self.drop_broken_connection();
        let State { spec, launch, permits, known, last_used, origin, left_at, .. } =
            &mut *lock(&self.state);
        self.trunk.require_open()?;
        *last_used = Instant::now();
        let handle = &self.trunk.handle;
        if permits.is_none() {
            *permits = Some(self.owner.permits(handle)?);
        }
        // Whoever had the save when no call was waiting for it may have stopped since.
        launch.take_if(|launch| matches!(launch.outcome(), Some(Err(Error::Refused(_)))));
        let archive = self.owner.archive.as_ref().filter(|_| !matches!(origin, Origin::Clean));
        let new = || match (archive, self.owner.persistent.clone()) {
            (Some(archive), _) => {
                let start = Start {
                    owner: self.owner.clone(),
                    archive: archive.clone(),
                    handle: handle.clone(),
                    origin: origin.clone(),
                    spec: spec.clone(),
                    left_at: *left_at,
                    known: known.clone(),
                };
                Launch::spawn(|report| start.run(report))
            }
            (None, Some(persistent)) => Launch::spawn(|report| {
                persistent.open(handle.clone(), known.clone(), spec.clone(), report)
            }),
            (None, None) => self.owner.pool.take(spec),
        };
        Ok(launch.get_or_insert_with(new).clone())
    }

    pub(crate) async fn sandbox(&self, report: &Report) -> Result<Arc<Sandbox>> {
        let started = self.start()?.wait(report).await;
        if let Ok(sandbox) = &started {
            self.take_in(&mut lock(&self.state), sandbox);
        }
        if let Err(error) = &started {
            // The next call tries again.
            let mut state = lock(&self.state);
            if state.launch.take_if(|launch| matches!(launch.outcome(), Some(Err(_)))).is_some() {
                state.permits = None;
                if matches!(error, Error::Lost(_) | Error::SaveGone) {
                    self.owner.pool.counts().lost += 1;
                    state.forget_sandbox(error.clone());
                }
            }
        }
        started
    }

    /// Ends the sandbox, if there is one, and puts a resumed one in its place.
    pub(crate) fn replace(&self, sandbox: Sandbox, spec: Arc<Spec>) -> Result<()> {
        let (state, sandbox) = (&mut *lock(&self.state), Arc::new(sandbox));
        self.trunk.require_open()?;
        if state.permits.is_none() {
            state.permits = Some(self.owner.permits(&self.trunk.handle)?);
        }
        state.launch.replace(Launch::ready(sandbox.clone())).into_iter().for_each(Launch::end);
        for branch in state.branches.drain(..) {
            let gone =
                format!("The branch '{}' went when its session resumed a save.", branch.handle);
            branch.end(Refusal::other(gone).into());
        }
        (state.spec, state.known, state.unreported, state.lost_save) = (spec, None, None, None);
        state.last_used = Instant::now();
        self.take_in(state, &sandbox);
        Ok(())
    }

    pub(crate) fn origin(&self) -> Origin {
        lock(&self.state).origin.clone()
    }

    /// Whether its next call may bring a save back.
    pub(crate) fn is_resuming(&self) -> bool {
        let state = lock(&self.state);
        let is_taken_in = |sandbox: Arc<Sandbox>| {
            sandbox.saver.get().is_some_and(|saver| saver.timer.get().is_some())
        };
        !matches!(state.origin, Origin::Clean) && !state.sandbox().is_some_and(is_taken_in)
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

    /// Ends the sandbox if no call has used it for `limit`, once it is saved.
    pub(crate) fn expire_if_idle(self: &Arc<Self>, now: Instant, limit: Duration) {
        self.drop_broken_connection();
        let mut state = lock(&self.state);
        if state.is_saving_idle {
            return;
        }
        let is_starting = state.launch.as_ref().is_some_and(|launch| launch.outcome().is_none());
        let sandbox = state.sandbox();
        if is_starting
            || sandbox.as_ref().is_some_and(|sandbox| sandbox.connection.is_busy())
            || state.branches.iter().chain([&self.trunk]).any(|each| each.queue.is_busy())
        {
            state.last_used = now;
        } else if now.saturating_duration_since(state.last_used) > limit {
            match sandbox {
                // Another server may be using it. If none is, it ends itself.
                Some(sandbox) if self.owner.persistent.is_some() => state.disconnect(&sandbox),
                Some(sandbox) if saving::due(&sandbox).is_some() => {
                    state.is_saving_idle = true;
                    tokio::spawn(self.clone().save_and_expire(sandbox, state.last_used, limit));
                }
                Some(sandbox) => self.expire(&mut state, &sandbox, limit, None),
                None => (state.launch, state.permits) = (None, None),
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
        if state.launch.is_none() && state.known.is_none() {
            state.known = Some(id);
            if self.owner.archive.as_ref().is_some_and(|its| its.storage.budget.is_some()) {
                state.come_back_from(Origin::Handle);
            }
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

    /// The first time that it sees a sandbox, begins its automatic saves and learns its branches.
    fn take_in(&self, state: &mut State, sandbox: &Arc<Sandbox>) {
        let handle = &self.trunk.handle;
        if !saving::attach(sandbox, &self.owner, handle)
            || !state.sandbox().is_some_and(|current| Arc::ptr_eq(&current, sandbox))
        {
            return;
        }
        if sandbox.saver.get().is_some_and(|saver| saver.name.is_automatic()) {
            state.origin = Origin::Clean;
        }
        if let Some(name) = state.lost_save.take() {
            let call = resume_call(&name);
            sandbox
                .notes
                .add(None, &format!("{call} brings back the last save of the lost state."));
        }
        if !sandbox.changes.tally().has_work {
            return;
        }
        let is_gone = |branch: &mut Arc<Branch>| !sandbox.branches.contains(&branch.number);
        for branch in state.branches.extract_if(.., is_gone) {
            branch.end(Error::BranchLost(branch.handle.clone()));
        }
        for &number in &sandbox.branches {
            if let Err(at) = state.branches.binary_search_by_key(&number, |branch| branch.number) {
                state.branches.insert(at, Branch::new(format!("{handle}.{number}"), number));
            }
        }
    }

    async fn save_and_expire(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        used: Instant,
        limit: Duration,
    ) {
        let written = saving::save_at_end(&sandbox).await;
        let mut state = lock(&self.state);
        state.is_saving_idle = false;
        // A call that came meanwhile keeps it.
        if state.last_used == used && state.sandbox().is_some_and(|its| Arc::ptr_eq(&its, &sandbox))
        {
            // A save of files alone is no way to go on.
            let whole = written.map(|it| it.summary).filter(|summary| summary.has_process);
            self.expire(&mut state, &sandbox, limit, whole.map(|summary| summary.saved_at));
        }
    }

    fn expire(&self, state: &mut State, sandbox: &Sandbox, limit: Duration, saved_at: Option<u64>) {
        self.owner.pool.counts().expired += 1;
        // Given up last, so that a sandbox which no longer counts has let go of its claim.
        let _permits = state.permits.take();
        let Some(saver) = sandbox.saver.get().filter(|_| saved_at.is_some()) else {
            let keeps_files = sandbox.host_workspace.is_some();
            return state.end(sandbox, Error::Expired { after: limit, keeps_files });
        };
        state.keep_workspace(sandbox);
        (state.launch, state.left_at) = (None, saved_at);
        state.come_back_from(match self.trunk.handle.as_str() {
            DEFAULT_SESSION => Origin::Save(saver.name.clone()),
            _ => Origin::Handle,
        });
        sandbox.end();
    }
}

impl State {
    fn sandbox(&self) -> Option<Arc<Sandbox>> {
        self.launch.as_ref()?.outcome()?.ok()
    }

    fn disconnect(&mut self, sandbox: &Sandbox) {
        sandbox.end();
        (self.launch, self.permits, self.known) = (None, None, Some(sandbox.id.clone()));
        // If it has gone by the next call, a save stands in for it only if that lacks nothing of ours.
        let lacks =
            saving::due(sandbox).is_some_and(|saver| !saving::is_up_to_date(sandbox, saver));
        if !lacks && sandbox.saver.get().is_some_and(|saver| saver.is_on()) {
            self.come_back_from(Origin::Handle);
        }
    }

    /// `--session` is never given up for another origin.
    fn come_back_from(&mut self, origin: Origin) {
        if !matches!(self.origin, Origin::Session(_)) {
            self.origin = origin;
        }
    }

    /// Its workspace goes to the next one.
    fn end(&mut self, sandbox: &Sandbox, loss: Error) {
        sandbox.end();
        self.forget_sandbox(loss);
        self.keep_workspace(sandbox);
        let saver = sandbox.saver.get().filter(|saver| lock(&saver.last).is_some());
        self.lost_save = saver.map(|saver| saver.name.clone()).filter(Name::is_automatic);
    }

    fn keep_workspace(&mut self, sandbox: &Sandbox) {
        if sandbox.host_workspace.as_ref().is_some_and(|folder| folder.exists()) {
            self.spec = self.spec.with_workspace(sandbox.host_workspace.clone());
        }
    }

    fn forget_sandbox(&mut self, loss: Error) {
        (self.launch, self.known, self.unreported) = (None, None, Some(loss));
        self.left_at = None;
        self.come_back_from(Origin::Clean);
        for branch in self.branches.drain(..) {
            branch.end(Error::BranchLost(branch.handle.clone()));
        }
    }
}
