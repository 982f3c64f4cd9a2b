//! Everything that a plan is made from.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;

use super::{force::Siblings, record::Record};
use crate::model::{Budget, Node, Pod, Text, Uid};

/// A node under drain, at one moment.
pub struct NodeView {
    pub node: Arc<Node>,
    pub record: Record,
    /// Lowest priority first.
    pub pods: Vec<PodOnNode>,
    /// By budget. Only where the drain may force.
    pub siblings: HashMap<Uid, Siblings>,
    pub now: Timestamp,
}

#[derive(Clone)]
pub struct PodOnNode {
    pub pod: Arc<Pod>,
    pub work: Work,
    pub budgets: Vec<Arc<Budget>>,
}

/// What is left of a pod's task.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    NotATask,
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
        matches!(self, Self::Unfinished | Self::SidecarsBeforeHelper)
    }

    pub fn has_sidecars_to_stop(&self) -> bool {
        matches!(self, Self::Sidecars | Self::SidecarsBeforeHelper)
    }

    /// How far the task is, as messages about its sidecars begin.
    pub fn describe_end(&self) -> &'static str {
        if self.is_unfinished() { "its main containers have ended" } else { "its task has finished" }
    }
}
