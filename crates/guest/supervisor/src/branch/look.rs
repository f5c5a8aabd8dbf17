//! Calls that run in a throw-away copy, so that nothing they do touches the session.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::{Value, json};
use takeback_snapshot::protocol::Wake;

use super::execute::call_command;
use super::{Branch, LastError, State, new_collector};
use crate::caller::Caller;
use crate::kernel::{Done, Ending, Greeting, Kernel};
use takeback_wire::{Call, Outcome, Place, Point, Refusal};

struct Errand<'a> {
    state: &'a State,
    purpose: Wake,
    command: Value,
    /// A socket to another copy, passed to the function as `peer`.
    peer: Option<OwnedFd>,
    timeout: Duration,
}

impl Branch {
    pub(super) async fn call_in_copy(
        &mut self,
        point: &Point,
        call: &Call,
        caller: &mut Caller,
    ) -> Result<(Outcome, Vec<u8>), Refusal> {
        let state = self.state_at(point).await?;
        let purpose = if matches!(call.place, Place::Look(_)) { Wake::Look } else { Wake::Copy };
        let command = call_command(&call.function, &call.arguments);
        self.send_copy(
            Errand { state: &state, purpose, command, peer: None, timeout: call.timeout },
            Some(caller),
        )
        .await
    }

    pub(crate) async fn diff(
        &mut self,
        [old, new]: [&Point; 2],
        hide_from: &[String],
        timeout: Duration,
        caller: &mut Caller,
    ) -> Result<Value, Refusal> {
        let (old, new) = (self.state_at(old).await?, self.state_at(new).await?);
        let files = self.host.files.between(old.files.clone(), new.files.clone()).await;
        let (one, other) = UnixStream::pair().map_err(Refusal::other)?;
        let errand = |state, function, peer: UnixStream| {
            let command = call_command(function, &json!({"hide_from": hide_from}));
            Errand { state, purpose: Wake::Look, command, peer: Some(peer.into()), timeout }
        };
        let mut answering =
            std::pin::pin!(self.send_copy(errand(&old, "difference.answer", one), None));
        let mut comparing =
            std::pin::pin!(self.send_copy(errand(&new, "difference.compare", other), Some(caller)));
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
        &mut self,
        evaluate: &str,
        timeout: Duration,
        caller: &mut Caller,
    ) -> Result<Value, Refusal> {
        let Some(LastError { error, scene }) = self.last_error.clone() else {
            return Ok(json!({"error": null}));
        };
        let state = State { frozen: scene, seed: None, ..self.present.clone() };
        let mut trouble =
            "the process did not survive the error, or there is no snapshot of it".to_owned();
        if state.may_wake() {
            let command = call_command("errors.last_error", &json!({"evaluate": evaluate}));
            let errand =
                Errand { state: &state, purpose: Wake::Look, command, peer: None, timeout };
            match value_of(self.send_copy(errand, Some(caller)).await) {
                Ok(answer) if answer.get("type").is_some() => return Ok(answer),
                Ok(_) => {}
                Err(refusal) => trouble = refusal.message,
            }
        }
        Ok(json!({
            "type": error.name, "message": error.message, "line": error.line, "excerpt": error.excerpt,
            "locals": null, "note": format!("The frame cannot be shown or evaluated in: {trouble}"),
        }))
    }

    async fn send_copy(
        &self,
        errand: Errand<'_>,
        caller: Option<&mut Caller>,
    ) -> Result<(Outcome, Vec<u8>), Refusal> {
        let Errand { state, purpose, mut command, peer, timeout } = errand;
        let (host, output) = (&self.host, new_collector(&self.host));
        let frozen =
            state.frozen.as_ref().ok_or_else(|| Refusal::other("There is no snapshot to copy."))?;
        let (_pin, _vigil) = (frozen.pin(), host.watchdog.vigil());
        let greeting = Greeting::new(purpose, state.seed);
        let woken = Kernel::wake(host, frozen, greeting, output.clone()).await;
        let (mut copy, _) = woken.map_err(|error| {
            Refusal::other(format!("A copy of the session did not start: {error}."))
        })?;
        command["peer"] = peer.is_some().into();
        let ending = copy.run(&command, peer, Some(timeout), caller).await;
        let failure = copy.explain(&ending, &host.settings.limits, Some(timeout), "the call", None);
        drop(copy);
        let Done { value, blob, .. } = match ending {
            Ending::Done { done, .. } => *done,
            _ => Done::default(),
        };
        let (text, images) = output.finish();
        Ok((
            Outcome { text, images, value, failure, state: self.present.id, ..Outcome::default() },
            blob,
        ))
    }
}

fn value_of(result: Result<(Outcome, Vec<u8>), Refusal>) -> Result<Value, Refusal> {
    result?.0.into_value()
}
