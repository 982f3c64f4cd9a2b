//! The store that replicas share. The database decides whose verdict counts: the first that is committed.

mod counts;
mod finals;
mod import;
mod pool;
mod prune;
mod read;
mod schema;
mod search;
mod spans;
mod tls;
mod url;
mod write;

use std::{pin::pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use sqlx::{PgConnection, Row as _, postgres::PgRow};

use self::{
    pool::{Access, Failure, Pool, Transaction, query, storable},
    read::{Cursor, Milestone, Reader},
    url::Connector,
    write::Writer,
};
pub use self::{
    prune::ABANDONED_AFTER,
    url::{DatabaseUrl, UrlSource},
};
use super::interface::{
    Contents, HistoryLimits, LogTail, News, Scope, Search, Store, StoreError, StoredItem, TailStore,
};
use crate::{
    engine::{Batch, Positions, Row, StoredRow},
    model::Uid,
    search::{Coverage, Criteria, Dimension, Doubts, Page, Sieve, Summary, TooMuch},
    work::{Kind, Retention, Snapshot},
};

/// A database that takes longer for a small transaction counts as down.
const TIMEOUT: Duration = Duration::from_secs(10);
const SEARCH_TIMEOUT: Duration = Duration::from_secs(60);
/// For the transactions whose work grows with the database.
const LONG_TIMEOUT: Duration = Duration::from_secs(600);
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);
/// Three searches, pruning and the writing of tails still leave one for look-ups.
const OTHER_CONNECTIONS: u32 = 6;

const UPSERT_TAIL: &str = "
    INSERT INTO podherd_log_tails AS stored VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
    ON CONFLICT (cluster, uid) DO UPDATE SET
        kept_ms = excluded.kept_ms, bytes = excluded.bytes, container = excluded.container, note = excluded.note,
        data = excluded.data
    WHERE excluded.data <> '' OR stored.data = ''";

const SELECT_TAIL_SIZES: &str = "
    SELECT uid, namespace, kept_ms, bytes FROM podherd_log_tails
    WHERE cluster = $1 AND (cardinality($2::text[]) = 0 OR namespace = ANY($2))";

pub struct Postgres {
    /// The database's host and name, for messages.
    address: String,
    scope: Scope,
    retention: Retention,
    history: HistoryLimits,
    /// Tells this process's rows from those of others.
    id: i64,
    /// For writes and news alone, so that nothing holds up a verdict.
    commits: Pool,
    others: Pool,
    /// Tails are changed one at a time, so that a burst of them takes one connection.
    tail_turn: tokio::sync::Mutex<()>,
    state: Mutex<ReplicaState>,
}

#[derive(Default)]
struct ReplicaState {
    /// The cluster's ID in the database.
    cluster: i32,
    /// False after a failure, since the database may have been replaced meanwhile.
    is_prepared: bool,
    cursor: Cursor,
    milestone: Milestone,
    /// Set until the news has said so.
    has_lost_commits: bool,
    /// How far this replica's watches had come at its last batch.
    positions: Positions,
}

#[async_trait]
impl Store for Postgres {
    async fn write(&self, batch: Arc<Batch>) -> Result<Vec<StoredRow>, StoreError> {
        self.prepare().await?;
        let rows = Vec::from_iter(batch.rows());
        self.state.lock().positions.extend(batch.positions.clone());
        let positions = self.state.lock().positions.clone();
        let writer = Writer { cluster: self.cluster(), id: self.id, positions: &positions };
        self.run(&self.commits, Access::Write(write_timeout(&rows)), async |mut transaction| {
            self.check_for_lost_commits(&mut transaction).await?;
            let (winners, reached) = writer.write_rows(&mut transaction, &rows).await?;
            writer.write_positions(&mut transaction, Kind::Task, &batch.positions).await?;
            writer.write_positions(&mut transaction, Kind::Job, &batch.job_positions).await?;
            spans::write(&mut transaction, writer.cluster, &batch.coverage).await?;
            transaction.commit().await?;
            if let Some(reached) = reached {
                let last = &mut self.state.lock().milestone;
                *last = Milestone { revision: reached.revision, time: reached.time.max(last.time) };
            }
            Ok(winners)
        })
        .await
    }

    async fn read_news(&self) -> Result<News, StoreError> {
        self.prepare().await?;
        self.run(&self.commits, Access::Read(TIMEOUT), async |mut transaction| {
            self.check_for_lost_commits(&mut transaction).await?;
            let mut cursor = self.state.lock().cursor.clone();
            let news = self.reader().news(&mut transaction, &mut cursor).await?;
            transaction.commit().await?;
            let mut state = self.state.lock();
            state.cursor = cursor;
            Ok(News { has_lost_commits: std::mem::take(&mut state.has_lost_commits), ..news })
        })
        .await
    }

