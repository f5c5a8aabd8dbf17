//! Starts a sandbox from a saved session.

use std::path::PathBuf;
use std::sync::Arc;

use takeback_sandbox::Report;
use takeback_shared::lock;
use takeback_store::{Claim, Name, Reading};
use takeback_wire::saved::{Resume, Resumed};
use takeback_wire::{Digest, MAX_STREAMS, TRUNK};

use crate::archive::Archive;
use crate::error::{Error, LinkFailure, Result};
use crate::owner::Owner;
use crate::pieces;
use crate::sandbox::{Purpose, Sandbox};
use crate::saver::{Saver, claim_name};
use crate::spec::Spec;
use crate::wording::refusal::Refusal;
use crate::wording::saves as words;

/// What a session's next sandbox starts from.
#[derive(Clone, Default)]
pub(crate) enum Origin {
    #[default]
    Clean,
    /// The save of `--session`, which need not exist yet.
    Session(Name),
    /// The newest automatic save of its handle, whichever server made that.
    Handle,
    /// An automatic save that only this server knows to be the session's.
    Save(Name),
}

/// A save that is to be resumed.
pub(crate) struct Source {
    pub name: Name,
    pub reading: Arc<Reading>,
    /// Whether to fill `/app`.
    pub fills_workspace: bool,
    pub with_process: bool,
    /// As in [`Resume`].
    pub is_trial: bool,
}

/// The start of a session whose [`Origin`] is not clean.
pub(crate) struct Start {
    pub owner: Arc<Owner>,
    pub archive: Arc<Archive>,
    pub handle: String,
    pub origin: Origin,
    pub spec: Arc<Spec>,
    /// When this server saved the session as it went idle. Its `/app` is as that save has it.
    pub left_at: Option<u64>,
    /// The id of the shared sandbox that it last had.
    pub known: Option<String>,
}

impl Source {
    pub(crate) fn new(name: Name, reading: Arc<Reading>, archive: &Archive) -> Self {
        let with_process = reading.manifest.summary.has_process;
        Self {
            name,
            reading,
            fills_workspace: archive.workspace.is_none(),
            with_process,
            is_trial: false,
        }
    }

    /// Whether the session will hold all that the save does, and so may be saved in its place.
    pub(crate) fn is_whole(&self, archive: &Archive) -> bool {
        let summary = &self.reading.manifest.summary;
        self.with_process == summary.has_process
            && !(summary.has_files && archive.workspace.is_some())
    }

    /// In a new sandbox of no session's. Also returns what there is to say about it.
    pub(crate) async fn launch(
        &self,
        owner: &Owner,
        archive: &Archive,
        spec: Arc<Spec>,
        report: &Report,
    ) -> Result<(Sandbox, String)> {
        let purpose = Purpose::Resume(self.reading.manifest.contents.environment.clone());
        let backend = owner.pool.backend.clone();
        let sandbox = Sandbox::launch(backend, spec, purpose, report.clone()).await?;
        self.resume_in(sandbox, archive, report).await
    }

    pub(crate) async fn resume_in(
        &self,
        mut sandbox: Sandbox,
        archive: &Archive,
        report: &Report,
    ) -> Result<(Sandbox, String)> {
        report(&format!("Resuming '{}'", self.name));
        let (manifest, process) = (&self.reading.manifest, self.with_process);
        let root = Digest(manifest.contents.root);
        let resume =
            Resume { root, workspace: self.fills_workspace, process, is_trial: self.is_trial };
        let resumed: Resumed =
            pieces::resume(&sandbox.connection, resume, self.reading.clone()).await?;
        let numbers = resumed.branches.iter().map(|branch| branch.branch);
        sandbox.branches = numbers.filter(|number| *number != TRUNK).take(MAX_STREAMS).collect();
        sandbox.changes.mark_work();
        if self.is_whole(archive) {
            lock(&sandbox.own_saves).insert(self.name.clone(), manifest.summary.saved_at);
        }
        for &branch in [TRUNK].iter().chain(&sandbox.branches) {
            let reply = manifest.contents.last_replies.get(&branch);
            let unfinished = resumed.unfinished.iter().find(|(its, _)| *its == branch);
            let words = words::cell_before_resume(&self.name, reply, unfinished);
            sandbox.last_cells.resume(branch, reply.cloned(), words);
        }
        let wanted = &manifest.contents.environment;
        let today = words::Today {
            workspace: archive.workspace.as_deref(),
            has_other_environment: process && *wanted != sandbox.environment_name(),
            with_process: process,
        };
        let text = words::resumed(&self.name, &manifest.summary, &resumed, &today);
        sandbox.started = resumed.started;
        Ok((sandbox, text))
    }
}

