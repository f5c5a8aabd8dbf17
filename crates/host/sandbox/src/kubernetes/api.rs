//! The few requests that takeback makes of the API server, all about pods in one namespace.

use std::time::Duration;

use anyhow::{Context, anyhow};
use reqwest::{Certificate, Client, Identity, RequestBuilder, Response, StatusCode, header};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use url::Url;

use super::config::Config;
use super::pod::Pod;
use super::specification::CONTAINER;
use super::token::Source;

const PATIENCE: Duration = Duration::from_secs(20);
const WATCH_SECONDS: u64 = 300;

pub(super) type Socket = WebSocketStream<reqwest::Upgraded>;

pub(super) struct Api {
    pub namespace: String,
    client: Client,
    server: Url,
    token: Source,
}

/// The API server's answer to a request that it did not carry out.
#[derive(Debug, thiserror::Error)]
#[error("Kubernetes answered {status}: {message:.1000}{}", hint(*status, message))]
pub(super) struct Refused {
    pub status: StatusCode,
    message: String,
}

impl Api {
    pub(super) fn new(config: Config) -> anyhow::Result<Self> {
        // This fails only if a provider is installed already.
        #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut client = Client::builder()
            .http1_only()
            .user_agent(concat!("takeback/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10))
            .tls_danger_accept_invalid_certs(config.is_unverified);
        if let Some(authority) = &config.authority {
            client = client.tls_certs_only(Certificate::from_pem_bundle(authority)?);
        }
        if let Some(identity) = &config.identity {
            client = client.identity(Identity::from_pem(identity)?);
        }
        if let Some(proxy) = &config.proxy {
            client = client.proxy(reqwest::Proxy::all(proxy)?);
        } else if matches!(config.server.host_str(), Some("127.0.0.1" | "localhost" | "[::1]")) {
            client = client.no_proxy();
        }
        let Config { namespace, server, token, .. } = config;
        Ok(Self { namespace, client: client.build()?, server, token })
    }

    pub(super) async fn get(&self, name: &str) -> anyhow::Result<Option<Pod>> {
        match self.send(self.client.get(self.url(&[name], &[])).timeout(PATIENCE)).await {
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
            response => Ok(Some(response?.json().await?)),
        }
    }

    pub(super) async fn list(&self, labels: &str) -> anyhow::Result<Vec<Pod>> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Pod>,
        }
        let request = self.client.get(self.url(&[], &[("labelSelector", labels)]));
        Ok(self.send(request.timeout(PATIENCE)).await?.json::<List>().await?.items)
    }

    /// None if the name is taken.
    pub(super) async fn create(&self, pod: &Value) -> anyhow::Result<Option<Pod>> {
        let request = self.client.post(self.url(&[], &[("fieldValidation", "Strict")]));
        match self.send(request.json(pod).timeout(PATIENCE)).await {
            Err(error) if status_of(&error) == Some(StatusCode::CONFLICT) => Ok(None),
            response => Ok(Some(response?.json().await?)),
        }
    }

    /// With a `uid`, a later pod of the same name is spared.
    pub(super) async fn delete(&self, name: &str, uid: Option<&str>) -> anyhow::Result<()> {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
        let request = self.client.delete(self.url(&[name], &[])).json(&options);
        let is_gone = |status| [StatusCode::NOT_FOUND, StatusCode::CONFLICT].contains(&status);
        match self.send(request.timeout(PATIENCE)).await {
            Err(error) if status_of(&error).is_some_and(is_gone) => Ok(()),
            response => response.map(drop),
        }
    }

    /// Waits until the pod may have changed, and reads it again. None if it has gone.
    pub(super) async fn next_state(&self, pod: &Pod) -> anyhow::Result<Option<Pod>> {
        let query = [
            ("watch", "1"),
            ("fieldSelector", &format!("metadata.name={}", pod.name())),
            ("resourceVersion", pod.version()),
            ("timeoutSeconds", &WATCH_SECONDS.to_string()),
        ];
        let request = self.client.get(self.url(&[], &query));
        let request = request.timeout(Duration::from_secs(WATCH_SECONDS) + PATIENCE);
        let event = self.send(request).await?.chunk().await;
        let latest = self.get(pod.name()).await?.filter(|latest| latest.uid() == pod.uid());
        let Some(latest) = latest else { return Ok(None) };
        if latest.version() != pod.version() || matches!(event, Ok(None)) {
            return Ok(Some(latest));
        }
        // A quiet pod's version grows too old to watch from. A list gives the present one.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let request = self.client.get(self.url(&[], &query[1..2])).timeout(PATIENCE);
        let mut list: Value = self.send(request).await?.json().await?;
        let version = list["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned();
        let listed: Vec<Pod> = serde_json::from_value(list["items"].take())?;
        let listed = listed.into_iter().find(|listed| listed.uid() == pod.uid());
        Ok(listed.map(|listed| listed.unchanged_until(version)))
    }

    /// Runs a command in the pod. The first byte of each message names its stream.
    pub(super) async fn exec(&self, name: &str, command: &[&str]) -> anyhow::Result<Socket> {
        let mut query = vec![("container", CONTAINER)];
        query.extend(["stdin", "stdout", "stderr"].map(|stream| (stream, "true")));
        query.extend(command.iter().map(|word| ("command", *word)));
        let request = (self.client.get(self.url(&[name, "exec"], &query)))
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key())
            .header(header::SEC_WEBSOCKET_PROTOCOL, "v4.channel.k8s.io");
        let stream = self.send(request).await?.upgrade().await?;
        let limit = Some(16 << 20);
        let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await)
    }

    fn url(&self, path: &[&str], query: &[(&str, &str)]) -> Url {
        let mut url = self.server.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            let pods = ["api", "v1", "namespaces", &self.namespace, "pods"];
            segments.pop_if_empty().extend(pods).extend(path);
        }
        url.query_pairs_mut().extend_pairs(query);
        url
    }

    async fn send(&self, mut request: RequestBuilder) -> anyhow::Result<Response> {
        if let Some(token) = self.token.token().await? {
            request = request.bearer_auth(token);
        }
        let response = (request.send().await)
            .map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))
            .with_context(|| format!("cannot reach Kubernetes at {}", self.server))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        if status == StatusCode::UNAUTHORIZED {
            self.token.forget().await;
        }
        let text = response.text().await.unwrap_or_default();
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        let message = answer["message"].as_str().unwrap_or(text.trim()).to_owned();
        Err(Refused { status, message }.into())
    }
}

pub(super) fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refused>().map(|refused| refused.status)
}

fn hint(status: StatusCode, message: &str) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED => ". The kubeconfig's credentials are wrong or have expired",
        StatusCode::FORBIDDEN if message.contains("in API group") => {
            ". takeback needs the Role in deploy/kubernetes/rbac.yaml"
        }
        StatusCode::NOT_FOUND if message.starts_with("namespaces") => {
            ". Create it, or name another with --kubernetes-namespace"
        }
        _ => "",
    }
}
