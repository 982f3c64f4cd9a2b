//! The tasks whose pod is gone, and which of them to forget next.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::Snapshot;
use crate::model::{Text, Uid, time};

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Counted from when the pod went.
    pub age: Duration,
    pub max_tasks: usize,
    pub max_bytes: usize,
}

#[derive(Default)]
pub struct Retained {
    by_age: BTreeSet<(Timestamp, Uid)>,
    namespaces: BTreeMap<Text, Share>,
    bytes: usize,
}

/// What one namespace has retained.
#[derive(Default)]
struct Share {
    by_age: BTreeSet<(Timestamp, Uid)>,
    bytes: usize,
}

impl Retained {
    pub fn insert(&mut self, task: &Snapshot, gone_at: Timestamp) {
        let share = self.namespaces.entry(task.namespace.clone()).or_default();
        share.by_age.insert((gone_at, task.uid.clone()));
        share.bytes += task.encoded_len();
        self.by_age.insert((gone_at, task.uid.clone()));
        self.bytes += task.encoded_len();
    }

    /// Takes the same arguments as `insert` did.
    pub fn remove(&mut self, task: &Snapshot, gone_at: Timestamp) {
        let key = (gone_at, task.uid.clone());
        if !self.by_age.remove(&key) {
            return;
        }
        self.bytes -= task.encoded_len();
        if let Some(share) = self.namespaces.get_mut(&task.namespace) {
            share.by_age.remove(&key);
            share.bytes -= task.encoded_len();
            if share.by_age.is_empty() {
                self.namespaces.remove(&task.namespace);
            }
        }
    }

    /// When `next_expired` next gives a task.
    pub fn next_expiry(&self, limits: Retention) -> Option<Timestamp> {
        let (gone_at, _) = self.by_age.first()?;
        if self.bytes > limits.max_bytes || self.by_age.len() > limits.max_tasks {
            return Some(Timestamp::MIN);
        }
        Some(time::after(*gone_at, limits.age))
    }

    /// A task that is too old. Or else, past a limit, the oldest of the namespace that has most.
    pub fn next_expired(&self, limits: Retention, now: Timestamp) -> Option<&Uid> {
        let (gone_at, oldest) = self.by_age.first()?;
        if time::after(*gone_at, limits.age) <= now {
            return Some(oldest);
        }
        // Of namespaces that have equally much, the one with the oldest task gives way.
        let age = |share: &Share| std::cmp::Reverse(share.by_age.first().map(|(gone_at, _)| *gone_at));
        let largest = if self.bytes > limits.max_bytes {
            self.namespaces.values().max_by_key(|share| (share.bytes, age(share)))
        } else if self.by_age.len() > limits.max_tasks {
            self.namespaces.values().max_by_key(|share| (share.by_age.len(), age(share)))
        } else {
            None
        };
        largest?.by_age.first().map(|(_, uid)| uid)
    }
}
