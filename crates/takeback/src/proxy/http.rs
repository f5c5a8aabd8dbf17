//! A server at a URL: streamable HTTP, or the HTTP with SSE of revision 2024-11-05.
//!
//! Messages go through as bytes. rmcp's client would parse them into its own types, and drop what
//! it does not know.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url, redirect};
use serde_json::{Value, json};
use sse_stream::SseStream;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::client;
use super::filter::Filter;
use super::headers::{Headers, SESSION};
use super::message::{self, CANCELLED, INTERNAL_ERROR};

/// Runs until the client's input ends and its requests are answered.
pub(super) async fn run(
    filter: Arc<Filter>,
    url: Url,
    headers: HeaderMap,
    stop: impl Future,
) -> anyhow::Result<()> {
    let server = Arc::new(Server::new(filter.clone(), url, headers)?);
    let (sender, lines) = mpsc::channel(16);
    std::thread::spawn(move || {
        client::pump(&filter, |line| sender.blocking_send(line).map_err(io::Error::other))
    });
    tokio::select! {
        () = dispatch(&server, lines) => {}
        _ = stop => {}
    }
    if server.headers().session.is_some() {
        let _ = server.request(Method::DELETE, &Value::Null).timeout(PATIENCE).send().await;
    }
    Ok(())
}

const EVENT_STREAM: &str = "text/event-stream";
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

async fn dispatch(server: &Arc<Server>, mut lines: mpsc::Receiver<Vec<u8>>) {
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
        let id = request_id(&request).filter(|_| method != "initialize").map(Value::to_string);
        let is_stateless = message::version(&request).is_some();
        let exchange = server.clone().exchange(line, request);
        match id {
            Some(id) => drop(open.insert(id, (tasks.spawn(exchange), is_stateless))),
            None if matches!(cancelled, Some((_, true))) => {}
            // The handshake and notifications must arrive before what follows them.
            None => exchange.await,
        }
        if let Some((task, _)) = cancelled {
            task.abort();
        }
        if method == "notifications/initialized" && server.endpoint.get().is_none() {
            tokio::spawn(server.clone().listen());
        }
    }
    let _ = tokio::time::timeout(PATIENCE, tasks.join_all()).await;
}

struct Server {
    filter: Arc<Filter>,
    client: Client,
    url: Url,
    /// Where messages go if the server has only HTTP with SSE.
    endpoint: OnceLock<Url>,
    headers: Mutex<Headers>,
}

/// Where an event stream broke off.
#[derive(Default)]
struct Position {
    last_event: Option<String>,
    retry: Option<Duration>,
}

impl Server {
    fn new(filter: Arc<Filter>, url: Url, headers: HeaderMap) -> anyhow::Result<Self> {
        // It fails only if it has been done already.
        #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let origin = url.origin();
        // The operator's headers hold credentials, so they never follow a redirect elsewhere.
        let redirects = redirect::Policy::custom(move |attempt| {
            let stays = attempt.url().origin() == origin && attempt.previous().len() < 5;
            if stays { attempt.follow() } else { attempt.stop() }
        });
        let builder = Client::builder().default_headers(headers).redirect(redirects);
        let client = builder.connect_timeout(PATIENCE).build()?;
        Ok(Self { filter, client, url, endpoint: OnceLock::new(), headers: Mutex::default() })
    }

    /// Sends one message. A request always gets an answer, if only an error of ours.
    async fn exchange(self: Arc<Self>, line: Vec<u8>, request: Value) {
        let Err(error) = self.post(line, &request).await else { return };
        let error = format!("The upstream server failed: {error:#}");
        tracing::warn!("{error}");
        if let Some(id) = request_id(&request) {
            let reply = message::error(id, INTERNAL_ERROR, &error).to_string();
            let _ = self.deliver(&request, reply.into());
        }
    }

    async fn post(self: &Arc<Self>, line: Vec<u8>, request: &Value) -> anyhow::Result<()> {
        let post = || send(self.request(Method::POST, request).body(line.clone()));
        let mut response = post().await?;
        if request["method"] == "initialize" {
            let is_absent = [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED];
            if is_absent.contains(&response.status()) && self.open_endpoint().await.is_ok() {
                response = post().await?;
            }
            self.headers().session = response.headers().get(SESSION).cloned();
        }
        let status = response.status();
        let mut answered = false;
        if !status.is_success() {
            // An error about the transport has no id, and the client would wait for ever.
            let body = response.json::<Value>().await.unwrap_or_default();
            let (Some(id), true) = (request_id(request), body["error"]["code"].is_i64()) else {
                bail!("it answered {status}");
            };
            let reply = json!({"jsonrpc": "2.0", "id": id, "error": body["error"]});
            answered = self.deliver(request, reply.to_string().into())?;
        } else if is_event_stream(&response) {
            answered = self.follow(response, request).await?;
        } else if status != StatusCode::ACCEPTED {
            let body = response.bytes().await.map_err(reqwest::Error::without_url)?;
            answered = self.deliver(request, body.into())?;
        }
        let comes_later = status == StatusCode::ACCEPTED || self.endpoint.get().is_some();
        ensure!(answered || comes_later || request_id(request).is_none(), "it sent no answer");
        Ok(())
    }

