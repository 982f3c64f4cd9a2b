//! The parts of a task that describe its pod and node, and that go on changing after the verdict.

use super::{observation::Observation, template::Unfilled};
use crate::{
    api::{self, ContainerRole, ContainerState, Task},
    model::{Container, Node, State},
};

pub const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// What is no longer there, such as a deleted node or a released address, stays as last seen.
pub fn describe(task: &mut Task, seen: &Observation<'_>) {
    let pod = seen.pod();
    task.pod_phase = pod.phase.as_str().into();
    task.containers = seen.roles.iter().map(|(container, role)| describe_container(container, role)).collect();
    if let Some(job) = pod.job().filter(|_| task.job_uid.is_empty()) {
        task.job_name = job.name.to_string();
        task.job_uid = job.uid.to_string();
        task.job_index = pod.meta.annotations.get(JOB_INDEX).and_then(|index| index.parse().ok());
    }
    if !pod.ips.is_empty() {
        task.pod_ips = pod.ips.iter().map(ToString::to_string).collect();
    }
    if let Some(node) = seen.node() {
        task.node = Some(describe_node(node));
    } else if task.node.is_none() && !pod.node.is_empty() {
        task.node = Some(api::Node { name: pod.node.to_string(), ..api::Node::default() });
    }
    for label in seen.rules.conventions_of(pod).flat_map(|convention| &convention.copy_labels) {
        if let Some(value) = pod.meta.labels.get(label) {
            task.attributes.insert(label.clone(), value.into());
        }
    }
    for (name, template) in &seen.profile.attributes {
        match template.render(seen.sources) {
            Ok(value) => {
                task.attributes.insert(name.clone(), value);
            }
            Err(Unfilled::Unset) => {
                task.attributes.remove(name);
            }
            Err(Unfilled::SourceGone) => {}
        }
    }
}

fn describe_node(node: &Node) -> api::Node {
    let label = |current, legacy| {
        node.meta.labels.get(current).or_else(|| node.meta.labels.get(legacy)).unwrap_or_default().into()
    };
    api::Node {
        name: node.meta.name.to_string(),
        ip: node.ipv4.to_string(),
        zone: label("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"),
        region: label("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"),
        instance_type: label("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"),
        provider_id: node.provider_id.to_string(),
    }
}

fn describe_container(container: &Container, role: ContainerRole) -> api::Container {
    let (state, reason) = match &container.state {
        State::Unreported => (ContainerState::Unspecified, ""),
        State::Waiting { reason, .. } => (ContainerState::Waiting, reason.as_str()),
        State::Running { .. } => (ContainerState::Running, ""),
        State::Terminated(exit) => (ContainerState::Terminated, exit.reason.as_str()),
    };
    api::Container {
        name: container.name.to_string(),
        role: role.into(),
        state: state.into(),
        reason: reason.into(),
        exit_code: container.exit().map(|exit| exit.code),
        restart_count: container.restart_count,
        start_time: container.started_at().map(api::timestamp),
        finish_time: container.exit().and_then(|exit| exit.finished).map(api::timestamp),
    }
}
