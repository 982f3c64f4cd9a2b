//! Copies a plan's input out of the cache.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;

use super::{
    Drains,
    plan::{
        budget::is_unschedulable,
        force::Siblings,
        input::{NodeView, PodOnNode, Work},
        record::Record,
    },
};
use crate::{
    api::ContainerRole,
    model::{Container, Feature, Node, Pod},
    runner::TaskStatus,
};

/// Takes the cache's lock, which the caller must not hold.
pub fn gather(drains: &Drains, node: Arc<Node>, record: Record, mut pods: Vec<Arc<Pod>>, now: Timestamp) -> NodeView {
    pods.sort_unstable_by(|a, b| order(a).cmp(&order(b)));
    let mut pods = Vec::from_iter(pods.into_iter().map(|pod| with_task(drains, &node, pod)));

    let cache = drains.view.cache();
    for PodOnNode { pod, budgets, job, .. } in &mut pods {
        budgets.extend(cache.budgets_of(pod).cloned());
        budgets.sort_by(|a, b| a.meta.name.cmp(&b.meta.name));
        let owner = pod.job().and_then(|owner| cache.jobs.get(&owner.uid));
        *job = owner.filter(|job| job.meta.namespace == pod.meta.namespace).cloned();
    }
    let force_is_off = drains.view.features().require(Feature::DrainPastBudgets).err();
    let mut siblings = HashMap::new();
    let mut unschedulable = HashMap::new();
    for budget in pods.iter().flat_map(|pod| &pod.budgets) {
        let neighbours = || cache.pods.in_namespace(&budget.meta.namespace);
        if record.options.override_budgets.is_some() && force_is_off.is_none() {
            let covered = || neighbours().filter(|pod| budget.covers(pod));
            siblings.entry(budget.meta.uid.clone()).or_insert_with(|| Siblings::among(covered()));
        }
        if budget.disruptions_allowed <= 0 {
            unschedulable.entry(budget.meta.uid.clone()).or_insert_with(|| {
                let mut pods =
                    Vec::from_iter(neighbours().filter(|pod| is_unschedulable(pod) && budget.covers(pod)).cloned());
                pods.sort_unstable_by(|a, b| a.meta.name.cmp(&b.meta.name));
                pods
            });
        }
    }
    NodeView { node, record, pods, siblings, unschedulable, force_is_off, now }
}

fn order(pod: &Pod) -> (i32, &str, &str) {
    (pod.priority, &pod.meta.namespace, &pod.meta.name)
}

fn with_task(drains: &Drains, node: &Node, pod: Arc<Pod>) -> PodOnNode {
    let profile = drains.view.profile(&pod);
    PodOnNode {
        work: work_of(drains, node, &pod),
        profile: profile.map(|profile| profile.name.as_str().into()).unwrap_or_default(),
        profile_policy: profile.and_then(|profile| profile.drain_policy(&pod)),
        budgets: Vec::new(),
        job: None,
        pod,
    }
}

fn work_of(drains: &Drains, node: &Node, pod: &Pod) -> Work {
    let sidecars = &drains.sidecars;
    match drains.view.task_status(pod) {
        TaskStatus::NotATask => Work::NotATask,
        TaskStatus::Unfinished if sidecars.awaits_native_helper(pod) && sidecars.has_any_to_stop(pod) => {
            Work::SidecarsBeforeHelper
        }
        TaskStatus::Unfinished if is_stuck_before_running(drains, node, pod) => Work::NeverRan,
        TaskStatus::Unfinished => Work::Unfinished,
        TaskStatus::Finished => {
            let roles = drains.view.roles(pod);
            let running_main = roles.mains().find(|main| main.is_running());
            let live_helper = roles.having(ContainerRole::Helper).find(|helper| pod.final_exit(helper).is_none());
            match running_main.or(live_helper) {
                Some(container) => Work::Helper(container.name.clone()),
                None if sidecars.has_any_to_stop(pod) => Work::Sidecars,
                None => Work::Done,
            }
        }
    }
}

/// On an unreachable node, the task may have started since the kubelet last reported.
fn is_stuck_before_running(drains: &Drains, node: &Node, pod: &Pod) -> bool {
    drains.view.task(&pod.meta.uid).is_some_and(|task| task.is_stuck)
        && !node.is_unreachable()
        && !drains.view.roles(pod).mains().any(Container::has_run)
}
