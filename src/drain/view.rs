//! Copies a plan's input out of the cache.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;

use super::{
    Drains,
    plan::{
        force::Siblings,
        input::{NodeView, PodOnNode, Work},
        record::Record,
    },
};
use crate::{
    api::ContainerRole,
    herd::TaskStatus,
    model::{Node, Pod},
};

/// Takes the cache's lock, which the caller must not hold.
pub fn gather(drains: &Drains, node: Arc<Node>, record: Record, mut pods: Vec<Arc<Pod>>, now: Timestamp) -> NodeView {
    pods.sort_unstable_by(|a, b| order(a).cmp(&order(b)));
    let with_work = |pod: Arc<Pod>| PodOnNode { work: work_of(drains, &pod), budgets: Vec::new(), pod };
    let mut pods = Vec::from_iter(pods.into_iter().map(with_work));

    let cache = drains.view.cache();
    for PodOnNode { pod, budgets, .. } in &mut pods {
        budgets.extend(cache.budgets_of(pod).cloned());
        budgets.sort_by(|a, b| a.meta.name.cmp(&b.meta.name));
    }
    let mut siblings = HashMap::new();
    if record.options.override_budgets.is_some() {
        for budget in pods.iter().flat_map(|pod| &pod.budgets) {
            let covered = || cache.pods.in_namespace(&budget.meta.namespace).filter(|pod| budget.covers(pod));
            siblings.entry(budget.meta.uid.clone()).or_insert_with(|| Siblings::among(covered()));
        }
    }
    NodeView { node, record, pods, siblings, now }
}

fn order(pod: &Pod) -> (i32, &str, &str) {
    (pod.priority, &pod.meta.namespace, &pod.meta.name)
}

fn work_of(drains: &Drains, pod: &Pod) -> Work {
    let sidecars = &drains.sidecars;
    match drains.view.task_status(pod) {
        TaskStatus::NotATask => Work::NotATask,
        TaskStatus::Unfinished if sidecars.awaits_native_helper(pod) && sidecars.has_any_to_stop(pod) => {
            Work::SidecarsBeforeHelper
        }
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
