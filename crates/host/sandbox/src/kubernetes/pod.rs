//! A pod as the API server reports it, and what that means for its sandbox.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

pub(super) const CONTAINER: &str = "sandbox";

/// How long a pod may wait for a node and an image.
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(600);

/// Reasons for a container's waiting that no wait is likely to cure.
const FATAL_REASONS: [&str; 6] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
];

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Pod {
    metadata: Value,
    #[serde(default)]
    status: Value,
}

/// Each with a reason for a person to read.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum State {
    Starting(String),
    Running,
    Over(String),
}

impl Pod {
    pub(super) fn name(&self) -> &str {
        text(&self.metadata["name"])
    }

    pub(super) fn uid(&self) -> &str {
        text(&self.metadata["uid"])
    }

    pub(super) fn version(&self) -> &str {
        text(&self.metadata["resourceVersion"])
    }

    pub(super) fn annotation(&self, name: &str) -> &str {
        text(&self.metadata["annotations"][name])
    }

    pub(super) fn state(&self) -> State {
        let mut containers = self.status["containerStatuses"].as_array().into_iter().flatten();
        let ours = containers.find(|each| each["name"] == CONTAINER);
        let container = ours.map_or(&Value::Null, |ours| &ours["state"]);
        let (waiting, ended) = (&container["waiting"], &container["terminated"]);
        let mut conditions = self.status["conditions"].as_array().into_iter().flatten();
        if !self.metadata["deletionTimestamp"].is_null() {
            State::Over("it was deleted".to_owned())
        } else if ended.is_object() && self.status["reason"].is_null() {
            State::Over(explain(ended))
        } else if ["Succeeded", "Failed"].contains(&text(&self.status["phase"])) {
            State::Over(explain(&self.status))
        } else if container["running"].is_object() {
            State::Running
        } else if FATAL_REASONS.contains(&text(&waiting["reason"])) {
            State::Over(explain(waiting))
        } else if waiting.is_object() {
            State::Starting(explain(waiting))
        } else {
            let unmet = conditions.find(|condition| condition["status"] == "False");
            State::Starting(unmet.map_or_else(|| "Pending".to_owned(), explain))
        }
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.state(), State::Over(_))
    }

    /// Whether no server can have any more use for it.
    pub(super) fn is_left_over(&self, now: Timestamp) -> bool {
        let created = text(&self.metadata["creationTimestamp"]).parse().unwrap_or(now);
        match self.state() {
            State::Starting(_) => {
                now.duration_since(created).as_secs_f64() > START_TIMEOUT.as_secs_f64()
            }
            State::Running => false,
            State::Over(_) => true,
        }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn explain(status: &Value) -> String {
    match (text(&status["reason"]), text(&status["message"]).trim()) {
        (reason, "") => reason.to_owned(),
        (reason, message) => format!("{reason}: {message:.1000}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(status: Value) -> Pod {
        Pod { metadata: json!({"creationTimestamp": "2030-01-01T00:00:00Z"}), status }
    }

    fn container(state: Value) -> Pod {
        pod(json!({"containerStatuses": [{"name": "sandbox", "state": state}]}))
    }

    #[test]
    fn a_pod_without_a_node_says_why() {
        let condition = json!({"status": "False", "reason": "Unschedulable", "message": "no room"});
        let state = pod(json!({"phase": "Pending", "conditions": [condition]})).state();
        assert_eq!(state, State::Starting("Unschedulable: no room".into()));
    }

    #[test]
    fn a_missing_image_and_an_eviction_are_the_end() {
        assert!(container(json!({"waiting": {"reason": "ErrImagePull"}})).is_over());
        assert!(!container(json!({"waiting": {"reason": "ContainerCreating"}})).is_over());
        let state = pod(json!({"phase": "Failed", "reason": "Evicted"})).state();
        assert_eq!(state, State::Over("Evicted".into()));
    }

    #[test]
    fn only_ended_and_stuck_pods_are_left_over() {
        let [soon, late] = ["2030-01-01T00:09:00Z", "2030-01-01T00:11:00Z"];
        let [soon, late] = [soon, late].map(|time| time.parse().unwrap());
        assert!(!pod(Value::Null).is_left_over(soon));
        assert!(pod(Value::Null).is_left_over(late));
        assert!(!container(json!({"running": {}})).is_left_over(late));
        assert!(container(json!({"terminated": {"reason": "Completed"}})).is_left_over(soon));
    }
}
