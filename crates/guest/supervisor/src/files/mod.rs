//! The workspace's history, kept off the main thread whenever it has work to do.

mod wording;

use std::collections::HashSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

pub(super) use takeback_files::Point as Moment;
use takeback_files::{History, Options};

use super::processes::{Processes, children};
use takeback_wire::{FileChanges, Loss, Restored, Settings};

pub(super) struct Files {
    history: History,
    budget: u64,
    processes: Rc<Processes>,
    /// A copy of the snapshots' pids, for the thread that looks for open files.
    frozen: Arc<Mutex<HashSet<i32>>>,
}

/// One branch's part in the history.
pub(super) struct Author {
    files: Rc<Files>,
    id: u64,
    is_writing: bool,
}

impl Files {
    pub(super) fn start(settings: &Settings, processes: Rc<Processes>) -> Rc<Self> {
        let budget = settings.limits.file_history_bytes;
        let frozen = Arc::<Mutex<HashSet<i32>>>::default();
        let skipped = frozen.clone();
        let options = Options::new(budget, move || {
            descendants(&skipped.lock().unwrap_or_else(PoisonError::into_inner).clone())
        });
        let history = History::start(&settings.workspace, options);
        Rc::new(Self { history, budget, processes, frozen })
    }

    pub(super) fn author(self: &Rc<Self>, id: u64) -> Author {
        Author { files: self.clone(), id, is_writing: false }
    }

    pub(super) async fn now(&self) -> Moment {
        self.glance(History::point).await
    }

    pub(super) async fn between(&self, old: Option<Moment>, new: Option<Moment>) -> FileChanges {
        let Some((old, new)) = old.zip(new) else { return FileChanges::default() };
        wording::changes(self.work(move |history| history.between(&old, &new)).await)
    }

    /// What `write` does to `path` is a person's change, even in the middle of a cell.
    pub(super) async fn write_from_outside<T: Send + 'static>(
        &self,
        path: PathBuf,
        write: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.work(move |history| history.write_from_outside(&path, write)).await
    }

    pub(super) async fn exempt(&self, path: PathBuf) {
        self.work(move |history| history.exempt(&path)).await;
    }

    /// Waits for a restore that is under way.
    pub(super) fn close(&self) {
        self.history.close();
    }

    /// Changing threads would cost a cell that touches no file more than the history does.
    async fn glance<T: Send + 'static>(
        &self,
        job: impl FnOnce(&History) -> T + Send + 'static,
    ) -> T {
        if self.history.is_quiet() { job(&self.history) } else { self.work(job).await }
    }

    async fn work<T: Send + 'static>(&self, job: impl FnOnce(&History) -> T + Send + 'static) -> T {
        *self.frozen.lock().unwrap_or_else(PoisonError::into_inner) = self.processes.frozen_pids();
        let history = self.history.clone();
        let done = tokio::task::spawn_blocking(move || job(&history)).await;
        done.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
    }
}

impl Author {
    /// Until `end`, changes are this branch's. Returns the moment before them.
    pub(super) async fn begin(&mut self) -> Moment {
        let id = self.id;
        self.is_writing = true;
        self.files.glance(move |history| history.begin(id)).await
    }

    /// Returns the moment after the changes, and notes on what the history could not keep.
    pub(super) async fn end(&mut self) -> Option<(Moment, Vec<String>)> {
        if !std::mem::take(&mut self.is_writing) {
            return None;
        }
        let id = self.id;
        let (moment, coverage) = self.files.glance(move |history| history.end(id)).await;
        Some((moment, wording::coverage(coverage, self.files.budget)))
    }

    /// Returns the sentences of a reply.
    pub(super) async fn restore(&self, moment: Moment) -> Vec<String> {
        let id = self.id;
        wording::restored(self.files.work(move |history| history.restore(id, &moment)).await)
    }

    /// Adds the files that differ from `moment` to what was not restored.
    pub(super) async fn name_differences(&self, moment: Moment, restored: &mut Restored) {
        let id = self.id;
        match self.files.glance(move |history| history.since(id, &moment)).await {
            Ok(differences) => {
                let clauses = wording::not_restored(&differences).into_iter();
                restored.losses.extend(clauses.map(|clause| Loss::File { clause }));
            }
            Err(_) if self.files.budget == 0 => {}
            Err(cause) => restored
                .files
                .push(format!("Files may differ, but there is no history of them: {cause}.")),
        }
    }
}

impl Drop for Author {
    /// A branch can be closed in the middle of a cell.
    fn drop(&mut self) {
        if let (true, Ok(runtime)) = (self.is_writing, tokio::runtime::Handle::try_current()) {
            let (history, id) = (self.files.history.clone(), self.id);
            runtime.spawn_blocking(move || history.end(id));
        }
    }
}

fn descendants(skipped: &HashSet<i32>) -> Vec<i32> {
    let mut pending = children(rustix::process::getpid().as_raw_pid());
    let mut found = Vec::new();
    while let Some(pid) = pending.pop() {
        if !skipped.contains(&pid) {
            pending.extend(children(pid));
            found.push(pid);
        }
    }
    found
}
