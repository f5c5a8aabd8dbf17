//! Finds the notebook that a path names: on a Jupyter server, on the host or in the sandbox.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use takeback_notebook::live::{Address, RemoteKernel, Room, Server};
use takeback_notebook::{Document, HostFile, NotebookFile, Store};

use super::Flags;
use super::runner::Runner;
use super::sandbox_file::SandboxFile;
use crate::tools::Call;

const DEFAULT_NAME: &str = "notebook.ipynb";

pub(super) fn server_address(flags: &Flags) -> anyhow::Result<Option<Address>> {
    let token = std::env::var("JUPYTER_TOKEN").ok();
    Ok(flags.jupyter_url.as_ref().map(|url| Address::parse(url, token.as_deref())).transpose()?)
}

/// Opens the notebook that a tool asks for or, with no path, the one that the flags name.
pub(super) async fn open(call: &Call, path: Option<&str>) -> anyhow::Result<(Document, Runner)> {
    path.map(check_name).transpose()?;
    let flags = &call.host.notebook;
    if let Some(address) = server_address(flags)? {
        let in_url = address.notebook.clone();
        let path = path.or(flags.notebook.as_deref()).or(in_url.as_deref()).unwrap_or(DEFAULT_NAME);
        let server = Server::connect(address).await?;
        let room = Room::open(server.clone(), path).await?;
        let kernel = RemoteKernel::new(server, room.path());
        return Ok((Document::Live(room), Runner::remote(kernel)));
    }
    let store = match (path, &flags.notebook) {
        (Some(path), _) => asked_by_tool(call, &expand(path)).await?,
        (None, Some(path)) => {
            let file = on_host(call, &expand(path))?;
            let workspace = call.host.workspace.as_deref();
            if let Some(inside) = workspace.and_then(|root| file.resolved().strip_prefix(root).ok())
            {
                call.session.exempt_file(&inside.to_string_lossy()).await?;
            }
            Box::new(file)
        }
        (None, None) => in_workspace(call, DEFAULT_NAME.as_ref()).await?,
    };
    Ok((Document::File(NotebookFile::open(store).await?), Runner::Session))
}

/// Refuses what [`open`] would, as far as that is known without a sandbox or a server.
pub(super) fn check(call: &Call, path: &str) -> anyhow::Result<()> {
    check_name(path)?;
    let path = expand(path);
    let may_be_workspace = path.is_relative()
        || path.starts_with("/app")
        || call.host.writable_by_cells.iter().any(|folder| path.starts_with(folder));
    if call.host.notebook.jupyter_url.is_none() && !may_be_workspace {
        in_allowed_folder(call, &path)?;
    }
    Ok(())
}

fn check_name(path: &str) -> anyhow::Result<()> {
    let is_notebook = path.to_ascii_lowercase().ends_with(".ipynb");
    ensure!(is_notebook, "A notebook's name must end in .ipynb, and '{path:.200}' does not.");
    Ok(())
}

/// A relative path is in `/app`. Any other must be in a folder that transfers may use.
async fn asked_by_tool(call: &Call, path: &Path) -> anyhow::Result<Box<dyn Store>> {
    if path.is_relative() {
        return in_workspace(call, path).await;
    }
    let workspace = call.session.host_workspace().await?;
    let mut roots = workspace.as_deref().into_iter().chain([Path::new("/app")]);
    if let Some(relative) = roots.find_map(|root| path.strip_prefix(root).ok()) {
        return in_workspace(call, relative).await;
    }
    Ok(Box::new(in_allowed_folder(call, path)?))
}

fn in_allowed_folder(call: &Call, path: &Path) -> anyhow::Result<HostFile> {
    let file = on_host(call, path)?;
    let operators =
        call.host.notebook.notebook.as_deref().and_then(|path| on_host(call, &expand(path)).ok());
    if operators.is_none_or(|operators| operators.resolved() != file.resolved()) {
        call.host.files.check_target(file.path()).context("This notebook cannot be opened")?;
    }
    Ok(file)
}

async fn in_workspace(call: &Call, path: &Path) -> anyhow::Result<Box<dyn Store>> {
    let mut relative = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => relative.push(name),
            Component::ParentDir => {
                ensure!(relative.pop(), "The path '{}' leaves /app.", path.display())
            }
            _ => {}
        }
    }
    call.session.exempt_file(&relative.to_string_lossy()).await?;
    let Some(workspace) = call.session.host_workspace().await? else {
        return Ok(Box::new(SandboxFile::new(call.session.clone(), &relative)));
    };
    let workspace = workspace.canonicalize().context("The workspace is gone")?;
    let file = HostFile::new(&workspace.join(&relative), std::slice::from_ref(&workspace))?;
    let is_protected = call.host.files.protects(&workspace, file.resolved());
    ensure!(!is_protected, "The path '{}' belongs to takeback or its operator.", path.display());
    Ok(Box::new(file))
}

fn on_host(call: &Call, path: &Path) -> anyhow::Result<HostFile> {
    Ok(HostFile::new(path, &call.host.writable_by_cells)?)
}

/// An MCP client's settings are not read by a shell, so `~` arrives as it was typed.
fn expand(path: &str) -> PathBuf {
    let in_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| path.into())
}
