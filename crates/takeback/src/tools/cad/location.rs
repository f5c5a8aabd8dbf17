//! A path given to a CAD tool: in the workspace if it is relative or under `/app`, else on the host.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use anyhow::ensure;
use serde::Deserialize;
use takeback_sandbox::GUEST_WORKSPACE;
use takeback_wire::size;
use tokio::io::AsyncReadExt;

use crate::host_files::Written;
use crate::tools::Call;

pub(super) enum Location {
    /// Relative to the workspace.
    Workspace(String),
    Host(String),
}

/// The arguments by which CAD tools name files.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Paths {
    path: String,
    filename: String,
    save_to: String,
}

impl Location {
    pub(super) async fn of(call: &Call, path: &str) -> anyhow::Result<Self> {
        ensure!(!path.trim().is_empty(), "The path is empty. Give a file name, such as part.step.");
        Ok(Self::classify(path, call.session.host_workspace().await?.as_deref()))
    }

    /// A file to write. The first of `extensions` is added, unless the path ends in one of them.
    /// A host path is refused now, rather than after long work.
    pub(super) async fn target(
        call: &Call,
        path: &str,
        extensions: &[&str],
    ) -> anyhow::Result<Self> {
        let usual = extensions[0];
        ensure!(
            !path.trim().is_empty() && !path.ends_with('/'),
            "'{path}' is not a file name. Give one, such as part.{usual}."
        );
        let lowercase = path.to_ascii_lowercase();
        let has = extensions.iter().any(|extension| lowercase.ends_with(&format!(".{extension}")));
        let path = if has { path.to_owned() } else { format!("{path}.{usual}") };
        let target = Self::of(call, &path).await?;
        if let Self::Host(path) = &target {
            call.host.files.check_target(path)?;
        }
        Ok(target)
    }

    /// Replaces the file whole or not at all, and returns a path that the person can open. If it
    /// sets an old file aside, it adds a note that says where.
    pub(super) async fn write(
        &self,
        call: &Call,
        bytes: &[u8],
        notes: &mut Vec<String>,
    ) -> anyhow::Result<String> {
        let Written { path, set_aside } = match self {
            Self::Workspace(path) => {
                let set_aside = call.session.upload(path, bytes).await?.set_aside;
                let root = call.session.host_workspace().await?.unwrap_or(GUEST_WORKSPACE.into());
                Written { path: root.join(path).components().collect(), set_aside }
            }
            Self::Host(path) => {
                let mut file = call.host.files.replace(path)?;
                file.write(bytes)?;
                file.finish().await?
            }
        };
        notes.extend(set_aside.as_deref().map(takeback_session::set_aside_note));
        Ok(path.display().to_string())
    }

    pub(super) async fn read(&self, call: &Call, max_bytes: u64) -> anyhow::Result<Vec<u8>> {
        match self {
            Self::Workspace(path) => {
                let download = call.session.download(path, 0, Some(max_bytes)).await?;
                check_size(path, download.info.size, max_bytes)?;
                Ok(download.into_bytes().await?)
            }
            Self::Host(path) => {
                let file = call.host.files.open(path)?;
                check_size(path, file.metadata()?.len(), max_bytes)?;
                let mut bytes = Vec::new();
                tokio::fs::File::from_std(file).take(max_bytes).read_to_end(&mut bytes).await?;
                Ok(bytes)
            }
        }
    }

    /// The file's path in the workspace. A host file is copied there, and stays for `script`.
    pub(super) async fn bring_in(&self, call: &Call, max_bytes: u64) -> anyhow::Result<String> {
        match self {
            Self::Workspace(path) => {
                check_size(path, call.session.file_info(path).await?.size, max_bytes)?;
                Ok(path.clone())
            }
            Self::Host(path) => {
                let file = call.host.files.open(path)?;
                let metadata = file.metadata()?;
                check_size(path, metadata.len(), max_bytes)?;
                let mut version = DefaultHasher::new();
                (path, metadata.len(), metadata.modified().ok()).hash(&mut version);
                let name = Path::new(path).file_name().unwrap_or_default().display();
                let copy = format!(".takeback/imports/{:08x}/{name}", version.finish() as u32);
                call.session.upload(&copy, tokio::fs::File::from_std(file).take(max_bytes)).await?;
                Ok(copy)
            }
        }
    }

    /// Replies name the workspace by its host path, so that path is understood too.
    fn classify(path: &str, host_workspace: Option<&Path>) -> Self {
        let given = Path::new(path);
        let mut roots = host_workspace.into_iter().chain([Path::new(GUEST_WORKSPACE)]);
        match roots.find_map(|root| given.strip_prefix(root).ok()) {
            Some(rest) => Self::Workspace(rest.display().to_string()),
            None if given.is_absolute() || given.starts_with("~") => Self::Host(path.to_owned()),
            None => Self::Workspace(path.to_owned()),
        }
    }
}

/// Refuses a host path that the call could not use, before anyone is asked to approve it.
pub(super) fn check_paths(call: &Call, paths: &Paths) -> anyhow::Result<()> {
    // The session's workspace is not known yet, but it lies in one of these folders.
    let is_on_host = |path: &str| {
        let mut folders = call.host.writable_by_cells.iter();
        folders.all(|folder| matches!(Location::classify(path, Some(folder)), Location::Host(_)))
    };
    if is_on_host(&paths.path) {
        call.host.files.open(&paths.path)?;
    }
    for target in [&paths.filename, &paths.save_to] {
        // With its extension added, the name of a folder is that of a file beside it.
        if is_on_host(target) && !crate::host_files::expand(target.as_ref())?.is_dir() {
            call.host.files.check_target(target)?;
        }
    }
    Ok(())
}

fn check_size(path: &str, bytes: u64, max_bytes: u64) -> anyhow::Result<()> {
    ensure!(
        bytes <= max_bytes,
        "{path} is {}, over the limit of {}.",
        size(bytes),
        size(max_bytes)
    );
    Ok(())
}
