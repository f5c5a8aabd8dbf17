//! Who is calling, and what is theirs alone.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, ensure};
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HeaderMap, WWW_AUTHENTICATE};
use takeback_session::{Pool, Registry, Tenant};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::endpoint::Endpoint;
use super::metrics::Metrics;
use super::reply::Refusal;
use super::tokens::Tokens;
use crate::app::{App, open_workspace};
use crate::dispatcher::Dispatcher;
use crate::mcp::Server;

pub(super) struct Grants {
    app: Arc<App>,
    pool: Arc<Pool>,
    metrics: Arc<Metrics>,
    /// Zero is never.
    idle_timeout: Duration,
    /// Without one, every caller has the same grant.
    token_file: Option<Mutex<TokenFile>>,
    /// Made on first use. One whose tokens are withdrawn stays, and its sandboxes expire.
    grants: Mutex<BTreeMap<String, Arc<Grant>>>,
}

pub(super) struct Grant {
    pub dispatcher: Arc<Dispatcher>,
    pub endpoint: Endpoint,
    requests: TaskTracker,
}

pub(super) struct TokenFile {
    /// Resolved once, since a cell might be able to swap a symlink.
    pub path: PathBuf,
    tokens: Tokens,
    grants: usize,
    version: Option<(u64, u64, i64, i64)>,
}

impl Grants {
    pub(super) fn new(
        app: Arc<App>,
        pool: Arc<Pool>,
        metrics: Arc<Metrics>,
        token_file: Option<TokenFile>,
        idle_timeout: Duration,
    ) -> Self {
        Self {
            app,
            pool,
            metrics,
            idle_timeout,
            token_file: token_file.map(Mutex::new),
            grants: Mutex::default(),
        }
    }

    pub(super) fn name_of_caller(&self, headers: &HeaderMap) -> Result<String, Refusal> {
        let Some(file) = &self.token_file else {
            return Ok(takeback_policy::Call::LOCAL_GRANT.to_owned());
        };
        let refuse = |message, challenge| {
            Refusal::new(StatusCode::UNAUTHORIZED, message).with(WWW_AUTHENTICATE, challenge)
        };
        let token = bearer_token(headers).ok_or_else(|| {
            refuse("Send the header `Authorization: Bearer TOKEN`.", "Bearer realm=\"takeback\"")
        })?;
        lock(file).tokens.grant_of(token).map(str::to_owned).ok_or_else(|| {
            let challenge = "Bearer realm=\"takeback\", error=\"invalid_token\"";
            refuse(
                "The token is not known. Send only what follows `name:` in the token file.",
                challenge,
            )
        })
    }

    pub(super) fn get(&self, name: &str) -> anyhow::Result<Arc<Grant>> {
        let mut grants = lock(&self.grants);
        if let Some(grant) = grants.get(name) {
            return Ok(grant.clone());
        }
        let grant = Arc::new(self.make(name)?);
        grants.insert(name.to_owned(), grant.clone());
        Ok(grant)
    }

    /// How many may call.
    pub(super) fn count(&self) -> usize {
        self.token_file.as_ref().map_or(1, |file| lock(file).grants)
    }

    pub(super) fn registries(&self) -> Vec<Arc<Registry>> {
        lock(&self.grants).values().map(|grant| grant.dispatcher.sessions.clone()).collect()
    }

    pub(super) fn reload_tokens(&self) {
        if let Some(file) = &self.token_file {
            lock(file).reload();
        }
    }

    fn make(&self, name: &str) -> anyhow::Result<Grant> {
        let app = self.app.clone();
        let workspace = match &app.workspace {
            Some(all) if self.token_file.is_some() => Some(open_workspace(&all.join(name))?),
            workspace => workspace.clone(),
        };
        let idle = if self.idle_timeout.is_zero() { Duration::MAX } else { self.idle_timeout };
        let tenant = Tenant { name: name.to_owned(), idle };
        let sessions = app.new_registry_in(self.pool.clone(), workspace, Some(tenant));
        let metrics = self.metrics.clone();
        let dispatcher = Arc::new(Dispatcher {
            app,
            grant: name.to_owned(),
            sessions,
            observer: Some(Box::new(move |tool, outcome, time| metrics.call(tool, outcome, time))),
        });
        Ok(Grant {
            endpoint: Endpoint::new(Server(dispatcher.clone())),
            dispatcher,
            requests: TaskTracker::new(),
        })
    }
}

impl Grant {
    /// Counts a request for as long as the token lives.
    pub(super) fn admit(&self, most: usize) -> Result<TaskTrackerToken, Refusal> {
        let token = self.requests.token();
        if self.requests.len() > most {
            let message = format!(
                "This grant has {most} requests open, which is its share of --max-connections."
            );
            return Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, message).retry_after(1));
        }
        Ok(token)
    }
}

impl TokenFile {
    pub(super) fn open(path: &Path) -> anyhow::Result<Self> {
        let cannot = || format!("cannot use '{}' as --token-file", path.display());
        let path = path.canonicalize().with_context(cannot)?;
        let version = version(&path);
        let tokens = Tokens::read(&path)?;
        let is_empty = tokens.grants().is_empty();
        ensure!(!is_empty, "{}: it holds no token; write one `name:token` a line", cannot());
        tokens.warn_of_short_ones();
        Ok(Self { path, grants: tokens.grants().len(), tokens, version })
    }

    fn reload(&mut self) {
        let version = version(&self.path);
        if std::mem::replace(&mut self.version, version) == version {
            return;
        }
        // Emptying or removing the file is how the last token is withdrawn.
        match if version.is_some() { Tokens::read(&self.path) } else { Ok(Tokens::default()) } {
            Ok(tokens) => {
                tokens.warn_of_short_ones();
                (self.grants, self.tokens) = (tokens.grants().len(), tokens);
                tracing::info!("Read the token file again. Grants: {}.", self.grants);
            }
            Err(error) => tracing::error!("{error:#}. The last good tokens stay in force."),
        }
    }
}

fn version(path: &Path) -> Option<(u64, u64, i64, i64)> {
    let file = path.metadata().ok()?;
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
