//! How an unfinished Job is doing: what holds it up, and whether it is stuck.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::{
    ending::{self, EndingKind, JobEnding},
    finalizers::HeldPods,
    findings::Findings,
    idle,
};
use crate::{
    api::{ContainerRole, ContainerState, Task, TaskState},
    cache::Cache,
    model::{Event, Job, Uid, Version, shorten, time},
    task::{Reason, Rules, TaskTracker},
    work::{Reads, Timers, transitions},
};

/// A Job and its surroundings at one moment.
pub struct JobObservation<'a> {
    /// `None` once it is gone.
    pub job: Option<&'a Job>,
    pub cache: &'a Cache,
    pub tasks: &'a TaskTracker,
    pub rules: &'a Rules,
    /// The first list of pods is complete. Until then no Job gets a verdict.
    pub has_pods: bool,
    pub pods_are_current: bool,
    pub pod_position: Option<&'a PodPosition>,
    pub predates_podherd: bool,
    /// Only where other replicas share the store.
    pub guess_wait: Option<Duration>,
    pub now: Timestamp,
}

/// A Job's status and its pods agree after this long, unless something is wrong.
const SETTLING_TIME: Duration = Duration::from_secs(30);

/// The states that a Job enters when the first of its tasks does.
const SHARED_STATES: [TaskState; 3] = [TaskState::Scheduled, TaskState::Starting, TaskState::Running];

/// How far a watch on pods has come, and since when it has stood there.
pub struct PodPosition {
    pub version: Version,
    pub since: Timestamp,
}

/// How a Job's tasks are doing. It is updated one task at a time, since a Job can have a hundred thousand.
#[derive(Default)]
pub struct TaskProgress {
    pub unfinished: BTreeSet<Uid>,
    /// The unfinished tasks that are stuck, and the others that have a reason.
    pub stuck: BTreeMap<Uid, Holdup>,
    pub held_up: BTreeMap<Uid, Holdup>,
    /// Those of them whose reason is the verdict that they are heading for.
    ending: BTreeSet<Uid>,
    /// The finished tasks whose pod a sidecar keeps alive.
    pub kept_open: BTreeMap<Uid, Holdup>,
    pub held: HeldPods,
    /// When a task first entered each of the shared states.
    pub first_entered: BTreeMap<TaskState, Timestamp>,
    pub last_creation: Option<Timestamp>,
    pub last_end: Option<Timestamp>,
    /// When podherd last saw the Job being resumed, or its count of pods change.
    pub last_recount: Option<Timestamp>,
}

#[derive(Clone)]
pub struct Holdup {
    pub reason: Reason,
    pub message: String,
}

impl TaskProgress {
    /// Notes that pods which podherd did not see have run, from `time` on at the earliest.
    pub fn note_unseen_run(&mut self, time: Timestamp) {
        for state in SHARED_STATES {
            self.first_entered.entry(state).or_insert(time);
        }
    }

    /// Takes the latest version of one of the Job's tasks.
    pub fn note(&mut self, uid: &Uid, task: &Task) {
        for state in SHARED_STATES {
            if let Some(time) = transitions::entered(&task.history, state) {
                self.first_entered.entry(state).and_modify(|first| *first = time.min(*first)).or_insert(time);
            }
        }
        self.last_creation = self.last_creation.max(transitions::entered(&task.history, TaskState::Pending));
        self.stuck.remove(uid);
        self.held_up.remove(uid);
        self.ending.remove(uid);
        self.kept_open.remove(uid);

        if task.state().is_terminal() {
            let ended = transitions::entered(&task.history, task.state());
            self.unfinished.remove(uid);
            self.last_end = self.last_end.max(ended);
            self.kept_open.extend(open_sidecars(task).map(|waiting| (uid.clone(), waiting)));
            return;
        }
        self.unfinished.insert(uid.clone());
        if !task.reason.is_empty() {
            let message = format!("pod {}: {}", task.pod_name, shorten(&task.message, 1024));
            let waiting = Holdup { reason: task.reason.as_str().into(), message };
            let group = if task.stuck { &mut self.stuck } else { &mut self.held_up };
            group.insert(uid.clone(), waiting);
            // A task's history notes only its waits.
            if task.history.last().is_none_or(|current| current.reason != task.reason) {
                self.ending.insert(uid.clone());
            }
        }
    }

