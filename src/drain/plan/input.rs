//! Everything that a plan is made from.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;

use super::{force::Siblings, record::Record};
use crate::model::{Budget, DrainPolicy, Job, Node, Pod, SwitchedOff, Text, Uid};

/// A node under drain, at one moment.
pub struct NodeView {
    pub node: Arc<Node>,
    pub record: Record,
    /// Lowest priority first.
    pub pods: Vec<PodOnNode>,
    /// By budget. Only where the drain may force.
    pub siblings: HashMap<Uid, Siblings>,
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
