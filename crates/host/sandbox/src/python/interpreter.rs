//! Finds a CPython and learns its layout, without running it when nothing has changed.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{digest, find_program};
use crate::DataFolder;

const PROBE: &str = include_str!("../../python/probe.py");
const MIN_VERSION: [u32; 3] = [3, 10, 0];

/// What `probe.py` reports. An interpreter that is too old gives only the first two fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Interpreter {
    implementation: String,
    version: [u32; 3],
    /// The real program, outside any virtual environment.
    pub executable: PathBuf,
    /// Such as `python3.12`.
    pub library_name: String,
    pub base_prefix: PathBuf,
    pub prefix: PathBuf,
    pub site_folders: Vec<PathBuf>,
    pub import_paths: Vec<PathBuf>,
    /// Versions by package name.
    pub distributions: BTreeMap<String, String>,
}

impl Interpreter {
    /// The interpreter that `--python` names: a path, a command, or a virtual environment.
    pub(crate) fn chosen(name: &Path, data: &DataFolder) -> anyhow::Result<Self> {
        let path = match name.components().count() {
            _ if name.join("bin/python").is_file() => Some(name.join("bin/python")),
            1 => find_program(name).or_else(|| name.is_file().then(|| name.to_owned())),
            _ => name.exists().then(|| name.to_owned()),
        };
        path.context("there is no such file")
            .and_then(|path| Self::at(&std::path::absolute(path)?, data))
            .with_context(|| format!("cannot use --python '{}'", name.display()))
    }

    /// The first suitable interpreter on the `PATH`.
    pub(crate) fn find(data: &DataFolder) -> anyhow::Result<Self> {
        let versioned = (MIN_VERSION[1]..=20).rev().map(|minor| format!("python3.{minor}"));
        let names = ["python3".into(), "/usr/bin/python3".into()].into_iter().chain(versioned);
        let mut refusals = String::new();
        for path in names.filter_map(find_program) {
            match Self::at(&path, data) {
                Ok(interpreter) => return Ok(interpreter),
                Err(error) => refusals += &format!("\n  {}: {error:#}", path.display()),
            }
        }
        bail!("found no CPython 3.10 or later; install one, or name one with --python{refusals}")
    }

    pub(crate) fn version(&self) -> String {
        self.version.map(|part| part.to_string()).join(".")
    }

    pub(crate) fn present_site_folders(&self) -> Vec<PathBuf> {
        self.site_folders.iter().filter(|folder| folder.is_dir()).cloned().collect()
    }

    fn at(path: &Path, data: &DataFolder) -> anyhow::Result<Self> {
        // A pyenv shim is one file that stands for many interpreters.
        let key = digest(&(path, std::env::var_os("PYENV_VERSION"), PROBE));
        let cache = data.path().join("interpreters").join(key).with_extension("json");
        let cached = fs::read(&cache)
            .ok()
            .and_then(|bytes| serde_json::from_slice::<(String, Self)>(&bytes).ok())
            .filter(|(stamp, interpreter)| *stamp == interpreter.stamp(path));
        let interpreter = match cached {
            Some((_, interpreter)) => interpreter,
            None => {
                let interpreter = probe(path)?;
                if let Err(error) = store(&cache, &(interpreter.stamp(path), &interpreter)) {
                    tracing::debug!("cannot write '{}': {error}", cache.display());
                }
                interpreter
            }
        };
        ensure!(
            interpreter.implementation == "CPython" && interpreter.version >= MIN_VERSION,
            "it is {} {}, and takeback needs CPython 3.10 or later",
            interpreter.implementation,
            interpreter.version()
        );
        Ok(interpreter)
    }

    /// Changes when the interpreter is replaced, or a package is added or removed.
    fn stamp(&self, path: &Path) -> String {
        let paths =
            [path, &self.executable].into_iter().chain(self.site_folders.iter().map(|p| &**p));
        let change = |file: fs::Metadata| (file.ino(), file.ctime(), file.ctime_nsec());
        digest(&paths.map(|path| fs::metadata(path).ok().map(change)).collect::<Vec<_>>())
    }
}

fn probe(path: &Path) -> anyhow::Result<Interpreter> {
    // Not -I, which Python 2 lacks. From the root folder, no file of a workspace can be imported.
    let output = Command::new(path)
        .args(["-E", "-s", "-B", "-c", PROBE])
        .current_dir("/")
        .stdin(Stdio::null())
        .output()
        .context("it cannot be run")?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let description = printed.lines().last().and_then(|line| serde_json::from_str(line).ok());
    description.with_context(|| {
        let stderr = String::from_utf8_lossy(&output.stderr);
        match stderr.lines().rfind(|line| !line.trim().is_empty()) {
            Some(line) => format!("it is not a working Python interpreter ({:.200})", line.trim()),
            None => "it is not a Python interpreter".to_owned(),
        }
    })
}

fn store(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    let folder = path.parent().context("no parent folder")?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.persist(path)?;
    Ok(())
}
