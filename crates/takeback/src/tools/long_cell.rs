//! Lets any tool's work run on past its reply, and keeps its last reply for `wait_for_cell`.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, maybe_done};
use serde::{Deserialize, Serialize};
use serde_json::json;
use takeback_policy::{Arguments, Outcome, Ticket};
use takeback_session::wording::running;
use takeback_session::{DEFAULT_SESSION, Execution, RunningOn, Session, Turn};
use takeback_shared::lock;
use takeback_wire::{LastCell, Part};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::cell_reply;
use super::reply::Reply;

/// For this server to hear of an end that the sandbox has already told of.
const NEWS_TIMEOUT: Duration = Duration::from_secs(5);
/// A cell that ends within this is answered without a task.
const QUICK: Duration = Duration::from_secs(1);

/// One session's cells, as far as later calls may ask about them.
#[derive(Default)]
pub(crate) struct Cells {
    last: Mutex<Option<Arc<LongCell>>>,
    /// Those that ran on, and whose last reply nobody has had.
    unread: Mutex<Vec<Arc<LongCell>>>,
}

/// The work of one call. That is one cell, or several in a row.
pub(crate) struct LongCell {
    pub execution: Arc<Execution>,
    pub origin: Origin,
    running_reply: RunningReply,
    reply: watch::Sender<Option<Reply>>,
    is_collected: AtomicBool,
    /// Whether a reply of another tool has said that it has ended.
    is_announced: AtomicBool,
}

/// The call that started a cell. Its arguments are kept only where there is a policy to judge them.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Origin {
    pub tool: String,
    pub arguments: Arguments,
}

/// A call whose client polls for its last reply if it is slow, and so wants no other.
pub(crate) struct TaskCall {
    ask_for_task: CancellationToken,
    slow_at: Instant,
}

/// Tells other calls how a task's cell ended, whether it did or its call was dropped.
struct TaskEnd {
    cell: Arc<LongCell>,
    reply: Option<Reply>,
    running_on: Option<RunningOn>,
}

/// Words the output so far, in the shape of a tool's replies.
pub(crate) type RunningReply = fn(Part) -> Reply;

/// Waits for the call's turn. None if that has not come by the deadline.
pub(crate) async fn turn(
    session: &Session,
    is_cell: bool,
    deadline: Option<Instant>,
) -> Option<Turn> {
    let turn = session.join_queue(is_cell);
    loop {
        until(deadline, turn.come()).await?;
        Cells::of(session).catch_up(session).await;
        if !turn.give_way() {
            session.ask_after_cancelled().await;
            return Some(turn);
        }
    }
}

/// Work that is ready wins over a deadline that has passed.
pub(crate) async fn until<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = T>,
) -> Option<T> {
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline, work).await.ok(),
        None => Some(work.await),
    }
}

impl Cells {
    pub(crate) fn of(session: &Session) -> Arc<Self> {
        session.attachment()
    }

    /// Gives the work's reply, or at the deadline its output so far. The work then runs on, and
    /// takes the call's `ticket` along. The caller has the turn, and dropping this cancels the work.
    pub(crate) async fn run(
        &self,
        session: &Session,
        cell: Arc<LongCell>,
        work: BoxFuture<'static, Reply>,
        deadline: Option<Instant>,
        ticket: &mut Ticket,
    ) -> anyhow::Result<Reply> {
        let mut work = maybe_done(work);
        let mut part = Part::default();
        if until(deadline, &mut work).await.is_none() {
            let reading = async {
                cell.execution.detach(json!(cell.origin)).await?;
                anyhow::Ok(cell.execution.read().await)
            };
            // What has been read is gone from the sandbox, so the work's end must not cut this short.
            let working = (&mut work).then(|()| std::future::pending());
            part = tokio::select! {
                biased;
                never = working => never,
                read = reading => read?,
            };
            if is_empty(&part) && Pin::new(&mut work).output_mut().is_some() {
                cell.execution.collect().await;
            }
        }
        let ended = if is_empty(&part) { Pin::new(&mut work).take_output() } else { None };
        let reply = if let Some(reply) = ended {
            if cell.execution.job().is_some() {
                cell.is_collected.store(true, Ordering::Relaxed);
                cell.reply.send_replace(Some(cell_reply::without_images(&reply)));
                *lock(&self.last) = Some(cell);
            }
            self.with_unread(reply).await
        } else {
            let reply = self.with_unread(cell.so_far(session, part)).await;
            let rest = async move {
                (&mut work).await;
                Pin::new(&mut work).take_output().expect("it has just ended")
            };
            self.spawn(cell, rest, std::mem::take(ticket));
            reply
        };
        Ok(reply)
    }

