//! One owner's sessions, each named by a handle.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use takeback_sandbox::Report;
use takeback_supervisor::wire::{Reason, Refusal, TRUNK, list};

use crate::sandbox::{Launcher, new_id};
use crate::slot::Slot;
use crate::{Error, Result, Session};

/// The handle of the session that a call uses when it names none.
pub const DEFAULT_SESSION: &str = "default";

/// Every sandbox ends when this is dropped.
pub struct Registry {
    launcher: Arc<Launcher>,
    workspace: Option<PathBuf>,
    most_sandboxes: usize,
    slots: Mutex<BTreeMap<String, Arc<Slot>>>,
}

impl Registry {
    /// With a `workspace`, every sandbox sees that folder. Without, each gets its own.
    pub fn new(launcher: Arc<Launcher>, workspace: Option<PathBuf>, most_sandboxes: usize) -> Self {
        Self { launcher, workspace, most_sandboxes, slots: Mutex::default() }
    }

    /// Starts the default session's sandbox without waiting for it.
    pub fn warm_up(&self) {
        self.default_slot().warm_up();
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
        let found = slot
            .zip(branch.ok())
            .and_then(|(slot, branch)| Some((slot.queue(branch)?, slot, branch)));
        match found {
            Some((queue, slot, branch)) => Ok(Session::new(slot, branch, queue, report)),
            None => Err(Error::UnknownSession {
                handle: handle.to_owned(),
                known: list(&self.handles(), ", "),
            }),
        }
    }

    /// Starts a separate sandbox, and waits until it is ready.
    pub async fn new_session(&self, report: Report) -> Result<Session> {
        self.default_slot();
        let handle = format!("s-{}", new_id());
        {
            let mut slots = self.slots();
            if slots.len() >= self.most_sandboxes {
                let message = format!(
                    "There are {} sandboxes, which is the limit (--max-sessions). End one with close_session, or use fork_session.",
                    slots.len()
                );
                return Err(Refusal::new(Reason::Limit, message).into());
            }
            slots.insert(
                handle.clone(),
                Slot::new(handle.clone(), self.launcher.clone(), self.workspace.clone()),
            );
        }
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
            return Ok(self.close_sandbox(session.root_handle()));
        }
        session.close_branch().await?;
        Ok(vec![session.handle()])
    }

    pub fn handles(&self) -> Vec<String> {
        self.default_slot();
        self.slots().values().flat_map(|slot| slot.handles()).collect()
    }

    pub fn close_all(&self) {
        std::mem::take(&mut *self.slots()).values().for_each(|slot| slot.close());
    }

    fn close_sandbox(&self, handle: &str) -> Vec<String> {
        let Some(slot) = self.slots().remove(handle) else { return Vec::new() };
        slot.close();
        slot.handles()
    }

    fn default_slot(&self) -> Arc<Slot> {
        let new =
            || Slot::new(DEFAULT_SESSION.to_owned(), self.launcher.clone(), self.workspace.clone());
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
        }
    }
}
