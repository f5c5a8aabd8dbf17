//! The HTTP exchanges with a server: streamable HTTP, or the HTTP with SSE of revision 2024-11-05.
//!
//! Messages go through as bytes. rmcp's client would parse them into its own types, and drop what
//! it does not know.

use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url, redirect};
use serde_json::{Value, json};
use sse_stream::SseStream;
use takeback_shared::lock;
use tokio::time::{sleep, timeout};

use super::client;
use super::filter::Filter;
use super::headers::{Headers, SESSION};
use super::message::{self, INITIALIZE, request_id};

pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Upstream {
    pub filter: Arc<Filter>,
    client: Client,
    url: Url,
    /// Where messages go if the server has only HTTP with SSE.
    endpoint: OnceLock<Url>,
    headers: Mutex<Headers>,
}

/// Where an event stream broke off.
#[derive(Default)]
pub(super) struct Position {
    pub last_event: Option<String>,
    pub retry: Option<Duration>,
}

impl Upstream {
    pub(super) fn new(filter: Arc<Filter>, url: Url, headers: HeaderMap) -> anyhow::Result<Self> {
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
        let client = builder.connect_timeout(TIMEOUT).build()?;
        Ok(Self { filter, client, url, endpoint: OnceLock::new(), headers: Mutex::default() })
    }

    pub(super) fn session(&self) -> Option<HeaderValue> {
        lock(&self.headers).session.clone()
    }

    pub(super) fn set_session(&self, id: Option<HeaderValue>) {
        lock(&self.headers).session = id;
    }

    pub(super) async fn end_session(&self) {
        if self.session().is_some() {
            let _ = self.request(Method::DELETE, &Value::Null).timeout(TIMEOUT).send().await;
        }
    }

    /// Whether every message of the server comes on one stream, which is already being read.
    pub(super) fn has_one_stream(&self) -> bool {
        self.endpoint.get().is_some()
    }

    /// `line` is the exact text of `request`.
    pub(super) async fn post(&self, line: &[u8], request: &Value) -> anyhow::Result<Response> {
        let post = || send(self.request(Method::POST, request).body(line.to_vec()));
        let mut response = post().await?;
        if request["method"] == INITIALIZE {
            let may_be_old = matches!(response.status().as_u16(), 400 | 404 | 405);
            if may_be_old && self.session().is_none() && self.open_endpoint().await.is_ok() {
                response = post().await?;
            }
            if response.status().is_success() {
                self.set_session(response.headers().get(SESSION).cloned());
            }
        }
        Ok(response)
    }

    /// Passes on what comes before the answer to `request`, and returns that answer. `None` if
    /// none is due, or if it will come on another stream.
    pub(super) async fn answer(
        &self,
        response: Response,
        request: &Value,
    ) -> anyhow::Result<Option<Vec<u8>>> {
        let status = response.status();
        let answer = if !status.is_success() {
            // An error about the transport has no id, and the client would wait for ever.
            let body = response.json::<Value>().await.unwrap_or_default();
            let (Some(id), true) = (request_id(request), body["error"]["code"].is_i64()) else {
                bail!("it answered {status}");
            };
            Some(json!({"jsonrpc": "2.0", "id": id, "error": body["error"]}).to_string().into())
        } else if is_event_stream(&response) {
            self.follow(response, request).await?
        } else if status == StatusCode::ACCEPTED || self.has_one_stream() {
            return Ok(None);
        } else {
            let body = response.bytes().await.map_err(reqwest::Error::without_url)?;
            sort(&self.filter, request, body.into())?
        };
        ensure!(answer.is_some() || request_id(request).is_none(), "it sent no answer");
        answer.iter().for_each(|answer| lock(&self.headers).learn(request, answer));
        Ok(answer)
    }

