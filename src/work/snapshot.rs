//! One version of a task or of a Job, encoded once and shared by everything that sends or stores it.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use prost::Message;

use super::{
    body::{Body, Names},
    transitions, workload,
};
use crate::{
    api::{self, Job, Task, TaskState, fields::ClusterField},
    model::{Compressor, Pairs, Text, Uid},
};

/// What a snapshot is of. Both kinds go through the same journal, stores and feeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    #[default]
    Task,
    Job,
}

/// The encoded `Task` or `Job`, and beside it the fields that filters and look-ups read.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub kind: Kind,
    pub uid: Uid,
    pub namespace: Text,
    /// The name of a task's pod, or of the Job.
    pub name: Text,
    /// A Job's key is its name.
    pub key: Text,
    /// A Job has no profile and no node.
    pub profile: Text,
    pub node: Text,
    /// The UID of a task's Job, or the name of a Job's CronJob. Empty where there is none.
    pub owner: Text,
    pub state: TaskState,
    pub is_stuck: bool,
    pub created: Timestamp,
    /// The task's pod or the Job is gone.
    pub is_deleted: bool,
    /// When it was seen to go. That is from its evidence, and no part of the message.
    pub gone_at: Option<Timestamp>,
    /// A Job that had ended before podherd first watched Jobs, and that metrics leave out.
    pub predates_podherd: bool,
    body: Body,
}

/// Two snapshots are equal if their messages are.
impl PartialEq for Snapshot {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.encoded_len() == other.encoded_len()
            && self.encoded_without_labels() == other.encoded_without_labels()
            && self.labels() == other.labels()
    }
}

impl Snapshot {
    /// `task.labels` must be empty: `labels` takes its place.
    pub fn of_task(uid: Uid, task: &Task, labels: Pairs) -> Self {
        Self {
            kind: Kind::Task,
            uid,
            namespace: task.namespace.as_str().into(),
            name: task.pod_name.as_str().into(),
            key: task.key.as_str().into(),
            profile: task.profile.as_str().into(),
            node: task.node.as_ref().map(|node| node.name.as_str().into()).unwrap_or_default(),
            owner: task.job_uid.as_str().into(),
            state: task.state(),
            is_stuck: task.stuck,
            created: task.history.first().and_then(|first| api::from_timestamp(first.time?)).unwrap_or_default(),
            is_deleted: task.pod_deleted,
            gone_at: None,
            predates_podherd: false,
            body: Body::Plain { without_labels: task.encode_to_vec().into(), labels },
        }
    }

    pub fn from_task(mut task: Task) -> Self {
        let labels = take_labels(&mut task.labels);
        Self::of_task(task.uid.as_str().into(), &task, labels)
    }

    /// Fills in what an older podherd did not store.
    pub fn from_stored_task(mut task: Task) -> Self {
        let labels = take_labels(&mut task.labels);
        if task.workload.is_empty() {
            task.workload = workload::of_stored_task(&task, &labels);
            task.start_time = transitions::start_time(&task.history);
            task.end_time = transitions::end_time(&task.history);
        }
        Self::of_task(task.uid.as_str().into(), &task, labels)
    }

    /// `job.labels` must be empty: `labels` takes its place.
    pub fn of_job(job: &Job, labels: Pairs) -> Self {
        Self {
            kind: Kind::Job,
            uid: job.uid.as_str().into(),
            namespace: job.namespace.as_str().into(),
            name: job.name.as_str().into(),
            key: job.name.as_str().into(),
            profile: Text::default(),
            node: Text::default(),
            owner: job.cron_job.as_str().into(),
            state: job.state(),
            is_stuck: job.stuck,
            created: job.history.first().and_then(|first| api::from_timestamp(first.time?)).unwrap_or_default(),
            is_deleted: job.job_deleted,
            gone_at: None,
            predates_podherd: job.predates_podherd,
            body: Body::Plain { without_labels: job.encode_to_vec().into(), labels },
        }
    }

    pub fn from_job(mut job: Job) -> Self {
        let labels = take_labels(&mut job.labels);
        Self::of_job(&job, labels)
    }

    /// As `from_stored_task`.
    pub fn from_stored_job(mut job: Job) -> Self {
        let labels = take_labels(&mut job.labels);
        if job.workload.is_empty() {
            job.workload = workload::of_stored_job(&job, &labels);
            job.start_time = transitions::start_time(&job.history);
            job.end_time = transitions::end_time(&job.history);
        }
        Self::of_job(&job, labels)
    }

    pub fn with_gone_at(mut self: Arc<Self>, gone_at: Option<Timestamp>) -> Arc<Self> {
        if self.gone_at != gone_at {
            Arc::make_mut(&mut self).gone_at = gone_at;
        }
        self
    }

    /// Orders namesakes from the oldest to the newest. Creation times have whole seconds, so within one second the
    /// newer is the one that went later, or is still there.
    pub fn recency(&self) -> (Timestamp, Timestamp, bool) {
        (self.created, self.gone_at.unwrap_or(Timestamp::MAX), !self.state.is_terminal())
    }

    /// The same snapshot in a fraction of the memory. Each reading of its message or its labels then decompresses it.
    pub(super) fn compressed(self: Arc<Self>, compressor: &mut Compressor) -> Arc<Self> {
        if matches!(self.body, Body::Compressed { .. }) {
            return self;
        }
        let message = compressor.compress([&self.namespace, &self.profile], &self.encoded().concat(), &self.names());
        let body = Body::Compressed { message, labels_len: self.labels_len() };
        Arc::new(Self { body, ..Arc::unwrap_or_clone(self) })
    }

