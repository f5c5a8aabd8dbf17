//! Turns the flags into the parts that every caller shares.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use takeback_notebook::kernel;
use takeback_sandbox::network::{Mirror, Network, Rules};
use takeback_sandbox::{Backend, Cluster, DataFolder, PackageIndex, Settings};
use takeback_session::{Archive, Handles, Pool, Registry, Spec, Storage, Tenant};
use takeback_store::Store;
use takeback_wire::Limits;

use crate::host_files::HostFiles;
use crate::kubernetes;
use crate::options::{Options, SandboxKind, Toolset};
use crate::policy::Guard;
use crate::tools::{self, Host, Toolbox};

pub(crate) struct App {
    pub options: Options,
    pub toolbox: Toolbox,
    pub host: Arc<Host>,
    /// None if there is neither a policy nor an audit log.
    pub guard: Option<Guard>,
    pub backend: Arc<dyn Backend>,
    pub spec: Arc<Spec>,
    pub workspace: Option<PathBuf>,
    /// None if the default store cannot be opened.
    pub storage: Option<Arc<Storage>>,
}

/// What a command adds to the flags.
#[derive(Default)]
pub(crate) struct Surroundings {
    /// Whether transfers may use the home and temporary folders when no folder is named.
    pub is_personal: bool,
    /// Host paths that no tool or cell may read or change. They must exist.
    pub hidden: Vec<PathBuf>,
    /// Is hidden too, and may lie in no shared folder.
    pub token_file: Option<PathBuf>,
    /// This server's id, if it is behind a [front](crate::front).
    pub front: Option<String>,
}

impl App {
    /// Quick: Python is not looked at until a sandbox starts.
    pub(crate) fn new(
        options: Options,
        mut surroundings: Surroundings,
    ) -> anyhow::Result<Arc<Self>> {
        let kind = options.sandbox_kind();
        let cluster = (kind == SandboxKind::Kubernetes).then(|| cluster(&options)).transpose()?;
        surroundings.hidden.extend(cluster.iter().flat_map(Cluster::credentials).cloned());
        let toolbox = toolbox(&options)?;
        let workspace = options.workspace.as_deref().map(open_workspace).transpose()?;
        let binds = options.binds.iter().filter(|bind| bind.writable);
        let shared: Vec<_> =
            binds.clone().map(|bind| bind.host.clone()).chain(workspace.clone()).collect();
        let guard = options.policy.open(&shared)?;
        guard.iter().for_each(|guard| guard.set_tools(toolbox.signatures()));
        let Surroundings { is_personal, mut hidden, token_file, front } = surroundings;
        let secrets: Vec<_> = options.policy.hidden_paths().chain(token_file).collect();
        let read_only = Vec::from_iter(options.policy.read_only_path());
        let reopened =
            secrets.iter().chain(&read_only).filter(|path| path.is_file()).cloned().collect();
        hidden.extend(secrets);
        let data = DataFolder::open()?;
        let store = open_store(&options, workspace.as_deref())?;
        let store_folder = store.as_ref().map(|store| store.path().to_owned());
        hidden.extend(store_folder.filter(|folder| !folder.starts_with(data.path())));
        let ours = data.path().to_owned();
        let host_files = HostFiles::new(
            &options.allowed_dirs,
            is_personal,
            [&hidden[..], std::slice::from_ref(&ours)].concat(),
            read_only.clone(),
            data.set_aside_from_host(),
        )?;
        let memory_bytes = (options.memory)
            .or(cluster.as_ref().map(|_| kubernetes::DEFAULT_MEMORY))
            .unwrap_or_else(half_of_memory);
        let (network, index) = network(&options);
        let settings = Settings {
            python: options.python.clone(),
            packages: [&toolbox.packages[..], &options.packages].concat(),
            hidden,
            read_only,
            reopened,
            environment: index.into_iter().chain(variables(&options)?).collect(),
            binds: options.binds.clone(),
        };
        if ![SandboxKind::None, SandboxKind::Kubernetes].contains(&kind) {
            takeback_sandbox::check_shared_folders(&settings, &data, workspace.as_deref())?;
        }
        let writable_by_cells = [shared, vec![ours]].concat();
        let backend = backend(&options, settings, cluster)?;
        let spec = Arc::new(Spec {
            workspace: workspace.clone(),
            binds: binds.map(|bind| bind.guest.clone()).collect(),
            network,
            modules: toolbox.modules.iter().cloned().chain(kernel::python_modules()).collect(),
            preload: [&toolbox.preload[..], &options.preload].concat(),
            preload_timeout: Duration::from_secs(options.preload_timeout),
            heartbeat_timeout: Duration::from_secs(options.heartbeat_timeout),
            snapshots: !options.no_snapshots,
            limits: Limits {
                memory_bytes,
                processes: options.max_processes,
                disk_reserve_bytes: options.disk_reserve,
                output_characters: options.max_output as usize,
                undo_steps: options.undo_steps as usize,
                file_history_bytes: options.file_history.unwrap_or(2 << 30),
            },
        });
        let host = Arc::new(Host {
            files: host_files,
            workspace: workspace.clone(),
            writable_by_cells,
            max_output: options.max_output as usize,
            notebook: options.notebook.clone(),
        });
        let (budget, session) = (options.saves.budget, options.saves.session.clone());
        let budget = Some(budget).filter(|bytes| *bytes > 0);
        let storage = store.map(|store| Storage::start(store, budget, session, front));
        Ok(Arc::new(Self { options, toolbox, host, guard, backend, spec, workspace, storage }))
    }

