//! The policy's flags, and the gate that they open.

pub(crate) mod asking;
mod commands;
mod guard;
mod own_tools;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use clap::Args;
use takeback_policy::{Gate, Settings};
use takeback_sandbox::DataFolder;

pub(crate) use commands::{ApprovalsCommand, PolicyCommand};
pub(crate) use guard::{Attempt, Guard};
pub(crate) use own_tools::spell_out;

use crate::app::Surroundings;
use crate::tools::Toolbox;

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
    /// A proxy has no `toolbox` to check the policy's names against.
    pub(crate) fn open(
        &self,
        shared_folders: &[PathBuf],
        toolbox: Option<Arc<Toolbox>>,
    ) -> anyhow::Result<Option<Guard>> {
        if self.policy.is_none() && self.audit_log.is_none() {
            return Ok(None);
        }
        let state_dir = self.policy.as_ref().map(|_| self.state_dir.path()).transpose()?;
        let gate = Gate::open(Settings {
            policy: self.policy.as_deref(),
            state_dir: state_dir.as_deref(),
            audit_log: self.audit_log.as_deref(),
            audit_arguments: self.audit_arguments,
            shared_folders,
            on_load: Box::new(move |policy| {
                let doubts =
                    toolbox.iter().flat_map(|tools| own_tools::unknown_names(policy, tools));
                doubts.for_each(|doubt| tracing::warn!("Policy {doubt}"));
            }),
            ..Settings::default()
        })?;
        Ok(Some(Guard::new(gate, state_dir.as_deref().filter(|_| self.state_dir.is_given()))))
    }

    /// Adds our files to what no cell or transfer may touch. Call it after [`Self::open`].
    pub(crate) fn protect(&self, surroundings: &mut Surroundings) {
        // A pipe or a device, such as /dev/stderr, needs no protection.
        let resolve = |path: &Option<PathBuf>| {
            path.as_ref()?.canonicalize().ok().filter(|path| path.is_file() || path.is_dir())
        };
        surroundings.read_only.extend(resolve(&self.policy));
        surroundings.hidden.extend(resolve(&self.audit_log));
        surroundings.hidden.extend(resolve(&self.state_dir.state_dir));
    }
}

#[derive(Args, Clone, Debug, Default)]
struct StateDir {
    /// Where counters and approvals are kept. Processes that use one folder share them. Default: `policy` in your data folder.
    #[arg(long, value_name = "DIR", help_heading = "Policy")]
    state_dir: Option<PathBuf>,
}

impl StateDir {
    fn is_given(&self) -> bool {
        self.state_dir.is_some()
    }

    fn path(&self) -> anyhow::Result<PathBuf> {
        match &self.state_dir {
            Some(path) => std::path::absolute(path).context("cannot use --state-dir"),
            None => Ok(DataFolder::open()?.path().join("policy")),
        }
    }
}
