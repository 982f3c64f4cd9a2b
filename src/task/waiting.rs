//! What keeps an unfinished task from getting on.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{observation::Observation, verdict::Reason};
use crate::{
    api::ContainerRole,
    model::{Container, Event, Node, Phase, Pod, State, Text, time},
};

/// Troubles that come before any container, and show only as Events.
const SETUP_FAILURES: [&str; 6] = [
    "FailedMount",
    "FailedAttachVolume",
    "FailedMapVolume",
    "FailedCreatePodSandBox",
    "FailedPrepareDynamicResources",
    "NetworkNotReady",
];
/// No Event says that a trouble is over. The kubelet repeats a lasting one at least every 5 minutes.
const EVENT_LIFETIME: Duration = Duration::from_secs(8 * 60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    pub reason: Reason,
    pub message: String,
    pub container: Text,
    /// When it was last reported, if only Events show it.
    pub reported: Option<Timestamp>,
}

impl Waiting {
    pub fn new(reason: impl Into<Reason>, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), container: Text::default(), reported: None }
    }

    pub fn about(self, container: &Text) -> Self {
        Self { container: container.clone(), ..self }
    }

    /// When it stops counting unless it is reported again.
    pub fn expires(&self) -> Option<Timestamp> {
        self.reported.map(|reported| time::after(reported, EVENT_LIFETIME))
    }

    fn unless_expired_at(self, time: Timestamp) -> Option<Self> {
        self.expires().is_none_or(|expires| time < expires).then_some(self)
    }

    /// Whether it is known to have lasted until `time`. On a node that is silent, the pod may be doing fine.
    pub fn is_certain_at(&self, time: Timestamp) -> bool {
        !matches!(self.reason, Reason::NodeUnreachable | Reason::NodeLost)
            && self.reported.is_none_or(|reported| time <= reported)
    }
}

pub fn for_node(seen: &Observation<'_>, node_is_gone: bool) -> Option<Waiting> {
    let pod = seen.pod();
    if node_is_gone {
        return Some(Waiting::new(Reason::NodeLost, format!("the node {} is gone", pod.node)));
    }
    if seen.node().is_some_and(Node::is_unreachable) || pod.reason == "NodeLost" {
        let message =
            format!("the node {} is unreachable: it has stopped reporting, and the task may still run", pod.node);
        return Some(Waiting::new(Reason::NodeUnreachable, message));
    }
    None
}

/// What the pod waits for. Events that were old at `time` don't count.
pub fn for_pod(seen: &Observation<'_>, time: Timestamp) -> Option<Waiting> {
    let pod = seen.pod();
    if pod.node.is_empty()
        && let Some(condition) = &pod.unscheduled
        && !condition.reason.is_empty()
    {
        return Some(Waiting::new(&*condition.reason, &*condition.message));
    }
    // A sidecar's trouble does not hold up a task that has started.
    let has_started = seen.roles.mains().any(|main| main.has_run() && !main.awaits_restart_in_place());
    let concerned = seen.roles.iter().filter(|(_, role)| !has_started || *role == ContainerRole::Main);
    let waits = concerned.filter_map(|(container, _)| for_container(container, &seen.events));
    // In a restart in place, the container that has a trouble of its own is the one that holds up the rest.
    if let Some(waiting) = waits.min_by_key(|waiting| waiting.reason.as_str() == "RestartingAllContainers") {
        return Some(waiting);
    }
    // Virtual kubelets put their trouble here.
    if pod.phase == Phase::Pending && !pod.reason.is_empty() {
        return Some(Waiting::new(&*pod.reason, &*pod.message));
    }
    for_setup(seen, time)
}

fn for_container(container: &Container, events: &[Event]) -> Option<Waiting> {
    let State::Waiting { reason, message } = &container.state else { return None };
    if matches!(reason.as_str(), "" | "ContainerCreating" | "PodInitializing") {
        return None;
    }
    let reason = Reason::from(reason.as_str());
    let mut text = is_waiting(container);
    if !message.is_empty() {
        text += &format!(": {message}");
    }
    if !message.contains("ErrImagePull")
        && let Some(failure) = pull_failure(&reason, Some(&container.name), events)
    {
        text += &format!(": {failure}");
    }
    Some(Waiting::new(reason, text).about(&container.name))
}

fn is_waiting(container: &Container) -> String {
    format!("container {} is waiting", container.name)
}

/// The container that a start was held up by. Once the pod is deleted, only the message of that wait still says.
pub fn container_named_in<'a>(message: &str, pod: &'a Pod) -> Option<&'a str> {
    pod.containers.iter().find(|container| message.contains(&is_waiting(container))).map(|container| &*container.name)
}

/// Why a pull is backing off, for one container or for any. Before Kubernetes 1.32 only an Event says so.
pub fn pull_failure<'a>(reason: &Reason, container: Option<&str>, events: &'a [Event]) -> Option<&'a str> {
    if *reason != Reason::ImagePullBackOff {
        return None;
    }
    let failures = events.iter().filter(|event| {
        let is_its_own = event.container.is_empty() || container.is_none_or(|name| event.container == name);
        event.reason == "Failed" && event.message.starts_with("Failed to pull image") && is_its_own
    });
    failures.max_by_key(|event| (event.last_time, &event.meta.name)).map(|event| event.message.as_str())
}

fn for_setup(seen: &Observation<'_>, time: Timestamp) -> Option<Waiting> {
    let pod = seen.pod();
    let has_network = !pod.host_network && !pod.ips.is_empty();
    if pod.node.is_empty() || has_network || pod.containers.iter().any(Container::has_run) {
        return None;
    }
    let warnings = seen.events.iter().filter(|event| event.is_warning);
    let failures = warnings.filter(|event| SETUP_FAILURES.contains(&event.reason.as_str()));
    let event = failures.max_by_key(|event| (event.last_time, &event.meta.name))?;
    let waiting = Waiting { reported: event.last_time, ..Waiting::new(&*event.reason, &*event.message) };
    waiting.unless_expired_at(time)
}

/// What kept a container from starting at `time`, where its status no longer says.
pub fn by_events(container: &Container, events: &[Event], time: Timestamp) -> Option<Waiting> {
    let failures = events.iter().filter(|event| event.reason == "Failed" && event.container == container.name);
    let last = failures.max_by_key(|event| (event.last_time, &event.meta.name))?;
    let is_pull = ["Failed to pull", "ErrImagePull", "ImagePullBackOff"].iter().any(|it| last.message.contains(it));
    let waiting = if is_pull {
        let failure = pull_failure(&Reason::ImagePullBackOff, Some(&container.name), events);
        Waiting::new(Reason::ImagePullBackOff, failure.unwrap_or(&last.message))
    } else if last.message.contains("InvalidImageName") {
        Waiting::new("InvalidImageName", &*last.message)
    } else {
        // The Event does not say which step of the creation failed. The rules for this one cover the others' troubles.
        Waiting::new("CreateContainerConfigError", &*last.message)
    };
    Waiting { reported: last.last_time, ..waiting.about(&container.name) }.unless_expired_at(time)
}

/// As the annotations take them.
pub fn names(containers: &[&Container]) -> String {
    Vec::from_iter(containers.iter().map(|container| container.name.as_str())).join(",")
}
