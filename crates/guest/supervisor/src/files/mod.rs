//! The workspace's history, kept off the main thread whenever it has work to do.

mod set_aside;
mod summary;

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use takeback_files::{History, Options};
pub(super) use takeback_files::{Point as FilePoint, SetAside};
use takeback_shared::lock;
use takeback_wire::{
    FileChanges, FileNote, Link, Loss, Obstacle, Restored, Settings, Shortfall, Unavailable,
};

use super::processes::{Processes, children};

const MAX_LEFTOVERS: usize = 20;

pub(super) struct Files {
    pub set_aside: SetAside,
    history: History,
    budget: u64,
    /// The workspace, and the folder of set-aside copies.
    folders: (PathBuf, PathBuf),
    processes: Rc<Processes>,
    /// A copy of the snapshots' pids, for the thread that looks for open files.
    frozen: Arc<Mutex<HashSet<i32>>>,
    /// Each job on another thread holds a clone.
    jobs: Arc<()>,
}

/// One branch's part in the history.
pub(super) struct Author {
    files: Rc<Files>,
    pub id: u64,
    is_writing: bool,
    /// The changes that crashes and restores of memory alone have left, oldest first.
    leftovers: Vec<FilePoint>,
}

impl Files {
    pub(super) async fn start(
        settings: &Settings,
        processes: Rc<Processes>,
        host: Link,
    ) -> io::Result<Rc<Self>> {
        let budget = settings.limits.file_history_bytes;
        let (frozen, jobs) = (Arc::<Mutex<HashSet<i32>>>::default(), Arc::default());
        let set_aside = set_aside::connect(&settings.set_aside, host)?;
        let (skipped, workspace) = (frozen.clone(), settings.workspace.clone());
        let options = Options::new(budget, set_aside.clone(), move || {
            let skipped = lock(&skipped).clone();
            descendants(&skipped)
        });
        let folders = (workspace.clone(), settings.set_aside.path().clone());
        let history =
            tokio::task::spawn_blocking(move || History::start(&workspace, options)).await?;
        Ok(Rc::new(Self { set_aside, history, budget, folders, processes, frozen, jobs }))
    }

    pub(super) fn author(self: &Rc<Self>, id: u64) -> Author {
        Author { files: self.clone(), id, is_writing: false, leftovers: Vec::new() }
    }

    /// For another thread.
    pub(super) fn history(&self) -> History {
        *lock(&self.frozen) = self.processes.frozen_pids();
        self.history.clone()
    }

    /// For another thread: lists every process but the snapshots.
    pub(super) fn lister_of_processes(&self) -> impl Fn() -> Vec<i32> + Send + use<> {
        let frozen = self.processes.frozen_pids();
        move || descendants(&frozen)
    }

    pub(super) async fn wait_for_first_copy(&self) {
        if !self.history.has_first_copy() {
            self.on_thread(History::wait_for_first_copy).await;
        }
    }

    pub(super) async fn now(&self) -> FilePoint {
        self.inline_if_quiet(History::point).await
    }

    pub(super) async fn between(
        &self,
        old: Option<FilePoint>,
        new: Option<FilePoint>,
    ) -> FileChanges {
        let Some((old, new)) = old.zip(new) else { return FileChanges::default() };
        self.on_thread(move |history| summary::diff(history.between(&old, &new))).await
    }

    /// What `write` does to `path` is a person's change, even in the middle of a cell.
    pub(super) async fn write_from_outside<T: Send + 'static>(
        &self,
        path: PathBuf,
        write: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.on_thread(move |history| history.write_from_outside(&path, write)).await
    }

    pub(super) async fn exempt(&self, path: PathBuf) {
        self.on_thread(move |history| history.exempt(&path)).await;
    }

    /// Waits for a restore that is under way.
    pub(super) async fn close(&self) {
        self.on_thread(History::close).await;
    }

    /// Changing threads would cost a cell that touches no file more than the history does. But the
    /// main thread must never wait for a job, which may need it to send copies to the host.
    async fn inline_if_quiet<T: Send + 'static>(
        &self,
        job: impl FnOnce(&History) -> T + Send + 'static,
    ) -> T {
        let is_quiet = Arc::strong_count(&self.jobs) == 1 && self.history.is_quiet();
        if is_quiet { job(&self.history) } else { self.on_thread(job).await }
    }

    async fn on_thread<T: Send + 'static>(
        &self,
        job: impl FnOnce(&History) -> T + Send + 'static,
    ) -> T {
        let (history, token) = (self.history(), self.jobs.clone());
        let done = tokio::task::spawn_blocking(move || {
            let _token = token;
            job(&history)
        });
        done.await.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
    }
}

