//! What the back ends that run the host's own Python have in common.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use takeback_wire::SetAsideFolder;
use takeback_wire::plan::Walls;
use tokio::sync::OnceCell;

use super::start::{Started, start};
use crate::data::{Lease, Workspace};
use crate::guest::{self, Places};
use crate::python::Environment;
use crate::{DataFolder, Guest, LaunchRequest, Launched, PackageIndex, Settings, command};

pub(super) struct Host {
    pub settings: Settings,
    pub data: DataFolder,
    pub index: PackageIndex,
    /// The guest's program.
    pub program: PathBuf,
    environment: OnceCell<Arc<Environment>>,
}

/// One sandbox's folders on the host.
pub(super) struct Folders {
    pub workspace: Workspace,
    pub layer: PathBuf,
    pub home: PathBuf,
    pub temporary: PathBuf,
    pub scratch: Lease,
    environment: Arc<Environment>,
}

impl Host {
    pub(super) fn new(settings: Settings) -> anyhow::Result<Self> {
        Ok(Self {
            settings,
            data: DataFolder::open()?,
            index: PackageIndex::of_host(),
            program: guest::program()?,
            environment: OnceCell::new(),
        })
    }

    pub(super) async fn environment(
        &self,
        request: &LaunchRequest,
    ) -> anyhow::Result<Arc<Environment>> {
        let prepare = || {
            let (settings, data) = (self.settings.clone(), self.data.clone());
            let (index, report) = (self.index.clone(), request.report.clone());
            command::detached(move || {
                let environment = Environment::prepare(&settings, &data, &index, &report)?;
                std::thread::spawn(move || data.sweep());
                Ok(Arc::new(environment))
            })
        };
        let todays = self.environment.get_or_try_init(prepare).await?;
        let saved = request.environment.as_ref().and_then(|name| todays.sibling(&self.data, name));
        Ok(saved.map_or_else(|| todays.clone(), Arc::new))
    }

    pub(super) fn folders(
        &self,
        request: &LaunchRequest,
        environment: &Arc<Environment>,
    ) -> anyhow::Result<Folders> {
        let workspace = self.data.workspace(request.workspace.as_deref(), &request.id)?;
        let scratch = self.data.scratch(&request.id)?;
        let [layer, home, temporary] =
            ["python", "home", "tmp"].map(|name| scratch.path().join(name));
        for folder in [&layer, &home, &temporary] {
            fs::create_dir(folder)
                .with_context(|| format!("cannot make '{}'", folder.display()))?;
        }
        Ok(Folders { workspace, layer, home, temporary, scratch, environment: environment.clone() })
    }

    /// Launches a sandbox that has no file tree of its own, so sees each folder under its host name.
    pub(super) async fn launch_in_place(
        &self,
        environment: &Environment,
        folders: Folders,
        walls: Walls,
    ) -> anyhow::Result<Launched> {
        environment.create_layer(&folders.layer, environment.root())?;
        let mut programs = vec![environment.root().join("bin")];
        programs.extend(environment.inherited_programs());
        let places = Places {
            layer: folders.layer.clone(),
            programs,
            home: folders.home.clone(),
            temporary: folders.temporary.clone(),
            certificates: self.index.certificates(),
        };
        let guest = places.guest(&folders.workspace.path, &self.settings);
        let started = start(&self.program, walls, &self.program, &guest).await?;
        Ok(folders.into_launched(started, guest))
    }
}

impl Folders {
    pub(super) fn into_launched(self, started: Started, guest: Guest) -> Launched {
        let set_aside = SetAsideFolder::Host(self.workspace.set_aside.path().to_owned());
        Launched {
            reader: Box::new(started.reader),
            writer: Box::new(started.writer),
            guest: Guest { set_aside, ..guest },
            host_workspace: Some(self.workspace.path.clone()),
            environment: Some(self.environment.folder().to_owned()),
            guard: Box::new((started.keeper, self)),
        }
    }
}
