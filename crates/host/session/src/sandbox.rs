//! A running sandbox, and how one is started.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use takeback_sandbox::network::Rules;
use takeback_sandbox::{Backend, Launched, Report};
use takeback_wire::{self as wire, Event, JobId, Limits, Link, Request, Settings, Side};

use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::notes::Notes;
use crate::outcome::Started;
use crate::streams::Streams;

/// Starts sandboxes, all alike.
pub struct Launcher {
    pub backend: Arc<dyn Backend>,
    /// None where the cells have the host's network, and so need no proxy.
    pub network: Option<Arc<Rules>>,
    /// The toolsets' own Python.
    pub modules: BTreeMap<String, String>,
    pub preload: Vec<String>,
    pub preload_timeout: Duration,
    /// How long a guest may leave a heartbeat unanswered before its sandbox is ended.
    pub heartbeat_timeout: Duration,
    pub snapshots: bool,
    pub limits: Limits,
}

/// The sandbox ends when this is dropped.
pub(crate) struct Sandbox {
    pub id: String,
    pub started: Started,
    pub host_workspace: Option<PathBuf>,
    pub connection: Connection,
    /// For the reply of the next cell.
    pub notes: Notes,
    /// For the next reply, whichever tool gives it.
    pub urgent_notes: Notes,
    last_job: AtomicU64,
    guard: Mutex<Option<Box<dyn Any + Send + Sync>>>,
}

impl Launcher {
    pub(crate) async fn launch(
        &self,
        workspace: Option<PathBuf>,
        report: Report,
    ) -> Result<Sandbox> {
        let id = new_id();
        let request =
            takeback_sandbox::Request { id: id.clone(), workspace, report: report.clone() };
        let launched = self.backend.launch(request).await;
        let launched = launched.map_err(|error| Error::NotStarted(format!("{error:#}")))?;
        self.begin(id, launched, report).await.map_err(|error| match error {
            Error::Refused(refusal) => Error::NotStarted(refusal.message),
            other => other,
        })
    }

    /// Has the supervisor start Python, unless another server already has.
    pub(crate) async fn begin(
        &self,
        id: String,
        launched: Launched,
        report: Report,
    ) -> Result<Sandbox> {
        let Launched { reader, writer, guest, host_workspace, guard } = launched;
        let (link, streams) = Link::start(reader, writer, Side::Host);
        let notes = Notes::default();
        tokio::spawn(Streams::new(id.clone(), self.network.clone(), notes.clone()).serve(streams));
        let connection = Connection::greet(link, self.heartbeat_timeout).await?;

        match self.preload.as_slice() {
            [] => report("Starting Python"),
            modules => report(&format!("Starting Python and importing {}", modules.join(", "))),
        }
        let boot = Request::Boot(Box::new(Settings {
            python: guest.python,
            workspace: guest.workspace,
            environment: guest.environment,
            proxy: self.network.is_some(),
            modules: self.modules.clone(),
            preload: self.preload.clone(),
            preload_timeout: self.preload_timeout,
            snapshots: self.snapshots,
            debug: tracing::enabled!(tracing::Level::DEBUG),
            limits: self.limits,
        }));
        let answer = async {
            let (mut channel, _place) = connection.open().await?;
            channel.sender.send(&boot, &[]).await?;
            channel.receiver.receive::<Event<wire::Started>>().await
        };
        let started = match connection.while_alive(answer).await {
            Ok((Event::Answer(started), _)) => Started::from(started),
            Ok((Event::Refused(refusal), _)) => return Err(Error::Refused(refusal.into())),
            Ok(_) => return Err(Error::no_answer(&std::io::ErrorKind::InvalidData.into())),
            Err(error) => return Err(Error::no_answer(&error)),
        };

        let no_snapshots = started.snapshots_off.iter().filter(|_| self.snapshots);
        let no_snapshots = no_snapshots
            .map(|reason| format!("Snapshots are off, so a crash loses all variables: {reason}."));
        for note in no_snapshots.chain(started.preload_errors()) {
            tracing::warn!("{note}");
            notes.add(None, note);
        }
        Ok(Sandbox {
            id,
            started,
            host_workspace,
            connection,
            notes,
            urgent_notes: Notes::default(),
            // Other servers may be starting jobs in the same sandbox.
            last_job: AtomicU64::new(uuid::Uuid::new_v4().as_u64_pair().1 >> 1),
            guard: Mutex::new(Some(guard)),
        })
    }
}

impl Sandbox {
    pub(crate) fn new_job_id(&self) -> JobId {
        self.last_job.fetch_add(1, Ordering::Relaxed)
    }

    /// Ends it now, though calls still refer to it.
    pub(crate) fn end(&self) {
        self.connection.close();
        self.guard.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

pub(crate) fn new_id() -> String {
    format!("{:012x}", uuid::Uuid::new_v4().as_u128() >> 80)
}
