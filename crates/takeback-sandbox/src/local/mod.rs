//! `--sandbox local`: Linux namespaces around the host's own Python, with no daemon and no root.

mod host;
mod start;
mod unconfined;
mod view;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use futures::future::BoxFuture;

use self::host::Host;
pub use self::unconfined::Unconfined;
use self::view::System;
use crate::enter::plan::Walls;
use crate::guest::Places;
use crate::protect::{self, Protection};
use crate::python::Environment;
use crate::{Backend, Bind, GUEST_WORKSPACE, Launched, Request, Settings};

/// The user and group id that cells run as. Outside, it is the server's own.
pub(crate) const GUEST_ID: u32 = 1000;

/// Starts sandboxes on this machine.
pub struct Local {
    host: Host,
    system: OnceLock<System>,
}

impl Local {
    /// Quick: the Python environment is left to the first launch.
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        Ok(Self { host: Host::new(settings)?, system: OnceLock::new() })
    }

    async fn launch_in_namespaces(
        &self,
        environment: &Environment,
        request: &Request,
    ) -> anyhow::Result<Launched> {
        let Host { settings, index, program, .. } = &self.host;
        let folders = self.host.folders(request)?;
        environment.create_layer(&folders.layer, view::ENVIRONMENT.as_ref())?;

        let bind = |host: &Path, guest: &str, writable| Bind {
            host: host.to_owned(),
            guest: guest.into(),
            writable,
        };
        let certificates = index.certificates();
        let mut binds = vec![
            bind(program, view::PROGRAM, false),
            bind(environment.root(), view::ENVIRONMENT, false),
            bind(&folders.layer, view::LAYER, true),
            bind(&folders.home, view::HOME, true),
            bind(&folders.temporary, "/tmp", true),
            bind(&folders.workspace, GUEST_WORKSPACE, true),
        ];
        binds.extend(certificates.iter().map(|path| bind(path, view::CERTIFICATES, false)));
        binds.extend(settings.binds.iter().cloned());
        let (system, protected) = (self.system(environment), self.protected(environment));
        let walls = Walls::Namespaces {
            steps: view::steps(system, &binds, &protected, settings.shared_memory())?,
            processes: settings.hard_process_limit(),
        };

        let places = Places {
            layer: view::LAYER.as_ref(),
            programs: host::programs(environment, view::ENVIRONMENT.as_ref()),
            home: view::HOME.as_ref(),
            temporary: "/tmp".as_ref(),
            certificates: certificates.map(|_| view::CERTIFICATES.as_ref()),
        };
        let guest = self.host.guest(&places, GUEST_WORKSPACE.as_ref());
        self.host.launch(walls, view::PROGRAM.as_ref(), guest, folders).await
    }

    fn system(&self, environment: &Environment) -> &System {
        self.system.get_or_init(|| {
            let imports = environment.import_paths().to_vec();
            System::survey([environment.host_paths(), imports, self.host.index.folders()].concat())
        })
    }

    fn protected(&self, environment: &Environment) -> Vec<(PathBuf, Protection)> {
        let Host { settings, data, program, .. } = &self.host;
        let hidden = settings.hidden.iter().chain(&self.system(environment).private);
        let hidden = hidden.map(PathBuf::as_path).chain([data.path()]);
        let mut python = environment.host_paths();
        python.retain(|path| path.exists());
        let read_only = settings.read_only.iter().chain(&python).chain([program]);
        (hidden.map(|path| (protect::resolve(path), Protection::Hidden)))
            .chain(read_only.map(|path| (protect::resolve(path), Protection::ReadOnly)))
            .collect()
    }
}

impl Backend for Local {
    fn launch(&self, request: Request) -> BoxFuture<'_, anyhow::Result<Launched>> {
        Box::pin(async move {
            let environment = self.host.environment(&request.report).await?;
            self.launch_in_namespaces(environment, &request).await
        })
    }
}
