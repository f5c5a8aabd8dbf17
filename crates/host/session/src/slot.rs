//! The place of one sandbox, which is started on first use and again after it is lost or expires.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use takeback_sandbox::Report;
use takeback_wire::TRUNK;
use tokio::sync::OwnedSemaphorePermit;

use crate::owner::Owner;
use crate::pool::count;
use crate::resident::{GONE, Tenancy};
use crate::sandbox::Sandbox;
use crate::start::Start;
use crate::{Error, Result};

pub(crate) struct Slot {
    /// The handle of its first session. A branch's handle adds a dot and a number.
    pub handle: String,
    owner: Arc<Owner>,
    state: Mutex<State>,
}

/// Calls take turns on this, in the order in which they came.
pub(crate) type Queue = Arc<tokio::sync::Mutex<()>>;

struct State {
    start: Option<Start>,
    /// Its share of each limit on sandboxes. A lost sandbox leaves them to its successor.
    places: Option<Vec<OwnedSemaphorePermit>>,
    workspace: Option<PathBuf>,
    queues: BTreeMap<u32, Queue>,
    attachments: Vec<(u32, Arc<dyn Any + Send + Sync>)>,
    /// Branches that went with the last sandbox.
    ended_branches: BTreeSet<u32>,
    /// A loss of state that the agent has yet to hear of.
    untold: Option<Error>,
    /// The id of a sandbox that outlives our connections, to tell it from a successor.
    known: Option<String>,
    last_used: Instant,
    is_closed: bool,
}

impl Slot {
    pub(crate) fn new(handle: String, owner: Arc<Owner>) -> Arc<Self> {
        let state = Mutex::new(State {
            start: None,
            places: None,
            workspace: owner.workspace.clone(),
            queues: BTreeMap::from([(TRUNK, Queue::default())]),
            attachments: Vec::new(),
            ended_branches: BTreeSet::new(),
            untold: None,
            known: None,
            last_used: Instant::now(),
            is_closed: false,
        });
        Arc::new(Self { handle, owner, state })
    }

    /// Starts the sandbox if there is none, and counts as a use.
    pub(crate) fn start(&self) -> Result<Start> {
        self.drop_broken_connection();
        let state = &mut *self.state();
        if state.is_closed {
            return Err(Error::closed());
        }
        state.last_used = Instant::now();
        if state.places.is_none() {
            state.places = Some(self.owner.places(&self.handle)?);
        }
        let start = || match self.owner.tenancy.clone() {
            Some(tenancy) => {
                Start::by(|report| tenancy.open(self.handle.clone(), state.known.clone(), report))
            }
            None => self.owner.pool.start(state.workspace.clone()),
        };
        Ok(state.start.get_or_insert_with(start).clone())
    }

    pub(crate) async fn sandbox(&self, report: &Report) -> Result<Arc<Sandbox>> {
        let started = self.start()?.wait(report).await;
        if let Err(error) = &started {
            // The next call tries again.
            let mut state = self.state();
            if state.start.take_if(|start| matches!(start.outcome(), Some(Err(_)))).is_some() {
                state.places = None;
                if matches!(error, Error::Lost(_)) {
                    count(&self.owner.pool.counts.lost);
                    state.forget_sandbox();
                    state.untold = Some(error.clone());
                }
            }
        }
        started
    }

    /// Fails once for each loss of state that no call of the agent's has met.
    pub(crate) fn tell(&self) -> Result<()> {
        self.state().untold.take().map_or(Ok(()), Err)
    }

    /// Ends a sandbox that has failed. Its workspace goes to the next one.
    pub(crate) async fn lose(&self, sandbox: &Sandbox, cause: &io::Error, is_told: bool) -> Error {
        let fault = match cause.kind() {
            io::ErrorKind::TimedOut => {
                Some("it stopped answering for longer than --heartbeat-timeout")
            }
            io::ErrorKind::InvalidData => Some("it sent a message that makes no sense"),
            _ => None,
        };
        tracing::debug!("The link to sandbox {} failed: {cause}", sandbox.id);
        let how = match self.tenancy() {
            None => fault.unwrap_or("it was killed or removed"),
            Some(tenancy) if tenancy.has_lost(&self.handle, &sandbox.id, fault.is_some()).await => {
                fault.unwrap_or(GONE)
            }
            Some(_) => return Error::Disconnected(fault.unwrap_or("it was cut")),
        };
        let mut state = self.state();
        let error = Error::Lost(how.to_owned());
        let is_this = |start: &mut Start| matches!(start.outcome(), Some(Ok(current)) if std::ptr::eq(&*current, sandbox));
        let was_this = state.start.is_none() && state.known.as_ref() == Some(&sandbox.id);
        if state.start.take_if(is_this).is_some() || was_this {
            count(&self.owner.pool.counts.lost);
            state.end(sandbox);
            state.untold = Some(error.clone());
        }
        if is_told {
            state.untold = None;
        }
        if state.is_closed { Error::closed() } else { error }
    }

