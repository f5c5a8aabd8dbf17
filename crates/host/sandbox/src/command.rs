//! Runs slow host programs, such as installers.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::Report;

const LINES_IN_ERROR: usize = 12;
/// pip may list every version of a package on one line.
const LINE_CHARACTERS: usize = 400;
/// How pip's lines start when all is going well.
const PROGRESS: [&str; 4] = ["Collecting ", "Downloading ", "Using cached ", "━"];

/// Runs a command to its end and reports each line it prints. A failure quotes the last ones.
pub(crate) fn run_reporting(mut command: Command, report: &Report) -> anyhow::Result<()> {
    let name = command.get_program().to_string_lossy().into_owned();
    let (reader, writer) = std::io::pipe()?;
    command.stdout(writer.try_clone()?).stderr(writer);
    #[cfg(target_os = "linux")]
    end_with_this_thread(&mut command);
    let mut child = command.spawn().with_context(|| format!("cannot run '{name}'"))?;
    // The command holds the pipe's writing ends.
    drop(command);

    let mut last = VecDeque::new();
    for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        if line.is_empty() {
            continue;
        }
        report(&line);
        if !PROGRESS.iter().any(|start| line.starts_with(start)) {
            if last.len() == LINES_IN_ERROR {
                last.pop_front();
            }
            last.push_back(match line.char_indices().nth(LINE_CHARACTERS) {
                Some((end, _)) => format!("{}...", &line[..end]),
                None => line,
            });
        }
    }
    let status = child.wait()?;
    ensure!(status.success(), "{}\n({status})", Vec::from(last).join("\n"));
    Ok(())
}

/// Runs blocking work on a thread that, unlike Tokio's, never delays the server's exit.
pub(crate) async fn detached<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    receiver.await.context("a background thread panicked")?
}

/// The thread that starts the command waits for it, so only the server's end sends this signal.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn end_with_this_thread(command: &mut Command) {
    use std::os::unix::process::CommandExt;

    use rustix::process::{Signal, set_parent_process_death_signal};

    // SAFETY: the standard library has no safe way to set this. The hook makes one system call,
    // and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_failure_quotes_its_cause_without_the_progress() {
        let mut command = Command::new("sh");
        command.args(["-c", "echo Collecting a; printf 'ERROR: %0999d\\n' 7; exit 3"]);
        let report: Report = Arc::new(|_| {});
        let error = run_reporting(command, &report).unwrap_err().to_string();
        assert_eq!(error, format!("ERROR: {}...\n(exit status: 3)", "0".repeat(393)));
    }
}
