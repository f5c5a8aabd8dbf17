//! Where the API server is and who we are to it: a kubeconfig, or the pod's service account.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use kube::Config;
use kube::config::{ExecInteractiveMode, Kubeconfig};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Looks where `kubectl` does. Also returns every file that may hold a credential.
pub(super) fn find() -> anyhow::Result<(Config, Vec<PathBuf>)> {
    let mut files: Vec<PathBuf> = match std::env::var_os("KUBECONFIG") {
        Some(list) if !list.is_empty() => std::env::split_paths(&list).collect(),
        _ => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    files.retain(|file| file.is_file());
    if files.is_empty() {
        ensure!(
            std::env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
            "found no cluster: set KUBECONFIG to a kubeconfig file, or run in a pod"
        );
        let config = Config::incluster()
            .context("this pod has no service account token; set automountServiceAccountToken")?;
        return Ok((config, vec![SERVICE_ACCOUNT.into()]));
    }
    let config = read(&files)
        .with_context(|| format!("cannot use the kubeconfig '{}'", files[0].display()))?;
    let user = &config.auth_info;
    files.extend(user.token_file.iter().chain(&user.client_key).map(PathBuf::from));
    Ok((config, files))
}

fn read(files: &[PathBuf]) -> anyhow::Result<Config> {
    let mut merged = Kubeconfig::default();
    for file in files {
        merged = merged.merge(Kubeconfig::read_from(std::path::absolute(file)?)?)?;
    }
    ensure!(
        merged.current_context.as_ref().is_some_and(|name| !name.is_empty()),
        "it has no current context; run `kubectl config use-context`"
    );
    let clusters = merged.clusters.iter().filter_map(|named| named.cluster.as_ref());
    let proxies: Vec<_> = clusters.filter_map(|cluster| cluster.proxy_url.clone()).collect();
    let mut config = Config::try_from(merged)?;
    let server = &config.cluster_url;
    ensure!(server.scheme().is_some(), "the server '{server}' is not an https:// address");
    // Like kubectl, and unlike kube, keep HTTPS_PROXY away from a cluster on this machine.
    if matches!(server.host(), Some("127.0.0.1" | "localhost" | "[::1]")) {
        config.proxy_url.take_if(|proxy| !proxies.iter().any(|named| *proxy == **named));
    }
    // A plugin would otherwise read our standard input, which may be the MCP stream.
    if let Some(plugin) = &mut config.auth_info.exec {
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    Ok(config)
}