    async fn coverage(&self) -> Result<Coverage, StoreError> {
        self.run(&self.others, Access::Read(TIMEOUT), async |mut transaction| {
            let coverage = spans::read(&mut transaction, self.cluster()).await?;
            transaction.commit().await?;
            Ok(coverage)
        })
        .await
    }

    async fn newest_in_history(&self, criteria: Criteria) -> Result<Vec<Arc<Snapshot>>, StoreError> {
        self.index_for(&criteria, false).await?;
        self.run(&self.others, Access::Read(TIMEOUT), async |mut transaction| {
            let found = search::newest(&mut transaction, self.cluster(), &criteria).await?;
            transaction.commit().await?;
            Ok(found)
        })
        .await
    }

    async fn find_in_history(&self, kind: Kind, uid: &str) -> Result<Option<Arc<Snapshot>>, StoreError> {
        self.run(&self.others, Access::Read(TIMEOUT), async |mut transaction| {
            let found = self.reader().ended(&mut transaction, kind, &storable(uid)).await?;
            transaction.commit().await?;
            Ok(found.map(|(task, _)| task))
        })
        .await
    }

    async fn page(&self, search: Search, page: Page) -> Result<Vec<Arc<Snapshot>>, StoreError> {
        self.index_for(&search.criteria, false).await?;
        self.run(&self.others, Access::Read(SEARCH_TIMEOUT), async |mut transaction| {
            let process = server_process(&mut transaction).await?;
            let finding = search::page(&mut transaction, self.cluster(), &search.criteria, &page);
            let Some(found) = self.unless_abandoned(&search, process, finding).await? else { return Ok(Vec::new()) };
            transaction.commit().await?;
            Ok(found.into_iter().map(|(task, _)| task).collect())
        })
        .await
    }

    async fn summarize(
        &self,
        search: Search,
        dimensions: Vec<Dimension>,
    ) -> Result<Result<Summary, TooMuch>, StoreError> {
        let reads_newer_columns = dimensions.iter().any(|it| matches!(it, Dimension::Workload | Dimension::Zone));
        self.index_for(&search.criteria, reads_newer_columns).await?;
        let summary = self.run(&self.others, Access::Read(SEARCH_TIMEOUT), async |mut transaction| {
            let process = server_process(&mut transaction).await?;
            let counting = counts::summarize(&mut transaction, self.cluster(), &search.criteria, &dimensions);
            let Some(summary) = self.unless_abandoned(&search, process, counting).await? else {
                return Ok(Summary::default());
            };
            transaction.commit().await?;
            Ok(summary)
        });
        summary.await.map(Ok)
    }

    async fn sift(&self, search: Search, mut sieve: Sieve) -> Result<Sieve, StoreError> {
        self.index_for(&search.criteria, true).await?;
        self.run(&self.others, Access::Read(SEARCH_TIMEOUT), async |mut transaction| {
            let process = server_process(&mut transaction).await?;
            let sifting = finals::sift(&mut transaction, self.cluster(), &search.criteria, &mut sieve);
            if self.unless_abandoned(&search, process, sifting).await?.is_some() {
                transaction.commit().await?;
            }
            Ok(sieve)
        })
        .await
    }

    async fn settle(&self, mut doubts: Doubts) -> Result<Doubts, StoreError> {
        if let Some(first_created) = doubts.retries.iter().map(|retry| retry.after.0).min() {
            self.index(Kind::Task, first_created).await?;
        }
        self.run(&self.others, Access::Read(SEARCH_TIMEOUT), async |mut transaction| {
            finals::settle(&mut transaction, self.cluster(), &mut doubts).await?;
            transaction.commit().await?;
            Ok(doubts)
        })
        .await
    }

    async fn prune(&self, _: Timestamp) -> Result<(), StoreError> {
        self.index(Kind::Job, i64::MIN).await?;
        self.run(&self.others, Access::Write(LONG_TIMEOUT), async |mut transaction| {
            prune::prune(&mut transaction, self.cluster(), &self.scope.namespaces, self.history, self.retention)
                .await?;
            transaction.commit().await
        })
        .await
    }

    fn tails(self: Arc<Self>) -> Arc<dyn TailStore> {
        self
    }
}

