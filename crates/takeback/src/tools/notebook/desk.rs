//! The notebook that a session has open.

use takeback_notebook::{Displays, Document};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::location;
use super::runner::Runner;
use crate::tools::Call;

/// One call's hold on its session's notebook.
pub(super) struct Desk {
    pub call: Call,
    pub cancelled: CancellationToken,
    open: OwnedMutexGuard<Option<Open>>,
}

pub(super) struct Open {
    pub document: Document,
    pub runner: Runner,
    pub displays: Displays,
}

impl Desk {
    /// Waits for a cancelled call that is still tidying up.
    pub(super) async fn of(call: Call) -> Self {
        let open = call.session.attachment::<Mutex<Option<Open>>>().lock_owned().await;
        Self { call, cancelled: CancellationToken::new(), open }
    }

    /// The open notebook, which at first is the one that the flags name.
    pub(super) async fn notebook(&mut self) -> anyhow::Result<&mut Open> {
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
    pub(super) async fn switch_to(&mut self, path: &str) -> anyhow::Result<&mut Open> {
        let open = self.load(Some(path)).await?;
        Ok(self.open.insert(open))
    }

    async fn load(&self, path: Option<&str>) -> anyhow::Result<Open> {
        let opened = self.cancelled.run_until_cancelled(location::open(&self.call, path)).await;
        let (document, runner) = opened.ok_or_else(|| anyhow::anyhow!("Cancelled."))??;
        Ok(Open { document, runner, displays: Displays::default() })
    }
}
