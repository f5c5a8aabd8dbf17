//! Which files on the host a tool may read or write, and streaming to and from them.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use takeback_shared::paths::resolve;
use takeback_shared::set_aside::{Batch, same_bytes};
use tempfile::NamedTempFile;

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
    file: NamedTempFile,
    target: PathBuf,
    shown: PathBuf,
    set_aside: PathBuf,
    _folder: File,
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
        let file = open_without_waiting(&resolved).map_err(describe)?;
        ensure!(file.metadata()?.is_file(), "Not a file: {path}");
        self.judge(&real_path(&file, &resolved), path, Direction::Upload)?;
        Ok(file)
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
        let folder = fs::create_dir_all(parent)
            .and_then(|()| open_without_waiting(parent))
            .with_context(cannot)?;
        self.judge(&real_path(&folder, parent).join(name), path, Direction::Download)?;
        let through = through(&folder, parent);
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        // Its own error names a path under /proc.
        let file = builder.prefix(".takeback-download-").tempfile_in(&through);
        let file = file.map_err(|error| io::Error::from(error.kind())).with_context(cannot)?;
        if let Ok(old) = fs::metadata(&shown) {
            file.as_file().set_permissions(old.permissions()).with_context(cannot)?;
        }
        let (target, set_aside) = (through.join(name), self.set_aside.clone());
        Ok(Replacement { file, target, shown, set_aside, _folder: folder })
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
    pub(crate) fn write(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        let written = self.file.as_file().write_all(bytes);
        written
            .with_context(|| format!("Cannot write {}, so it is as it was", self.shown.display()))
    }

    /// Sets the old file aside, and then takes its place.
    pub(crate) async fn finish(self) -> anyhow::Result<Written> {
        let cannot = format!("Cannot write {}, so it is as it was", self.shown.display());
        let finish = move || {
            let set_aside = self.set_old_aside().context("it could not be set aside")?;
            self.file.persist(&self.target).map_err(|failure| failure.error)?;
            // Until here, the target's path leads through this descriptor.
            drop(self._folder);
            anyhow::Ok(Written { path: self.shown, set_aside })
        };
        tokio::task::spawn_blocking(finish).await?.context(cannot)
    }

    fn set_old_aside(&self) -> io::Result<Option<PathBuf>> {
        let mut old = match open_without_waiting(&self.target) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            old => old?,
        };
        let mut new = self.file.as_file();
        // After a loss of power, the name must lead to one whole file or the other.
        new.sync_data()?;
        new.rewind()?;
        if same_bytes(&old, new)? {
            return Ok(None);
        }
        old.rewind()?;
        let (name, found) = (self.shown.iter().skip(1).collect::<PathBuf>(), old.metadata()?);
        let mut batch = Batch::new(&self.set_aside)?;
        batch.add_file(&name, found.mode(), found.modified().ok(), |copy| {
            io::copy(&mut old, copy)
        })?;
        Ok(Some(batch.finish()?.join(name)))
    }
}

pub(crate) fn expand(path: &Path) -> std::io::Result<PathBuf> {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Ok(home.join(rest)),
        _ => std::path::absolute(path),
    }
}

/// An allowed folder may be the workspace, where a cell can swap a path for a symlink or a pipe
/// after it was judged. These three work on what was really opened.
fn open_without_waiting(path: &Path) -> std::io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(
        &mut options,
        (rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::NOFOLLOW).bits() as i32,
    );
    options.read(true).open(path)
}

fn real_path(file: &File, opened_as: &Path) -> PathBuf {
    fs::read_link(through(file, opened_as)).unwrap_or_else(|_| opened_as.to_owned())
}

fn through(file: &File, opened_as: &Path) -> PathBuf {
    match cfg!(target_os = "linux") {
        true => format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)).into(),
        false => opened_as.to_owned(),
    }
}
