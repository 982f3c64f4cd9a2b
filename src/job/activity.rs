//! Brings one unfinished Job up to date, and gives it its verdict once that is due.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    decide::{self, DecidingTask, JobVerdict, SeenTasks},
    ending::{self, EndingKind, JobEnding},
    findings::{self, Findings, JobEvidence, Successes},
    holdup::{self, JobObservation, TaskProgress},
};
use crate::{
    api::{self, Fault, PodCounts, TaskState},
    model::{Job, time},
    task::OwnerEnding,
    work::{
        Reads, Timers,
        transitions::{self, Milestone},
    },
};

/// How long the verdict waits for tasks that have none yet. After that their likely outcome counts.
const TASK_WAIT: Duration = Duration::from_secs(30);
/// How long it waits for pods that Kubernetes has counted and the watch on pods has not shown.
const POD_WAIT: Duration = Duration::from_secs(2);
/// The pods of a Job that ended longer ago than this have been seen, if they ever will be.
const MAX_WATCH_LAG: Duration = Duration::from_secs(30);

/// What is kept in memory about a Job until it and its tasks have ended.
#[derive(Default)]
pub struct Activity {
    pub pods: TaskProgress,
    pub successes: Successes,
    parallelism: i32,
    /// Why it deletes its pods, if it does.
    pub for_pods: Option<OwnerEnding>,
    /// `for_pods` is from the Job's ending, and stays.
    has_told_pods: bool,
}

/// Copies the parts of a Job that go on changing after the verdict.
pub fn describe(job: &mut api::Job, object: &Job) {
    job.cron_job = object.cron_job.to_string();
    job.completions = object.goal.completions;
    job.pods = Some(PodCounts { active: object.active, succeeded: object.succeeded, failed: object.failed });
}

/// Notes what a version of an unfinished Job shows.
pub fn note(evidence: &mut Findings, activity: &mut Activity, object: &Job, is_gone: bool, now: Timestamp) {
    evidence.ending = ending::note(evidence.ending.take(), object, is_gone, now);
    if evidence.ending.is_none() {
        activity.for_pods = ending::release(activity.for_pods.take(), object, activity.parallelism, now);
    }
    activity.parallelism = object.parallelism;
}

/// Gives an unfinished Job its verdict if that is due, and otherwise says how it is doing.
pub fn advance(
    job: &mut api::Job,
    evidence: &mut JobEvidence,
    activity: &mut Activity,
    seen: &JobObservation<'_>,
    timers: &mut Timers,
) {
    let known = evidence.findings.get_or_insert_default();
    let is_explained = known.ending.as_mut().is_some_and(|it| ending::check_replacement(it, job, seen.cache, timers));
    let mut milestones = milestones(known, &activity.pods, seen);
    job.started |= activity.pods.first_entered.contains_key(&TaskState::Running);

    if let Some(ending) = known.ending.as_ref().filter(|_| is_explained) {
        if !activity.has_told_pods {
            let fault = decide::fault_of_failure(ending, &tasks(job, known, &activity.pods, seen));
            activity.for_pods = ending::for_pods(ending, &job.name, activity.parallelism, fault);
            activity.has_told_pods = true;
        }
        if wait_for_tasks(ending, job, &activity.pods, seen, timers) {
            let verdict = decide::verdict(ending, tasks(job, known, &activity.pods, seen));
            milestones.push((verdict.outcome.state.into(), ending.finished));
            job.condition_reason = ending.reason.to_string();
            enter(job, &milestones, seen.now);
            return conclude(job, evidence, verdict, seen.now);
        }
    }

    enter(job, &milestones, seen.now);
    let progress = holdup::assess(known, &activity.pods, seen, timers);
    job.stuck = progress.is_stuck;
    job.reason = progress.waiting.as_ref().map(|waiting| waiting.reason.to_string()).unwrap_or_default();
    job.message = progress.waiting.map(|waiting| waiting.message).unwrap_or_default();
}

