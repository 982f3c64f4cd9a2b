//! The audit log's lines for each verdict, and at the level `debug` for each pod event.

use compact_str::ToCompactString;

use crate::{
    cache::Delta,
    model::{Pod, SPARK_APP_LABEL, State, shorten},
    work::{Kind, Snapshot},
};

/// The log's queue counts lines, so a pod must not be able to make one long.
const MAX_FIELD_BYTES: usize = 1024;

pub fn pod_event(cluster: &str, delta: &Delta<Pod>, task: &Snapshot) {
    let pod = delta.object();
    let event = match delta {
        Delta::Added(_) => "add",
        Delta::Changed(_) => "update",
        Delta::Deleted(_) | Delta::Vanished(_) => "delete",
    };
    tracing::debug!(
        target: "audit",
        event,
        cluster,
        namespace = &*task.namespace,
        pod = &*task.name,
        uid = &*task.uid,
        key = &*shorten(&task.key, MAX_FIELD_BYTES),
        phase = pod.stored_phase().as_str(),
        containers = &*shorten(&container_states(pod), MAX_FIELD_BYTES),
        application_id = pod.meta.labels.get(SPARK_APP_LABEL),
        state = task.state.label(),
        error = failure(task),
        "pod"
    );
}

fn failure(task: &Snapshot) -> Option<String> {
    if !task.state.is_unsuccessful() {
        return None;
    }
    let task = task.task_without_labels();
    task.state().is_failure(task.fault()).then(|| cause(&task.reason, &task.message))
}

fn cause(reason: &str, message: &str) -> String {
    shorten(&format!("{reason}: {message}"), MAX_FIELD_BYTES).into_owned()
}

/// A verdict has a line of its own, since it can come between its pod's events or after the last.
pub fn verdict(cluster: &str, snapshot: &Snapshot) {
    match snapshot.kind {
        Kind::Task => task_verdict(cluster, snapshot),
        Kind::Job => job_verdict(cluster, snapshot),
    }
}

fn task_verdict(cluster: &str, task: &Snapshot) {
    tracing::info!(
        target: "audit",
        cluster,
        namespace = &*task.namespace,
        pod = &*task.name,
        uid = &*task.uid,
        key = &*shorten(&task.key, MAX_FIELD_BYTES),
        state = task.state.label(),
        error = failure(task),
        "verdict"
    );
}

fn job_verdict(cluster: &str, job: &Snapshot) {
    let job = job.job_without_labels();
    tracing::info!(
        target: "audit",
        cluster,
        namespace = job.namespace,
        job = job.name,
        uid = job.uid,
        state = job.state().label(),
        error = job.state().is_failure(job.fault()).then(|| cause(&job.reason, &job.message)),
        "job"
    );
}

/// Such as `worker=terminated(0) istio-proxy=running`.
fn container_states(pod: &Pod) -> String {
    let mut text = String::with_capacity(96);
    for container in &pod.containers {
        let (separator, name) = (if text.is_empty() { "" } else { " " }, &container.name);
        text.extend([separator, name, "="]);
        match &container.state {
            State::Unreported => text.push_str("unreported"),
            State::Waiting { reason, .. } => text.extend(["waiting(", reason, ")"]),
            State::Running { .. } => text.push_str("running"),
            State::Terminated(exit) => text.extend(["terminated(", &exit.code.to_compact_string(), ")"]),
        }
    }
    text
}
