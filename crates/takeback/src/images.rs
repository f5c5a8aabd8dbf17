//! `takeback build`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use takeback_sandbox::{DEFAULT_BASE, DEFAULT_TAG, Report};

#[derive(Args)]
pub(crate) struct BuildOptions {
    /// The name of the new image.
    #[arg(long, short, value_name = "NAME[:TAG]", default_value = DEFAULT_TAG)]
    tag: String,
    /// The image to start from. It must have CPython 3.10 or later, on glibc.
    #[arg(long, value_name = "IMAGE", default_value = DEFAULT_BASE)]
    base: String,
    /// A file of requirements to install, one to a line.
    #[arg(long, short, value_name = "FILE")]
    dependencies: Option<PathBuf>,
}

pub(crate) fn build(BuildOptions { tag, base, dependencies }: BuildOptions) -> anyhow::Result<()> {
    let packages = dependencies.as_deref().map(takeback_sandbox::read_dependencies).transpose()?;
    let report: Report = Arc::new(|line| eprintln!("{line}"));
    takeback_sandbox::build_image(&tag, &base, &packages.unwrap_or_default(), &report)?;
    println!("Built '{tag}'. Use it with: takeback mcp --container-tag {tag}");
    Ok(())
}
