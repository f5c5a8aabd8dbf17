//! The one way in for every call, and the only place where the policy is asked.
//!
//! Tools, the file routes and magics all enter here. It knows no transport: a [`Client`] brings
//! the means to report progress and to ask a person.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::{Value, json};
use takeback_policy::{Answer, Approval, Arguments, Denial, Outcome, Ticket, Verdict};
use takeback_sandbox::Report;
use takeback_session::wording::running;
use takeback_session::{Registry, Session};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::app::App;
use crate::magic::Magic;
use crate::policy::{Judged, PendingCall};
use crate::tools::long_cell::{self, Cells, LongCell, Origin, TaskCall};
use crate::tools::{
    Admit, AdmitAs, Call, Reply, SessionUse, Tool, Toolbox, UnknownTool, Wait, Work,
};

/// Serves one grant.
pub(crate) struct Dispatcher {
    pub app: Arc<App>,
    /// Who the caller is to the policy.
    pub grant: String,
    pub sessions: Arc<Registry>,
    pub observer: Option<Observer>,
}

/// Hears how each call of a known tool ended, and how long it took.
pub(crate) type Observer = Box<dyn Fn(&str, Outcome, Duration) + Send + Sync>;

/// The sender of one call.
#[derive(Clone)]
pub(crate) struct Client {
    pub report: Report,
    /// A person's decision that came with the call.
    pub answer: Option<Answer>,
    /// Asks a person while the call waits.
    pub ask: Option<Ask>,
    /// How long its calls stay open, if neither they nor `--wait` say.
    pub wait: Option<Duration>,
    /// Set if it takes tasks, which then stand in for `wait` above. Fired to ask for one.
    pub task: Option<CancellationToken>,
    /// The most text that it passes on in one reply.
    pub max_page: Option<usize>,
}

/// Gives `None` if no answer came.
pub(crate) type Ask = Arc<dyn Fn(Approval) -> BoxFuture<'static, Option<Answer>> + Send + Sync>;

pub(crate) enum NotRun {
    UnknownTool(UnknownTool),
    Refused(Refused),
}

/// The policy's refusal.
#[derive(Debug, thiserror::Error)]
#[error("{denial}")]
pub(crate) struct Refused {
    pub denial: Denial,
    /// Set if the call may be repeated once a person has approved it.
    pub approval: Option<Box<Approval>>,
}

impl Dispatcher {
    /// The tools that the policy does not hide.
    pub(crate) fn shown_tools(&self) -> impl Iterator<Item = &Tool> {
        let policy = self.app.guard.as_ref().and_then(|guard| guard.gate.policy());
        let tools = self.app.toolbox.tools();
        tools.filter(move |tool| policy.as_ref().is_none_or(|policy| !policy.hides(tool.name())))
    }

    /// Dropping the future cancels the call.
    pub(crate) async fn call_tool(
        self: &Arc<Self>,
        name: &str,
        mut arguments: Arguments,
        client: Client,
    ) -> Result<Reply, NotRun> {
        // Models often send null for an argument that they mean to leave out.
        arguments.retain(|_, value| !value.is_null());
        self.app.toolbox.find(name).iter().for_each(|tool| tool.tighten(&mut arguments));
        // Only a policy or an audit log reads these, and code can be large.
        let given = self.app.guard.as_ref().map(|_| arguments.clone()).unwrap_or_default();
        let judged = self.app.toolbox.as_judged(name, given.clone());
        let tool = match self.app.toolbox.find(name) {
            Ok(tool) => tool,
            Err(unknown) => {
                let ticket = self.admit(judged, Some(unknown.to_string()), &client).await;
                ticket.map_err(NotRun::Refused)?.finish(Outcome::NotRun);
                return Err(NotRun::UnknownTool(unknown));
            }
        };
        let (observer, began) = (self.observer.as_ref(), Instant::now());
        let mut timer = Timer { observer, tool: name, began, outcome: Outcome::NotRun };
        let has_wait = arguments.contains_key("wait") || self.app.options.wait.is_some();
        let task = client.task.clone().filter(|_| !has_wait);
        let prepared = self.prepare(tool, arguments, &client, began).await;
        let fault = match &prepared {
            Ok(_) if self.app.guard.is_none() => None,
            Ok((call, _)) => {
                tool.check(call, given.clone()).err().map(|error| format!("{error:#}"))
            }
            Err(error) => Some(format!("{error:#}")),
        };
        let mut ticket = self.admit(judged, fault, &client).await.map_err(NotRun::Refused)?;

        timer.outcome = Outcome::Cancelled;
        let ran = match prepared {
            Ok((call, work)) => run(tool, &call, work, given, task, &mut ticket).await,
            Err(error) => Err(error),
        };
        let answer = match ran {
            Ok(reply) => Ok(reply),
            Err(error) => match error.downcast() {
                Ok(refused) => Err(NotRun::Refused(refused)),
                Err(error) => Ok(tool.reply_to_error(&error)),
            },
        };
        timer.outcome = match &answer {
            Ok(reply) if reply.is_error() => Outcome::Error,
            Ok(_) => Outcome::Ok,
            Err(_) => Outcome::NotRun,
        };
        ticket.finish(timer.outcome);
        answer
    }

