//! What a restore of memory does about files.

use std::time::{Duration, Instant};

use super::restore::wait_for_exit;
use super::{Branch, State};
use crate::files::is_about_mapped_file;
use takeback_wire::Restored;

impl Branch {
    /// From now on, changes in the workspace are this step's, and going back starts from here.
    pub(super) async fn begin_writing(&mut self) {
        self.present.state.files = Some(self.author.begin().await);
    }

    /// A state that the step has just made gets the files as the step left them.
    pub(super) async fn end_writing(&mut self) {
        let Some((moment, notes)) = self.author.end().await else { return };
        self.present.state.files.get_or_insert(moment);
        self.notes.extend(notes);
    }

    /// With the files as they are now, which someone may have changed since the last step.
    pub(super) async fn present_with_files(&self) -> State {
        State { files: Some(self.host.files.now().await), ..self.present.clone() }
    }

    /// Runs after the old kernel is killed and before a snapshot wakes, which checks its files.
    pub(super) async fn take_back_files(&mut self, target: &State) -> Vec<String> {
        if let Some(dying) = self.dying.take() {
            wait_for_exit(&dying).await;
            // Its subprocesses were killed too, and may be in a last write or hold a lock.
            let deadline = Instant::now() + Duration::from_secs(2);
            let lingers =
                || self.host.processes.running().iter().any(|each| each.session == dying.pid);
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

    /// Completes the account of a restore, now that `present` is the state that woke.
    pub(super) async fn account_for_files(&mut self, target: &State, restored: &mut Restored) {
        if !restored.files.is_empty() && !restored.fell_back {
            let workspace = &self.host.settings.workspace;
            restored.not_restored.retain(|note| !is_about_mapped_file(note, workspace));
        } else if let Some(moment) = self.present.files.clone().or_else(|| target.files.clone()) {
            self.author.name_differences(moment, restored).await;
        }
    }
}
