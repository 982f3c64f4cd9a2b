use std::borrow::Cow;

use prost::Message;

use crate::{
    api::{Fault, TaskState, fields::SearchedFields},
    model::Pairs,
    work::{Kind, Snapshot, transitions},
};

/// All that a search reads of a task or a Job. Times are in milliseconds.
pub struct Facts<'a> {
    pub uid: &'a str,
    pub namespace: &'a str,
    pub pod_name: &'a str,
    pub profile: &'a str,
    pub key: &'a str,
    pub node: &'a str,
    pub zone: Cow<'a, str>,
    pub workload: Cow<'a, str>,
    /// Only a Job has these two.
    pub cron_job: &'a str,
    pub condition_reason: Cow<'a, str>,
    pub labels: Cow<'a, Pairs>,
    pub state: TaskState,
    pub reason: Cow<'a, str>,
    pub fault: Fault,
    pub is_stuck: bool,
    /// When it ended, or if it has not, when it was created.
    pub time: i64,
    /// From the start of its work to its end. Zero unless it has both.
    pub run_time: i64,
    /// That time, times the cores or the GPUs that it requested.
    pub cpu_time: i64,
    pub gpu_time: i64,
}

impl<'a> Facts<'a> {
    pub fn of(task: &'a Snapshot) -> Self {
        let details = SearchedFields::decode(&*task.encoded_without_labels()).unwrap_or_default();
        let entered = |state| transitions::entered(&details.history, state).map(|time| time.as_millisecond());
        let ended = if task.state.is_terminal() { entered(task.state) } else { None };
        // Nothing says how long a lost task ran.
        let started = entered(TaskState::Running).filter(|_| task.state != TaskState::Lost);
        let run_time = started.zip(ended).map_or(0, |(started, ended)| (ended - started).max(0));
        let requests = details.requests.unwrap_or_default();
        Self {
            uid: &task.uid,
            namespace: &task.namespace,
            pod_name: &task.name,
            profile: &task.profile,
            key: &task.key,
            node: &task.node,
            cron_job: if task.kind == Kind::Job { &task.owner } else { "" },
            condition_reason: details.condition_reason.clone().into(),
            labels: task.labels(),
            state: task.state,
            fault: details.fault(),
            is_stuck: task.is_stuck,
            time: ended.unwrap_or(task.created.as_millisecond()),
            run_time,
            cpu_time: run_time.saturating_mul(requests.cpu_millis) / 1000,
            gpu_time: run_time.saturating_mul(requests.gpus),
            zone: details.node.map(|node| node.zone).unwrap_or_default().into(),
            workload: details.workload.into(),
            reason: details.reason.into(),
        }
    }

    pub fn is_failure(&self) -> bool {
        self.state.is_failure(self.fault)
    }
}
