//! What gives way when a store is over its limit, or its disk is full.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    engine::{Row, StoredTask},
    model::{Text, Uid},
    work::Snapshot,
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

/// Something stored that can give way.
pub struct Item {
    pub uid: Uid,
    pub namespace: Text,
    /// In milliseconds.
    pub time: i64,
    pub bytes: u64,
}

/// What to drop for the rest to fit in `limit`: the oldest of the namespaces that have most.
pub fn oldest_over_share(mut items: Vec<Item>, limit: u64) -> Vec<Uid> {
    items.sort_by_key(|item| item.time);
    let mut usages: BTreeMap<Text, u64> = BTreeMap::new();
    for item in &items {
        *usages.entry(item.namespace.clone()).or_default() += item.bytes;
    }
    let share = fair_share(usages.values().copied(), limit);

    let mut dropped = Vec::new();
    for item in items {
        let usage = usages.entry(item.namespace).or_default();
        if *usage > share {
            *usage -= item.bytes;
            dropped.push(item.uid);
        }
    }
    dropped
}

/// The retained tasks to drop for them to take half the room.
pub fn half_of_retained(tasks: &[StoredTask]) -> Vec<Uid> {
    let retained = Vec::from_iter(tasks.iter().filter_map(|(task, evidence)| {
        let time = evidence.gone_at()?.as_millisecond();
        Some(Item { uid: task.uid.clone(), namespace: task.namespace.clone(), time, bytes: task.encoded_len() as u64 })
    }));
    let half = retained.iter().map(|item| item.bytes).sum::<u64>() / 2;
    oldest_over_share(retained, half)
}

pub fn has_large_labels(task: &Snapshot) -> bool {
    task.labels.encoded().len() > LARGE_LABELS
}

pub fn strip_large_labels((task, _): &mut Row) {
    if has_large_labels(task) {
        *task = Arc::new(task.without_labels());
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
