//! `takeback kernel`.

mod flags;
mod install;
mod run;

use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Register takeback as a Jupyter kernel, which keeps the Python and sandbox flags given here.
    Install(Box<install::Arguments>),
    /// Be that kernel. Jupyter runs this itself.
    Run(Box<run::Arguments>),
}

/// `cli` is the whole command line's definition.
pub(crate) async fn run(command: Command, cli: clap::Command) -> anyhow::Result<()> {
    let given = flags::given(cli)?;
    match command {
        Command::Install(arguments) => install::install(&arguments, &given),
        Command::Run(arguments) => run::run(*arguments).await,
    }
}
