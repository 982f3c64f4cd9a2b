//! What the engine hands to its store.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    model::{Uid, Version},
    task::{Evidence, Snapshot},
};

/// A task or a Job as it is stored.
pub type Row = (Arc<Snapshot>, Option<Box<Evidence>>);

/// One kind's version for each namespace, or for "" where one watch covers all.
pub type Positions = BTreeMap<String, Version>;

/// All that changed since the last batch, so that what is stored is always one moment's state.
#[derive(Clone, Default)]
pub struct Batch {
    /// `None` for a task or a Job whose retention is over. From then on a task is only history.
    pub tasks: BTreeMap<Uid, Option<Row>>,
    /// The last versions of those tasks, where they are newer than what was stored.
    pub expired: Vec<Row>,
    /// Of the watches on pods, and of those on Jobs.
    pub positions: Positions,
    pub job_positions: Positions,
    /// How many verdicts wait for this batch.
    pub new_verdicts: u32,
}

impl Batch {
    /// Every row to write, retained or expired.
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.tasks.values().flatten().chain(&self.expired)
    }
}

/// The version that the stored tasks of `namespace` reflect.
pub fn position_of<'a>(positions: &'a Positions, namespace: &str) -> Option<&'a Version> {
    // A watch on all namespaces covered this one too, and may have been the last to.
    let candidates = [namespace, ""].into_iter().filter_map(|scope| positions.get(scope));
    candidates.reduce(|own, all| if all.is_at_least(own) { all } else { own })
}
