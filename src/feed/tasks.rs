//! The latest version of each task, and the ways to look one up.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    ops::Bound,
    sync::Arc,
};

use foldhash::quality::RandomState;

use super::{Filter, Query};
use crate::{api::TaskState, model::Uid, task::Snapshot};

/// The most keys or namespaces that are looked up at once, and the most tasks that a lookup gives.
const MAX_LOOKUP: usize = 2048;

#[derive(Default)]
pub struct Tasks {
    /// By the number of their latest change, so that a snapshot can be read in pieces: a task
    /// that changes meanwhile moves past the snapshot's end and arrives through the log instead.
    by_change: BTreeMap<u64, Arc<Snapshot>>,
    by_uid: BTreeMap<Uid, Changes>,
    /// By the hashes of their `Alias`es, which take less room than copies.
    by_alias: BTreeSet<(u64, Uid)>,
    hasher: RandomState,
    counts: BTreeMap<TaskState, usize>,
    stuck: usize,
}

#[derive(Clone, Copy)]
struct Changes {
    first: u64,
    latest: u64,
}

/// What a task can be looked up by, besides its UID. None of them ever changes.
#[derive(Hash)]
enum Alias<'a> {
    KeyOrPodName(&'a str),
    Namespace(&'a str),
}

impl Tasks {
    /// Returns the version that it replaces.
    pub fn put(&mut self, change: u64, task: Arc<Snapshot>) -> Option<Arc<Snapshot>> {
        let previous = match self.by_uid.get_mut(&task.uid) {
            Some(changes) => self.by_change.remove(&std::mem::replace(&mut changes.latest, change)),
            None => {
                self.by_uid.insert(task.uid.clone(), Changes { first: change, latest: change });
                self.by_alias.extend(self.aliases(&task));
                None
            }
        };
        if let Some(previous) = &previous {
            *self.counts.entry(previous.state).or_default() -= 1;
            self.stuck -= usize::from(previous.is_stuck);
        }
        *self.counts.entry(task.state).or_default() += 1;
        self.stuck += usize::from(task.is_stuck);
        self.by_change.insert(change, task);
        previous
    }

    pub fn remove(&mut self, uid: &str) -> Option<Arc<Snapshot>> {
        let task = self.by_change.remove(&self.by_uid.remove(uid)?.latest)?;
        *self.counts.entry(task.state).or_default() -= 1;
        self.stuck -= usize::from(task.is_stuck);
        for alias in self.aliases(&task) {
            self.by_alias.remove(&alias);
        }
        Some(task)
    }

    pub fn get(&self, uid: &str) -> Option<&Arc<Snapshot>> {
        self.by_change.get(&self.by_uid.get(uid)?.latest)
    }

    pub fn find(&self, query: &Query) -> Vec<Arc<Snapshot>> {
        let alias = Alias::KeyOrPodName(if query.key.is_empty() { &query.name } else { &query.key });
        let uids: Vec<&str> =
            if query.uid.is_empty() { self.aliased(&alias).map(|uid| &**uid).collect() } else { vec![&query.uid] };
        let mut found: Vec<_> =
            uids.into_iter().filter_map(|uid| self.get(uid)).filter(|task| query.matches(task)).cloned().collect();
        // Creation times have whole seconds. Within one, a successor is the one that is still there, or came later.
        found.sort_by_key(|task| {
            (task.created, !task.is_deleted, !task.state.is_terminal(), self.by_uid.get(&task.uid).map(|it| it.first))
        });
        found
    }

    /// At least the tasks that `filter` matches, each with its latest change, in the order of their UIDs.
    /// `None` unless its keys or namespaces narrow them down to a few.
    pub fn look_up(&self, filter: &Filter) -> Option<Vec<(u64, &Arc<Snapshot>)>> {
        let by_key = || self.all_aliased(filter.keys.iter().map(|key| Alias::KeyOrPodName(key)));
        let by_namespace = || self.all_aliased(filter.namespaces.iter().map(|name| Alias::Namespace(name)));
        let with_change = |uid: &Uid| self.by_change.get_key_value(&self.by_uid.get(uid)?.latest);
        let uids = by_key().or_else(by_namespace)?;
        Some(uids.into_iter().filter_map(with_change).map(|(change, task)| (*change, task)).collect())
    }

    pub fn after_uid(&self, uid: &str) -> impl Iterator<Item = &Arc<Snapshot>> {
        let rest = self.by_uid.range::<str, _>((Bound::Excluded(uid), Bound::Unbounded));
        rest.filter_map(|(_, changes)| self.by_change.get(&changes.latest))
    }

    /// The task whose latest change this is.
    pub fn at_change(&self, change: u64) -> Option<&Arc<Snapshot>> {
        self.by_change.get(&change)
    }

    pub fn after_change(&self, change: u64) -> impl Iterator<Item = (u64, &Arc<Snapshot>)> {
        self.by_change.range(change + 1..).map(|(change, task)| (*change, task))
    }

    pub fn count_stuck(&self) -> usize {
        self.stuck
    }

    pub fn count_by_state(&self) -> Vec<(TaskState, usize)> {
        self.counts.iter().map(|(state, count)| (*state, *count)).collect()
    }

    fn aliases(&self, task: &Snapshot) -> [(u64, Uid); 3] {
        let aliases =
            [Alias::KeyOrPodName(&task.key), Alias::KeyOrPodName(&task.name), Alias::Namespace(&task.namespace)];
        aliases.map(|alias| (self.hasher.hash_one(alias), task.uid.clone()))
    }

    fn aliased(&self, alias: &Alias<'_>) -> impl Iterator<Item = &Uid> + use<'_> {
        let hash = self.hasher.hash_one(alias);
        self.by_alias.range((hash, Uid::default())..).take_while(move |(other, _)| *other == hash).map(|(_, uid)| uid)
    }

    /// `None` for no aliases, for too many, and for too many tasks.
    fn all_aliased<'a>(&self, aliases: impl ExactSizeIterator<Item = Alias<'a>>) -> Option<BTreeSet<&Uid>> {
        if !(1..=MAX_LOOKUP).contains(&aliases.len()) {
            return None;
        }
        let uids = Vec::from_iter(aliases.flat_map(|alias| self.aliased(&alias)).take(MAX_LOOKUP + 1));
        (uids.len() <= MAX_LOOKUP).then(|| uids.into_iter().collect())
    }
}
