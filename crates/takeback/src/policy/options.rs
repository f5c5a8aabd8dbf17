//! The policy's flags, and the gate that they open.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use takeback_policy::Settings;
use takeback_sandbox::DataFolder;

use super::guard::Guard;

#[derive(Args, Clone, Debug, Default)]
pub(crate) struct PolicyOptions {
    /// Decide each tool call by this JSON or YAML file, which is read again when it changes.
    #[arg(long, value_name = "FILE", help_heading = "Policy")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    state_dir: StateDir,
    /// Append a line of JSON for each tool call to this file.
    #[arg(long, value_name = "FILE", help_heading = "Policy")]
    audit_log: Option<PathBuf>,
    /// Put each call's arguments in the audit log too.
    #[arg(long, requires = "audit_log", help_heading = "Policy")]
    audit_arguments: bool,
}

impl PolicyOptions {
    /// `None` if there is neither a policy nor an audit log. Cells can write to `shared_folders`.
    pub(crate) fn open(&self, shared_folders: &[PathBuf]) -> anyhow::Result<Option<Guard>> {
        if self.policy.is_none() && self.audit_log.is_none() {
            return Ok(None);
        }
        let (state_dir, is_named) = (self.state_dir.path()?, self.state_dir.is_given());
        let settings = Settings {
            policy: self.policy.as_deref(),
            state_dir: Some(&state_dir),
            shares_state: is_named,
            audit_log: self.audit_log.as_deref(),
            audit_arguments: self.audit_arguments,
            shared_folders,
            ..Settings::default()
        };
        Guard::open(settings, is_named.then_some(&*state_dir)).map(Some)
    }

    /// What no cell or transfer may read or change. Ask after [`Self::open`], which makes them.
    pub(crate) fn hidden_paths(&self) -> impl Iterator<Item = PathBuf> {
        [&self.audit_log, &self.state_dir.state_dir].map(resolve).into_iter().flatten()
    }

    /// What no cell or transfer may change.
    pub(crate) fn read_only_path(&self) -> Option<PathBuf> {
        resolve(&self.policy)
    }
}

#[derive(Args, Clone, Debug, Default)]
pub(crate) struct StateDir {
    /// Where counters and approvals are kept. Servers that name one folder share them. Default: `policy` in your data folder, where each policy file counts apart.
    #[arg(long, value_name = "DIR", help_heading = "Policy")]
    state_dir: Option<PathBuf>,
}

impl StateDir {
    pub(crate) fn is_given(&self) -> bool {
        self.state_dir.is_some()
    }

    pub(crate) fn path(&self) -> anyhow::Result<PathBuf> {
        match &self.state_dir {
            Some(path) => std::path::absolute(path).context("cannot use --state-dir"),
            None => Ok(DataFolder::open()?.path().join("policy")),
        }
    }
}

/// A pipe or a device, such as /dev/stderr, needs no protection.
fn resolve(path: &Option<PathBuf>) -> Option<PathBuf> {
    path.as_ref()?.canonicalize().ok().filter(|path| path.is_file() || path.is_dir())
}
