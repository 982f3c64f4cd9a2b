//! The drain as a whole: whether it may act now, and how it ends.

use std::num::NonZeroUsize;

use jiff::Timestamp;

use super::{
    DrainPlan,
    attempts::Attempts,
    node_view::NodeView,
    record::{DrainRecord, RecordState},
    wait_reason::{Wait, WaitReason},
};
use crate::{
    model::{Node, time},
    reconciler::LEADER_PATIENCE,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrainEnding {
    Drained,
    TimedOut,
    Cancelled,
    /// The node was uncordoned, or the drain's record taken off it.
    Withdrawn,
    NodeDeleted,
}

/// The record of the drain `id` while that goes on, and else how the node says that it has ended.
pub fn ongoing(node: &Node, id: &str, now: Timestamp) -> Result<DrainRecord, DrainEnding> {
    let record = DrainRecord::in_force(node, now).filter(|record| record.id == id).ok_or(DrainEnding::Withdrawn)?;
    match record.state {
        RecordState::Draining => Ok(record),
        RecordState::Drained => Err(DrainEnding::Drained),
        RecordState::TimedOut => Err(DrainEnding::TimedOut),
        RecordState::Cancelled => Err(DrainEnding::Cancelled),
    }
}

/// When callers stop waiting for a leader to record the timeout.
pub fn callers_deadline(record: &DrainRecord) -> Option<Timestamp> {
    Some(time::after(record.deadline()?, LEADER_PATIENCE))
}

/// Why no pod may be touched for now.
#[derive(Clone, Debug, PartialEq)]
pub enum Pause {
    /// A watch is down or behind, as this says.
    CacheStale(String),
    /// This many older drains are under way.
    Queued(NonZeroUsize),
}

impl Pause {
    pub fn wait(&self) -> Wait {
        match self {
            Self::CacheStale(why) => Wait::new(WaitReason::CacheStale, format!("nothing is done for now: {why}")),
            Self::Queued(limit) => Wait::new(
                WaitReason::Queued,
                format!("at most {limit} nodes are drained at once (drain.max_concurrent), oldest drain first"),
            ),
        }
    }
}

/// Whether the drain needs a leader now. A queued one does only to end, which spares a long queue its Leases.
pub fn needs_leader(view: &NodeView, plan: &DrainPlan<'_>, pause: Option<&Pause>) -> bool {
    !matches!(pause, Some(Pause::Queued(_))) || plan.remaining() == 0 || !view.record.is_open(view.now)
}

/// Where a drain stands, as its leader sees it.
pub struct Standing {
    pause: Option<Pause>,
    /// The timeout has passed.
    is_late: bool,
    /// The cache shows no pod to remove, and no request is under way.
    looks_empty: bool,
    /// No evicted pod is expected back.
    has_settled: bool,
}

impl Standing {
    pub fn of(view: &NodeView, plan: &DrainPlan<'_>, attempts: &Attempts, pause: Option<Pause>) -> Self {
        Self {
            pause,
            is_late: view.record.deadline().is_some_and(|deadline| deadline <= view.now),
            looks_empty: plan.remaining() == 0 && !attempts.awaits_any_answer(),
            has_settled: attempts.returns_by <= view.now,
        }
    }

    pub fn may_act_on_pods(&self) -> bool {
        self.pause.is_none() && !self.is_late
    }

    pub fn may_write_record(&self) -> bool {
        !matches!(self.pause, Some(Pause::CacheStale(_)))
    }

    /// Whether the drain would end now, were it not for something about the node itself.
    pub fn is_due_to_end(&self) -> bool {
        self.looks_empty || self.is_late
    }

    /// Whether to ask the API server if the node is as empty as it looks.
    pub fn needs_confirmation(&self) -> bool {
        self.looks_empty && (self.has_settled || self.is_late)
    }

    /// The pause that callers are told of. The queue does not keep an empty node from ending.
    pub fn pause_to_report(&self) -> Option<Wait> {
        match &self.pause {
            Some(Pause::Queued(_)) if self.looks_empty => None,
            pause => pause.as_ref().map(Pause::wait),
        }
    }

    /// The state to record. Only the API server's confirmation makes a node drained, and it wins over the timeout.
    pub fn next_state(&self, is_confirmed_empty: bool) -> RecordState {
        if is_confirmed_empty {
            RecordState::Drained
        } else if self.is_late {
            RecordState::TimedOut
        } else {
            RecordState::Draining
        }
    }
}
