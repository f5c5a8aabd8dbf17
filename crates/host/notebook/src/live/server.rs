//! A Jupyter server's HTTP API.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response, StatusCode, Upgraded, header};
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::Address;
use crate::kernel::IMPLEMENTATION;
use crate::{Error, MAX_NOTEBOOK_BYTES, Result};

/// How long the server may take over anything but running code.
pub(super) const SERVER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Server {
    address: Address,
    client: reqwest::Client,
}

impl Server {
    /// Checks that a Jupyter server is there and accepts the token.
    pub async fn connect(address: Address) -> Result<Self> {
        // This fails only if a provider is installed already.
        #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = reqwest::Client::builder()
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10));
        if address.is_loopback() {
            builder = builder.no_proxy();
        }
        if address.base.scheme() == "http" {
            // A machine with no root certificates can still use plain HTTP.
            builder = builder.tls_certs_only([]);
        }
        let client = builder.build().map_err(|error| unreachable(&address, &error))?;
        let server = Self { address, client };
        match server.request(Method::GET, "api/status", None).await? {
            (StatusCode::OK, status) if status.get("started").is_some() => Ok(server),
            _ => Err(Error::NotJupyter(server.url())),
        }
    }

    pub fn url(&self) -> String {
        self.address.base.to_string()
    }

    /// The answer to a request that must succeed. `action` completes "could not …".
    pub(super) async fn call(
        &self,
        action: &str,
        method: Method,
        route: &str,
        body: Option<Value>,
    ) -> Result<Value> {
        match self.request(method, route, body).await? {
            (status, answer) if status.is_success() => Ok(answer),
            (status, answer) => Err(refusal(action, status, &answer)),
        }
    }

    /// The name and kernel spec of `wanted`. The default is takeback's kernel, if it is installed.
    pub(super) async fn kernel_spec(&self, wanted: Option<&str>) -> Result<(String, Value)> {
        let all = self.call("list its kernels", Method::GET, "api/kernelspecs", None).await?;
        let (specs, default) = (&all["kernelspecs"], all["default"].as_str().unwrap_or_default());
        let others = specs.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
        let mut names = [default, IMPLEMENTATION].into_iter().chain(others);
        let ours = names.find(|name| specs[*name]["spec"]["metadata"][IMPLEMENTATION].is_object());
        let name = wanted.or(ours).unwrap_or(default);
        Ok((name.into(), specs[name]["spec"].clone()))
    }

    /// Creates an empty notebook at `path`, and its folders, unless the file exists.
    pub(super) async fn create_if_missing(&self, path: &str) -> Result<()> {
        if self.exists(path).await? {
            return Ok(());
        }
        let action = format!("create {path}");
        for (end, _) in path.match_indices('/') {
            if !self.exists(&path[..end]).await? {
                let route = format!("api/contents/{}", &path[..end]);
                self.call(&action, Method::PUT, &route, Some(json!({"type": "directory"}))).await?;
            }
        }
        let (name, spec) = self.kernel_spec(None).await?;
        let metadata = match spec {
            Value::Null => json!({}),
            spec => {
                json!({"kernelspec": {"name": name, "display_name": spec["display_name"], "language": spec["language"]}})
            }
        };
        let content =
            json!({"cells": [], "metadata": metadata, "nbformat": 4, "nbformat_minor": 5});
        let model = json!({"type": "notebook", "format": "json", "content": content});
        self.call(&action, Method::PUT, &format!("api/contents/{path}"), Some(model))
            .await
            .map(drop)
    }

    pub(super) async fn request(
        &self,
        method: Method,
        route: &str,
        body: Option<Value>,
    ) -> Result<(StatusCode, Value)> {
        let mut request = self.client.request(method, self.address.url(route));
        if let Some(body) = body {
            request = request.json(&body);
        }
        let response = self.send(request.timeout(SERVER_TIMEOUT)).await?;
        Ok((response.status(), response.json().await.unwrap_or_default()))
    }

    pub(super) async fn websocket(
        &self,
        action: &str,
        route: &str,
        query: (&str, &str),
    ) -> Result<WebSocketStream<Upgraded>> {
        let mut url = self.address.url(route);
        url.query_pairs_mut().append_pair(query.0, query.1);
        let request = self
            .client
            .get(url)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key());
        let response = self.send(request).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(refusal(action, response.status(), &Value::Null));
        }
        let stream =
            response.upgrade().await.map_err(|error| unreachable(&self.address, &error))?;
        let limit = Some(MAX_NOTEBOOK_BYTES as usize);
        let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await)
    }

    async fn exists(&self, path: &str) -> Result<bool> {
        let mut url = self.address.url(&format!("api/contents/{path}"));
        url.set_query(Some("content=0"));
        let response = self.send(self.client.get(url).timeout(SERVER_TIMEOUT)).await?;
        match (response.status(), response.json::<Value>().await.unwrap_or_default()) {
            (StatusCode::NOT_FOUND, _) => Ok(false),
            (StatusCode::OK, model) => match model["size"].as_u64() {
                Some(size) if size > MAX_NOTEBOOK_BYTES => {
                    Err(Error::TooLarge { path: path.into(), size })
                }
                _ => Ok(true),
            },
            (status, answer) => Err(refusal(&format!("open {path}"), status, &answer)),
        }
    }

    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(token) = &self.address.token {
            request = request.header(header::AUTHORIZATION, format!("token {token}"));
        } else {
            // A server that needs no token still wants this pair on requests that change things.
            request = request.header(header::COOKIE, "_xsrf=7ab0").header("X-XSRFToken", "7ab0");
        }
        let response = match tokio::time::timeout(SERVER_TIMEOUT, request.send()).await {
            Ok(response) => response.map_err(|error| unreachable(&self.address, &error))?,
            Err(elapsed) => return Err(unreachable(&self.address, &elapsed)),
        };
        let location =
            response.headers().get(header::LOCATION).and_then(|location| location.to_str().ok());
        let wants_login = location.is_some_and(|location| location.contains("/login?"));
        let is_denied =
            matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        // On a file, 403 can also mean that the server itself may not touch it.
        if wants_login || (is_denied && !response.url().path().contains("/api/contents/")) {
            return Err(Error::Token(self.url()));
        }
        Ok(response)
    }
}

pub(super) fn refusal(action: &str, status: StatusCode, answer: &Value) -> Error {
    let message = answer["message"].as_str().filter(|message| !message.is_empty());
    let reason = message
        .map_or_else(|| format!("HTTP {status}"), |message| message.trim_end_matches('.').into());
    Error::Refused { action: action.into(), reason }
}

fn unreachable(address: &Address, mut error: &(dyn std::error::Error + 'static)) -> Error {
    // An I/O error's `source` skips the error that it wraps.
    while let Some(inner) = match error.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &dyn std::error::Error),
        None => error.source(),
    } {
        error = inner;
    }
    let (url, cause) = (address.base.to_string(), error.to_string());
    if !matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))) {
        return Error::Unreachable { url, cause };
    }
    let kind = if address.base.domain().is_some() { "DNS" } else { "IP" };
    Error::Certificate { url, cause, name: format!("{kind}:{}", address.host()) }
}