    /// Whether the task that gives the Job its reason is ending, and not waiting for anything.
    pub fn is_reason_an_ending(&self) -> bool {
        self.stuck.keys().chain(self.held_up.keys()).next().is_some_and(|uid| self.ending.contains(uid))
    }
}

/// The Job's controller goes by the pod's phase, which stays Running for as long as a sidecar does.
fn open_sidecars(task: &Task) -> Option<Holdup> {
    if task.pod_deleted || !matches!(task.pod_phase.as_str(), "Pending" | "Running") {
        return None;
    }
    let running = task.containers.iter().filter(|container| {
        matches!(container.role(), ContainerRole::Sidecar | ContainerRole::Helper)
            && matches!(container.state(), ContainerState::Running | ContainerState::Waiting)
    });
    let names = Vec::from_iter(running.map(|container| container.name.as_str())).join(", ");
    if names.is_empty() || !task.started {
        return None;
    }
    let message = format!(
        "the work of pod {pod} has ended ({state}), but {names} keeps the pod and so the Job open; \
         stop it with `podherd shutdown-sidecar -n {namespace} {pod}`, or make it a native sidecar",
        pod = task.pod_name,
        state = task.state().label(),
        namespace = task.namespace,
    );
    Some(Holdup { reason: Reason::WaitingForSidecars, message })
}

#[derive(Default)]
pub struct JobAssessment {
    pub waiting: Option<Holdup>,
    pub is_stuck: bool,
}

pub fn assess(
    evidence: &Findings,
    pods: &TaskProgress,
    seen: &JobObservation<'_>,
    timers: &mut Timers,
) -> JobAssessment {
    let stuck_after = seen.rules.job_stuck_after();
    let (waiting, since) = match (&evidence.ending, seen.job) {
        (Some(ending), _) => {
            let since = ending.since.unwrap_or(ending.seen_at);
            let mut waiting = of_ending(ending);
            if let Some(obstacle) = obstacle_to_end(since, pods, seen, timers) {
                waiting.message += &format!("; {obstacle}");
            }
            let is_stuck = timers.has_passed(time::after(since, stuck_after)) || !pods.stuck.is_empty();
            return JobAssessment { waiting: Some(waiting), is_stuck };
        }
        (None, Some(job)) => match of_unfinished(job, evidence, pods, seen, timers) {
            Some(found) => found,
            None => return JobAssessment::default(),
        },
        (None, None) => return JobAssessment::default(),
    };
    let is_stuck = since.is_some_and(|since| timers.has_passed(time::after(since, stuck_after)));
    JobAssessment { waiting: Some(waiting), is_stuck }
}

