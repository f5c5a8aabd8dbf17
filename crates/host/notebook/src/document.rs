//! One way to read and change a notebook, whether it is a file or is open in JupyterLab.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures::FutureExt;
use takeback_shared::lock;

use crate::live::Room;
use crate::{Cell, Change, Error, Info, NotebookFile, Outline, Recorder, Result};

pub enum Document {
    File(NotebookFile),
    Live(Room),
}

impl Document {
    pub fn path(&self) -> &str {
        match self {
            Self::File(file) => file.path(),
            Self::Live(room) => room.path(),
        }
    }

    pub async fn info(&mut self) -> Result<Info> {
        match self {
            Self::File(file) => {
                let notebook = file.current().await?;
                // We sign nothing, so Jupyter trusts the file only while it has no rich output.
                let mut outputs = notebook.cells().flat_map(Cell::outputs);
                Ok(Info {
                    cell_count: notebook.cells().len(),
                    metadata: notebook.metadata().clone(),
                    modified: false,
                    trusted: outputs.all(|output| output.get("data").is_none()),
                })
            }
            Self::Live(room) => Ok(room.current().await?.info()),
        }
    }

    pub async fn cell_count(&mut self) -> Result<usize> {
        match self {
            Self::File(file) => Ok(file.current().await?.cells().len()),
            Self::Live(room) => Ok(room.current().await?.cell_count()),
        }
    }

    pub async fn outline(&mut self) -> Result<Vec<Outline>> {
        match self {
            Self::File(file) => Ok(file.current().await?.cells().map(Cell::outline).collect()),
            Self::Live(room) => Ok(room.current().await?.outline()),
        }
    }

    /// The cell at `index`, or an error that gives the valid range.
    pub async fn cell(&mut self, index: i64) -> Result<Cell> {
        let position = usize::try_from(index).unwrap_or(usize::MAX);
        let (cell, count) = match self {
            Self::File(file) => {
                let notebook = file.current().await?;
                (notebook.cells().nth(position).cloned(), notebook.cells().len())
            }
            Self::Live(room) => {
                let shared = room.current().await?;
                (shared.cell(position), shared.cell_count())
            }
        };
        cell.ok_or(Error::Index { index, count })
    }

    pub async fn apply(&mut self, changes: &[Change]) -> Result<()> {
        match self {
            Self::File(file) => file.apply(changes).await,
            Self::Live(room) => room.apply(changes).await,
        }
    }

    pub async fn save(&mut self) -> Result<()> {
        match self {
            Self::File(file) => file.save().await,
            Self::Live(room) => room.save().await,
        }
    }

    /// Awaits `run`, meanwhile showing in the notebook what it gives to `recorder`.
    pub async fn showing<T>(
        &mut self,
        recorder: &Mutex<Recorder>,
        run: impl Future<Output = T>,
    ) -> T {
        let (first_pause, least_pause) = match self {
            Self::File(_) => (Duration::from_millis(500), Duration::from_millis(500)),
            Self::Live(_) => (Duration::from_millis(20), Duration::from_millis(50)),
        };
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
                // A large notebook is saved less often, so saving never takes most of the time.
                pause = least_pause.max(4 * started.elapsed());
            }
        };
        tokio::join!(run.inspect(|_| drop(finished)), show).0
    }
}
