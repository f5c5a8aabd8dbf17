//! `fork_session`, `new_session` and `close_session`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use takeback_wire::list;

use super::NoArguments;
use super::saved::with_hint_for_snapshot;
use super::snapshots::point;
use crate::tools::{Call, Reply};

#[derive(Deserialize, JsonSchema)]
pub(super) struct Fork {
    /// A named snapshot to start from. Empty: the present state.
    #[serde(default)]
    snapshot: String,
}

pub(super) async fn fork_session(call: Call, Fork { snapshot }: Fork) -> anyhow::Result<Reply> {
    let forking = call.sessions.fork(&call.session, point(&snapshot));
    let (branch, left_behind) = with_hint_for_snapshot(&call, &snapshot, forking).await?;
    let mut answer = json!({"session": branch.handle()});
    if !left_behind.is_empty() {
        answer["not_copied"] = json!(left_behind);
    }
    Ok(Reply::json(&answer))
}

pub(super) async fn new_session(call: Call, _: NoArguments) -> anyhow::Result<Reply> {
    let session = call.sessions.new_session(call.report).await?;
    Ok(Reply::json(&json!({"session": session.handle()})))
}

pub(super) async fn close_session(call: Call, _: NoArguments) -> anyhow::Result<Reply> {
    let kept = call.session.kept_as().map(|name| {
        format!(" Its save '{name}' stays. The next call starts a clean session, which is not saved to that name.")
    });
    let closed = call.sessions.close(&call.session).await?;
    Ok(Reply::text(format!("Closed: {}.{}", list(&closed, ", "), kept.unwrap_or_default())))
}