    /// Whether sessions can outlive this server, and be shared with its replicas.
    pub(crate) fn keeps_sessions(&self) -> bool {
        self.backend.residence().is_some()
    }

    /// The sessions of one caller.
    pub(crate) fn new_registry(&self) -> Arc<Registry> {
        self.new_registry_in(
            Pool::new(self.backend.clone(), None),
            self.workspace.clone(),
            None,
            None,
        )
    }

    /// The sessions of one of the callers who share `pool`. Without a `grant`, its saves are those
    /// of the user who runs the server.
    pub(crate) fn new_registry_in(
        &self,
        pool: Arc<Pool>,
        workspace: Option<PathBuf>,
        tenant: Option<Tenant>,
        grant: Option<&str>,
    ) -> Arc<Registry> {
        let handles = match tenant {
            None => Handles::OneServer,
            Some(_) if self.keeps_sessions() => Handles::Shared,
            Some(_) => Handles::AnyServer,
        };
        let archive = |storage| Archive::new(storage, grant, workspace.as_deref(), handles);
        let archive = self.storage.clone().map(archive);
        let spec = self.spec.with_workspace(workspace);
        Arc::new(Registry::new(pool, spec, self.options.max_sessions as usize, tenant, archive))
    }

    /// From now on, other servers wait for this one's saves.
    pub(crate) fn begin_stop(&self) {
        self.storage.iter().for_each(|storage| storage.begin_stop());
    }

    /// Saves what is saved automatically, and ends every session.
    pub(crate) async fn save_and_close(&self, registries: &[Arc<Registry>]) {
        self.begin_stop();
        futures::future::join_all(registries.iter().map(|each| each.save_and_close_all())).await;
        if let Some(storage) = &self.storage {
            storage.finish_stop().await;
        }
    }
}

/// The tools that the flags ask for.
pub(crate) fn toolbox(options: &Options) -> anyhow::Result<Toolbox> {
    let mut toolbox = Toolbox::default();
    let is_on = |toolset| options.toolsets.iter().any(|on| [toolset, Toolset::All].contains(on));
    tools::core::add_to(&mut toolbox);
    if is_on(Toolset::Notebook) || options.notebook.are_given() {
        tools::notebook::add_to(&mut toolbox, &options.notebook)?;
    }
    if is_on(Toolset::Cad) || options.cad.name_a_library() {
        tools::cad::add_to(&mut toolbox, &options.cad)?;
    }
    if options.notebook.jupyter_url.is_some() {
        toolbox = toolbox.map(tools::notebook::beside_live_notebook);
    }
    Ok(toolbox)
}

