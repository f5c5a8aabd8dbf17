//! What a tool's handler works with.

use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use takeback_policy::{Denial, Ticket};
use takeback_sandbox::Report;
use takeback_session::{Registry, Session};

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

impl Call {
    /// Has a magic judged, counted and audited as the tool that it stands for.
    pub(crate) async fn admit(&self, magic: &Magic) -> Result<Ticket, Denial> {
        (self.admit)(magic).await
    }
}
