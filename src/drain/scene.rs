//! Everything that a plan is made from, copied out of the cache.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;

use super::{force::Siblings, record::Record};
use crate::{
    api::ContainerRole,
    herd::{Herd, Standing},
    model::{Budget, Node, Pod, Text, Uid},
};

pub struct Scene {
    pub node: Arc<Node>,
    pub record: Record,
    /// Lowest priority first.
    pub residents: Vec<Resident>,
    /// By budget. Only where the drain may force.
    pub siblings: HashMap<Uid, Siblings>,
    pub now: Timestamp,
}

/// A pod on the node.
#[derive(Clone)]
pub struct Resident {
    pub pod: Arc<Pod>,
    pub work: Work,
    pub budgets: Vec<Arc<Budget>>,
}

/// What is left of a pod's task.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    NotATask,
    Unfinished,
    /// The task has its verdict, but this container, which must not be stopped, has not ended.
    Helper(Text),
    /// The task has its verdict, and only sidecars keep its pod alive.
    Sidecars,
    /// Nothing is left but for the kubelet to end the pod.
    Done,
}

impl Scene {
    /// Takes the cache's lock, which the caller must not hold.
    pub fn gather(herd: &Herd, node: Arc<Node>, record: Record, pods: Vec<Arc<Pod>>, now: Timestamp) -> Self {
        let cache = herd.cache();
        let resident = |pod: Arc<Pod>| {
            let mut budgets = Vec::from_iter(cache.budgets_of(&pod).cloned());
            budgets.sort_by(|a, b| a.meta.name.cmp(&b.meta.name));
            Resident { work: Work::of(herd, &pod), budgets, pod }
        };
        let mut residents = Vec::from_iter(pods.into_iter().map(resident));
        residents.sort_unstable_by(|a, b| a.order().cmp(&b.order()));

        let mut siblings = HashMap::new();
        if record.options.override_budgets.is_some() {
            for budget in residents.iter().flat_map(|resident| &resident.budgets) {
                let covered = || cache.pods.in_namespace(&budget.meta.namespace).filter(|pod| budget.covers(pod));
                siblings.entry(budget.meta.uid.clone()).or_insert_with(|| Siblings::among(covered()));
            }
        }
        Self { node, record, residents, siblings, now }
    }

    pub fn from_cache(herd: &Herd, node: Arc<Node>, record: Record, now: Timestamp) -> Self {
        let pods = herd.cache().pods_on(&node.meta.name).cloned().collect();
        Self::gather(herd, node, record, pods, now)
    }
}

impl Resident {
    fn order(&self) -> (i32, &str, &str) {
        (self.pod.priority, &self.pod.meta.namespace, &self.pod.meta.name)
    }
}

impl Work {
    fn of(herd: &Herd, pod: &Pod) -> Self {
        match herd.standing(pod) {
            Standing::NotATask => return Self::NotATask,
            Standing::Unfinished => return Self::Unfinished,
            Standing::Finished => {}
        }
        let roles = herd.roles(pod);
        let unended = |role| roles.having(role).find(|container| pod.final_exit(container).is_none());
        let busy = roles.mains().find(|main| main.is_running()).or_else(|| unended(ContainerRole::Helper));
        match busy {
            Some(container) => Self::Helper(container.name.clone()),
            None if unended(ContainerRole::Sidecar).is_some() => Self::Sidecars,
            None => Self::Done,
        }
    }
}