    /// Reads a request's stream up to its answer, resuming where the server allows it.
    async fn follow(&self, mut response: Response, request: &Value) -> anyhow::Result<bool> {
        let mut position = Position::default();
        while !self.read(response, request, &mut position).await? {
            if position.last_event.is_none() {
                return Ok(false);
            }
            sleep(position.retry.unwrap_or(RETRY)).await;
            response = self.get(&position).await?;
        }
        Ok(true)
    }

    /// Carries the messages that belong to no request, if the server offers a stream of them.
    async fn listen(self: Arc<Self>) -> anyhow::Result<()> {
        let mut position = Position::default();
        loop {
            self.read(self.get(&position).await?, &Value::Null, &mut position).await?;
            sleep(position.retry.unwrap_or(RETRY)).await;
        }
    }

    async fn open_endpoint(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut events =
            SseStream::from_bytes_stream(self.get(&Position::default()).await?.bytes_stream());
        let first = tokio::time::timeout(PATIENCE, events.next()).await?.context("no event")??;
        let path = first.data.filter(|_| first.event.as_deref() == Some("endpoint"));
        let endpoint = self.url.join(&path.context("no endpoint")?)?;
        ensure!(endpoint.origin() == self.url.origin(), "the endpoint is on another host");
        self.endpoint.get_or_init(|| endpoint);
        let server = self.clone();
        tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                let _ = server.deliver(&Value::Null, event.data.unwrap_or_default().into());
            }
            // Every answer comes on this stream, so no call can end without it.
            tracing::error!("The upstream server closed its event stream.");
            server.filter.close();
            std::process::exit(1)
        });
        Ok(())
    }

    /// Whether the stream held the request's answer.
    async fn read(
        &self,
        response: Response,
        request: &Value,
        position: &mut Position,
    ) -> io::Result<bool> {
        let mut events = SseStream::from_bytes_stream(response.bytes_stream());
        while let Some(Ok(event)) = events.next().await {
            position.last_event = event.id.or(position.last_event.take());
            position.retry = event.retry.map(Duration::from_millis).or(position.retry);
            if self.deliver(request, event.data.unwrap_or_default().into())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Passes a message to the client, and says whether it answers the request.
    fn deliver(&self, request: &Value, mut line: Vec<u8>) -> io::Result<bool> {
        let Ok(fields) = serde_json::from_slice::<message::RawObject<'_>>(&line) else {
            // The answer to a batch is passed on. An empty event, or a page of HTML, is not.
            if line.starts_with(b"[") {
                message::flatten(&mut line);
                client::deliver(&self.filter, &line)?;
            }
            return Ok(false);
        };
        let id = fields.get("id").and_then(|id| serde_json::from_str::<Value>(id.get()).ok());
        let answers =
            !fields.contains_key("method") && id.is_some() && id.as_ref() == request_id(request);
        if answers {
            self.headers().learn(request, &line);
        }
        message::flatten(&mut line);
        client::deliver(&self.filter, &line)?;
        Ok(answers)
    }

    async fn get(&self, position: &Position) -> anyhow::Result<Response> {
        let mut request = self.request(Method::GET, &Value::Null);
        if let Some(id) = &position.last_event {
            request = request.header("last-event-id", id);
        }
        let response = send(request).await?;
        let status = response.status();
        ensure!(status.is_success() && is_event_stream(&response), "its stream answered {status}");
        Ok(response)
    }

    fn request(&self, method: Method, message: &Value) -> RequestBuilder {
        self.client
            .request(method, self.endpoint.get().unwrap_or(&self.url).clone())
            .header(ACCEPT, "application/json, text/event-stream")
            .header(CONTENT_TYPE, "application/json")
            .headers(self.headers().of(message))
    }

    fn headers(&self) -> MutexGuard<'_, Headers> {
        self.headers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Errors reach the agent, and the URL may hold a key.
async fn send(request: RequestBuilder) -> reqwest::Result<Response> {
    request.send().await.map_err(reqwest::Error::without_url)
}

/// `None` for a notification or a response.
fn request_id(message: &Value) -> Option<&Value> {
    message.get("method").and(message.get("id"))
}

fn is_event_stream(response: &Response) -> bool {
    let kind = response.headers().get(CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(EVENT_STREAM.as_bytes()))
}
