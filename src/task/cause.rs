//! Outside causes: everything that can end a task other than its own containers.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Mark, holdup, verdict::Outcome};
use crate::{
    api::Fault,
    model::{Condition, Container, Event, Phase, Pod, time},
};

/// How long after the last container's exit the kubelet may get round to reporting a stop.
const REPORT_LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub origin: Origin,
    pub outcome: Outcome,
    /// The earliest that it can have reached the containers. `None` where nothing says.
    pub began: Option<Timestamp>,
}

/// Each origin gives a task at most one cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The pod's status, which shows the cause only once the containers have stopped.
    Status,
    /// An Event, which comes on a watch of its own.
    Event,
    Deletion,
    NodeGone,
}

pub fn from_status(pod: &Pod) -> Option<Cause> {
    let stamp = |reason: &str| pod.disruption.as_deref().filter(|it| it.reason == reason && pod.phase.is_terminal());
    let by_kubelet = stamp("TerminationByKubelet");
    let message = by_kubelet.filter(|_| pod.message.is_empty()).map_or(&pod.message, |it| &it.message);
    let stop_began = stop_began(pod, by_kubelet.and_then(|it| it.since));
    let killed = |reason: &str, what: &str| (Outcome::killed(reason, Fault::Infrastructure, what, message), stop_began);

    let (outcome, began) = match pod.reason.as_str() {
        _ if was_rejected(pod) => {
            let reason = if pod.reason.is_empty() { "Rejected" } else { &pod.reason };
            (Outcome::failed(reason, Fault::Infrastructure, "the kubelet refused the pod", message), None)
        }
        "DeadlineExceeded" => {
            let limit = pod.active_deadline.map(|limit| format!(" of {}", time::friendly(limit))).unwrap_or_default();
            let what = format!("the pod ran past its activeDeadlineSeconds{limit}");
            let deadline = pod.start_time.zip(pod.active_deadline).map(|(start, limit)| time::after(start, limit));
            (Outcome::failed("DeadlineExceeded", Fault::User, &what, ""), deadline)
        }
        "Evicted" => (eviction_by_kubelet(message), stop_began),
        "Terminated" | "Shutdown" | "NodeShutdown" => killed("NodeShutdown", "the node shut down"),
        "Preempting" => killed("Preempted", "the kubelet made room for a critical pod"),
        "NodeLost" if pod.phase.is_terminal() => (node_lost(pod), None),
        _ if by_kubelet.is_none() => (node_lost(pod), stamp("DeletionByPodGC")?.since),
        _ if message.contains("shutdown") || message.contains("shutting down") => {
            killed("NodeShutdown", "the node shut down")
        }
        _ if message.contains("preempted") => killed("Preempted", "the kubelet made room for a critical pod"),
        _ => (eviction_by_kubelet(message), stop_began),
    };
    Some(Cause { origin: Origin::Status, outcome, began })
}

/// The kubelet reports a stop after the containers have exited, which may have taken the grace period.
fn stop_began(pod: &Pod, reported: Option<Timestamp>) -> Option<Timestamp> {
    let last_exit = pod.containers.iter().filter_map(|container| container.exit()?.finished).max();
    let its_exit =
        last_exit.filter(|exit| reported.is_none_or(|reported| time::between(*exit, reported) <= REPORT_LAG));
    its_exit.into_iter().chain(reported).min().map(|stopped| time::before(stopped, pod.grace_period))
}

fn was_rejected(pod: &Pod) -> bool {
    // Older kubelets have no prefix: there, a reason on a pod that never ran is all there is.
    let has_other_meaning = ["", "DeadlineExceeded", "Evicted", "Terminated", "Shutdown", "Preempting", "NodeLost"];
    let unprefixed =
        !has_other_meaning.contains(&pod.reason.as_str()) && !pod.containers.iter().any(Container::has_run);
    pod.phase == Phase::Failed && (pod.message.starts_with("Pod was rejected") || unprefixed)
}

fn is_about_own_storage(message: &str) -> bool {
    [
        "Usage of EmptyDir volume",
        "Pod ephemeral local storage usage exceeds",
        "exceeded its local ephemeral storage limit",
    ]
    .iter()
    .any(|phrase| message.contains(phrase))
}

fn eviction_by_kubelet(message: &str) -> Outcome {
    if is_about_own_storage(message) {
        Outcome::failed("StorageLimitExceeded", Fault::User, "the pod passed its own storage limit", message)
    } else {
        Outcome::killed("NodePressure", Fault::Infrastructure, "the kubelet evicted the pod", message)
    }
}

