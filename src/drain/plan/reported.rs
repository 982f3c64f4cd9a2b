//! Turns one plan after another into steps, so that callers hear only of what has changed.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    DrainPlan, PodDecision, PodStatus,
    attempts::Attempts,
    drain_steps::{self, Report, Step},
    node_view::NodeView,
    options::DrainOptions,
    wait_reason::{Wait, WaitReason, some_of},
};
use crate::{
    api::DrainStep,
    model::{Pod, Uid},
};

/// What callers have been told of a drain, and the steps that they have yet to get.
#[derive(Default)]
pub struct ReportedDrain {
    pods: BTreeMap<Uid, ReportedPod>,
    node_wait: Option<Wait>,
    /// `None` before the first plan.
    options: Option<DrainOptions>,
    /// How many of `pods` are not skipped.
    remaining: usize,
    unsent: Vec<Step>,
    is_summary_outdated: bool,
}

struct ReportedPod {
    pod: Arc<Pod>,
    /// `None` before the first.
    status: Option<PodStatus>,
    is_skipped: bool,
    was_removed: bool,
    warnings: Vec<Report>,
}

/// New steps, and the summary after them: the warnings, waits and skips that apply now.
pub struct StepUpdate {
    pub steps: Vec<Step>,
    pub summary: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    Evicted,
    Forced,
}

impl ReportedDrain {
    /// Notes how `plan` differs from the last. A pod whose eviction awaits its answer is left as it was.
    pub fn note_plan(&mut self, view: &NodeView, plan: &DrainPlan<'_>, node_wait: Option<Wait>, attempts: &Attempts) {
        let now = view.now;
        for decision in &plan.decisions {
            self.add_pod(decision);
        }
        self.note_options(&view.record.options, now);
        let present: HashSet<&Uid> = plan.decisions.iter().map(|it| &it.subject.pod.meta.uid).collect();
        self.remove_pods(|uid| !present.contains(uid) && !attempts.awaits_answer(uid), now);
        for decision in &plan.decisions {
            let warnings = drain_steps::warnings_about(decision, &plan.decisions, &view.record.options);
            self.note_warnings(&decision.subject.pod, warnings, now);
            if !attempts.awaits_answer(&decision.subject.pod.meta.uid) {
                self.note_status(decision, now);
            }
        }
        if self.node_wait != node_wait {
            if let Some(wait) = &node_wait {
                self.push(wait.into(), None, now);
            }
            self.node_wait = node_wait;
            self.is_summary_outdated = true;
        }
    }

    /// Notes, once, that the pod was evicted or forced.
    pub fn note_removal(&mut self, pod: &Pod, removal: Removal, now: Timestamp) {
        let Some(reported) = self.pods.get_mut(&pod.meta.uid) else { return };
        if reported.was_removed || reported.is_skipped {
            return;
        }
        reported.was_removed = true;
        let report = match removal {
            Removal::Evicted => Report::new(DrainStep::Evicted, "Evicted", "its eviction was accepted"),
            Removal::Forced => Report::new(DrainStep::Forced, "OverrideBudgets", "it was deleted past its budget"),
        };
        self.push(report, Some(pod), now);
    }

    /// Notes that the node is drained. Its pods count as gone, since the watch on them can be behind the one on nodes.
    pub fn note_drained(&mut self, node: &str, now: Timestamp) {
        self.remove_pods(|_| true, now);
        self.node_wait = None;
        self.push(Report::new(DrainStep::Done, "Drained", format!("the node {node} is drained")), None, now);
    }

    /// Takes what callers have yet to get. `None` if nothing has changed.
    pub fn take_update(&mut self, now: Timestamp) -> Option<StepUpdate> {
        if !self.is_summary_outdated {
            return None;
        }
        self.is_summary_outdated = false;
        let steps = std::mem::take(&mut self.unsent);
        let mut summary = Vec::new();
        if let Some(wait) = &self.node_wait {
            summary.push(Report::from(wait).into_step(None, self.remaining, now));
        }
        for ReportedPod { pod, status, warnings, .. } in self.pods.values() {
            summary.extend(warnings.iter().map(|warning| warning.clone().into_step(Some(pod), self.remaining, now)));
            if let Some(report) = status.as_ref().and_then(Report::of) {
                summary.push(report.into_step(Some(pod), self.remaining, now));
            }
        }
        summary.extend(steps.last().filter(|step| step.step() == DrainStep::Done).cloned());
        Some(StepUpdate { steps, summary })
    }

