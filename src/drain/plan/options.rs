//! What a drain is allowed to do.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    api::{
        self, DrainNodeRequest, OverrideBudgets,
        switches::{SwitchChanges, Switches},
    },
    model::{DrainPolicy, Pod, Selector, Text, time::Period},
};

const HOUR: u64 = 3600;

/// The default destroys no work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DrainOptions {
    pub wait_for_tasks: Option<Period>,
    pub timeout: Option<Period>,
    pub override_budgets: Option<Thresholds>,
    #[serde(flatten)]
    pub switches: Switches,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<WorkPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thresholds {
    pub grace_period: Period,
    pub interval: Period,
    pub min_pod_age: Period,
    pub min_ready_sibling_age: Period,
    pub min_unready_sibling_age: Period,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            grace_period: Period::secs(6 * HOUR),
            interval: Period::secs(300),
            min_pod_age: Period::secs(72 * HOUR),
            min_ready_sibling_age: Period::secs(HOUR),
            min_unready_sibling_age: Period::secs(6 * HOUR),
        }
    }
}

/// The options that one call sets. The others stay as they are.
#[derive(Clone, Debug, Default)]
pub struct OptionChanges {
    pub wait_for_tasks: Option<Period>,
    /// Zero removes the timeout.
    pub timeout: Option<Period>,
    pub override_budgets: Option<Thresholds>,
    pub switches: SwitchChanges,
    /// Any replace all earlier ones.
    pub policies: Vec<WorkPolicy>,
}

impl DrainOptions {
    pub fn updated(&self, changes: &OptionChanges) -> Self {
        Self {
            wait_for_tasks: changes.wait_for_tasks.or(self.wait_for_tasks),
            timeout: changes.timeout.or(self.timeout).filter(|timeout| !timeout.0.is_zero()),
            override_budgets: changes.override_budgets.or(self.override_budgets),
            switches: self.switches.updated(changes.switches),
            policies: if changes.policies.is_empty() { self.policies.clone() } else { changes.policies.clone() },
        }
    }

    /// The oldest format of a record that can hold these. A podherd that would ignore one must leave the drain alone.
    pub fn oldest_format(&self) -> u64 {
        let without_switches = if self.policies.is_empty() { 1 } else { 2 };
        self.switches.that_are_on().map(|(_, format)| format).fold(without_switches, u64::max)
    }

    /// The request that would begin a drain with these.
    pub fn to_request(&self, cluster: &str, node: &str) -> DrainNodeRequest {
        let duration = |period: Period| Some(api::duration(period.0));
        let policy = |policy: &WorkPolicy| policy.policy.for_work(&policy.selector.to_string(), &policy.profile);
        DrainNodeRequest {
            cluster: cluster.into(),
            node: node.into(),
            wait_for_tasks: self.wait_for_tasks.and_then(duration),
            timeout: self.timeout.and_then(duration),
            override_budgets: self.override_budgets.map(|it| OverrideBudgets {
                grace_period: duration(it.grace_period),
                interval: duration(it.interval),
                min_pod_age: duration(it.min_pod_age),
                min_ready_sibling_age: duration(it.min_ready_sibling_age),
                min_unready_sibling_age: duration(it.min_unready_sibling_age),
            }),
            policies: self.policies.iter().map(policy).collect(),
            ..self.switches.as_changes().into_request()
        }
    }

    /// Such as `wait_for_tasks=5m, evict_unmanaged`.
    pub fn describe(&self) -> String {
        let timed = |name: &str, period: Period| format!("{name}={}", String::from(period));
        let thresholds = self.override_budgets.map(|it| {
            let all = [
                timed("grace_period", it.grace_period),
                timed("interval", it.interval),
                timed("min_pod_age", it.min_pod_age),
                timed("min_ready_sibling_age", it.min_ready_sibling_age),
                timed("min_unready_sibling_age", it.min_unready_sibling_age),
            ];
            format!("override_budgets({})", all.join(", "))
        });
        let mut set = Vec::from_iter(self.wait_for_tasks.map(|period| timed("wait_for_tasks", period)));
        set.extend(self.timeout.map(|period| timed("timeout", period)));
        set.extend(self.switches.that_are_on().map(|(name, _)| name.to_owned()));
        set.extend(thresholds);
        set.extend(self.policies.iter().map(|policy| format!("the policy {policy}")));
        if set.is_empty() { "the default options".into() } else { set.join(", ") }
    }
}

/// A request's policy for one kind of work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkPolicy {
    pub selector: Selector,
    /// Empty matches any pod, also one that is no task.
    pub profile: Text,
    pub policy: DrainPolicy,
}

impl WorkPolicy {
    pub fn matches(&self, pod: &Pod, profile: &str) -> bool {
        (self.profile.is_empty() || self.profile == profile) && self.selector.matches(&pod.meta.labels)
    }
}

/// As the command line writes it, such as `spark-role=executor:evict` or `profile:kyuubi:1h`.
impl fmt::Display for WorkPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.profile.is_empty() {
            write!(f, "profile:{}:", self.profile)?;
        }
        if !self.selector.0.is_empty() {
            write!(f, "{}:", self.selector)?;
        }
        f.write_str(&String::from(self.policy))
    }
}
