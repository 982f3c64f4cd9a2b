//! Batch Jobs, and the Events about them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Condition, Meta, Text};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub meta: Meta,
    /// When its deletion began, while a finalizer holds it.
    pub deleted_at: Option<Timestamp>,
    /// The name of the CronJob that controls it, if one does.
    pub cron_job: Text,

    pub parallelism: i32,
    pub goal: Goal,
    pub is_suspended: bool,
    pub backoff_limit: Option<i32>,
    pub backoff_limit_per_index: Option<i32>,
    pub on_disruption: OnDisruption,

    /// When it was started or last resumed.
    pub start_time: Option<Timestamp>,
    pub active: i32,
    pub succeeded: i32,
    pub failed: i32,
    /// Those that are true.
    pub conditions: Box<[Condition]>,
}

/// What a Job's pod failure policy makes of an evicted pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnDisruption {
    /// It uses up a try.
    #[default]
    Count,
    Ignore,
    /// The Job, or the pod's index, fails at once.
    Fail,
}

/// Which pods have to succeed for a Job to. Stored as JSON, with the evidence of a Job that is ending.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Goal {
    /// `None` where one success is enough.
    pub completions: Option<i32>,
    pub is_indexed: bool,
    /// The success policy. Any one rule is enough.
    pub rules: Vec<SuccessRule>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SuccessRule {
    /// The first and last index of each range that counts. Empty means all indexes.
    pub ranges: Vec<(i32, i32)>,
    /// How many of them have to succeed. `None` means all.
    pub count: Option<i32>,
}

impl Job {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// Whether its outcome is decided, though its pods may still be stopping.
    pub fn has_result(&self) -> bool {
        ["Complete", "SuccessCriteriaMet", "Failed", "FailureTarget"].iter().any(|kind| self.condition(kind).is_some())
    }

    /// Whether it has fewer pods than its controller wants.
    pub fn lacks_pods(&self) -> bool {
        let left = match self.goal.completions {
            Some(completions) => completions.saturating_sub(self.succeeded),
            None if self.succeeded > 0 => 0,
            None => i32::MAX,
        };
        !self.is_suspended && self.active < self.parallelism.min(left)
    }
}
