//! What podherd asks of a store. tests/control_plane/stores.rs holds each store to it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use foldhash::HashSet;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::{
    engine::{Batch, Positions, StoredRow},
    model::{Text, Uid},
    search::{Coverage, Criteria, Dimension, Doubts, Facts, Page, Sieve, Summary, Tally, TooMuch},
    work::{Kind, Lineage, Snapshot},
};

/// How often a search looks whether it has been abandoned.
pub(super) const ROWS_BETWEEN_CHECKS: usize = 1024;

#[async_trait]
pub trait Store: Send + Sync {
    /// Returns once the batch is durable, with the tasks for which another verdict had been committed before.
    /// After an error, write the same batch again.
    async fn write(&self, batch: Arc<Batch>) -> Result<Vec<StoredRow>, StoreError>;

    /// What other replicas have committed since the last call.
    async fn read_news(&self) -> Result<News, StoreError>;

    /// The stored spans, with the verdicts that the store has given up as `Claim::Dropped`.
    async fn coverage(&self) -> Result<Coverage, StoreError>;

    /// The task or Job with this UID, if it has ended and is in the history.
    async fn find_in_history(&self, kind: Kind, uid: &str) -> Result<Option<Arc<Snapshot>>, StoreError>;

    /// For each of the criteria's keys, or with none each of its names, the newest match in the history that each
    /// namespace and profile has. It is found through an index.
    async fn newest_in_history(&self, criteria: Criteria) -> Result<Vec<Arc<Snapshot>>, StoreError>;

    /// The page's tasks, in order. One with fewer than `page.limit` is the last, unless it is over `page.max_bytes`.
    async fn page(&self, search: Search, page: Page) -> Result<Vec<Arc<Snapshot>>, StoreError>;

    async fn summarize(
        &self,
        search: Search,
        dimensions: Vec<Dimension>,
    ) -> Result<Result<Summary, TooMuch>, StoreError>;

    /// Gives the sieve every match.
    async fn sift(&self, search: Search, sieve: Sieve) -> Result<Sieve, StoreError>;

    /// Removes the doubts that its ended tasks and Jobs settle.
    async fn settle(&self, doubts: Doubts) -> Result<Doubts, StoreError>;

    /// Removes the history that is past its limits, and compacts what counts read of the rest.
    async fn prune(&self, now: Timestamp) -> Result<(), StoreError>;

    fn tails(self: Arc<Self>) -> Arc<dyn TailStore>;
}

/// The part of a store that holds log tails. It stands apart because a podherd with no store keeps them too.
#[async_trait]
pub trait TailStore: Send + Sync {
    /// Keeps a tail. An empty one does not replace one that has lines.
    async fn put(&self, item: StoredItem, tail: LogTail) -> Result<(), StoreError>;

    async fn get(&self, uid: &Uid) -> Result<Option<LogTail>, StoreError>;

    /// The tails that this podherd's limits apply to.
    async fn list(&self) -> Result<Vec<StoredItem>, StoreError>;

    async fn remove(&self, uids: Vec<Uid>) -> Result<(), StoreError>;

    /// The time by the store's own clock, if it has one. A replica whose clock is ahead must not prune early.
    async fn own_time(&self) -> Result<Option<Timestamp>, StoreError>;
}

/// The cluster whose tasks are stored, and the part of it that this podherd watches.
#[derive(Clone)]
pub struct Scope {
    pub cluster: String,
    /// The UID of its `kube-system` namespace. `None` where podherd may not read it.
    pub identity: Option<String>,
    /// Empty means all. The tasks of other namespaces stay in the store, unserved.
    pub namespaces: Vec<String>,
}

impl Scope {
    pub(super) fn watches(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|watched| watched == namespace)
    }
}

#[derive(Clone, Copy)]
pub struct HistoryLimits {
    /// Counted from the end of the task or the Job.
    pub age: Duration,
    pub max_bytes: u64,
}

/// What podherd starts with: the tasks and Jobs that are unfinished or retained, and how far they are up to date.
#[derive(Default)]
pub struct Contents {
    /// There may be more than the retention allows. The engine expires those.
    pub tasks: Vec<StoredRow>,
    pub positions: Positions,
    pub job_positions: Positions,
}

#[derive(Default)]
pub struct News {
    /// Verdicts that other replicas have committed.
    pub tasks: Vec<StoredRow>,
    pub has_more: bool,
    /// The store has gone back to an earlier state, so all that is in memory has to be written again.
    pub has_lost_commits: bool,
}

/// The last lines of a container's log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogTail {
    pub container: String,
    pub data: Vec<u8>,
    /// What it lacks, or why it is empty.
    pub note: String,
}

/// What pruning has to know of a stored task or tail.
pub struct StoredItem {
    pub uid: Uid,
    pub namespace: Text,
    /// In milliseconds.
    pub time: i64,
    pub bytes: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    pub(super) message: String,
    /// It may pass by itself, as an outage of the database does.
    pub is_transient: bool,
}

impl StoreError {
    pub(super) fn permanent(message: impl ToString) -> Self {
        Self { message: message.to_string(), is_transient: false }
    }
}

impl From<StoreError> for crate::error::Error {
    fn from(error: StoreError) -> Self {
        Self::unavailable("STORE_UNAVAILABLE", error)
    }
}

/// One search. Its methods read only the memory, and can keep a core busy.
pub struct Search {
    pub criteria: Criteria,
    /// The published tasks or Jobs. A shared store has them all, and answers alone so that every replica gives the same answer.
    pub in_memory: Vec<Arc<Snapshot>>,
    /// Once this is cancelled, the search ends early, with a result that is of no use.
    pub abandoned: CancellationToken,
}

impl Search {
    /// The tasks that may belong on the page, each with its time, in any order.
    pub fn candidates(&self, page: &Page) -> Vec<(i64, Arc<Snapshot>)> {
        let later = self.matches().filter(|(_, facts)| page.may_hold(facts));
        later.map(|(task, facts)| (facts.time, task.clone())).collect()
    }

    /// Adds the matching tasks to `tally`, and returns their UIDs.
    pub fn count(&self, tally: &mut Tally) -> HashSet<Uid> {
        let mut counted = HashSet::default();
        for (task, facts) in self.matches() {
            tally.add(&facts);
            counted.insert(task.uid.clone());
        }
        counted
    }

    /// As `count`, for a sieve.
    pub fn sift(&self, sieve: &mut Sieve) -> HashSet<Uid> {
        let mut sifted = HashSet::default();
        for (work, facts) in self.matches() {
            sieve.add(work.kind, &facts, Lineage::of(work));
            sifted.insert(work.uid.clone());
        }
        sifted
    }

    fn matches(&self) -> impl Iterator<Item = (&Arc<Snapshot>, Facts<'_>)> {
        let pieces = self.in_memory.chunks(ROWS_BETWEEN_CHECKS).take_while(|_| !self.abandoned.is_cancelled());
        let candidates = pieces.flatten().filter(|task| self.criteria.allows_state(task.state));
        candidates.map(|task| (task, Facts::of(task))).filter(|(_, facts)| self.criteria.matches(facts))
    }
}
