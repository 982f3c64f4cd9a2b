//! The name that the runs of some recurring work share.

use std::collections::BTreeMap;

use super::{
    schedulers::{Markings, WORKLOADS},
    transitions,
};
use crate::{
    api::{self, Task, TaskState},
    model::{GENERATED_CHARACTERS, Job, Pairs, Pod, shorten, split_cron_run},
};

/// With this label, a pod or a Job names its workload itself.
pub const LABEL: &str = "podherd.dev/workload";

const MAX_BYTES: usize = 512;

/// Names the workload of `pod`'s task. It keeps what its Job gave it once that is gone.
pub fn name_task(task: &mut Task, pod: &Pod, job: Option<&Job>) {
    if !task.workload.is_empty() && job.is_none() {
        return;
    }
    let labels = &pod.meta.labels;
    let own_name = || match &pod.controller {
        Some(owner) => owner.name.to_string(),
        None => stem(&pod.meta.name, pod.has_generated_name).into(),
    };
    task.workload = chosen(labels)
        .or_else(|| job.and_then(|job| chosen_or_cron_job(&job.meta.labels, job.cron_job())))
        .or_else(|| of_scheduler(labels, &task.attributes))
        .or_else(|| job.map(of_job))
        .or_else(|| of_unseen_job(task))
        .unwrap_or_else(own_name);
}

pub fn of_job(job: &Job) -> String {
    of_job_named(stem(&job.meta.name, job.has_generated_name), job.cron_job(), &job.meta.labels)
}

/// For a task that an older podherd stored without one.
pub(super) fn of_stored_task(task: &Task, labels: &Pairs) -> String {
    chosen(labels)
        .or_else(|| of_scheduler(labels, &task.attributes))
        .or_else(|| of_unseen_job(task))
        .unwrap_or_else(|| task.pod_name.clone())
}

pub(super) fn of_stored_job(job: &api::Job, labels: &Pairs) -> String {
    of_job_named(&job.name, &job.cron_job, labels)
}

fn of_job_named(name: &str, cron_job: &str, labels: &Pairs) -> String {
    chosen_or_cron_job(labels, cron_job)
        .or_else(|| of_scheduler(labels, &BTreeMap::new()))
        .unwrap_or_else(|| name.into())
}

fn chosen(labels: &Pairs) -> Option<String> {
    labels.get(LABEL).filter(|name| !name.is_empty()).map(Into::into)
}

fn chosen_or_cron_job(labels: &Pairs, cron_job: &str) -> Option<String> {
    chosen(labels).or_else(|| (!cron_job.is_empty()).then(|| cron_job.into()))
}

fn of_scheduler(labels: &Pairs, attributes: &BTreeMap<String, String>) -> Option<String> {
    let markings = Markings { labels, attributes, name: "", prefers_labels: false };
    let mut parts = WORKLOADS.iter().find_map(|parts| markings.fill(parts))?;
    parts.retain(|part| !part.is_empty());
    Some(shorten(&parts.join("/"), MAX_BYTES).into())
}

/// Goes by the Job's name alone.
fn of_unseen_job(task: &Task) -> Option<String> {
    const DAY: i64 = 24 * 60;
    if task.job_name.is_empty() {
        return None;
    }
    let created = transitions::entered(&task.history, TaskState::Pending).unwrap_or_default().as_second() / 60;
    let cron_job =
        split_cron_run(&task.job_name).filter(|(_, minute)| (created - 366 * DAY..created + DAY).contains(minute));
    Some(cron_job.map_or(&*task.job_name, |(cron_job, _)| cron_job).into())
}

/// A name without what the API server has generated of it.
fn stem(name: &str, is_generated: bool) -> &str {
    let prefix = name.get(..name.len().saturating_sub(GENERATED_CHARACTERS)).filter(|_| is_generated);
    prefix.map(|prefix| prefix.trim_end_matches(['-', '.'])).filter(|stem| !stem.is_empty()).unwrap_or(name)
}
