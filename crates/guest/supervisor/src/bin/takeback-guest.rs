//! The guest alone, for a host whose own program cannot run in the sandbox.

use anyhow::Context;

fn main() -> anyhow::Result<()> {
    takeback_supervisor::run_command().context("only takeback itself runs this program")?
}
