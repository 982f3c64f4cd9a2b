//! Each namespace's share of a limit: past the limit, the namespaces that have most lose their oldest first.
//!
//! Every store prunes and loads by [`fair_share`]. The engine's retention comes to the same result, one task at a time.

use std::collections::BTreeMap;

use super::interface::StoredItem;
use crate::model::{Text, Uid};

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

/// What to drop for the rest to fit in `limit`: the oldest of the namespaces that have most.
pub fn oldest_over_share(mut items: Vec<StoredItem>, limit: u64) -> Vec<Uid> {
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
