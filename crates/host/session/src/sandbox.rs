//! A running sandbox, and how one is started.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use takeback_sandbox::network::{self, Rules};
use takeback_sandbox::{Backend, Launched, Report};
use takeback_wire::{
    Channel, Event, Limits, Link, MAX_STREAMS, Request, Settings, Side, Started, Stream,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use crate::{Error, Result};

const MAX_NOTES: usize = 10;

/// Starts sandboxes, all alike.
pub struct Launcher {
    pub backend: Arc<dyn Backend>,
    /// None where the cells have the host's network, and so need no proxy.
    pub network: Option<Arc<Rules>>,
    /// The toolsets' own Python.
    pub modules: BTreeMap<String, String>,
    pub preload: Vec<String>,
    pub snapshots: bool,
    pub limits: Limits,
}

/// The sandbox ends when this is dropped.
pub(crate) struct Sandbox {
    pub id: String,
    pub started: Started,
    pub host_workspace: Option<PathBuf>,
    link: Link,
    places: Arc<Semaphore>,
    notes: Notes,
    guard: Mutex<Option<Box<dyn Any + Send + Sync>>>,
}

type Notes = Arc<Mutex<Vec<String>>>;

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
        let (link, connections) = Link::start(reader, writer, Side::Server);
        let notes = Notes::default();
        if let Some(rules) = self.network.clone() {
            tokio::spawn(serve_network(connections, rules, notes.clone()));
        }

        match self.preload.as_slice() {
            [] => report("Starting Python"),
            modules => report(&format!("Starting Python and importing {}", modules.join(", "))),
        }
        let start = Request::Start(Box::new(Settings {
            python: guest.python,
            workspace: guest.workspace,
            environment: guest.environment,
            proxy: self.network.is_some(),
            modules: self.modules.clone(),
            preload: self.preload.clone(),
            snapshots: self.snapshots,
            limits: self.limits,
        }));
        let answer = async { ask(&link, &start).await?.receiver.receive().await };
        let started: Started = match answer.await {
            Ok((Event::Answer(started), _)) => started,
            Ok((Event::Refused(refusal), _)) => return Err(refusal.into()),
            _ => {
                return Err(Error::NotStarted(
                    "its supervisor did not answer. Run `takeback doctor`.".into(),
                ));
            }
        };

        let no_snapshots = started.snapshots_off.iter().filter(|_| self.snapshots);
        let no_snapshots = no_snapshots
            .map(|reason| format!("Snapshots are off, so a crash loses all variables: {reason}."));
        for note in no_snapshots.chain(started.failed_preloads.iter().cloned()) {
            tracing::warn!("{note}");
            add_note(&notes, note);
        }
        let (places, guard) = (Arc::new(Semaphore::new(MAX_STREAMS)), Mutex::new(Some(guard)));
        Ok(Sandbox { id, started, host_workspace, link, places, notes, guard })
    }
}

impl Sandbox {
    /// Keep the permit for as long as the channel.
    pub(crate) async fn ask(
        &self,
        request: &Request,
    ) -> io::Result<(Channel, OwnedSemaphorePermit)> {
        let place = self.places.clone().acquire_owned().await.map_err(io::Error::other)?;
        Ok((ask(&self.link, request).await?, place))
    }

    pub(crate) fn take_notes(&self) -> Vec<String> {
        std::mem::take(&mut self.notes.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Whether a request is under way.
    pub(crate) fn is_busy(&self) -> bool {
        self.places.available_permits() < MAX_STREAMS
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.link.is_closed()
    }

    /// Ends it now, though calls still refer to it.
    pub(crate) fn end(&self) {
        self.places.close();
        self.guard.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

pub(crate) fn new_id() -> String {
    format!("{:012x}", uuid::Uuid::new_v4().as_u128() >> 80)
}

async fn ask(link: &Link, request: &Request) -> io::Result<Channel> {
    let mut channel = Channel::new(link.open().await?);
    channel.sender.send(request, &[]).await?;
    Ok(channel)
}

async fn serve_network(
    mut connections: mpsc::UnboundedReceiver<Stream>,
    rules: Arc<Rules>,
    notes: Notes,
) {
    // Dropped with the link, which closes every connection that the sandbox had.
    let mut serving = JoinSet::new();
    while let Some(stream) = connections.recv().await {
        while serving.try_join_next().is_some() {}
        if serving.len() < 2 * MAX_STREAMS {
            let notes = notes.clone();
            serving.spawn(network::serve(stream, rules.clone(), move |refusal| {
                add_note(&notes, refusal.to_string())
            }));
        }
    }
}

fn add_note(notes: &Notes, note: String) {
    let mut notes = notes.lock().unwrap_or_else(PoisonError::into_inner);
    if notes.len() < MAX_NOTES && !notes.contains(&note) {
        notes.push(note);
    }
}
