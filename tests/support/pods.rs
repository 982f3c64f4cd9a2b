//! Pod manifests, and statuses as a kubelet would write them.

use serde_json::{Value, json};

/// A task with one container, `worker`, that runs `script`. It has no memory limit, and must get none.
pub fn task(namespace: &str, name: &str, script: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"restartPolicy": "Never", "terminationGracePeriodSeconds": 5, "containers": [container("worker", script)]},
    })
}

/// A task for a node with no kubelet.
pub fn task_on(node: &str, namespace: &str, name: &str) -> Value {
    merged(task(namespace, name, "true"), json!({"spec": {"nodeName": node}}))
}

pub fn container(name: &str, script: &str) -> Value {
    let image = std::env::var("PODHERD_TEST_IMAGE").unwrap_or_else(|_| "podherd.test/busybox:1".into());
    json!({"name": name, "image": image, "imagePullPolicy": "Never", "command": ["sh", "-c", script]})
}

/// Runs until SIGTERM, then exits 0, as well-behaved programs do.
pub const UNTIL_TERM: &str = "trap 'exit 0' TERM; sleep 600 & wait";

/// `base` with `extra` laid over it. Objects merge, and arrays are joined.
pub fn merged(base: Value, extra: Value) -> Value {
    match (base, extra) {
        (Value::Object(mut base), Value::Object(extra)) => {
            for (key, value) in extra {
                let old = base.remove(&key).unwrap_or_default();
                base.insert(key, merged(old, value));
            }
            base.into()
        }
        (Value::Array(base), Value::Array(extra)) => [base, extra].concat().into(),
        (_, extra) => extra,
    }
}

pub fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

pub fn running() -> Value {
    json!({"running": {"startedAt": now()}})
}

pub fn exited(code: i32) -> Value {
    let reason = if code == 0 { "Completed" } else { "Error" };
    json!({"terminated": {"exitCode": code, "reason": reason, "startedAt": now(), "finishedAt": now()}})
}

/// A status with these containers' states. The pod is Ready while all of them run.
pub fn status(phase: &str, containers: &[(&str, Value)]) -> Value {
    let is_running = |state: &Value| state.get("running").is_some();
    let describe = |(name, state): &(&str, Value)| json!({"name": name, "state": state, "ready": is_running(state), "restartCount": 0, "image": "busybox", "imageID": ""});
    let ready = if containers.iter().all(|(_, state)| is_running(state)) { "True" } else { "False" };
    json!({
        "phase": phase,
        "startTime": now(),
        "conditions": [{"type": "Ready", "status": ready}],
        "containerStatuses": containers.iter().map(describe).collect::<Vec<_>>(),
    })
}