/// A server whose disk is full is still of use, unless its flags ask for a store.
fn open_store(options: &Options, workspace: Option<&Path>) -> anyhow::Result<Option<Store>> {
    let store = match options.saves.store.open() {
        Err(error) if options.saves.store.folder.is_none() && options.saves.session.is_none() => {
            tracing::warn!("No session can be saved: {error:#}");
            return Ok(None);
        }
        opened => opened?,
    };
    for shown in options.binds.iter().map(|bind| &*bind.host).chain(workspace) {
        ensure!(
            !shown.starts_with(store.path()),
            "cells would be shown '{}', which lies in the store of saved sessions; give --session-store a folder of its own",
            shown.display()
        );
    }
    Ok(Some(store))
}

/// Refuses flags that a pod cannot honour, and then finds the cluster.
fn cluster(options: &Options) -> anyhow::Result<Cluster> {
    let in_image = "put it in the image with `takeback build`";
    let in_volume = "mount a volume with --kubernetes-pod-patch, or use upload_file";
    for (flag, is_given, fix) in [
        ("--python", options.python.is_some(), in_image),
        ("--with", !options.packages.is_empty(), in_image),
        ("--workspace", options.workspace.is_some(), in_volume),
        ("--container-bind", !options.binds.is_empty(), in_volume),
    ] {
        if is_given {
            bail!("{flag} does not work with --sandbox kubernetes: {fix}");
        }
    }
    kubernetes::cluster(&options.kubernetes)
}

fn backend(
    options: &Options,
    settings: Settings,
    cluster: Option<Cluster>,
) -> anyhow::Result<Arc<dyn Backend>> {
    let tag = options.container_tag.clone();
    Ok(match options.sandbox_kind() {
        SandboxKind::Local | SandboxKind::Landlock | SandboxKind::None if tag.is_some() => {
            bail!("--container-tag names an image, which this --sandbox does not use")
        }
        SandboxKind::Docker => Arc::new(takeback_sandbox::Docker::new(settings, tag)?),
        SandboxKind::Kubernetes => {
            let cluster = cluster.context("no cluster")?;
            Arc::new(kubernetes::backend(cluster, &options.kubernetes, tag, settings)?)
        }
        SandboxKind::Local => Arc::new(takeback_sandbox::Local::new(settings)?),
        SandboxKind::Landlock => Arc::new(takeback_sandbox::Local::with_landlock(settings)?),
        SandboxKind::None => Arc::new(takeback_sandbox::Unconfined::new(settings)?),
    })
}

fn variables(options: &Options) -> anyhow::Result<BTreeMap<String, String>> {
    let file = options.variables_file.as_deref().map(takeback_sandbox::read_variables);
    Ok(file.transpose()?.into_iter().flatten().chain(options.variables.clone()).collect())
}

/// Also returns the variables that lead installers in cells to the index.
fn network(options: &Options) -> (Option<Arc<Network>>, BTreeMap<String, String>) {
    let index = PackageIndex::of_host();
    let index = match options.sandbox_kind() {
        SandboxKind::None if options.index_credentials => return (None, index.variables()),
        SandboxKind::None => return (None, index.without_passwords().variables()),
        SandboxKind::Kubernetes => index.without_folders(),
        SandboxKind::Local | SandboxKind::Landlock | SandboxKind::Docker => index,
    };
    let rules = Rules::new(options.network.unwrap_or_default(), options.allowed_domains.clone());
    let (mirror, index) = Mirror::new(&index, &rules, options.index_credentials);
    (Some(Arc::new(Network { rules, mirror })), index)
}

pub(crate) fn open_workspace(folder: &Path) -> anyhow::Result<PathBuf> {
    let cannot = || format!("cannot use '{}' as --workspace", folder.display());
    ensure!(!folder.is_file(), "{}: it is a file, not a folder", cannot());
    std::fs::create_dir_all(folder).and_then(|()| folder.canonicalize()).with_context(cannot)
}

/// Of the machine, or of the container that we run in.
fn half_of_memory() -> u64 {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let machine = read("/proc/meminfo")
        .split_whitespace()
        .nth(1)
        .and_then(|kilobytes| kilobytes.parse::<u64>().ok());
    let containers = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let containers = containers.into_iter().filter_map(|path| read(path).trim().parse().ok());
    containers.fold(machine.map_or(8 << 30, |kilobytes| kilobytes << 10), u64::min) / 2
}
