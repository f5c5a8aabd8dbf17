//! The flags of `--sandbox kubernetes`, and the back end that they describe.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use takeback_sandbox::{Cluster, Kubernetes, PodSettings, Settings};

use crate::units::size;

/// The server's own memory says nothing about a node's.
pub(crate) const DEFAULT_MEMORY: u64 = 2 << 30;

#[derive(Args, Clone)]
pub(crate) struct KubernetesOptions {
    /// The namespace of the sandboxes' pods. Default: the kubeconfig's, or the server's own.
    #[arg(long, value_name = "NAME", help_heading = "Kubernetes", value_parser = object_name)]
    kubernetes_namespace: Option<String>,
    /// The RuntimeClass of each pod, such as gvisor or kata.
    #[arg(long, value_name = "NAME", help_heading = "Kubernetes", value_parser = object_name)]
    kubernetes_runtime_class: Option<String>,
    /// The most processor cores that a pod may use.
    #[arg(long, value_name = "CORES", default_value = "2", help_heading = "Kubernetes", value_parser = cores)]
    kubernetes_cpus: f64,
    /// The most disk that a pod may fill. Past it, Kubernetes evicts the pod.
    #[arg(long, value_name = "SIZE", default_value = "10G", help_heading = "Kubernetes", value_parser = disk_size)]
    kubernetes_disk: u64,
    /// Part of a Pod in YAML or JSON, merged into each pod: node selectors, volumes, pull secrets.
    #[arg(long, value_name = "FILE", help_heading = "Kubernetes")]
    kubernetes_pod_patch: Option<PathBuf>,
}

pub(crate) fn cluster(flags: &KubernetesOptions) -> anyhow::Result<Cluster> {
    Cluster::find(flags.kubernetes_namespace.as_deref())
}

pub(crate) fn backend(
    cluster: Cluster,
    flags: &KubernetesOptions,
    image: Option<String>,
    settings: Settings,
) -> anyhow::Result<Kubernetes> {
    let patch = flags.kubernetes_pod_patch.as_deref().map(PodSettings::read_patch).transpose()?;
    let pod_settings = PodSettings {
        image: image.context(
            "--sandbox kubernetes needs --container-tag: an image made by `takeback build`, \
             where the cluster can pull it",
        )?,
        runtime_class: flags.kubernetes_runtime_class.clone(),
        cpus: flags.kubernetes_cpus,
        disk: flags.kubernetes_disk,
        patch: patch.unwrap_or_else(|| serde_json::json!({})),
    };
    Ok(Kubernetes::new(cluster, settings, pod_settings))
}

pub(crate) fn object_name(text: &str) -> Result<String, String> {
    let is_allowed = |each: char| matches!(each, 'a'..='z' | '0'..='9' | '-' | '.');
    if text.starts_with(char::is_alphanumeric) && text.chars().all(is_allowed) {
        return Ok(text.to_owned());
    }
    Err("expected a name of lower-case letters, digits and hyphens".to_owned())
}

fn cores(text: &str) -> Result<f64, String> {
    let (number, unit) = text.strip_suffix('m').map_or((text, 1.0), |number| (number, 1000.0));
    match number.parse::<f64>().map(|number| number / unit) {
        Ok(cores) if (0.01..=10_000.0).contains(&cores) => Ok(cores),
        _ => Err("expected a number of cores, such as 2, 0.5 or 500m".to_owned()),
    }
}

fn disk_size(text: &str) -> Result<u64, String> {
    match size(text)? {
        bytes if bytes < 16 << 20 => Err("a pod needs at least 16M. Give a unit, as in 10G".into()),
        bytes => Ok(bytes),
    }
}
