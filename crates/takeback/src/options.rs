//! The flags that every command with sessions shares.

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, ValueEnum};
use takeback_sandbox::network::{Allowed, Mode};
use takeback_sandbox::{Bind, DataFolder};
use takeback_store::{Name, Store};

use crate::policy::PolicyOptions;
use crate::tools::Wait;
use crate::units::size;

const DEFAULT_MAX_OUTPUT: u32 = 40_000;

#[derive(Args, Clone)]
pub(crate) struct Options {
    /// Which tools to offer, as a comma list. `core` is always on.
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "core",
        ignore_case = true
    )]
    pub toolsets: Vec<Toolset>,
    /// The most characters of a cell's output in a reply. The rest goes to a file.
    #[arg(long, value_name = "CHARACTERS", default_value_t = DEFAULT_MAX_OUTPUT, value_parser = clap::value_parser!(u32).range(100..=10_000_000))]
    pub max_output: u32,
    /// Whether replies have structuredContent, and tools an output schema. Default: on, but off for a client that is known to show its model nothing else.
    #[arg(long, value_name = "on|off", ignore_case = true)]
    pub structured_content: Option<Switch>,
    /// How long a call that runs a cell stays open, unless it gives `wait`. The cell then runs on. Default: under the time limit of a client that is known to have one, or else until the cell ends.
    #[arg(long, value_name = "SECONDS", value_parser = |text: &str| Wait::new(text.trim().parse().ok()))]
    pub wait: Option<Wait>,
    /// The host folder seen as /app. Default: a fresh one in your data folder, which stays if it holds files, until `takeback cleanup --workspaces` removes it.
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// A host folder that files may be uploaded from and downloaded to. Default over stdio: the home and temporary folders, less hidden paths in the home folder.
    #[arg(long = "allowed-dir", value_name = "DIR")]
    pub allowed_dirs: Vec<PathBuf>,
    /// The disk space that each sandbox may use to take back files, such as 500M or 10G. 0 turns that off. Default: 2G, but 0 for a Jupyter kernel.
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub file_history: Option<u64>,

    /// Use this interpreter and its packages, which are never changed. Default: an environment that takeback makes on first use.
    #[arg(long, value_name = "PATH", help_heading = "Python")]
    pub python: Option<PathBuf>,
    /// Install a package at start.
    #[arg(long = "with", value_name = "PACKAGE", help_heading = "Python")]
    pub packages: Vec<String>,
    /// Import a module into the clean start, so that it is there at once after a reset.
    #[arg(long, value_name = "MODULE", help_heading = "Python", value_parser = module_name)]
    pub preload: Vec<String>,
    /// How long Python may take to start and import the modules of --preload.
    #[arg(long, value_name = "SECONDS", default_value_t = 120, help_heading = "Python", value_parser = clap::value_parser!(u64).range(1..))]
    pub preload_timeout: u64,
    /// End a sandbox that leaves a heartbeat unanswered for this long.
    #[arg(long, value_name = "SECONDS", default_value_t = 120, help_heading = "Limits", value_parser = clap::value_parser!(u64).range(1..))]
    pub heartbeat_timeout: u64,
    /// Take no snapshots. A crash then loses all variables, and there is no undo.
    #[arg(long, help_heading = "Python")]
    pub no_snapshots: bool,
    /// How many steps undo reaches back, while memory allows.
    #[arg(long, value_name = "STEPS", default_value_t = 20, help_heading = "Python", value_parser = clap::value_parser!(u32).range(..=200))]
    pub undo_steps: u32,

    /// Where cells run. Default: local. `landlock` accepts weaker walls on an old kernel without user namespaces. `none` gives them all of your own access.
    #[arg(long, value_name = "KIND", ignore_case = true, help_heading = "Sandbox")]
    pub sandbox: Option<SandboxKind>,
    /// The memory of each sandbox, snapshots included, such as 512M or 4G. Default: half of the machine's, or 2G on Kubernetes.
    #[arg(long, value_name = "SIZE", help_heading = "Sandbox", value_parser = memory_size)]
    pub memory: Option<u64>,
    /// End a cell that keeps writing once a disk has less than this free. 0 turns that off. Default: 512M, or a third of the free space if that is less.
    #[arg(long, value_name = "SIZE", help_heading = "Sandbox", value_parser = size)]
    pub disk_reserve: Option<u64>,
    /// The most processes and threads in each sandbox.
    #[arg(long, value_name = "COUNT", default_value_t = 1024, help_heading = "Sandbox", value_parser = clap::value_parser!(u32).range(64..=1_000_000))]
    pub max_processes: u32,
    /// The most sandboxes that one caller may have. Branches do not count.
    #[arg(long, value_name = "COUNT", default_value_t = 16, help_heading = "Sandbox", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_sessions: u32,
    /// Let cells reach a domain, *.domain, address or CIDR range, with an optional :port. Packages come through a read-only mirror, and need no entry.
    #[arg(long = "allowed-domain", value_name = "D", help_heading = "Sandbox")]
    pub allowed_domains: Vec<Allowed>,
    /// `none` for no network, or `open` for every public address. Default: `list`, the allow-list.
    #[arg(long, value_name = "MODE", help_heading = "Sandbox")]
    pub network: Option<Mode>,
    /// Let cells fetch from a package index that needs a password. The password stays on the host.
    #[arg(long, help_heading = "Sandbox")]
    pub index_credentials: bool,
    /// The image that cells run in. It implies `--sandbox docker`. Default: takeback.
    #[arg(long, value_name = "IMAGE", help_heading = "Sandbox")]
    pub container_tag: Option<String>,
    /// Set a variable for cells.
    #[arg(long = "container-env-var", value_name = "KEY=VALUE", help_heading = "Sandbox", value_parser = takeback_sandbox::parse_variable)]
    pub variables: Vec<(String, String)>,
    /// Set the variables in a .env file for cells.
    #[arg(long = "container-env-file", value_name = "FILE", help_heading = "Sandbox")]
    pub variables_file: Option<PathBuf>,
    /// Show cells a host file or folder. A relative GUEST lies in /app.
    #[arg(long = "container-bind", value_name = "HOST:GUEST[:ro]", help_heading = "Sandbox")]
    pub binds: Vec<Bind>,

    #[command(flatten)]
    pub saves: SaveOptions,

    #[command(flatten)]
    pub notebook: crate::tools::notebook::Flags,

    #[command(flatten)]
    pub policy: PolicyOptions,

    #[command(flatten)]
    pub kubernetes: crate::kubernetes::KubernetesOptions,

    #[command(flatten)]
    pub cad: crate::tools::cad::CadOptions,
}

