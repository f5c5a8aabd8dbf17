//! What a session offers to calls whose cells may run on after their replies.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use takeback_sandbox::Report;
use takeback_wire::{JobId, LastCell, Request};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};
use crate::execution::Execution;
use crate::job::Running;
use crate::session::Session;
use crate::wording::outcome::Outcome;

impl Session {
    /// The cells that are started through the new session belong to one [`Execution`].
    pub fn with_execution(self) -> Self {
        self.executing(None).0
    }

    pub fn execution(&self) -> Option<Arc<Execution>> {
        self.execution.clone()
    }

    /// Takes the progress of this session's calls.
    pub fn reporter(&self) -> Report {
        self.report.clone()
    }

    /// Fires when its execution is interrupted, for work that runs outside the sandbox.
    pub fn interrupted(&self) -> CancellationToken {
        self.execution.as_ref().map(|each| each.interrupted.child_token()).unwrap_or_default()
    }

    /// Changes with each new timeout that its execution is given, for such work too.
    pub fn new_timeouts(&self) -> watch::Receiver<Duration> {
        self.execution.as_ref().map(|each| each.timeouts.clone()).unwrap_or_default().subscribe()
    }

    /// Whether a cell runs on after the reply to its call.
    pub fn runs_on(&self) -> bool {
        self.branch.queue.runs_on()
    }

    /// Whether a call has read the state before such a cell, since this was last asked.
    pub fn take_look(&self) -> bool {
        self.branch.has_looked.swap(false, Ordering::Relaxed)
    }

    /// The last cell that any server gave this session. None unless other servers can.
    pub async fn last_shared_cell(&self) -> Option<LastCell> {
        if !self.slot.has_shared_sandbox().await {
            return None;
        }
        // The call's own work meets any failure again.
        let request = Request::LastCell { branch: self.branch.number };
        self.clone().in_background().request(&request).await.ok()?.answer().await.ok()?
    }

    /// Takes up a cell that another server started. The future waits for its outcome.
    pub fn adopt(
        &self,
        job: JobId,
    ) -> (Arc<Execution>, impl Future<Output = Result<Outcome>> + Send + 'static + use<>) {
        let (session, execution) = self.clone().executing(Some(job));
        let adopted = execution.clone();
        let outcome = async move {
            let exchange = session.request(&Request::Watch { job, cursor: 0 }).await;
            adopted.has_lost_its_cell.store(exchange.is_err(), Ordering::Relaxed);
            let exchange = exchange.map_err(Error::beside_running_cell)?;
            let Session { branch, report, execution, .. } = session;
            Ok(Running::watching(exchange, branch, job, report, execution).outcome().await?.0)
        };
        (execution, outcome)
    }

    fn executing(mut self, job: Option<JobId>) -> (Self, Arc<Execution>) {
        let execution = Execution::new(self.slot.clone(), self.branch.clone(), job);
        let (report, progress) = (self.report.clone(), execution.progress.clone());
        self.report = Arc::new(move |line| {
            report(line);
            progress.send_replace(line.to_owned());
        });
        self.execution = Some(execution.clone());
        (self, execution)
    }
}
