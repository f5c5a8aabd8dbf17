//! Lets a stdio server finish its save, however its client ends it.
//!
//! Clients kill their server, or its whole process group, sooner than a large save can be written.
//! So the process that the client starts only stands in front. The server is its child, in a
//! session of its own and with the same standard streams, and stops once the front lets go of a
//! lock: when it is signalled, or when it is killed.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::Context;
use takeback_session::Storage;
use takeback_store::Servers;

use crate::options::SaveOptions;
use crate::signals::StopSignals;

/// Tells the child that it is the server, and its id.
const VARIABLE: &str = "TAKEBACK_BEHIND_FRONT";

/// Returns this server's id, if it has a front.
pub(crate) fn step_behind() -> Option<String> {
    let id = std::env::var(VARIABLE).ok()?;
    let _ = rustix::process::setsid();
    Some(id)
}

/// Runs the server as a child. None if it had better run in this process: there is nothing to save,
/// or no store to save to.
pub(crate) async fn run(options: &SaveOptions) -> anyhow::Result<Option<ExitCode>> {
    let id = Storage::new_server_id();
    let store = options.saves_at_stop().then(|| options.store.open().ok()).flatten();
    let Some(serving) = store.and_then(|store| store.servers().serving(&id).ok()) else {
        return Ok(None);
    };
    let mut signals = StopSignals::new()?;
    let mut server = tokio::process::Command::new(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .env(VARIABLE, id)
        .spawn()
        .context("cannot run takeback's own program")?;
    tokio::select! {
        _ = server.wait() => {}
        () = signals.next() => {}
    }
    drop(serving);
    let status = server.wait().await?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(Some(ExitCode::from(code.unwrap_or(1) as u8)))
}

/// Returns once the front has been told to stop, or has gone. Without one, it never does.
pub(crate) async fn has_let_go(front: Option<(Servers, String)>) {
    let Some((servers, id)) = front else { return std::future::pending().await };
    let (sender, receiver) = tokio::sync::oneshot::channel();
    // Not one of Tokio's threads, which would delay the exit.
    std::thread::spawn(move || {
        servers.wait_while_serving(&id);
        sender.send(())
    });
    let _ = receiver.await;
}