#[async_trait]
impl TailStore for Postgres {
    async fn put(&self, item: StoredItem, tail: LogTail) -> Result<(), StoreError> {
        let upsert = query(UPSERT_TAIL).bind(self.cluster()).bind(&*item.uid).bind(item.namespace.as_str());
        let upsert = upsert.bind(item.time).bind(item.bytes as i64).bind(storable(&tail.container));
        self.change_tails(TIMEOUT, upsert.bind(storable(&tail.note)).bind(&tail.data)).await
    }

    async fn get(&self, uid: &Uid) -> Result<Option<LogTail>, StoreError> {
        self.run(&self.others, Access::Read(TIMEOUT), async |mut transaction| {
            let select = query("SELECT container, note, data FROM podherd_log_tails WHERE cluster = $1 AND uid = $2");
            let row = select.bind(self.cluster()).bind(&**uid).fetch_optional(&mut *transaction).await?;
            transaction.commit().await?;
            let Some(row) = row else { return Ok(None) };
            Ok(Some(LogTail { container: row.try_get(0)?, note: row.try_get(1)?, data: row.try_get(2)? }))
        })
        .await
    }

    async fn list(&self) -> Result<Vec<StoredItem>, StoreError> {
        self.run(&self.others, Access::Read(LONG_TIMEOUT), async |mut transaction| {
            let select = query(SELECT_TAIL_SIZES).bind(self.cluster()).bind(&self.scope.namespaces);
            let rows = select.fetch_all(&mut *transaction).await?;
            transaction.commit().await?;
            rows.iter().map(read_tail_size).collect()
        })
        .await
    }

    async fn remove(&self, uids: Vec<Uid>) -> Result<(), StoreError> {
        let uids = Vec::from_iter(uids.iter().map(ToString::to_string));
        let delete = query("DELETE FROM podherd_log_tails WHERE cluster = $1 AND uid = ANY($2)");
        self.change_tails(LONG_TIMEOUT, delete.bind(self.cluster()).bind(uids)).await
    }

    async fn own_time(&self) -> Result<Option<Timestamp>, StoreError> {
        self.run(&self.others, Access::Read(TIMEOUT), async |mut transaction| {
            let now = prune::database_time(&mut transaction).await?;
            transaction.commit().await?;
            Ok(Some(now))
        })
        .await
    }
}

impl Postgres {
    pub async fn open(
        url: &UrlSource,
        scope: &Scope,
        retention: Retention,
        history: HistoryLimits,
    ) -> Result<Self, StoreError> {
        let connector = Arc::new(Connector::new(url.clone()));
        let postgres = Self {
            address: url.read().map_err(StoreError::permanent)?.to_string(),
            scope: scope.clone(),
            retention,
            history,
            id: fastrand::i64(..),
            commits: Pool::new(connector.clone(), 1),
            others: Pool::new(connector, OTHER_CONNECTIONS),
            tail_turn: tokio::sync::Mutex::default(),
            state: Mutex::default(),
        };
        postgres.prepare().await?;
        Ok(postgres)
    }

    pub async fn load(&self, now: Timestamp) -> Result<Contents, StoreError> {
        self.run(&self.commits, Access::Read(LONG_TIMEOUT), async |mut transaction| {
            let (milestone, _) = self.reader().milestone(&mut transaction, Milestone::default()).await?;
            let contents = self.reader().load(&mut transaction, self.retention, now).await?;
            transaction.commit().await?;
            let mut state = self.state.lock();
            state.milestone = milestone;
            state.cursor = Cursor::after(milestone.revision);
            state.positions = contents.positions.clone();
            Ok(contents)
        })
        .await
    }

    /// Makes sure of the schema and of the cluster's row, unless that was done since the last failure.
    async fn prepare(&self) -> Result<(), StoreError> {
        if self.state.lock().is_prepared {
            return Ok(());
        }
        let is_up_to_date = self.run(&self.commits, Access::Read(TIMEOUT), async |mut transaction| {
            let is_up_to_date = schema::is_up_to_date(&mut transaction).await?;
            transaction.commit().await?;
            Ok(is_up_to_date)
        });
        // A migration may have to index the whole history.
        let timeout = if is_up_to_date.await? { TIMEOUT } else { MIGRATION_TIMEOUT };
        self.run(&self.commits, Access::Write(timeout), async |mut transaction| {
            let cluster = schema::prepare(&mut transaction, &self.scope).await?;
            transaction.commit().await?;
            let mut state = self.state.lock();
            state.cluster = cluster;
            state.is_prepared = true;
            Ok(())
        })
        .await
    }

