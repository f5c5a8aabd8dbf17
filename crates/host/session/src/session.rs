//! One session or branch. Dropping the future of any call here cancels that call.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use takeback_sandbox::Report;
use takeback_wire::{
    Call, Cell, Difference, Event, Forked, History, Interrupt, MAX_STREAMS, Operation, Outcome,
    Point, Receiver, Request, Restored, Saved, Sender, Started, TRUNK,
};
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit};
use tokio::time::{Instant, timeout_at};

use crate::resident::GONE;
use crate::sandbox::Sandbox;
use crate::slot::{Queue, Slot};
use crate::{Error, Result};

/// How far a supervisor may overrun a request's own timeout before its sandbox is ended.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Session {
    slot: Arc<Slot>,
    branch: u32,
    queue: Queue,
    /// Whether its errors reach the agent.
    is_agents: bool,
    pub(crate) report: Report,
}

/// A request whose answer has not come yet. Dropping it cancels the request.
pub struct Running {
    session: Session,
    sandbox: Arc<Sandbox>,
    deadline: Option<Instant>,
    receiver: Receiver,
    pub(crate) sender: Arc<Mutex<Sender>>,
    _place: OwnedSemaphorePermit,
}

/// Stops a running cell as Jupyter's button does: its effects stay, if it stops within a second.
#[derive(Clone)]
pub struct Interrupter(std::sync::Weak<Mutex<Sender>>);

impl Session {
    pub fn handle(&self) -> String {
        self.slot.handle_of(self.branch)
    }

    /// The handle of the session that this one was branched from, at however many removes.
    pub fn root_handle(&self) -> &str {
        &self.slot.handle
    }

    /// For work that the agent does not see. It leaves the news of a lost state for the agent's
    /// next call.
    pub fn in_background(self) -> Self {
        Self { is_agents: false, ..self }
    }

    /// Hold this across a whole tool call, so that calls run in the order in which they came.
    pub async fn turn(&self) -> OwnedMutexGuard<()> {
        self.queue.clone().lock_owned().await
    }

    /// A value that a toolset keeps with this session or branch until it is closed, one of each type.
    pub fn attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.slot.attachment(self.branch)
    }

    pub async fn started(&self) -> Result<Started> {
        Ok(self.sandbox().await?.started.clone())
    }

    /// Changes when the sandbox is replaced. State ids are unique only within one sandbox.
    pub async fn sandbox_id(&self) -> Result<String> {
        Ok(self.sandbox().await?.id.clone())
    }

    /// Where a person finds `/app` on the host, if it is there.
    pub async fn host_workspace(&self) -> Result<Option<PathBuf>> {
        Ok(self.sandbox().await?.host_workspace.clone())
    }

    pub async fn execute(&self, cell: Cell) -> Result<Outcome> {
        Ok(self.start(cell).await?.outcome().await?.0)
    }

    /// Starts a cell, for a caller that wants its outputs as they come or may interrupt it.
    pub async fn start(&self, cell: Cell) -> Result<Running> {
        let timeout = cell.timeout;
        self.operation(Operation::Execute(cell), timeout).await
    }

    /// Returns the outcome and the function's blob.
    pub async fn call(&self, call: Call) -> Result<(Outcome, Vec<u8>)> {
        let timeout = Some(call.timeout);
        self.operation(Operation::Call(call), timeout).await?.outcome().await
    }

    pub async fn undo(&self, steps: usize, files: bool) -> Result<Restored> {
        self.operate(Operation::Undo { steps, files }, Duration::ZERO).await
    }

    /// Counts as a step. To [`Point::CleanStart`] it is a reset.
    pub async fn restore(&self, point: Point) -> Result<Restored> {
        self.restore_with(point, false).await
    }

    pub async fn restore_with(&self, point: Point, files: bool) -> Result<Restored> {
        self.operate(Operation::Restore { point, files }, Duration::ZERO).await
    }

    pub async fn save(&self, name: &str) -> Result<Saved> {
        self.operate(Operation::Save { name: name.to_owned() }, Duration::ZERO).await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.operate(Operation::Delete { name: name.to_owned() }, Duration::ZERO).await
    }

    /// Keeps the present state under a key, for as long as memory allows, and returns its id.
    pub async fn mark(&self, key: &str, cost: Duration) -> Result<u64> {
        self.operate(Operation::Mark { key: key.to_owned(), cost }, Duration::ZERO).await
    }

    /// Leaves out what `from module import *` brought from the modules in `hide_from`.
    pub async fn diff(
        &self,
        old: Point,
        new: Point,
        hide_from: Vec<String>,
        timeout: Duration,
    ) -> Result<Difference> {
        self.operate(Operation::Diff { old, new, hide_from, timeout }, timeout).await
    }

    /// Returns the branch, and what it could not take along.
    pub async fn fork(&self, point: Point) -> Result<(Self, Vec<String>)> {
        let Forked { branch, not_restored } =
            self.operate(Operation::Fork(point), Duration::ZERO).await?;
        Ok((Self { branch, queue: self.slot.add_branch(branch), ..self.clone() }, not_restored))
    }

    pub async fn history(&self, measure_memory: bool) -> Result<History> {
        self.operate(Operation::History { measure_memory }, Duration::ZERO).await
    }

    pub async fn last_error(&self, evaluate: &str, timeout: Duration) -> Result<Value> {
        self.operate(Operation::LastError { evaluate: evaluate.to_owned(), timeout }, timeout).await
    }

    pub(crate) fn new(slot: Arc<Slot>, branch: u32, queue: Queue, report: Report) -> Self {
        Self { slot, branch, queue, is_agents: true, report }
    }

    /// Catches up with the branches that other servers have made and closed.
    pub(crate) async fn learn_branches(&self) -> Result<()> {
        let before = self.slot.branches();
        let mut asked = self.request(&Request::Branches, Some(Duration::ZERO)).await?;
        let (open, _): (Vec<u32>, _) = asked.answer().await?;
        for closed in before.into_iter().filter(|branch| *branch != TRUNK && !open.contains(branch))
        {
            self.slot.remove_branch(closed);
        }
        for branch in open.into_iter().take(MAX_STREAMS) {
            self.slot.add_branch(branch);
        }
        Ok(())
    }

    pub(crate) async fn close_branch(&self) -> Result<()> {
        self.slot.remove_branch(self.branch);
        let request = Request::Close { branch: self.branch };
        self.request(&request, Some(Duration::ZERO)).await?.answer().await.map(|((), _)| ())
    }

    pub(crate) async fn request(
        &self,
        request: &Request,
        timeout: Option<Duration>,
    ) -> Result<Running> {
        let sandbox = self.sandbox().await?;
        let deadline = timeout.map(|timeout| Instant::now() + timeout + PATIENCE);
        let (channel, place) = match within(deadline, sandbox.ask(request)).await {
            Ok(asked) => asked,
            Err(error) => return Err(self.lose(&sandbox, &error).await),
        };
        Ok(Running {
            session: self.clone(),
            sandbox,
            deadline,
            receiver: channel.receiver,
            sender: Arc::new(Mutex::new(channel.sender)),
            _place: place,
        })
    }

    async fn sandbox(&self) -> Result<Arc<Sandbox>> {
        if self.is_agents {
            self.slot.tell()?;
        }
        let sandbox = self.slot.sandbox(&self.report).await;
        if self.is_agents && sandbox.is_err() {
            self.slot.tell()?;
        }
        sandbox
    }

    async fn lose(&self, sandbox: &Sandbox, error: &io::Error) -> Error {
        let fault = match error.kind() {
            io::ErrorKind::TimedOut => Some("it stopped answering"),
            io::ErrorKind::InvalidData => Some("it sent a message that makes no sense"),
            _ => None,
        };
        let how = match self.slot.tenancy() {
            None => fault.unwrap_or("it was killed or removed"),
            Some(tenancy)
                if tenancy.has_lost(&self.slot.handle, &sandbox.id, fault.is_some()).await =>
            {
                fault.unwrap_or(GONE)
            }
            Some(_) => return Error::Disconnected(fault.unwrap_or("it was cut")),
        };
        self.slot.lose(sandbox, how, self.is_agents)
    }

    async fn operation(&self, operation: Operation, timeout: Option<Duration>) -> Result<Running> {
        self.request(&Request::Branch { branch: self.branch, operation }, timeout).await
    }

    async fn operate<T: DeserializeOwned>(
        &self,
        operation: Operation,
        timeout: Duration,
    ) -> Result<T> {
        Ok(self.operation(operation, Some(timeout)).await?.answer().await?.0)
    }
}

