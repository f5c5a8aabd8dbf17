//! Which files on the host a tool may read or write, and streaming to and from them.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use takeback_shared::paths::resolve;
use takeback_shared::replace::{self, Opened};
use takeback_shared::set_aside::Batch;

#[derive(Clone)]
pub(crate) struct HostFiles {
    allowed: Vec<PathBuf>,
    /// Set if the home folder is allowed by default, and so without its hidden paths.
    home: Option<PathBuf>,
    hidden: Vec<PathBuf>,
    read_only: Vec<PathBuf>,
    /// Takes the copies of the files that are replaced. No cell sees it.
    set_aside: PathBuf,
}

/// A file that takes its target's place when it is finished, and vanishes if it is not.
pub(crate) struct Replacement {
    new: replace::Replacement,
    shown: PathBuf,
    real: PathBuf,
    set_aside: PathBuf,
    /// The target's path in the workspace, if its copy is for cells to read.
    in_workspace: Option<PathBuf>,
}

pub(crate) struct Written {
    pub path: PathBuf,
    /// The copy of the file that was replaced, if that differed.
    pub set_aside: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Upload,
    Download,
}

impl HostFiles {
    pub(crate) fn new(
        named: &[PathBuf],
        is_personal: bool,
        hidden: Vec<PathBuf>,
        read_only: Vec<PathBuf>,
        set_aside: PathBuf,
    ) -> anyhow::Result<Self> {
        let check = |folder: &PathBuf| {
            let cannot = || format!("cannot use '{}' as --allowed-dir", folder.display());
            let resolved =
                expand(folder).and_then(|folder| folder.canonicalize()).with_context(cannot)?;
            ensure!(resolved.is_dir(), "{}: it is not a folder", cannot());
            Ok(resolved)
        };
        let mut allowed = named.iter().map(check).collect::<anyhow::Result<Vec<_>>>()?;
        let mut home = None;
        if is_personal && allowed.is_empty() {
            // A service account's home may be the root, which is not what "home" promises.
            home = std::env::home_dir()
                .and_then(|home| home.canonicalize().ok())
                .filter(|home| home.parent().is_some());
            let temporary = [std::env::temp_dir(), "/tmp".into()]
                .into_iter()
                .filter_map(|folder| folder.canonicalize().ok());
            allowed = home.iter().cloned().chain(temporary).collect();
            allowed.dedup();
        }
        let resolved = |paths: Vec<PathBuf>| {
            paths.iter().filter_map(|path| resolve(&expand(path).ok()?).ok()).collect()
        };
        Ok(Self {
            allowed,
            home,
            hidden: resolved(hidden),
            read_only: resolved(read_only),
            set_aside,
        })
    }

    /// The same protected paths, with this resolved folder as the only one allowed.
    pub(crate) fn only_within(&self, folder: &Path) -> Self {
        Self { allowed: vec![folder.to_owned()], home: None, ..self.clone() }
    }

