//! The verdict of a Job that ran past its `activeDeadlineSeconds`, with what held it up.

use jiff::Timestamp;

use super::{
    decide::{self, DecidingTask, JobVerdict, SeenTasks},
    ending::{self, JobEnding},
    findings::{self, FailedTry},
    holdup,
};
use crate::{
    api::{self, ContainerRole, ContainerState, Fault, Task, TaskState},
    model::time,
    task::{CLOCK_MARGIN, Outcome, Reason, Waiting},
    work::transitions,
};

/// What held a Job up takes the blame if it lasted for one part in this many of the Job's time.
const BLAMED_SHARE: u32 = 10;

pub fn verdict(ending: &JobEnding, what: &str, tasks: &SeenTasks<'_>) -> JobVerdict {
    let mut outcome = Outcome::failed(Reason::DeadlineExceeded, decide::fault_of_failure(ending, tasks), what, "");
    let own_tries = tasks.tries.iter().filter(|it| !findings::follows(it, ending));
    if let Some(last) = own_tries.max_by_key(|it| it.time) {
        outcome.message += &format!("; the last to fail was pod {}: {}", last.pod_name, last.outcome.message);
    }

    if let Some((pod, holdup)) = held_up_pod(ending, tasks) {
        outcome.message += &format!("; pod {}: {holdup}", pod.pod_name);
        if pod.started.is_some() || has_lasted(pod.created, ending) {
            outcome.reason = pod.outcome.reason.clone();
            outcome.fault = pod.outcome.fault;
        }
        return decide::decided_by(pod, outcome);
    }
    if let Some(holdup) = create_failure(ending, tasks) {
        let job = tasks.seen.job.map(|job| job.meta.clone()).unwrap_or_default();
        let fault = outcome.fault;
        outcome = tasks.seen.rules.explain_deadline(outcome, &job, &holdup, tasks.job.started);
        if !has_lasted(tasks.pods.last_creation, ending) {
            outcome.fault = fault;
        }
    } else if let Some((task, sidecars)) = work_behind_sidecars(ending, tasks) {
        let has_succeeded = task.state() == TaskState::Succeeded;
        let how = if has_succeeded { "succeeded" } else { "failed" };
        let pod = &task.pod_name;
        outcome.message += &format!("; the work of pod {pod} had {how}, but the sidecar {sidecars} kept the pod open");
        // A retry would end the same way.
        if has_succeeded {
            outcome.fault = Fault::User;
        }
        let task = DecidingTask { uid: task.uid, pod_name: task.pod_name, exit_code: task.exit_code };
        return JobVerdict { outcome, decided_by: Some(task), is_guess: false };
    } else if tasks.tries.is_empty() && tasks.lacks_any(ending) {
        outcome.message += "; podherd did not see the pods that it ended, and so not what held them up";
        outcome.fault = Fault::Unknown;
    }
    match tasks.tries.iter().max_by_key(|it| it.time) {
        Some(last) => decide::decided_by(last, outcome),
        None => JobVerdict { outcome, decided_by: None, is_guess: false },
    }
}

/// Whether a wait that began at `since` is more than a moment in which the deadline happened to pass.
fn has_lasted(since: Option<Timestamp>, ending: &JobEnding) -> bool {
    is_large_share(since, ending.since, ending)
}

/// Whether losing the time between these two can be why the Job ran out of it. In doubt it can.
pub fn is_large_share(from: Option<Timestamp>, to: Option<Timestamp>, ending: &JobEnding) -> bool {
    let (Some((from, to)), Some((started, deadline))) = (from.zip(to), ending.started.zip(ending.since)) else {
        return true;
    };
    time::between(from, to) >= time::between(started, deadline) / BLAMED_SHARE
}

/// A pod that the deadline ended and whose verdict says what held it up, with those words.
fn held_up_pod<'a>(ending: &JobEnding, tasks: &'a SeenTasks<'_>) -> Option<(&'a FailedTry, String)> {
    let told = ending::failure_for_pods(ending, &tasks.job.name, Fault::Unspecified).message + "; ";
    let held_up = tasks.tries.iter().filter_map(|pod| {
        let (note, holdup) = pod.outcome.message.split_once(&told)?;
        Some((pod, format!("{note}{holdup}")))
    });
    // The others may merely have waited for one that could not start. If that is the user's doing, no retry helps.
    held_up.max_by_key(|(pod, holdup)| {
        let fault = pod.outcome.fault;
        (holdup.contains(" held up by "), fault == Fault::User, fault == Fault::Infrastructure, pod.time)
    })
}

/// Why the Job could not create a pod, unless it has created one since.
fn create_failure(ending: &JobEnding, tasks: &SeenTasks<'_>) -> Option<Waiting> {
    let event = tasks.seen.cache.create_failure_of(&tasks.job.namespace, &tasks.job.uid)?;
    let is_current = event.last_time > tasks.pods.last_creation && event.last_time >= ending.started;
    let has_seen_all_pods = tasks.findings.account_for(ending, tasks.tally);
    (is_current && has_seen_all_pods).then(|| Waiting::new(Reason::FailedCreate, holdup::cannot_create(&event)))
}

/// A task that had ended before the deadline, and the sidecars that ran until then.
fn work_behind_sidecars(ending: &JobEnding, tasks: &SeenTasks<'_>) -> Option<(Task, String)> {
    let deadline = time::before(ending.since?, CLOCK_MARGIN);
    let ran_on = |container: &&api::Container| {
        let finished = container.finish_time.and_then(api::from_timestamp);
        matches!(container.role(), ContainerRole::Sidecar | ContainerRole::Helper)
            && (container.state() == ContainerState::Running || Some(deadline) <= finished)
    };
    let ended = tasks.all().filter(|task| matches!(task.state, TaskState::Succeeded | TaskState::Failed));
    ended.filter(|task| task.gone_at.is_none_or(|gone| deadline <= gone)).find_map(|task| {
        let task = task.task_without_labels();
        let sidecars = Vec::from_iter(task.containers.iter().filter(ran_on).map(|it| it.name.as_str())).join(", ");
        let had_ended = transitions::end_began(&task.history)? < deadline;
        (had_ended && !sidecars.is_empty()).then_some((task, sidecars))
    })
}
