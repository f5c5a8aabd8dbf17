//! `--sandbox local`: Linux namespaces around the host's own Python, with no daemon and no root.

mod fallback;
mod host;
mod start;
mod unconfined;
mod view;

use std::path::PathBuf;
use std::sync::OnceLock;

use futures::future::BoxFuture;
use takeback_wire::plan::Walls;

use self::fallback::Fallback;
use self::host::Host;
pub use self::unconfined::Unconfined;
use self::view::System;
use crate::guest::{self, Places};
use crate::protect::{self, Protection};
use crate::python::Environment;
use crate::status::Refused;
use crate::watch::Watched;
use crate::{Backend, Bind, GUEST_WORKSPACE, Launched, Request, Settings};

/// Starts sandboxes on this machine.
pub struct Local {
    host: Host,
    view: OnceLock<View>,
    /// Settled by the first launch, so that no later failure can weaken a running server.
    fallback: OnceLock<Option<Fallback>>,
}

/// The part of the host that every sandbox sees, and the part that none may touch.
struct View {
    system: System,
    protected: Vec<(PathBuf, Protection)>,
}

impl Local {
    /// Quick: the Python environment is left to the first launch.
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        Ok(Self { host: Host::new(settings)?, view: OnceLock::new(), fallback: OnceLock::new() })
    }

    fn fallback(&self) -> Option<&Fallback> {
        self.fallback.get()?.as_ref()
    }

    async fn start(&self, request: Request) -> anyhow::Result<Launched> {
        let environment = self.host.environment(&request.report).await?;
        if self.fallback().is_none() {
            match self.in_namespaces(environment, &request).await {
                Err(error)
                    if error.is::<Refused>() && !matches!(self.fallback.get(), Some(None)) =>
                {
                    let fallback = Fallback::new(error.to_string(), &self.host.program)?;
                    if self.fallback.set(Some(fallback.clone())).is_ok() {
                        tracing::warn!("{fallback}");
                    }
                }
                result => return result.inspect(|_| drop(self.fallback.set(None))),
            }
        }
        self.under_landlock(environment, &request).await
    }

    async fn in_namespaces(
        &self,
        environment: &Environment,
        request: &Request,
    ) -> anyhow::Result<Launched> {
        let Host { settings, index, program, .. } = &self.host;
        let View { system, protected } = self.view(environment);
        let folders = self.host.folders(request)?;
        environment.create_layer(&folders.layer, guest::ENVIRONMENT.as_ref())?;

        let certificates = index.certificates();
        let mut binds = system.binds();
        binds.extend([
            Bind::read_only(program, guest::PROGRAM),
            Bind::read_only(environment.root(), guest::ENVIRONMENT),
            Bind::writable(&folders.layer, guest::LAYER),
            Bind::writable(&folders.home, guest::HOME),
            Bind::writable(&folders.temporary, "/tmp"),
            Bind::writable(&folders.workspace.path, GUEST_WORKSPACE),
        ]);
        binds.extend(certificates.iter().map(|path| Bind::read_only(path, guest::CERTIFICATES)));
        binds.extend(settings.binds.iter().cloned());
        let covers = protect::all_covers(&binds, protected)?;
        binds.extend(protect::show_set_aside(folders.workspace.set_aside.path(), &covers));
        let watched = Watched::new(&covers);
        let walls = Walls::Namespaces {
            scratch: folders.scratch.path().to_owned(),
            steps: view::steps(system, &binds, &covers, settings.shared_memory()),
            processes: settings.hard_process_limit(),
        };

        let mut places = Places::standard(certificates.is_some());
        places.programs.extend(environment.inherited_programs());
        let guest = places.guest(GUEST_WORKSPACE.as_ref(), settings);
        let started = start::start(program, walls, guest::PROGRAM.as_ref(), &guest).await?;
        let watch = started.keep_covered(program, watched);
        Ok(started.into_launched(guest, folders, Some(watch)))
    }

    async fn under_landlock(
        &self,
        environment: &Environment,
        request: &Request,
    ) -> anyhow::Result<Launched> {
        let Host { settings, index, program, .. } = &self.host;
        let View { system, protected } = self.view(environment);
        let folders = self.host.folders(request)?;

        let mut read = vec![program.clone(), environment.root().to_owned()];
        read.extend(index.certificates());
        read.push(folders.workspace.set_aside.path().to_owned());
        let write = [&folders.layer, &folders.home, &folders.temporary].map(PathBuf::clone);
        let mut shared = system.binds();
        shared.push(Bind::writable(&folders.workspace.path, GUEST_WORKSPACE));
        shared.extend(settings.binds.iter().cloned());
        let walls =
            fallback::walls(folders.scratch.path(), (read, write.into()), &shared, protected)?;
        for bind in &settings.binds {
            fallback::link(bind, &folders.workspace.path)?;
        }
        self.host.launch_in_place(environment, folders, walls).await
    }

    fn view(&self, environment: &Environment) -> &View {
        self.view.get_or_init(|| {
            let Host { settings, data, index, program, .. } = &self.host;
            let python = environment.host_paths();
            let system =
                System::survey([&python, environment.import_paths(), &index.folders()].concat());
            let mut protected = protect::paths(settings, data, program);
            protected.extend(system.private.iter().map(|path| (path.clone(), Protection::Hidden)));
            let python = python.iter().filter_map(|path| path.canonicalize().ok());
            protected.extend(python.map(|path| (path, Protection::ReadOnly)));
            View { system, protected }
        })
    }
}

impl Backend for Local {
    fn launch(&self, request: Request) -> BoxFuture<'_, anyhow::Result<Launched>> {
        Box::pin(self.start(request))
    }

    fn caveat(&self) -> Option<String> {
        self.fallback().map(Fallback::to_string)
    }
}
