//! One version of a task, encoded once and shared by everything that sends or stores it.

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

    pub(super) fn task_without_labels(&self) -> Task {
        Task::decode(&*self.encoded_without_labels).unwrap_or_default()
    }
}
