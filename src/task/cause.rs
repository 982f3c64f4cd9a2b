//! Outside causes: everything that can end a whole pod other than its own containers.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    observation::Observation,
    verdict::{Outcome, Reason},
};
use crate::{
    api::Fault,
    model::{Condition, Container, Event, Meta, Phase, Pod, Text, shorten, time},
};

/// Timestamps have whole seconds and come from two clocks.
pub const CLOCK_MARGIN: Duration = Duration::from_secs(2);
/// How long after the last container's exit the kubelet may get round to reporting a stop.
const REPORT_LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub origin: CauseOrigin,
    pub outcome: Outcome,
    /// The earliest that it can have reached the containers. `None` where nothing says, and `Timestamp::MAX` where
    /// it came after all that the pod shows.
    pub began: Option<Timestamp>,
}

/// Each origin gives a task at most one cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CauseOrigin {
    /// The pod's status, which shows the cause only once the containers have stopped.
    Status,
    /// An Event, which comes on a watch of its own.
    Event,
    Deletion,
    NodeGone,
}

impl Cause {
    /// When it began, where that is a real time.
    pub fn known_beginning(&self) -> Option<Timestamp> {
        self.began.filter(|began| *began != Timestamp::MAX)
    }

    /// The pod was failed outright, with no time in which it was being stopped.
    pub fn is_refusal(&self) -> bool {
        self.origin == CauseOrigin::Status && self.began.is_none()
    }
}

/// The causes that this look at the pod shows, the one that names the ending first.
pub fn find(seen: &Observation<'_>, node_is_gone: bool, node_lost_since: Option<Timestamp>) -> Vec<Cause> {
    let pod = seen.pod();
    let status = from_status(pod);
    let event = from_events(&seen.events);
    let deletion = from_deletion(pod, seen.is_gone, node_is_gone);
    let node = node_lost_since.map(|since| Cause {
        origin: CauseOrigin::NodeGone,
        outcome: node_lost(pod),
        began: Some(since),
    });

    // Where both show at once, a deletion comes first only if its time is no estimate.
    let deletion_came_first = match (&status, &deletion) {
        (Some(status), Some(deletion)) => deletion.began < status.began && exact_deletion_time(pod).is_some(),
        _ => false,
    };
    let in_order = if deletion_came_first { [deletion, event, status, node] } else { [status, event, deletion, node] };
    in_order.into_iter().flatten().collect()
}

fn from_status(pod: &Pod) -> Option<Cause> {
    let by_kubelet = final_disruption(pod, "TerminationByKubelet");
    let message = match by_kubelet {
        Some(condition) if pod.message.is_empty() => &condition.message,
        _ => &pod.message,
    };
    let cause = |outcome, began| Some(Cause { origin: CauseOrigin::Status, outcome, began });
    let stopped = |outcome| cause(outcome, stop_began(pod, by_kubelet.and_then(|condition| condition.since)));
    let shutdown = || Outcome::killed(Reason::NodeShutdown, Fault::Infrastructure, "the node shut down", message);
    let preemption = || {
        Outcome::killed(Reason::Preempted, Fault::Infrastructure, "the kubelet made room for a critical pod", message)
    };

    if was_rejected(pod) {
        let reason = if pod.reason.is_empty() { Reason::Rejected } else { pod.reason.as_str().into() };
        return cause(Outcome::failed(reason, Fault::Infrastructure, "the kubelet refused the pod", message), None);
    }
    match pod.reason.as_str() {
        "DeadlineExceeded" => {
            let limit = pod.active_deadline.map(|limit| format!(" of {}", time::friendly(limit))).unwrap_or_default();
            let what = format!("the pod ran past its activeDeadlineSeconds{limit}");
            let deadline = pod.start_time.zip(pod.active_deadline).map(|(start, limit)| time::after(start, limit));
            cause(Outcome::failed(Reason::DeadlineExceeded, Fault::User, &what, ""), deadline)
        }
        "Evicted" => stopped(eviction_by_kubelet(message)),
        "Terminated" | "Shutdown" | "NodeShutdown" => stopped(shutdown()),
        "Preempting" => stopped(preemption()),
        "NodeLost" if pod.phase.is_terminal() => cause(node_lost(pod), None),
        _ if by_kubelet.is_none() => cause(node_lost(pod), final_disruption(pod, "DeletionByPodGC")?.since),
        _ if message.contains("shutdown") || message.contains("shutting down") => stopped(shutdown()),
        _ if message.contains("preempted") => stopped(preemption()),
        _ => stopped(eviction_by_kubelet(message)),
    }
}

/// The pod's `DisruptionTarget`, if it has this reason and can no longer be withdrawn.
fn final_disruption<'a>(pod: &'a Pod, reason: &str) -> Option<&'a Condition> {
    pod.disruption.as_deref().filter(|condition| condition.reason == reason && pod.phase.is_terminal())
}

/// The kubelet reports a stop after the containers have exited, which may have taken the grace period.
fn stop_began(pod: &Pod, reported: Option<Timestamp>) -> Option<Timestamp> {
    let last_exit = pod.containers.iter().filter_map(|container| container.exit()?.finished).max();
    let its_exit =
        last_exit.filter(|exit| reported.is_none_or(|reported| time::between(*exit, reported) <= REPORT_LAG));
    its_exit.into_iter().chain(reported).min().map(|stopped| time::before(stopped, pod.grace_period))
}

/// Whether the kubelet refused to admit the pod: when it was new, or again after the kubelet's restart.
pub fn was_rejected(pod: &Pod) -> bool {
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
        Outcome::failed(Reason::StorageLimitExceeded, Fault::User, "the pod passed its own storage limit", message)
    } else {
        Outcome::killed(Reason::NodePressure, Fault::Infrastructure, "the kubelet evicted the pod", message)
    }
}

