//! Saves a sandbox: when asked, after a quiet spell, and before it ends.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use takeback_sandbox::Report;
use takeback_shared::lock;
use takeback_store::{Claim, Contents, Draft, Name, Summary};
use takeback_wire::{Digest, MAX_STREAMS, SnapshotError, saved};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::archive::Archive;
use crate::branch::DEFAULT_SESSION;
use crate::changes::Changes;
use crate::error::Result;
use crate::owner::Owner;
use crate::pieces::{self, PieceSink};
use crate::queue::Turn;
use crate::sandbox::Sandbox;
use crate::saver::{Saver, claim_name};
use crate::storage::{PAUSE_FACTOR, blocking};
use crate::streams::one_line;
use crate::wording::refusal::Refusal;
use crate::wording::saves::{self as words, because};

const QUIET: Duration = Duration::from_secs(10);
/// No caller can cancel an automatic save, and a guest could draw one out for ever.
const MAX_SAVING_TIME: Duration = Duration::from_secs(1800);
/// How long each of the last saves waits for cells to stop. The first must not keep finished work
/// from the disk for long.
const STOPPING_TIMES: [Duration; 3] =
    [Duration::from_secs(3), Duration::from_secs(30), Duration::ZERO];
const MAX_NAMES: usize = 1000;
const MAX_NAME_BYTES: usize = 400;

/// A save that is safe on disk.
pub(crate) struct Written {
    pub summary: Summary,
    pub replaced: bool,
    /// The automatic save that keeps what this one replaced, if that was another session's.
    pub kept: Option<Name>,
    pub no_process: Option<SnapshotError>,
    pub left_out: Vec<saved::LeftOut>,
}

/// Begins the automatic saves of a sandbox that has been given to a session. False if that was
/// done before, or there is no store.
pub(crate) fn attach(sandbox: &Arc<Sandbox>, owner: &Owner, handle: &str) -> bool {
    let Some(archive) = &owner.archive else { return false };
    let new = || Saver::new(archive.clone(), handle.to_owned(), Name::automatic(), None);
    let mut is_new = false;
    sandbox.saver.get_or_init(new).timer.get_or_init(|| {
        is_new = true;
        // A sandbox that ends itself when idle must have been saved by then.
        let quiet = owner.persistent.as_ref().map_or(QUIET, |kept| QUIET.min(kept.idle() / 4));
        let timer =
            keep_saved(Arc::downgrade(sandbox), sandbox.changes.clone(), archive.clone(), quiet);
        AbortOnDropHandle::new(tokio::spawn(timer))
    });
    is_new
}

/// The saver of a sandbox that is saved automatically, and has something to save.
pub(crate) fn due(sandbox: &Sandbox) -> Option<&Saver> {
    sandbox.saver.get().filter(|saver| saver.is_on() && sandbox.changes.tally().has_work)
}

pub(crate) fn is_up_to_date(sandbox: &Sandbox, saver: &Saver) -> bool {
    *lock(&saver.last) == Some(sandbox.changes.tally().count)
}

/// Saves it under its saver's name.
async fn save_automatically(sandbox: &Sandbox, saver: &Saver) -> Result<Written> {
    let saving = async {
        let mut claim = lock(&saver.claim).clone();
        // Once a handle has a save, no other server may go on from that while the session is here.
        let needs_claim = !saver.archive.is_shared() && saver.handle != DEFAULT_SESSION;
        if let Some(name) = claim_name(&saver.handle).filter(|_| needs_claim && claim.is_none()) {
            let _turn = saver.turn.lock().await;
            claim = lock(&saver.claim).clone();
            if claim.is_none() {
                let report: Report = Arc::new(|_| ());
                let taken = saver.archive.claim(&name, true, &report).await?;
                claim = Some(taken.map_err(|holder| words::handle_held(&saver.handle, &holder))?);
                lock(&saver.claim).clone_from(&claim);
            }
        }
        save(sandbox, saver, &saver.name, claim, None).await
    };
    let saved = timeout(MAX_SAVING_TIME, saving).await;
    let saved = saved.unwrap_or_else(|_| Err(Refusal::other("it took too long").into()));
    let complaint = saved.as_ref().err().filter(|_| !sandbox.connection.has_ended());
    let complaint =
        complaint.map(|cause| because("This session was not saved automatically", cause));
    let before = std::mem::replace(&mut *lock(&saver.complaint), complaint.clone());
    if let Some(complaint) = complaint.filter(|complaint| before.as_ref() != Some(complaint)) {
        tracing::warn!("{}", one_line(&complaint));
        sandbox.notes.add(None, &complaint);
    }
    saved
}

/// For a sandbox that is about to end. It saves whether or not a call has changed anything, as
/// threads and tasks may have.
pub(crate) async fn save_at_end(sandbox: &Sandbox) -> Option<Written> {
    let saver = due(sandbox)?;
    let mut written = None;
    // A cell that ends meanwhile gets its reply, so it must be in the save.
    for patience in STOPPING_TIMES {
        // In a sandbox that outlives this server, cells run on.
        let is_still = saver.archive.is_shared()
            || pieces::stop_cells(&sandbox.connection, patience).await.unwrap_or(true);
        let before = sandbox.changes.tally().count;
        written = Some(save_automatically(sandbox, saver).await.ok()?);
        if is_still && sandbox.changes.tally().count == before {
            break;
        }
    }
    written
}

