//! One version of a task, encoded once and shared by everything that sends or stores it.

use std::sync::Arc;

use jiff::Timestamp;
use prost::Message;

use crate::{
    api::{self, Task, TaskState},
    model::{Pairs, Text, Uid},
};

/// The encoded `Task`, and beside it the fields that filters and look-ups read.
#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub uid: Uid,
    pub namespace: Text,
    pub pod_name: Text,
    pub key: Text,
    pub profile: Text,
    pub node: Text,
    pub labels: Pairs,
    pub state: TaskState,
    pub created: Timestamp,
    pub pod_deleted: bool,
    /// The labels are as large as all the rest, so they stay in `labels`, which the pod and other versions share.
    encoded_without_labels: Box<[u8]>,
}

impl Snapshot {
    /// `task.labels` must be empty: `labels` takes its place.
    pub(super) fn new(uid: Uid, task: &Task, labels: Pairs) -> Self {
        Self {
            uid,
            namespace: task.namespace.as_str().into(),
            pod_name: task.pod_name.as_str().into(),
            key: task.key.as_str().into(),
            profile: task.profile.as_str().into(),
            node: task.node.as_ref().map(|node| node.name.as_str().into()).unwrap_or_default(),
            labels,
            state: task.state(),
            created: task.history.first().and_then(|first| api::from_timestamp(first.time?)).unwrap_or_default(),
            pod_deleted: task.pod_deleted,
            encoded_without_labels: task.encode_to_vec().into(),
        }
    }

    pub fn from_task(mut task: Task) -> Self {
        let labels = std::mem::take(&mut task.labels);
        Self::new(task.uid.as_str().into(), &task, labels.iter().map(|(key, value)| (&**key, &**value)).collect())
    }

    /// The whole `Task`, in two pieces.
    pub fn encoded(&self) -> [&[u8]; 2] {
        [&self.encoded_without_labels, self.labels.encoded()]
    }

    pub fn encoded_len(&self) -> usize {
        self.encoded().iter().map(|piece| piece.len()).sum()
    }

    /// The memory that this version takes, apart from its labels.
    pub fn own_size(&self) -> usize {
        size_of::<Self>() + self.key.len() + self.encoded_without_labels.len()
    }

    pub fn task(&self) -> Task {
        // These bytes were encoded here, so they decode.
        Task::decode(&*self.encoded().concat()).unwrap_or_default()
    }

    pub fn task_without_labels(&self) -> Task {
        Task::decode(&*self.encoded_without_labels).unwrap_or_default()
    }

    /// The fields that never change once the task has ended. The others are empty.
    pub fn verdict(&self) -> Task {
        let mut verdict = Task::default();
        copy_verdict(self.task_without_labels(), &mut verdict);
        verdict
    }

    pub fn has_verdict_of(&self, other: &Self) -> bool {
        self.state == other.state && self.verdict() == other.verdict()
    }

    /// This task, without its labels, with the verdict of `other`.
    pub(super) fn with_verdict_of(&self, other: &Self) -> Task {
        let mut task = self.task_without_labels();
        let other = other.task_without_labels();
        task.stop_confirmed |= other.stop_confirmed;
        task.stuck = false;
        copy_verdict(other, &mut task);
        task
    }

    /// This task in the last state before its verdict, with its pod still there.
    pub(super) fn before_verdict(&self) -> Self {
        let mut task = self.task_without_labels();
        let mut history = std::mem::take(&mut task.history);
        history.pop();
        let state = history.last().map(|last| last.state).unwrap_or_default();
        copy_verdict(Task { state, history, started: task.started, ..Task::default() }, &mut task);
        task.pod_deleted = false;
        Self::new(self.uid.clone(), &task, self.labels.clone())
    }

    pub(super) fn in_profile(&self, profile: &str) -> Self {
        let task = Task { profile: profile.into(), ..self.task_without_labels() };
        Self::new(self.uid.clone(), &task, self.labels.clone())
    }

    /// This task under the name that its cluster has now. A stored one can have an earlier name.
    pub fn in_cluster(self: Arc<Self>, cluster: &str) -> Arc<Self> {
        /// Reads one field of a `Task`, which is much faster than reading all.
        #[derive(Message)]
        struct ClusterOnly {
            #[prost(string, tag = 2)]
            cluster: String,
        }

        if ClusterOnly::decode(&*self.encoded_without_labels).is_ok_and(|task| task.cluster == cluster) {
            return self;
        }
        let task = Task { cluster: cluster.into(), ..self.task_without_labels() };
        Arc::new(Self::new(self.uid.clone(), &task, self.labels.clone()))
    }
}

fn copy_verdict(from: Task, to: &mut Task) {
    to.state = from.state;
    to.reason = from.reason;
    to.message = from.message;
    to.reason_container = from.reason_container;
    to.fault = from.fault;
    to.fault_rule = from.fault_rule;
    to.retryable = from.retryable;
    to.exit_code = from.exit_code;
    to.started = from.started;
    to.history = from.history;
}
