use std::{collections::BTreeSet, ops::Range};

use super::Facts;
use crate::{
    api::{Fault, TaskState},
    model::{LabelMatcher, Text},
};

/// Which tasks a search covers. An empty part passes all.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    pub namespaces: BTreeSet<Text>,
    pub pod_names: BTreeSet<Text>,
    pub profiles: BTreeSet<Text>,
    pub keys: BTreeSet<Text>,
    pub nodes: BTreeSet<Text>,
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
            && passes(&self.reasons, &task.reason)
            && self.selector.matches(task.labels)
    }

    pub fn allows_state(&self, state: TaskState) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }

    /// Whether a task that succeeded could match. Most tasks do succeed, so a store keeps the others apart.
    pub fn allows_successes(&self) -> bool {
        self.allows_state(TaskState::Succeeded)
            && (self.faults.is_empty() || self.faults.contains(&Fault::Unspecified))
            && (self.reasons.is_empty() || self.reasons.contains("Completed"))
    }

    pub fn reads_labels(&self) -> bool {
        !self.selector.is_empty()
    }
}
