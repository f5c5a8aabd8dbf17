//! `takeback build` and `takeback cleanup`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use takeback_sandbox::{Cluster, DEFAULT_BASE, DEFAULT_TAG, DataFolder, Docker, Report};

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

#[derive(Args)]
pub(crate) struct CleanupOptions {
    /// Also remove this namespace's ended pods. Without it, no cluster is asked anything.
    #[arg(long, value_name = "NAME", value_parser = crate::kubernetes::object_name)]
    kubernetes_namespace: Option<String>,
}

pub(crate) fn build(BuildOptions { tag, base, dependencies }: BuildOptions) -> anyhow::Result<()> {
    let packages = dependencies.as_deref().map(takeback_sandbox::read_dependencies).transpose()?;
    let report: Report = Arc::new(|line| eprintln!("{line}"));
    takeback_sandbox::build_image(&tag, &base, &packages.unwrap_or_default(), &report)?;
    println!("Built '{tag}'. Use it with: takeback mcp --container-tag {tag}");
    Ok(())
}

pub(crate) async fn clean_up(options: CleanupOptions) -> anyhow::Result<()> {
    let pods = match options.kubernetes_namespace {
        Some(namespace) => Cluster::find(Some(&namespace))?.clean_up().await?,
        None => Vec::new(),
    };
    let data = DataFolder::open()?;
    let mut removed = Docker::clean_up(&data).unwrap_or_else(|error| {
        eprintln!("Docker was left alone: {error}");
        Vec::new()
    });
    removed.extend(data.sweep().iter().map(|path| path.display().to_string()));
    removed.extend(pods.iter().map(|name| format!("pod/{name}")));
    if removed.is_empty() {
        println!("Nothing was left over.");
    }
    for name in removed {
        println!("Removed {name}");
    }
    Ok(())
}