    /// The waits that followers can't work out, keyed as in `Record::notes`.
    pub fn leader_only_waits(&self) -> impl Iterator<Item = (Uid, &Wait)> {
        let node = self.node_wait.iter().map(|wait| (Uid::default(), wait));
        let pods = self.pods.iter().filter_map(|(uid, reported)| Some((uid.clone(), reported.wait()?)));
        node.chain(pods).filter(|(_, wait)| wait.is_leader_only)
    }

    /// What is left, and why, such as `etl/report (RunningTask)`.
    pub fn describe_remaining(&self) -> String {
        let node = self.node_wait.iter().map(|wait| format!("the node ({})", wait.reason));
        let pods = self.pods.values().filter(|reported| !reported.is_skipped).map(|reported| {
            let reason = reported.wait().map_or("Evicting", |wait| wait.reason.as_ref());
            format!("{}/{} ({reason})", reported.pod.meta.namespace, reported.pod.meta.name)
        });
        let remaining = some_of(node.chain(pods));
        if remaining.is_empty() { "pods that this call did not see".into() } else { remaining }
    }

    fn add_pod(&mut self, decision: &PodDecision<'_>) {
        let pod = &decision.subject.pod;
        if self.pods.contains_key(&pod.meta.uid) {
            return;
        }
        let is_skipped = decision.status.is_skipped();
        if !is_skipped {
            self.remaining += 1;
        }
        let reported =
            ReportedPod { pod: pod.clone(), status: None, is_skipped, was_removed: false, warnings: Vec::new() };
        self.pods.insert(pod.meta.uid.clone(), reported);
    }

    fn note_options(&mut self, options: &DrainOptions, now: Timestamp) {
        match &self.options {
            None => self.is_summary_outdated = true,
            Some(earlier) if earlier != options => {
                let message = format!("the drain goes on with {}", options.describe());
                self.push(Report::new(DrainStep::OptionsChanged, "OptionsChanged", message), None, now);
            }
            Some(_) => {}
        }
        self.options = Some(options.clone());
    }

    /// Sends the warnings that the pod did not have before.
    fn note_warnings(&mut self, pod: &Pod, warnings: Vec<Report>, now: Timestamp) {
        let Some(reported) = self.pods.get_mut(&pod.meta.uid) else { return };
        if reported.warnings == warnings {
            return;
        }
        let earlier = std::mem::replace(&mut reported.warnings, warnings.clone());
        self.is_summary_outdated = true;
        for warning in warnings.into_iter().filter(|warning| !earlier.contains(warning)) {
            self.push(warning, Some(pod), now);
        }
    }

    fn note_status(&mut self, decision: &PodDecision<'_>, now: Timestamp) {
        let pod = &decision.subject.pod;
        let Some(reported) = self.pods.get_mut(&pod.meta.uid) else { return };
        if reported.status.as_ref() == Some(&decision.status) {
            return;
        }
        let was_skipped = reported.is_skipped;
        reported.is_skipped = decision.status.is_skipped();
        reported.status = Some(decision.status.clone());
        self.remaining = self.remaining + usize::from(was_skipped) - usize::from(reported.is_skipped);
        self.is_summary_outdated = true;

        let report = match &decision.status {
            PodStatus::Skipped(skip) if !was_skipped && pod.phase.is_terminal() => {
                Some(Report::new(DrainStep::Gone, skip.as_ref(), skip.message()))
            }
            // That an evicted pod is shutting down is no news.
            PodStatus::Waiting(wait) if reported.was_removed && wait.reason == WaitReason::Terminating => None,
            status => Report::of(status),
        };
        if let Some(report) = report {
            self.push(report, Some(pod), now);
        }
    }

    fn remove_pods(&mut self, is_gone: impl Fn(&Uid) -> bool, now: Timestamp) {
        let gone = Vec::from_iter(self.pods.extract_if(.., |uid, _| is_gone(uid)));
        for (_, reported) in gone {
            self.is_summary_outdated = true;
            if !reported.is_skipped {
                self.remaining -= 1;
                self.push(Report::new(DrainStep::Gone, "Gone", "it has left the node"), Some(&reported.pod), now);
            }
        }
    }

    fn push(&mut self, report: Report, pod: Option<&Pod>, now: Timestamp) {
        self.unsent.push(report.into_step(pod, self.remaining, now));
        self.is_summary_outdated = true;
    }
}

impl ReportedPod {
    fn wait(&self) -> Option<&Wait> {
        self.status.as_ref()?.wait()
    }
}
