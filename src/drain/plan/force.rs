//! When a pod may be deleted past its budget.

use std::{cmp::Reverse, sync::Arc};

use jiff::Timestamp;

use super::{
    input::{NodeView, PodOnNode},
    options::Thresholds,
};
use crate::model::{Pod, time, time::Period};

/// The youngest pods under one budget: two of each kind, since one may be the pod in question.
pub struct Siblings(Vec<Arc<Pod>>);

impl Siblings {
    pub fn among<'a>(covered: impl Iterator<Item = &'a Arc<Pod>>) -> Self {
        let mut youngest: [Vec<&Arc<Pod>>; 2] = Default::default();
        for pod in covered.filter(|pod| !pod.phase.is_terminal() && !pod.is_controlled_by("Job")) {
            let of_its_kind = &mut youngest[usize::from(is_ready(pod))];
            of_its_kind.push(pod);
            of_its_kind.sort_by_key(|pod| (Reverse(created(pod)), &pod.meta.name));
            of_its_kind.truncate(2);
        }
        Self(youngest.into_iter().flatten().cloned().collect())
    }
}

/// As the disruption controller counts it.
fn is_ready(pod: &Pod) -> bool {
    pod.ready && pod.deletion.is_none()
}

fn created(pod: &Pod) -> Timestamp {
    pod.meta.created.unwrap_or(Timestamp::MAX)
}

/// A condition that does not hold yet.
#[derive(Debug, PartialEq)]
pub struct Unmet {
    /// The field of `override_budgets`.
    pub threshold: &'static str,
    pub sibling: Option<String>,
    pub until: Timestamp,
}

pub fn unmet_conditions(subject: &PodOnNode, thresholds: &Thresholds, view: &NodeView) -> Vec<Unmet> {
    let condition =
        |threshold, since, Period(age): Period| Unmet { threshold, sibling: None, until: time::after(since, age) };
    let sibling = |threshold, ready: bool, age| {
        let budgets = subject.budgets.iter().filter_map(|budget| view.siblings.get(&budget.meta.uid));
        let others = budgets.flat_map(|siblings| &siblings.0).filter(|pod| pod.meta.uid != subject.pod.meta.uid);
        let youngest = others.filter(|pod| is_ready(pod) == ready).max_by_key(|pod| created(pod))?;
        Some(Unmet { sibling: Some(youngest.meta.name.to_string()), ..condition(threshold, created(youngest), age) })
    };
    let conditions = [
        Some(condition("grace_period", view.record.started, thresholds.grace_period)),
        view.record.last_forced.map(|forced| condition("interval", forced, thresholds.interval)),
        Some(condition("min_pod_age", created(&subject.pod), thresholds.min_pod_age)),
        sibling("min_ready_sibling_age", true, thresholds.min_ready_sibling_age),
        sibling("min_unready_sibling_age", false, thresholds.min_unready_sibling_age),
    ];
    conditions.into_iter().flatten().filter(|condition| view.now < condition.until).collect()
}

impl std::fmt::Display for Unmet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sibling = self.sibling.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        write!(f, "{}{sibling} until {:.0}", self.threshold, self.until)
    }
}
