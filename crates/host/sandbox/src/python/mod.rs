//! The Python that local sandboxes run, in three layers. The first that has a package wins:
//!
//! 1. the sandbox's own layer, which `pip install` writes to;
//! 2. takeback's environment, shared and read-only, with IPython and the `--with` packages;
//! 3. the packages of the interpreter that `--python` names, if there is one.

mod install;
mod interpreter;
mod venv;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

pub(crate) use self::install::Installer;
use self::interpreter::Interpreter;
use crate::data::{self, Category, Lease};
use crate::{DataFolder, PackageIndex, Report, Settings};

/// Part of each environment's name, so that a change of layout makes new ones.
const LAYOUT_VERSION: u32 = 1;

/// takeback's environment, ready for use.
#[derive(Debug)]
pub(crate) struct Environment {
    pub interpreter: Interpreter,
    /// Whether the interpreter's own packages are used.
    inherits: bool,
    root: PathBuf,
    lease: Lease,
}

impl Environment {
    /// Finds the environment that the settings call for, or makes it. Blocks.
    pub(crate) fn prepare(
        settings: &Settings,
        data: &DataFolder,
        index: &PackageIndex,
        report: &Report,
    ) -> anyhow::Result<Self> {
        let inherits = settings.python.is_some();
        let mut interpreter = match &settings.python {
            Some(name) => Interpreter::chosen(name, data)?,
            None => Interpreter::find(data)?,
        };
        if !inherits {
            interpreter.site_folders.clear();
            interpreter.import_paths.clear();
            interpreter.distributions.clear();
            interpreter.prefix = interpreter.base_prefix.clone();
        }
        let requirements = requirements(&interpreter, &settings.packages)?;
        let name = digest(&(
            LAYOUT_VERSION,
            (&interpreter.executable, &interpreter.library_name),
            (&interpreter.site_folders, &interpreter.distributions),
            &requirements,
        ));
        let lease = data.lease(Category::Environments, &name)?;
        let (root, ready) = (lease.path().join("venv"), lease.path().join("ready"));

        if !ready.exists() {
            let building = File::open(lease.path())?;
            if building.try_lock().is_err() {
                report("Waiting for another takeback to finish the Python environment");
                building.lock()?;
            }
            if !ready.exists() {
                // Whatever is here was left by a build that failed or was killed.
                data::remove_tree(&root)?;
                venv::create(&root, &interpreter, &interpreter.present_site_folders())
                    .with_context(|| format!("cannot write '{}'", root.display()))?;
                let installer = Installer { index, variables: &BTreeMap::new(), report };
                installer.install(&root, &interpreter, &requirements)?;
                if !inherits {
                    install::compile_standard_library(&interpreter, report);
                }
                fs::write(ready, requirements.join("\n"))?;
            }
        }
        Ok(Self { interpreter, inherits, root, lease })
    }

    /// Another environment, if it is still there and lies over the same interpreter and packages.
    pub(crate) fn sibling(&self, data: &DataFolder, name: &str) -> Option<Self> {
        let is_name = name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let lease = is_name.then(|| data.lease(Category::Environments, name))?.ok()?;
        let (root, interpreter) = (lease.path().join("venv"), self.interpreter.clone());
        let base = |root: &Path| venv::base(root, &interpreter).ok();
        let fits = lease.path().join("ready").exists() && base(&root)? == base(&self.root)?;
        fits.then(|| Self { interpreter, inherits: self.inherits, root, lease })
    }

