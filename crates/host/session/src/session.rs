//! One session or branch. Dropping the future of any call here cancels that call.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use takeback_sandbox::Report;
use takeback_wire::{
    self as wire, Call, Cell, Difference, History, Operation, Point, Request, Saved, Started, TRUNK,
};

use crate::branch::Branch;
use crate::error::Result;
use crate::exchange::Exchange;
use crate::execution::Execution;
use crate::job::Running;
use crate::queue::Turn;
use crate::resuming::Origin;
use crate::sandbox::Sandbox;
use crate::slot::Slot;
use crate::wording::state::Restored;
use crate::wording::{self, outcome::Outcome, running};

#[derive(Clone)]
pub struct Session {
    pub(crate) slot: Arc<Slot>,
    pub(crate) branch: Arc<Branch>,
    pub(crate) report: Report,
    pub(crate) execution: Option<Arc<Execution>>,
    is_background: bool,
}

impl Session {
    pub fn handle(&self) -> String {
        self.branch.handle.clone()
    }

    /// The handle of the session that this one was branched from, at however many removes.
    pub fn root_handle(&self) -> &str {
        &self.slot.trunk.handle
    }

    /// For work that the agent does not see. It leaves the news of a lost state for the agent's
    /// next call.
    pub fn in_background(self) -> Self {
        Self { is_background: true, ..self }
    }

    /// Hold this across a whole tool call, so that calls run in the order in which they came.
    /// A cell that runs on after its reply does not hold it up.
    pub async fn turn(&self) -> Turn {
        let turn = self.join_queue(false);
        turn.come().await;
        self.ask_after_cancelled().await;
        turn
    }

    /// A cell's turn does not come while another runs on.
    pub fn join_queue(&self, is_cell: bool) -> Turn {
        self.branch.queue.join(is_cell)
    }

    /// Begins each turn.
    pub async fn ask_after_cancelled(&self) {
        if self.branch.has_cancelled.swap(false, Ordering::Relaxed) && self.slot.current().is_some()
        {
            // Any job waits for a cancelled one, and brings word of it. This call may start none.
            let _ = self.clone().in_background().history(false).await;
        }
    }

    /// Refuses a call that would change the state under another call's cell.
    pub fn require_no_running_cell(&self) -> Result<()> {
        if self.is_beside_a_cell() { Err(running::needs_the_kernel().into()) } else { Ok(()) }
    }

    /// Has the reply say so, if the call is reading the state before a cell that runs on.
    pub fn note_look(&self) {
        if self.is_beside_a_cell() && !self.is_background {
            self.branch.has_looked.store(true, Ordering::Relaxed);
        }
    }