#[derive(Args, Clone)]
pub(crate) struct SaveOptions {
    /// Make the default session this saved one: resume it if it exists, and keep it saved.
    #[arg(long, value_name = "NAME", help_heading = "Saved sessions", value_parser = session_name)]
    pub session: Option<Name>,
    #[command(flatten)]
    pub store: StoreOption,
    /// The disk space for automatic saves, the oldest of which give way. 0 turns them off. Named saves do not count.
    #[arg(long = "saved-sessions", value_name = "SIZE", default_value = "10G", env = "TAKEBACK_SAVED_SESSIONS", hide_env_values = true, help_heading = "Saved sessions", value_parser = size)]
    pub budget: u64,
}

#[derive(Args, Clone)]
pub(crate) struct StoreOption {
    /// Where saved sessions are kept. Servers may share one. Default: `sessions` in your data folder.
    #[arg(
        id = "session_store",
        long = "session-store",
        value_name = "DIR",
        help_heading = "Saved sessions"
    )]
    pub folder: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Toolset {
    Core,
    Notebook,
    Cad,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum SandboxKind {
    Local,
    Landlock,
    Docker,
    Kubernetes,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Switch {
    On,
    Off,
}

impl Options {
    pub(crate) fn has_raised_max_output(&self) -> bool {
        self.max_output > DEFAULT_MAX_OUTPUT
    }

    pub(crate) fn sandbox_kind(&self) -> SandboxKind {
        let implied = self.container_tag.as_ref().map(|_| SandboxKind::Docker);
        self.sandbox.or(implied).unwrap_or(SandboxKind::Local)
    }
}

impl SaveOptions {
    pub(crate) fn saves_at_stop(&self) -> bool {
        self.budget > 0 || self.session.is_some()
    }
}

impl StoreOption {
    pub(crate) fn open(&self) -> anyhow::Result<Store> {
        match &self.folder {
            Some(folder) => Store::open(folder)
                .with_context(|| format!("cannot use '{}' as --session-store", folder.display())),
            None => Store::open(&DataFolder::open()?.path().join("sessions"))
                .context("cannot open the store of saved sessions"),
        }
    }
}

fn session_name(text: &str) -> Result<Name, String> {
    match Name::new(text).map_err(|error| error.to_string())? {
        name if name.is_automatic() => Err(
            "names that begin with 'auto-' are those of automatic saves; resume_session takes them"
                .to_owned(),
        ),
        name => Ok(name),
    }
}

fn memory_size(text: &str) -> Result<u64, String> {
    match size(text)? {
        bytes if bytes < 64 << 20 => {
            Err("Python needs at least 64M. Give a unit, as in 512M or 4G".to_owned())
        }
        bytes => Ok(bytes),
    }
}

fn module_name(text: &str) -> Result<String, String> {
    let is_name = |part: &str| {
        !part.is_empty() && part.chars().all(|each| each == '_' || each.is_alphanumeric())
    };
    if text.split('.').all(is_name) {
        return Ok(text.to_owned());
    }
    Err("expected the name that `import` takes, such as sklearn or matplotlib.pyplot".to_owned())
}
