//! What the engine hands to its store.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    job::JobEvidence,
    model::{Uid, Version},
    search::Coverage,
    task::TaskEvidence,
    work::{Kind, Snapshot},
};

/// What podherd knows of a task or a Job besides its snapshot. It is stored as JSON that does not name the kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Evidence {
    Task(TaskEvidence),
    Job(JobEvidence),
}

impl Evidence {
    pub fn empty(kind: Kind) -> Self {
        match kind {
            Kind::Task => Self::Task(TaskEvidence::default()),
            Kind::Job => Self::Job(JobEvidence::default()),
        }
    }

    pub fn from_json(kind: Kind, json: &[u8]) -> serde_json::Result<Self> {
        match kind {
            Kind::Task => serde_json::from_slice(json).map(Self::Task),
            Kind::Job => serde_json::from_slice(json).map(Self::Job),
        }
    }

    /// When the verdict was given.
    pub fn decided_at(&self) -> Option<Timestamp> {
        match self {
            Self::Task(evidence) => evidence.decided_at,
            Self::Job(evidence) => evidence.decided_at,
        }
    }

    /// When the pod or the Job was seen to go, from which the retention counts.
    pub fn gone_at(&self) -> Option<Timestamp> {
        match self {
            Self::Task(evidence) => evidence.gone_at,
            Self::Job(evidence) => evidence.gone_at,
        }
    }

    pub fn is_guess(&self) -> bool {
        match self {
            Self::Task(evidence) => evidence.is_guess,
            Self::Job(evidence) => evidence.is_guess,
        }
    }
}

/// A task or a Job that was read from the store.
pub type StoredRow = (Arc<Snapshot>, Evidence);

/// A task or a Job as it is stored.
pub type Row = (Arc<Snapshot>, Option<Box<Evidence>>);

/// One kind's version for each namespace, or for "" where one watch covers all.
pub type Positions = BTreeMap<String, Version>;

/// All that changed since the last batch, so that what is stored is always one moment's state.
#[derive(Clone, Default)]
pub struct Batch {
    /// `None` for a task or a Job whose retention is over. From then on it is only history.
    pub changed: BTreeMap<Uid, Option<Row>>,
    /// The last versions of those, where they are newer than what was stored.
    pub expired: Vec<Row>,
    /// Of the watches on pods, and of those on Jobs.
    pub positions: Positions,
    pub job_positions: Positions,
    /// Spans to add to the stored ones, or whose ends have moved forward.
    pub coverage: Coverage,
    /// How many verdicts wait for this batch.
    pub new_verdicts: u32,
}

impl Batch {
    /// Every row to write, retained or expired.
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.changed.values().flatten().chain(&self.expired)
    }
}

/// The version that the stored rows of `namespace` reflect.
pub fn position_of<'a>(positions: &'a Positions, namespace: &str) -> Option<&'a Version> {
    // A watch on all namespaces covered this one too, and may have been the last to.
    let candidates = [namespace, ""].into_iter().filter_map(|scope| positions.get(scope));
    candidates.reduce(|own, all| if all.is_at_least(own) { all } else { own })
}