    /// A value that a toolset keeps with this session or branch until it is closed, one of each type.
    pub fn attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.branch.attachment()
    }

    pub async fn started(&self) -> Result<Started> {
        Ok(self.sandbox().await?.started.clone())
    }

    /// Changes when the sandbox is replaced. State ids are unique only within one sandbox.
    pub async fn sandbox_id(&self) -> Result<String> {
        Ok(self.sandbox().await?.id.clone())
    }

    /// If no cell has ended since it was resumed, says what became of its last one before that.
    pub async fn cell_before_resume(&self) -> Result<Option<String>> {
        if self.slot.is_resuming() {
            self.sandbox().await?;
        }
        Ok(self.slot.current().and_then(|it| it.last_cells.before_resume(self.branch.number)))
    }

    /// The name of `--session`, if that is what this session is saved to.
    pub fn kept_as(&self) -> Option<String> {
        match self.slot.origin() {
            Origin::Session(name) if self.branch.number == TRUNK => Some(name.to_string()),
            _ => None,
        }
    }

    /// Where a person finds `/app` on the host, if it is there.
    pub async fn host_workspace(&self) -> Result<Option<PathBuf>> {
        Ok(self.sandbox().await?.host_workspace.clone())
    }

    /// Where cells find the copies of files that were replaced in `/app`.
    pub async fn set_aside_folder(&self) -> Result<PathBuf> {
        Ok(self.sandbox().await?.set_aside.clone())
    }

    /// What became of calls that were cancelled, if no cell's reply has said so yet.
    pub fn take_urgent_notes(&self) -> Vec<String> {
        self.slot
            .current()
            .map_or(Vec::new(), |sandbox| sandbox.urgent_notes.take(self.branch.number))
    }

    pub async fn execute(&self, cell: Cell) -> Result<Outcome> {
        Ok(self.start(cell).await?.outcome().await?.0)
    }

    /// Starts a cell, for a caller that wants its outputs as they come or may interrupt it.
    pub async fn start(&self, cell: Cell) -> Result<Running> {
        self.start_job(Operation::Execute(cell)).await
    }

    /// Returns the outcome and the function's blob.
    pub async fn call(&self, call: Call) -> Result<(Outcome, Vec<u8>)> {
        self.start_job(Operation::Call(call)).await?.outcome().await
    }

    pub async fn undo(&self, steps: usize, files: bool) -> Result<Restored> {
        self.go_back(Operation::Undo { steps, files }).await
    }

    /// Counts as a step. To [`Point::CleanStart`] it is a reset.
    pub async fn restore(&self, point: Point) -> Result<Restored> {
        self.restore_with(point, false).await
    }

    pub async fn restore_with(&self, point: Point, files: bool) -> Result<Restored> {
        self.go_back(Operation::Restore { point, files }).await
    }

    pub async fn save(&self, name: &str) -> Result<Saved> {
        self.operate(Operation::Save { name: name.to_owned() }).await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.operate(Operation::Delete { name: name.to_owned() }).await
    }

    /// Keeps the present state under a key, for as long as memory allows, and returns its id.
    pub async fn mark(&self, key: &str, cost: Duration) -> Result<u64> {
        self.operate(Operation::Mark { key: key.to_owned(), cost }).await
    }

    /// Leaves out what `from module import *` brought from the modules in `hide_from`.
    pub async fn diff(
        &self,
        old: Point,
        new: Point,
        hide_from: Vec<String>,
        timeout: Duration,
    ) -> Result<Difference> {
        self.operate(Operation::Diff { old, new, hide_from, timeout }).await
    }

    pub async fn history(&self, measure_memory: bool) -> Result<History> {
        self.operate(Operation::History { measure_memory }).await
    }

    pub async fn last_error(&self, evaluate: &str, timeout: Duration) -> Result<Value> {
        let operation = Operation::LastError { evaluate: evaluate.to_owned(), timeout };
        self.operate(operation).await.map(wording::last_error)
    }

    pub(crate) fn new(slot: Arc<Slot>, branch: Arc<Branch>, report: Report) -> Self {
        Self { slot, branch, report, execution: None, is_background: false }
    }

    /// For a request that is no job.
    pub(crate) async fn request(&self, request: &Request) -> Result<Exchange> {
        let mut exchange = self.exchange().await?;
        if matches!(
            request,
            Request::Upload { .. } | Request::Remove { .. } | Request::Close { .. }
        ) {
            exchange.sandbox.changes.mark();
        }
        if let Request::Close { branch } = request {
            exchange.sandbox.last_cells.forget(*branch);
        }
        exchange.ask(request).await?;
        Ok(exchange)
    }

    async fn go_back(&self, operation: Operation) -> Result<Restored> {
        Ok(self.operate::<wire::Restored>(operation).await?.into())
    }

    pub(crate) async fn operate<T: DeserializeOwned>(&self, operation: Operation) -> Result<T> {
        Ok(self.start_job(operation).await?.answer().await?.0)
    }

    async fn start_job(&self, operation: Operation) -> Result<Running> {
        let has_snapshots = self.slot.current().is_none_or(|it| it.started.snapshots_off.is_none());
        if operation.needs_kernel(has_snapshots) {
            self.require_no_running_cell()?;
        } else if operation.reads_the_present() || matches!(operation, Operation::LastError { .. })
        {
            self.note_look();
        }
        let execution = self.execution.clone().filter(|_| operation.is_cell());
        let exchange = match &execution {
            Some(execution) => {
                let opened = execution.interrupted.run_until_cancelled(self.exchange()).await;
                opened.ok_or_else(running::interrupted_before_it_began)??
            }
            None => self.exchange().await?,
        };
        Running::start(exchange, self.branch.clone(), operation, self.report.clone(), execution)
            .await
    }

    fn is_beside_a_cell(&self) -> bool {
        self.branch.queue.runs_on() && !self.execution.as_ref().is_some_and(|own| own.runs_on())
    }

    async fn exchange(&self) -> Result<Exchange> {
        Exchange::open(self.slot.clone(), self.sandbox().await?, self.is_background).await
    }

    pub(crate) async fn sandbox(&self) -> Result<Arc<Sandbox>> {
        let report_loss = || if self.is_background { Ok(()) } else { self.slot.report_loss() };
        report_loss()?;
        self.branch.require_open()?;
        self.slot.sandbox(&self.report).await.or_else(|error| report_loss().and(Err(error)))
    }
}
