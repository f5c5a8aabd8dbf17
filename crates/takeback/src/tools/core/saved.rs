//! `save_session` and `resume_session`, and the replies that point to a save.

use futures::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use takeback_session::{Error, Reason, Refusal};

use crate::tools::{Call, Reply, Work, long_cell};

const MAX_NAMED_SHOWN: usize = 10;
const MAX_AUTOMATIC_SHOWN: usize = 3;
const MAX_VARIABLES_SHOWN: usize = 20;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Save {
    name: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Resume {
    name: String,
    #[serde(default)]
    files_only: bool,
}

pub(super) async fn save_session(call: Call, Save { name }: Save) -> anyhow::Result<Reply> {
    let turn = long_cell::turn(&call.session, false, None).await;
    Ok(Reply::text(call.sessions.save(&call.session, &name, turn).await?))
}

pub(super) async fn resume_session(call: Call, resume: Resume) -> anyhow::Result<Reply> {
    Ok(Reply::text(call.sessions.resume(&call.session, &resume.name, resume.files_only).await?))
}

/// `saved` in the reply of `session_state`. Automatic saves never crowd out the named ones.
pub(super) async fn listing(call: &Call) -> Value {
    let mut room = [MAX_NAMED_SHOWN, MAX_AUTOMATIC_SHOWN];
    let mut shown = Vec::new();
    for (name, summary) in call.sessions.saved(&call.session).await.unwrap_or_default() {
        if name.is_automatic() && summary.variables.is_empty() {
            continue;
        }
        let room = &mut room[usize::from(name.is_automatic())];
        let Some(left) = room.checked_sub(1) else { continue };
        *room = left;
        shown.push(json!({
            "name": name.as_str(),
            "saved_at": summary.time_as_text(),
            "cells": summary.cells,
            "bytes": summary.bytes,
            "variables": summary.variables.iter().take(MAX_VARIABLES_SHOWN).collect::<Vec<_>>(),
        }));
    }
    shown.into()
}

/// Adds a note to a `NameError` about a variable of a recent save.
pub(super) fn with_hint_for_variable(call: Call, work: Work) -> Work {
    let hinted = async move {
        let reply = work.await?;
        let Some(variable) = missed_variable(&reply) else { return Ok(reply) };
        let note = call.sessions.save_with_variable(&call.session, &variable).await;
        anyhow::Ok(reply.with_notes(note.as_slice()))
    };
    hinted.boxed()
}

/// The same for the error about an unknown snapshot.
pub(super) async fn with_hint_for_snapshot<T>(
    call: &Call,
    snapshot: &str,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    match work.await {
        Err(error) if error.reason() == Some(Reason::UnknownSnapshot) => {
            let hint = call.sessions.save_with_snapshot(&call.session, snapshot).await;
            let with = |hint| Refusal::new(Reason::UnknownSnapshot, format!("{error} {hint}"));
            Err(hint.map(with).map_or(error.clone(), Error::from))
        }
        result => result,
    }
}

fn missed_variable(reply: &Reply) -> Option<String> {
    let error = &reply.0.structured_content.as_ref()?["error"];
    let message = error["message"].as_str().filter(|_| error["type"] == "NameError")?;
    Some(message.strip_prefix("name '")?.split_once("' is not defined")?.0.to_owned())
}