    /// Gives the work's own reply. Once it is slow it gives up the `turn`, and runs on like any
    /// other cell, but that dropping this still cancels it.
    pub(crate) async fn run_as_task(
        &self,
        cell: Arc<LongCell>,
        work: BoxFuture<'static, Reply>,
        task: TaskCall,
        turn: &mut Option<Turn>,
    ) -> anyhow::Result<Reply> {
        // It comes first, so that the work is cancelled before the next cell has its turn.
        let mut end = TaskEnd { cell: cell.clone(), reply: None, running_on: None };
        let mut work = work;
        let detaching = async {
            tokio::time::sleep_until(task.slow_at).await;
            cell.execution.detach(json!(cell.origin)).await?;
            end.running_on = Some(cell.execution.run_on_as_task());
            *lock(&self.last) = Some(cell.clone());
            *turn = None;
            task.ask_for_task.cancel();
            std::future::pending::<anyhow::Result<Reply>>().await
        };
        let reply = tokio::select! {
            biased;
            reply = &mut work => reply,
            refused = detaching => return refused,
        };
        end.reply = Some(reply.clone());
        if cell.execution.job().is_some() {
            *lock(&self.last) = Some(cell.clone());
            cell.execution.collect().await;
        }
        Ok(self.with_unread(reply).await)
    }

    /// Says once of each cell that it has ended while nobody was waiting for it.
    pub(crate) fn take_news(&self) -> Vec<String> {
        let news = |cell: &Arc<LongCell>| {
            let number = cell_reply::number(cell.reply.borrow().as_ref()?);
            let is_known = cell.is_collected.load(Ordering::Relaxed)
                || cell.is_announced.swap(true, Ordering::Relaxed);
            (!is_known).then(|| running::has_ended(number))
        };
        lock(&self.unread).iter().filter_map(news).collect()
    }

    /// The one that runs on after its reply, if any does.
    pub(crate) fn running(&self) -> Option<Arc<LongCell>> {
        lock(&self.last).clone().filter(|cell| cell.is_running())
    }

    /// The session's last cell, whichever server ran it. The caller has the turn.
    pub(crate) async fn last(&self, session: &Session) -> Option<Arc<LongCell>> {
        if self.running().is_none()
            && let Some(shared) = session.last_shared_cell().await
            && shared.status.has_ended
            && !self.knows(&shared)
        {
            self.adopt(session, shared).await;
        }
        lock(&self.last).clone()
    }

    /// Takes up a cell that another server has let run on.
    async fn catch_up(&self, session: &Session) {
        let Some(shared) = session.last_shared_cell().await else { return };
        if let Some(ours) = self.running()
            && ours.execution.job().is_some()
            && (shared.status.has_ended || !self.knows(&shared))
        {
            let _ = tokio::time::timeout(NEWS_TIMEOUT, ours.ended()).await;
        }
        if self.running().is_none() && shared.origin.is_some() && !self.knows(&shared) {
            self.adopt(session, shared).await;
        }
    }

    fn knows(&self, shared: &LastCell) -> bool {
        lock(&self.last).as_ref().is_some_and(|cell| {
            cell.execution.job() == Some(shared.job) && !cell.execution.has_lost_its_cell()
        })
    }

    async fn adopt(&self, session: &Session, LastCell { job, status, origin }: LastCell) {
        let (execution, outcome) = session.adopt(job);
        let is_collected = origin.is_none();
        let origin = origin.and_then(|origin| serde_json::from_value(origin).ok());
        let cell = LongCell::new(execution, origin.unwrap_or_default(), cell_reply::running);
        cell.is_collected.store(is_collected, Ordering::Relaxed);
        let work = outcome.map(|outcome| {
            outcome.map_or_else(|error| cell_reply::failed(error.to_string()), cell_reply::ended)
        });
        self.spawn(cell.clone(), work, Ticket::default());
        if status.has_ended {
            cell.ended().await;
        }
    }

