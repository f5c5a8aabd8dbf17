//! The notebook that a session has open.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::FutureExt;
use takeback_notebook::{
    Change, Displays, Document, Intent, KnownCells, Outline, Recorder, Result,
};
use takeback_shared::lock;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::location;
use super::runner::Runner;
use crate::tools::{Call, Host};

/// One call's hold on its session's notebook.
pub(super) struct NotebookCall {
    pub call: Call,
    pub cancelled: CancellationToken,
    shared: Arc<Shared>,
    /// None while its cell runs, which may be for long after the call's first reply.
    notebooks: Option<OwnedMutexGuard<Notebooks>>,
    /// Held to its end by a call that may run cells.
    _running: Option<OwnedMutexGuard<()>>,
}

pub(super) struct OpenNotebook {
    pub document: Document,
    /// Locked while a cell runs.
    pub runner: Arc<Mutex<Runner>>,
    pub displays: Displays,
    pub known: KnownCells,
}

impl NotebookCall {
    /// Waits for a cancelled call that is still tidying up.
    pub(super) async fn of(call: Call) -> Self {
        let (shared, cancelled) = (call.session.attachment::<Shared>(), CancellationToken::new());
        let mut running = None;
        if call.session.execution().is_some() {
            running = Some(shared.running.clone().lock_owned().await);
            *lock(&shared.last_run) = cancelled.clone();
        } else if lock(&shared.last_run).is_cancelled() {
            drop(shared.running.lock().await);
        }
        let notebooks = Some(shared.notebooks.clone().lock_owned().await);
        Self { call, cancelled, shared, notebooks, _running: running }
    }

    pub(super) fn host(&self) -> &Host {
        &self.call.host
    }

    /// The open notebook, which at first is the one that the flags name.
    pub(super) async fn notebook(&mut self) -> anyhow::Result<&mut OpenNotebook> {
        let open = match self.notebooks().await.open.take() {
            Some(open) => open,
            None => self.load(None).await?,
        };
        Ok(self.notebooks().await.open.insert(open))
    }

    pub(super) async fn document(&mut self) -> anyhow::Result<&mut Document> {
        Ok(&mut self.notebook().await?.document)
    }

    /// If this fails, the notebook that was open stays open.
    pub(super) async fn switch_to(&mut self, path: &str) -> anyhow::Result<&mut OpenNotebook> {
        ensure!(
            self.shared.running.try_lock().is_ok(),
            "A cell of the open notebook is running, so it stays open. Call wait_for_cell, or interrupt_cell."
        );
        let mut next = self.load(Some(path)).await?;
        let Notebooks { open, closed } = self.notebooks().await;
        closed.extend(open.take().map(|last| (last.document.path().to_owned(), last.known)));
        if let Some(known) = closed.remove(next.document.path()) {
            next.known = known;
        }
        Ok(open.insert(next))
    }

    /// Awaits `run`, meanwhile showing in the notebook what it gives to `recorder`. Other calls
    /// may read and change the notebook in between.
    pub(super) async fn showing<T>(
        &mut self,
        recorder: &std::sync::Mutex<Recorder>,
        run: impl Future<Output = T>,
    ) -> T {
        let (first_pause, least_pause) = match self.document().await {
            Ok(Document::Live(_)) => (Duration::from_millis(20), Duration::from_millis(50)),
            _ => (Duration::from_millis(500), Duration::from_millis(500)),
        };
        self.notebooks = None;
        let (finished, mut has_finished) = tokio::sync::oneshot::channel::<()>();
        let show = async {
            let mut pause = first_pause;
            while tokio::time::timeout(pause, &mut has_finished).await.is_err() {
                let started = Instant::now();
                let changes = lock(recorder).progress();
                if let Some(changes) = changes
                    && let Err(error) = self.apply(&changes).await
                {
                    // The cell's last change holds everything, and its failure is reported.
                    tracing::debug!("output not shown yet: {error}");
                }
                self.notebooks = None;
                // A large notebook is saved less often, so saving never takes most of the time.
                pause = least_pause.max(4 * started.elapsed());
            }
        };
        tokio::join!(run.inspect(|_| drop(finished)), show).0
    }

    pub(super) async fn apply(&mut self, changes: &[Change]) -> anyhow::Result<()> {
        Ok(self.document().await?.apply(changes).await?)
    }

    async fn notebooks(&mut self) -> &mut Notebooks {
        let held = match self.notebooks.take() {
            Some(held) => held,
            None => self.shared.notebooks.clone().lock_owned().await,
        };
        &mut **self.notebooks.insert(held)
    }

    async fn load(&self, path: Option<&str>) -> anyhow::Result<OpenNotebook> {
        let opened = self.cancelled.run_until_cancelled(location::open(&self.call, path)).await;
        let (mut document, runner) = opened.context("Cancelled.")??;
        let known = KnownCells::new(&document.outline().await?);
        let runner = Arc::new(Mutex::new(runner));
        Ok(OpenNotebook { document, runner, displays: Displays::default(), known })
    }
}

impl OpenNotebook {
    /// The cell that the agent means by `index`, or why that index no longer holds.
    pub(super) async fn cell(&mut self, index: i64, intent: Intent) -> Result<Outline> {
        self.known.find(&self.document.outline().await?, index, intent)
    }

    /// Changes the cell that [`Self::cell`] found at `index`.
    pub(super) async fn change(&mut self, index: i64, change: Change) -> Result<()> {
        self.document.apply(std::slice::from_ref(&change)).await?;
        self.known.record(&change, index as usize);
        Ok(())
    }
}

/// What a session's notebook calls share.
#[derive(Default)]
struct Shared {
    notebooks: Arc<Mutex<Notebooks>>,
    running: Arc<Mutex<()>>,
    /// The `cancelled` of the latest call to hold `running`.
    last_run: std::sync::Mutex<CancellationToken>,
}

#[derive(Default)]
struct Notebooks {
    open: Option<OpenNotebook>,
    /// By path. Opening a notebook again shows no cells, so the agent's indexes are still these.
    closed: HashMap<String, KnownCells>,
}
