//! The commands, and the way from each to its module.

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::options::Options;
use crate::policy_commands::{ApprovalsCommand, PolicyCommand};
use crate::proxy::ProxyCommand;
use crate::serve::{self, ServeOptions};
use crate::sessions_command::SessionsCommand;
use crate::{front, mcp};

/// A Python runtime for AI agents in which any cell can be taken back.
///
/// With no command, and input that is not a terminal, it acts as `takeback mcp`.
#[derive(Parser)]
#[command(name = "takeback", version, args_conflicts_with_subcommands = true, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Serve MCP over standard input and output.
    Mcp(Box<Options>),
    /// Show the main job, through a real MCP connection.
    Demo(crate::demo::Options),
    /// Print a script that completes takeback's commands and flags in a shell.
    Completions { shell: clap_complete::Shell },
    /// Use takeback as a Jupyter kernel.
    #[command(subcommand)]
    Kernel(crate::kernel_command::Command),
    /// Show what works on this machine, and the fix for what does not.
    Doctor(Box<Options>),
    /// Build the image for `--sandbox docker`.
    Build(crate::images::BuildOptions),
    /// Remove the containers, pods, images and folders that ended servers have left. Your own files go only if a flag asks for that.
    Cleanup(crate::cleanup::Options),
    /// Serve MCP over HTTP, to many callers.
    Serve(Box<ServeOptions>),
    /// Put a policy in front of another MCP server.
    Proxy(Box<ProxyCommand>),
    /// List, show or delete saved sessions.
    Sessions(SessionsCommand),
    /// Check a policy file.
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// List, approve or deny the calls that wait for a person.
    Approvals(ApprovalsCommand),
}

pub(crate) fn run() -> anyhow::Result<ExitCode> {
    let Cli { command, options } = Cli::parse();
    let command = match command {
        Some(command) => command,
        None if std::io::stdin().is_terminal() => {
            println!("{}", Cli::command().render_help().ansi().to_string().trim_end());
            return Ok(ExitCode::from(2));
        }
        None => Command::Mcp(Box::new(options)),
    };
    match command {
        Command::Completions { shell } => {
            // Straight to a closed pipe, the generator would panic.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "takeback", &mut script);
            println!("{}", String::from_utf8_lossy(&script).trim_end());
        }
        Command::Demo(options) => {
            // A wrong flag ends here with its usage, and not in a server that fails to start.
            Cli::parse_from(["takeback".into(), "mcp".into()].iter().chain(&options.flags));
            on_one_thread(crate::demo::run(options))?;
        }
        Command::Kernel(command) => {
            on_one_thread(crate::kernel_command::run(command, Cli::command()))?
        }
        Command::Doctor(options) => return on_one_thread(crate::doctor::run(*options)),
        Command::Build(options) => crate::images::build(options)?,
        Command::Cleanup(options) => on_one_thread(crate::cleanup::run(options))?,
        Command::Mcp(options) => return on_one_thread(serve_stdio(*options)),
        Command::Serve(options) => serve::run(*options)?,
        Command::Proxy(command) => return on_one_thread(command.run()),
        Command::Sessions(command) => on_one_thread(command.run())?,
        Command::Policy(command) => return command.run(),
        Command::Approvals(command) => return command.run(),
    }
    Ok(ExitCode::SUCCESS)
}

async fn serve_stdio(options: Options) -> anyhow::Result<ExitCode> {
    let id = front::step_behind();
    if id.is_none()
        && let Some(code) = front::run(&options.saves).await?
    {
        return Ok(code);
    }
    mcp::serve_stdio(options, id).await.map(|()| ExitCode::SUCCESS)
}

/// One thread answers soonest, as no call has to wake another.
fn on_one_thread<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A read of standard input may be blocked for ever.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    result
}