impl Author {
    /// Until `end`, changes are this branch's. Returns the moment before them.
    pub(super) async fn begin(&mut self) -> FilePoint {
        let id = self.id;
        self.is_writing = true;
        self.files.inline_if_quiet(move |history| history.begin(id)).await
    }

    /// Returns the moment after the changes, and notes on what the history could not keep.
    pub(super) async fn end(&mut self) -> Option<(FilePoint, Vec<FileNote>)> {
        if !std::mem::take(&mut self.is_writing) {
            return None;
        }
        let id = self.id;
        let (moment, coverage) = self.files.inline_if_quiet(move |history| history.end(id)).await;
        Some((moment, summary::coverage(coverage, self.files.budget)))
    }

    /// The disk space that a restore to `moment` lacks, if it lacks any.
    pub(super) async fn shortfall(&self, moment: FilePoint) -> Option<Shortfall> {
        let (id, (workspace, copies)) = (self.id, self.files.folders.clone());
        let measure = move |history: &History| {
            set_aside::shortfall(history.space_needed(id, &moment).ok()?, &workspace, &copies)
        };
        self.files.on_thread(measure).await
    }

    pub(super) async fn restore(&self, moment: FilePoint) -> Vec<FileNote> {
        let (id, target) = (self.id, moment.clone());
        let restore = move |history: &History| history.restore(id, &target).map(summary::restored);
        match self.files.on_thread(restore).await {
            Ok(notes) => notes,
            Err(cause) => {
                let shortfall = self.shortfall(moment).await.map(FileNote::NoRoom);
                [FileNote::NotTakenBack(cause)].into_iter().chain(shortfall).collect()
            }
        }
    }

    /// Keeps the changes since `moment` within reach, whatever steps follow.
    pub(super) async fn keep_leftover(&mut self, moment: FilePoint) {
        if self.has_changes(moment.clone()).await {
            let leftover = moment.until(&self.files.now().await);
            if self.leftovers.len() == MAX_LEFTOVERS {
                self.leftovers.remove(0);
            }
            self.leftovers.push(leftover);
        }
    }

    /// The latest leftover that is still there, unless the files differ from `present` itself.
    pub(super) async fn leftover(&mut self, present: Option<FilePoint>) -> Option<FilePoint> {
        if let Some(present) = present
            && self.has_changes(present).await
        {
            return None;
        }
        self.forget_restored_leftovers().await;
        self.leftovers.last().cloned()
    }

    /// Forgets the latest leftover, unless `notes` say that another try could do better.
    pub(super) fn finish_leftover(&mut self, notes: &[FileNote]) {
        let may_pass = |note: &FileNote| {
            matches!(note, FileNote::NotTakenBack(_) | FileNote::LeftAlone(Obstacle::Locked, _))
        };
        self.leftovers.pop_if(|_| !notes.iter().any(may_pass));
    }

    pub(super) async fn forget_restored_leftovers(&mut self) {
        while let Some(last) = self.leftovers.last().cloned()
            && !self.has_changes(last).await
        {
            self.leftovers.pop();
        }
    }

    async fn has_changes(&self, moment: FilePoint) -> bool {
        let id = self.id;
        self.files.inline_if_quiet(move |history| history.has_changes(id, &moment)).await
    }

    /// Adds the files that differ from `moment` to what was not restored.
    pub(super) async fn name_differences(&self, moment: FilePoint, restored: &mut Restored) {
        let id = self.id;
        match self.files.inline_if_quiet(move |history| history.since(id, &moment)).await {
            Ok(differences) => {
                let (changes, count) = summary::changes(&differences);
                restored.losses.extend(changes.into_iter().map(Loss::File));
                restored.losses.extend((count > 0).then_some(Loss::MoreFiles { count }));
            }
            Err(Unavailable::Disabled) => {}
            Err(cause) => restored.files.push(FileNote::MayDiffer(cause)),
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
