//! The latest changes, numbered from 1 and bounded in bytes.

use std::{collections::VecDeque, sync::Arc};

use super::Filter;
use crate::{model::Pairs, task::Snapshot};

pub struct Record {
    pub snapshot: Arc<Snapshot>,
    /// The task's previous labels, where this change altered them.
    pub labels_before: Option<Pairs>,
}

/// What a change means to one subscriber.
pub enum Relevance {
    Matches,
    Left,
}

impl Record {
    pub fn relevance(&self, filter: &Filter) -> Option<Relevance> {
        if filter.matches(&self.snapshot) {
            return Some(Relevance::Matches);
        }
        filter.matches_with(&self.snapshot, self.labels_before.as_ref()?).then_some(Relevance::Left)
    }

    /// A task's versions share their labels, so those count where the log may become their last owner.
    fn size(&self) -> usize {
        let replaced = self.labels_before.as_ref().map_or(0, |labels| labels.encoded().len());
        let deleted = if self.snapshot.is_deleted { self.snapshot.labels.encoded().len() } else { 0 };
        self.snapshot.own_size() + replaced + deleted
    }
}

pub struct Log {
    records: VecDeque<Record>,
    head: u64,
    bytes: usize,
    max_bytes: usize,
}

impl Log {
    pub fn new(max_bytes: usize) -> Self {
        Self { records: VecDeque::new(), head: 0, bytes: 0, max_bytes }
    }

    /// The number of the latest change.
    pub fn head(&self) -> u64 {
        self.head
    }

    /// Numbers a change without keeping it. Only for a log that is still empty.
    pub fn skip(&mut self) {
        self.head += 1;
    }

    /// Forgets every change, and numbers one more, so that no earlier position can be resumed from.
    pub fn invalidate(&mut self) {
        self.records.clear();
        self.bytes = 0;
        self.head += 1;
    }

    pub fn push(&mut self, record: Record) {
        self.head += 1;
        self.bytes += record.size();
        while self.bytes > self.max_bytes
            && let Some(oldest) = self.records.pop_front()
        {
            self.bytes -= oldest.size();
        }
        self.records.push_back(record);
    }

    /// The changes after `position`, or `None` if some of them are no longer kept.
    pub fn after(&self, position: u64) -> Option<impl Iterator<Item = (u64, &Record)>> {
        let count = usize::try_from(self.head.checked_sub(position)?).ok()?;
        let first = self.records.len().checked_sub(count)?;
        Some((position + 1..).zip(self.records.range(first..)))
    }
}
