//! Keeps the present snapshot up with what threads and tasks do between cells.
//!
//! A snapshot says whether anything in it could go on by itself. If so, it is taken again before
//! each use. If not, nothing can have run since, and Python need not even be asked.

use std::os::fd::OwnedFd;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use takeback_wire::{Note, Refusal, Restored, clock};

use super::live::Branch;
use super::restore::Extras;
use crate::frozen::Frozen;
use crate::job::Job;
use crate::kernel::{Command, Ending, GRACE, Kernel, PATIENCE};
use crate::state::State;

/// Each of them stops more of the background work, or stops it more firmly.
const MAX_RESTORES: usize = 6;

impl Branch {
    /// If a thread keeps the GIL, it is left to it, and the snapshot that there is will do.
    pub(crate) async fn refresh(&mut self) -> Result<(), Refusal> {
        self.catch_up(clock::sleep(PATIENCE)).await.map(drop)
    }

    /// Refreshes before a cell. Work that keeps it from starting for its whole timeout is stopped.
    pub(super) async fn make_way(
        &mut self,
        timeout: Option<Duration>,
        job: &Job,
    ) -> Result<(), Refusal> {
        job.cancelled.run_until_cancelled(self.context.files.wait_for_first_copy()).await;
        for _ in 0..MAX_RESTORES {
            let interrupted = async {
                clock::sleep(GRACE).await;
                while !job.is_interrupted() {
                    clock::sleep(GRACE / 10).await;
                }
            };
            let patience =
                clock::timeout(timeout.unwrap_or(Duration::MAX).max(PATIENCE), interrupted);
            let patience = job.cancelled.run_until_cancelled(patience);
            if self.catch_up(patience).await? || job.cancelled.is_cancelled() {
                break;
            }
            let restored = self.unblock().await?;
            self.note(Note::BackgroundBlocked { restored });
        }
        Ok(())
    }

    /// Whether there are threads or tasks, and snapshots to keep up with them.
    pub(crate) fn has_background(&self) -> bool {
        self.context.has_snapshots() && self.kernel.as_ref().is_some_and(Kernel::has_background)
    }

    pub(crate) fn has_written(&self) -> bool {
        self.kernel.as_ref().is_some_and(Kernel::has_written)
    }

    /// Makes sure that a kernel is alive and that the present has been frozen, or has failed to be.
    pub(super) async fn settle(&mut self) -> Result<(), Refusal> {
        self.wait_for_dying().await;
        let present = self.present();
        if let Some(frozen) = &present.frozen
            && let Err(cause) = frozen.ready().await
        {
            tracing::warn!("A snapshot failed: {cause:?}");
            self.note(Note::NoSnapshot { label: present.label, cause });
            self.states.set_present(State { frozen: None, ..present.clone() });
        }
        if !self.kernel.as_ref().is_some_and(Kernel::is_alive) {
            let failure = self.kernel.as_ref().and_then(|dead| dead.failure(&Ending::Died, None));
            let extras = Extras { is_background: true, ..Extras::default() };
            let restored = self.go_back(self.present(), extras).await?;
            self.note(Note::EndedBetweenCells { failure, restored });
        }
        Ok(())
    }

    pub(super) fn prepare_snapshot(&self) -> Option<(Rc<Frozen>, OwnedFd)> {
        let prepared = self.context.has_snapshots().then(|| self.context.freezer.prepare())?;
        prepared.inspect_err(|error| tracing::warn!("Cannot prepare a snapshot: {error}")).ok()
    }

    pub(super) async fn variable_names(&mut self) -> Vec<String> {
        let Some(kernel) = self.kernel.as_mut().filter(|kernel| kernel.is_alive()) else {
            return Vec::new();
        };
        let ending = kernel.run(&Command::Names, None, Some(Duration::from_secs(2)), None).await;
        // A thread that was too busy to let Python answer has done no harm.
        kernel.clear_suspects();
        serde_json::from_value(ending.into_done().unwrap_or_default().value).unwrap_or_default()
    }

    /// A task may give way to an interrupt, which rewinds nothing. A thread cannot be sent one.
    async fn unblock(&mut self) -> Result<Option<Restored>, Refusal> {
        if !self.live()?.find_blockers(true).await {
            self.live()?.clear_suspects();
            self.live()?.interrupt_task();
            if self.catch_up(clock::sleep(PATIENCE)).await? {
                return Ok(None);
            }
            self.live()?.find_blockers(true).await;
            self.live()?.dump_stacks().await;
        }
        let extras = Extras { is_background: true, ..Extras::default() };
        self.go_back(self.present(), extras).await.map(Some)
    }

    /// False if `patience` ran out before Python answered. If no snapshot can be taken, the older
    /// one of the same step stays.
    async fn catch_up(&mut self, patience: impl Future) -> Result<bool, Refusal> {
        let mut patience = pin!(patience);
        for _ in 0..MAX_RESTORES {
            self.settle().await?;
            if self.present().snapshot().await.is_ok_and(|(_, ready)| !ready.is_busy) {
                break;
            }
            let Some((frozen, descriptor)) = self.prepare_snapshot() else { break };
            let kernel = self.live()?;
            tokio::select! {
                biased;
                () = kernel.freeze(&frozen, descriptor) => {}
                _ = &mut patience => return Ok(false),
            }
            let is_alive = kernel.is_alive();
            if frozen.pid().is_some() {
                let present = State { frozen: Some(frozen), seed: None, ..self.present() };
                self.states.set_present(present);
            }
            if is_alive {
                break;
            }
        }
        Ok(true)
    }
}