    /// Ends the sandbox if no call has used it for `limit`. Its workspace goes to the next one.
    pub(crate) fn expire_if_idle(&self, now: Instant, limit: Duration) {
        self.drop_broken_connection();
        let mut state = self.state();
        let outcome = state.start.as_ref().map(Start::outcome);
        let is_starting = matches!(outcome, Some(None));
        let sandbox = outcome.flatten().and_then(Result::ok);
        if is_starting
            || sandbox.as_ref().is_some_and(|sandbox| sandbox.connection.is_busy())
            || state.queues.values().any(|queue| queue.try_lock().is_err())
        {
            state.last_used = now;
        } else if now.saturating_duration_since(state.last_used) > limit {
            if let Some(sandbox) = sandbox.as_ref().filter(|_| self.tenancy().is_some()) {
                // Another server may be using it. If none is, it ends itself.
                return state.disconnect(sandbox);
            }
            (state.start, state.places) = (None, None);
            if let Some(sandbox) = sandbox {
                count(&self.owner.pool.counts.expired);
                state.end(&sandbox);
                let keeps_files = sandbox.host_workspace.is_some();
                state.untold = Some(Error::Expired { after: limit, keeps_files });
            }
        }
    }

    /// The sandbox, if one has started.
    pub(crate) fn current(&self) -> Option<Arc<Sandbox>> {
        self.state().start.as_ref()?.outcome()?.ok()
    }

    pub(crate) fn tenancy(&self) -> Option<&Tenancy> {
        self.owner.tenancy.as_ref()
    }

    /// Notes a sandbox that another server started, unless we have one of our own to account for.
    pub(crate) fn adopt(&self, id: String) {
        let mut state = self.state();
        if state.start.is_none() {
            state.known.get_or_insert(id);
        }
    }

    /// Where a sandbox outlives our connection, the next call finds out whether it is still there.
    pub(crate) fn drop_broken_connection(&self) {
        if self.tenancy().is_some() {
            let mut state = self.state();
            let sandbox = state.start.as_ref().and_then(Start::outcome).and_then(Result::ok);
            if let Some(sandbox) = sandbox.filter(|sandbox| sandbox.connection.has_ended()) {
                state.disconnect(&sandbox);
            }
        }
    }

    /// When it was last used, if it has no sandbox and counts against no limit.
    pub(crate) fn vacant_since(&self) -> Option<Instant> {
        let state = self.state();
        state.places.is_none().then_some(state.last_used)
    }

    pub(crate) fn close(&self) {
        let mut state = self.state();
        (state.is_closed, state.places) = (true, None);
        // An attachment may hold its session, and so this slot.
        state.attachments.clear();
        if let Some(start) = state.start.take() {
            start.end();
        }
    }

    pub(crate) fn queue(&self, branch: u32) -> Option<Queue> {
        self.state().queues.get(&branch).cloned()
    }

    pub(crate) fn branches(&self) -> Vec<u32> {
        self.state().queues.keys().copied().collect()
    }

    pub(crate) fn has_ended_branch(&self, branch: u32) -> bool {
        self.state().ended_branches.contains(&branch)
    }

    pub(crate) fn add_branch(&self, branch: u32) -> Queue {
        let mut state = self.state();
        state.ended_branches.remove(&branch);
        state.queues.entry(branch).or_default().clone()
    }

    pub(crate) fn remove_branch(&self, branch: u32) {
        self.state().queues.remove(&branch);
        self.state().attachments.retain(|(owner, _)| *owner != branch);
    }

    pub(crate) fn attachment<T: Default + Send + Sync + 'static>(&self, branch: u32) -> Arc<T> {
        let mut state = self.state();
        let mut owned = state.attachments.iter().filter(|(owner, _)| *owner == branch);
        owned.find_map(|(_, value)| value.clone().downcast().ok()).unwrap_or_else(|| {
            let value = Arc::new(T::default());
            if !state.is_closed {
                state.attachments.push((branch, value.clone()));
            }
            value
        })
    }

    pub(crate) fn handle_of(&self, branch: u32) -> String {
        if branch == TRUNK { self.handle.clone() } else { format!("{}.{branch}", self.handle) }
    }

    pub(crate) fn handles(&self) -> Vec<String> {
        self.state().queues.keys().map(|branch| self.handle_of(*branch)).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn disconnect(&mut self, sandbox: &Sandbox) {
        sandbox.end();
        (self.start, self.places, self.known) = (None, None, Some(sandbox.id.clone()));
    }

    fn forget_sandbox(&mut self) {
        self.known = None;
        self.ended_branches = self.queues.split_off(&(TRUNK + 1)).into_keys().collect();
        self.attachments.retain(|(branch, _)| *branch == TRUNK);
    }

    fn end(&mut self, sandbox: &Sandbox) {
        sandbox.end();
        self.forget_sandbox();
        if let Some(workspace) = sandbox.host_workspace.clone().filter(|folder| folder.exists()) {
            self.workspace = Some(workspace);
        }
    }
}
