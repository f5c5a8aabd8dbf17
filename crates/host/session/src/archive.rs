//! One owner's saved sessions: finding, opening and claiming them among other servers.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use takeback_sandbox::Report;
use takeback_store::{self as store, Claim, Holder, Listed, Name, Reading, Saves, Summary};
use takeback_wire::{Digest, list};
use tokio::time::{sleep, timeout};

use crate::branch::DEFAULT_SESSION;
use crate::error::Result;
use crate::pieces::PieceSource;
use crate::storage::{POLL_INTERVAL, Storage, blocking};
use crate::wording::refusal::Refusal;

/// How long a holder has to show that it is stopping, since its signal may be on the way.
const CLAIM_GRACE: Duration = Duration::from_secs(1);
/// A list is still worth having without the save of a server that is slow to stop.
const LISTING_WAIT: Duration = Duration::from_secs(30);

pub struct Archive {
    pub(crate) storage: Arc<Storage>,
    pub(crate) saves: Saves,
    /// The owner's `--workspace`, which saves refer to and do not copy.
    pub(crate) workspace: Option<String>,
    pub(crate) handles: Handles,
    /// Saves that nobody waits for go one at a time.
    pub(crate) background: tokio::sync::Mutex<()>,
}

/// How far the handle of a session reaches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handles {
    /// It ends with its server.
    OneServer,
    /// It brings its save back on any server, one at a time.
    AnyServer,
    /// The same, and servers use its sandbox together.
    Shared,
}

impl Archive {
    /// Without a `grant`, they are those of the user who runs the server.
    pub fn new(
        storage: Arc<Storage>,
        grant: Option<&str>,
        workspace: Option<&Path>,
        handles: Handles,
    ) -> Arc<Self> {
        let saves = storage.store.saves(grant);
        let workspace = workspace.map(|folder| folder.display().to_string());
        Arc::new(Self { storage, saves, workspace, handles, background: Default::default() })
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.handles == Handles::Shared
    }

    /// Those that can be read, newest first.
    pub(crate) async fn list(&self, report: &Report) -> Result<Vec<(Name, Summary)>> {
        let _ = timeout(LISTING_WAIT, self.storage.await_stopping(report)).await;
        self.list_now().await
    }

    /// The automatic saves of the sessions that have had this handle, newest first.
    pub(crate) async fn of_handle(&self, handle: &str) -> Result<Vec<Name>> {
        let all = self.list_now().await?.into_iter();
        let its = all.filter(|(name, summary)| {
            // Every server has a default session of its own, unless they share that too.
            let is_the_same = handle != DEFAULT_SESSION || (summary.is_shared && self.is_shared());
            name.is_automatic() && summary.handle == handle && is_the_same
        });
        Ok(its.map(|(name, _)| name).collect())
    }

    /// Whether a save is from the same work as this server's.
    pub(crate) fn is_from_here(&self, summary: &Summary) -> bool {
        match (&self.workspace, &summary.workspace) {
            (Some(ours), Some(its)) => ours == its,
            _ => summary.folder.is_some() && summary.folder == self.storage.holder.folder,
        }
    }

    /// None if there is no such save.
    pub(crate) async fn open(&self, name: &Name) -> Result<Option<Arc<Reading>>> {
        let (saves, name) = (self.saves.clone(), name.clone());
        blocking(move || match saves.open(&name) {
            Err(store::Error::NotFound) => Ok(None),
            opened => opened.map(|reading| Some(Arc::new(reading))),
        })
        .await
    }

    pub(crate) async fn no_such_save(&self, name: &Name) -> Refusal {
        let known = self.list_now().await.unwrap_or_default();
        let known: Vec<_> = known.iter().map(|(name, _)| format!("'{name}'")).collect();
        Refusal::other(format!("No saved session named '{name}'. Known: {}.", list(&known, ", ")))
    }

    /// Waits for a holder that is stopping or only saving. Any other is the inner error.
    pub async fn claim(
        &self,
        name: &Name,
        is_lasting: bool,
        report: &Report,
    ) -> Result<std::result::Result<Arc<Claim>, Holder>> {
        let (servers, mut since) = (self.storage.store.servers(), Instant::now());
        loop {
            let (saves, name) = (self.saves.clone(), name.clone());
            let us = Holder { is_lasting, ..self.storage.holder.clone() };
            // Read first: a holder that ends after the attempt must not seem to be staying.
            let (stopping, has_had_time) = (servers.clone(), since.elapsed() > CLAIM_GRACE);
            let attempt = blocking(move || Ok((stopping.stopping(), saves.claim(&name, &us)?)));
            let (stopping, holder) = match attempt.await? {
                (_, Ok(claim)) => return Ok(Ok(Arc::new(claim))),
                (stopping, Err(holder)) => (stopping, holder),
            };
            let is_other = holder.server != self.storage.holder.server;
            if (is_other && stopping.contains(&holder.server))
                || (!holder.is_lasting && !holder.server.is_empty())
            {
                report("Waiting for another server to finish its save");
                since = Instant::now();
            } else if has_had_time {
                return Ok(Err(holder));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn list_now(&self) -> Result<Vec<(Name, Summary)>> {
        let saves = self.saves.clone();
        let all = blocking(move || saves.list()).await?.into_iter();
        Ok(all.filter_map(|Listed { name, summary }| Some((name, summary.ok()?))).collect())
    }
}

impl PieceSource for Reading {
    fn get(&self, digest: Digest) -> io::Result<Vec<u8>> {
        Reading::get(self, &digest.0).map_err(io::Error::other)
    }
}
