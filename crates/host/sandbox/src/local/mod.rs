//! `--sandbox local`: Linux namespaces around the host's own Python, with no daemon and no root.

mod fallback;
mod host;
mod start;
mod unconfined;
mod view;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;
use takeback_wire::plan::Walls;

use self::fallback::{Fallback, Kernel};
use self::host::Host;
pub use self::unconfined::Unconfined;
use self::view::System;
use crate::guest::{self, Places};
use crate::protect::{self, Protection};
use crate::python::Environment;
use crate::status::Refused;
use crate::{Backend, Bind, GUEST_WORKSPACE, LaunchRequest, Launched, Settings};

/// Starts sandboxes on this machine.
pub struct Local {
    host: Host,
    kernel: Kernel,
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
        let local = Self::unsettled(settings)?;
        // Where Landlock could not stand in, a refusal should not wait for the first call.
        if local.kernel.lack().is_some()
            && let Err(error) = start::probe(&local.host.program)
        {
            local.fall_back(error)?;
        }
        Ok(local)
    }

    /// `--sandbox landlock`, which asks for no namespaces and takes what walls the kernel has.
    pub fn with_landlock(settings: Settings) -> anyhow::Result<Self> {
        let local = Self::unsettled(settings)?;
        Ok(Self { fallback: Some(Fallback::chosen(local.kernel)?).into(), ..local })
    }

    fn unsettled(settings: Settings) -> anyhow::Result<Self> {
        let (host, kernel) = (Host::new(settings)?, Kernel::of_host());
        Ok(Self { host, kernel, view: OnceLock::new(), fallback: OnceLock::new() })
    }

    fn fallback(&self) -> Option<&Fallback> {
        self.fallback.get()?.as_ref()
    }

    /// Turns to Landlock if `error` is a refusal of namespaces, and they have never worked.
    fn fall_back(&self, error: anyhow::Error) -> anyhow::Result<&Fallback> {
        if error.is::<Refused>() && self.fallback.get().is_none() {
            let fallback = Fallback::forced(self.kernel, error.to_string(), &self.host.program)?;
            tracing::warn!("{fallback}");
            let _ = self.fallback.set(Some(fallback));
        }
        self.fallback().ok_or(error)
    }

    async fn start(&self, request: LaunchRequest) -> anyhow::Result<Launched> {
        let environment = &self.host.environment(&request).await?;
        let fallback = match self.fallback() {
            Some(fallback) => fallback,
            None => match self.in_namespaces(environment, &request).await {
                Ok(launched) => {
                    let _ = self.fallback.set(None);
                    return Ok(launched);
                }
                Err(error) => self.fall_back(error)?,
            },
        };
        self.under_landlock(fallback, environment, &request).await
    }

    async fn in_namespaces(
        &self,
        environment: &Arc<Environment>,
        request: &LaunchRequest,
    ) -> anyhow::Result<Launched> {
        let Host { settings, index, program, .. } = &self.host;
        let View { system, protected } = self.view(environment);
        let folders = self.host.folders(request, environment)?;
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
        binds.iter().try_for_each(|bind| protect::check_reopened(settings, bind, protected))?;
        let covers = protect::all_covers(&binds, &with_whole_venv(protected, environment, &binds))?;
        binds.extend(protect::show_set_aside(folders.workspace.set_aside.path(), &covers));
        let walls = Walls::Namespaces {
            scratch: folders.scratch.path().to_owned(),
            steps: view::steps(system, &binds, &covers, request.limits.shared_memory),
            processes: request.limits.processes,
        };

        let mut places = Places::standard(certificates.is_some());
        places.programs.extend(environment.inherited_programs());
        let guest = places.guest(GUEST_WORKSPACE.as_ref(), settings);
        let started = start::start(program, walls, guest::PROGRAM.as_ref(), &guest).await?;
        Ok(folders.into_launched(started, guest))
    }

    async fn under_landlock(
        &self,
        fallback: &Fallback,
        environment: &Arc<Environment>,
        request: &LaunchRequest,
    ) -> anyhow::Result<Launched> {
        let Host { settings, index, program, .. } = &self.host;
        let View { system, protected } = self.view(environment);
        let folders = self.host.folders(request, environment)?;

        let mut read = vec![program.clone(), environment.root().to_owned()];
        read.extend(index.certificates());
        read.push(folders.workspace.set_aside.path().to_owned());
        let write = [&folders.layer, &folders.home, &folders.temporary].map(PathBuf::clone);
        let mut shared = system.binds();
        shared.push(Bind::writable(&folders.workspace.path, GUEST_WORKSPACE));
        shared.extend(settings.binds.iter().cloned());
        let rules = fallback.rules((read, write.into()), &shared, protected)?;
        let walls = Walls::Landlock { scratch: folders.scratch.path().to_owned(), rules };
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
    fn launch(&self, request: LaunchRequest) -> BoxFuture<'_, anyhow::Result<Launched>> {
        Box::pin(self.start(request))
    }

    fn caveat(&self) -> Option<String> {
        self.fallback().map(Fallback::to_string)
    }
}

/// Covers a virtual environment as one folder where it can, since the host's tools replace its parts.
fn with_whole_venv(
    protected: &[(PathBuf, Protection)],
    environment: &Environment,
    binds: &[Bind],
) -> Vec<(PathBuf, Protection)> {
    let prefix = protect::resolve(&environment.interpreter.prefix);
    let holds_work = binds.iter().any(|bind| bind.writable && bind.host.starts_with(&prefix));
    let is_whole = prefix.join("pyvenv.cfg").is_file() && !holds_work;
    protected.iter().cloned().chain(is_whole.then_some((prefix, Protection::ReadOnly))).collect()
}
