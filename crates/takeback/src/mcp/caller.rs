//! The client behind one request: how long it will wait, and the reply that it will pass on whole.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rmcp::model::{CallToolResult, Implementation, JsonObject, Tool};
use serde_json::Value;
use takeback_shared::lock;

use super::clients::{Cap, KnownClient};
use super::{cut, pictures};
use crate::dispatcher::Dispatcher;
use crate::options::Switch;
use crate::tools::Reply;

/// The official Python client drops an event of over 1 MiB. The margin is for notes and JSON-RPC.
const MAX_REPLY_BYTES: usize = 970_000;
/// What pictures get, however long the text is.
const MIN_BYTES_OF_PICTURES: usize = 400_000;
/// A call that is cancelled sooner was stopped by a person, and shows no time limit.
const MIN_TIME_LIMIT: Duration = Duration::from_secs(5);

/// For each known client of one grant, the soonest that it has given up on a call.
#[derive(Clone, Default)]
pub(super) struct TimeLimits(Arc<Mutex<HashMap<&'static str, Duration>>>);

#[derive(Clone)]
pub(super) struct Caller {
    dispatcher: Arc<Dispatcher>,
    known: Option<&'static KnownClient>,
    learned: TimeLimits,
    arrived: Instant,
    /// The session in which to save what a reply leaves out.
    handle: String,
}

impl Caller {
    pub(super) fn new(
        dispatcher: Arc<Dispatcher>,
        learned: TimeLimits,
        client: Option<Implementation>,
        arguments: Option<&JsonObject>,
    ) -> Self {
        let known = client.as_ref().and_then(KnownClient::find);
        let handle = arguments.and_then(|given| given.get("session")).and_then(Value::as_str);
        let handle = handle.unwrap_or_default().to_owned();
        Self { dispatcher, known, learned, arrived: Instant::now(), handle }
    }

    /// Leaves a sixth of the client's time limit for the reply to reach it.
    pub(super) fn default_wait(&self) -> Option<Duration> {
        let known = self.known?;
        let learned = lock(&self.learned.0).get(known.name).copied();
        known.time_limit.into_iter().chain(learned).min().map(|limit| limit * 5 / 6)
    }

    pub(super) fn has_cancelled(&self) {
        let after = self.arrived.elapsed();
        if let Some(known) = self.known.filter(|_| after >= MIN_TIME_LIMIT) {
            let mut learned = lock(&self.learned.0);
            let limit = learned.entry(known.name).or_insert(after);
            *limit = after.min(*limit);
        }
    }

    /// How much text a tool that pages may give at once, with room for its notes.
    pub(super) fn max_page(&self) -> Option<usize> {
        self.known?.cap.map(|cap| cap.success - 2_000)
    }

    pub(super) fn show(&self, mut tool: Tool) -> Tool {
        tool.output_schema.take_if(|_| !self.gets_structured_content());
        tool
    }

    /// Every reply to a tool call leaves through here.
    pub(super) async fn deliver(&self, mut reply: Reply) -> CallToolResult {
        reply.0.structured_content.take_if(|_| !self.gets_structured_content());
        let session = self.dispatcher.sessions.session(&self.handle, Arc::new(|_| ()));
        let session = session.ok().map(|session| session.in_background());
        let has_pictures = reply.0.content.iter().any(|block| block.as_image().is_some());
        let cap = self.cap(&reply, has_pictures);
        if has_pictures {
            let text = cut::bytes_of_text(&reply);
            let room = MAX_REPLY_BYTES.saturating_sub(text).max(MIN_BYTES_OF_PICTURES);
            reply = pictures::fit(reply, room, session.as_ref()).await;
        }
        cut::fit(reply, cap, session.as_ref()).await.0
    }

    fn gets_structured_content(&self) -> bool {
        match self.dispatcher.app.options.structured_content {
            Some(switch) => switch == Switch::On,
            None => !self.known.is_some_and(|known| known.prefers_structured),
        }
    }

    /// The client's own cap, or else the one that keeps the whole message within its limit.
    fn cap(&self, reply: &Reply, has_pictures: bool) -> Cap {
        self.known.and_then(|known| known.cap).unwrap_or_else(|| {
            let copies = if reply.0.structured_content.is_some() { 2 } else { 1 };
            let bytes = match has_pictures {
                _ if self.dispatcher.app.options.has_raised_max_output() => usize::MAX,
                true => (MAX_REPLY_BYTES - MIN_BYTES_OF_PICTURES) / copies,
                false => MAX_REPLY_BYTES / copies,
            };
            Cap { success: bytes, error: bytes, measure: cut::bytes_in_json }
        })
    }
}