/// What holds the Job up. If that can make it stuck, also since when.
fn of_unfinished(
    job: &Job,
    evidence: &Findings,
    pods: &TaskProgress,
    seen: &JobObservation<'_>,
    timers: &mut Timers,
) -> Option<(Holdup, Option<Timestamp>)> {
    if let Some(queued) = &evidence.queued {
        return Some(queued.holdup(job));
    }
    if job.is_suspended || job.parallelism == 0 {
        let message = if job.is_suspended { "the Job is suspended" } else { "the Job's parallelism is 0" };
        return Some((Holdup { reason: Reason::Suspended, message: message.into() }, None));
    }
    if let Some(waiting) = pods.stuck.values().next() {
        return Some((waiting.clone(), Some(Timestamp::MIN)));
    }

    // While one of its tasks is at work, the Job is not stuck, whatever else holds it up.
    let progress = [job.meta.created, job.start_time, pods.last_creation, pods.last_end, pods.last_recount];
    let idle_since = progress.into_iter().flatten().max().filter(|_| pods.unfinished.is_empty());
    let held_up = pods.held_up.values().next().or(pods.kept_open.values().next());
    if let Some(waiting) = create_failure(job, pods, seen).or_else(|| held_up.cloned()) {
        return Some((waiting, idle_since));
    }
    if !pods.unfinished.is_empty() {
        return None;
    }
    if job.is_managed_elsewhere {
        return Some((idle::managed_elsewhere(job), None));
    }

    if has_settled(idle_since, seen, timers) {
        if let Some(waiting) = idle::uncounted_pod(job, pods, seen) {
            return Some((waiting, idle_since));
        }
        if let Some(waiting) = idle::unseen_pods(job, pods) {
            // Pods that never were in sight may well be at work, as in a cluster that this one only fronts.
            let may_work = job.ready > 0 && pods.last_creation.is_none();
            return Some((waiting, idle_since.filter(|_| !may_work)));
        }
    }
    // The controller waits up to ten minutes between tries, by design.
    if job.lacks_pods() && (job.failed > 0 || !evidence.failed_tries.is_empty()) {
        let failed = evidence.failed_tries.last()?;
        let message = format!("the Job waits to try again after pod {}: {}", failed.pod_name, failed.outcome.message);
        return Some((Holdup { reason: Reason::Retrying, message }, None));
    }
    let is_overdue = timers.has_passed(time::after(idle_since?, seen.rules.job_stuck_after()));
    is_overdue.then(|| (idle::no_progress(job), idle_since))
}

/// Whether the Job's status and its pods, which come on different watches, have had time to agree.
fn has_settled(since: Option<Timestamp>, seen: &JobObservation<'_>, timers: &mut Timers) -> bool {
    let patience = SETTLING_TIME.min(seen.rules.job_stuck_after());
    seen.has_pods && since.is_some_and(|since| timers.wait_for_input(time::after(since, patience), Reads::Jobs))
}

/// What keeps Kubernetes from finishing a Job whose end began at `since`.
fn obstacle_to_end(
    since: Timestamp,
    pods: &TaskProgress,
    seen: &JobObservation<'_>,
    timers: &mut Timers,
) -> Option<String> {
    if let Some(stuck) = pods.stuck.values().next() {
        return Some(stuck.message.clone());
    }
    if !pods.unfinished.is_empty() || !has_settled(pods.last_end.max(Some(since)), seen, timers) {
        return None;
    }
    let job = seen.job?;
    idle::uncounted_pod(job, pods, seen).map(|waiting| waiting.message).or_else(|| idle::undeletable_pod(pods, seen))
}

fn of_ending(ending: &JobEnding) -> Holdup {
    match ending.kind {
        EndingKind::Complete | EndingKind::Lost => {
            Holdup { reason: Reason::WaitingForPods, message: "podherd has yet to see the Job's last pods end".into() }
        }
        EndingKind::Failed => Holdup { reason: ending::failure_reason(ending), message: ending.message.to_string() },
        EndingKind::Cancelled | EndingKind::Deleted | EndingKind::Replaced => {
            let outcome = ending::outcome_of_deletion(ending, "the Job");
            Holdup { reason: outcome.reason, message: outcome.message }
        }
    }
}

/// No Event says that the trouble is over, but a newer pod does.
fn create_failure(job: &Job, pods: &TaskProgress, seen: &JobObservation<'_>) -> Option<Holdup> {
    let event = seen.cache.create_failure_of(&job.meta.namespace, &job.meta.uid)?;
    let is_current = job.lacks_pods() && event.last_time >= pods.last_creation.max(job.start_time);
    is_current.then(|| Holdup { reason: Reason::FailedCreate, message: cannot_create(&event) })
}

pub fn cannot_create(event: &Event) -> String {
    format!("the Job cannot create a pod: {}", event.message.trim_start_matches("Error creating: "))
}
