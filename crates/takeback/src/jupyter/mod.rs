//! `takeback kernel`, and what it shares with the notebook toolset: a session in Jupyter's terms.

pub(crate) mod cells;
pub(crate) mod checkpoints;
mod engine;
mod flags;
mod history;
mod install;
mod run;

use clap::Subcommand;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Our name in `kernel_info_reply`, and our key in a kernel spec's or a request's metadata.
pub(crate) const IMPLEMENTATION: &str = "takeback";
/// Our one addition to the protocol. It takes `keys`, and its reply is a [`checkpoints::Rewound`].
pub(crate) const REWIND_REQUEST: &str = "takeback_rewind_request";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Register takeback as a Jupyter kernel, which keeps the Python and sandbox flags given here.
    Install(Box<install::Arguments>),
    /// Be that kernel. Jupyter runs this itself.
    Run(Box<run::Arguments>),
}

/// What the notebook toolset adds to an `execute_request` for our own kernel.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Extras {
    pub rollback: bool,
    pub step: Option<checkpoints::Step>,
}

pub(crate) async fn run(command: Command) -> anyhow::Result<()> {
    let given = flags::given()?;
    match command {
        Command::Install(arguments) => install::install(&arguments, &given),
        Command::Run(arguments) => run::run(*arguments).await,
    }
}

/// The same as ipykernel's, so that a notebook does not change when it moves between the two.
pub(crate) fn language_info(python_version: &str) -> Value {
    json!({
        "name": "python",
        "version": python_version,
        "mimetype": "text/x-python",
        "file_extension": ".py",
        "codemirror_mode": {"name": "ipython", "version": 3},
        "pygments_lexer": "ipython3",
        "nbconvert_exporter": "python",
    })
}
