//! Replaces the live kernel with a clone of a snapshot. Undo, restore and reset are all this.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;
use takeback_snapshot::protocol::Wake;

use super::execute::call_command;
use super::{Branch, State};
use crate::kernel::{Ending, Greeting, Kernel};
use crate::processes::Tracked;
use takeback_wire::{Point, Reason, Refusal, Restored, list};

/// What a restore does besides waking its state.
#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    /// Find out which variables it removes.
    pub list_names: bool,
    pub files: bool,
    /// Stop this thread, which crashed between cells.
    pub crashed_thread: Option<u64>,
}

impl Branch {
    pub(crate) async fn undo(&mut self, steps: usize, files: bool) -> Result<Restored, Refusal> {
        self.require_snapshots()?;
        let extras = Extras { list_names: true, files, ..Extras::default() };
        if steps == 0 && files {
            self.settle().await?;
            return self.go_back(self.present.clone(), extras).await;
        }
        if steps == 0 {
            return Err(Refusal::other("Give 1 or more `steps` to undo."));
        }
        self.steps.retain(State::may_wake);
        let Some(index) = self.steps.len().checked_sub(steps) else {
            let message = match (self.steps.len(), self.steps.front()) {
                (1, Some(oldest)) => format!(
                    "Cannot undo {steps} steps: undo reaches 1 step back, to {}.",
                    oldest.label
                ),
                (reach, Some(oldest)) => format!(
                    "Cannot undo {steps} steps: undo reaches {reach} steps back, to {}.",
                    oldest.label
                ),
                (_, None) => "There is nothing to undo: undo reaches 0 steps back.".to_owned(),
            };
            return Err(Refusal::new(Reason::Limit, message));
        };
        if let Some(frozen) = &self.present.frozen {
            // Until it has reported, a new snapshot looks like a subprocess.
            let _ = frozen.ready().await;
        }
        let target = self.steps[index].clone();
        self.steps.truncate(index);
        self.go_back(target, extras).await
    }

    pub(crate) async fn restore(
        &mut self,
        point: &Point,
        files: bool,
    ) -> Result<Restored, Refusal> {
        let is_reset = *point == Point::CleanStart;
        if is_reset
            && !self.host.clean_start.borrow().as_ref().is_some_and(|clean| clean.may_wake())
        {
            let before = self.present.clone();
            let not_restored = self.end_kernel();
            self.start_afresh().await?;
            self.record_step(before);
            self.last_error = None;
            let label = Some(self.present.label.clone());
            return Ok(Restored {
                state: self.present.id,
                label,
                not_restored,
                ..Restored::default()
            });
        }
        let target = self.state_at(point).await?.pinned();
        // The state that an undo of this restore comes back to.
        self.refresh().await?;
        self.record_step(self.present_with_files().await);
        if is_reset {
            self.last_error = None;
        }
        self.go_back(target.clone(), Extras { list_names: !is_reset, files, ..Extras::default() })
            .await
    }

    /// Falls back on older states if this one will not wake, and at last on a new Python.
    pub(super) async fn go_back(
        &mut self,
        target: State,
        Extras { list_names, files, mut crashed_thread }: Extras,
    ) -> Result<Restored, Refusal> {
        let target = target.pinned();
        let names_before = if list_names { self.variable_names().await } else { Vec::new() };
        let mut restored = Restored { not_restored: self.end_kernel(), ..Restored::default() };
        if files {
            restored.files = self.take_back_files(&target).await;
        }
        self.end_writing().await;
        let mut clean_start = self.host.clean_start.borrow().as_deref().cloned();
        let mut next = Some(target.clone());
        while let Some(state) = next {
            if let Some(frozen) = &state.frozen
                && let Ok(ready) = frozen.ready().await
            {
                if let Some(dying) = self.dying.take_if(|_| ready.claims_anything) {
                    wait_for_exit(&dying).await;
                }
                let greeting = Greeting {
                    list_names,
                    crashed_thread: crashed_thread.take(),
                    ..Greeting::new(Wake::Replace, state.seed)
                };
                if let Ok((kernel, woke)) =
                    Kernel::wake(&self.host, frozen, greeting, self.output.clone()).await
                {
                    let kept: HashSet<String> = woke.names.into_iter().collect();
                    restored.removed_variables =
                        names_before.into_iter().filter(|name| !kept.contains(name)).collect();
                    restored.not_restored.extend(woke.notes);
                    (restored.state, restored.label) = (state.id, Some(state.label.clone()));
                    (self.kernel, self.present) = (Some(kernel), state.pinned());
                    self.account_for_files(&target, &mut restored).await;
                    return Ok(restored);
                }
            }
            restored.fell_back = true;
            next = self.steps.pop_back().or_else(|| clean_start.take());
        }
        self.start_afresh().await?;
        self.account_for_files(&target, &mut restored).await;
        Ok(Restored { state: self.present.id, ..restored })
    }

    /// Returns a clause on the subprocesses that went with it, if any did.
    fn end_kernel(&mut self) -> Vec<String> {
        let Some(mut kernel) = self.kernel.take() else { return Vec::new() };
        // With branches, nothing says whose a daemon is.
        let (mut names, dying) = kernel.end(self.host.branches.get() == 1);
        self.dying = Some(dying);
        let count = names.len();
        names.sort();
        names.dedup();
        match count {
            0 => Vec::new(),
            1 => vec![format!("subprocess {} was ended", names[0])],
            _ => vec![format!("{count} subprocesses were ended ({})", list(&names, ", "))],
        }
    }

    async fn variable_names(&mut self) -> Vec<String> {
        let Some(kernel) = self.kernel.as_mut().filter(|kernel| kernel.is_alive()) else {
            return Vec::new();
        };
        let command = call_command("variables.names", &json!({}));
        match kernel.run(&command, None, Some(Duration::from_secs(2)), None).await {
            Ending::Done { done, .. } => serde_json::from_value(done.value).unwrap_or_default(),
            _ => Vec::new(),
        }
    }
}

/// A process stuck in the kernel may never exit, and must not take the session with it.
pub(super) async fn wait_for_exit(dying: &Tracked) {
    let _ = tokio::time::timeout(Duration::from_secs(10), dying.exit()).await;
}
