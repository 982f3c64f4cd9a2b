//! One version of a task, encoded once and shared by everything that sends or stores it.

use jiff::Timestamp;
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint, encoded_len_varint},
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
    encoded: Box<[u8]>,
    /// The labels come last, written straight from `labels`, so that no update has to copy them out and back.
    length_without_labels: usize,
}

impl Snapshot {
    /// `task.labels` must be empty: `labels` takes its place.
    pub(super) fn new(uid: Uid, task: &Task, labels: Pairs) -> Self {
        let field_length = |length: usize| 1 + encoded_len_varint(length as u64) + length;
        let entry_length = |(key, value): (&str, &str)| field_length(key.len()) + field_length(value.len());
        let length_without_labels = task.encoded_len();
        let labels_length: usize = labels.iter().map(|label| 1 + field_length(entry_length(label))).sum();

        let mut encoded = Vec::with_capacity(length_without_labels + labels_length);
        task.encode_raw(&mut encoded);
        for label in labels.iter() {
            encode_key(LABELS_TAG, WireType::LengthDelimited, &mut encoded);
            encode_varint(entry_length(label) as u64, &mut encoded);
            for (tag, text) in [(1, label.0), (2, label.1)] {
                encode_key(tag, WireType::LengthDelimited, &mut encoded);
                encode_varint(text.len() as u64, &mut encoded);
                encoded.extend_from_slice(text.as_bytes());
            }
        }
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
            encoded: encoded.into(),
            length_without_labels,
        }
    }

    pub fn from_task(mut task: Task) -> Self {
        let labels = std::mem::take(&mut task.labels);
        Self::new(task.uid.as_str().into(), &task, labels.iter().map(|(key, value)| (&**key, &**value)).collect())
    }

    pub fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub fn task(&self) -> Task {
        // These bytes were encoded in `new`, so they decode.
        Task::decode(self.encoded()).unwrap_or_default()
    }

    pub(super) fn task_without_labels(&self) -> Task {
        Task::decode(&self.encoded[..self.length_without_labels]).unwrap_or_default()
    }
}
