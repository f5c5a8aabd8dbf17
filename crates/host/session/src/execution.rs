//! The cells of one call, as other calls reach them once it has replied and they run on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use takeback_wire::{CellStatus, JobId, LastCell, Part, Request};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use crate::branch::Branch;
use crate::error::{Error, LinkFailure, Result};
use crate::exchange::Exchange;
use crate::queue::RunningOn;
use crate::slot::Slot;
use crate::wording::running;

/// How long a call with no time left still gets to send its cell to a sandbox that is ready.
const SENDING_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Execution {
    pub(crate) slot: Arc<Slot>,
    branch: Arc<Branch>,
    /// Its latest cell.
    job: watch::Sender<Option<JobId>>,
    /// Locked while they are sent, so that a cell that is just starting gets each of them once.
    controls: Mutex<Controls>,
    pub(crate) interrupted: CancellationToken,
    pub(crate) progress: watch::Sender<String>,
    runs_on: AtomicBool,
    pub(crate) is_task: AtomicBool,
    /// Each new timeout, for work that runs outside the sandbox.
    pub(crate) timeouts: watch::Sender<Duration>,
    pub(crate) has_lost_its_cell: AtomicBool,
}

/// What holds for a cell that has yet to start.
#[derive(Default)]
struct Controls {
    origin: Option<Value>,
    timeout: Option<Duration>,
    is_interrupted: bool,
}

impl Execution {
    /// Has its cells outlast this server's connection. `origin` is kept with them for other
    /// servers. It fails if the cell is still behind another server's, and so will never run.
    pub async fn detach(&self, origin: Value) -> Result<()> {
        if self.slot.current().is_some() {
            let mut jobs = self.job.subscribe();
            let _ = tokio::time::timeout(SENDING_TIMEOUT, jobs.wait_for(Option::is_some)).await;
        }
        let mut controls = self.controls.lock().await;
        controls.origin = Some(origin);
        self.send(&mut controls).await
    }

    /// From now on, dropping the call's work does not cancel its cell. The caller has the turn.
    pub fn run_on(&self) -> RunningOn {
        self.runs_on.store(true, Ordering::Relaxed);
        self.branch.queue.run_on()
    }

    /// As [`Self::run_on`], for a call that is still under way and can be cancelled.
    pub fn run_on_as_task(&self) -> RunningOn {
        self.is_task.store(true, Ordering::Relaxed);
        self.run_on()
    }

    /// Takes the output so far. A failure is for the call's own work to meet and report.
    pub async fn read(&self) -> Part {
        let Some(job) = self.job() else { return Part::default() };
        self.ask(&Request::Read { job }).await.unwrap_or_default()
    }

    pub async fn status(&self) -> CellStatus {
        let Some(job) = self.job() else { return CellStatus::default() };
        let last = self.ask(&Request::LastCell { branch: self.branch.number }).await;
        let ours = last.ok().flatten().filter(|last: &LastCell| last.job == job);
        ours.map(|last| last.status).unwrap_or_default()
    }

    /// Stops its cell as a timeout would, and lets no further one start.
    pub async fn interrupt(&self) -> Result<()> {
        let mut controls = self.controls.lock().await;
        controls.is_interrupted = true;
        self.interrupted.cancel();
        let Some(job) = self.job() else { return Ok(()) };
        self.exchange().await?.tell(&Request::Interrupt { job }).await
    }

    /// It counts from now, or from the start of a cell that has yet to be sent.
    pub async fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let mut controls = self.controls.lock().await;
        let Some(job) = self.job() else {
            controls.timeout = Some(timeout);
            self.timeouts.send_replace(timeout);
            return Ok(());
        };
        self.exchange().await?.tell(&Request::SetDeadline { job, timeout: Some(timeout) }).await
    }

    /// Says that its last reply is being given. False if another server has given it.
    pub async fn collect(&self) -> bool {
        if self.has_lost_its_cell() {
            // That reply reports it, so the next call need not.
            let _ = self.slot.report_loss();
            return true;
        }
        match self.job().filter(|_| self.slot.is_shared()) {
            Some(job) => self.ask(&Request::Collect { job }).await.unwrap_or(true),
            None => true,
        }
    }

    /// Its latest cell in the sandbox, if it has sent one.
    pub fn job(&self) -> Option<JobId> {
        *self.job.borrow()
    }

    /// Whether the sandbox went, or went out of reach, while its cell ran on.
    pub fn has_lost_its_cell(&self) -> bool {
        self.has_lost_its_cell.load(Ordering::Relaxed)
    }

    /// The latest line of its progress.
    pub fn progress(&self) -> watch::Receiver<String> {
        self.progress.subscribe()
    }

    pub(crate) fn new(slot: Arc<Slot>, branch: Arc<Branch>, job: Option<JobId>) -> Arc<Self> {
        let (controls, interrupted, progress, runs_on, has_lost_its_cell) = Default::default();
        let job = watch::Sender::new(job);
        Arc::new(Self {
            slot,
            branch,
            job,
            controls,
            interrupted,
            progress,
            runs_on,
            is_task: AtomicBool::new(false),
            timeouts: watch::Sender::default(),
            has_lost_its_cell,
        })
    }

    pub(crate) fn runs_on(&self) -> bool {
        self.runs_on.load(Ordering::Relaxed)
    }

    /// Takes on a cell whose `Start` has been sent.
    pub(crate) async fn add(&self, job: JobId) -> Result<()> {
        let mut controls = self.controls.lock().await;
        self.job.send_replace(Some(job));
        self.send(&mut controls).await
    }

    async fn send(&self, controls: &mut Controls) -> Result<()> {
        let (Some(job), Some(origin)) = (self.job(), controls.origin.clone()) else {
            return Ok(());
        };
        if !self.ask(&Request::Detach { job, origin }).await.unwrap_or(true) {
            return Err(running::no_turn(true).into());
        }
        let timeout = controls.timeout.take();
        let deadline = timeout.map(|_| Request::SetDeadline { job, timeout });
        let interrupt = controls.is_interrupted.then_some(Request::Interrupt { job });
        for request in [deadline, interrupt].into_iter().flatten() {
            self.exchange().await?.tell(&request).await?;
        }
        Ok(())
    }

    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let mut exchange = self.exchange().await?;
        exchange.ask(request).await?;
        exchange.answer().await
    }

    /// It starts no sandbox, since a new one would not have the cell.
    async fn exchange(&self) -> Result<Exchange> {
        let sandbox = self.slot.current().ok_or(Error::Unreachable(LinkFailure::Cut))?;
        Exchange::open(self.slot.clone(), sandbox, true).await.map_err(Error::beside_running_cell)
    }
}
