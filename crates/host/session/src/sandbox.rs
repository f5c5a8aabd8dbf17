//! A running sandbox, and how one is started.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use takeback_sandbox::{Backend, LaunchRequest, Launched, Report};
use takeback_shared::lock;
use takeback_store::Name;
use takeback_wire::{Event, JobId, Link, Request, Settings, Side, Started};

use crate::changes::Changes;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::last_cells::LastCells;
use crate::notes::Notes;
use crate::saver::Saver;
use crate::spec::Spec;
use crate::streams::{Streams, one_line};
use crate::wording::{failed_preload, snapshot_error};

/// The sandbox ends when this is dropped.
pub(crate) struct Sandbox {
    pub id: String,
    pub started: Started,
    pub host_workspace: Option<PathBuf>,
    /// Holds the copies that cells can read. It is on the host whenever the workspace is.
    pub set_aside: PathBuf,
    pub connection: Connection,
    /// For the reply of the next cell.
    pub notes: Notes,
    /// For the next reply, whichever tool gives it.
    pub urgent_notes: Notes,
    /// The folder of its Python environment, if that is one in the data folder.
    pub environment: Option<PathBuf>,
    /// The numbers of the branches that came with a resumed save.
    pub branches: Vec<u32>,
    pub changes: Arc<Changes>,
    pub last_cells: LastCells,
    /// The time of each save that it wrote or was resumed from, and so may replace.
    pub own_saves: Mutex<BTreeMap<Name, u64>>,
    /// Set once a session has it, where there is a store.
    pub saver: OnceLock<Saver>,
    last_job: AtomicU64,
    guard: Mutex<Option<Box<dyn Any + Send + Sync>>>,
}

pub(crate) enum Purpose {
    Clean,
    /// Python is not started. It has the name of the Python environment that the save ran on.
    Resume(Option<String>),
}

impl Sandbox {
    pub(crate) async fn launch(
        backend: Arc<dyn Backend>,
        spec: Arc<Spec>,
        purpose: Purpose,
        report: Report,
    ) -> Result<Self> {
        let (id, workspace, limits) = (new_id(), spec.workspace.clone(), spec.hard_limits());
        let (awaits_resume, environment) = match purpose {
            Purpose::Clean => (false, None),
            Purpose::Resume(environment) => (true, environment),
        };
        let request = LaunchRequest {
            id: id.clone(),
            workspace,
            environment,
            limits,
            report: report.clone(),
        };
        let launched = backend.launch(request).await;
        let launched = launched.map_err(|error| Error::NotStarted(format!("{error:#}")))?;
        Self::connect(id, launched, &spec, awaits_resume, report).await.map_err(|error| match error
        {
            Error::Refused(refusal) => Error::NotStarted(refusal.message),
            other => other,
        })
    }

    /// Has the supervisor start Python, unless another server already has.
    pub(crate) async fn connect(
        id: String,
        launched: Launched,
        spec: &Spec,
        awaits_resume: bool,
        report: Report,
    ) -> Result<Self> {
        let Launched { reader, writer, guest, host_workspace, environment, guard } = launched;
        let (link, streams) = Link::start(reader, writer, Side::Host);
        let notes = Notes::default();
        let (network, set_aside) = (spec.network.clone(), guest.set_aside.clone());
        tokio::spawn(Streams::new(id.clone(), network, notes.clone(), set_aside).serve(streams));
        let connection = Connection::greet(link, spec.heartbeat_timeout).await?;

        match spec.preload.as_slice() {
            _ if awaits_resume => {}
            [] => report("Starting Python"),
            modules => report(&format!("Starting Python and importing {}", modules.join(", "))),
        }
        let boot = Request::Boot(Box::new(Settings {
            python: guest.python,
            workspace: guest.workspace,
            home: guest.home,
            set_aside: guest.set_aside.clone(),
            environment: guest.environment,
            binds: spec.binds.clone(),
            proxy: spec.network.is_some(),
            modules: spec.modules.clone(),
            preload: spec.preload.clone(),
            preload_timeout: spec.preload_timeout,
            snapshots: spec.snapshots,
            awaits_resume,
            debug: tracing::enabled!(tracing::Level::DEBUG),
            limits: spec.limits,
        }));
        let answer = async {
            let (mut channel, _permit) = connection.open().await?;
            channel.sender.send(&boot, &[]).await?;
            channel.receiver.receive::<Event<Started>>().await
        };
        let started = match connection.while_alive(answer).await {
            Ok((Event::Answer(started), _)) => started,
            Ok((Event::Refused(refusal), _)) => return Err(Error::Refused(refusal.into())),
            Ok(_) => return Err(Error::no_answer(&std::io::ErrorKind::InvalidData.into())),
            Err(error) => return Err(Error::no_answer(&error)),
        };

        let no_snapshots =
            started.snapshots_off.iter().filter(|_| spec.snapshots && !awaits_resume);
        let no_snapshots = no_snapshots
            .map(snapshot_error)
            .map(|reason| format!("Snapshots are off, so a crash loses all variables: {reason}."));
        for note in no_snapshots.chain(started.failed_preloads.iter().map(failed_preload)) {
            tracing::warn!("{}", one_line(&note));
            notes.add(None, &note);
        }
        Ok(Self {
            id,
            started,
            host_workspace,
            set_aside: guest.set_aside.path().clone(),
            connection,
            notes,
            urgent_notes: Notes::default(),
            environment,
            branches: Vec::new(),
            changes: Arc::default(),
            last_cells: LastCells::default(),
            own_saves: Mutex::default(),
            saver: OnceLock::new(),
            // Other servers may be starting jobs in the same sandbox.
            last_job: AtomicU64::new(uuid::Uuid::new_v4().as_u64_pair().1 >> 1),
            guard: Mutex::new(Some(guard)),
        })
    }

    pub(crate) fn new_job_id(&self) -> JobId {
        self.last_job.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn environment_name(&self) -> Option<String> {
        Some(self.environment.as_ref()?.file_name()?.to_str()?.to_owned())
    }

    /// Ends it now, though calls still refer to it.
    pub(crate) fn end(&self) {
        self.connection.close();
        lock(&self.guard).take();
        if let Some(saver) = self.saver.get() {
            saver.timer.get().iter().for_each(|timer| timer.abort());
            lock(&saver.claim).take();
        }
    }
}

pub(crate) fn new_id() -> String {
    format!("{:012x}", uuid::Uuid::new_v4().as_u128() >> 80)
}
