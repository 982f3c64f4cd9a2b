//! The steps of a drain, as callers are told of them.

use jiff::Timestamp;

use super::{
    PodStatus,
    rules::Skip,
    wait::{Wait, WaitReason},
};
use crate::model::{Pod, Text, Uid};

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub kind: StepKind,
    /// `None` for a step about the node.
    pub pod: Option<PodName>,
    pub message: String,
    pub time: Timestamp,
    /// How many pods have yet to go.
    pub remaining: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodName {
    pub namespace: Text,
    pub name: Text,
    pub uid: Uid,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StepKind {
    Started,
    /// The call has joined a drain that was under way.
    Attached,
    OptionsChanged,
    Skipped(Skip),
    Waiting {
        reason: WaitReason,
        until: Option<Timestamp>,
    },
    Evicted,
    Forced,
    Gone,
    /// A pod that the drain waited for has finished, and so stays.
    Finished(Skip),
    Drained,

    // Warnings.
    LosesEmptyDir,
    UsesLastTry,

    // A roll's.
    RollStarted,
    RollAttached,
    AwaitsTurn,
    Resumed,
    BackInService,
    NodeDeleted,
    LeftRoll,
    RollComplete,

    // A dry run's.
    WouldRoll,
    WouldCordon,
    WouldEvict,
    WouldForce,
    WouldStopSidecars,
}

/// What a step says, without its pod and time.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub kind: StepKind,
    pub message: String,
}

impl Report {
    pub fn new(kind: StepKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// `None` for an eviction, which is reported once it has its answer.
    pub fn of(status: &PodStatus) -> Option<Self> {
        match status {
            PodStatus::Skipped(skip) => Some(Self::new(StepKind::Skipped(*skip), skip.message())),
            PodStatus::Waiting(wait) => Some(wait.into()),
            PodStatus::Evicting => None,
        }
    }

    pub fn into_step(self, pod: Option<&Pod>, remaining: usize, time: Timestamp) -> Step {
        let pod = pod.map(|Pod { meta, .. }| PodName {
            namespace: meta.namespace.clone(),
            name: meta.name.clone(),
            uid: meta.uid.clone(),
        });
        Step { kind: self.kind, pod, message: self.message, time, remaining }
    }
}

impl From<&Wait> for Report {
    fn from(wait: &Wait) -> Self {
        Self::new(StepKind::Waiting { reason: wait.reason.clone(), until: wait.until }, &wait.message)
    }
}