    fn spawn(
        &self,
        cell: Arc<LongCell>,
        work: impl Future<Output = Reply> + Send + 'static,
        mut ticket: Ticket,
    ) {
        let running_on = cell.execution.run_on();
        *lock(&self.last) = Some(cell.clone());
        let mut unread = lock(&self.unread);
        // One whose connection was cut may have been taken up again as this one.
        let job = cell.execution.job();
        let is_same = |other: &LongCell| job.is_some() && other.execution.job() == job;
        unread.retain(|other| !other.is_collected.load(Ordering::Relaxed) && !is_same(other));
        unread.push(cell.clone());
        ticket.outlive_call();
        tokio::spawn(async move {
            let reply = work.await;
            ticket.finish(match (cell.execution.has_lost_its_cell(), reply.is_error()) {
                (true, _) => Outcome::Interrupted,
                (false, true) => Outcome::Error,
                (false, false) => Outcome::Ok,
            });
            // As one step: whoever has the reply finds the session free, and the reverse.
            cell.reply.send_modify(|last| {
                *last = Some(reply);
                drop(running_on);
            });
        });
    }

    /// Adds the outcomes of earlier cells that ended while nobody was waiting.
    async fn with_unread(&self, mut reply: Reply) -> Reply {
        let unread = std::mem::take(&mut *lock(&self.unread));
        for cell in unread {
            if let Some((last, true)) = cell.collect().await {
                reply = cell_reply::with_unread(reply, &last);
            }
        }
        reply
    }
}

impl LongCell {
    pub(crate) fn new(
        execution: Arc<Execution>,
        origin: Origin,
        running_reply: RunningReply,
    ) -> Arc<Self> {
        let (reply, is_collected, is_announced) = Default::default();
        Arc::new(Self { execution, origin, running_reply, reply, is_collected, is_announced })
    }

    pub(crate) fn is_running(&self) -> bool {
        self.reply.borrow().is_none()
    }

    pub(crate) fn is_collected(&self) -> bool {
        self.is_collected.load(Ordering::Relaxed)
    }

    /// The output since the last reply, once the cell has ended or the deadline has come.
    pub(crate) async fn next_reply(&self, session: &Session, deadline: Instant) -> Reply {
        let (mut progress, report) = (self.execution.progress(), session.reporter());
        let pass_on_progress = async {
            loop {
                report(&progress.borrow_and_update());
                // The sender is ours, so this cannot fail.
                let _ = progress.changed().await;
            }
        };
        tokio::select! {
            biased;
            _ = until(Some(deadline), self.ended()) => {}
            () = pass_on_progress => {}
        }
        let part = if self.is_running() { self.execution.read().await } else { Part::default() };
        match if is_empty(&part) { self.collect().await } else { None } {
            Some((reply, true)) => cell_reply::structured(reply),
            Some((reply, false)) => {
                let cell = running::name(cell_reply::number(&reply));
                let note = format!("{cell} had ended, and this repeats its last reply.");
                cell_reply::structured(reply).with_notes(&[note])
            }
            None => {
                let status = part.status;
                let mut reply = cell_reply::structured(self.so_far(session, part));
                cell_reply::set(&mut reply, "status", "running".into());
                cell_reply::set_cell(&mut reply, status.number, status.elapsed);
                reply
            }
        }
    }

    async fn ended(&self) {
        let mut replies = self.reply.subscribe();
        let _ = replies.wait_for(Option::is_some).await;
    }

    /// Its last reply if it has ended, and whether this is the first time that it is given.
    async fn collect(&self) -> Option<(Reply, bool)> {
        let reply = self.reply.borrow().clone()?;
        let is_first = !self.is_collected.swap(true, Ordering::Relaxed);
        Some((reply, is_first && self.execution.collect().await))
    }

    fn so_far(&self, session: &Session, part: Part) -> Reply {
        let handle = Some(session.handle()).filter(|handle| handle != DEFAULT_SESSION);
        let note = running::still_running(&part.status, handle.as_deref());
        (self.running_reply)(part).with_notes(&[note])
    }
}

impl TaskCall {
    pub(crate) fn new(ask_for_task: CancellationToken, arrived: Instant) -> Self {
        Self { ask_for_task, slow_at: arrived + QUICK }
    }

    /// However long that takes.
    pub(crate) async fn turn(&self, session: &Session) -> Option<Turn> {
        let mut coming = std::pin::pin!(turn(session, true, None));
        if let Some(turn) = until(Some(self.slow_at), &mut coming).await {
            return turn;
        }
        self.ask_for_task.cancel();
        coming.await
    }
}

impl Drop for TaskEnd {
    fn drop(&mut self) {
        let cancelled = || cell_reply::failed("Cancelled: its task was cancelled.".to_owned());
        let reply = self.reply.take().unwrap_or_else(cancelled);
        self.cell.reply.send_modify(|last| {
            *last = Some(reply);
            self.running_on = None;
        });
    }
}

fn is_empty(part: &Part) -> bool {
    part.text.is_empty() && part.images.is_empty()
}
