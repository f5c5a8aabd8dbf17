//! takeback: a Python runtime for AI agents in which any cell can be taken back.

mod app;
mod cli;
mod code;
mod demo;
mod dispatcher;
mod doctor;
mod host_files;
mod images;
mod jupyter;
mod kernel_command;
mod kubernetes;
mod logging;
mod magic;
mod mcp;
mod options;
mod policy;
mod policy_commands;
mod proxy;
mod serve;
mod tools;
mod units;

use std::process::ExitCode;

fn main() -> ExitCode {
    // These run inside the sandbox, and must start before any thread does.
    #[cfg(target_os = "linux")]
    match std::env::args_os().nth(1).as_ref().and_then(|command| command.to_str()) {
        Some("enter-sandbox") => takeback_sandbox::enter(),
        Some("attach") => return report(takeback_sandbox::attach().map(|()| ExitCode::SUCCESS)),
        Some("supervisor") => {
            return report(
                takeback_supervisor::run(takeback_sandbox::proxy_listener())
                    .map(|()| ExitCode::SUCCESS)
                    .map_err(Into::into),
            );
        }
        _ => {}
    }
    logging::start();
    report(cli::run())
}

fn report(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
