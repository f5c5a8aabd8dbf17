//! The few requests that takeback makes of the API server, all about pods in one namespace.
//!
//! Pods are JSON here and not `k8s_openapi`'s type, which would drop the fields of an operator's
//! patch that it does not know, and takes long to compile.

use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::StreamExt;
use hyper::StatusCode;
use hyper::header::CONTENT_TYPE;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use kube::api::{AttachParams, DeleteParams, GetParams, ListParams, Preconditions};
use kube::api::{WatchEvent, WatchParams};
use kube::client::{AuthError, RustlsTlsError};
use kube::{Client, Config, Error};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::WebSocketStream;

use super::pod::{CONTAINER, Pod};

/// For one request, with the retries that `kube` makes when the server asks it to wait.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The API server ends a watch a little before this.
const WATCH_TIMEOUT: Duration = Duration::from_secs(320);

pub(super) type Socket = WebSocketStream<TokioIo<Upgraded>>;

pub(super) struct Api {
    config: Config,
    pods: kube::core::Request,
    /// Made on first use, as that may run a plugin, and again when its credentials are too old.
    client: Mutex<Option<Client>>,
}

/// The API server's answer to a request that it did not carry out.
#[derive(Debug, thiserror::Error)]
#[error("Kubernetes answered {status}: {message:.1000}{}", hint(*status, message))]
struct Refused {
    status: StatusCode,
    message: String,
}

#[derive(Deserialize)]
struct List {
    metadata: Value,
    items: Vec<Pod>,
}

impl Api {
    pub(super) fn new(config: Config) -> Self {
        let path = format!("/api/v1/namespaces/{}/pods", config.default_namespace);
        Self { config, pods: kube::core::Request::new(path), client: Mutex::default() }
    }

    pub(super) fn namespace(&self) -> &str {
        &self.config.default_namespace
    }

    pub(super) async fn get(&self, name: &str) -> anyhow::Result<Option<Pod>> {
        let request = self.pods.get(name, &GetParams::default())?;
        unless(self.send(request).await, &[StatusCode::NOT_FOUND])
    }

    pub(super) async fn list(&self, labels: &str) -> anyhow::Result<Vec<Pod>> {
        let request = self.pods.list(&ListParams::default().labels(labels))?;
        Ok(self.send::<List>(request).await?.items)
    }

    /// None if the name is taken.
    pub(super) async fn create(&self, pod: &Value) -> anyhow::Result<Option<Pod>> {
        // `PostParams` cannot ask for this, and a typing error in a patch would go unseen.
        let request =
            hyper::Request::post(format!("{}?fieldValidation=Strict", self.pods.url_path));
        let request = request.header(CONTENT_TYPE, "application/json");
        unless(self.send(request.body(serde_json::to_vec(pod)?)?).await, &[StatusCode::CONFLICT])
    }

    /// With a `uid`, a later pod of the same name is spared.
    pub(super) async fn delete(&self, name: &str, uid: Option<&str>) -> anyhow::Result<()> {
        let preconditions = Preconditions { uid: uid.map(str::to_owned), resource_version: None };
        let options = DeleteParams::default().grace_period(0).preconditions(preconditions);
        let deleted = self.send::<Value>(self.pods.delete(name, &options)?).await;
        unless(deleted, &[StatusCode::NOT_FOUND, StatusCode::CONFLICT]).map(drop)
    }

    /// Waits until the pod may have changed, and returns it as it is then. None if it has gone.
    pub(super) async fn next_state(&self, pod: &Pod) -> anyhow::Result<Option<Pod>> {
        let selector = format!("metadata.name={}", pod.name());
        // A quiet pod's own version grows too old to watch from. A list gives the present one.
        let request = self.pods.list(&ListParams::default().fields(&selector))?;
        let List { metadata, items } = self.send(request).await?;
        let listed = items.into_iter().find(|listed| listed.uid() == pod.uid());
        if listed.as_ref().is_none_or(|listed| listed.version() != pod.version()) {
            return Ok(listed);
        }
        let version = metadata["resourceVersion"].as_str().unwrap_or_default();
        let options = WatchParams::default().fields(&selector).disable_bookmarks();
        let request = self.pods.watch(&options, version)?;
        let events = self.call(|client| async move { client.request_events::<Pod>(request).await });
        let mut events = std::pin::pin!(events.await?);
        Ok(match timeout(WATCH_TIMEOUT, events.next()).await {
            Ok(Some(Ok(WatchEvent::Modified(changed)))) => Some(changed),
            Ok(Some(Ok(WatchEvent::Deleted(_)))) => None,
            _ => {
                sleep(Duration::from_secs(1)).await;
                listed
            }
        })
    }

