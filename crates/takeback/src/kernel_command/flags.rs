//! A kernel has no tools, so it takes only some of the flags that a server does.

use anyhow::bail;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};

const ABOUT_TOOLS: [&str; 12] = [
    "allow-all-imports",
    "allowed-dir",
    "audit-arguments",
    "audit-log",
    "exec-timeout",
    "jupyter-url",
    "library",
    "max-sessions",
    "notebook",
    "policy",
    "state-dir",
    "toolsets",
];

pub(super) fn hide_if_about_tools(flag: Arg) -> Arg {
    let is_about_tools = flag.get_long().is_some_and(|long| ABOUT_TOOLS.contains(&long));
    if is_about_tools { flag.hide(true) } else { flag }
}

/// What this `takeback kernel` command was given. A policy must not seem to be in force.
pub(super) fn given(mut command: Command) -> anyhow::Result<ArgMatches> {
    let mut matches = command.get_matches_mut();
    let mut command = &command;
    while let Some((name, inner)) = matches.remove_subcommand() {
        (command, matches) = (command.find_subcommand(name).unwrap_or(command), inner);
    }
    for flag in command.get_arguments().filter(|flag| is_given(flag, &matches)) {
        if let Some(long) = flag.get_long().filter(|long| ABOUT_TOOLS.contains(long)) {
            bail!(
                "--{long} is about tools, and a Jupyter kernel has none; give it to `takeback mcp`"
            );
        }
    }
    Ok(matches)
}

pub(super) fn is_given(flag: &Arg, matches: &ArgMatches) -> bool {
    matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
}
