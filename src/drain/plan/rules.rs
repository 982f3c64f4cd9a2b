//! What a pod by itself says about its drain: whether it stays, and what protects it.

use jiff::Timestamp;

use super::{
    endless,
    input::{NodeView, PodOnNode, Work},
    markers::{self, CLUSTER_API_LABEL, DO_NOT_DISRUPT, SAFE_TO_EVICT},
    options::Options,
    policy,
    wait::{Wait, WaitReason, some_of},
    warnings::INDEX_FAILURES,
};
use crate::{
    drain::config::Config,
    model::{Deletion, Phase, Pod, State, time},
};

const MIRROR: &str = "kubernetes.io/config.mirror";

/// The pod annotations that a drain reads, besides podherd's own.
pub const POD_ANNOTATIONS: &[&str] = &[MIRROR, DO_NOT_DISRUPT, SAFE_TO_EVICT, INDEX_FAILURES];
/// The pod labels that a drain reads, besides those that tell one scheduler's pods from another's.
pub const POD_LABELS: &[&str] = &[CLUSTER_API_LABEL, endless::NEVER_ENDS, endless::SPARK_APP_NAME];

/// Why a pod stays on its node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Skip {
    Mirror,
    DaemonSet,
    Marker,
    Finished(Phase),
}

impl Skip {
    pub fn message(self) -> String {
        match self {
            Self::Mirror => "it mirrors a static pod, which only the kubelet can remove".into(),
            Self::DaemonSet => "its DaemonSet would put it back".into(),
            Self::Marker => format!("it is labelled {CLUSTER_API_LABEL}=skip"),
            Self::Finished(phase) => format!("it has finished, in the phase {}", phase.as_str()),
        }
    }
}

/// Why the pod is no concern of the drain that `started` then, if it is none.
pub fn skip(pod: &Pod, started: Timestamp, config: &Config) -> Option<Skip> {
    // The kubelet gives an evicted pod a terminal phase before it has cleaned up after it.
    let is_on_its_way = pod.deletion.is_some_and(|deletion| started < overdue_at(deletion, config));
    if pod.meta.annotations.get(MIRROR).is_some() {
        Some(Skip::Mirror)
    } else if pod.is_controlled_by("DaemonSet") {
        Some(Skip::DaemonSet)
    } else if markers::is_marked_skip(pod) {
        Some(Skip::Marker)
    } else if pod.phase.is_terminal() && !is_on_its_way {
        Some(Skip::Finished(pod.phase))
    } else {
        None
    }
}

fn overdue_at(deletion: Deletion, config: &Config) -> Timestamp {
    time::after(deletion.deadline, config.termination_headroom.0)
}

/// The wait for a pod whose deletion has begun.
pub fn termination(pod: &Pod, deletion: Deletion, view: &NodeView, config: &Config) -> Wait {
    let overdue = overdue_at(deletion, config);
    if view.now < overdue {
        return Wait::new(WaitReason::Terminating, "it is shutting down").until(overdue);
    }
    let stuck = |reason, cause: &str| {
        Wait::new(reason, format!("its grace period is over, but {cause}; timeout bounds the wait"))
    };
    // The kubelet's last act is to set the grace period to zero.
    let awaits_kubelet = !deletion.grace_period.is_zero();
    if awaits_kubelet && view.node.is_unreachable() {
        stuck(WaitReason::NodeUnreachable, "the node is unreachable, so no kubelet confirms that it has stopped")
    } else if pod.finalizers.is_empty() {
        stuck(WaitReason::StuckTerminating, "the node's kubelet has not confirmed that it has stopped")
    } else {
        stuck(WaitReason::Finalizer, &format!("it is kept by the finalizers {}", some_of(&pod.finalizers)))
    }
}

/// What there is to wait for in a task's pod. `None` for a pod that is no task, or has no work to lose.
pub fn work_left(subject: &PodOnNode) -> Option<Wait> {
    let wait = match &subject.work {
        Work::NotATask | Work::NeverRan => return None,
        Work::Unfinished => Wait::new(WaitReason::RunningTask, unfinished(&subject.pod)),
        Work::Helper(name) => {
            Wait::new(WaitReason::RunningHelper, format!("its task has finished, but {name} still has work to do"))
        }
        Work::Sidecars | Work::SidecarsBeforeHelper => {
            let message = format!("{}, and its sidecars are being stopped", subject.work.describe_end());
            Wait::new(WaitReason::StoppingSidecars, message)
        }
        Work::Done => Wait::new(WaitReason::Finishing, "its task has finished, and the kubelet has yet to end the pod"),
    };
    Some(wait)
}

/// The wait for a pod's work, unless the time that it is given has run out.
pub fn task_wait(subject: &PodOnNode, view: &NodeView) -> Option<Wait> {
    let mut wait = if subject.work == Work::NotATask && policy::requested(subject, view).is_some() {
        Wait::new(WaitReason::Policy, "it is no task, so it may never end by itself")
    } else {
        work_left(subject)?
    };
    if view.node.is_unreachable() {
        wait.message += ", as last heard from the unreachable node";
    }
    policy::bounded(wait, subject, view)
}

fn unfinished(pod: &Pod) -> String {
    if pod.phase != Phase::Pending {
        return endless::describe(pod).unwrap_or_else(|| "its task is still running".into());
    }
    let trouble = pod.containers.iter().find_map(|container| match &container.state {
        State::Waiting { reason, .. } if !matches!(&**reason, "" | "ContainerCreating" | "PodInitializing") => {
            Some(reason)
        }
        _ => None,
    });
    match trouble {
        Some(reason) => format!("its task has yet to start ({reason}), and is evicted if it becomes stuck"),
        None => "its task has yet to start".into(),
    }
}

/// What forbids the pod's eviction, other than a budget or a running task.
pub fn protection(subject: &PodOnNode, options: &Options, now: Timestamp) -> Option<Wait> {
    let pod = &*subject.pod;
    let safe_to_evict = if options.honor_safe_to_evict { pod.meta.annotations.get(SAFE_TO_EVICT) } else { None };
    if !options.override_markers
        && let Some(wait) = markers::wait(pod, safe_to_evict, now)
    {
        return Some(wait);
    }
    let is_unmanaged = subject.work == Work::NotATask && pod.controller.is_none();
    if is_unmanaged && !options.evict_unmanaged && safe_to_evict != Some("true") {
        let message = "no controller would recreate it; evict_unmanaged would evict it";
        return Some(Wait::new(WaitReason::Unmanaged, message));
    }
    if pod.has_empty_dir && options.keep_local_data && safe_to_evict != Some("true") {
        let message = "it has data in an emptyDir volume; keep_local_data=false would evict it";
        return Some(Wait::new(WaitReason::LocalData, message));
    }
    None
}
