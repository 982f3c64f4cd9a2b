//! What a drain is allowed to do.

use serde::{Deserialize, Serialize};

use super::policy::WorkPolicy;
use crate::model::time::Period;

const HOUR: u64 = 3600;

/// The default destroys no work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub wait_for_tasks: Option<Period>,
    pub timeout: Option<Period>,
    pub evict_unmanaged: bool,
    pub override_budgets: Option<Thresholds>,
    pub override_markers: bool,
    pub honor_safe_to_evict: bool,
    pub wait_for_volumes: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_local_data: bool,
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
    pub evict_unmanaged: Option<bool>,
    pub override_budgets: Option<Thresholds>,
    pub override_markers: Option<bool>,
    pub honor_safe_to_evict: Option<bool>,
    pub wait_for_volumes: Option<bool>,
    pub keep_local_data: Option<bool>,
    /// Any replace all earlier ones.
    pub policies: Vec<WorkPolicy>,
}

impl Options {
    pub fn updated(&self, changes: &OptionChanges) -> Self {
        Self {
            wait_for_tasks: changes.wait_for_tasks.or(self.wait_for_tasks),
            timeout: changes.timeout.or(self.timeout).filter(|timeout| !timeout.0.is_zero()),
            evict_unmanaged: changes.evict_unmanaged.unwrap_or(self.evict_unmanaged),
            override_budgets: changes.override_budgets.or(self.override_budgets),
            override_markers: changes.override_markers.unwrap_or(self.override_markers),
            honor_safe_to_evict: changes.honor_safe_to_evict.unwrap_or(self.honor_safe_to_evict),
            wait_for_volumes: changes.wait_for_volumes.unwrap_or(self.wait_for_volumes),
            keep_local_data: changes.keep_local_data.unwrap_or(self.keep_local_data),
            policies: if changes.policies.is_empty() { self.policies.clone() } else { changes.policies.clone() },
        }
    }

    /// Such as `wait_for_tasks=5m, evict_unmanaged`.
    pub fn describe(&self) -> String {
        let timed = |name: &str, period: Period| format!("{name}={}", String::from(period));
        let flag = |name: &str, is_set: bool| is_set.then(|| name.to_owned());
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
        let set = [
            self.wait_for_tasks.map(|period| timed("wait_for_tasks", period)),
            self.timeout.map(|period| timed("timeout", period)),
            flag("evict_unmanaged", self.evict_unmanaged),
            flag("override_markers", self.override_markers),
            flag("honor_safe_to_evict", self.honor_safe_to_evict),
            flag("wait_for_volumes", self.wait_for_volumes),
            flag("keep_local_data", self.keep_local_data),
            thresholds,
        ];
        let policies = self.policies.iter().map(|policy| format!("the policy {policy}"));
        let set = Vec::from_iter(set.into_iter().flatten().chain(policies));
        if set.is_empty() { "the default options".into() } else { set.join(", ") }
    }
}
