//! `save_session`, `resume_session`, and the saves of a server that is stopping.

use std::sync::Arc;

use futures::{StreamExt, stream};
use takeback_shared::lock;
use takeback_store::{Claim, Name, Summary};
use takeback_wire::{TRUNK, list};

use super::{Registry, handles_in};
use crate::archive::{Archive, Handles};
use crate::queue::Turn;
use crate::resuming::{Origin, Source};
use crate::sandbox::Sandbox;
use crate::saver::Saver;
use crate::saving::{self, Written};
use crate::slot::Slot;
use crate::storage::blocking;
use crate::wording::saves::{self as words, because};
use crate::{Error, Refusal, Result, Session};

const SAVES_AT_ONCE: usize = 4;

impl Registry {
    /// Saves the session's whole sandbox. Returns the reply, once the save is safe on disk. The
    /// call's `turn` ends as soon as the state is fixed, so that later calls need not wait for the disk.
    pub async fn save(&self, session: &Session, name: &str, turn: Option<Turn>) -> Result<String> {
        let failed = |cause: Error| Refusal::other(because("The session was not saved", &cause));
        let (archive, name) = (self.archive()?, checked(name)?);
        if name.is_automatic() {
            let message =
                "Names that begin with 'auto-' are those of automatic saves. Choose another.";
            return Err(Refusal::other(message).into());
        }
        let sandbox = session.sandbox().await?;
        let saver = sandbox.saver.get().ok_or_else(Error::closed)?;
        let claim = if name == saver.name {
            lock(&saver.claim).clone()
        } else {
            let claim = archive.claim(&name, false, &session.report).await.map_err(failed)?;
            Some(claim.map_err(|holder| failed(words::name_held(&name, &holder).into()))?)
        };
        let was_running = sandbox.changes.tally().under_way > 0;
        (session.report)(&format!("Saving '{name}'"));
        let Written { summary, replaced, kept, no_process, left_out } =
            saving::save(&sandbox, saver, &name, claim, turn).await.map_err(failed)?;
        let mut reply = words::saved(&name, &summary, replaced, no_process.as_ref(), &left_out);
        if let Some(kept) = kept {
            reply += &format!(" The earlier one was another session's, so it is kept as '{kept}'.");
        }
        if session.branch.number != TRUNK {
            let (root, number) = (session.root_handle(), session.branch.number);
            reply += &format!(" It is all of '{root}', in which this is branch {number}.");
        }
        if was_running {
            reply += " A cell that was running is not in it.";
        }
        Ok(reply)
    }

    /// Makes the session the saved one, and returns the reply. The save is resumed in a new sandbox,
    /// which takes the old one's place only when nothing can fail any more.
    pub async fn resume(&self, session: &Session, name: &str, files_only: bool) -> Result<String> {
        let (archive, name) = (self.archive()?, checked(name)?);
        let (slot, report, root) = (&session.slot, &session.report, session.root_handle());
        let failed = |cause: Error| Error::from(Refusal::other(words::not_resumed(&name, &cause)));
        if session.branch.number != TRUNK {
            return Err(Refusal::other(format!(
                "A save is a whole sandbox, and '{}' is a branch. Resume it in '{root}', or in a session from new_session.",
                session.handle()
            ))
            .into());
        }
        session.require_no_running_cell()?;
        // An earlier `save_session` may still be writing this very save.
        if let Some(saver) = slot.current().as_ref().and_then(|sandbox| sandbox.saver.get()) {
            drop(saver.turn.lock().await);
        }
        archive.storage.await_stopping(report).await;
        let Some(reading) = archive.open(&name).await.map_err(failed)? else {
            return Err(archive.no_such_save(&name).await.into());
        };
        let mut source = Source::new(name.clone(), reading, archive);
        source.with_process &= !files_only;
        source.is_trial = self.owner.persistent.is_some();
        if slot.has_shared_sandbox().await {
            // Other servers may have worked in it.
            slot.sandbox(report).await.map_err(failed)?.changes.mark_work();
        } else if slot.is_resuming() {
            // What it would hold is in a save already, so a failure here loses nothing.
            let _ = slot.sandbox(report).await;
        }
        require_still(slot.current().as_deref()).map_err(failed)?;

        let launched = source.launch(&self.owner, archive, self.spec.clone(), report).await;
        let (mut sandbox, mut reply) = launched.map_err(|cause| match failed(cause) {
            error if !source.with_process => error,
            error => Refusal::other(format!(
                "{error} With files_only=true, its files and packages may still come back."
            ))
            .into(),
        })?;
        let old = slot.current();
        let before = require_still(old.as_deref()).map_err(failed)?;
        let farewell = match &old {
            Some(old) => self.save_before_resume(old, &name).await.map_err(failed)?,
            None => None,
        };
        let (saver, aside) = self.saver_after_resume(session, &source, old.as_deref()).await?;
        if require_still(slot.current().as_deref()).map_err(failed)? != before {
            return Err(failed(Refusal::other("another call used the session meanwhile").into()));
        }

        if let Some(kept) = self.owner.persistent.clone() {
            // A handle has one place, so the sandbox above could only show that the save resumes.
            drop(sandbox);
            source.is_trial = false;
            kept.remove(root, None).await?;
            let moved = async {
                let empty = kept.open(root.to_owned(), None, self.spec.clone(), report.clone());
                source.resume_in(empty.await?, archive, report).await
            };
            (sandbox, reply) = moved.await.map_err(|cause| {
                let lost = because("The session's pod was ended, and the new one failed", &cause);
                Refusal::other(format!("{lost} {}", farewell.as_deref().unwrap_or_default()))
            })?;
        }
        let _ = sandbox.saver.set(saver);
        slot.replace(sandbox, self.spec.clone()).map_err(failed)?;
        if let [_, branches @ ..] = &handles_in(slot)[..]
            && !branches.is_empty()
        {
            reply += &format!(" Branches: {}.", list(branches, ", "));
        }
        Ok([Some(reply), farewell, aside].into_iter().flatten().collect::<Vec<_>>().join("\n"))
    }

