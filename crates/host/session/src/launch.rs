//! A sandbox that is starting, or has started.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use takeback_sandbox::Report;
use takeback_shared::lock;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::sandbox::Sandbox;
use crate::{Error, Result};

const LOG_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Launch {
    sandbox: Shared<BoxFuture<'static, Result<Arc<Sandbox>>>>,
    progress: watch::Receiver<String>,
    task: Option<AbortHandle>,
}

impl Launch {
    /// Runs in the background, so that a cancelled call does not undo the work.
    pub(crate) fn spawn<F>(launch: impl FnOnce(Report) -> F) -> Self
    where
        F: Future<Output = Result<Sandbox>> + Send + 'static,
    {
        let (latest, progress) = watch::channel(String::new());
        let logged = Mutex::new(None::<Instant>);
        let report: Report = Arc::new(move |line| {
            // An installer prints hundreds of lines. A sign of life now and then is enough.
            let mut logged = lock(&logged);
            if line.starts_with("Starting Python")
                || logged.is_some_and(|at| at.elapsed() < LOG_INTERVAL)
            {
                tracing::debug!("{line}");
            } else {
                tracing::info!("{line}");
                *logged = Some(Instant::now());
            }
            latest.send_replace(line.to_owned());
        });
        let launching = launch(report);
        let task = tokio::spawn(async move {
            launching.await.inspect_err(|error| tracing::error!("{error}")).map(Arc::new)
        });
        let abort = task.abort_handle();
        let sandbox =
            task.map(|joined| joined.unwrap_or_else(|_| Err(Error::closed()))).boxed().shared();
        Self { sandbox, progress, task: Some(abort) }
    }

    pub(crate) fn ready(sandbox: Arc<Sandbox>) -> Self {
        let sandbox = std::future::ready(Ok(sandbox)).boxed().shared();
        Self { sandbox, progress: watch::channel(String::new()).1, task: None }
    }

    pub(crate) async fn wait(mut self, report: &Report) -> Result<Arc<Sandbox>> {
        self.progress.mark_changed();
        loop {
            tokio::select! {
                biased;
                started = &mut self.sandbox => return started,
                Ok(()) = self.progress.changed() => report(&self.progress.borrow_and_update()),
            }
        }
    }

    /// None while it is still starting.
    pub(crate) fn outcome(&self) -> Option<Result<Arc<Sandbox>>> {
        // Unconstrained, or a task that has used up its turn would be told "not yet".
        let poll = || tokio::task::unconstrained(self.sandbox.clone()).now_or_never();
        self.sandbox.peek().cloned().or_else(poll)
    }

    pub(crate) fn end(self) {
        self.task.iter().for_each(AbortHandle::abort);
        if let Some(Ok(sandbox)) = self.outcome() {
            sandbox.end();
        }
    }
}
