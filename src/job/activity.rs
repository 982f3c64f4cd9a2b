//! Brings one unfinished Job up to date, and gives it its verdict once that is due.

use jiff::Timestamp;

use super::{
    Surroundings,
    decide::{self, JobVerdict, SeenTasks},
    ending::{self, EndingKind, JobEnding},
    findings::{self, Findings, JobEvidence},
    gang,
    holdup::{self, JobObservation, TaskProgress},
    queue,
    tally::TaskTally,
    waits,
};
use crate::{
    api::{self, Fault, PodCounts, Task, TaskState},
    model::{Job, Uid},
    task::OwnerEnding,
    work::{
        Timers,
        transitions::{self, ReachedState},
        workload,
    },
};

/// What is kept in memory about a Job until it and its tasks have ended.
#[derive(Default)]
pub struct Activity {
    pub pods: TaskProgress,
    pub tally: TaskTally,
    parallelism: i32,
    /// Whether it was paused, and its active, succeeded and failed pods, in the last version.
    counts: Option<(bool, [i32; 3])>,
    /// Why it deletes its pods, if it does.
    pub for_pods: Option<OwnerEnding>,
    /// `for_pods` is from the Job's ending, and stays.
    has_told_pods: bool,
}

impl Activity {
    /// Goes on from what was stored about a Job.
    pub fn resume(findings: &Findings) -> Self {
        Self { tally: TaskTally::resume(&findings.successes), ..Self::default() }
    }

    /// Takes stock of the Job's tasks that were seen before it, or before a restart.
    pub fn gather(&mut self, namespace: &str, job_uid: &str, findings: &mut Findings, around: Surroundings<'_>) {
        for task in around.tasks.tasks_of_job(namespace, job_uid) {
            self.note_task(&task.task_without_labels(), true, findings, around);
            if let Some(pod) = around.cache.pods.get(&task.uid) {
                self.pods.held.note(pod, false);
            }
        }
    }

    /// Takes the latest version of one of the Job's tasks. `may_be_stored` if an earlier process can have counted it.
    pub fn note_task(&mut self, task: &Task, may_be_stored: bool, findings: &mut Findings, around: Surroundings<'_>) {
        let uid = Uid::from(task.uid.as_str());
        self.pods.note(&uid, task);
        gang::note_holdup(findings, &uid, task, around);
        gang::note_node(findings, &uid, task, around);
        if !task.state().is_terminal() {
            return;
        }
        if self.tally.note(&mut findings.successes, task, may_be_stored) {
            findings.in_doubt_since = None;
        }
        findings::note(findings, &uid, findings::failed_try(&uid, task, around.tasks.evidence(&uid).as_deref()));
    }
}

/// Copies the parts of a Job that go on changing after the verdict.
pub fn describe(job: &mut api::Job, object: &Job) {
    job.cron_job = object.cron_job().into();
    job.workload = workload::of_job(object);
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
    let counts = (object.is_suspended || object.parallelism == 0, [object.active, object.succeeded, object.failed]);
    if activity.counts.replace(counts).is_some_and(|before| before != counts) {
        activity.pods.last_recount = Some(now);
    }
    if object.is_managed_elsewhere && object.has_had_pods() {
        activity.pods.note_unseen_run(object.start_time.unwrap_or(now));
    }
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
    if let Some(object) = seen.job {
        note_surroundings(known, activity, object, seen);
    }
    let is_explained = known.ending.as_mut().is_some_and(|it| ending::check_replacement(it, job, seen.cache, timers));
    let mut verdict = None;
    if let Some(ending) = known.ending.as_ref().filter(|_| is_explained) {
        if !activity.has_told_pods {
            let fault = decide::fault_of_failure(ending, &tasks(job, known, activity, seen));
            activity.for_pods = ending::for_pods(ending, &job.name, activity.parallelism, fault);
            activity.has_told_pods = true;
        }
        if waits::for_tasks(ending, known, &activity.pods, &activity.tally, seen, timers) {
            verdict = Some(decide::verdict(ending, tasks(job, known, activity, seen)));
        }
    }

    if let Some(verdict) = verdict
        && let Some(ending) = &known.ending
    {
        let needs_witness = verdict.is_guess && ending.rests_on_pods();
        if !needs_witness || waits::for_witness(&mut known.in_doubt_since, seen, timers) {
            if ending.succeeded_pods > 0 {
                let started = seen.job.and_then(|job| job.start_time);
                activity.pods.note_unseen_run(started.or(ending.since).unwrap_or(seen.now));
            }
            let mut milestones = milestones(known, &activity.pods, seen);
            milestones.push((verdict.outcome.state.into(), ending.finished));
            job.condition_reason = ending.reason.to_string();
            enter(job, &activity.pods, &milestones, seen.now);
            return conclude(job, evidence, verdict, seen.now);
        }
    }

    enter(job, &activity.pods, &milestones(known, &activity.pods, seen), seen.now);
    let progress = holdup::assess(known, &activity.pods, seen, timers);
    job.stuck = progress.is_stuck;
    job.reason = progress.waiting.as_ref().map(|waiting| waiting.reason.to_string()).unwrap_or_default();
    job.message = progress.waiting.map(|waiting| waiting.message).unwrap_or_default();
    if known.ending.is_none() && !activity.pods.is_reason_an_ending() {
        transitions::note_wait(&mut job.history, &job.reason);
    }
}

/// Notes what only the Job's Events, its siblings and the absence of its pods show.
fn note_surroundings(known: &mut Findings, activity: &mut Activity, object: &Job, seen: &JobObservation<'_>) {
    match &mut known.ending {
        None => known.queued = queue::note(known.queued.take(), object, &activity.pods, seen.cache),
        Some(ending) => {
            if ending::check_release(ending, object, seen.cache) {
                activity.has_told_pods = false;
            }
        }
    }
    if object.ready > 0 && seen.has_pods && activity.pods.last_creation.is_none() {
        activity.pods.note_unseen_run(object.start_time.unwrap_or(seen.now));
    }
}

/// The unfinished states that the Job has reached: those of its furthest task.
fn milestones(evidence: &Findings, pods: &TaskProgress, seen: &JobObservation<'_>) -> Vec<ReachedState> {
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

fn enter(job: &mut api::Job, pods: &TaskProgress, milestones: &[ReachedState], now: Timestamp) {
    job.started |= pods.first_entered.contains_key(&TaskState::Running);
    let state = transitions::extend(job.state(), &mut job.history, milestones, now);
    job.set_state(state);
    job.start_time = transitions::start_time(&job.history);
    job.end_time = transitions::end_time(&job.history);
}

fn tasks<'a>(
    job: &'a api::Job,
    findings: &'a Findings,
    activity: &'a Activity,
    seen: &'a JobObservation<'a>,
) -> SeenTasks<'a> {
    let about_to_fail = activity.pods.unfinished.iter().filter_map(|uid| {
        let evidence = seen.tasks.evidence(uid)?;
        findings::failed_try(uid, &seen.tasks.get(uid)?.task_without_labels(), Some(&evidence))
    });
    let about_to_fail = about_to_fail.filter(|it| !findings::is_released(it));
    SeenTasks {
        tries: findings.failed_tries.iter().cloned().chain(about_to_fail).collect(),
        findings,
        tally: &activity.tally,
        pods: &activity.pods,
        job,
        seen,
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
