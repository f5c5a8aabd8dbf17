//! What the branches of one sandbox share, and the way from a request to its branch.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::branch::{Branch, Pinned};
use super::caller::Caller;
use super::files::Files;
use super::frozen::Freezer;
use super::network::Uplink;
use super::processes::Processes;
use super::watchdog::Watchdog;
use super::workspace::Workspace;
use takeback_wire::{Event, Forked, Operation, Point, Reason, Refusal, Settings, Started, TRUNK};

const MAX_BRANCHES: usize = 128;

/// What a branch needs of its surroundings.
pub(super) struct Host {
    pub settings: Settings,
    pub workspace: Rc<Workspace>,
    pub files: Rc<Files>,
    pub processes: Rc<Processes>,
    pub freezer: Rc<Freezer>,
    pub watchdog: Rc<Watchdog>,
    /// Set if there are no snapshots, to the reason.
    pub snapshots_off: OnceCell<String>,
    pub clean_start: RefCell<Option<Pinned>>,
    pub branches: Cell<usize>,
    last_state: Cell<u64>,
}

impl Host {
    pub(super) fn new_state_id(&self) -> u64 {
        self.last_state.replace(self.last_state.get() + 1)
    }
}

pub(super) struct Sandbox {
    pub host: Rc<Host>,
    pub started: Started,
    branches: RefCell<BTreeMap<u32, Rc<Seat>>>,
    last_branch: Cell<u32>,
}

struct Seat {
    branch: Mutex<Branch>,
    closed: CancellationToken,
}

impl Sandbox {
    pub(super) async fn start(
        mut settings: Settings,
        processes: Rc<Processes>,
        uplink: &Rc<Uplink>,
    ) -> Result<Rc<Self>, Refusal> {
        let failed = |what: &str, error| Refusal::other(format!("Cannot {what}: {error}"));
        if settings.proxy {
            let variables =
                uplink.listen(&settings).await.map_err(|error| failed("start the proxy", error))?;
            settings.environment.extend(variables);
        }
        let workspace = Workspace::new(&settings.workspace)
            .map_err(|error| failed("open the workspace", error))?;
        let freezer = Rc::new(Freezer::new(processes.clone()));
        let host = Rc::new(Host {
            files: Files::start(&settings, processes.clone()),
            watchdog: Watchdog::start(settings.limits, processes.clone(), freezer.clone()),
            settings,
            workspace: Rc::new(workspace),
            processes,
            freezer,
            snapshots_off: OnceCell::new(),
            clean_start: RefCell::default(),
            branches: Cell::new(0),
            last_state: Cell::new(0),
        });
        let (trunk, started) = Branch::trunk(host.clone()).await?;
        let sandbox =
            Self { host, started, branches: RefCell::default(), last_branch: Cell::new(TRUNK) };
        sandbox.seat(TRUNK, trunk);
        Ok(Rc::new(sandbox))
    }

    pub(super) fn branch_numbers(&self) -> Vec<u32> {
        self.branches.borrow().keys().copied().collect()
    }

    pub(super) fn close(&self, number: u32) -> Result<(), Refusal> {
        let seat = self.branches.borrow_mut().remove(&number).ok_or_else(unknown_branch)?;
        seat.closed.cancel();
        Ok(())
    }

    pub(super) async fn operate(&self, number: u32, operation: Operation, mut caller: Caller) {
        let Some(seat) = self.branches.borrow().get(&number).cloned() else {
            return caller.refuse(unknown_branch()).await;
        };
        let answered = async {
            let mut branch = seat.branch.lock().await;
            if caller.has_left() {
                return Err(Refusal::other("Cancelled."));
            }
            self.carry_out(&mut branch, operation, &mut caller).await
        };
        let result = seat.closed.run_until_cancelled(answered).await;
        let closed = || Err(Refusal::other("The session was closed while this call ran."));
        caller.answer_with_blob(result.unwrap_or_else(closed)).await;
    }

    async fn carry_out(
        &self,
        branch: &mut Branch,
        operation: Operation,
        caller: &mut Caller,
    ) -> Result<(serde_json::Value, Vec<u8>), Refusal> {
        use serde_json::json;
        let answer = match operation {
            Operation::Execute(cell) => {
                if cell.rich {
                    caller.tell(Event::Running { number: branch.next_cell_number() }).await;
                }
                json!(branch.execute(cell, caller).await?)
            }
            Operation::Call(call) => {
                let (outcome, blob) = branch.call(call, caller).await?;
                return Ok((json!(outcome), blob));
            }
            Operation::Undo { steps, files } => json!(branch.undo(steps, files).await?),
            Operation::Restore { point, files } => json!(branch.restore(&point, files).await?),
            Operation::Save { name } => json!(branch.save(name).await?),
            Operation::Delete { name } => json!(branch.delete(&name)?),
            Operation::Mark { key, cost } => json!(branch.mark(key, cost)),
            Operation::Diff { old, new, hide_from, timeout } => {
                branch.diff([&old, &new], &hide_from, timeout, caller).await?
            }
            Operation::Fork(point) => json!(self.fork(branch, &point).await?),
            Operation::History { measure_memory } => json!(branch.history(measure_memory).await),
            Operation::LastError { evaluate, timeout } => {
                branch.last_error(&evaluate, timeout, caller).await?
            }
        };
        Ok((answer, Vec::new()))
    }

    async fn fork(&self, parent: &mut Branch, point: &Point) -> Result<Forked, Refusal> {
        if self.host.branches.get() >= MAX_BRANCHES {
            let message = format!(
                "This sandbox has {MAX_BRANCHES} sessions, which is the limit. End one with close_session."
            );
            return Err(Refusal::new(Reason::Limit, message));
        }
        let (child, not_restored) = parent.fork(point).await?;
        let branch = self.last_branch.get() + 1;
        self.last_branch.set(branch);
        self.seat(branch, child);
        Ok(Forked { branch, not_restored })
    }

    fn seat(&self, number: u32, branch: Branch) {
        let seat = Seat { branch: Mutex::new(branch), closed: CancellationToken::new() };
        self.branches.borrow_mut().insert(number, Rc::new(seat));
    }
}

fn unknown_branch() -> Refusal {
    Refusal::new(Reason::UnknownBranch, "The session has been closed.")
}
