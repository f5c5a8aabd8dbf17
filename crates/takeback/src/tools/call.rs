//! What a tool's handler works with.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use takeback_policy::{Arguments, Denial, Ticket};
use takeback_sandbox::Report;
use takeback_session::{Registry, Session};
use tokio::time::Instant;

use crate::host_files::HostFiles;
use crate::magic::Magic;

/// One call. Its handler has the session's turn, and is dropped if the call is cancelled.
#[derive(Clone)]
pub(crate) struct Call {
    pub host: Arc<Host>,
    pub sessions: Arc<Registry>,
    pub session: Session,
    /// Takes a line for the next progress notification.
    pub report: Report,
    pub admit: Admit,
    pub admit_as: AdmitAs,
    pub arrived: Instant,
    /// How long it may stay open, if its tool takes `wait` and anything sets that.
    pub wait: Option<Duration>,
    /// How many bytes of a file one reply may show.
    pub max_page: usize,
}

/// What the operator has given the tools on this machine.
pub(crate) struct Host {
    pub files: HostFiles,
    pub workspace: Option<PathBuf>,
    /// The folders in which a cell can make a symlink.
    pub writable_by_cells: Vec<PathBuf>,
    /// The most characters of output in a reply.
    pub max_output: usize,
    pub notebook: super::notebook_flags::Flags,
}

/// The way back to the dispatcher.
pub(crate) type Admit =
    Arc<dyn Fn(&Magic) -> BoxFuture<'static, Result<Ticket, Denial>> + Send + Sync>;

/// Takes a tool's name, and the sets of arguments with which one call must pass its rules.
pub(crate) type AdmitAs =
    Arc<dyn Fn(&str, Vec<Arguments>) -> BoxFuture<'static, anyhow::Result<Ticket>> + Send + Sync>;

impl Call {
    /// Has more work for a running cell judged, counted and audited as the tool that started it.
    pub(crate) async fn admit_as(
        &self,
        tool: &str,
        calls: Vec<Arguments>,
    ) -> anyhow::Result<Ticket> {
        (self.admit_as)(tool, calls).await
    }

    /// Has a magic judged, counted and audited as the tool that it stands for.
    pub(crate) async fn admit(&self, magic: &Magic) -> Result<Ticket, Denial> {
        (self.admit)(magic).await
    }
}
