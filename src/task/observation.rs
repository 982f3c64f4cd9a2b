//! One look at a task's pod, and the parts of the task that merely describe what it shows.

use jiff::Timestamp;

use super::{
    fault::{EndedPod, EndingFacts},
    profile::Profile,
    roles::Roles,
    rules::{JOB_INDEX, Rules},
    template::{Sources, Unfilled},
    tracker::TaskTracker,
    verdict::{Outcome, Verdict},
};
use crate::{
    api::{self, ContainerRole, ContainerState, Task},
    cache::Cache,
    model::{Container, Event, Node, Pairs, Pod, State},
};

/// A pod and its surroundings at one moment, with the rules that apply to it.
pub struct Observation<'a> {
    pub sources: Sources<'a>,
    pub events: Vec<Event>,
    /// When the pod's node last ran out of memory. Only for a pod with an OOM kill.
    pub node_oom_times: Vec<Timestamp>,
    pub owner: OwnerView<'a>,
    pub job_labels: Option<&'a Pairs>,
    /// This is the pod's last version.
    pub is_gone: bool,
    /// The webhooks guard the pod's namespace.
    pub is_protected: bool,
    pub now: Timestamp,
    pub rules: &'a Rules,
    pub profile: &'a Profile,
    pub roles: Roles<'a>,
}

impl<'a> Observation<'a> {
    pub fn pod(&self) -> &'a Pod {
        self.sources.pod
    }

    pub fn node(&self) -> Option<&'a Node> {
        self.sources.node
    }

    /// Lets the fault table say whose fault the ending is.
    pub fn classify(&self, verdict: Verdict, ending: EndingFacts<'_>) -> Verdict {
        let pod = EndedPod { pod: self.pod(), node: self.node(), events: &self.events, profile: &self.profile.name };
        self.rules.faults.apply(verdict, &ending, &pod)
    }
}

/// What is known of a pod's owner.
#[derive(Clone, Copy)]
pub enum OwnerView<'a> {
    None,
    Job {
        /// Why it deletes its pods, if it does.
        ending: Option<&'a OwnerEnding>,
        cache: &'a Cache,
    },
    /// A job of one of Kubeflow's operators, which shows only in its other tasks and in its Events.
    Kubeflow {
        tasks: &'a TaskTracker,
        cache: &'a Cache,
    },
    /// The Spark application of an executor.
    Application {
        /// When its driver ended or began to be stopped.
        driver_ended: Option<Timestamp>,
        newest_executor: Option<Timestamp>,
    },
}

/// Why a Job deletes its pods.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnerEnding {
    pub outcome: Outcome,
    /// A deletion that began outside these times was somebody else's.
    pub since: Timestamp,
    pub until: Timestamp,
    /// It can't have deleted a pod whose containers never crashed.
    pub needs_crash: bool,
    /// The Job is suspended, for which Kueue may have a cause.
    pub is_suspension: bool,
}

/// Copies what goes on changing after the verdict.
///
/// What is no longer there, such as a deleted node or a released address, stays as last seen.
pub fn describe(task: &mut Task, seen: &Observation<'_>) {
    let pod = seen.pod();
    task.pod_phase = pod.stored_phase().as_str().into();
    task.requests = pod.requests.if_any();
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
    for convention in seen.rules.conventions_of(pod) {
        copy(task, &convention.copy_labels, &pod.meta.labels);
        copy(task, &convention.copy_annotations, &pod.meta.annotations);
        if let Some(labels) = seen.job_labels {
            copy(task, &convention.copy_job_labels, labels);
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

fn copy(task: &mut Task, names: &[String], from: &Pairs) {
    task.attributes.extend(names.iter().filter_map(|name| Some((name.clone(), from.get(name)?.into()))));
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