    /// Its entry in the data folder.
    pub(crate) fn folder(&self) -> &Path {
        self.lease.path()
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// Makes a sandbox's own layer, for a sandbox that sees this environment at `seen_at`.
    pub(crate) fn create_layer(&self, layer: &Path, seen_at: &Path) -> anyhow::Result<()> {
        venv::create(layer, &self.interpreter, &[venv::site_folder(seen_at, &self.interpreter)])
    }

    /// The folder with the commands of the packages that came with `--python`.
    pub(crate) fn inherited_programs(&self) -> Option<PathBuf> {
        self.inherits.then(|| self.interpreter.prefix.join("bin"))
    }

    /// What the interpreter needs of the host. A prefix is not given whole, as it may be a home
    /// folder or a project.
    pub(crate) fn host_paths(&self) -> Vec<PathBuf> {
        let interpreter = &self.interpreter;
        let mut paths = vec![interpreter.executable.clone()];
        for prefix in [&interpreter.base_prefix, &interpreter.prefix] {
            let mut parts = vec!["bin", "include", "lib", "lib64", "pyvenv.cfg"];
            if prefix.join("conda-meta").is_dir() || prefix.join("pyvenv.cfg").is_file() {
                parts.extend(["etc/fonts", "fonts", "libexec", "share", "ssl"]);
            }
            paths.extend(parts.into_iter().map(|part| prefix.join(part)));
        }
        paths.extend(interpreter.site_folders.iter().cloned());
        paths
    }

    /// Folders that the interpreter imports from, such as the sources of editable installs.
    pub(crate) fn import_paths(&self) -> &[PathBuf] {
        &self.interpreter.import_paths
    }
}

/// Makes the same layers in a container, over its interpreter's packages, or adds to them.
pub(crate) fn install_in_image(
    root: &Path,
    layer: &Path,
    packages: &[String],
    installer: &Installer,
) -> anyhow::Result<()> {
    let cache = tempfile::tempdir()?;
    let interpreter = Interpreter::find(&DataFolder::at(cache.path())?)?;
    if !root.exists() {
        venv::create(root, &interpreter, &interpreter.present_site_folders())?;
        venv::create(layer, &interpreter, &[venv::site_folder(root, &interpreter)])?;
        install::compile_standard_library(&interpreter, installer.report);
    }
    installer.install(root, &interpreter, &requirements(&interpreter, packages)?)
}

/// Looks a command up on the `PATH`. An absolute path stands for itself.
fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let runnable = |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    std::env::split_paths(&path)
        .map(|folder| folder.join(&name))
        .find(|path| path.is_absolute() && path.metadata().is_ok_and(runnable))
}

/// What the interpreter lacks, and what the operator asked for.
fn requirements(interpreter: &Interpreter, packages: &[String]) -> anyhow::Result<Vec<String>> {
    let major = |name: &str| {
        let version = interpreter.distributions.get(name)?;
        Some(version.split('.').next()?.parse::<u32>().unwrap_or(u32::MAX))
    };
    let needs = [("ipython", 8, "ipython>=8"), ("matplotlib-inline", 0, "matplotlib-inline")];
    let mut list: Vec<String> = (needs.into_iter().chain([("pip", 0, "pip")]))
        .filter(|(name, oldest, _)| major(name).is_none_or(|major| major < *oldest))
        .map(|(.., requirement)| requirement.to_owned())
        .collect();
    list.extend(checked_packages(packages)?);
    list.sort();
    list.dedup();
    Ok(list)
}

/// The operator's requirements, with the paths among them made absolute.
pub(crate) fn checked_packages(packages: &[String]) -> anyhow::Result<Vec<String>> {
    let check = |package: &str| {
        ensure!(
            !package.is_empty() && !package.starts_with('-'),
            "--with '{package}' is not a package; give a requirement such as 'pandas>=2'"
        );
        let path =
            (package.contains('/') || package.ends_with(".whl")).then(|| fs::canonicalize(package));
        Ok(match path {
            Some(Ok(path)) => path.to_string_lossy().into_owned(),
            _ => package.to_owned(),
        })
    };
    packages.iter().map(|package| check(package.trim())).collect()
}

/// Names cached things. If Rust's hash changes, they are only made again.
pub(crate) fn digest(value: &impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_interpreter_lacks_is_installed() {
        let mut interpreter = Interpreter::default();
        interpreter.distributions.insert("pip".into(), "24.0".into());
        interpreter.distributions.insert("ipython".into(), "7.34.0".into());
        let list = requirements(&interpreter, &["six".into(), " six".into()]).unwrap();
        assert_eq!(list, ["ipython>=8", "matplotlib-inline", "six"]);
    }

    #[test]
    fn an_option_is_not_a_package() {
        let error = requirements(&Interpreter::default(), &["--target=/".into()]).unwrap_err();
        assert!(error.to_string().contains("'--target=/' is not a package"));
    }
}
