//! A server at a URL. The client speaks stdio, so recovering from HTTP's failures falls to us.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{StatusCode, Url};
use serde_json::{Value, json};
use takeback_shared::lock;
use tokio::sync::{Notify, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::client;
use super::filter::Filter;
use super::message::{
    self, CALL, CANCELLED, HEADER_MISMATCH, INITIALIZE, INTERNAL_ERROR, LIST, request_id,
};
use super::upstream::{Position, RETRY, TIMEOUT, Upstream, is_event_stream};

/// Runs until the client's input ends and its requests are answered.
pub(super) async fn run(
    filter: Arc<Filter>,
    url: Url,
    headers: HeaderMap,
    stop: impl Future,
) -> anyhow::Result<()> {
    let relay = Arc::new(Relay {
        upstream: Upstream::new(filter.clone(), url, headers)?,
        setup: Mutex::default(),
        renewing: tokio::sync::Mutex::default(),
        session_began: Notify::new(),
    });
    let (sender, lines) = mpsc::channel(16);
    std::thread::spawn(move || {
        client::pump(&filter, |line| sender.blocking_send(line).map_err(io::Error::other))
    });
    tokio::select! {
        () = dispatch(&relay, lines) => {}
        () = relay.listen() => {}
        _ = stop => {}
    }
    relay.upstream.end_session().await;
    Ok(())
}

const INITIALIZED: &str = "notifications/initialized";
const MAX_RETRY: Duration = Duration::from_secs(30);
const MAX_PAGES: usize = 100;

async fn dispatch(relay: &Arc<Relay>, mut lines: mpsc::Receiver<Vec<u8>>) {
    let mut tasks = JoinSet::new();
    // Each open request's task, and whether its revision cancels by closing the connection.
    let mut open: HashMap<String, (AbortHandle, bool)> = HashMap::new();
    while let Some(line) = lines.recv().await {
        while tasks.try_join_next().is_some() {}
        open.retain(|_, (task, _)| !task.is_finished());
        let request: Value = serde_json::from_slice(&line).unwrap_or_default();
        let method = request["method"].as_str().unwrap_or_default().to_owned();
        let cancelled = (method == CANCELLED).then(|| request["params"]["requestId"].to_string());
        let cancelled = cancelled.and_then(|id| open.remove(&id));
        let id = request_id(&request).filter(|_| method != INITIALIZE).map(Value::to_string);
        let is_stateless = message::version(&request).is_some();
        let exchange = relay.clone().exchange(line, request);
        match id {
            Some(id) => drop(open.insert(id, (tasks.spawn(exchange), is_stateless))),
            None if matches!(cancelled, Some((_, true))) => {}
            // The handshake and notifications must arrive before what follows them.
            None => exchange.await,
        }
        if let Some((task, _)) = cancelled {
            task.abort();
        }
        if method == INITIALIZED && !relay.upstream.has_one_stream() {
            relay.session_began.notify_one();
        }
    }
    let _ = timeout(TIMEOUT, tasks.join_all()).await;
}

struct Relay {
    upstream: Upstream,
    /// The messages that make a new session like the present one, in order.
    setup: Mutex<Vec<Value>>,
    /// Held while a new session is set up. Nothing else may be sent meanwhile.
    renewing: tokio::sync::Mutex<()>,
    session_began: Notify,
}

impl Relay {
    /// Sends one message. A request always gets an answer, if only an error of ours.
    async fn exchange(self: Arc<Self>, line: Vec<u8>, request: Value) {
        let answer = self.send(&line, &request).await.unwrap_or_else(|error| {
            let error = format!("The upstream server failed: {error:#}");
            tracing::warn!("{error}");
            request_id(&request)
                .map(|id| message::error(id, INTERNAL_ERROR, &error).to_string().into())
        });
        if let Some(answer) = answer {
            let _ = client::deliver(&self.upstream.filter, &answer);
        }
    }

    /// Repeats a message only after a refusal which says that the server did not act on it.
    async fn send(
        self: &Arc<Self>,
        line: &[u8],
        request: &Value,
    ) -> anyhow::Result<Option<Vec<u8>>> {
        drop(self.renewing.lock().await);
        let (upstream, session) = (&self.upstream, self.upstream.session());
        let mut response = upstream.post(line, request).await?;
        if let Some(forgotten) = session.filter(|_| response.status() == StatusCode::NOT_FOUND) {
            self.renew(forgotten).await?;
            response = upstream.post(line, request).await?;
        }
        let mut answer = upstream.answer(response, request).await?;
        let error = answer.as_deref().and_then(message::error_code);
        if error == Some(HEADER_MISMATCH) && request["method"] == CALL {
            self.list_tools(request).await?;
            answer = upstream.answer(upstream.post(line, request).await?, request).await?;
        } else if error.is_none() {
            self.remember(request);
        }
        Ok(answer)
    }

    fn remember(&self, request: &Value) {
        let mut setup = lock(&self.setup);
        let (method, uri) =
            (request["method"].as_str().unwrap_or_default(), &request["params"]["uri"]);
        match method {
            INITIALIZE => setup.clear(),
            INITIALIZED | "logging/setLevel" => setup.retain(|old| old["method"] != method),
            "resources/subscribe" | "resources/unsubscribe" if uri.is_string() => {
                setup.retain(|old| old["params"]["uri"] != *uri);
            }
            _ => return,
        }
        setup.extend((method != "resources/unsubscribe").then(|| request.clone()));
    }

    /// Shakes hands again, unless another request has done so since the session was `forgotten`.
    async fn renew(self: &Arc<Self>, forgotten: HeaderValue) -> anyhow::Result<()> {
        let relay = self.clone();
        let renew = async move {
            let _renewing = relay.renewing.lock().await;
            if relay.upstream.session().as_ref() != Some(&forgotten) {
                return Ok(());
            }
            tracing::info!("The upstream server has forgotten its session. Opening a new one.");
            // With the old id in place of a half-open session, the next request tries again.
            relay.repeat_setup().await.inspect_err(|_| relay.upstream.set_session(Some(forgotten)))
        };
        // On a task of its own, so that a cancelled request leaves no handshake half done.
        tokio::spawn(renew).await?.context("it forgot its session")
    }

    async fn repeat_setup(&self) -> anyhow::Result<()> {
        let setup = lock(&self.setup).clone();
        for request in &setup {
            let answer = timeout(TIMEOUT, self.ask(request)).await??;
            let is_refused = answer.as_deref().and_then(message::error_code).is_some();
            ensure!(!is_refused || request["method"] != INITIALIZE, "it refused a new one");
        }
        self.session_began.notify_one();
        Ok(())
    }

    /// The tools' schemas say which arguments go in headers too. A client may have them cached.
    async fn list_tools(&self, call: &Value) -> anyhow::Result<()> {
        let mut meta = call["params"]["_meta"].as_object().cloned().unwrap_or_default();
        meta.remove("progressToken");
        let id = format!("takeback-{}", uuid::Uuid::new_v4().simple());
        let mut request =
            json!({"jsonrpc": "2.0", "id": id, "method": LIST, "params": {"_meta": meta}});
        for _ in 0..MAX_PAGES {
            let page = self.ask(&request).await?.unwrap_or_default();
            self.upstream.filter.server_sent(&page);
            let page: Value = serde_json::from_slice(&page).unwrap_or_default();
            let Some(cursor) = page["result"]["nextCursor"].as_str() else { break };
            request["params"]["cursor"] = cursor.into();
        }
        Ok(())
    }

    /// Sends a message of our own, whose answer the client does not see.
    async fn ask(&self, request: &Value) -> anyhow::Result<Option<Vec<u8>>> {
        let response = self.upstream.post(request.to_string().as_bytes(), request).await?;
        self.upstream.answer(response, request).await
    }

    /// Carries the messages that belong to no request, in each session in turn. It never returns.
    async fn listen(self: &Arc<Self>) {
        self.session_began.notified().await;
        loop {
            tokio::select! {
                () = self.listen_in_session() => self.session_began.notified().await,
                () = self.session_began.notified() => {}
            }
        }
    }

    /// Returns if the server offers no such stream.
    async fn listen_in_session(self: &Arc<Self>) {
        let (mut position, mut is_offered, mut pause) = (Position::default(), false, RETRY);
        let session = self.upstream.session();
        loop {
            match self.upstream.get(&position).await {
                Ok(response) if is_event_stream(&response) => {
                    (is_offered, pause) = (true, RETRY);
                    let _ = self.upstream.read(response, &Value::Null, &mut position).await;
                }
                Ok(response) => match (response.status().as_u16(), session.clone()) {
                    (408 | 429 | 500.., _) => {}
                    _ if !is_offered => return,
                    (404, Some(forgotten)) => drop(self.renew(forgotten).await),
                    // It may no longer know the event that we asked to go on from.
                    _ => position.last_event = None,
                },
                Err(error) => tracing::debug!("Cannot reach the upstream's event stream: {error}"),
            }
            sleep(position.retry.unwrap_or(pause)).await;
            pause = MAX_RETRY.min(2 * pause);
        }
    }
}