    fn names(&self) -> Names<'_> {
        [&self.uid, &self.name, &self.key]
    }

    pub fn labels(&self) -> Cow<'_, Pairs> {
        self.body.labels(self.names())
    }

    /// The whole message, in two pieces.
    pub fn encoded(&self) -> [Cow<'_, [u8]>; 2] {
        self.body.pieces(self.names())
    }

    pub fn encoded_without_labels(&self) -> Cow<'_, [u8]> {
        self.body.without_labels(self.names())
    }

    pub fn encoded_len(&self) -> usize {
        self.body.len()
    }

    /// How much of that the labels are.
    pub fn labels_len(&self) -> usize {
        self.body.labels_len()
    }

    /// The most memory that this version takes, apart from its labels.
    pub fn own_size(&self) -> usize {
        size_of::<Self>() + self.key.len() + self.encoded_len() - self.labels_len()
    }

    pub fn task(&self) -> Task {
        // These bytes were encoded here, so they decode.
        Task::decode(&*self.encoded().concat()).unwrap_or_default()
    }

    pub fn task_without_labels(&self) -> Task {
        Task::decode(&*self.encoded_without_labels()).unwrap_or_default()
    }

    pub fn job(&self) -> Job {
        Job::decode(&*self.encoded().concat()).unwrap_or_default()
    }

    pub fn job_without_labels(&self) -> Job {
        Job::decode(&*self.encoded_without_labels()).unwrap_or_default()
    }

    /// The fields that never change once the task or the Job has ended, encoded.
    ///
    /// A database keeps a digest of them. The start and the end follow from the history, and older rows lack them.
    pub fn verdict(&self) -> Vec<u8> {
        match self.kind {
            Kind::Task => {
                let mut verdict = Task::default();
                copy_task_verdict(self.task_without_labels(), &mut verdict);
                Task { start_time: None, end_time: None, ..verdict }.encode_to_vec()
            }
            Kind::Job => {
                let mut verdict = Job::default();
                copy_job_verdict(self.job_without_labels(), &mut verdict);
                Job { start_time: None, end_time: None, ..verdict }.encode_to_vec()
            }
        }
    }

    /// This Job, without its labels, with the verdict of `other`.
    pub fn job_with_verdict_of(&self, other: &Self) -> Job {
        let mut job = Job { stuck: false, predates_podherd: other.predates_podherd, ..self.job_without_labels() };
        copy_job_verdict(other.job_without_labels(), &mut job);
        job
    }

    pub fn has_verdict_of(&self, other: &Self) -> bool {
        self.state == other.state && self.verdict() == other.verdict()
    }

    /// This task, without its labels, with the verdict of `other`.
    pub fn task_with_verdict_of(&self, other: &Self) -> Task {
        let mut task = self.task_without_labels();
        let other = other.task_without_labels();
        task.stop_confirmed |= other.stop_confirmed;
        task.stuck = false;
        copy_task_verdict(other, &mut task);
        task
    }

    /// This task in the last state before its verdict, with its pod still there.
    pub fn before_verdict(&self) -> Self {
        let mut task = self.task_without_labels();
        let mut history = std::mem::take(&mut task.history);
        history.pop();
        let state = history.last().map(|last| last.state).unwrap_or_default();
        copy_task_verdict(Task { state, history, started: task.started, ..Task::default() }, &mut task);
        task.pod_deleted = false;
        Self::of_task(self.uid.clone(), &task, self.labels().into_owned())
    }

    pub fn in_profile(&self, profile: &str) -> Self {
        let task = Task { profile: profile.into(), ..self.task_without_labels() };
        Self { gone_at: self.gone_at, ..Self::of_task(self.uid.clone(), &task, self.labels().into_owned()) }
    }

    pub fn without_labels(&self) -> Self {
        match self.kind {
            Kind::Task => Self::from_task(self.task_without_labels()),
            Kind::Job => Self::from_job(self.job_without_labels()),
        }
    }

    /// This task or Job under the name that its cluster has now. A stored one can have an earlier name.
    pub fn in_cluster(self: Arc<Self>, cluster: &str) -> Arc<Self> {
        if ClusterField::decode(&*self.encoded_without_labels()).is_ok_and(|it| it.cluster == cluster) {
            return self;
        }
        if self.kind == Kind::Job {
            let job = Job { cluster: cluster.into(), ..self.job_without_labels() };
            return Arc::new(Self::of_job(&job, self.labels().into_owned())).with_gone_at(self.gone_at);
        }
        let task = Task { cluster: cluster.into(), ..self.task_without_labels() };
        Arc::new(Self::of_task(self.uid.clone(), &task, self.labels().into_owned())).with_gone_at(self.gone_at)
    }
}

fn take_labels(labels: &mut BTreeMap<String, String>) -> Pairs {
    std::mem::take(labels).iter().map(|(key, value)| (&**key, &**value)).collect()
}

fn copy_task_verdict(from: Task, to: &mut Task) {
    to.state = from.state;
    to.reason = from.reason;
    to.message = from.message;
    to.reason_container = from.reason_container;
    to.fault = from.fault;
    to.fault_rule = from.fault_rule;
    to.retryable = from.retryable;
    to.exit_code = from.exit_code;
    to.started = from.started;
    to.start_time = transitions::start_time(&from.history);
    to.end_time = transitions::end_time(&from.history);
    to.history = from.history;
}

fn copy_job_verdict(from: Job, to: &mut Job) {
    to.state = from.state;
    to.reason = from.reason;
    to.message = from.message;
    to.condition_reason = from.condition_reason;
    to.fault = from.fault;
    to.retryable = from.retryable;
    to.exit_code = from.exit_code;
    to.deciding_task_uid = from.deciding_task_uid;
    to.deciding_pod_name = from.deciding_pod_name;
    to.started = from.started;
    to.start_time = transitions::start_time(&from.history);
    to.end_time = transitions::end_time(&from.history);
    to.history = from.history;
}
