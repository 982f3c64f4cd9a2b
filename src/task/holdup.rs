//! What keeps an unfinished task from getting on.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::Roles;
use crate::{
    api::{ContainerRole, Fault},
    model::{Container, Event, Node, Pod, State, Text, time},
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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holdup {
    pub reason: Text,
    pub message: String,
    pub container: Text,
    /// When it was last reported, if only Events show it.
    pub reported: Option<Timestamp>,
}

impl Holdup {
    fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), ..Self::default() }
    }

    /// When it stops counting unless it is reported again.
    pub fn expires(&self) -> Option<Timestamp> {
        self.reported.map(|reported| time::after(reported, EVENT_LIFETIME))
    }

    /// Whether it is known to have lasted until `time`. On a node that is silent, the pod may be doing fine.
    pub fn is_certain_at(&self, time: Timestamp) -> bool {
        !matches!(&*self.reason, "NodeUnreachable" | "NodeLost")
            && self.reported.is_none_or(|reported| time <= reported)
    }

    /// A scheduling gate is someone's decision to wait, not a failure.
    pub fn is_deliberate(&self) -> bool {
        self.reason == "SchedulingGated"
    }
}

pub fn of_node(pod: &Pod, node: Option<&Node>, node_is_gone: bool) -> Option<Holdup> {
    if node_is_gone {
        return Some(Holdup::new("NodeLost", format!("the node {} was deleted", pod.node)));
    }
    let unreachable = node.is_some_and(Node::is_unreachable) || pod.reason == "NodeLost";
    unreachable.then(|| {
        Holdup::new("NodeUnreachable", format!("the node {} has stopped reporting; the task may still run", pod.node))
    })
}

pub fn of_pod(pod: &Pod, roles: &Roles<'_>, events: &[&Arc<Event>], now: Timestamp) -> Option<Holdup> {
    if pod.node.is_empty() {
        return pod.unscheduled.as_ref().map(|condition| Holdup::new(&condition.reason, &*condition.message));
    }
    // A sidecar's trouble does not hold up a task that has started.
    let started = roles.mains().any(Container::has_run);
    let mut concerned = roles.iter().filter(|(_, role)| !started || *role == ContainerRole::Main);
    concerned.find_map(|(container, _)| of_container(container)).or_else(|| of_setup(pod, events, now))
}

fn of_container(container: &Container) -> Option<Holdup> {
    match &container.state {
        State::Waiting { reason, message }
            if !matches!(reason.as_str(), "" | "ContainerCreating" | "PodInitializing") =>
        {
            let separator = if message.is_empty() { "" } else { ": " };
            let message = format!("container {} is waiting{separator}{message}", container.name);
            Some(Holdup { container: container.name.clone(), ..Holdup::new(reason, message) })
        }
        _ => None,
    }
}

fn of_setup(pod: &Pod, events: &[&Arc<Event>], now: Timestamp) -> Option<Holdup> {
    if !pod.host_network && !pod.ips.is_empty() || pod.containers.iter().any(Container::has_run) {
        return None;
    }
    let failures = events.iter().filter(|event| SETUP_FAILURES.contains(&event.reason.as_str()));
    let event = failures.max_by_key(|event| (event.last_time, &event.meta.name))?;
    let holdup = Holdup { reported: event.last_time, ..Holdup::new(&event.reason, &*event.message) };
    holdup.expires().is_none_or(|expires| now < expires).then_some(holdup)
}

/// When the pod last got a step further, from which a stuck start is timed.
pub fn last_progress(pod: &Pod, roles: &Roles<'_>) -> Option<Timestamp> {
    let inits_done =
        roles.having(ContainerRole::Init).filter_map(|init| init.exit().filter(|exit| exit.code == 0)?.finished);
    [pod.meta.created, pod.scheduled_at, pod.start_time].into_iter().flatten().chain(inits_done).max()
}

/// Whose fault it is that a start was given up on.
pub fn fault_of(reason: &str, message: &str) -> Fault {
    match reason {
        "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => Fault::User,
        "CreateContainerConfigError" | "CreateContainerError" | "RunContainerError" | "CrashLoopBackOff" => Fault::User,
        "FailedMount" if message.contains("not found") => Fault::User,
        "RegistryUnavailable" => Fault::Infrastructure,
        _ if SETUP_FAILURES.contains(&reason) => Fault::Infrastructure,
        _ => Fault::Unknown,
    }
}
