//! Progress notifications, for a client that asked for them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{ProgressNotificationParam, ProgressToken};
use rmcp::service::RequestContext;
use rmcp::{Peer, RoleServer};
use takeback_sandbox::Report;
use tokio::sync::watch;

pub(super) struct Progress {
    peer: Peer<RoleServer>,
    token: Option<ProgressToken>,
    latest: watch::Sender<String>,
}

impl Progress {
    pub(super) fn new(context: &RequestContext<RoleServer>) -> Self {
        let (peer, token) = (context.peer.clone(), context.meta.get_progress_token());
        Self { peer, token, latest: watch::Sender::default() }
    }

    pub(super) fn reporter(&self) -> Report {
        let latest = self.latest.clone();
        Arc::new(move |line| drop(latest.send_replace(line.to_owned())))
    }

    pub(super) fn lines(&self) -> watch::Receiver<String> {
        self.latest.subscribe()
    }

    /// The amount of progress is the seconds gone by, and the message the latest line reported.
    pub(super) async fn send_each_second(&self) -> Infallible {
        if let Some(token) = &self.token {
            for seconds in 1..=u32::MAX {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let mut notice = ProgressNotificationParam::new(token.clone(), seconds.into());
                notice.message = Some(self.latest.borrow().clone()).filter(|line| !line.is_empty());
                let _ = self.peer.notify_progress(notice).await;
            }
        }
        std::future::pending().await
    }
}
