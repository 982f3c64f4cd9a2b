//! What an unfinished Job says about itself: its reason, and whether it is stuck.

use jiff::Timestamp;

use super::{
    advance::Observation,
    ending,
    pods::{Pods, Waiting},
};
use crate::{
    model::{Job, time},
    task::{EndingKind, JobEnding, JobEvidence, Reason, Timers},
};

#[derive(Default)]
pub struct Progress {
    pub waiting: Option<Waiting>,
    pub is_stuck: bool,
}

pub fn assess(evidence: &JobEvidence, pods: &Pods, seen: &Observation<'_>, timers: &mut Timers) -> Progress {
    let mut stuck_since = |waiting: Waiting, since: Option<Timestamp>| {
        let deadline = since.map(|since| time::after(since, seen.stuck_after));
        deadline.inspect(|deadline| timers.wake_at(*deadline));
        Progress { waiting: Some(waiting), is_stuck: deadline.is_some_and(|deadline| deadline <= seen.now) }
    };
    if let Some(ending) = &evidence.ending {
        let progress = stuck_since(of_ending(ending), Some(ending.since.unwrap_or(ending.seen_at)));
        return Progress { is_stuck: progress.is_stuck || !pods.stuck.is_empty(), ..progress };
    }
    let Some(job) = seen.job else { return Progress::default() };
    if job.is_suspended || job.parallelism == 0 {
        let message = if job.is_suspended { "the Job is suspended" } else { "the Job's parallelism is 0" };
        return stuck_since(Waiting { reason: Reason::Suspended, message: message.into() }, None);
    }
    if let Some(waiting) = pods.stuck.values().next() {
        return Progress { waiting: Some(waiting.clone()), is_stuck: true };
    }

    // While one of its tasks is at work, the Job is not stuck, whatever else holds it up.
    let last_progress =
        [job.meta.created, job.start_time, pods.last_creation, pods.last_end].into_iter().flatten().max();
    let idle_since = if pods.unfinished.is_empty() { last_progress } else { None };
    if let Some(waiting) = create_failure(job, pods, seen) {
        return stuck_since(waiting, idle_since);
    }
    if let Some(waiting) = pods.held_up.values().next().or(pods.kept_open.values().next()) {
        return stuck_since(waiting.clone(), idle_since);
    }
    if !pods.unfinished.is_empty() || !job.lacks_pods() {
        return Progress::default();
    }
    // The controller waits up to ten minutes between tries, by design.
    if let Some(failed) = evidence.failed_tries.last() {
        let message = format!("the Job waits to try again after pod {}: {}", failed.pod_name, failed.outcome.message);
        return stuck_since(Waiting { reason: Reason::Retrying, message }, None);
    }
    if pods.last_creation.is_some() || job.active > 0 || job.succeeded > 0 || job.failed > 0 {
        return Progress::default();
    }
    let message = "the Job has no pod, and nothing says why; is its controller running?".into();
    let progress = stuck_since(Waiting { reason: Reason::NoProgress, message }, idle_since);
    if progress.is_stuck { progress } else { Progress::default() }
}

fn of_ending(ending: &JobEnding) -> Waiting {
    match ending.kind {
        EndingKind::Complete | EndingKind::Lost => {
            Waiting { reason: Reason::WaitingForPods, message: "the Job waits for its last pods to end".into() }
        }
        EndingKind::Failed => Waiting { reason: ending::failure_reason(ending), message: ending.message.to_string() },
        EndingKind::Cancelled | EndingKind::Deleted | EndingKind::Replaced => {
            let outcome = ending::outcome_of_deletion(ending, "the Job");
            Waiting { reason: outcome.reason, message: outcome.message }
        }
    }
}

/// No Event says that the trouble is over, but a newer pod does.
fn create_failure(job: &Job, pods: &Pods, seen: &Observation<'_>) -> Option<Waiting> {
    let event = seen.cache.create_failure_of(job)?;
    let is_current = job.lacks_pods() && event.last_time >= pods.last_creation.max(job.start_time);
    is_current.then(|| Waiting {
        reason: Reason::FailedCreate,
        message: format!("the Job cannot create a pod: {}", event.message.trim_start_matches("Error creating: ")),
    })
}