    /// Moves or removes a file, or moves a folder with these `members`, as a call of `tool`. It
    /// does not wait for the session's turn, so it works while a cell runs.
    pub(crate) async fn transfer<T, E, Transfer>(
        &self,
        tool: &str,
        relpath: &str,
        members: Option<&[String]>,
        handle: &str,
        transfer: impl FnOnce(Session) -> Transfer,
    ) -> Result<T, E>
    where
        E: From<Denial> + From<takeback_session::Error>,
        Transfer: Future<Output = Result<T, E>>,
    {
        let client = Client {
            report: Arc::new(|_| ()),
            answer: None,
            ask: None,
            wait: None,
            task: None,
            max_page: None,
        };
        let session = self.sessions.find(handle, client.report.clone()).await;
        let fault = session.as_ref().err().map(ToString::to_string);
        let arguments = in_session(json!({"relpath": relpath}), handle);
        let judged = match members {
            Some(names) => self.app.toolbox.as_judged_folder(tool, arguments, names),
            None => self.app.toolbox.as_judged(tool, arguments),
        };
        let ticket = self.admit(judged, fault, &client).await;
        let ticket = ticket.map_err(|refused| refused.denial)?;
        let result = match session {
            Ok(session) => transfer(session.in_background()).await,
            Err(error) => Err(error.into()),
        };
        ticket.finish(if result.is_ok() { Outcome::Ok } else { Outcome::Error });
        result
    }

    /// Finds the session and checks the arguments. Nothing runs until the work is awaited.
    async fn prepare(
        self: &Arc<Self>,
        tool: &Tool,
        mut arguments: Arguments,
        client: &Client,
        arrived: Instant,
    ) -> anyhow::Result<(Call, Work)> {
        let handle = match arguments.shift_remove("session") {
            Some(Value::String(handle)) => handle,
            None => String::new(),
            Some(other) => bail!("Wrong argument `session`: expected a string, not {other:.200}."),
        };
        if tool.session == SessionUse::Named && handle.is_empty() {
            bail!("Missing argument `session`.");
        }
        let mut wait = None;
        if tool.arguments().any(|(name, _)| name == "wait") {
            let given = arguments.shift_remove("wait").map(|wait| Wait::new(wait.as_f64()));
            let given =
                given.transpose().map_err(|why| anyhow!("Wrong argument `wait`: {why}."))?;
            wait = given.or(self.app.options.wait).map(|wait| wait.0).or(client.wait);
        }
        let mut session = self.sessions.find(&handle, client.report.clone()).await?;
        if tool.running_reply.is_some()
            && (tool.runs_a_cell)(&arguments)
            && Toolbox::magic(tool.name(), &arguments).is_none()
        {
            session = session.with_execution();
        }
        let call = Call {
            host: self.app.host.clone(),
            sessions: self.sessions.clone(),
            report: session.reporter(),
            session,
            arrived,
            wait,
            max_page: self.app.host.max_output.min(client.max_page.unwrap_or(usize::MAX)),
            admit_as: self.clone().admitter_for_cell(client.clone()),
            admit: self.clone().admitter(handle, client.clone()),
        };
        Ok((call.clone(), tool.prepare(call, arguments)?))
    }

    /// For a magic that a tool comes upon as it runs, such as one in a notebook's cell.
    fn admitter(self: Arc<Self>, handle: String, client: Client) -> Admit {
        Arc::new(move |magic: &Magic| {
            let (tool, arguments) = magic.as_tool();
            let judged = self.app.toolbox.as_judged(tool, in_session(arguments, &handle));
            let (dispatcher, client) = (self.clone(), client.clone());
            let admit = async move { dispatcher.admit(judged, None, &client).await };
            admit.map(|ticket| ticket.map_err(|refused| refused.denial)).boxed()
        })
    }

