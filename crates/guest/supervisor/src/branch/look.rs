//! Calls that run in a throw-away copy, so that nothing they do touches the session.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use takeback_snapshot::protocol::Wake;
use takeback_wire::{
    Call, Evaluation, Failure, LastError, Outcome, Place, Point, Refusal, SnapshotError, clock,
};

use super::live::Branch;
use super::states::{LastFailure, States};
use crate::context::Context;
use crate::job::Job;
use crate::kernel::{Blame, Command, Done, Kernel, PATIENCE, WakeOptions};
use crate::output::Collector;
use crate::state::State;

struct CopyCall<'a> {
    state: &'a State,
    wake: Wake,
    command: Command<'a>,
    /// A socket to another copy.
    peer: Option<OwnedFd>,
    timeout: Duration,
}

impl Branch {
    /// Where snapshots are turned off, takes one just for this call. None if it cannot be taken.
    pub(super) async fn call_in_one_off_copy(
        &mut self,
        call: &Call,
        job: &Job,
    ) -> Result<Option<(Outcome, Vec<u8>)>, Refusal> {
        self.settle().await?;
        let context = self.context.clone();
        let (frozen, descriptor) =
            context.freezer.prepare().map_err(|error| Refusal::CopyNotStarted(error.into()))?;
        let freezing = clock::timeout(PATIENCE, self.live()?.freeze(&frozen, descriptor));
        freezing.await.map_err(|_| Refusal::PythonBusy)?;
        if context.snapshots_off.get() != Some(&SnapshotError::Disabled) || frozen.pid().is_none() {
            return Ok(None);
        }
        let state = State { frozen: Some(frozen), ..self.present() };
        call_at(&self.states, &state, call, job).await.map(Some)
    }
}

pub(crate) async fn call(
    states: &States,
    call: &Call,
    job: &Job,
) -> Result<(Outcome, Vec<u8>), Refusal> {
    let point = match &call.place {
        Place::Copy(point) | Place::Look(point) => point,
        _ => &Point::Present,
    };
    call_at(states, &states.at(point).await?, call, job).await
}

pub(crate) async fn diff(
    states: &States,
    [old, new]: [&Point; 2],
    hide_from: &[String],
    timeout: Duration,
    job: &Job,
) -> Result<Value, Refusal> {
    let (context, old, new) = (&states.context, states.at(old).await?, states.at(new).await?);
    let files = context.files.between(old.files.clone(), new.files.clone()).await;
    let (one, other) = UnixStream::pair().map_err(|error| Refusal::CopyNotStarted(error.into()))?;
    let side = |state, is_older, peer: UnixStream, job| {
        let (command, peer) = (Command::Diff { is_older, hide_from }, Some(peer.into()));
        run_in_copy(context, CopyCall { state, wake: Wake::Look, command, peer, timeout }, job)
    };
    let mut answering = std::pin::pin!(side(&old, true, one, None));
    let mut comparing = std::pin::pin!(side(&new, false, other, Some(job)));
    let mut difference = tokio::select! {
        biased;
        answered = &mut answering => {
            let compared = value_of(comparing.await);
            // The side that failed first has the reason. The other only saw it go.
            if compared.is_err() { value_of(answered).and(compared) } else { compared }
        }
        compared = &mut comparing => value_of(compared),
    }?;
    if let Some(fields) = difference.as_object_mut() {
        fields.insert("files".to_owned(), json!(files));
    }
    Ok(difference)
}

pub(crate) async fn last_error(
    states: &States,
    evaluate: &str,
    timeout: Duration,
    job: &Job,
) -> LastError {
    let last = states.last_error.borrow().clone();
    let Some(LastFailure { failure, cell, frozen }) = last else { return LastError::None };
    let state = State { frozen, seed: None, ..states.present() };
    let mut cause = None;
    if state.may_wake() {
        let command = Command::LastError { evaluate };
        let call = CopyCall { state: &state, wake: Wake::Look, command, peer: None, timeout };
        match value_of(run_in_copy(&states.context, call, Some(job)).await) {
            Ok(answer) if answer.get("type").is_some() => return LastError::Frame(answer),
            other => cause = other.err(),
        }
    }
    LastError::NoFrame { failure, cell, cause }
}

