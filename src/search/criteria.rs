//! Which tasks a search covers, and which of them a page holds.

use std::{cmp::Ordering, collections::BTreeSet, ops::Range, sync::Arc};

use super::facts::Facts;
use crate::{
    api::{Fault, TaskState},
    model::{LabelMatcher, Text, Uid},
    work::{Kind, Snapshot},
};

/// Which tasks or Jobs a search covers. An empty part passes all.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    pub kind: Kind,
    pub namespaces: BTreeSet<Text>,
    pub pod_names: BTreeSet<Text>,
    pub profiles: BTreeSet<Text>,
    pub keys: BTreeSet<Text>,
    pub nodes: BTreeSet<Text>,
    pub workloads: BTreeSet<Text>,
    pub cron_jobs: BTreeSet<Text>,
    /// A Job also passes by the reason of its condition.
    pub reasons: BTreeSet<Text>,
    pub states: BTreeSet<TaskState>,
    pub faults: BTreeSet<Fault>,
    pub selector: LabelMatcher,
    pub is_stuck: Option<bool>,
    /// In milliseconds. With it, only ended tasks match, and the search reaches into the history.
    pub ended: Option<Range<i64>>,
}

impl Criteria {
    pub fn matches(&self, task: &Facts<'_>) -> bool {
        let passes = |allowed: &BTreeSet<Text>, value: &str| allowed.is_empty() || allowed.contains(value);
        self.allows_state(task.state)
            && (self.faults.is_empty() || self.faults.contains(&task.fault))
            && self.is_stuck.is_none_or(|is_stuck| is_stuck == task.is_stuck)
            && self.ended.as_ref().is_none_or(|ended| task.state.is_terminal() && ended.contains(&task.time))
            && passes(&self.namespaces, task.namespace)
            && passes(&self.pod_names, task.pod_name)
            && passes(&self.profiles, task.profile)
            && passes(&self.keys, task.key)
            && passes(&self.nodes, task.node)
            && passes(&self.workloads, &task.workload)
            && passes(&self.cron_jobs, task.cron_job)
            && (passes(&self.reasons, &task.reason) || passes(&self.reasons, &task.condition_reason))
            && self.selector.matches(&task.labels)
    }

    /// Whether every part is empty.
    pub fn passes_all(&self) -> bool {
        let Self { namespaces, profiles, nodes, workloads, cron_jobs, reasons, .. } = self;
        [namespaces, profiles, nodes, workloads, cron_jobs, reasons].iter().all(|allowed| allowed.is_empty())
            && !self.reads_labels_or_names()
            && self.states.is_empty()
            && self.faults.is_empty()
            && self.is_stuck.is_none()
            && self.ended.is_none()
    }

    pub fn allows_state(&self, state: TaskState) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }

    /// Whether a task that succeeded could match. Most tasks do succeed, so a store keeps the others apart.
    pub fn allows_successes(&self) -> bool {
        self.allows_state(TaskState::Succeeded)
            && (self.faults.is_empty() || self.faults.contains(&Fault::Unspecified))
            && (self.reasons.is_empty() || self.reasons.contains("Completed") || self.kind == Kind::Job)
    }

    /// These are the large part of a task's facts, so a store may keep them apart.
    pub fn reads_labels_or_names(&self) -> bool {
        !(self.selector.is_empty() && self.pod_names.is_empty() && self.keys.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    ByUid,
    OldestFirst,
    NewestFirst,
}

/// A task's place in any order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    /// As in `Facts`.
    pub time: i64,
    pub uid: Uid,
}

/// Which of the matching tasks to return.
#[derive(Clone, Debug)]
pub struct Page {
    pub order: Order,
    /// The last task of the page before.
    pub after: Option<Position>,
    pub limit: usize,
    /// A store may stop once the tasks that it has found, without the last, take more than this.
    pub max_bytes: usize,
}

impl Position {
    pub fn of(task: &Snapshot) -> Self {
        Self { time: Facts::of(task).time, uid: task.uid.clone() }
    }
}

impl Order {
    fn compare(self, a: (i64, &str), b: (i64, &str)) -> Ordering {
        match self {
            Self::ByUid => a.1.cmp(b.1),
            Self::OldestFirst => a.cmp(&b),
            Self::NewestFirst => b.cmp(&a),
        }
    }
}

impl Page {
    /// Whether the task comes after the page before.
    pub fn may_hold(&self, task: &Facts<'_>) -> bool {
        self.after.as_ref().is_none_or(|last| self.order.compare((last.time, &last.uid), (task.time, task.uid)).is_lt())
    }

    /// The first of `tasks`, in order. Of two versions of a task, the one that is given first counts.
    pub fn select(&self, tasks: impl IntoIterator<Item = (i64, Arc<Snapshot>)>) -> Vec<Arc<Snapshot>> {
        let mut tasks = Vec::from_iter(tasks);
        tasks.sort_by(|(a_time, a), (b_time, b)| self.order.compare((*a_time, &a.uid), (*b_time, &b.uid)));
        tasks.dedup_by(|(_, later), (_, earlier)| later.uid == earlier.uid);
        tasks.into_iter().take(self.limit).map(|(_, task)| task).collect()
    }
}
