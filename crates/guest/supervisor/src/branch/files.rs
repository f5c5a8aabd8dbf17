//! What a restore of memory does about files.

use std::time::{Duration, Instant};

use takeback_wire::{FileNote, Loss, Note, Refusal, Restored};

use super::live::Branch;
use crate::state::State;

impl Branch {
    /// From now on, changes in the workspace are this step's, and going back starts from here.
    pub(super) async fn begin_writing(&mut self) {
        let moment = self.author.begin().await;
        self.states.present.borrow_mut().state.files = Some(moment);
    }

    /// A state that the step has just made gets the files as the step left them.
    pub(super) async fn end_writing(&mut self) {
        let Some((moment, notes)) = self.author.end().await else { return };
        self.states.present.borrow_mut().state.files.get_or_insert(moment);
        notes.into_iter().for_each(|note| self.note(Note::Files { note }));
    }

    /// Runs before the kernel is killed, so that a refusal leaves memory as it is too.
    pub(super) async fn require_room_for_files(&self, target: &State) -> Result<(), Refusal> {
        let Some(moment) = target.files.clone() else { return Ok(()) };
        self.author.shortfall(moment).await.map(Refusal::NoRoomToRestore).map_or(Ok(()), Err)
    }

    /// Runs after the old kernel is killed and before a snapshot wakes, which checks its files.
    pub(super) async fn take_back_files(&mut self, target: &State) -> Vec<FileNote> {
        if let Some(dying) = self.wait_for_dying().await {
            // Its subprocesses were killed too, and may be in a last write or hold a lock.
            let deadline = Instant::now() + Duration::from_secs(2);
            let lingers =
                || self.context.processes.running().iter().any(|each| each.session == dying.pid);
            while lingers() && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        self.end_writing().await;
        match target.files.clone() {
            Some(moment) => self.author.restore(moment).await,
            None => Vec::new(),
        }
    }

    /// Completes the account of a restore, now that the present is the state that woke.
    pub(super) async fn account_for_files(&mut self, target: &State, restored: &mut Restored) {
        if !restored.files.is_empty() && restored.fell_back.is_none() {
            // The restore of files has brought a mapped file back, or has said why not.
            let workspace = &self.context.settings.workspace;
            restored.losses.retain(|loss| {
                !matches!(loss, Loss::Mapping { path } if workspace.join(path).starts_with(workspace))
            });
        } else if let Some(moment) = self.present().files.or_else(|| target.files.clone()) {
            self.author.name_differences(moment.clone(), restored).await;
            self.author.keep_leftover(moment).await;
        }
    }
}