/// Looks inside the running cell. With none, it waits until `is_idle`, and looks at the present.
pub(crate) async fn evaluate(
    states: &States,
    expression: &str,
    timeout: Duration,
    is_idle: impl Fn() -> bool,
    job: &Job,
) -> Result<Evaluation, Refusal> {
    let context = &states.context;
    let state = job.cancelled.run_until_cancelled(state_of_the_moment(states, is_idle)).await;
    let (state, output) = (state.ok_or(Refusal::Cancelled)??, context.new_collector());
    let mut copy = wake_copy(context, &state, Wake::Look, output.clone()).await?;
    // The cell pays for each page that it writes while this shares it.
    drop(state);
    copy.make_expendable();
    let _watch = context.watchdog.watch(copy.pid());
    let ending = copy.run(&Command::Evaluate { expression }, None, Some(timeout), Some(job)).await;
    if let Some(mut failure) = copy.failure(&ending, None) {
        if let Failure::Died { stack, .. } = &mut failure {
            // These are the cell's frames, and it is not to blame.
            stack.clear();
        }
        return Err(Refusal::FailedInCopy(failure.into()));
    }
    let found = serde_json::from_value(ending.into_done().unwrap_or_default().value);
    let found = found.map_err(|_| Refusal::CopyNotStarted(SnapshotError::CloneDidNotAnswer))?;
    Ok(Evaluation { printed: output.finish().0, ..found })
}

async fn state_of_the_moment(
    states: &States,
    is_idle: impl Fn() -> bool,
) -> Result<State, Refusal> {
    loop {
        let kernel = states.busy_kernel.borrow().clone().filter(|_| states.is_running_a_cell());
        if let Some(kernel) = kernel {
            let prepared = states.context.freezer.prepare();
            let (frozen, descriptor) =
                prepared.map_err(|error| Refusal::CopyNotStarted(error.into()))?;
            kernel.freeze(&frozen, descriptor).await?;
            // The cell may have died instead, and then there will soon be a present to look at.
            if !matches!(frozen.ready().await, Err(SnapshotError::NotTaken)) {
                return Ok(State { frozen: Some(frozen), seed: None, ..states.present() });
            }
        } else if is_idle() {
            return states.at(&Point::Present).await;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn call_at(
    states: &States,
    state: &State,
    Call { function, arguments, timeout, place }: &Call,
    job: &Job,
) -> Result<(Outcome, Vec<u8>), Refusal> {
    let wake = if matches!(place, Place::Copy(_)) { Wake::Copy } else { Wake::Look };
    let command = Command::Call { function, arguments, in_fork: false };
    let call = CopyCall { state, wake, command, peer: None, timeout: *timeout };
    let (outcome, blob) = run_in_copy(&states.context, call, Some(job)).await?;
    Ok((Outcome { state: states.present().id, ..outcome }, blob))
}

async fn run_in_copy(
    context: &Context,
    call: CopyCall<'_>,
    job: Option<&Job>,
) -> Result<(Outcome, Vec<u8>), Refusal> {
    let CopyCall { state, wake, command, peer, timeout } = call;
    let output = context.new_collector();
    let _pin = state.clone().pinned();
    let mut copy = wake_copy(context, state, wake, output.clone()).await?;
    let _watch = context.watchdog.watch(copy.pid());
    let ending = copy.run(&command, peer, Some(timeout), job).await;
    let failure = copy.failure(&ending, None);
    drop(copy);
    let Done { value, blob, .. } = ending.into_done().unwrap_or_default();
    let (text, images, cut) = output.finish();
    Ok((Outcome { text, images, cut, value, failure, ..Outcome::default() }, blob))
}

async fn wake_copy(
    context: &Context,
    state: &State,
    wake: Wake,
    output: Rc<Collector>,
) -> Result<Kernel, Refusal> {
    let (frozen, _) = state.snapshot().await.map_err(Refusal::CopyNotStarted)?;
    let _pin = frozen.pin();
    let (options, mut blame) = (WakeOptions::new(wake, state.seed), Blame::default());
    let woken = Kernel::wake(context, frozen, options, &mut blame, output).await;
    Ok(woken.map_err(Refusal::CopyNotStarted)?.0)
}

fn value_of(result: Result<(Outcome, Vec<u8>), Refusal>) -> Result<Value, Refusal> {
    let Outcome { failure, value, .. } = result?.0;
    failure.map_or(Ok(value), |failure| Err(Refusal::FailedInCopy(failure.into())))
}
