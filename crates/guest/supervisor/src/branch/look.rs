//! Calls that run in a throw-away copy, so that nothing they do touches the session.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::{Value, json};
use takeback_snapshot::protocol::Wake;
use takeback_wire::{Call, LastError, Outcome, Place, Point, Refusal};

use super::states::{LastFailure, States};
use crate::context::Context;
use crate::job::Job;
use crate::kernel::{Done, Greeting, Kernel, call_command};
use crate::state::State;

struct CopyCall<'a> {
    state: &'a State,
    purpose: Wake,
    command: Value,
    /// A socket to another copy, passed to the function as `peer`.
    peer: Option<OwnedFd>,
    timeout: Duration,
}

pub(crate) async fn call(
    states: &States,
    call: &Call,
    job: &Job,
) -> Result<(Outcome, Vec<u8>), Refusal> {
    let (point, purpose) = match &call.place {
        Place::Copy(point) => (point, Wake::Copy),
        Place::Look(point) => (point, Wake::Look),
        _ => (&Point::Present, Wake::Look),
    };
    let state = states.at(point).await?;
    let command = call_command(&call.function, &call.arguments);
    let call = CopyCall { state: &state, purpose, command, peer: None, timeout: call.timeout };
    let (outcome, blob) = run_in_copy(&states.context, call, Some(job)).await?;
    Ok((Outcome { state: states.present().id, ..outcome }, blob))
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
    let side = |state, function, peer: UnixStream, job| {
        let command = call_command(function, &json!({"hide_from": hide_from}));
        let call =
            CopyCall { state, purpose: Wake::Look, command, peer: Some(peer.into()), timeout };
        run_in_copy(context, call, job)
    };
    let mut answering = std::pin::pin!(side(&old, "difference.answer", one, None));
    let mut comparing = std::pin::pin!(side(&new, "difference.compare", other, Some(job)));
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
        let command = call_command("errors.last_error", &json!({"evaluate": evaluate}));
        let call = CopyCall { state: &state, purpose: Wake::Look, command, peer: None, timeout };
        match value_of(run_in_copy(&states.context, call, Some(job)).await) {
            Ok(answer) if answer.get("type").is_some() => return LastError::Frame(answer),
            other => cause = other.err(),
        }
    }
    LastError::NoFrame { failure, cell, cause }
}

async fn run_in_copy(
    context: &Context,
    call: CopyCall<'_>,
    job: Option<&Job>,
) -> Result<(Outcome, Vec<u8>), Refusal> {
    let CopyCall { state, purpose, mut command, peer, timeout } = call;
    let output = context.new_collector();
    let (frozen, _) = state.snapshot().await.map_err(Refusal::CopyNotStarted)?;
    let (_pin, _vigil) = (frozen.pin(), context.watchdog.vigil());
    let woken = Kernel::wake(context, frozen, Greeting::new(purpose, state.seed), output.clone());
    let (mut copy, _) = woken.await.map_err(Refusal::CopyNotStarted)?;
    command["peer"] = peer.is_some().into();
    let ending = copy.run(&command, peer, Some(timeout), job).await;
    let failure = copy.failure(&ending, None);
    drop(copy);
    let Done { value, blob, .. } = ending.into_done().unwrap_or_default();
    let (text, images) = output.finish();
    Ok((Outcome { text, images, value, failure, ..Outcome::default() }, blob))
}

fn value_of(result: Result<(Outcome, Vec<u8>), Refusal>) -> Result<Value, Refusal> {
    let Outcome { failure, value, .. } = result?.0;
    failure.map_or(Ok(value), |failure| Err(Refusal::FailedInCopy(failure.into())))
}
