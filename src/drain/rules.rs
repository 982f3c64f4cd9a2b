//! What a pod by itself says about its drain: whether it stays, and what protects it.

use jiff::Timestamp;

use super::{
    config::Config,
    hold::{Hold, some_of},
    options::Options,
    scene::{Resident, Scene, Work},
};
use crate::model::{Deletion, Phase, Pod, shorten, time};

const MIRROR: &str = "kubernetes.io/config.mirror";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const CLUSTER_API_LABEL: &str = "cluster.x-k8s.io/drain";

/// The pod annotations that a drain reads, besides podherd's own.
pub const POD_ANNOTATIONS: &[&str] = &[MIRROR, DO_NOT_DISRUPT, SAFE_TO_EVICT];

/// Why the pod is no concern of the drain's, if it is none.
pub fn exemption(pod: &Pod, started: Timestamp, config: &Config) -> Option<Hold> {
    // The kubelet gives an evicted pod a terminal phase before it has cleaned up after it.
    let is_on_its_way = pod.deletion.is_some_and(|deletion| started < overdue_at(deletion, config));
    Some(if pod.meta.annotations.get(MIRROR).is_some() {
        Hold::new("Mirror", "it mirrors a static pod, which only the kubelet can remove")
    } else if pod.is_controlled_by("DaemonSet") {
        Hold::new("DaemonSet", "its DaemonSet would put it back")
    } else if pod.meta.labels.get(CLUSTER_API_LABEL) == Some("skip") {
        Hold::new("SkipMarker", format!("it is labelled {CLUSTER_API_LABEL}=skip"))
    } else if pod.phase.is_terminal() && !is_on_its_way {
        Hold::new("Finished", format!("it has finished, in the phase {}", pod.phase.as_str()))
    } else {
        return None;
    })
}

fn overdue_at(deletion: Deletion, config: &Config) -> Timestamp {
    time::after(deletion.deadline, config.termination_headroom.0)
}

/// The wait for a pod whose deletion has begun.
pub fn termination(pod: &Pod, deletion: Deletion, scene: &Scene, config: &Config) -> Hold {
    let overdue = overdue_at(deletion, config);
    if scene.now < overdue {
        return Hold::new(Hold::TERMINATING, "it is shutting down").until(overdue);
    }
    let finalizers = some_of(&pod.finalizers);
    // The kubelet's last act is to set the grace period to zero.
    let awaits_kubelet = !deletion.grace_period.is_zero();
    let (reason, cause) = if awaits_kubelet && scene.node.is_unreachable() {
        ("NodeUnreachable", "the node is unreachable, so no kubelet confirms that it has stopped".into())
    } else if finalizers.is_empty() {
        ("StuckTerminating", "the node's kubelet has not confirmed that it has stopped".into())
    } else {
        ("Finalizer", format!("it is kept by the finalizers {finalizers}"))
    };
    Hold::new(reason, format!("its grace period is over, but {cause}; timeout bounds the wait"))
}

/// The wait for a task's pod, unless `wait_for_tasks` has run out.
pub fn task_wait(resident: &Resident, scene: &Scene) -> Option<Hold> {
    let (reason, what) = match &resident.work {
        Work::NotATask => return None,
        Work::Unfinished if resident.pod.phase == Phase::Pending => ("RunningTask", "its task has yet to start".into()),
        Work::Unfinished => ("RunningTask", "its task is still running".into()),
        Work::Helper(name) => ("RunningHelper", format!("its task has finished, but {name} still has work to do")),
        Work::Sidecars => ("StoppingSidecars", "its task has finished, and its sidecars are being stopped".into()),
        Work::Done => ("Finishing", "its task has finished, and the kubelet has yet to end the pod".into()),
    };
    let unreachable = if scene.node.is_unreachable() { ", as last heard from the unreachable node" } else { "" };
    bounded_by_wait_for_tasks(reason, &format!("{what}{unreachable}"), scene)
}

pub fn bounded_by_wait_for_tasks(reason: &str, what: &str, scene: &Scene) -> Option<Hold> {
    let Some(wait) = scene.record.options.wait_for_tasks else {
        return Some(Hold::new(reason, format!("{what}; wait_for_tasks would bound the wait")));
    };
    let until = time::after(scene.record.started, wait.0);
    (scene.now < until).then(|| Hold::new(reason, format!("{what}; wait_for_tasks ends at {until:.0}")).until(until))
}

/// What forbids the pod's eviction, other than a budget or a running task.
pub fn protection(resident: &Resident, options: &Options, now: Timestamp) -> Option<Hold> {
    let pod = &*resident.pod;
    let safe_to_evict = pod.meta.annotations.get(SAFE_TO_EVICT).filter(|_| options.honor_safe_to_evict);
    let is_unmanaged = resident.work == Work::NotATask && pod.controller.is_none();
    let unmanaged = || Hold::new("Unmanaged", "no controller would recreate it; evict_unmanaged would evict it");
    marker(pod, safe_to_evict, now)
        .filter(|_| !options.override_markers)
        .or_else(|| (is_unmanaged && !options.evict_unmanaged && safe_to_evict != Some("true")).then(unmanaged))
}

fn marker(pod: &Pod, safe_to_evict: Option<&str>, now: Timestamp) -> Option<Hold> {
    let marked = |reason, key: &str, value: &str| {
        Hold::new(reason, format!("it is marked {key}={}; override_markers would end the wait", shorten(value, 40)))
    };
    let karpenter = pod.meta.annotations.get(DO_NOT_DISRUPT).filter(|value| *value != "false").and_then(|value| {
        // A value that is not a duration protects for good, and so does any before the pod has started.
        let until = time::parse_duration(value).ok().zip(pod.start_time).map(|(age, start)| time::after(start, age));
        until.is_none_or(|until| now < until).then(|| marked("DoNotDisrupt", DO_NOT_DISRUPT, value).until(until))
    });
    let cluster_api = pod.meta.labels.get(CLUSTER_API_LABEL).filter(|value| *value == "wait-completed");
    let autoscaler = safe_to_evict.filter(|value| matches!(*value, "false" | "on-completion"));
    (cluster_api.map(|value| marked("WaitCompleted", CLUSTER_API_LABEL, value)))
        .or(autoscaler.map(|value| marked("NotSafeToEvict", SAFE_TO_EVICT, value)))
        .or(karpenter)
}
