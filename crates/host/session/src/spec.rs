//! What a sandbox is started with.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use takeback_sandbox::HardLimits;
use takeback_sandbox::network::Network;
use takeback_wire::Limits;

/// The specification of one launch. The sandboxes of one back end and pool may each have their own.
#[derive(Clone)]
pub struct Spec {
    /// The host folder to show as `/app`. Without one, the sandbox gets a fresh one.
    pub workspace: Option<PathBuf>,
    /// Where cells see the other host folders that they may write to.
    pub binds: Vec<PathBuf>,
    /// None where the cells have the host's network, and so need no proxy.
    pub network: Option<Arc<Network>>,
    /// The toolsets' own Python.
    pub modules: BTreeMap<String, String>,
    pub preload: Vec<String>,
    pub preload_timeout: Duration,
    /// How long a guest may leave a heartbeat unanswered before its sandbox is ended.
    pub heartbeat_timeout: Duration,
    pub snapshots: bool,
    pub limits: Limits,
}

impl Spec {
    /// Gives the same `Arc` if nothing changes, since the pool knows its warm sandboxes by that.
    pub fn with_workspace(self: &Arc<Self>, workspace: Option<PathBuf>) -> Arc<Self> {
        if self.workspace == workspace {
            return self.clone();
        }
        Arc::new(Self { workspace, ..Self::clone(self) })
    }

    pub(crate) fn hard_limits(&self) -> HardLimits {
        HardLimits::above(self.limits.memory_bytes, self.limits.processes)
    }
}
