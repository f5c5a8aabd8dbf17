//! The notebook that a session has open.

use std::collections::HashMap;

use anyhow::Context;
use takeback_notebook::{Change, Displays, Document, Intent, KnownCells, Outline, Result};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::location;
use super::runner::Runner;
use crate::tools::{Call, Host};

/// One call's hold on its session's notebook.
pub(super) struct NotebookCall {
    pub call: Call,
    pub cancelled: CancellationToken,
    notebooks: OwnedMutexGuard<Notebooks>,
}

pub(super) struct OpenNotebook {
    pub document: Document,
    pub runner: Runner,
    pub displays: Displays,
    pub known: KnownCells,
}

impl NotebookCall {
    /// Waits for a cancelled call that is still tidying up.
    pub(super) async fn of(call: Call) -> Self {
        let notebooks = call.session.attachment::<Mutex<Notebooks>>().lock_owned().await;
        Self { call, cancelled: CancellationToken::new(), notebooks }
    }

    pub(super) fn host(&self) -> &Host {
        &self.call.host
    }

    /// The open notebook, which at first is the one that the flags name.
    pub(super) async fn notebook(&mut self) -> anyhow::Result<&mut OpenNotebook> {
        let open = match self.notebooks.open.take() {
            Some(open) => open,
            None => self.load(None).await?,
        };
        Ok(self.notebooks.open.insert(open))
    }

    pub(super) async fn document(&mut self) -> anyhow::Result<&mut Document> {
        Ok(&mut self.notebook().await?.document)
    }

    /// If this fails, the notebook that was open stays open.
    pub(super) async fn switch_to(&mut self, path: &str) -> anyhow::Result<&mut OpenNotebook> {
        let mut next = self.load(Some(path)).await?;
        let Notebooks { open, closed } = &mut *self.notebooks;
        closed.extend(open.take().map(|last| (last.document.path().to_owned(), last.known)));
        if let Some(known) = closed.remove(next.document.path()) {
            next.known = known;
        }
        Ok(open.insert(next))
    }

    async fn load(&self, path: Option<&str>) -> anyhow::Result<OpenNotebook> {
        let opened = self.cancelled.run_until_cancelled(location::open(&self.call, path)).await;
        let (mut document, runner) = opened.context("Cancelled.")??;
        let known = KnownCells::new(&document.outline().await?);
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

#[derive(Default)]
struct Notebooks {
    open: Option<OpenNotebook>,
    /// By path. Opening a notebook again shows no cells, so the agent's indexes are still these.
    closed: HashMap<String, KnownCells>,
}
