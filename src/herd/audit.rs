//! The audit log's line for each pod event.

use std::fmt::Write;

use crate::{
    api::TaskState,
    cache::Delta,
    model::{Pod, SPARK_APP_LABEL, State},
    task::Snapshot,
};

pub fn pod_event(cluster: &str, delta: &Delta<Pod>, task: &Snapshot) {
    let pod = delta.object();
    let event = match delta {
        Delta::Added(_) => "add",
        Delta::Changed(_) => "update",
        Delta::Deleted(_) | Delta::Vanished(_) => "delete",
    };
    tracing::info!(
        target: "audit",
        event,
        cluster,
        namespace = &*task.namespace,
        pod = &*task.pod_name,
        uid = &*task.uid,
        key = &*task.key,
        phase = pod.phase.as_str(),
        containers = container_states(pod),
        application_id = pod.meta.labels.get(SPARK_APP_LABEL),
        state = task.state.label(),
        error = (task.state > TaskState::Succeeded).then(|| task.task()).map(|task| format!("{}: {}", task.reason, task.message)),
        "pod"
    );
}

/// Such as `worker=terminated(0) istio-proxy=running`.
fn container_states(pod: &Pod) -> String {
    let mut text = String::with_capacity(96);
    for container in &pod.containers {
        let (separator, name) = (if text.is_empty() { "" } else { " " }, &container.name);
        // Writing to a string can't fail.
        let _ = match &container.state {
            State::Unreported => write!(text, "{separator}{name}=unreported"),
            State::Waiting { reason, .. } => write!(text, "{separator}{name}=waiting({reason})"),
            State::Running { .. } => write!(text, "{separator}{name}=running"),
            State::Terminated(exit) => write!(text, "{separator}{name}=terminated({})", exit.code),
        };
    }
    text
}
