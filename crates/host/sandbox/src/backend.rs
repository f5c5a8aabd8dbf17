//! What every back end does: start `takeback supervisor` and hand over its byte stream.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::Residence;

/// A way to start sandboxes.
pub trait Backend: Send + Sync {
    /// Starts a sandbox, first making the Python environment if there is none yet.
    fn launch(&self, request: Request) -> BoxFuture<'_, anyhow::Result<Launched>>;

    /// After a launch: how its sandboxes are weaker than they could be, if they are, and the fix.
    fn caveat(&self) -> Option<String> {
        None
    }

    /// Present if its sandboxes can outlive a server.
    fn residence(&self) -> Option<&dyn Residence> {
        None
    }

    /// Before the server exits, waits briefly for work that dropped guards left running.
    fn finish(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

/// Takes one line about slow work, such as a package being installed.
pub type Report = Arc<dyn Fn(&str) + Send + Sync>;

/// What differs between the sandboxes of one back end.
pub struct Request {
    /// Lower-case letters and digits, unique among all sandboxes.
    pub id: String,
    /// The host folder to show as `/app`. Without one, the back end makes a fresh one.
    pub workspace: Option<PathBuf>,
    pub report: Report,
}

/// A running supervisor.
pub struct Launched {
    /// The supervisor's standard output.
    pub reader: Box<dyn AsyncRead + Send + Unpin>,
    /// The supervisor's standard input. It ends everything in the sandbox when this closes.
    pub writer: Box<dyn AsyncWrite + Send + Unpin>,
    pub guest: Guest,
    /// Where a person finds `/app` on the host, if it is there.
    pub host_workspace: Option<PathBuf>,
    /// Dropping this ends the sandbox and removes its scratch files.
    pub guard: Box<dyn Any + Send + Sync>,
}

/// The sandbox as seen from inside.
pub struct Guest {
    /// An interpreter that can import IPython, and whose `pip` installs into a writable layer.
    pub python: PathBuf,
    /// `/app`, wherever there is a mount namespace to make it so.
    pub workspace: PathBuf,
    /// The kernel's whole environment, but for the proxy variables.
    pub environment: BTreeMap<String, String>,
}
