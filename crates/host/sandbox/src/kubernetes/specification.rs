//! The pod that a sandbox runs in.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use takeback_wire::attach::{RESIDENCY, Residency, SOCKET};
use takeback_wire::plan::{self, Plan, Task, Walls};

use super::pod::CONTAINER;
use crate::{Address, GUEST_WORKSPACE, HardLimits, guest};

pub(super) const ALL_SANDBOXES: &str =
    "app.kubernetes.io/name=takeback,app.kubernetes.io/component=sandbox";
pub(super) const HANDLE: &str = "takeback/session";
/// What a server shows the supervisor. The pod is told only its digest.
pub(super) const KEY: &str = "takeback/key";

const OWNER: &str = "takeback/owner";
const USER: u32 = 60999;

/// What the operator chose for every pod.
#[derive(Clone, Debug)]
pub struct PodSettings {
    pub image: String,
    pub runtime_class: Option<String>,
    pub cpus: f64,
    /// In bytes, for the workspace, temporary files and installed packages together.
    pub disk: u64,
    /// Part of a Pod, merged into takeback's own.
    pub patch: Value,
}

impl PodSettings {
    /// Reads YAML or JSON.
    pub fn read_patch(file: &Path) -> anyhow::Result<Value> {
        let cannot = || format!("cannot read '{}'", file.display());
        let text = takeback_shared::text::read(file).with_context(cannot)?;
        let yaml = serde_saphyr::options! { strict_booleans: true };
        let patch: Value = (serde_json::from_str(&text)
            .or_else(|_| serde_saphyr::from_str_with_options(&text, yaml)))
        .with_context(cannot)?;
        let is_part = |(key, value): (&String, &Value)| match key.as_str() {
            "metadata" | "spec" => value.is_object(),
            key => ["apiVersion", "kind"].contains(&key),
        };
        ensure!(
            patch.as_object().is_some_and(|fields| fields.iter().all(is_part)),
            "'{}' must hold part of a Pod, under `metadata:` and `spec:`",
            file.display()
        );
        Ok(patch)
    }
}

/// The API server lets only one pod have a name, so replicas that race still share one sandbox.
pub(super) fn name(address: &Address) -> String {
    format!("takeback-{:.24}", digest(&json!([address.owner, address.handle]).to_string()))
}

pub(super) fn owned_by(owner: &str) -> String {
    format!("{ALL_SANDBOXES},{OWNER}={:.32}", digest(owner))
}

/// Without an `idle` time, the sandbox ends with its first connection.
pub(super) fn pod(
    address: &Address,
    key: &str,
    idle: Option<Duration>,
    limits: HardLimits,
    pod_settings: &PodSettings,
) -> Value {
    let plan = Plan {
        walls: Walls::Container,
        program: guest::PROGRAM.into(),
        workspace: GUEST_WORKSPACE.into(),
    };
    let residency = Residency { socket: SOCKET.into(), key_digest: digest(key), idle };
    let container = json!({
        "name": CONTAINER,
        "image": pod_settings.image,
        "command": [guest::PROGRAM, "enter-sandbox"],
        "env": [
            {"name": plan::VARIABLE, "value": json!(Task::Start(plan)).to_string()},
            {"name": RESIDENCY, "value": json!(residency).to_string()},
        ],
        "resources": {
            "requests": {
                "cpu": pod_settings.cpus.min(0.1).to_string(),
                // A quarter of --memory.
                "memory": (limits.shared_memory / 2).to_string(),
                // Left out, it would default to the limit, and few pods would fit on a node.
                "ephemeral-storage": (pod_settings.disk / 10).to_string(),
            },
            "limits": {
                "cpu": pod_settings.cpus.to_string(),
                "memory": limits.memory.to_string(),
                "ephemeral-storage": pod_settings.disk.to_string(),
            },
        },
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "workspace", "mountPath": GUEST_WORKSPACE},
            {"name": "set-aside", "mountPath": guest::POD_SET_ASIDE},
            {"name": "temporary", "mountPath": "/tmp"},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
    });
    let shared_memory = json!({"medium": "Memory", "sizeLimit": limits.shared_memory.to_string()});
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "spec": {
            "containers": [container],
            "runtimeClassName": pod_settings.runtime_class,
            // A second container would have the first one's name but not its state.
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "hostname": "takeback",
            // Names are resolved by the server's proxy. With no resolver here, a look-up that
            // goes round it fails at once, where the NetworkPolicy would leave it hanging.
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER,
                "runAsGroup": USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "volumes": [
                {"name": "workspace", "emptyDir": {}},
                {"name": "set-aside", "emptyDir": {}},
                {"name": "temporary", "emptyDir": {}},
                {"name": "shared-memory", "emptyDir": shared_memory},
            ],
        },
    });
    merge(&mut pod, &pod_settings.patch);
    // Last, since sandboxes are found, and fenced in, by these.
    let selector = owned_by(&address.owner);
    let labels = selector.split(',').filter_map(|label| label.split_once('='));
    let metadata = json!({
        "name": name(address),
        "labels": Value::from_iter(labels),
        "annotations": {"takeback/grant": address.owner, HANDLE: address.handle, KEY: key},
    });
    merge(&mut pod, &json!({"metadata": metadata}));
    pod
}

