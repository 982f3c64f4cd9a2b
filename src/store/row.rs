//! A stored task's bytes, which are the same in every store: the `Task` or `Job` in protobuf, and its `Evidence` in JSON.

use std::sync::Arc;

use jiff::Timestamp;
use prost::Message;

use crate::{
    api::{self, Job, Task, fields::SearchedFields},
    engine::{Evidence, Row, StoredRow},
    work::{Kind, Snapshot},
};

pub fn encode((snapshot, evidence): &Row) -> std::io::Result<(Vec<u8>, Vec<u8>)> {
    let evidence = match evidence {
        Some(evidence) => serde_json::to_vec(evidence)?,
        None => "{}".into(),
    };
    Ok((snapshot.encoded().concat(), evidence))
}

pub fn decode(kind: Kind, message: &[u8], evidence: &[u8]) -> std::io::Result<StoredRow> {
    let snapshot = match kind {
        Kind::Task => Snapshot::from_stored_task(Task::decode(message)?),
        Kind::Job => Snapshot::from_stored_job(Job::decode(message)?),
    };
    let evidence = Evidence::from_json(kind, evidence)?;
    Ok((Arc::new(snapshot).with_gone_at(evidence.gone_at()), evidence))
}

pub fn of((snapshot, evidence): StoredRow) -> Row {
    (snapshot, Some(Box::new(evidence)))
}

/// The time from which the age of an ended task or Job counts: its reported end, or its verdict if that was earlier,
/// since a node's clock can be ahead.
pub fn ended_at((snapshot, evidence): &Row) -> Option<Timestamp> {
    if !snapshot.state.is_terminal() {
        return None;
    }
    let encoded = snapshot.encoded_without_labels();
    let reported =
        SearchedFields::decode(&*encoded).ok()?.history.last().and_then(|last| api::from_timestamp(last.time?));
    let decided = evidence.as_deref().and_then(Evidence::decided_at);
    Some(reported.into_iter().chain(decided).min().unwrap_or_default())
}
