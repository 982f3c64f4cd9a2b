//! One version of a task, encoded once and shared by everything that sends or stores it.

use bytes::Bytes;
use jiff::Timestamp;
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len},
};

use crate::{
    api::{self, Task, TaskState},
    model::{Pairs, Text, Uid},
};

const LABELS_TAG: u32 = 20;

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
    encoded_len: usize,
}

impl Snapshot {
    /// `task.labels` must be empty: `labels` takes its place.
    pub(super) fn new(uid: Uid, task: &Task, labels: Pairs) -> Self {
        let encoded = task.encode_to_vec();
        let labels_length: usize = labels.iter().map(|label| field_length(LABELS_TAG, entry_length(label))).sum();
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
            encoded_len: encoded.len() + labels_length,
            encoded_without_labels: encoded.into(),
        }
    }

    pub fn from_task(mut task: Task) -> Self {
        let labels = std::mem::take(&mut task.labels);
        Self::new(task.uid.as_str().into(), &task, labels.iter().map(|(key, value)| (&**key, &**value)).collect())
    }

    /// The whole `Task`.
    pub fn encoded(&self) -> Bytes {
        let mut encoded = Vec::with_capacity(self.encoded_len);
        encoded.extend_from_slice(&self.encoded_without_labels);
        for label in self.labels.iter() {
            start_field(LABELS_TAG, entry_length(label), &mut encoded);
            for (tag, text) in [(1, label.0), (2, label.1)] {
                start_field(tag, text.len(), &mut encoded);
                encoded.extend_from_slice(text.as_bytes());
            }
        }
        encoded.into()
    }

    pub fn encoded_len(&self) -> usize {
        self.encoded_len
    }

    /// The memory that this version takes, apart from its labels.
    pub fn own_size(&self) -> usize {
        size_of::<Self>() + self.key.len() + self.encoded_without_labels.len()
    }

    pub fn task(&self) -> Task {
        // These bytes were encoded here, so they decode.
        Task::decode(self.encoded()).unwrap_or_default()
    }

    pub(super) fn task_without_labels(&self) -> Task {
        Task::decode(&*self.encoded_without_labels).unwrap_or_default()
    }
}

fn entry_length((key, value): (&str, &str)) -> usize {
    field_length(1, key.len()) + field_length(2, value.len())
}

fn field_length(tag: u32, length: usize) -> usize {
    key_len(tag) + encoded_len_varint(length as u64) + length
}

#[inline]
fn start_field(tag: u32, length: usize, encoded: &mut Vec<u8>) {
    encode_key(tag, WireType::LengthDelimited, encoded);
    encode_varint(length as u64, encoded);
}