/// The unfinished states that the Job has reached: those of its furthest task.
fn milestones(evidence: &Findings, pods: &TaskProgress, seen: &JobObservation<'_>) -> Vec<Milestone> {
    let mut milestones = vec![(TaskState::Pending, seen.job.and_then(|job| job.meta.created))];
    // Before the pods are listed, the states that it passed can't be told.
    if !seen.has_pods {
        return milestones;
    }
    for state in [TaskState::Scheduled, TaskState::Starting, TaskState::Running] {
        milestones.extend(pods.first_entered.get(&state).map(|time| (state, Some(*time))));
    }
    let stops_pods = |ending: &&JobEnding| match ending.kind {
        EndingKind::Complete | EndingKind::Lost => false,
        EndingKind::Failed => ending.over_since.is_none() && !pods.unfinished.is_empty(),
        EndingKind::Cancelled | EndingKind::Deleted | EndingKind::Replaced => true,
    };
    milestones.extend(evidence.ending.as_ref().filter(stops_pods).map(|ending| (TaskState::Terminating, ending.since)));
    milestones
}

fn enter(job: &mut api::Job, milestones: &[Milestone], now: Timestamp) {
    let state = transitions::extend(job.state(), &mut job.history, milestones, now);
    job.set_state(state);
}

/// Waits for Kubernetes to be done with the Job, and then for its tasks. Returns whether the wait is over.
///
/// Jobs and pods come on watches of their own, so the Job's end can arrive before the pod's that explains it.
fn wait_for_tasks(
    ending: &JobEnding,
    job: &api::Job,
    pods: &TaskProgress,
    seen: &JobObservation<'_>,
    timers: &mut Timers,
) -> bool {
    let Some(over_since) = ending.over_since.filter(|_| seen.has_pods) else { return false };
    if !pods.unfinished.is_empty() {
        return timers.wait_for_input(time::after(over_since, TASK_WAIT), Reads::OnlyPods);
    }
    let counted = usize::try_from(ending.succeeded_pods.saturating_add(ending.failed_pods)).unwrap_or_default();
    let has_all = seen.tasks.tasks_of_job(&job.namespace, &job.uid).take(counted).count() == counted;
    let is_old = ending.finished.is_some_and(|finished| time::between(finished, over_since) > MAX_WATCH_LAG);
    has_all
        || is_old && seen.pods_are_current
        || timers.wait_for_input(time::after(over_since, POD_WAIT), Reads::OnlyPods)
}

fn tasks<'a>(job: &api::Job, evidence: &'a Findings, pods: &TaskProgress, seen: &JobObservation<'_>) -> SeenTasks<'a> {
    let about_to_fail = pods.unfinished.iter().filter_map(|uid| {
        let evidence = seen.tasks.evidence(uid)?;
        findings::failed_try(uid, &seen.tasks.get(uid)?.task_without_labels(), Some(evidence))
    });
    let succeeded = seen.tasks.tasks_of_job(&job.namespace, &job.uid).filter(|task| task.state == TaskState::Succeeded);
    let last_success = succeeded.last().map(|task| task.task_without_labels());
    SeenTasks {
        tries: evidence.failed_tries.iter().cloned().chain(about_to_fail).collect(),
        last_success: last_success.map(|it| DecidingTask {
            uid: it.uid,
            pod_name: it.pod_name,
            exit_code: it.exit_code,
        }),
        evidence,
    }
}

fn conclude(job: &mut api::Job, evidence: &mut JobEvidence, verdict: JobVerdict, now: Timestamp) {
    job.reason = verdict.outcome.reason.to_string();
    job.message = verdict.outcome.message;
    job.set_fault(verdict.outcome.fault);
    job.retryable = verdict.outcome.fault == Fault::Infrastructure;
    job.stuck = false;
    if let Some(task) = verdict.decided_by {
        job.exit_code = task.exit_code;
        job.deciding_task_uid = task.uid;
        job.deciding_pod_name = task.pod_name;
    }
    *evidence = JobEvidence { is_guess: verdict.is_guess, decided_at: Some(now), ..JobEvidence::default() };
}