    /// Runs a command in the pod. The first byte of each message names its stream.
    pub(super) async fn exec(&self, name: &str, command: [&str; 2]) -> anyhow::Result<Socket> {
        let options = AttachParams::default().container(CONTAINER).stdin(true);
        let request = self.pods.exec(name, command, &options)?;
        Ok(self.call(|client| async move { client.connect(request).await }).await?.into_stream())
    }

    async fn send<T: serde::de::DeserializeOwned>(
        &self,
        request: hyper::Request<Vec<u8>>,
    ) -> anyhow::Result<T> {
        self.call(|client| async move { client.request(request).await }).await
    }

    async fn call<T, F>(&self, request: impl FnOnce(Client) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let cannot_reach = || format!("cannot reach Kubernetes at {}", self.config.cluster_url);
        let answer = timeout(REQUEST_TIMEOUT, request(self.client().await?)).await;
        let answer = answer.map_err(|_| anyhow!("it is silent, or has been busy for a minute"));
        match answer.with_context(cannot_reach)? {
            Ok(answer) => Ok(answer),
            Err(Error::Api(refusal)) => {
                let status = StatusCode::from_u16(refusal.code).unwrap_or(StatusCode::BAD_GATEWAY);
                if status == StatusCode::UNAUTHORIZED {
                    self.client.lock().await.take();
                }
                Err(Refused { status, message: refusal.message }.into())
            }
            Err(error) => Err(root_cause(error).context(cannot_reach())),
        }
    }

    async fn client(&self) -> anyhow::Result<Client> {
        let mut latest = self.client.lock().await;
        let soon = Timestamp::now() + REQUEST_TIMEOUT;
        let is_fresh = |client: &&Client| client.valid_until().is_none_or(|until| soon < until);
        if let Some(client) = latest.as_ref().filter(is_fresh) {
            return Ok(client.clone());
        }
        let (config, runtime) = (self.config.clone(), tokio::runtime::Handle::current());
        let making = crate::command::detached(move || {
            let _entered = runtime.enter();
            Client::try_from(config).map_err(explain_credentials)
        });
        let made = timeout(REQUEST_TIMEOUT, making).await.context("its plugin does not answer");
        Ok(latest.insert(made.flatten().context("cannot use the kubeconfig")?).clone())
    }
}

pub(super) fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refused>().map(|refused| refused.status)
}

/// Takes these refusals to mean that there is nothing.
fn unless<T>(answer: anyhow::Result<T>, statuses: &[StatusCode]) -> anyhow::Result<Option<T>> {
    match answer {
        Err(error) if status_of(&error).is_some_and(|status| statuses.contains(&status)) => {
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

fn explain_credentials(error: Error) -> anyhow::Error {
    match error {
        Error::RustlsTls(RustlsTlsError::InvalidPrivateKey(rustls::Error::InvalidCertificate(
            cause,
        ))) => anyhow!(
            "its client certificate is not valid X.509 v3 ({cause}). MicroK8s, for one, issues v1. \
             Give the user a token from `kubectl create token` in its place, or sign it again \
             with `openssl x509 -req -extfile` and extendedKeyUsage=clientAuth"
        ),
        // Its own message would show the plugin's output, which may hold a token.
        Error::Auth(AuthError::AuthExecRun { cmd, out }) => {
            anyhow!("'{cmd}' gave no token: {}", String::from_utf8_lossy(&out.stderr).trim())
        }
        error => anyhow!("{error}"),
    }
}

/// Each of `kube`'s errors repeats those below it.
fn root_cause(error: Error) -> anyhow::Error {
    anyhow!("{}", anyhow!(error).root_cause())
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
