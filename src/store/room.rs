//! What gives way when a store is over its limit, or its disk is full.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    engine::{Row, StoredTask},
    model::Uid,
    task::Snapshot,
};

/// A pod's labels are seldom a tenth of this.
const LARGE_LABELS: usize = 16 << 10;

/// The most that each namespace may keep for all to fit in `limit`. Those that use less than that lose nothing.
pub fn fair_share(usages: impl IntoIterator<Item = u64>, limit: u64) -> u64 {
    let mut usages = Vec::from_iter(usages);
    usages.sort_unstable();
    let mut left = limit;
    for (index, usage) in usages.iter().enumerate() {
        let equal_share = left / (usages.len() - index) as u64;
        if *usage > equal_share {
            return equal_share;
        }
        left -= usage;
    }
    u64::MAX
}

/// The retained tasks to drop for them to take half the room: the oldest of the namespaces that have most.
pub fn half_of_retained(tasks: &[StoredTask]) -> Vec<Uid> {
    let mut retained = Vec::from_iter(tasks.iter().filter(|(_, evidence)| evidence.gone_at.is_some()));
    retained.sort_by_key(|(_, evidence)| evidence.gone_at);
    let mut usages: BTreeMap<&str, u64> = BTreeMap::new();
    for (task, _) in &retained {
        *usages.entry(&task.namespace).or_default() += task.encoded_len() as u64;
    }
    let share = fair_share(usages.values().copied(), usages.values().sum::<u64>() / 2);

    let mut dropped = Vec::new();
    for (task, _) in retained {
        let usage = usages.entry(&task.namespace).or_default();
        if *usage > share {
            *usage -= task.encoded_len() as u64;
            dropped.push(task.uid.clone());
        }
    }
    dropped
}

pub fn has_large_labels(task: &Snapshot) -> bool {
    task.labels.encoded().len() > LARGE_LABELS
}

pub fn strip_large_labels((task, _): &mut Row) {
    if has_large_labels(task) {
        *task = Arc::new(Snapshot::from_task(task.task_without_labels()));
    }
}

#[cfg(test)]
mod tests {
    use super::fair_share;

    #[test]
    fn only_the_namespaces_that_use_most_are_cut() {
        assert_eq!(fair_share([10, 500, 20], 100), 70);
        assert_eq!(fair_share([10, 500, 400], 100), 45);
        assert_eq!(fair_share([10, 70, 20], 100), u64::MAX);
        assert_eq!(fair_share([1], 0), 0);
    }
}
