//! `takeback cleanup`, and `takeback serve --keep-workspaces`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use takeback_sandbox::{Cluster, DataFolder, Docker};

use crate::options::StoreOption;
use crate::units::duration;

#[derive(Args)]
pub(crate) struct Options {
    /// Also remove the default workspaces that no server has used for this long, such as 12h or 30d, with all their files.
    #[arg(long, value_name = "AGE", value_parser = duration)]
    workspaces: Option<Duration>,
    /// Also remove the copies of replaced files that were set aside this long ago. 0 removes all.
    #[arg(long, value_name = "AGE", value_parser = duration)]
    set_aside: Option<Duration>,
    /// Also remove this namespace's ended pods. Without it, no cluster is asked anything.
    #[arg(long, value_name = "NAME", value_parser = crate::kubernetes::object_name)]
    kubernetes_namespace: Option<String>,
    #[command(flatten)]
    store: StoreOption,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<()> {
    let pods = match options.kubernetes_namespace {
        Some(namespace) => Cluster::find(Some(&namespace))?.clean_up().await?,
        None => Vec::new(),
    };
    let data = DataFolder::open()?;
    let mut removed = Docker::clean_up(&data).unwrap_or_else(|error| {
        eprintln!("Docker was left alone: {error}");
        Vec::new()
    });
    if let Err(error) = options.store.open().and_then(|store| Ok(store.collect()?)) {
        eprintln!("Saved sessions were left alone: {error:#}");
    }
    let folders = remove_folders(&data, options.workspaces, options.set_aside);
    removed.extend(folders.iter().map(|path| path.display().to_string()));
    removed.extend(pods.iter().map(|name| format!("pod/{name}")));
    if removed.is_empty() {
        println!("Nothing was left over.");
    }
    for name in removed {
        println!("Removed {name}");
    }
    Ok(())
}

/// From now on, removes default workspaces and set-aside copies once they reach `age`.
pub(crate) fn keep_workspaces_for(age: Duration) -> anyhow::Result<()> {
    let data = DataFolder::open()?;
    std::thread::Builder::new().name("cleanup".into()).spawn(move || {
        loop {
            for path in remove_folders(&data, Some(age), Some(age)) {
                tracing::info!("Removed {}", path.display());
            }
            std::thread::sleep((age / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600)));
        }
    })?;
    Ok(())
}

fn remove_folders(
    data: &DataFolder,
    workspaces: Option<Duration>,
    set_aside: Option<Duration>,
) -> Vec<PathBuf> {
    let workspaces = workspaces.map(|age| data.remove_workspaces(age));
    let copies = set_aside.map(|age| data.remove_set_aside(age));
    workspaces.into_iter().chain(copies).flatten().chain(data.sweep()).collect()
}
