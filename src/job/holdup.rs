//! How an unfinished Job is doing: what holds it up, and whether it is stuck.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::{
    ending::{self, EndingKind, JobEnding},
    findings::Findings,
};
use crate::{
    api::{ContainerRole, ContainerState, Task, TaskState},
    cache::Cache,
    model::{Job, Uid, Version, shorten, time},
    task::{Reason, TaskTracker},
    work::{Timers, transitions},
};

/// A Job and its surroundings at one moment.
pub struct JobObservation<'a> {
    /// `None` once it is gone.
    pub job: Option<&'a Job>,
    pub cache: &'a Cache,
    pub tasks: &'a TaskTracker,
    /// The first list of pods is complete. Until then no Job gets a verdict.
    pub has_pods: bool,
    pub pods_are_current: bool,
    pub pod_position: Option<&'a PodPosition>,
    pub predates_podherd: bool,
    /// Only where other replicas share the store.
    pub guess_wait: Option<Duration>,
    pub watch_timeout: Duration,
    pub stuck_after: Duration,
    pub now: Timestamp,
}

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
    /// The finished tasks whose pod a sidecar keeps alive.
    pub kept_open: BTreeMap<Uid, Holdup>,
    /// When a task first entered each of the shared states.
    pub first_entered: BTreeMap<TaskState, Timestamp>,
    pub last_creation: Option<Timestamp>,
    pub last_end: Option<Timestamp>,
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
        }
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
    let mut stuck_since = |waiting: Holdup, since: Option<Timestamp>| {
        let deadline = since.map(|since| time::after(since, seen.stuck_after));
        JobAssessment { waiting: Some(waiting), is_stuck: deadline.is_some_and(|deadline| timers.has_passed(deadline)) }
    };
    if let Some(ending) = &evidence.ending {
        let progress = stuck_since(of_ending(ending), Some(ending.since.unwrap_or(ending.seen_at)));
        return JobAssessment { is_stuck: progress.is_stuck || !pods.stuck.is_empty(), ..progress };
    }
    let Some(job) = seen.job else { return JobAssessment::default() };
    if job.is_suspended || job.parallelism == 0 {
        let message = if job.is_suspended { "the Job is suspended" } else { "the Job's parallelism is 0" };
        return stuck_since(Holdup { reason: Reason::Suspended, message: message.into() }, None);
    }
    if let Some(waiting) = pods.stuck.values().next() {
        return JobAssessment { waiting: Some(waiting.clone()), is_stuck: true };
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
    if !pods.unfinished.is_empty() || !job.lacks_pods() || job.is_managed_elsewhere {
        return JobAssessment::default();
    }
    // The controller waits up to ten minutes between tries, by design.
    if let Some(failed) = evidence.failed_tries.last() {
        let message = format!("the Job waits to try again after pod {}: {}", failed.pod_name, failed.outcome.message);
        return stuck_since(Holdup { reason: Reason::Retrying, message }, None);
    }
    if pods.last_creation.is_some() || job.active > 0 || job.succeeded > 0 || job.failed > 0 {
        return JobAssessment::default();
    }
    let message = "the Job has no pod, and nothing says why; is its controller running?".into();
    let progress = stuck_since(Holdup { reason: Reason::NoProgress, message }, idle_since);
    if progress.is_stuck { progress } else { JobAssessment::default() }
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
    let event = seen.cache.create_failure_of(job)?;
    let is_current = job.lacks_pods() && event.last_time >= pods.last_creation.max(job.start_time);
    is_current.then(|| Holdup {
        reason: Reason::FailedCreate,
        message: format!("the Job cannot create a pod: {}", event.message.trim_start_matches("Error creating: ")),
    })
}
