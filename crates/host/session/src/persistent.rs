//! Sessions whose sandboxes outlive this server, and that other servers may be using too.
//!
//! A slot is then only this server's connection. The back end knows which sandboxes exist, and
//! each supervisor knows its branches and when it has been idle for too long.

use std::sync::Arc;
use std::time::Duration;

use takeback_sandbox::{Address, Backend, Report, Residence, Resident};

use crate::error::{Error, LinkFailure, Result};
use crate::sandbox::Sandbox;
use crate::{Refusal, Spec};

/// An owner whose sandboxes outlive this server, if the back end can keep them.
#[derive(Clone)]
pub struct Tenant {
    /// Servers that use the same name share the same sessions.
    pub name: String,
    /// How long a sandbox lasts when no server asks anything of it.
    pub idle: Duration,
}

/// One owner's view of a back end that keeps sandboxes.
#[derive(Clone)]
pub(crate) struct PersistentSandboxes {
    backend: Arc<dyn Backend>,
    tenant: Tenant,
}

impl PersistentSandboxes {
    /// None if the back end's sandboxes end with their server.
    pub(crate) fn new(backend: &Arc<dyn Backend>, tenant: Tenant) -> Option<Self> {
        backend.residence()?;
        Some(Self { backend: backend.clone(), tenant })
    }

    pub(crate) fn idle(&self) -> Duration {
        self.tenant.idle
    }

    /// Joins the handle's sandbox or starts one, unless the one that was `known` has gone.
    pub(crate) async fn open(
        self,
        handle: String,
        known: Option<String>,
        spec: Arc<Spec>,
        report: Report,
    ) -> Result<Sandbox> {
        if let Some(known) = known
            && !self.list().await?.iter().any(|(_, id)| *id == known)
        {
            return Err(Error::Lost(LinkFailure::PodGone));
        }
        let (address, limits) = (self.address(&handle), spec.hard_limits());
        let joined =
            self.residence().join_or_start(&address, self.tenant.idle, limits, &report).await;
        let Resident { id, launched } =
            joined.map_err(|error| Error::NotStarted(format!("{error:#}")))?;
        let started = Sandbox::connect(id.clone(), launched, &spec, false, report).await;
        // A supervisor whose Python did not start would give that answer for ever.
        if let Err(Error::Refused(refusal)) = started {
            self.remove(&handle, Some(&id)).await?;
            return Err(Error::NotStarted(refusal.message));
        }
        started
    }

    /// After a request has failed, whether its sandbox is known to be gone. One that `misbehaved`
    /// and cannot be reached afresh is ended.
    pub(crate) async fn has_lost(&self, handle: &str, id: &str, misbehaved: bool) -> bool {
        match self.residence().probe(&self.address(handle)).await {
            Ok(present) => present.as_deref() != Some(id),
            Err(_) => misbehaved && self.remove(handle, Some(id)).await.is_ok(),
        }
    }

    /// The handle and id of each sandbox.
    pub(crate) async fn list(&self) -> Result<Vec<(String, String)>> {
        let listed = self.residence().list(&self.tenant.name).await;
        Ok(listed
            .map_err(|error| Refusal::other(format!("Cannot look for sessions: {error:#}")))?)
    }

    pub(crate) async fn remove(&self, handle: &str, id: Option<&str>) -> Result<()> {
        let removed = self.residence().remove(&self.address(handle), id).await;
        Ok(removed.map_err(|error| Refusal::other(format!("Cannot end the sandbox: {error:#}")))?)
    }

    fn address(&self, handle: &str) -> Address {
        Address { owner: self.tenant.name.clone(), handle: handle.to_owned() }
    }

    fn residence(&self) -> &dyn Residence {
        self.backend.residence().expect("checked by `new`")
    }
}