    /// Makes the rows that a search covers searchable. An older podherd's Jobs are not, and its tasks only in part.
    async fn index_for(&self, criteria: &Criteria, reads_newer_columns: bool) -> Result<(), StoreError> {
        if criteria.kind == Kind::Job || reads_newer_columns || !criteria.workloads.is_empty() {
            self.index(criteria.kind, criteria.ended.as_ref().map_or(i64::MIN, |ended| ended.start)).await?;
        }
        Ok(())
    }

    async fn index(&self, kind: Kind, since: i64) -> Result<(), StoreError> {
        let index_some = || {
            self.run(&self.others, Access::Write(TIMEOUT), async |mut transaction| {
                let has_indexed = write::index_some(&mut transaction, self.cluster(), kind, since).await?;
                transaction.commit().await?;
                Ok(has_indexed)
            })
        };
        while index_some().await? {}
        Ok(())
    }

    /// Each write and each reading of news begins with this, since behind a pooler a failover need not break a connection.
    async fn check_for_lost_commits(&self, connection: &mut PgConnection) -> Result<(), Failure> {
        let last = self.state.lock().milestone;
        let (current, has_lost_commits) = self.reader().milestone(connection, last).await?;
        if has_lost_commits {
            let kept = Cursor::after(self.reader().last_kept_revision(connection, last).await?);
            let mut state = self.state.lock();
            state.has_lost_commits = true;
            if kept.revision <= state.cursor.revision {
                state.cursor = kept;
            }
        }
        self.state.lock().milestone = current;
        Ok(())
    }

    async fn change_tails(&self, timeout: Duration, statement: pool::Statement) -> Result<(), StoreError> {
        let Ok(_turn) = tokio::time::timeout(timeout, self.tail_turn.lock()).await else {
            return Err(self.describe(&Failure::Timeout(timeout)));
        };
        self.run(&self.others, Access::Write(timeout), async |mut transaction| {
            // A commit that waits for a standby outlives its connection. This lock keeps more from piling up behind it.
            query("SELECT pg_advisory_xact_lock($1)").bind(self.id).execute(&mut *transaction).await?;
            statement.execute(&mut *transaction).await?;
            transaction.commit().await
        })
        .await
    }

    /// Runs a search's query, and has the server cancel it if the caller hangs up. Then it gives `None`, once it has ended.
    async fn unless_abandoned<T>(
        &self,
        search: &Search,
        process: i32,
        running: impl Future<Output = Result<T, Failure>>,
    ) -> Result<Option<T>, Failure> {
        if search.abandoned.is_cancelled() {
            return Ok(None);
        }
        let mut running = pin!(running);
        if let Some(result) = search.abandoned.run_until_cancelled(&mut running).await {
            return result.map(Some);
        }
        let cancel = self.others.run(Access::Read(TIMEOUT), async |mut transaction| {
            query("SELECT pg_cancel_backend($1)").bind(process).execute(&mut *transaction).await?;
            transaction.commit().await
        });
        // Nobody is left to hear how either went.
        let _ = tokio::join!(running, cancel);
        Ok(None)
    }

    /// As `Pool::run`. After a failure, the next commit prepares anew.
    async fn run<T, F>(&self, pool: &Pool, access: Access, work: impl FnOnce(Transaction) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        pool.run(access, work).await.map_err(|failure| {
            self.state.lock().is_prepared = false;
            self.describe(&failure)
        })
    }

    fn describe(&self, failure: &Failure) -> StoreError {
        StoreError { message: format!("database {}: {failure}", self.address), is_transient: failure.is_transient() }
    }

    fn cluster(&self) -> i32 {
        self.state.lock().cluster
    }

    fn reader(&self) -> Reader<'_> {
        let Scope { cluster: cluster_name, namespaces, .. } = &self.scope;
        Reader { cluster: self.cluster(), cluster_name, id: self.id, namespaces }
    }
}

/// Allows a second more for each MiB.
fn write_timeout(rows: &[&Row]) -> Duration {
    let bytes: usize = rows.iter().map(|(task, _)| task.encoded_len()).sum();
    TIMEOUT + Duration::from_secs((bytes >> 20) as u64)
}

/// The ID of the server's process. Behind a pooler, that holds only until the transaction ends.
async fn server_process(connection: &mut PgConnection) -> Result<i32, Failure> {
    Ok(query("SELECT pg_backend_pid()").fetch_one(connection).await?.try_get(0)?)
}

fn read_tail_size(row: &PgRow) -> Result<StoredItem, Failure> {
    Ok(StoredItem {
        uid: row.try_get::<&str, _>(0)?.into(),
        namespace: row.try_get::<&str, _>(1)?.into(),
        time: row.try_get(2)?,
        bytes: row.try_get::<i64, _>(3)?.unsigned_abs(),
    })
}