    pub(crate) fn open(&self, path: &str) -> anyhow::Result<File> {
        let resolved = self.resolve(path, Direction::Upload)?;
        let describe = |error: std::io::Error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => anyhow!("File not found: {path}"),
            _ => anyhow!("Cannot read {path}: {error}"),
        };
        ensure!(fs::metadata(&resolved).map_err(describe)?.is_file(), "Not a file: {path}");
        let opened = Opened::new(&resolved).map_err(describe)?;
        ensure!(opened.file.metadata()?.is_file(), "Not a file: {path}");
        // An allowed folder may be the workspace, where a cell can swap a path for a symlink.
        self.judge(&opened.real_path()?, path, Direction::Upload)?;
        Ok(opened.file)
    }

    /// Says whether [`Self::replace`] would be allowed, and makes nothing.
    pub(crate) fn check_target(&self, path: &str) -> anyhow::Result<PathBuf> {
        let resolved = self.resolve(path, Direction::Download)?;
        ensure!(
            !path.ends_with('/') && (!resolved.exists() || resolved.is_file()),
            "Not a file: {path}"
        );
        Ok(resolved)
    }

    /// Whether `resolved` is in a part of `workspace` that tools and cells may not change.
    pub(crate) fn protects(&self, workspace: &Path, resolved: &Path) -> bool {
        let mut protected = self.hidden.iter().chain(&self.read_only);
        protected.any(|part| part.starts_with(workspace) && resolved.starts_with(part))
    }

    /// Makes the parent folders too.
    pub(crate) fn replace(&self, path: &str) -> anyhow::Result<Replacement> {
        let shown = self.check_target(path)?;
        let (Some(parent), Some(name)) = (shown.parent(), shown.file_name()) else {
            bail!("Not a file: {path}")
        };
        let cannot = || format!("Cannot write {path}");
        let folder =
            fs::create_dir_all(parent).and_then(|()| Opened::new(parent)).with_context(cannot)?;
        let real = folder.real_path()?.join(name);
        self.judge(&real, path, Direction::Download)?;
        let new =
            replace::Replacement::new(folder, name, ".takeback-download-").with_context(cannot)?;
        Ok(Replacement { new, shown, real, set_aside: self.set_aside.clone(), in_workspace: None })
    }

    fn resolve(&self, path: &str, direction: Direction) -> anyhow::Result<PathBuf> {
        let resolved = expand(Path::new(path)).and_then(|path| resolve(&path));
        let resolved = resolved.with_context(|| format!("Cannot use the path '{path}'"))?;
        self.judge(&resolved, path, direction)?;
        Ok(resolved)
    }

    fn judge(&self, resolved: &Path, given: &str, direction: Direction) -> anyhow::Result<()> {
        let within =
            |folders: &[PathBuf]| folders.iter().any(|folder| resolved.starts_with(folder));
        let in_home = self.home.as_ref().and_then(|home| resolved.strip_prefix(home).ok());
        let reason = if within(&self.hidden)
            || (direction == Direction::Download && within(&self.read_only))
        {
            "It belongs to takeback or its operator.".to_owned()
        } else if in_home
            .is_some_and(|rest| rest.iter().any(|part| part.as_encoded_bytes().starts_with(b".")))
        {
            "Hidden paths in the home folder need --allowed-dir.".to_owned()
        } else if within(&self.allowed) {
            return Ok(());
        } else {
            let allowed: Vec<_> =
                self.allowed.iter().map(|folder| folder.display().to_string()).collect();
            format!(
                "Allowed: {}. The operator adds folders with --allowed-dir.",
                takeback_wire::list(&allowed, ", ")
            )
        };
        let direction = if direction == Direction::Upload { "upload" } else { "download" };
        bail!("Path '{given}' is not within allowed directories for {direction}. {reason}")
    }
}

impl Replacement {
    /// If the target lies in `workspace`, its copy goes to `set_aside`, which cells can read.
    pub(crate) fn share_copy(&mut self, workspace: &Path, set_aside: PathBuf) {
        if let Ok(workspace) = workspace.canonicalize()
            && let Ok(name) = self.real.strip_prefix(workspace)
        {
            (self.in_workspace, self.set_aside) = (Some(name.to_owned()), set_aside);
        }
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        let written = self.new.file().write_all(bytes);
        written
            .with_context(|| format!("Cannot write {}, so it is as it was", self.shown.display()))
    }

    /// Sets the old file aside, and then takes its place.
    pub(crate) async fn finish(self) -> anyhow::Result<Written> {
        let cannot = format!("Cannot write {}, so it is as it was", self.shown.display());
        let finish = move || {
            let set_aside = self.set_old_aside().context("it could not be set aside")?;
            self.new.finish()?;
            anyhow::Ok(Written { path: self.shown, set_aside })
        };
        tokio::task::spawn_blocking(finish).await?.context(cannot)
    }

    fn set_old_aside(&self) -> io::Result<Option<PathBuf>> {
        let Some(mut old) = self.new.displaced()? else { return Ok(None) };
        let found = old.metadata()?;
        let (name, mode) = match &self.in_workspace {
            // In a container, cells may read it as another user.
            Some(name) => (name.clone(), found.mode() | 0o044),
            None => (self.shown.iter().skip(1).collect(), found.mode()),
        };
        let mut batch = Batch::new(&self.set_aside)?;
        batch.add_file(&name, mode, found.modified().ok(), |copy| io::copy(&mut old, copy))?;
        Ok(Some(batch.finish()?.join(name)))
    }
}

pub(crate) fn expand(path: &Path) -> std::io::Result<PathBuf> {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Ok(home.join(rest)),
        _ => std::path::absolute(path),
    }
}
