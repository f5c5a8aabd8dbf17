//! What all the routes share: who may call, and what is each caller's alone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, HeaderMap, WWW_AUTHENTICATE};
use takeback_session::{Pool, Registry, Tenant};
use takeback_shared::lock;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::endpoint::Endpoint;
use super::metrics::Metrics;
use super::options::HttpOptions;
use super::refusal::Refusal;
use super::tokens::TokenFile;
use crate::app::{App, open_workspace};
use crate::dispatcher::Dispatcher;
use crate::mcp::Server;

pub(super) struct Site {
    pub app: Arc<App>,
    pub options: HttpOptions,
    pub port: u16,
    pub token_file: Mutex<TokenFile>,
    /// Made on first use. One whose tokens are withdrawn stays, and its sandboxes expire.
    pub grants: Mutex<BTreeMap<String, Arc<Grant>>>,
    pub pool: Arc<Pool>,
    pub metrics: Arc<Metrics>,
    pub connections: TaskTracker,
    /// The calls and transfers that a stop waits for. Closed once the server is stopping.
    pub work: TaskTracker,
}

pub(super) struct Grant {
    pub dispatcher: Arc<Dispatcher>,
    pub endpoint: Endpoint,
    requests: TaskTracker,
}

impl Site {
    pub(super) fn check_running(&self) -> Result<(), Refusal> {
        if self.work.is_closed() {
            let refusal = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "The server is stopping.");
            return Err(refusal.retry_after(1));
        }
        Ok(())
    }

    pub(super) fn name_of_caller(&self, headers: &HeaderMap) -> Result<String, Refusal> {
        let refuse = |message, challenge| {
            Refusal::new(StatusCode::UNAUTHORIZED, message).with(WWW_AUTHENTICATE, challenge)
        };
        let token = bearer_token(headers).ok_or_else(|| {
            refuse("Send the header `Authorization: Bearer TOKEN`. The server's log names the token's file.", "Bearer realm=\"takeback\"")
        })?;
        lock(&self.token_file).grant_of(token).map(str::to_owned).ok_or_else(|| {
            let challenge = "Bearer realm=\"takeback\", error=\"invalid_token\"";
            refuse(
                "The token is not known. Of a line in --token-file, send only what follows `name:`.",
                challenge,
            )
        })
    }

    pub(super) fn grant(&self, name: &str) -> anyhow::Result<Arc<Grant>> {
        let mut grants = lock(&self.grants);
        if let Some(grant) = grants.get(name) {
            return Ok(grant.clone());
        }
        let grant = Arc::new(self.make_grant(name)?);
        grants.insert(name.to_owned(), grant.clone());
        Ok(grant)
    }

    /// How many may call.
    pub(super) fn grant_count(&self) -> usize {
        lock(&self.token_file).grants
    }

    pub(super) fn registries(&self) -> Vec<Arc<Registry>> {
        lock(&self.grants).values().map(|grant| grant.dispatcher.sessions.clone()).collect()
    }

    fn make_grant(&self, name: &str) -> anyhow::Result<Grant> {
        let app = self.app.clone();
        let workspace = match &app.workspace {
            Some(all) if !lock(&self.token_file).is_default => {
                Some(open_workspace(&all.join(name))?)
            }
            workspace => workspace.clone(),
        };
        let limit = self.options.idle_timeout;
        let idle = if limit.is_zero() { Duration::MAX } else { limit };
        let tenant = Tenant { name: name.to_owned(), idle };
        let grant = Some(name).filter(|_| !lock(&self.token_file).is_default);
        let sessions = app.new_registry_in(self.pool.clone(), workspace, Some(tenant), grant);
        let metrics = self.metrics.clone();
        let dispatcher = Arc::new(Dispatcher {
            app,
            grant: name.to_owned(),
            sessions,
            observer: Some(Box::new(move |tool, outcome, time| metrics.call(tool, outcome, time))),
        });
        let endpoint = Endpoint::new(Server::new(dispatcher.clone()));
        Ok(Grant { dispatcher, endpoint, requests: TaskTracker::new() })
    }
}

impl Grant {
    /// Counts a request for as long as the token lives.
    pub(super) fn admit(&self, limit: usize) -> Result<TaskTrackerToken, Refusal> {
        let token = self.requests.token();
        if self.requests.len() > limit {
            let message = format!(
                "This grant has {limit} requests open, which is its share of --max-connections."
            );
            return Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, message).retry_after(1));
        }
        Ok(token)
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}