impl Start {
    pub(crate) async fn run(self, report: Report) -> Result<Sandbox> {
        let Self { owner, archive, handle, .. } = &self;
        let claim = self.claim(&report).await?;
        let running = match &owner.persistent {
            Some(kept) => kept.list().await?.into_iter().find(|(other, _)| other == handle),
            None => None,
        };
        let is_running = running.is_some();
        let is_other =
            running.zip(self.known.as_ref()).is_some_and(|((_, id), known)| id != *known);
        let gone = match archive.is_shared() {
            true => Error::Lost(LinkFailure::PodGone),
            false => Error::SaveGone,
        };
        let name = match &self.origin {
            Origin::Session(name) | Origin::Save(name) => Some(name.clone()),
            Origin::Handle | Origin::Clean => archive.of_handle(handle).await?.into_iter().next(),
        };
        let name =
            name.or_else(|| (is_running && !is_other).then(Name::automatic)).ok_or(gone.clone())?;
        let saver = |name: Name, claim| Saver::new(archive.clone(), handle.clone(), name, claim);
        let failed = |cause: Error| Error::from(Refusal::other(words::not_resumed(&name, &cause)));

        let reading = if is_running { None } else { archive.open(&name).await.map_err(failed)? };
        let Some(reading) = reading else {
            if !is_running && name.is_automatic() {
                return Err(gone);
            }
            let sandbox = self.plain(report).await?;
            if is_other {
                sandbox.urgent_notes.add(None, words::RESTARTED_ELSEWHERE);
            }
            // Where other servers may use the sandbox too, none holds it beyond its start.
            let _ = sandbox.saver.set(saver(name, claim.filter(|_| owner.persistent.is_none())));
            return Ok(sandbox);
        };

        let (mut source, mut spec) =
            (Source::new(name.clone(), reading, archive), self.spec.clone());
        let saved_at = source.reading.manifest.summary.saved_at;
        if archive.workspace.is_none() {
            let is_left = |folder: &PathBuf| self.left_at == Some(saved_at) && folder.exists();
            spec = spec.with_workspace(spec.workspace.clone().filter(is_left));
            source.fills_workspace = spec.workspace.is_none();
        }
        let is_whole = source.is_whole(archive);
        if !is_whole && !name.is_automatic() {
            return Err(words::has_own_files(&name).into());
        }
        let (sandbox, text) = match &owner.persistent {
            None => source.launch(owner, archive, spec, &report).await.map_err(failed)?,
            Some(kept) => {
                let sandbox = self.plain(report.clone()).await?;
                let id = sandbox.id.clone();
                let resumed = source.resume_in(sandbox, archive, &report).await;
                if resumed.is_err() {
                    kept.remove(handle, Some(&id)).await?;
                }
                resumed.map_err(failed)?
            }
        };
        sandbox.urgent_notes.add(None, &text);
        let claim = claim.filter(|_| owner.persistent.is_none());
        let saver = saver(if is_whole { name } else { Name::automatic() }, claim);
        let count = sandbox.changes.tally().count;
        *lock(&saver.last) = is_whole.then_some(count);
        let _ = sandbox.saver.set(saver);
        Ok(sandbox)
    }

    async fn claim(&self, report: &Report) -> Result<Option<Arc<Claim>>> {
        let name = match &self.origin {
            Origin::Session(name) => Some(name.clone()),
            Origin::Handle => claim_name(&self.handle),
            Origin::Save(_) | Origin::Clean => None,
        };
        let Some(name) = name else { return Ok(None) };
        let claim = self.archive.claim(&name, self.owner.persistent.is_none(), report).await?;
        let claim = claim.map_err(|holder| match self.origin {
            Origin::Session(_) => words::session_held(&name, &holder),
            _ => words::handle_held(&self.handle, &holder),
        });
        Ok(Some(claim?))
    }

    async fn plain(&self, report: Report) -> Result<Sandbox> {
        let (backend, spec) = (self.owner.pool.backend.clone(), self.spec.clone());
        match self.owner.persistent.clone() {
            Some(kept) => kept.open(self.handle.clone(), None, spec, report).await,
            None => Sandbox::launch(backend, spec, Purpose::Clean, report).await,
        }
    }
}
