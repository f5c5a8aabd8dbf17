//! `takeback kernel run`: one session, served to Jupyter until it is shut down.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use takeback_notebook::kernel::{Connection, Engine, serve};
use tokio::signal::unix::{SignalKind, signal};

use crate::app::{App, Surroundings};
use crate::jupyter::engine::SessionEngine;
use crate::options::Options;

#[derive(Args)]
#[group(skip)]
#[command(mut_args = super::flags::hide_if_about_tools)]
pub(crate) struct Arguments {
    /// The file in which Jupyter gives the ports and the key.
    #[arg(long, value_name = "FILE")]
    connection_file: PathBuf,
    #[command(flatten)]
    options: Options,
}

pub(super) async fn run(
    Arguments { connection_file, mut options }: Arguments,
) -> anyhow::Result<()> {
    let (mut interrupts, mut ends) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let connection = Connection::read(&connection_file)?;
    // Jupyter starts a kernel in its notebook's folder.
    let folder = std::env::current_dir().context("the notebook's folder is gone")?;
    let is_withheld = options.workspace.is_none() && home_within(&folder).is_some();
    options.workspace = options.workspace.or((!is_withheld).then_some(folder));
    let connection_file = connection_file.canonicalize()?;
    let workspace = options.workspace.as_ref().and_then(|folder| folder.canonicalize().ok());
    let hidden = workspace.iter().flat_map(|folder| secrets_in(folder, &connection_file)).collect();
    // That folder may be large, and every kernel would keep a copy of it.
    options.file_history.get_or_insert(0);
    options.preload.push("takeback_jupyter.payloads".into());
    let app = App::new(options, Surroundings { hidden, ..Surroundings::default() })?;
    let sessions = app.new_registry();
    sessions.warm_up();
    let engine = SessionEngine::new(sessions.session("", Arc::new(|_| {}))?, is_withheld);
    let pass_on_interrupts = async {
        while interrupts.recv().await.is_some() {
            engine.interrupt();
        }
    };
    tokio::select! {
        served = serve(&connection, &engine) => served?,
        () = pass_on_interrupts => {}
        () = jupyter_has_gone() => {}
        _ = ends.recv() => {}
    }
    app.save_and_close(&[sessions]).await;
    Ok(())
}

/// A home folder's hidden paths hold keys and start-up scripts. Programs replace them, which takes
/// their covers away, so it is shared only where `--workspace` names it.
fn home_within(folder: &Path) -> Option<PathBuf> {
    std::env::home_dir()?.canonicalize().ok().filter(|home| home.starts_with(folder))
}

/// Beside the connection file lie the other kernels' keys and the server's token.
fn secrets_in(workspace: &Path, connection_file: &Path) -> Vec<PathBuf> {
    let home = home_within(workspace);
    let in_home = home.into_iter().filter_map(|home| home.read_dir().ok()).flatten().flatten();
    let in_home = in_home.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut secrets: Vec<_> =
        in_home.map(|entry| entry.path()).filter(|path| !path.is_symlink()).collect();
    let runtime =
        connection_file.parent().filter(|folder| *folder != workspace).unwrap_or(connection_file);
    if runtime.starts_with(workspace) && !secrets.iter().any(|secret| runtime.starts_with(secret)) {
        secrets.push(runtime.to_owned());
    }
    secrets
}

/// A server that is killed has no chance to shut its kernels down.
async fn jupyter_has_gone() {
    let parent = std::os::unix::process::parent_id();
    let is_managed = std::env::var_os("JPY_PARENT_PID").is_some();
    while !is_managed || std::os::unix::process::parent_id() == parent {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
