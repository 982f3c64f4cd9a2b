//! The labels and annotations with which other tools protect a pod, read as those tools read them.

use jiff::Timestamp;

use super::wait::{Wait, WaitReason};
use crate::model::{Pod, shorten, time};

pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const CLUSTER_API_LABEL: &str = "cluster.x-k8s.io/drain";

/// Cluster API ignores the value's case.
pub fn is_marked_skip(pod: &Pod) -> bool {
    pod.meta.labels.get(CLUSTER_API_LABEL).is_some_and(|value| value.eq_ignore_ascii_case("skip"))
}

/// The wait that a marker asks for. `safe_to_evict` is that annotation's value, if it is honoured.
pub fn wait(pod: &Pod, safe_to_evict: Option<&str>, now: Timestamp) -> Option<Wait> {
    let marked = |reason, key: &str, value: &str| {
        Wait::new(reason, format!("it is marked {key}={}; override_markers would end the wait", shorten(value, 40)))
    };
    if let Some(value) = pod.meta.labels.get(CLUSTER_API_LABEL)
        && value.replacen('-', "", 1).eq_ignore_ascii_case("WaitCompleted")
    {
        return Some(marked(WaitReason::WaitCompleted, CLUSTER_API_LABEL, value));
    }
    if let Some(value @ ("false" | "on-completion")) = safe_to_evict {
        return Some(marked(WaitReason::NotSafeToEvict, SAFE_TO_EVICT, value));
    }
    let value = pod.meta.annotations.get(DO_NOT_DISRUPT)?;
    let wait = marked(WaitReason::DoNotDisrupt, DO_NOT_DISRUPT, value);
    if value == "true" {
        return Some(wait);
    }
    // Karpenter ignores whatever is not a positive duration. One that is protects a pod that has yet to start, too.
    let age = time::parse_go_duration(value).filter(|age| !age.is_zero())?;
    let until = pod.start_time.map(|start| time::after(start, age));
    if until.is_some_and(|until| until <= now) {
        return None;
    }
    Some(wait.until(until))
}
