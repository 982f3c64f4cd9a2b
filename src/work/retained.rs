//! The entries whose pod or Job is gone, and which of them to forget next.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::Snapshot;
use crate::model::{Text, Uid, time};

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Counted from when the pod or the Job went.
    pub age: Duration,
    pub max_count: usize,
    pub max_bytes: usize,
}

#[derive(Default)]
pub(super) struct Retained {
    namespaces: BTreeMap<Text, Share>,
    /// The oldest entry of each namespace.
    oldest: BTreeSet<(Timestamp, Uid)>,
    count: usize,
    bytes: usize,
}

/// What one namespace has retained.
#[derive(Default)]
struct Share {
    by_age: BTreeSet<(Timestamp, Uid)>,
    bytes: usize,
}

impl Retained {
    pub fn insert(&mut self, snapshot: &Snapshot, gone_at: Timestamp) {
        self.change_share(&snapshot.namespace, |share| {
            share.by_age.insert((gone_at, snapshot.uid.clone()));
            share.bytes += snapshot.encoded_len();
        });
    }

    /// Takes the same arguments as `insert` did.
    pub fn remove(&mut self, snapshot: &Snapshot, gone_at: Timestamp) {
        self.change_share(&snapshot.namespace, |share| {
            if share.by_age.remove(&(gone_at, snapshot.uid.clone())) {
                share.bytes -= snapshot.encoded_len();
            }
        });
    }

    /// Takes a share out of the totals, changes it, and puts it back unless it is empty.
    fn change_share(&mut self, namespace: &Text, change: impl FnOnce(&mut Share)) {
        let mut share = self.namespaces.remove(namespace).unwrap_or_default();
        self.count -= share.by_age.len();
        self.bytes -= share.bytes;
        if let Some(oldest) = share.by_age.first() {
            self.oldest.remove(oldest);
        }

        change(&mut share);

        let Some(oldest) = share.by_age.first() else { return };
        self.oldest.insert(oldest.clone());
        self.count += share.by_age.len();
        self.bytes += share.bytes;
        self.namespaces.insert(namespace.clone(), share);
    }

    /// When `next_expired` next gives a snapshot.
    pub fn next_expiry(&self, limits: Retention) -> Option<Timestamp> {
        let (gone_at, _) = self.oldest.first()?;
        if self.bytes > limits.max_bytes || self.count > limits.max_count {
            return Some(Timestamp::MIN);
        }
        Some(time::after(*gone_at, limits.age))
    }

    /// An entry that is too old. Or else, past a limit, the oldest of the namespace that has most.
    pub fn next_expired(&self, limits: Retention, now: Timestamp) -> Option<&Uid> {
        let (gone_at, oldest) = self.oldest.first()?;
        if time::after(*gone_at, limits.age) <= now {
            return Some(oldest);
        }
        // Of namespaces that have equally much, the one with the oldest entry gives way.
        let age = |share: &Share| Reverse(share.by_age.first().map(|(gone_at, _)| *gone_at));
        let largest = if self.bytes > limits.max_bytes {
            self.namespaces.values().max_by_key(|share| (share.bytes, age(share)))
        } else if self.count > limits.max_count {
            self.namespaces.values().max_by_key(|share| (share.by_age.len(), age(share)))
        } else {
            None
        };
        largest?.by_age.first().map(|(_, uid)| uid)
    }
}