/// The kubelet announces an eviction before it begins. For a pod that then exits 0, nothing else may show it.
fn from_events(events: &[Event]) -> Option<Cause> {
    let is_kubelets =
        |event: &Event| is_about_own_storage(&event.message) || event.message.contains("The node was low on resource");
    let evictions = events.iter().filter(|event| event.is_warning && event.reason == "Evicted" && is_kubelets(event));
    let event = evictions.min_by_key(|event| event.first_time)?;
    Some(Cause { origin: CauseOrigin::Event, outcome: eviction_by_kubelet(&event.message), began: event.first_time })
}

fn node_lost(pod: &Pod) -> Outcome {
    Outcome::killed(Reason::NodeLost, Fault::Infrastructure, &format!("the node {} is gone", pod.node), "")
}

/// When the pod's deletion began, unless a later delete may have overwritten that.
fn exact_deletion_time(pod: &Pod) -> Option<Timestamp> {
    // The kubelet's last delete leaves a grace period of zero. Any other that shortens it past the present leaves
    // one second.
    let is_original = |grace: Duration| !grace.is_zero() && (grace.as_secs() > 1 || grace == pod.grace_period);
    let deletion = pod.deletion.filter(|deletion| is_original(deletion.grace_period))?;
    Some(time::before(deletion.deadline, deletion.grace_period))
}

/// The latest that the pod's deletion can have begun, if the pod says.
pub fn latest_deletion_time(pod: &Pod) -> Option<Timestamp> {
    exact_deletion_time(pod).or(pod.deletion.map(|deletion| deletion.deadline))
}

fn from_deletion(pod: &Pod, is_gone: bool, node_is_gone: bool) -> Option<Cause> {
    if pod.deletion.is_none() && !is_gone {
        return None;
    }
    let mark = Mark::on(&pod.meta);
    let exact = exact_deletion_time(pod);
    let disrupted = pod.disruption.as_ref().and_then(|condition| condition.since);
    let began = match pod.deletion {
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
    Some(Cause { origin: CauseOrigin::Deletion, outcome: name_deletion(pod, mark, node_is_gone), began })
}

fn name_deletion(pod: &Pod, mark: Option<Mark>, node_is_gone: bool) -> Outcome {
    let disruption = pod.disruption.as_ref().map_or("", |condition| &condition.reason);
    let detail = pod.disruption.as_ref().map_or("", |condition| &condition.message);
    let disrupted = |reason, what: &str| Outcome::killed(reason, Fault::Infrastructure, what, detail);
    match (mark, disruption) {
        (Some(Mark::Kill { note }), _) => {
            Outcome::killed(Reason::Cancelled, Fault::User, "the task was cancelled", &note)
        }
        (Some(Mark::StuckStart { reason, note }), _) => {
            Outcome::failed(reason.into(), Fault::Unknown, "podherd gave up on the pod's start and deleted it", &note)
        }
        (Some(Mark::Drain), "" | "EvictionByEvictionAPI") => {
            let what = format!("podherd drained the node {}", pod.node);
            Outcome::killed(Reason::NodeDrained, Fault::Infrastructure, &what, "")
        }
        (_, "EvictionByEvictionAPI") => disrupted(Reason::Evicted, "the pod was evicted through the Eviction API"),
        (_, "PreemptionByScheduler" | "PreemptionByKubeScheduler") => {
            disrupted(Reason::Preempted, "the pod was preempted")
        }
        (_, "DeletionByTaintManager" | "DeletionByDeviceTaintManager") => {
            disrupted(Reason::TaintEvicted, "a NoExecute taint evicted the pod")
        }
        (_, "DeletionByPodGC") => node_lost(pod),
        (_, "TerminationByKubelet") => eviction_by_kubelet(detail),
        (_, "") if node_is_gone => node_lost(pod),
        (_, "") => Outcome::killed(Reason::Deleted, Fault::Unknown, "the pod was deleted", ""),
        (_, other) => disrupted(Reason::Evicted, &format!("the pod was disrupted ({other})")),
    }
}

/// The note that podherd leaves on a pod or a Job before it ends it, so that any replica gives the same reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mark {
    /// `KillTask` or `KillJob`, with the caller's reason.
    Kill {
        note: Text,
    },
    Drain,
    /// A start that podherd gave up on, with its cause.
    StuckStart {
        reason: Text,
        note: Text,
    },
}

impl Mark {
    const BY: &str = "podherd.dev/ended-by";
    const NOTE: &str = "podherd.dev/ended-note";

    /// The annotations that remove a mark, after a deletion that did not happen.
    pub const ERASE: [(&'static str, Option<&'static str>); 2] = [(Self::BY, None), (Self::NOTE, None)];

    pub fn on(object: &Meta) -> Option<Self> {
        let note = || shorten(object.annotations.get(Self::NOTE).unwrap_or_default(), 4096).into();
        match object.annotations.get(Self::BY)? {
            "kill" => Some(Self::Kill { note: note() }),
            "drain" => Some(Self::Drain),
            other => other
                .strip_prefix("stuck-start:")
                .map(|reason| Self::StuckStart { reason: shorten(reason, 128).into(), note: note() }),
        }
    }

    /// The annotations that set this mark.
    pub fn annotations(&self) -> [(&'static str, Option<Text>); 2] {
        let (by, note) = match self {
            Self::Kill { note } => ("kill".into(), Some(note)),
            Self::Drain => ("drain".into(), None),
            Self::StuckStart { reason, note } => (format!("stuck-start:{reason}").into(), Some(note)),
        };
        [(Self::BY, Some(by)), (Self::NOTE, note.filter(|note| !note.is_empty()).cloned())]
    }
}
