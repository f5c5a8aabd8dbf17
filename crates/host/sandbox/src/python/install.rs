//! Installs packages into an environment on the host, with uv or pip.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Context;

use super::{Interpreter, find_program, venv};
use crate::{PackageIndex, Report, command};

const RUN_PIP: &str = include_str!("../../python/run_pip.py");
const COMPILE: &str = include_str!("../../python/compile_standard_library.py");

/// How to reach the index, and where to report progress.
pub(crate) struct Installer<'a> {
    pub index: &'a PackageIndex,
    /// Added to the installer's environment.
    pub variables: &'a BTreeMap<String, String>,
    pub report: &'a Report,
}

impl Installer<'_> {
    /// Installs with bytecode, which cannot be written later, when the environment is read-only.
    ///
    /// uv does not see inherited packages and would hide them behind copies of its own choice, so
    /// an environment that has any is left to pip.
    pub(super) fn install(
        &self,
        root: &Path,
        interpreter: &Interpreter,
        requirements: &[String],
    ) -> anyhow::Result<()> {
        if requirements.is_empty() {
            return Ok(());
        }
        let (version, list) = (interpreter.version(), requirements.join(", "));
        (self.report)(&format!("Making an environment for Python {version} with {list}"));
        let python = root.join("bin/python");
        let suits_uv = interpreter.site_folders.is_empty() || requirements == ["pip"];
        let mut installer = match find_program("uv") {
            Some(program) if suits_uv => uv(&program, &python, self.index),
            _ => pip(&python, self.index),
        };
        installer.arg("--").args(requirements).envs(self.variables).stdin(Stdio::null());
        // Away from the working folder, where a cell may have left an installer's settings.
        installer.current_dir(root).env_remove("PYTHONPYCACHEPREFIX");
        command::run_reporting(installer, self.report)
            .with_context(|| format!("cannot install {list}"))?;
        venv::relocate_scripts(root)
    }
}

/// Only start-up time depends on this, so a failure is no error.
pub(super) fn compile_standard_library(interpreter: &Interpreter, report: &Report) {
    let mut compile = Command::new(&interpreter.executable);
    compile.args(["-I", "-c", COMPILE]).stdin(Stdio::null());
    let _ = command::run_reporting(compile, report);
}

fn uv(program: &Path, python: &Path, index: &PackageIndex) -> Command {
    let mut command = Command::new(program);
    command.args(["pip", "install", "--compile-bytecode", "--color=never", "--python"]).arg(python);
    // uv reads none of pip's settings. Variables keep passwords out of the process list.
    let is_unset = |name: &String| name.starts_with("UV_") && std::env::var_os(name).is_none();
    command.envs(index.variables().into_iter().filter(|(name, _)| is_unset(name)));
    if index.is_off() {
        command.arg("--no-index");
    }
    if let Some(certificates) = index.certificates() {
        command.env("SSL_CERT_FILE", certificates);
    }
    command
}

fn pip(python: &Path, index: &PackageIndex) -> Command {
    let mut command = Command::new(python);
    command.args(["-I", "-B", "-u", "-c", RUN_PIP, "install", "--compile", "--no-input"]);
    command.args(["--no-user", "--progress-bar=off", "--no-warn-script-location"]);
    command.envs(index.variables()).env("PIP_DISABLE_PIP_VERSION_CHECK", "1");
    command.env("PIP_ROOT_USER_ACTION", "ignore");
    for elsewhere in ["PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON"] {
        command.env_remove(elsewhere);
    }
    if !index.is_off() {
        command.env("TAKEBACK_INDEX", index.address());
    }
    if let Some(certificates) = index.certificates() {
        command.env("PIP_CERT", certificates);
    }
    command
}
