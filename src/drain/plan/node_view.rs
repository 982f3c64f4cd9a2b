//! Everything that a plan is made from.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::record::DrainRecord;
use crate::model::{Budget, DrainPolicy, Job, Node, Pod, SwitchedOff, Text, Uid};

/// A node under drain, at one moment.
pub struct NodeView {
    pub node: Arc<Node>,
    pub record: DrainRecord,
    /// Lowest priority first.
    pub pods: Vec<PodOnNode>,
    /// By budget. Only where the drain may force.
    pub siblings: HashMap<Uid, BudgetSiblings>,
    /// By budget: its pods that can't be scheduled. Only for budgets that allow no eviction.
    pub unschedulable: HashMap<Uid, Vec<Arc<Pod>>>,
    /// Set where the server forces no pod, whatever the record asks.
    pub force_is_off: Option<SwitchedOff>,
    pub now: Timestamp,
}

#[derive(Clone, Default)]
pub struct PodOnNode {
    pub pod: Arc<Pod>,
    pub work: Work,
    /// How long its sidecars get to end by themselves, once they are all that is left.
    pub flush_time: Duration,
    /// Empty for a pod that is no task.
    pub profile: Text,
    pub profile_policy: Option<DrainPolicy>,
    pub budgets: Vec<Arc<Budget>>,
    pub job: Option<Arc<Job>>,
}

/// What is left of a pod's task.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Work {
    #[default]
    NotATask,
    /// The task is stuck before its start, and so has no work to lose.
    NeverRan,
    Unfinished,
    /// The task's verdict waits for a native helper, which the kubelet ends only once the sidecars are stopped.
    SidecarsBeforeHelper,
    /// The task has its verdict, but this container, which must not be stopped, has not ended.
    Helper(Text),
    /// The task has its verdict, and only sidecars keep its pod alive.
    Sidecars,
    /// Nothing is left but for the kubelet to end the pod.
    Done,
}

impl Work {
    /// Whether the task has no verdict yet, so that an eviction would kill it.
    pub fn is_unfinished(&self) -> bool {
        matches!(self, Self::NeverRan | Self::Unfinished | Self::SidecarsBeforeHelper)
    }

    pub fn has_sidecars_to_stop(&self) -> bool {
        matches!(self, Self::Sidecars | Self::SidecarsBeforeHelper)
    }

    /// How far the task is, as messages about its sidecars begin.
    pub fn describe_end(&self) -> &'static str {
        if self.is_unfinished() { "its main containers have ended" } else { "its task has finished" }
    }
}

/// The youngest pods under one budget: two of each kind, since one may be the pod in question.
pub struct BudgetSiblings(pub Vec<Arc<Pod>>);

impl BudgetSiblings {
    pub fn among<'a>(covered: impl Iterator<Item = &'a Arc<Pod>>) -> Self {
        let mut youngest: [Vec<&Arc<Pod>>; 2] = Default::default();
        for pod in covered.filter(|pod| !pod.phase.is_terminal() && !pod.is_controlled_by("Job")) {
            let of_its_kind = &mut youngest[usize::from(is_ready(pod))];
            of_its_kind.push(pod);
            of_its_kind.sort_by_key(|pod| (Reverse(created(pod)), &pod.meta.name));
            of_its_kind.truncate(2);
        }
        Self(youngest.into_iter().flatten().cloned().collect())
    }
}

/// As the disruption controller counts it.
pub fn is_ready(pod: &Pod) -> bool {
    pod.ready && pod.deletion.is_none()
}

pub fn created(pod: &Pod) -> Timestamp {
    pod.meta.created.unwrap_or(Timestamp::MAX)
}