/// Maps merge by key, and lists of named things by name. Anything else is replaced.
fn merge(target: &mut Value, patch: &Value) {
    let are_named = |list: &[Value]| list.iter().all(|each| each["name"].is_string());
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                match value {
                    Value::Null => drop(target.shift_remove(key)),
                    value => merge(target.entry(key).or_insert(Value::Null), value),
                }
            }
        }
        (Value::Array(target), Value::Array(patch)) if are_named(target) && are_named(patch) => {
            for item in patch {
                match target.iter_mut().find(|each| each["name"] == item["name"]) {
                    Some(namesake) => merge(namesake, item),
                    None => target.push(item.clone()),
                }
            }
        }
        (target, patch) => *target = patch.clone(),
    }
}

fn digest(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(owner: &str, handle: &str) -> Address {
        Address { owner: owner.into(), handle: handle.into() }
    }

    fn patched(patch: Value) -> Value {
        let pod_settings =
            PodSettings { image: "image".into(), runtime_class: None, cpus: 2.0, disk: 100, patch };
        pod(
            &address("ann", "default"),
            "the key",
            None,
            HardLimits::above(1 << 30, 64),
            &pod_settings,
        )
    }

    /// A change here would cut every running session off from the next release.
    #[test]
    fn a_name_depends_on_the_owner_and_the_handle_alone() {
        assert_eq!(name(&address("ann", "default")), "takeback-4471d2ca9cf7bf5096c5b1f2");
        assert_ne!(name(&address("an", "ndefault")), name(&address("ann", "default")));
    }

    #[test]
    fn the_key_is_nowhere_that_a_container_sees() {
        let pod = patched(json!({}));
        assert_eq!(pod["metadata"]["annotations"][KEY], "the key");
        assert!(!pod["spec"].to_string().contains("the key"));
    }

    #[test]
    fn a_patch_adds_to_the_container_but_cannot_rename_the_pod() {
        let container =
            json!({"name": "sandbox", "resources": {"limits": {"cpu": null, "gpu": 1}}});
        let pod = patched(json!({
            "metadata": {"name": "other", "labels": {"team": "a", "takeback/owner": "b"}},
            "spec": {"containers": [container]},
        }));
        let container = &pod["spec"]["containers"][0];
        assert_eq!(container["image"], "image");
        assert_eq!(container["resources"]["limits"].get("cpu"), None);
        assert_eq!(container["resources"]["limits"]["gpu"], 1);
        assert_eq!(pod["metadata"]["name"], name(&address("ann", "default")));
        assert_eq!(pod["metadata"]["labels"]["team"], "a");
        assert_ne!(pod["metadata"]["labels"][OWNER], "b");
    }
}
