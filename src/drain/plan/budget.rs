//! Explains why a disruption budget allows no eviction.

use super::{
    input::{NodeView, PodOnNode},
    wait::some_of,
};
use crate::model::{Budget, Pod, shorten};

/// What blocks the pod, and what would end that.
pub fn explain(subject: &PodOnNode, view: &NodeView) -> String {
    let budget = match subject.budgets.as_slice() {
        [] => return "a disruption budget allows no eviction now".into(),
        [budget] => budget,
        several => {
            let names = some_of(several.iter().map(|budget| &budget.meta.name));
            return format!("Kubernetes evicts no pod under several disruption budgets ({names}); remove all but one");
        }
    };
    let Budget { meta, current_healthy, desired_healthy, .. } = &**budget;
    format!(
        "its disruption budget {} allows no eviction now, with {current_healthy} healthy and {desired_healthy} desired: {}",
        meta.name,
        cause(budget, view)
    )
}

fn cause(budget: &Budget, view: &NodeView) -> String {
    let unschedulable = view.unschedulable.get(&budget.meta.uid).map_or(&[][..], Vec::as_slice);
    if let Some(first) = unschedulable.first() {
        let names = some_of(unschedulable.iter().map(|pod| &pod.meta.name));
        format!("{names} can't be scheduled ({}), so add capacity", scheduler_message(first))
    } else if view.node.is_unreachable() {
        "the node is unreachable, so its pods count as unhealthy; bring the node back or delete it".into()
    } else if budget.observed_generation < budget.meta.generation {
        "Kubernetes has yet to count its pods".into()
    } else if budget.current_healthy > budget.desired_healthy {
        "Kubernetes has yet to count the last eviction".into()
    } else if budget.expected_pods > 0 && budget.desired_healthy >= budget.expected_pods {
        "it allows none even while all its pods are healthy, so scale the workload up or change the budget".into()
    } else {
        "the wait ends when more of its pods are ready".into()
    }
}

/// Whether the scheduler has found no node for the pod.
pub fn is_unschedulable(pod: &Pod) -> bool {
    pod.node.is_empty()
        && pod.deletion.is_none()
        && pod.unscheduled.as_ref().is_some_and(|condition| condition.reason == "Unschedulable")
}

/// Why the pod is unschedulable, without what the scheduler adds about preemption.
pub fn scheduler_message(pod: &Pod) -> String {
    let message = pod.unscheduled.as_ref().map_or("", |condition| &condition.message);
    let message = message.split_once(". ").map_or(message, |(first_sentence, _)| first_sentence);
    shorten(message.trim_end_matches('.'), 300).into()
}
