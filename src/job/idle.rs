//! A Job that neither ends nor has a task at work, and for which no pod and no Event gives a reason.

use super::{
    finalizers::TRACKING_FINALIZER,
    holdup::{Holdup, JobObservation, TaskProgress},
};
use crate::{model::Job, task::Reason};

/// The controller counts a pod, and ends the Job, only once it has removed its finalizer from the pod.
pub fn uncounted_pod(job: &Job, pods: &TaskProgress, seen: &JobObservation<'_>) -> Option<Holdup> {
    let tracked = pods.held.oldest_uncounted(seen.cache);
    // With a limit for each index, a failed pod keeps the finalizer until its replacement is due.
    let is_overdue = job.uncounted > 0 || tracked.is_some() && job.backoff_limit_per_index.is_none();
    is_overdue.then(|| {
        let pod = tracked.map_or("a pod".into(), |pod| format!("pod {}", pod.meta.name));
        let message = format!(
            "{pod} has ended, but the Job's controller has not removed its finalizer {TRACKING_FINALIZER}; \
             is the controller running, or does an admission webhook or policy refuse that change?"
        );
        Holdup { reason: Reason::WaitingForFinalizer, message }
    })
}

/// A deletion in the foreground waits until every pod is gone.
pub fn undeletable_pod(pods: &TaskProgress, seen: &JobObservation<'_>) -> Option<String> {
    let pod = pods.held.oldest_undeletable(seen.cache)?;
    Some(format!("pod {} has ended, but is held by the finalizer {}", pod.meta.name, pod.finalizers.join(", ")))
}

pub fn unseen_pods(job: &Job, pods: &TaskProgress) -> Option<Holdup> {
    (job.active > 0 && (job.ready > 0 || pods.last_creation.is_none())).then(|| {
        let message = format!("the Job's status has {}, but podherd sees no such pod", counts(job));
        Holdup { reason: Reason::PodsNotSeen, message }
    })
}

/// Nothing is known to hold such a Job up, so it has a message and no reason.
pub fn managed_elsewhere(job: &Job) -> Holdup {
    let message = format!("the controller in the Job's managedBy runs its pods elsewhere, and reports {}", counts(job));
    Holdup { reason: "".into(), message }
}

pub fn no_progress(job: &Job) -> Holdup {
    let what = if job.has_had_pods() { "has no pod at work and no result" } else { "has no pod" };
    let message = format!("the Job {what}, and nothing says why; is its controller running?");
    Holdup { reason: Reason::NoProgress, message }
}

fn counts(job: &Job) -> String {
    format!("{} active and {} ready", job.active, job.ready)
}
