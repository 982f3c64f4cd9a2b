//! What a pod's eviction would cost, besides its running work.

use super::{
    Decision, PodStatus,
    input::PodOnNode,
    options::Options,
    steps::{Report, StepKind},
};
use crate::model::{Job, OnDisruption, Pod};

/// On the pods of a Job with `backoffLimitPerIndex`: how often their index has failed before.
pub const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";

/// The warnings about one of `all` the node's decisions.
pub fn about(decision: &Decision<'_>, all: &[Decision<'_>], options: &Options) -> Vec<Report> {
    let pod = &decision.subject.pod;
    let mut warnings = Vec::new();
    if decision.status.is_skipped() || pod.deletion.is_some() {
        return warnings;
    }
    if pod.has_empty_dir && !options.keep_local_data {
        let message = "the data in its emptyDir volumes would be lost; keep_local_data would hold the pod";
        warnings.push(Report::new(StepKind::LosesEmptyDir, message));
    }
    if let Some(job) = &decision.subject.job
        && is_to_be_killed(decision)
    {
        let of_same_job =
            |other: &&Decision<'_>| other.subject.job.as_ref().is_some_and(|it| it.meta.uid == job.meta.uid);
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
fn is_to_be_killed(decision: &Decision<'_>) -> bool {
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
