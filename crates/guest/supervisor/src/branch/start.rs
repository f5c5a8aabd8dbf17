//! Makes a branch: the first by starting Python, and the others from a snapshot.

use std::rc::Rc;
use std::time::Duration;

use takeback_snapshot::protocol::Wake;
use takeback_wire::{ImageError, Loss, Point, Refusal, SnapshotError, Started};

use super::live::Branch;
use super::states::{Kept, States};
use crate::context::Context;
use crate::frozen::Frozen;
use crate::kernel::{Blame, Command, Kernel, Ready, WakeOptions};
use crate::state::State;

impl Branch {
    pub(crate) async fn trunk(context: Rc<Context>) -> Result<(Self, Started), Refusal> {
        if !context.settings.snapshots {
            let _ = context.snapshots_off.set(SnapshotError::Disabled);
        }
        let mut branch =
            Self::new(context.clone(), State::clean_start(context.tree.new_id(), None));
        let started = match context.settings.awaits_resume {
            true => Started::default(),
            false => branch.start_python().await?,
        };
        Ok((branch, started))
    }

    /// Returns the new branch, and what it could not take along.
    pub(crate) async fn fork(parent: &States, point: &Point) -> Result<(Self, Vec<Loss>), Refusal> {
        let (context, state) = (&parent.context, parent.at(point).await?);
        let (frozen, ready) = state.snapshot().await.map_err(Refusal::BranchNotStarted)?;
        if let Some(path) = ready.write_locked.clone() {
            return Err(Refusal::WriteLocked { path });
        }
        let mut child = Self::new(context.clone(), state.clone());
        let (options, output) = (WakeOptions::new(Wake::Branch, state.seed), child.output.clone());
        let woken = Kernel::wake(context, frozen, options, &mut child.blame, output).await;
        let (kernel, woke) = woken.map_err(Refusal::BranchNotStarted)?;
        child.kernel = Some(kernel);
        child.states.named.replace(parent.named.borrow().clone());
        Ok((child, woke.losses))
    }

    /// Returns a branch of a saved session, and what did not come back.
    pub(crate) async fn resume(
        context: Rc<Context>,
        Kept { author, present, mut named, cancelled, unfinished }: Kept,
        wake: Wake,
    ) -> Result<(Self, Vec<Loss>), Refusal> {
        let mut branch = Self::new(context.clone(), present.clone());
        branch.author = context.files.author(author);
        branch.states.cancelled.replace(cancelled.and_then(|name| named.remove_entry(&name)));
        branch.states.named.replace(named);
        branch.states.unfinished.replace(unfinished);
        let not_woken = |cause| Refusal::Image(ImageError::Snapshot(cause));
        let (frozen, _) = present.snapshot().await.map_err(not_woken)?;
        let options = WakeOptions::new(wake, present.seed);
        let (blame, output) = (&mut branch.blame, branch.output.clone());
        let woken = Kernel::wake(&context, frozen, options, blame, output).await;
        let (kernel, woke) = woken.map_err(not_woken)?;
        branch.kernel = Some(kernel);
        Ok((branch, woke.losses))
    }

    /// Its id in the history of the files.
    pub(crate) fn author_id(&self) -> u64 {
        self.author.id
    }

    pub(crate) fn pid(&self) -> Option<i32> {
        self.kernel.as_ref().map(Kernel::pid)
    }

    pub(crate) async fn start_python(&mut self) -> Result<Started, Refusal> {
        let Ready { python, failed_preloads } = self.start_afresh().await?;
        let snapshots_off = self.context.snapshots_off.get().cloned();
        Ok(Started { python_version: python, snapshots_off, failed_preloads })
    }

    /// Also takes the snapshot that every reset goes back to.
    pub(super) async fn start_afresh(&mut self) -> Result<Ready, Refusal> {
        let context = self.context.clone();
        let (mut kernel, ready) = Kernel::spawn(&context, self.output.clone()).await?;
        let mut frozen = None;
        if context.has_snapshots() {
            match first_snapshot(&context, &mut kernel).await {
                Ok(first) => frozen = Some(first),
                Err(cause) => drop(context.snapshots_off.set(cause)),
            }
            // What the rehearsals showed.
            self.output.finish();
        }
        let state = State::clean_start(context.tree.new_id(), frozen);
        context.clean_start.replace(Some(state.clone().pinned()));
        self.kernel = Some(kernel);
        self.states.set_present(state);
        Ok(ready)
    }
}

/// Also proves that a snapshot can be woken on this machine.
async fn first_snapshot(
    context: &Context,
    kernel: &mut Kernel,
) -> Result<Rc<Frozen>, SnapshotError> {
    // The first rehearsal fills Python's caches. The second shows which pages every cell writes,
    // and wipes out the traces of both, so it runs whatever came of the first.
    let _trial = rehearse(context, kernel).await;
    let frozen = rehearse(context, kernel).await?;
    let options = WakeOptions::new(Wake::Copy, None);
    Kernel::wake(context, &frozen, options, &mut Blame::default(), context.new_collector()).await?;
    Ok(frozen)
}

async fn rehearse(context: &Context, kernel: &mut Kernel) -> Result<Rc<Frozen>, SnapshotError> {
    let (frozen, descriptor) = context.freezer.prepare()?;
    let timeout = Some(Duration::from_secs(60));
    kernel.run(&Command::Rehearse, Some(descriptor), timeout, None).await;
    frozen.ready().await?;
    Ok(frozen)
}
