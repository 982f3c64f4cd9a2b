//! The protocol's field numbers, for the code that writes or reads part of a message without the generated types.

use prost::Message;

use super::{Fault, Resources, Transition};

/// The labels of a `Task` or a `Job`.
pub const LABELS: u32 = 20;
/// The two halves of one label.
pub const LABEL_KEY: u32 = 1;
pub const LABEL_VALUE: u32 = 2;

/// The token in a response of either watch.
pub const RESUME_TOKEN: u32 = 1;
/// The `Task` or `Job` in such a response.
pub const SNAPSHOT: u32 = 2;
/// The batch in such a response, and each `Task` or `Job` in that.
pub const BATCH: u32 = 8;
pub const BATCH_ITEM: u32 = 1;

/// Reads the cluster of a `Task` or a `Job`, which is much faster than reading all its fields.
#[derive(Message)]
pub struct ClusterField {
    #[prost(string, tag = 2)]
    pub cluster: String,
}

/// Reads the fields that a search needs, and that a `Snapshot` has only in encoded form.
#[derive(Message)]
pub struct SearchedFields {
    #[prost(string, tag = 8)]
    pub reason: String,
    #[prost(enumeration = "Fault", tag = 10)]
    pub fault: i32,
    #[prost(message, repeated, tag = 16)]
    pub history: Vec<Transition>,
    #[prost(message, optional, tag = 18)]
    pub node: Option<ZoneField>,
    #[prost(string, tag = 30)]
    pub workload: String,
    #[prost(message, optional, tag = 33)]
    pub requests: Option<Resources>,
    /// Only a Job has one.
    #[prost(string, tag = 45)]
    pub condition_reason: String,
}

/// Reads the zone of a `Node`.
#[derive(Message)]
pub struct ZoneField {
    #[prost(string, tag = 3)]
    pub zone: String,
}

#[cfg(test)]
mod tests {
    use prost_reflect::{DescriptorPool, DynamicMessage};

    use super::*;
    use crate::api::DESCRIPTORS;

    #[test]
    fn every_number_is_the_protocols_for_tasks_and_for_jobs() {
        let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
        let message = |name: &str| pool.get_message_by_name(&format!("podherd.v1.{name}")).unwrap();
        let number = |name: &str, field: &str| message(name).get_field_by_name(field).unwrap().number();
        let cluster = ClusterField { cluster: "east".into() };
        let searched = SearchedFields {
            reason: "Evicted".into(),
            fault: 1,
            workload: "nightly".into(),
            history: vec![Transition::default()],
            ..Default::default()
        };
        let encoded = [cluster.encode_to_vec(), searched.encode_to_vec()].concat();

        for kind in ["Task", "Job"] {
            assert_eq!(number(kind, "labels"), LABELS);
            let label = format!("{kind}.LabelsEntry");
            assert_eq!([number(&label, "key"), number(&label, "value")], [LABEL_KEY, LABEL_VALUE]);
            let response = format!("Watch{kind}StatesResponse");
            assert_eq!(number(&response, "resume_token"), RESUME_TOKEN);
            assert_eq!(number(&response, &kind.to_lowercase()), SNAPSHOT);
            assert_eq!(number(&response, "batch"), BATCH);
            assert_eq!(number(&format!("{kind}Batch"), &format!("{}s", kind.to_lowercase())), BATCH_ITEM);

            let decoded = DynamicMessage::decode(message(kind), &*encoded).unwrap();
            let names = Vec::from_iter(decoded.fields().map(|(field, _)| field.name().to_owned()));
            assert_eq!(names, ["cluster", "reason", "fault", "history", "workload"]);
        }

        assert_eq!(number("Job", "condition_reason"), 45);
        assert!(message("Task").get_field(45).is_none());
        assert_eq!([number("Task", "node"), number("Node", "zone"), number("Task", "requests")], [18, 3, 33]);

        // The feed sends both watches the same bytes.
        for event in ["removed", "synced", "reset", "heartbeat"] {
            assert_eq!(number("WatchJobStatesResponse", event), number("WatchTaskStatesResponse", event));
        }
        for (of_job, of_task) in [("uid", "uid"), ("namespace", "namespace"), ("name", "pod_name")] {
            assert_eq!(number("RemovedJob", of_job), number("Removed", of_task));
        }
    }
}
