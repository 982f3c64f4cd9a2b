//! A drain's decisions. No I/O, and time is an argument.
//!
//! - `record` and `options` are the drain as its node stores it, and `node_view` is the node with its pods.
//! - `planner` gives each pod an action or a `wait_reason`, by the `pod_rules`, the `budgets` and the leader's `attempts`.
//! - `drain_status` decides for the node: whether to pause, and how the drain ends.
//! - `reported` turns one plan after another into the `drain_steps` that callers see.
//! - `roll` decides for many nodes whose turn it is.

pub mod attempts;
pub mod budgets;
pub mod drain_status;
pub mod drain_steps;
pub mod node_view;
pub mod options;
mod planner;
pub mod pod_rules;
pub mod readiness;
pub mod record;
pub mod reported;
pub mod roll;
pub mod wait_reason;

use jiff::Timestamp;

pub use self::planner::plan;
use self::{
    node_view::PodOnNode,
    pod_rules::Skip,
    record::DrainRecord,
    wait_reason::{Wait, WaitReason},
};

pub struct DrainPlan<'a> {
    /// Lowest priority first.
    pub decisions: Vec<PodDecision<'a>>,
    /// When the plan changes, even if nothing else does.
    pub plan_again: Option<Timestamp>,
}

pub struct PodDecision<'a> {
    pub subject: &'a PodOnNode,
    pub status: PodStatus,
    pub action: Option<PodAction>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodStatus {
    /// It stays on the node, and the drain does not wait for it.
    Skipped(Skip),
    Waiting(Wait),
    /// Its eviction is due or under way, and nothing is known to be in its way.
    Evicting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodAction {
    Evict,
    /// Evict, and if a budget refuses, delete.
    Force,
    StopSidecars,
}

impl DrainPlan<'_> {
    /// How many pods have yet to go.
    pub fn remaining(&self) -> usize {
        self.decisions.iter().filter(|decision| !decision.status.is_skipped()).count()
    }

    /// Whether the leader has something to do now: act on a pod, or record the ending.
    pub fn has_work_for_leader(&self) -> bool {
        self.remaining() == 0 || self.decisions.iter().any(|decision| decision.action.is_some())
    }

    /// Replaces a follower's own decisions with the waits that the leader has noted in the record.
    pub fn apply_notes(&mut self, record: &DrainRecord) {
        for decision in &mut self.decisions {
            let pod = &decision.subject.pod;
            if decision.status.is_skipped() || pod.deletion.is_some() {
                continue;
            }
            if let Some(note) = record.notes.get(&pod.meta.uid) {
                decision.status = PodStatus::Waiting(note.clone());
                decision.action = None;
            }
        }
    }
}

impl PodStatus {
    pub fn is_skipped(&self) -> bool {
        matches!(self, Self::Skipped(_))
    }

    pub fn wait(&self) -> Option<&Wait> {
        match self {
            Self::Waiting(wait) => Some(wait),
            Self::Skipped(_) | Self::Evicting => None,
        }
    }

    /// Whether the pod is going, and nothing suggests that it won't be gone soon.
    fn is_leaving(&self) -> bool {
        match self {
            Self::Skipped(_) => false,
            Self::Waiting(wait) => wait.reason == WaitReason::Terminating,
            Self::Evicting => true,
        }
    }
}