    /// Its refusal can carry an approval, since the tool has done nothing yet and can be repeated.
    fn admitter_for_cell(self: Arc<Self>, client: Client) -> AdmitAs {
        Arc::new(move |tool: &str, calls| {
            let judged = self.app.toolbox.as_judged_all(tool, calls);
            let (dispatcher, client) = (self.clone(), client.clone());
            async move { anyhow::Ok(dispatcher.admit(judged, None, &client).await?) }.boxed()
        })
    }

    /// `fault` is why the call would fail, in which case nobody is asked to approve it.
    async fn admit(
        &self,
        judged: Judged,
        fault: Option<String>,
        client: &Client,
    ) -> Result<Ticket, Refused> {
        let Some(guard) = &self.app.guard else { return Ok(Ticket::default()) };
        let handle = judged.call.1.get("session").and_then(Value::as_str).unwrap_or_default();
        let (session, root_session) = match self.sessions.session(handle, client.report.clone()) {
            Ok(session) => (session.handle(), session.root_handle().to_owned()),
            // The call will fail. Made-up handles must not each get fresh counters.
            Err(_) => (handle.to_owned(), String::new()),
        };
        let grant = self.grant.clone();
        let call = Arc::new(PendingCall { grant, session, root_session, judged, fault });
        let mut answer = client.answer.clone();
        loop {
            let approval = match guard.admit(call.clone(), answer).await {
                Verdict::Allow(ticket) => return Ok(ticket),
                Verdict::Deny(denial) => return Err(Refused { denial, approval: None }),
                Verdict::Ask(approval) => approval,
            };
            answer = match &client.ask {
                Some(ask) => ask(approval.clone()).await,
                None => None,
            };
            if answer.is_none() {
                let denial = guard.needs_approval(&approval);
                return Err(Refused { denial, approval: Some(approval.into()) });
            }
        }
    }
}

/// Runs an admitted call in its turn. Work that runs on after the reply takes the `ticket` along.
async fn run(
    tool: &Tool,
    call: &Call,
    work: Work,
    arguments: Arguments,
    task: Option<CancellationToken>,
    ticket: &mut Ticket,
) -> anyhow::Result<Reply> {
    let (session, cell) = (&call.session, call.session.execution().zip(tool.running_reply));
    let task = task.filter(|_| cell.is_some()).map(|ask| TaskCall::new(ask, call.arrived));
    let wait = call.wait.filter(|_| cell.is_some() && task.is_none());
    let deadline = wait.map(|wait| call.arrived + wait);
    let mut turn = match tool.session {
        SessionUse::InTurn => {
            let turn = match &task {
                Some(task) => task.turn(session).await,
                None => long_cell::turn(session, cell.is_some(), deadline).await,
            };
            Some(turn.ok_or_else(|| running::no_turn(session.runs_on()))?)
        }
        _ => None,
    };
    let (cells, error_reply) = (Cells::of(session), tool.error_reply);
    let beside = cells.running().filter(|_| tool.session == SessionUse::InTurn);
    if beside.is_some() {
        // A cancelled call may have left this set.
        session.take_look();
    }
    let reply = match cell {
        Some((execution, running_reply)) => {
            let origin = Origin { tool: tool.name().to_owned(), arguments };
            let cell = LongCell::new(execution, origin, running_reply);
            let work = work.map(move |done| done.unwrap_or_else(|e| error_reply(format!("{e:#}"))));
            match task {
                Some(task) => cells.run_as_task(cell, work.boxed(), task, &mut turn).await?,
                None => cells.run(session, cell, work.boxed(), deadline, ticket).await?,
            }
        }
        None => match work.await {
            Err(error) if error.is::<Refused>() => return Err(error),
            done => done.unwrap_or_else(|error| tool.reply_to_error(&error)),
        },
    };
    let mut notes = Vec::new();
    if let Some(cell) = beside.filter(|_| session.take_look()) {
        notes.push(running::state_before(&cell.execution.status().await));
    }
    if tool.session == SessionUse::InTurn {
        notes.extend(cells.take_news());
    }
    notes.extend(session.take_urgent_notes());
    Ok(reply.with_notes(&notes))
}

/// Tells the observer when it is dropped, so that a cancelled call is counted too.
struct Timer<'a> {
    observer: Option<&'a Observer>,
    tool: &'a str,
    began: Instant,
    outcome: Outcome,
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        if let Some(observer) = self.observer {
            observer(self.tool, self.outcome, self.began.elapsed());
        }
    }
}

fn in_session(arguments: Value, handle: &str) -> Arguments {
    let mut arguments = if let Value::Object(map) = arguments { map } else { Arguments::new() };
    if !handle.is_empty() {
        arguments.insert("session".to_owned(), handle.into());
    }
    arguments
}
