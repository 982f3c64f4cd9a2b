//! What a pod by itself says about its drain: whether it stays, and what protects it.

use jiff::Timestamp;

use super::{
    input::{NodeView, PodOnNode, Work},
    options::Options,
    wait::{Wait, WaitReason, some_of},
};
use crate::{
    drain::config::Config,
    model::{Deletion, Phase, Pod, shorten, time},
};

const MIRROR: &str = "kubernetes.io/config.mirror";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const CLUSTER_API_LABEL: &str = "cluster.x-k8s.io/drain";

/// The pod annotations that a drain reads, besides podherd's own.
pub const POD_ANNOTATIONS: &[&str] = &[MIRROR, DO_NOT_DISRUPT, SAFE_TO_EVICT];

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
    } else if pod.meta.labels.get(CLUSTER_API_LABEL) == Some("skip") {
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

/// What there is to wait for in a task's pod. `None` for a pod that is no task.
pub fn work_left(subject: &PodOnNode) -> Option<Wait> {
    let wait = match &subject.work {
        Work::NotATask => return None,
        Work::Unfinished if subject.pod.phase == Phase::Pending => {
            Wait::new(WaitReason::RunningTask, "its task has yet to start")
        }
        Work::Unfinished => Wait::new(WaitReason::RunningTask, "its task is still running"),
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

/// The wait for a task's pod, unless `wait_for_tasks` has run out.
pub fn task_wait(subject: &PodOnNode, view: &NodeView) -> Option<Wait> {
    let mut wait = work_left(subject)?;
    if view.node.is_unreachable() {
        wait.message += ", as last heard from the unreachable node";
    }
    bounded_by_wait_for_tasks(wait, view)
}

/// Adds to `wait` when `wait_for_tasks` ends it. `None` if it has.
pub fn bounded_by_wait_for_tasks(mut wait: Wait, view: &NodeView) -> Option<Wait> {
    let Some(period) = view.record.options.wait_for_tasks else {
        wait.message += "; wait_for_tasks would bound the wait";
        return Some(wait);
    };
    let until = time::after(view.record.started, period.0);
    if until <= view.now {
        return None;
    }
    wait.message += &format!("; wait_for_tasks ends at {until:.0}");
    Some(wait.until(until))
}

/// What forbids the pod's eviction, other than a budget or a running task.
pub fn protection(subject: &PodOnNode, options: &Options, now: Timestamp) -> Option<Wait> {
    let pod = &*subject.pod;
    let safe_to_evict = if options.honor_safe_to_evict { pod.meta.annotations.get(SAFE_TO_EVICT) } else { None };
    if !options.override_markers
        && let Some(wait) = marker(pod, safe_to_evict, now)
    {
        return Some(wait);
    }
    let is_unmanaged = subject.work == Work::NotATask && pod.controller.is_none();
    if is_unmanaged && !options.evict_unmanaged && safe_to_evict != Some("true") {
        let message = "no controller would recreate it; evict_unmanaged would evict it";
        return Some(Wait::new(WaitReason::Unmanaged, message));
    }
    None
}

fn marker(pod: &Pod, safe_to_evict: Option<&str>, now: Timestamp) -> Option<Wait> {
    let marked = |reason, key: &str, value: &str| {
        Wait::new(reason, format!("it is marked {key}={}; override_markers would end the wait", shorten(value, 40)))
    };
    if let Some(value @ "wait-completed") = pod.meta.labels.get(CLUSTER_API_LABEL) {
        return Some(marked(WaitReason::WaitCompleted, CLUSTER_API_LABEL, value));
    }
    if let Some(value @ ("false" | "on-completion")) = safe_to_evict {
        return Some(marked(WaitReason::NotSafeToEvict, SAFE_TO_EVICT, value));
    }
    let value = pod.meta.annotations.get(DO_NOT_DISRUPT).filter(|value| *value != "false")?;
    // A value that is not a duration protects for good, and so does any before the pod has started.
    let until = time::parse_duration(value).ok().zip(pod.start_time).map(|(age, start)| time::after(start, age));
    if until.is_some_and(|until| until <= now) {
        return None;
    }
    Some(marked(WaitReason::DoNotDisrupt, DO_NOT_DISRUPT, value).until(until))
}
