//! What a drain is allowed to do.

use serde::{Deserialize, Serialize};

use crate::{
    api::{self, DrainNodeRequest, OverrideBudgets},
    error::Result,
    model::time::Period,
};

const HOUR: u64 = 3600;

/// The default destroys no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub wait_for_tasks: Option<Period>,
    pub timeout: Option<Period>,
    pub evict_unmanaged: bool,
    pub override_budgets: Option<Thresholds>,
    pub override_markers: bool,
    pub honor_safe_to_evict: bool,
    pub wait_for_volumes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thresholds {
    pub grace_period: Period,
    pub interval: Period,
    pub min_pod_age: Period,
    pub min_ready_sibling_age: Period,
    pub min_unready_sibling_age: Period,
}

fn period(field: &'static str, duration: Option<prost_types::Duration>) -> Result<Option<Period>> {
    Ok(api::from_duration(field, duration)?.map(Period::from))
}

impl Options {
    /// These options, with those that `request` sets replaced.
    pub fn updated(self, request: &DrainNodeRequest) -> Result<Self> {
        Ok(Self {
            wait_for_tasks: period("wait_for_tasks", request.wait_for_tasks)?.or(self.wait_for_tasks),
            timeout: period("timeout", request.timeout)?.or(self.timeout).filter(|timeout| !timeout.0.is_zero()),
            evict_unmanaged: request.evict_unmanaged.unwrap_or(self.evict_unmanaged),
            override_budgets: request.override_budgets.map(Thresholds::read).transpose()?.or(self.override_budgets),
            override_markers: request.override_markers.unwrap_or(self.override_markers),
            honor_safe_to_evict: request.honor_safe_to_evict.unwrap_or(self.honor_safe_to_evict),
            wait_for_volumes: request.wait_for_volumes.unwrap_or(self.wait_for_volumes),
        })
    }

    pub fn to_request(self, cluster: &str, node: &str) -> DrainNodeRequest {
        let duration = |period: Period| Some(api::duration(period.0));
        DrainNodeRequest {
            cluster: cluster.into(),
            node: node.into(),
            dry_run: false,
            wait_for_tasks: self.wait_for_tasks.and_then(duration),
            timeout: self.timeout.and_then(duration),
            evict_unmanaged: self.evict_unmanaged.then_some(true),
            override_budgets: self.override_budgets.map(|it| OverrideBudgets {
                grace_period: duration(it.grace_period),
                interval: duration(it.interval),
                min_pod_age: duration(it.min_pod_age),
                min_ready_sibling_age: duration(it.min_ready_sibling_age),
                min_unready_sibling_age: duration(it.min_unready_sibling_age),
            }),
            override_markers: self.override_markers.then_some(true),
            honor_safe_to_evict: self.honor_safe_to_evict.then_some(true),
            wait_for_volumes: self.wait_for_volumes.then_some(true),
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
            thresholds,
        ];
        let set = Vec::from_iter(set.into_iter().flatten());
        if set.is_empty() { "the default options".into() } else { set.join(", ") }
    }
}

impl Thresholds {
    fn read(given: OverrideBudgets) -> Result<Self> {
        let or = |field, duration, seconds| period(field, duration).map(|it| it.unwrap_or(Period::secs(seconds)));
        let OverrideBudgets { min_ready_sibling_age: ready, min_unready_sibling_age: unready, .. } = given;
        Ok(Self {
            grace_period: or("override_budgets.grace_period", given.grace_period, 6 * HOUR)?,
            interval: or("override_budgets.interval", given.interval, 300)?,
            min_pod_age: or("override_budgets.min_pod_age", given.min_pod_age, 72 * HOUR)?,
            min_ready_sibling_age: or("override_budgets.min_ready_sibling_age", ready, HOUR)?,
            min_unready_sibling_age: or("override_budgets.min_unready_sibling_age", unready, 6 * HOUR)?,
        })
    }
}
