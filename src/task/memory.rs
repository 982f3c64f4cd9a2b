//! Which memory limit an OOM kill met. The kernel reports the same kill for a container, a pod and a whole node.

use jiff::Timestamp;

use super::{cause::CLOCK_MARGIN, node_evidence::had_begun, observation::Observation};
use crate::{
    cache::Cache,
    model::{Container, Event, Exit, Pod},
};

/// When the kubelet has reported that the node of a pod with an OOM kill ran out of memory.
pub fn node_oom_times(pod: &Pod, cache: &Cache) -> Vec<Timestamp> {
    if !pod.containers.iter().filter_map(Container::exit).any(Exit::is_oom_kill) {
        return Vec::new();
    }
    let node = Event::node_uid(&pod.node);
    cache.events_of_owner("default", &node, Event::SYSTEM_OOM).filter_map(|event| event.last_time).collect()
}

/// Whether the node ran out of memory just as a container was `killed`.
pub fn did_node_run_out(killed: Option<Timestamp>, seen: &Observation<'_>) -> bool {
    let is_then =
        |time: &Timestamp| killed.is_some_and(|killed| killed.duration_since(*time).unsigned_abs() <= CLOCK_MARGIN);
    seen.node_oom_times.iter().any(is_then)
}

/// Such as "at its memory limit of 1Gi".
pub fn limit_met(container: &str, killed: Option<Timestamp>, seen: &Observation<'_>) -> String {
    let pod = seen.pod();
    let container = pod.container(container);
    let own = container.map(|it| it.memory_limit.as_str()).filter(|limit| !limit.is_empty());
    let shared = pod.resources.as_ref().map(|it| it.memory_limit.as_str()).filter(|limit| !limit.is_empty());

    if did_node_run_out(killed, seen) {
        return "as its node ran out of memory".into();
    }
    if (own.is_some() || shared.is_some()) && was_node_short(killed, seen) {
        return "while its node was short of memory, so it may not have reached its limit".into();
    }
    let resize = match container {
        Some(container) if container.is_resize_pending => ", which a resize had not yet changed",
        _ => "",
    };
    match (own, shared) {
        (Some(own), Some(shared)) if pod.containers.len() > 1 => {
            format!("at its memory limit of {own}{resize}, or at its pod's of {shared}")
        }
        (Some(own), _) => format!("at its memory limit of {own}{resize}"),
        (None, Some(shared)) => format!("at its pod's memory limit of {shared}"),
        (None, None) => "with no memory limit of its own, so its node ran out of memory".into(),
    }
}

fn was_node_short(killed: Option<Timestamp>, seen: &Observation<'_>) -> bool {
    let pressure = seen.node().and_then(|node| node.condition("MemoryPressure"));
    pressure.is_some_and(|it| it.status == Some(true) && had_begun(it.since, killed))
}