    /// Asks for the event stream, from `position` on.
    pub(super) async fn get(&self, position: &Position) -> reqwest::Result<Response> {
        let mut request = self.request(Method::GET, &Value::Null);
        if let Some(id) = &position.last_event {
            request = request.header("last-event-id", id);
        }
        send(request).await
    }

    /// Passes a stream's messages on, up to its end or to the answer to `request`.
    pub(super) async fn read(
        &self,
        response: Response,
        request: &Value,
        position: &mut Position,
    ) -> io::Result<Option<Vec<u8>>> {
        let mut events = SseStream::from_bytes_stream(response.bytes_stream());
        while let Some(Ok(event)) = events.next().await {
            position.last_event = event.id.or(position.last_event.take());
            position.retry = event.retry.map(Duration::from_millis).or(position.retry);
            if let Some(answer) =
                sort(&self.filter, request, event.data.unwrap_or_default().into())?
            {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    /// Reads a request's stream up to its answer, resuming where the server allows it.
    async fn follow(
        &self,
        mut response: Response,
        request: &Value,
    ) -> anyhow::Result<Option<Vec<u8>>> {
        let mut position = Position::default();
        loop {
            let answer = self.read(response, request, &mut position).await?;
            if answer.is_some() || position.last_event.is_none() {
                return Ok(answer);
            }
            sleep(position.retry.unwrap_or(RETRY)).await;
            response = self.get(&position).await?;
            ensure!(is_event_stream(&response), "its stream answered {}", response.status());
        }
    }

    async fn open_endpoint(&self) -> anyhow::Result<()> {
        let response = self.get(&Position::default()).await?;
        ensure!(is_event_stream(&response), "no stream");
        let mut events = SseStream::from_bytes_stream(response.bytes_stream());
        let first = timeout(TIMEOUT, events.next()).await?.context("no event")??;
        let path = first.data.filter(|_| first.event.as_deref() == Some("endpoint"));
        let endpoint = self.url.join(&path.context("no endpoint")?)?;
        ensure!(endpoint.origin() == self.url.origin(), "the endpoint is on another host");
        self.endpoint.get_or_init(|| endpoint);
        let filter = self.filter.clone();
        tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                let _ = sort(&filter, &Value::Null, event.data.unwrap_or_default().into());
            }
            // Every answer comes on this stream, so no call can end without it.
            tracing::error!("The upstream server closed its event stream.");
            filter.server_ended();
            filter.close();
            std::process::exit(1)
        });
        Ok(())
    }

    fn request(&self, method: Method, message: &Value) -> RequestBuilder {
        self.client
            .request(method, self.endpoint.get().unwrap_or(&self.url).clone())
            .header(ACCEPT, "application/json, text/event-stream")
            .header(CONTENT_TYPE, "application/json")
            .headers(lock(&self.headers).of(message))
    }
}

pub(super) fn is_event_stream(response: &Response) -> bool {
    let kind = response.headers().get(CONTENT_TYPE).filter(|_| response.status().is_success());
    kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// Returns the message if it answers `request`, and otherwise passes it to the client.
fn sort(filter: &Filter, request: &Value, mut line: Vec<u8>) -> io::Result<Option<Vec<u8>>> {
    message::flatten(&mut line);
    match serde_json::from_slice::<message::RawObject<'_>>(&line) {
        Ok(fields) => {
            let id = fields.get("id").and_then(|id| serde_json::from_str::<Value>(id.get()).ok());
            if !fields.contains_key("method") && id.is_some() && id.as_ref() == request_id(request)
            {
                return Ok(Some(line));
            }
        }
        // The answer to a batch is passed on. An empty event, or a page of HTML, is not.
        Err(_) if line.starts_with(b"[") => {}
        Err(_) => return Ok(None),
    }
    client::deliver(filter, &line).map(|()| None)
}

/// Errors reach the agent, and the URL may hold a key.
async fn send(request: RequestBuilder) -> reqwest::Result<Response> {
    request.send().await.map_err(reqwest::Error::without_url)
}
