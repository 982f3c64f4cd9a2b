//! What a feed holds: the latest version of each task or Job with the ways to look one up, and the latest changes.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::BuildHasher,
    ops::Bound,
    sync::Arc,
};

use foldhash::quality::RandomState;

use super::filter::{Filter, Query};
use crate::{
    api::TaskState,
    model::{Pairs, Uid},
    work::Snapshot,
};

/// The most keys or namespaces that are looked up at once, and the most entries that a lookup gives.
const MAX_LOOKUP: usize = 2048;

#[derive(Default)]
pub struct Latest {
    /// By the number of their latest change, so that a snapshot can be read in pieces: an entry
    /// that changes meanwhile moves past the snapshot's end and arrives through the log instead.
    by_change: BTreeMap<u64, Arc<Snapshot>>,
    by_uid: BTreeMap<Uid, ChangeNumbers>,
    /// By the hashes of their `Alias`es, which take less room than copies.
    by_alias: BTreeSet<(u64, Uid)>,
    hasher: RandomState,
    counts: BTreeMap<TaskState, usize>,
    stuck: usize,
}

#[derive(Clone, Copy)]
struct ChangeNumbers {
    first: u64,
    latest: u64,
}

/// What an entry can be looked up by, besides its UID. None of them ever changes.
#[derive(Hash)]
enum Alias<'a> {
    KeyOrName(&'a str),
    Namespace(&'a str),
}

impl Latest {
    /// Returns the version that it replaces.
    pub fn put(&mut self, change: u64, entry: Arc<Snapshot>) -> Option<Arc<Snapshot>> {
        let previous = match self.by_uid.get_mut(&entry.uid) {
            Some(changes) => self.by_change.remove(&std::mem::replace(&mut changes.latest, change)),
            None => {
                self.by_uid.insert(entry.uid.clone(), ChangeNumbers { first: change, latest: change });
                self.by_alias.extend(self.aliases(&entry));
                None
            }
        };
        if let Some(previous) = &previous {
            self.adjust_counts(previous, -1);
        }
        self.adjust_counts(&entry, 1);
        self.by_change.insert(change, entry);
        previous
    }

    pub fn remove(&mut self, uid: &str) -> Option<Arc<Snapshot>> {
        let entry = self.by_change.remove(&self.by_uid.remove(uid)?.latest)?;
        self.adjust_counts(&entry, -1);
        for alias in self.aliases(&entry) {
            self.by_alias.remove(&alias);
        }
        Some(entry)
    }

    pub fn get(&self, uid: &str) -> Option<&Arc<Snapshot>> {
        self.by_change.get(&self.by_uid.get(uid)?.latest)
    }

    pub fn find(&self, query: &Query) -> Vec<Arc<Snapshot>> {
        let alias = Alias::KeyOrName(if query.key.is_empty() { &query.name } else { &query.key });
        let uids: Vec<&str> =
            if query.uid.is_empty() { self.aliased(&alias).map(|uid| &**uid).collect() } else { vec![&query.uid] };
        let mut found: Vec<_> =
            uids.into_iter().filter_map(|uid| self.get(uid)).filter(|entry| query.matches(entry)).cloned().collect();
        found.sort_by_key(|entry| (entry.recency(), self.by_uid.get(&entry.uid).map(|it| it.first)));
        found
    }

    /// At least the entries that `filter` matches, each with its latest change, in the order of their UIDs.
    /// `None` unless its keys or namespaces narrow them down to a few.
    pub fn look_up(&self, filter: &Filter) -> Option<Vec<(u64, &Arc<Snapshot>)>> {
        let by_key = || self.all_aliased(filter.keys.iter().map(|key| Alias::KeyOrName(key)));
        let by_namespace = || self.all_aliased(filter.namespaces.iter().map(|name| Alias::Namespace(name)));
        let with_change = |uid: &Uid| self.by_change.get_key_value(&self.by_uid.get(uid)?.latest);
        let uids = by_key().or_else(by_namespace)?;
        Some(uids.into_iter().filter_map(with_change).map(|(change, entry)| (*change, entry)).collect())
    }

    pub fn after_uid(&self, uid: &str) -> impl Iterator<Item = &Arc<Snapshot>> {
        let rest = self.by_uid.range::<str, _>((Bound::Excluded(uid), Bound::Unbounded));
        rest.filter_map(|(_, changes)| self.by_change.get(&changes.latest))
    }

    /// The entry whose latest change this is.
    pub fn at_change(&self, change: u64) -> Option<&Arc<Snapshot>> {
        self.by_change.get(&change)
    }

    pub fn after_change(&self, change: u64) -> impl Iterator<Item = (u64, &Arc<Snapshot>)> {
        self.by_change.range(change + 1..).map(|(change, entry)| (*change, entry))
    }

    pub fn count_stuck(&self) -> usize {
        self.stuck
    }

    pub fn count_by_state(&self) -> Vec<(TaskState, usize)> {
        self.counts.iter().map(|(state, count)| (*state, *count)).collect()
    }

    /// The counts are for metrics, which leave out a Job that predates podherd.
    fn adjust_counts(&mut self, entry: &Snapshot, by: isize) {
        if entry.predates_podherd {
            return;
        }
        let count = self.counts.entry(entry.state).or_default();
        *count = count.saturating_add_signed(by);
        if entry.is_stuck {
            self.stuck = self.stuck.saturating_add_signed(by);
        }
    }

    fn aliases(&self, entry: &Snapshot) -> [(u64, Uid); 3] {
        let aliases = [Alias::KeyOrName(&entry.key), Alias::KeyOrName(&entry.name), Alias::Namespace(&entry.namespace)];
        aliases.map(|alias| (self.hasher.hash_one(alias), entry.uid.clone()))
    }

    fn aliased(&self, alias: &Alias<'_>) -> impl Iterator<Item = &Uid> + use<'_> {
        let hash = self.hasher.hash_one(alias);
        self.by_alias.range((hash, Uid::default())..).take_while(move |(other, _)| *other == hash).map(|(_, uid)| uid)
    }

    /// `None` for no aliases, for too many, and for too many entries.
    fn all_aliased<'a>(&self, aliases: impl ExactSizeIterator<Item = Alias<'a>>) -> Option<BTreeSet<&Uid>> {
        if !(1..=MAX_LOOKUP).contains(&aliases.len()) {
            return None;
        }
        let uids = Vec::from_iter(aliases.flat_map(|alias| self.aliased(&alias)).take(MAX_LOOKUP + 1));
        (uids.len() <= MAX_LOOKUP).then(|| uids.into_iter().collect())
    }
}

pub struct LoggedChange {
    pub snapshot: Arc<Snapshot>,
    /// The entry's previous labels, where this change altered them.
    pub labels_before: Option<Pairs>,
}

/// What a change means to one subscriber.
pub enum Relevance {
    Matches,
    Left,
}

impl LoggedChange {
    pub fn relevance(&self, filter: &Filter) -> Option<Relevance> {
        if filter.matches(&self.snapshot) {
            return Some(Relevance::Matches);
        }
        filter.matches_with(&self.snapshot, self.labels_before.as_ref()?).then_some(Relevance::Left)
    }

    /// An entry's versions share their labels, so those count where the log may become their last owner.
    fn size(&self) -> usize {
        let replaced = self.labels_before.as_ref().map_or(0, |labels| labels.encoded().len());
        let deleted = if self.snapshot.is_deleted { self.snapshot.labels_len() } else { 0 };
        self.snapshot.own_size() + replaced + deleted
    }
}

/// The latest changes, numbered from 1 and bounded in bytes.
pub struct ChangeLog {
    records: VecDeque<LoggedChange>,
    head: u64,
    bytes: usize,
    max_bytes: usize,
}

impl ChangeLog {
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

    pub fn push(&mut self, record: LoggedChange) {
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
    pub fn after(&self, position: u64) -> Option<impl Iterator<Item = (u64, &LoggedChange)>> {
        let count = usize::try_from(self.head.checked_sub(position)?).ok()?;
        let first = self.records.len().checked_sub(count)?;
        Some((position + 1..).zip(self.records.range(first..)))
    }
}