/// The kubelet announces an eviction before it begins. For a pod that then exits 0, nothing else may show it.
pub fn from_events(events: &[&Arc<Event>]) -> Option<Cause> {
    let is_kubelets =
        |event: &Event| is_about_own_storage(&event.message) || event.message.contains("The node was low on resource");
    let event = events
        .iter()
        .filter(|event| event.reason == "Evicted" && is_kubelets(event))
        .min_by_key(|event| event.first_time)?;
    Some(Cause { origin: Origin::Event, outcome: eviction_by_kubelet(&event.message), began: event.first_time })
}

pub fn node_gone(pod: &Pod, since: Timestamp) -> Cause {
    Cause { origin: Origin::NodeGone, outcome: node_lost(pod), began: Some(since) }
}

pub fn node_lost(pod: &Pod) -> Outcome {
    Outcome::killed("NodeLost", Fault::Infrastructure, &format!("the node {} is gone", pod.node), "")
}

/// When the pod's deletion began, unless a later delete may have overwritten that.
pub fn exact_deletion_time(pod: &Pod) -> Option<Timestamp> {
    // The kubelet's last delete leaves a grace period of zero, and any other that shortens it past the present, one second.
    let is_original = |grace: Duration| !grace.is_zero() && (grace.as_secs() > 1 || grace == pod.grace_period);
    let deletion = pod.deletion.filter(|deletion| is_original(deletion.grace_period))?;
    Some(time::before(deletion.deadline, deletion.grace_period))
}

pub fn from_deletion(pod: &Pod, is_gone: bool, node_is_gone: bool) -> Option<Cause> {
    let (mark, exact) = (Mark::on(pod), exact_deletion_time(pod));
    let disrupted = pod.disruption.as_ref().and_then(|condition| condition.since);
    let began = match pod.deletion {
        None if !is_gone => return None,
        // With no graceful deletion, whatever the last status shows happened before it.
        None => Some(Timestamp::MAX),
        // A pod that is being deleted can still be evicted.
        Some(_) if exact.or(disrupted).is_some() => exact.into_iter().chain(disrupted).min(),
        Some(deletion) if (1..pod.meta.generation).contains(&pod.observed_generation) => Some(deletion.deadline),
        // podherd may have given a longer grace period than the pod's own.
        Some(_) if mark.is_some() => None,
        Some(deletion) => stop_began(pod, Some(deletion.deadline)),
    };
    // A mark that a crash left behind must not claim someone else's disruption.
    let was_disrupted_first = disrupted.zip(exact).is_some_and(|(disrupted, deleted)| disrupted <= deleted);
    let mark = mark.filter(|mark| *mark == Mark::Drain || !was_disrupted_first);
    Some(Cause { origin: Origin::Deletion, outcome: name_deletion(pod, mark, node_is_gone), began })
}

fn name_deletion(pod: &Pod, mark: Option<Mark>, node_is_gone: bool) -> Outcome {
    let (disruption, detail) =
        pod.disruption.as_deref().map_or(("", ""), |Condition { reason, message, .. }| (reason, message));
    let disrupted = |reason: &str, what: &str| Outcome::killed(reason, Fault::Infrastructure, what, detail);
    match (mark, disruption) {
        (Some(Mark::Kill { note }), _) => Outcome::killed("Cancelled", Fault::User, "the task was cancelled", &note),
        (Some(Mark::StuckStart { reason, note }), _) => Outcome::failed(
            &reason,
            holdup::fault_of(&reason, &note),
            "podherd gave up on the pod's start and deleted it",
            &note,
        ),
        (Some(Mark::Drain), "" | "EvictionByEvictionAPI") => {
            Outcome::killed("NodeDrained", Fault::Infrastructure, &format!("podherd drained the node {}", pod.node), "")
        }
        (_, "EvictionByEvictionAPI") => disrupted("Evicted", "the pod was evicted through the Eviction API"),
        (_, "PreemptionByScheduler" | "PreemptionByKubeScheduler") => disrupted("Preempted", "the pod was preempted"),
        (_, "DeletionByTaintManager" | "DeletionByDeviceTaintManager") => {
            disrupted("TaintEvicted", "a NoExecute taint evicted the pod")
        }
        (_, "DeletionByPodGC") => node_lost(pod),
        (_, "TerminationByKubelet") => eviction_by_kubelet(detail),
        (_, "") if node_is_gone => node_lost(pod),
        (_, "") => Outcome::killed("Deleted", Fault::Unknown, "the pod was deleted", ""),
        (_, other) => disrupted("Evicted", &format!("the pod was disrupted ({other})")),
    }
}
