//! What the branches of one sandbox share.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use takeback_wire::{Access, Link, Refusal, Settings, SnapshotError};

use crate::files::Files;
use crate::frozen::Freezer;
use crate::output::Collector;
use crate::processes::Processes;
use crate::state::Pinned;
use crate::tree::Tree;
use crate::uplink::Uplink;
use crate::watchdog::Watchdog;
use crate::workspace::Workspace;

pub(crate) struct Context {
    pub settings: Settings,
    pub workspace: Workspace,
    pub files: Rc<Files>,
    pub processes: Rc<Processes>,
    pub freezer: Rc<Freezer>,
    pub watchdog: Rc<Watchdog>,
    pub uplink: Rc<Uplink>,
    pub tree: Tree,
    /// Set if there are no snapshots, to the reason.
    pub snapshots_off: OnceCell<SnapshotError>,
    pub clean_start: RefCell<Option<Pinned>>,
    pub branches: Cell<usize>,
}

impl Context {
    pub(crate) async fn new(
        settings: Settings,
        processes: Rc<Processes>,
        uplink: Rc<Uplink>,
        host: Link,
    ) -> Result<Rc<Self>, Refusal> {
        let unreadable = |error| Refusal::io(Access::Read, settings.workspace.display(), &error);
        let workspace = Workspace::new(&settings).map_err(unreadable)?;
        let files = Files::start(&settings, processes.clone(), host).await.map_err(unreadable)?;
        let freezer = Rc::new(Freezer::new(processes.clone()));
        Ok(Rc::new(Self {
            files,
            watchdog: Watchdog::start(&settings, processes.clone(), freezer.clone()),
            settings,
            workspace,
            processes,
            freezer,
            uplink,
            tree: Tree::default(),
            snapshots_off: OnceCell::new(),
            clean_start: RefCell::default(),
            branches: Cell::new(0),
        }))
    }

    pub(crate) fn new_collector(&self) -> Rc<Collector> {
        Collector::new(&self.settings.workspace, self.settings.limits.output_characters)
    }

    pub(crate) fn has_snapshots(&self) -> bool {
        self.snapshots_off.get().is_none()
    }

    pub(crate) fn require_snapshots(&self) -> Result<(), Refusal> {
        self.snapshots_off.get().map_or(Ok(()), |cause| Err(Refusal::SnapshotsOff(cause.clone())))
    }
}
