//! Objects to put on the server, and patches for them.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::api_server::{START, merge};

pub const NAMESPACE: &str = "t";
pub const NODE: &str = "n1";

/// When the pods below started: 100 s before the test.
fn started() -> Timestamp {
    START - SignedDuration::from_secs(100)
}

pub trait With {
    /// This object with a JSON merge patch applied.
    fn with(self, patch: Value) -> Value;
}

impl With for Value {
    fn with(mut self, patch: Value) -> Value {
        merge(&mut self, &patch);
        self
    }
}

pub fn node(name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": name},
        "status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": START}]},
    })
}

/// A task's pod, running on `NODE`. Its key is its name.
pub fn task_pod(name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": NAMESPACE, "name": name, "creationTimestamp": started()},
        "spec": {"nodeName": NODE, "restartPolicy": "Never", "containers": [{"name": "main"}]},
        "status": {
            "phase": "Running",
            "startTime": started(),
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"name": "main", "ready": true, "state": {"running": {"startedAt": started()}}}],
        },
    })
}

/// A ReplicaSet's pod, which a drain evicts at once. It has the label `app=web`.
pub fn service_pod(name: &str) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": true});
    task_pod(name).with(json!({
        "metadata": {"labels": {"app": "web"}, "ownerReferences": [owner]},
        "spec": {"restartPolicy": "Always"},
    }))
}

/// A pod that exists, and that podherd can't decode.
pub fn undecodable_pod(name: &str) -> Value {
    task_pod(name).with(json!({"status": {"containerStatuses": "not a list"}}))
}

/// The budget `web`, over every `service_pod`.
pub fn budget(disruptions_allowed: u32) -> Value {
    json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
        "metadata": {"namespace": NAMESPACE, "name": "web", "generation": 1},
        "spec": {"selector": {"matchLabels": {"app": "web"}}},
        "status": {
            "observedGeneration": 1, "disruptionsAllowed": disruptions_allowed,
            "desiredHealthy": 1, "currentHealthy": 1 + disruptions_allowed,
        },
    })
}

/// An Event about `pod`, as `ApiServer::put` returned it. `severity` is `Normal` or `Warning`.
pub fn event(pod: &Value, severity: &str, reason: &str, at: Timestamp) -> Value {
    let pod = &pod["metadata"];
    let name = format!("{}.{reason}", pod["name"].as_str().unwrap()).to_lowercase();
    json!({
        "apiVersion": "v1", "kind": "Event",
        "metadata": {"namespace": pod["namespace"], "name": name},
        "involvedObject": {"kind": "Pod", "namespace": pod["namespace"], "name": pod["name"], "uid": pod["uid"]},
        "type": severity, "reason": reason, "message": reason, "firstTimestamp": at, "lastTimestamp": at, "count": 1,
    })
}

/// A patch: the pod's container has exited, and its phase has yet to follow.
pub fn exited(code: i32, at: Timestamp) -> Value {
    let exit = json!({"exitCode": code, "startedAt": started(), "finishedAt": at});
    json!({"status": {"containerStatuses": [{"name": "main", "state": {"terminated": exit}}]}})
}

/// A patch: the pod has succeeded.
pub fn succeeded(at: Timestamp) -> Value {
    exited(0, at).with(json!({"status": {"phase": "Succeeded"}}))
}
