//! What every back end does: start `takeback supervisor` and hand over its byte stream.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};

/// A way to start sandboxes.
pub trait Backend: Send + Sync {
    /// Starts a sandbox, first making the Python environment if there is none yet.
    fn launch(&self, request: LaunchRequest) -> BoxFuture<'_, anyhow::Result<Launched>>;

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
pub struct LaunchRequest {
    /// Lower-case letters and digits, unique among all sandboxes.
    pub id: String,
    /// The host folder to show as `/app`. Without one, the back end makes a fresh one.
    pub workspace: Option<PathBuf>,
    /// The Python environment that a saved session ran on, to use if it is still here and fits.
    pub environment: Option<String>,
    pub limits: HardLimits,
    pub report: Report,
}

/// What the operating system enforces. Each lies above the supervisor's own limit, which then has
/// room for the processes that a restore needs.
#[derive(Clone, Copy)]
pub struct HardLimits {
    pub processes: u32,
    /// Where a container gives such a limit. It counts `/dev/shm` too.
    pub memory: u64,
    /// The size of `/dev/shm`.
    pub shared_memory: u64,
}

impl HardLimits {
    pub fn above(memory: u64, processes: u32) -> Self {
        let shared_memory = memory / 2;
        let memory = memory.saturating_add(shared_memory).saturating_add(256 << 20);
        Self { processes: processes.saturating_mul(2), memory, shared_memory }
    }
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
    /// The folder of the Python environment, if it is one in the data folder.
    pub environment: Option<PathBuf>,
    /// Dropping this ends the sandbox and removes its scratch files.
    pub guard: Box<dyn Any + Send + Sync>,
}

/// The sandbox as seen from inside.
pub struct Guest {
    /// An interpreter that can import IPython, and whose `pip` installs into a writable layer.
    pub python: PathBuf,
    /// `/app`, wherever there is a mount namespace to make it so.
    pub workspace: PathBuf,
    pub home: PathBuf,
    pub set_aside: takeback_wire::SetAsideFolder,
    /// The kernel's whole environment, but for the proxy variables.
    pub environment: BTreeMap<String, String>,
}

/// A back end's way to find again a sandbox that has outlived the server that started it.
pub trait Residence: Send + Sync {
    /// Joins the sandbox at this address, first starting one if there is none. A sandbox ends
    /// itself when no server has asked anything of it for `idle`.
    fn join_or_start<'a>(
        &'a self,
        address: &'a Address,
        idle: Duration,
        limits: HardLimits,
        report: &'a Report,
    ) -> BoxFuture<'a, anyhow::Result<Resident>>;

    /// The id of the sandbox at this address, if there is one and it answers. An error means
    /// that this cannot be told.
    fn probe<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, anyhow::Result<Option<String>>>;

    /// Ends the sandbox at this address. With an `id`, a successor is spared.
    fn remove<'a>(
        &'a self,
        address: &'a Address,
        id: Option<&'a str>,
    ) -> BoxFuture<'a, anyhow::Result<()>>;

    /// The handle and id of each of an owner's sandboxes.
    fn list<'a>(&'a self, owner: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<(String, String)>>>;
}

/// The place of at most one sandbox. The same handle under another owner is another place.
#[derive(Clone, Debug)]
pub struct Address {
    pub owner: String,
    pub handle: String,
}

/// A connection to a sandbox. Dropping the guard closes the connection and leaves the sandbox.
pub struct Resident {
    /// The same for every server, and new for each sandbox.
    pub id: String,
    pub launched: Launched,
}
