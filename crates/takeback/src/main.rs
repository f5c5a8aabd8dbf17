//! takeback: a Python runtime for AI agents in which any cell can be taken back.

// Unlike the standard ones, these do not panic when the reader of a pipe has gone.
#[macro_use(print, println, eprintln)]
extern crate anstream;

mod app;
mod cleanup;
mod cli;
mod code;
mod demo;
mod dispatcher;
mod doctor;
mod front;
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
mod sessions_command;
mod signals;
mod tools;
mod units;

use std::process::ExitCode;

fn main() -> ExitCode {
    // These run inside the sandbox, and must start before any thread does.
    #[cfg(target_os = "linux")]
    if let Some(result) = takeback_supervisor::run_command().or_else(takeback_sandbox::run_command)
    {
        return report(result.map(|()| ExitCode::SUCCESS));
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
