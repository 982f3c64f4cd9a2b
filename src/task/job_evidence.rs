//! What a Job and its pods have shown so far. It is part of `Evidence`, and so stored as JSON. `job/` reads it.

use jiff::Timestamp;
use rangemap::RangeInclusiveSet;
use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::model::{Goal, Text, Uid};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobEvidence {
    /// It has all that the verdict needs from the Job, which may be gone by then.
    pub ending: Option<JobEnding>,
    /// Some of its tasks that did not succeed, in the order of their verdicts. They can outlast the tasks' retention.
    pub failed_tries: Vec<FailedTry>,
    /// The last pod that it seemed to release, and may have counted as a success all the same.
    pub released: Option<FailedTry>,
    /// How many of its tasks succeeded at least, and with which indexes. These outlast the tasks' retention too.
    pub successes: usize,
    pub succeeded_indexes: RangeInclusiveSet<i32>,
    pub is_gone: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEnding {
    pub kind: EndingKind,
    /// Those of the Job's condition. For a cancellation, the message is the caller's reason.
    pub reason: Text,
    pub message: Text,
    /// When it began. `None` for a deletion that left no time.
    pub since: Option<Timestamp>,
    /// When podherd first saw it.
    pub seen_at: Timestamp,
    /// When podherd saw that Kubernetes is done with the Job, from which the waits for its pods count.
    pub over_since: Option<Timestamp>,
    /// When Kubernetes says that it was done.
    pub finished: Option<Timestamp>,
    pub goal: Goal,
    pub succeeded_pods: i32,
    pub failed_pods: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndingKind {
    Complete,
    Failed,
    /// By `KillJob`.
    Cancelled,
    Deleted,
    /// Its CronJob deleted it to start the next run.
    Replaced,
    /// It disappeared unseen.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedTry {
    pub uid: Uid,
    pub pod_name: Text,
    pub index: Option<i32>,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    /// When its end began, which is when the Job's controller counts it.
    pub time: Option<Timestamp>,
    pub counted: Counted,
    /// Its outcome is about one of its own containers.
    pub names_container: bool,
    #[serde(skip)]
    pub is_guess: bool,
}

/// What the Job's controller can have made of a pod, which goes by its phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Counted {
    AsFailure,
    /// Its phase is Succeeded, or may yet be.
    PossiblyAsSuccess,
    /// It went without showing a final phase.
    Unknown,
}
