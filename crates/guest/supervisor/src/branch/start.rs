//! Makes a branch: the first by starting Python, and the others from a snapshot.

use std::rc::Rc;
use std::time::Duration;

use takeback_snapshot::protocol::Wake;
use takeback_wire::{Loss, Point, Refusal, SnapshotError, Started};

use super::live::Branch;
use super::states::States;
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
        let Ready { python, failed_preloads } = branch.start_afresh().await?;
        let snapshots_off = context.snapshots_off.get().cloned();
        Ok((branch, Started { python_version: python, snapshots_off, failed_preloads }))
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
        for (name, named) in parent.named.borrow().iter() {
            child.states.named.borrow_mut().insert(name.clone(), named.state.clone().pinned());
        }
        Ok((child, woke.losses))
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
