//! What the back ends that run the host's own Python have in common.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use tokio::sync::OnceCell;

use super::start::start;
use crate::data::{Lease, Shelf};
use crate::enter::plan::{Plan, Walls};
use crate::guest::{self, Places};
use crate::python::Environment;
use crate::{DataFolder, Guest, Launched, PackageIndex, Report, Request, Settings, command};

pub(super) struct Host {
    pub settings: Settings,
    pub data: DataFolder,
    pub index: PackageIndex,
    /// takeback's own program.
    pub program: PathBuf,
    environment: OnceCell<Arc<Environment>>,
}

/// One sandbox's folders on the host.
pub(super) struct Folders {
    pub workspace: PathBuf,
    pub layer: PathBuf,
    pub home: PathBuf,
    pub temporary: PathBuf,
    pub scratch: Lease,
    _workspace_lease: Option<Lease>,
}

impl Host {
    pub(super) fn new(settings: Settings) -> anyhow::Result<Self> {
        Ok(Self {
            settings,
            data: DataFolder::open()?,
            index: PackageIndex::of_host(),
            program: std::env::current_exe().context("cannot find takeback's own program")?,
            environment: OnceCell::new(),
        })
    }

    pub(super) async fn environment(&self, report: &Report) -> anyhow::Result<&Environment> {
        let prepare = || {
            let (settings, data) = (self.settings.clone(), self.data.clone());
            let (index, report) = (self.index.clone(), report.clone());
            command::detached(move || {
                let environment = Environment::prepare(&settings, &data, &index, &report)?;
                std::thread::spawn(move || data.sweep());
                Ok(Arc::new(environment))
            })
        };
        Ok(self.environment.get_or_try_init(prepare).await?)
    }

    pub(super) fn folders(&self, request: &Request) -> anyhow::Result<Folders> {
        let (workspace, lease) = self.data.workspace(request.workspace.as_deref(), &request.id)?;
        // Not named by the request alone: an earlier attempt's keeper may still be removing its own.
        let name = format!("{}-{:08x}", request.id, uuid::Uuid::new_v4().as_fields().0);
        let scratch = self.data.lease(Shelf::Scratch, &name)?;
        let [layer, home, temporary] =
            ["python", "home", "tmp"].map(|name| scratch.path().join(name));
        for folder in [&layer, &home, &temporary] {
            fs::create_dir(folder)
                .with_context(|| format!("cannot make '{}'", folder.display()))?;
        }
        Ok(Folders { workspace, layer, home, temporary, scratch, _workspace_lease: lease })
    }

    /// Launches a sandbox that has no file tree of its own, so sees each folder under its host name.
    pub(super) async fn launch_in_place(
        &self,
        environment: &Environment,
        folders: Folders,
        walls: Walls,
    ) -> anyhow::Result<Launched> {
        environment.create_layer(&folders.layer, environment.root())?;
        let certificates = self.index.certificates();
        let places = Places {
            layer: &folders.layer,
            programs: programs(environment, environment.root()),
            home: &folders.home,
            temporary: &folders.temporary,
            certificates: certificates.as_deref(),
        };
        let guest = self.guest(&places, &folders.workspace);
        self.launch(walls, &self.program, guest, folders).await
    }

    pub(super) fn guest(&self, places: &Places, workspace: &Path) -> Guest {
        Guest {
            python: places.layer.join("bin/python"),
            workspace: workspace.to_owned(),
            environment: guest::environment(places, &self.settings, &self.index),
        }
    }

    /// `program` is takeback's own, as seen from inside.
    pub(super) async fn launch(
        &self,
        walls: Walls,
        program: &Path,
        guest: Guest,
        folders: Folders,
    ) -> anyhow::Result<Launched> {
        let plan = Plan {
            walls,
            program: program.to_owned(),
            workspace: guest.workspace.clone(),
            scratch: folders.scratch.path().to_owned(),
        };
        let started = start(&self.program, &plan).await?;
        Ok(Launched {
            reader: Box::new(started.reader),
            writer: Box::new(started.writer),
            guest,
            host_workspace: Some(folders.workspace.clone()),
            guard: Box::new((started.keeper, folders)),
        })
    }
}

/// The folders of commands that come with an environment that is seen at `seen_at`.
pub(super) fn programs(environment: &Environment, seen_at: &Path) -> Vec<PathBuf> {
    [seen_at.join("bin")].into_iter().chain(environment.inherited_programs()).collect()
}
