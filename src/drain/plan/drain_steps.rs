//! The steps of a drain and of its dry run, as callers are told of them.

use jiff::Timestamp;

use super::{
    PodAction, PodDecision, PodStatus,
    attempts::Attempts,
    node_view::{NodeView, PodOnNode, Work},
    options::DrainOptions,
    planner::plan,
    pod_rules::{INDEX_FAILURES, Skip},
    wait_reason::{Wait, WaitReason},
};
use crate::{
    drain::config::DrainConfig,
    model::{Job, OnDisruption, Pod, Text, Uid},
};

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

/// What the pod's eviction would cost, besides its running work. `all` are the decisions for its node.
pub fn warnings_about(decision: &PodDecision<'_>, all: &[PodDecision<'_>], options: &DrainOptions) -> Vec<Report> {
    let pod = &decision.subject.pod;
    let mut warnings = Vec::new();
    if decision.status.is_skipped() || pod.deletion.is_some() {
        return warnings;
    }
    if pod.has_empty_dir && !options.switches.keep_local_data {
        let message = "the data in its emptyDir volumes would be lost; the option keep_local_data would hold the pod";
        warnings.push(Report::new(StepKind::LosesEmptyDir, message));
    }
    if let Some(job) = &decision.subject.job
        && is_to_be_killed(decision)
    {
        let of_same_job =
            |other: &&PodDecision<'_>| other.subject.job.as_ref().is_some_and(|it| it.meta.uid == job.meta.uid);
        let evictions = all.iter().filter(of_same_job).filter(|other| is_to_be_killed(other)).count();
        if uses_last_try(job, pod, evictions) {
            let message =
                format!("its eviction would use up the last try of the Job {}, which then fails", job.meta.name);
            warnings.push(Report::new(StepKind::UsesLastTry, message));
        }
    }
    warnings
}

/// Whether the drain evicts the pod's unfinished task, now or at a time that is set.
fn is_to_be_killed(decision: &PodDecision<'_>) -> bool {
    let PodOnNode { pod, work, .. } = decision.subject;
    let is_due = match &decision.status {
        PodStatus::Skipped(_) => false,
        PodStatus::Waiting(wait) => wait.until.is_some() || wait.reason.is_budget(),
        PodStatus::Evicting => true,
    };
    is_due && work.is_unfinished() && pod.deletion.is_none()
}

/// Whether the Job fails if `pod` is evicted, as one of so many `evictions` of its pods.
fn uses_last_try(job: &Job, pod: &Pod, evictions: usize) -> bool {
    match job.on_disruption {
        OnDisruption::Ignore => return false,
        OnDisruption::Fail => return true,
        OnDisruption::Count => {}
    }
    let index_failures = pod.meta.annotations.get(INDEX_FAILURES).and_then(|count| count.parse::<i32>().ok());
    if job.backoff_limit_per_index.zip(index_failures).is_some_and(|(limit, failures)| failures >= limit) {
        return true;
    }
    let failures = job.failed.saturating_add(evictions.try_into().unwrap_or(i32::MAX));
    job.backoff_limit.is_some_and(|limit| failures > limit)
}

/// A dry run: the first plan, spelled out.
pub fn dry_run(view: &NodeView, config: &DrainConfig) -> Vec<Step> {
    let plan = plan(view, &Attempts::default(), config);
    let remaining = plan.remaining();
    let node = &view.node.meta.name;
    let cordon = if view.node.unschedulable { "stay" } else { "be" };
    let message =
        format!("the node {node} would {cordon} cordoned, and drained with {}", view.record.options.describe());
    let mut steps = vec![Report::new(StepKind::WouldCordon, message).into_step(None, remaining, view.now)];

    for decision in &plan.decisions {
        let pod = &decision.subject.pod;
        steps.push(dry_run_report(decision).into_step(Some(pod), remaining, view.now));
        for warning in warnings_about(decision, &plan.decisions, &view.record.options) {
            steps.push(warning.into_step(Some(pod), remaining, view.now));
        }
    }
    steps
}

fn dry_run_report(decision: &PodDecision<'_>) -> Report {
    let work = &decision.subject.work;
    match (decision.action, Report::of(&decision.status)) {
        (Some(PodAction::Force), _) => {
            Report::new(StepKind::WouldForce, "it would be deleted past its disruption budget")
        }
        (Some(PodAction::StopSidecars), _) => Report::new(
            StepKind::WouldStopSidecars,
            format!("{}, so its sidecars would be stopped", work.describe_end()),
        ),
        (_, Some(report)) => report,
        (_, None) if *work == Work::NeverRan => Report::new(
            StepKind::WouldEvict,
            "it would be evicted: its task is stuck and never ran, so no work is lost",
        ),
        (_, None) if work.is_unfinished() => {
            Report::new(StepKind::WouldEvict, "it would be evicted, which kills its task")
        }
        (_, None) => Report::new(StepKind::WouldEvict, "it would be evicted"),
    }
}