impl Running {
    pub fn interrupter(&self) -> Interrupter {
        Interrupter(Arc::downgrade(&self.sender))
    }

    /// The next `Running`, `Output` or `Answer` of a cell. Not safe to cancel and call again.
    pub async fn next(&mut self) -> Result<Event<Outcome>> {
        let mut event: Event<Outcome> = self.event().await?.0;
        if let Event::Answer(outcome) = &mut event {
            outcome.notes.extend(self.sandbox.take_notes());
        }
        Ok(event)
    }

    async fn outcome(&mut self) -> Result<(Outcome, Vec<u8>)> {
        let (mut outcome, blob): (Outcome, _) = self.answer().await?;
        if outcome.value.is_null() {
            outcome.notes.extend(self.sandbox.take_notes());
        }
        Ok((outcome, blob))
    }

    pub(crate) async fn answer<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>)> {
        loop {
            if let (Event::Answer(answer), blob) = self.event().await? {
                return Ok((answer, blob));
            }
        }
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>)> {
        match within(self.deadline, self.receiver.receive()).await {
            Ok(message) => Ok(message),
            Err(error) => Err(self.session.lose(&self.sandbox, &error).await),
        }
    }

    /// For a transfer, which may take any time as long as it moves.
    pub(crate) fn renew_deadline(&mut self) -> Instant {
        *self.deadline.insert(Instant::now() + PATIENCE)
    }

    async fn event<T: DeserializeOwned>(&mut self) -> Result<(Event<T>, Vec<u8>)> {
        loop {
            match self.receive().await? {
                (Event::Progress(line), _) => (self.session.report)(&format!("{line:.200}")),
                (Event::Refused(refusal), _) => return Err(refusal.into()),
                other => return Ok(other),
            }
        }
    }
}

impl Interrupter {
    pub async fn interrupt(&self) {
        if let Some(sender) = self.0.upgrade() {
            let _ = sender.lock().await.send(&Interrupt, &[]).await;
        }
    }
}

async fn within<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await?,
        None => work.await,
    }
}
