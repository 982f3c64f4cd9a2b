//! Kubeflow's training operator and MPI operator delete the pods that still run once a job has its result.
//!
//! podherd does not watch those jobs, but their result follows from their other pods.

use std::time::Duration;

use jiff::Timestamp;

use super::{cause::CLOCK_MARGIN, tracker::TaskTracker};
use crate::{
    api::{Fault, TaskState},
    model::{Pairs, Pod, Text, time},
    work::{Snapshot, transitions},
};

const JOB_NAME: &str = "training.kubeflow.org/job-name";
const OPERATOR: &str = "training.kubeflow.org/operator-name";
const REPLICA_TYPE: &str = "training.kubeflow.org/replica-type";
const JOB_ROLE: &str = "training.kubeflow.org/job-role";

/// An operator has begun to clean up within this time of the ending that gave it the result.
const CLEANUP_LAG: Duration = Duration::from_secs(30);

/// What the pods of one job have in common. It has a slash, and so is no Job's UID.
pub fn job_key(labels: &Pairs) -> Option<Text> {
    let name = labels.get(JOB_NAME)?;
    Some(format!("{}/{name}", labels.get(OPERATOR).unwrap_or_default()).into())
}

/// Tells of the result that the pod's job had when the pod was `deleted`, if it had one.
pub fn result_before(deleted: Timestamp, pod: &Pod, tasks: &TaskTracker) -> Option<String> {
    let key = job_key(&pod.meta.labels)?;
    let others = || tasks.tasks_of(&pod.meta.namespace, &key).filter(|task| task.uid != pod.meta.uid);
    // One that ended before this pod was created is of an earlier job with the same name, or has been made up for.
    let ended_at = |task: &Snapshot| {
        let time = transitions::entered(&task.task_without_labels().history, task.state)?;
        (pod.meta.created < Some(time)).then_some(time)
    };
    let is_recent = |ended| time::between(ended, deleted) <= CLEANUP_LAG;
    let successes = others().filter(|task| task.state == TaskState::Succeeded);
    let successes = successes.filter_map(|task| Some((task, ended_at(task)?)));
    let successes = Vec::from_iter(successes.filter(|(_, ended)| *ended <= time::after(deleted, CLOCK_MARGIN)));

    let told = |task: &Snapshot, how: &str| {
        let job = pod.meta.labels.get(JOB_NAME).unwrap_or_default();
        format!("its Kubeflow job {job} had its result, since pod {} had {how}", task.name)
    };
    if let Some((leader, _)) = successes.iter().find(|(task, _)| is_leader(&task.labels())) {
        return Some(told(leader, "succeeded"));
    }
    // Without a leader the first worker decides, unless the job asks for all. Only the time of the deletion tells.
    let has_first_succeeded = successes.iter().any(|(task, _)| task.labels().get(JOB_ROLE) == Some("master"));
    let is_work_left = others().any(|task| is_worker(&task.labels()) && !task.state.is_terminal());
    if let Some((last, ended)) = successes.iter().max_by_key(|(_, ended)| *ended)
        && has_first_succeeded
        && (is_recent(*ended) || !is_work_left && !is_worker(&pod.meta.labels))
    {
        return Some(told(last, "succeeded"));
    }

    // Within one second, the failure is as likely to come from this deletion.
    let mut failures = others().filter(|task| fails_its_job(task));
    let failed = failures.find(|task| ended_at(task).is_some_and(|ended| ended < deleted && is_recent(ended)))?;
    Some(told(failed, "failed"))
}

fn is_leader(labels: &Pairs) -> bool {
    let role = labels.get(REPLICA_TYPE).or(labels.get(JOB_ROLE)).unwrap_or_default();
    ["chief", "master", "launcher"].iter().any(|leader| role.eq_ignore_ascii_case(leader))
}

fn is_worker(labels: &Pairs) -> bool {
    labels.get(REPLICA_TYPE).is_some_and(|role| role.eq_ignore_ascii_case("worker"))
}

/// A plain deletion does not count, or the pods of a job that is deleted as a whole would excuse each other.
fn fails_its_job(task: &Snapshot) -> bool {
    match task.state {
        TaskState::Failed => true,
        TaskState::Killed => task.task_without_labels().fault() == Fault::Infrastructure,
        _ => false,
    }
}
