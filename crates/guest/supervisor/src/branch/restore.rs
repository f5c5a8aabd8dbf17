//! Replaces the live kernel with a clone of a snapshot. Undo, restore and reset are all this.

use std::collections::HashSet;

use takeback_snapshot::protocol::Wake;
use takeback_wire::{Loss, Point, Refusal, Restored, Settings, SnapshotError};

use super::live::Branch;
use crate::kernel::{Kernel, WakeOptions, Woke};
use crate::state::State;

/// What a restore does besides waking its state.
#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    /// Find out which variables it removes.
    pub list_names: bool,
    pub files: bool,
    /// The kernel died or hung with no cell running.
    pub is_background: bool,
}

impl Branch {
    pub(crate) async fn undo(&mut self, steps: usize, files: bool) -> Result<Restored, Refusal> {
        self.context.require_snapshots()?;
        let extras = Extras { list_names: true, files, ..Extras::default() };
        if steps == 0 && files {
            self.refresh().await?;
            return self.take_back_leftover(extras).await;
        }
        if steps == 0 {
            return Err(Refusal::NoStepsGiven);
        }
        // Until it has reported, a new snapshot looks like a subprocess.
        let _ = self.present().snapshot().await;
        let target = {
            let path = self.states.steps();
            let (reach, oldest) = (path.len(), path.front().map(|state| state.label));
            let too_far = Refusal::UndoTooFar { steps, reach, oldest };
            let index = reach.checked_sub(steps).ok_or(too_far)?;
            path[index].clone()
        };
        if files {
            self.require_room_for_files(&target).await?;
        }
        // The oldest steps may have been dropped meanwhile, to free memory.
        let index = self.states.steps().len().saturating_sub(steps);
        self.states.steps().truncate(index);
        self.go_back(target, extras).await
    }

    /// Takes back the files that the last crash or restore left, though steps may have followed.
    async fn take_back_leftover(&mut self, extras: Extras) -> Result<Restored, Refusal> {
        let mut target = self.present();
        let leftover = self.author.leftover(target.files.clone()).await;
        target.files = leftover.clone().or(target.files);
        self.require_room_for_files(&target).await?;
        let restored = self.go_back(target, extras).await?;
        if leftover.is_none() {
            self.author.forget_restored_leftovers().await;
        } else {
            self.author.finish_leftover(&restored.files);
            self.states.set_present(self.states.present_with_files().await);
        }
        Ok(restored)
    }

    pub(crate) async fn restore(
        &mut self,
        point: &Point,
        files: bool,
    ) -> Result<Restored, Refusal> {
        let is_reset = *point == Point::CleanStart;
        let clean_start = self.context.clean_start.borrow().as_deref().cloned();
        if is_reset && !clean_start.is_some_and(|clean| clean.may_wake()) {
            // After a resume there are snapshots but no clean start, and `undo` comes back to this.
            if self.context.has_snapshots() {
                self.refresh().await?;
            }
            let (before, losses) = (self.states.present_with_files().await, self.end_kernel());
            self.start_afresh().await?;
            self.states.record_step(before);
            self.states.last_error.take();
            let State { id, label, .. } = self.present();
            return Ok(Restored { state: id, label: Some(label), losses, ..Restored::default() });
        }
        let target = self.states.at(point).await?.pinned();
        if files {
            self.require_room_for_files(&target).await?;
        }
        // The state that an undo of this restore comes back to.
        self.refresh().await?;
        self.states.record_step(self.states.present_with_files().await);
        if is_reset {
            self.states.last_error.take();
        }
        let extras = Extras { list_names: !is_reset, files, ..Extras::default() };
        self.go_back(target.state.clone(), extras).await
    }

    /// Falls back on older states if this one will not wake, and at last on a new Python.
    pub(super) async fn go_back(
        &mut self,
        target: State,
        extras: Extras,
    ) -> Result<Restored, Refusal> {
        let target = target.pinned();
        let names = if extras.list_names { self.variable_names().await } else { Vec::new() };
        if let Some(kernel) = &self.kernel {
            self.blame.accuse(kernel, extras.is_background);
        }
        let mut restored = Restored { losses: self.end_kernel(), ..Restored::default() };
        if extras.files {
            restored.files = self.take_back_files(&target).await;
            let Settings { binds, workspace, .. } = &self.context.settings;
            let outside = binds.iter().filter(|bind| !bind.starts_with(workspace));
            restored.uncovered_binds = outside.map(|bind| bind.display().to_string()).collect();
        }
        self.end_writing().await;
        let mut clean_start = self.context.clean_start.borrow().as_deref().cloned();
        let mut next = Some(target.state.clone());
        while let Some(state) = next {
            match self.wake(&state, extras.list_names).await {
                Ok(woke) => {
                    let kept: HashSet<String> = woke.names.into_iter().collect();
                    restored.removed_variables =
                        names.into_iter().filter(|name| !kept.contains(name)).collect();
                    restored.losses.extend(woke.losses);
                    restored.label = Some(state.label);
                    self.states.set_present(state);
                    break;
                }
                Err(cause) => {
                    tracing::warn!("The state {:?} would not wake: {cause:?}", state.label);
                    restored.fell_back.get_or_insert(cause);
                }
            }
            next = self.states.steps().pop_back().or_else(|| clean_start.take());
        }
        if restored.label.is_none() {
            self.start_afresh().await?;
        }
        self.account_for_files(&target, &mut restored).await;
        Ok(Restored { state: self.present().id, ..restored })
    }

    async fn wake(&mut self, state: &State, list_names: bool) -> Result<Woke, SnapshotError> {
        let (frozen, ready) = state.snapshot().await?;
        if ready.claims_anything {
            self.wait_for_dying().await;
        }
        let options = WakeOptions { wake: Wake::Replace, seed: state.seed, list_names };
        let (blame, output) = (&mut self.blame, self.output.clone());
        let (kernel, woke) = Kernel::wake(&self.context, frozen, options, blame, output).await?;
        tracing::debug!("Restored the state {:?}", state.label);
        self.kernel = Some(kernel);
        Ok(woke)
    }

    fn end_kernel(&mut self) -> Vec<Loss> {
        let Some(mut kernel) = self.kernel.take() else { return Vec::new() };
        // With branches, nothing says whose a daemon is.
        let (names, dying) = kernel.end(self.context.branches.get() == 1);
        self.dying = Some(dying);
        if names.is_empty() { Vec::new() } else { vec![Loss::SubprocessesEnded { names }] }
    }
}
