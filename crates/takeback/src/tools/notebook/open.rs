//! The notebook that a session has open.

use takeback_notebook::{Displays, Document};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::location;
use super::runner::Runner;
use crate::tools::{Call, Host};

/// One call's hold on its session's notebook.
pub(super) struct NotebookCall {
    pub call: Call,
    pub cancelled: CancellationToken,
    open: OwnedMutexGuard<Option<OpenNotebook>>,
}

pub(super) struct OpenNotebook {
    pub document: Document,
    pub runner: Runner,
    pub displays: Displays,
}

impl NotebookCall {
    /// Waits for a cancelled call that is still tidying up.
    pub(super) async fn of(call: Call) -> Self {
        let open = call.session.attachment::<Mutex<Option<OpenNotebook>>>().lock_owned().await;
        Self { call, cancelled: CancellationToken::new(), open }
    }

    pub(super) fn host(&self) -> &Host {
        &self.call.host
    }

    /// The open notebook, which at first is the one that the flags name.
    pub(super) async fn notebook(&mut self) -> anyhow::Result<&mut OpenNotebook> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self.load(None).await?,
        };
        Ok(self.open.insert(open))
    }

    pub(super) async fn document(&mut self) -> anyhow::Result<&mut Document> {
        Ok(&mut self.notebook().await?.document)
    }

    /// If this fails, the notebook that was open stays open.
    pub(super) async fn switch_to(&mut self, path: &str) -> anyhow::Result<&mut OpenNotebook> {
        let open = self.load(Some(path)).await?;
        Ok(self.open.insert(open))
    }

    async fn load(&self, path: Option<&str>) -> anyhow::Result<OpenNotebook> {
        let opened = self.cancelled.run_until_cancelled(location::open(&self.call, path)).await;
        let (document, runner) = opened.ok_or_else(|| anyhow::anyhow!("Cancelled."))??;
        Ok(OpenNotebook { document, runner, displays: Displays::default() })
    }
}