/// `claim` is held until the save is on disk, even if this future is dropped. `calls_turn` is held
/// until the guest has fixed the state that it saves.
pub(crate) async fn save(
    sandbox: &Sandbox,
    saver: &Saver,
    name: &Name,
    claim: Option<Arc<Claim>>,
    calls_turn: Option<Turn>,
) -> Result<Written> {
    let turn = saver.turn.clone().lock_owned().await;
    let (archive, count) = (saver.archive.clone(), sandbox.changes.tally().count);
    let last_replies = sandbox.last_cells.replies();
    let (saves, room) = (archive.saves.clone(), archive.storage.room_for(name));
    let draft = Arc::new(blocking(move || saves.begin(room)).await?);
    let copies_files = archive.workspace.is_none();
    let sink = Arc::new(Sink { draft: draft.clone(), calls_turn: calls_turn.into() });
    let guest = pieces::save(&sandbox.connection, copies_files, sink).await?;

    let (saves, earlier) = (archive.saves.clone(), name.clone());
    let earlier = blocking(move || Ok(saves.summary(&earlier).ok())).await?;
    if let Some(cause) = &guest.no_process
        && earlier.as_ref().is_some_and(|earlier| earlier.has_process)
    {
        return Err(words::would_lose_variables(name, cause).into());
    }
    let own = lock(&sandbox.own_saves).get(name).copied();
    let is_others = |its: &&Summary| *name != saver.name && Some(its.saved_at) != own;
    let others = earlier.as_ref().filter(is_others);
    if others.is_some_and(|its| its.cells > 0)
        && guest.cells.is_empty()
        && !sandbox.changes.tally().has_work
    {
        return Err(words::nothing_to_save(name).into());
    }
    let keeps_earlier = others.is_some();
    let summary = Summary {
        cells: guest.cells.len(),
        has_process: guest.no_process.is_none(),
        variables: bounded(guest.variables),
        snapshots: bounded(guest.snapshots),
        handle: saver.handle.clone(),
        branches: guest.branches.into_iter().take(MAX_STREAMS).collect(),
        is_shared: archive.is_shared(),
        workspace: archive.workspace.clone(),
        has_files: copies_files && guest.has_workspace,
        folder: archive.storage.holder.folder.clone(),
        ..Summary::default()
    };
    let contents = Contents {
        root: guest.root.0,
        cells: guest.cells,
        failed_cells: guest.failed_cells,
        unfinished_cell: guest.unfinished.map(|cell| cell.code),
        last_replies,
        environment: sandbox.environment_name(),
    };
    let (target, environment) = (name.clone(), sandbox.environment.clone());
    let commit = move || {
        let _held = claim;
        let kept = keeps_earlier.then(|| draft.keep_earlier(&target)).transpose()?;
        let summary = draft.commit(&target, summary, contents)?;
        archive.storage.note_written();
        let file = archive.saves.path(&target);
        if let Some(Err(error)) =
            environment.map(|folder| takeback_sandbox::keep_environment(&folder, &file))
        {
            tracing::warn!("The Python environment of '{target}' may be cleaned up: {error}");
        }
        Ok((summary, kept, turn))
    };
    let (summary, kept, _turn) = blocking(commit).await?;
    lock(&sandbox.own_saves).insert(name.clone(), summary.saved_at);
    if *name == saver.name {
        *lock(&saver.last) = Some(count);
    }
    let (no_process, left_out) = (guest.no_process, guest.left_out);
    Ok(Written { summary, replaced: earlier.is_some(), kept, no_process, left_out })
}

struct Sink {
    draft: Arc<Draft>,
    calls_turn: Mutex<Option<Turn>>,
}

impl PieceSink for Sink {
    fn missing(&self, offered: &[Digest]) -> io::Result<Vec<Digest>> {
        lock(&self.calls_turn).take();
        let offered: Vec<_> = offered.iter().map(|digest| digest.0).collect();
        let missing = self.draft.missing(&offered).map_err(io::Error::other)?;
        Ok(missing.into_iter().map(Digest).collect())
    }

    fn put(&self, digest: Digest, bytes: &[u8]) -> io::Result<()> {
        self.draft.put(digest.0, bytes).map_err(io::Error::other)
    }
}

async fn keep_saved(
    sandbox: Weak<Sandbox>,
    changes: Arc<Changes>,
    archive: Arc<Archive>,
    quiet: Duration,
) {
    loop {
        changes.settled(quiet).await;
        let (_turn, began) = (archive.background.lock().await, Instant::now());
        let Some(sandbox) = sandbox.upgrade() else { return };
        let Some(saver) = due(&sandbox) else { continue };
        if !is_up_to_date(&sandbox, saver) {
            let _ = save_automatically(&sandbox, saver).await;
        }
        drop(sandbox);
        tokio::time::sleep(PAUSE_FACTOR * began.elapsed()).await;
    }
}

/// Every listing reads these, and they come from the guest.
fn bounded(names: Vec<String>) -> Vec<String> {
    names.into_iter().filter(|name| name.len() <= MAX_NAME_BYTES).take(MAX_NAMES).collect()
}
