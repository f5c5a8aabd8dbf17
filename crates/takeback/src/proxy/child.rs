//! A server that the proxy starts, and talks to over its standard input and output.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::client;
use super::filter::Filter;

/// Runs until the server ends, and ends with its status.
pub(super) async fn run(
    filter: Arc<Filter>,
    command: &[String],
    stop: impl Future,
) -> anyhow::Result<ExitCode> {
    let (program, arguments) =
        command.split_first().context("give the server's command after --")?;
    let ((its_input, mut input), (output, its_output)) = (io::pipe()?, io::pipe()?);
    let spawned = Command::new(program).args(arguments).stdin(its_input).stdout(its_output).spawn();
    let mut server = spawned.with_context(|| format!("cannot start the server {program}"))?;

    let requests = filter.clone();
    std::thread::spawn(move || {
        client::pump(&requests, |mut line| {
            line.push(b'\n');
            input.write_all(&line)
        })
    });
    let (finished, drained) = oneshot::channel();
    let answers = filter.clone();
    std::thread::spawn(move || {
        let mut lines = BufReader::with_capacity(1 << 16, output).split(b'\n');
        finished.send(lines.try_for_each(|line| client::deliver(&answers, &line?)))
    });

    let was_stopped = tokio::select! {
        _ = server.wait() => false,
        _ = stop => {
            if let Some(pid) = server.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                kill_process(pid, Signal::TERM)?;
            }
            if timeout(GRACE, server.wait()).await.is_err() {
                server.kill().await?;
            }
            true
        }
    };
    // A child of the server may keep its output open for ever.
    let _ = timeout(GRACE, drained).await;
    let status = server.wait().await?;
    if !was_stopped && !status.success() {
        filter.server_ended();
        tracing::warn!("The server {program} has ended, with {status}.");
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(ExitCode::from(code.unwrap_or(1) as u8))
}

const GRACE: Duration = Duration::from_secs(5);
