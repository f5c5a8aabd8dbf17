//! Keeps the present snapshot up with what threads and tasks do between cells.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use takeback_wire::{Note, Refusal};

use super::live::Branch;
use super::restore::Extras;
use crate::frozen::Frozen;
use crate::kernel::{Ending, Kernel, call_command};
use crate::state::State;

const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);

impl Branch {
    /// Takes the snapshot of the present state again, if background work has moved on since.
    pub(crate) async fn refresh(&mut self) -> Result<(), Refusal> {
        self.settle().await?;
        let command = json!({"do": "nothing", "unless_stirred": true});
        let ending = self.live()?.run(&command, None, Some(FREEZE_TIMEOUT), None).await;
        if !matches!(ending, Ending::Done { .. }) || self.present().frozen.is_none() {
            self.freeze_again().await?;
        }
        Ok(())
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
            let crashed_thread = self.kernel.as_ref().and_then(Kernel::crashed_thread);
            let extras = Extras { crashed_thread, ..Extras::default() };
            let restored = self.go_back(self.present(), extras).await?;
            self.note(Note::EndedBetweenCells { failure, restored });
        }
        Ok(())
    }

    /// If this fails, the older snapshot of the same step stays.
    pub(super) async fn freeze_again(&mut self) -> Result<(), Refusal> {
        let Some((frozen, descriptor)) = self.prepare_snapshot() else { return Ok(()) };
        let command = json!({"do": "nothing"});
        let ending = self.live()?.run(&command, Some(descriptor), Some(FREEZE_TIMEOUT), None).await;
        match ending {
            Ending::Done { .. } if frozen.ready().await.is_ok() => {
                let present = State { frozen: Some(frozen), seed: None, ..self.present() };
                self.states.set_present(present);
            }
            Ending::Done { .. } => {}
            _ => {
                let restored = self.go_back(self.present(), Extras::default()).await?;
                self.note(Note::BackgroundBlocked { restored });
            }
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
        let command = call_command("variables.names", &json!({}));
        let ending = kernel.run(&command, None, Some(Duration::from_secs(2)), None).await;
        serde_json::from_value(ending.into_done().unwrap_or_default().value).unwrap_or_default()
    }
}
