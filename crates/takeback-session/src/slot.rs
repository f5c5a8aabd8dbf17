//! The place of one sandbox, which is started on first use and again after it is lost.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use takeback_sandbox::Report;
use takeback_supervisor::wire::{Refusal, TRUNK};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::sandbox::{Launcher, Sandbox};
use crate::{Error, Result};

pub(crate) struct Slot {
    /// The handle of its first session. A branch's handle adds a dot and a number.
    pub handle: String,
    launcher: Arc<Launcher>,
    state: Mutex<State>,
}

/// Calls take turns on this, in the order in which they came.
pub(crate) type Queue = Arc<tokio::sync::Mutex<()>>;

struct State {
    start: Option<Start>,
    workspace: Option<PathBuf>,
    queues: BTreeMap<u32, Queue>,
    attachments: Vec<(u32, Arc<dyn Any + Send + Sync>)>,
    is_closed: bool,
}

#[derive(Clone)]
struct Start {
    sandbox: Shared<BoxFuture<'static, Result<Arc<Sandbox>>>>,
    progress: watch::Receiver<String>,
    task: AbortHandle,
}

impl Slot {
    pub(crate) fn new(
        handle: String,
        launcher: Arc<Launcher>,
        workspace: Option<PathBuf>,
    ) -> Arc<Self> {
        let queues = BTreeMap::from([(TRUNK, Queue::default())]);
        let state = Mutex::new(State {
            start: None,
            workspace,
            queues,
            attachments: Vec::new(),
            is_closed: false,
        });
        Arc::new(Self { handle, launcher, state })
    }

    /// Starts the sandbox in the background, so that a cancelled call does not undo the work.
    pub(crate) fn warm_up(&self) {
        let mut state = self.state();
        if state.start.is_some() || state.is_closed {
            return;
        }
        let (latest, progress) = watch::channel(String::new());
        let report: Report = Arc::new(move |line| {
            if !line.starts_with("Starting Python") {
                tracing::info!("{line}");
            }
            latest.send_replace(line.to_owned());
        });
        let (launcher, workspace) = (self.launcher.clone(), state.workspace.clone());
        let task = tokio::spawn(async move {
            let launched = launcher.launch(workspace, report).await;
            launched.inspect_err(|error| tracing::error!("{error}")).map(Arc::new)
        });
        let abort = task.abort_handle();
        let sandbox = task.map(|joined| joined.unwrap_or_else(|_| Err(closed()))).boxed().shared();
        state.start = Some(Start { sandbox, progress, task: abort });
    }

    pub(crate) async fn sandbox(&self, report: &Report) -> Result<Arc<Sandbox>> {
        self.warm_up();
        let Start { mut sandbox, mut progress, .. } =
            self.state().start.clone().ok_or_else(closed)?;
        progress.mark_changed();
        let started = loop {
            tokio::select! {
                biased;
                started = &mut sandbox => break started,
                Ok(()) = progress.changed() => report(&progress.borrow_and_update()),
            }
        };
        if started.is_err() {
            // The next call tries again.
            self.state().start.take_if(|start| start.sandbox.peek().is_some_and(Result::is_err));
        }
        started
    }

    /// Ends a sandbox that has failed. Its workspace goes to the next one.
    pub(crate) fn lose(&self, sandbox: &Sandbox, how: &str) -> Error {
        let mut state = self.state();
        let is_this = |start: &mut Start| matches!(start.sandbox.peek(), Some(Ok(current)) if current.id == sandbox.id);
        if state.start.take_if(is_this).is_some() {
            sandbox.end();
            state.queues.retain(|branch, _| *branch == TRUNK);
            state.attachments.retain(|(branch, _)| *branch == TRUNK);
            if let Some(workspace) = sandbox.host_workspace.clone().filter(|folder| folder.exists())
            {
                state.workspace = Some(workspace);
            }
        }
        if state.is_closed { closed() } else { Error::Lost(how.to_owned()) }
    }

    pub(crate) fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        // An attachment may hold its session, and so this slot.
        state.attachments.clear();
        if let Some(start) = state.start.take() {
            start.task.abort();
            if let Some(Ok(sandbox)) = start.sandbox.now_or_never() {
                sandbox.end();
            }
        }
    }

    pub(crate) fn queue(&self, branch: u32) -> Option<Queue> {
        self.state().queues.get(&branch).cloned()
    }

    pub(crate) fn add_branch(&self, branch: u32) -> Queue {
        self.state().queues.entry(branch).or_default().clone()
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

fn closed() -> Error {
    Refusal::other("The session was closed while this call ran.").into()
}