    /// The owner's saves that can be read, newest first.
    pub async fn saved(&self, session: &Session) -> Result<Vec<(Name, Summary)>> {
        self.archive()?.list(&session.report).await
    }

    /// Saves each sandbox that is saved automatically, and ends them all.
    pub async fn save_and_close_all(&self) {
        let save = |slot: Arc<Slot>| async move {
            if let Some(sandbox) = slot.current() {
                saving::save_at_end(&sandbox).await;
            }
            slot.close();
        };
        stream::iter(self.slots()).for_each_concurrent(SAVES_AT_ONCE, save).await;
        self.close_all();
    }

    /// Closing a session asks for its loss, and its handle must not bring it back. The save of
    /// `--session` is a named one, so it stays, and the next default session is a clean one.
    pub(super) async fn close_with_saves(&self, slot: &Arc<Slot>) -> Result<Vec<String>> {
        let (sandbox, origin) = (slot.current(), slot.origin());
        let saver = sandbox.as_ref().and_then(|sandbox| sandbox.saver.get());
        if let (Some(sandbox), Some(saver)) = (&sandbox, saver)
            && !saver.name.is_automatic()
        {
            saving::save_at_end(sandbox).await;
        }
        let (closed, handle) = (self.close_sandbox(slot), &slot.trunk.handle);
        let Some(archive) = &self.owner.archive else { return Ok(closed) };
        let mut names = Vec::new();
        if let Some(saver) = saver {
            // A save that was under way has failed by then, or is on disk.
            drop(saver.turn.lock().await);
            names.push(saver.name.clone());
        }
        if let Origin::Save(name) = origin {
            names.push(name);
        }
        if archive.handles != Handles::OneServer {
            names.extend(archive.of_handle(handle).await?);
        }
        let saves = archive.saves.clone();
        let delete = move || {
            let mut automatic = names.iter().filter(|name| name.is_automatic());
            automatic.try_for_each(|name| match saves.delete(name) {
                Err(takeback_store::Error::NotFound) => Ok(()),
                deleted => deleted,
            })
        };
        blocking(delete).await.map(|()| closed)
    }

    pub(super) fn archive(&self) -> Result<&Arc<Archive>> {
        let none = "This server could not open its store of saved sessions. Its log says why.";
        Ok(self.owner.archive.as_ref().ok_or_else(|| Refusal::other(none))?)
    }

    /// Says where the state that a resume replaces can be found.
    async fn save_before_resume(&self, old: &Sandbox, resumed: &Name) -> Result<Option<String>> {
        if !old.changes.tally().has_work || old.connection.has_ended() {
            return Ok(None);
        }
        let is_on =
            |saver: &&Saver| saver.name != *resumed || saver.archive.storage.budget.is_some();
        let Some(saver) = saving::due(old).filter(is_on) else {
            let off = "What the session held before is gone, since automatic saves are off.";
            return Ok(Some(off.to_owned()));
        };
        let name = if saver.name == *resumed { Name::automatic() } else { saver.name.clone() };
        let claim = lock(&saver.claim).clone();
        saving::save(old, saver, &name, claim, None).await.map_err(|cause| {
            let cause = because("what the session holds now could not be saved first", &cause);
            Refusal::other(format!(
                "{cause} Resume in a session from new_session, or drop this one with close_session."
            ))
        })?;
        Ok(Some(format!("What the session held before is saved as '{name}'.")))
    }

    /// Only a whole resume of `--session` goes on being saved there. Also returns any news of that.
    async fn saver_after_resume(
        &self,
        session: &Session,
        source: &Source,
        old: Option<&Sandbox>,
    ) -> Result<(Saver, Option<String>)> {
        let archive = self.archive()?;
        let held: Option<Arc<Claim>> =
            old.and_then(|old| old.saver.get()).and_then(|saver| lock(&saver.claim).clone());
        let saver = |name, claim| Saver::new(archive.clone(), session.handle(), name, claim);
        let Origin::Session(own) = session.slot.origin() else {
            return Ok((saver(Name::automatic(), held), None));
        };
        if own == source.name && source.is_whole(archive) {
            if held.is_some() || self.owner.persistent.is_some() {
                return Ok((saver(own, held), None));
            }
            if let Ok(claim) = archive.claim(&own, true, &session.report).await? {
                // Its last holder may have saved again since we read it.
                let now = archive.open(&own).await?;
                if now.is_some_and(|now| now.manifest == source.reading.manifest) {
                    return Ok((saver(own, Some(claim)), None));
                }
            }
        }
        let news = format!("From now on this session is not saved to '{own}'.");
        Ok((saver(Name::automatic(), None), Some(news)))
    }
}

/// Fails while a cell runs, whose work would be lost. Returns the count of changes so far.
fn require_still(sandbox: Option<&Sandbox>) -> Result<u64> {
    let tally = sandbox.map(|sandbox| sandbox.changes.tally()).unwrap_or_default();
    if tally.under_way > 0 {
        let running = "a cell is running in this session or in one of its branches. Wait for it, or stop it with interrupt_cell";
        return Err(Refusal::other(running).into());
    }
    Ok(tally.count)
}

fn checked(name: &str) -> Result<Name> {
    Ok(Name::new(name).map_err(|cause| Refusal::other(because("Wrong argument `name`", &cause)))?)
}
