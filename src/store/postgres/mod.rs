//! The store that replicas share. The database decides whose verdict counts: the first that is committed.

mod connection;
mod import;
mod prune;
mod read;
mod schema;
mod search;
mod searching;
mod tails;
mod url;
mod write;

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;

pub use self::url::{DatabaseUrl, UrlSource};
use self::{
    connection::{Connection, Failure, within},
    read::{Cursor, Reader},
    write::Writer,
};
use super::{Contents, Error, HistoryLimits, News, Options, Owner};
use crate::{
    engine::{Batch, Positions, Row, StoredTask},
    work::{Kind, Retention, Snapshot},
};

/// A database that takes longer for a small transaction counts as down.
const TIMEOUT: Duration = Duration::from_secs(10);
/// For the transactions whose work grows with the database.
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Postgres {
    /// The database's host and name, for messages.
    address: String,
    owner: Owner,
    retention: Retention,
    history: HistoryLimits,
    /// Tells this process's rows from those of others.
    id: i64,
    /// For writes and news. The others have their own, so that they never hold up a verdict.
    main: Connection,
    lookups: Connection,
    pruning: Connection,
    tails: Connection,
    /// Used in turn.
    searches: [Connection; 2],
    searches_begun: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The cluster's ID in the database.
    cluster: i32,
    /// False after a failure, since the database may have been replaced meanwhile.
    is_prepared: bool,
    cursor: Cursor,
    /// How far this replica's watches had come at its last batch.
    positions: Positions,
}

impl Postgres {
    pub async fn open(url: &UrlSource, owner: &Owner, options: &Options) -> Result<Self, Error> {
        let address = url.read().map_err(|message| Error { message, is_transient: false })?.to_string();
        let postgres = Self {
            address,
            owner: owner.clone(),
            retention: options.retention,
            history: options.history,
            id: fastrand::i64(..),
            main: Connection::new(url),
            lookups: Connection::new(url),
            pruning: Connection::new(url),
            tails: Connection::new(url),
            searches: [Connection::new(url), Connection::new(url)],
            searches_begun: AtomicUsize::new(0),
            state: Mutex::default(),
        };
        postgres.check(within(TIMEOUT, postgres.prepare()).await)?;
        Ok(postgres)
    }

    pub async fn load(&self, now: Timestamp) -> Result<Contents, Error> {
        let load = async {
            let mut transaction = self.main.begin_read().await?;
            let loaded = self.reader().load(&mut transaction.connection, self.retention, now).await?;
            transaction.commit().await?;
            Ok(loaded)
        };
        let (contents, cursor) = self.check(within(LONG_TIMEOUT, load).await)?;
        let mut state = self.state.lock();
        state.cursor = cursor;
        state.positions = contents.positions.clone();
        Ok(contents)
    }

    pub async fn write(&self, batch: &Batch) -> Result<Vec<StoredTask>, Error> {
        let rows = Vec::from_iter(batch.rows());
        let positions = {
            let mut state = self.state.lock();
            state.positions.extend(batch.positions.clone());
            state.positions.clone()
        };
        let write = async {
            self.prepare().await?;
            let writer = Writer { cluster: self.cluster(), id: self.id, positions: &positions };
            let mut transaction = self.main.begin_write().await?;
            let winners = writer.write_rows(&mut transaction.connection, &rows).await?;
            writer.write_positions(&mut transaction.connection, Kind::Task, &batch.positions).await?;
            writer.write_positions(&mut transaction.connection, Kind::Job, &batch.job_positions).await?;
            transaction.commit().await?;
            Ok(winners)
        };
        self.check(within(write_timeout(&rows), write).await)
    }

    pub async fn read_news(&self) -> Result<News, Error> {
        let read = async {
            self.prepare().await?;
            let mut cursor = self.state.lock().cursor.clone();
            let mut transaction = self.main.begin_read().await?;
            let news = self.reader().news(&mut transaction.connection, &mut cursor).await?;
            transaction.commit().await?;
            self.state.lock().cursor = cursor;
            Ok(news)
        };
        self.check(within(TIMEOUT, read).await)
    }

    pub async fn find(&self, uid: &str) -> Result<Option<Arc<Snapshot>>, Error> {
        // PostgreSQL refuses such text, and so has none.
        if uid.contains('\0') {
            return Ok(None);
        }
        let find = async {
            let mut transaction = self.lookups.begin_read().await?;
            let found = self.reader().ended_task(&mut transaction.connection, uid).await?;
            transaction.commit().await?;
            Ok(found.map(|(task, _)| task))
        };
        self.check(within(TIMEOUT, find).await)
    }

    pub async fn prune(&self, now: Timestamp) -> Result<(), Error> {
        let prune = async {
            let mut transaction = self.pruning.begin_write().await?;
            prune::prune(&mut transaction.connection, self.cluster(), self.history, self.retention, now).await?;
            transaction.commit().await
        };
        self.check(within(LONG_TIMEOUT, prune).await)
    }

    /// Makes sure of the schema and of the cluster's row, unless that was done since the last failure.
    async fn prepare(&self) -> Result<(), Failure> {
        if self.state.lock().is_prepared {
            return Ok(());
        }
        let mut transaction = self.main.begin_write().await?;
        let cluster = schema::prepare(&mut transaction.connection, &self.owner).await?;
        transaction.commit().await?;

        let mut state = self.state.lock();
        state.cluster = cluster.id;
        state.is_prepared = true;
        if state.cursor.revision > Cursor::after(cluster.revision).revision {
            tracing::warn!(cluster = self.owner.name, "the database has lost commits, as after a restore");
            state.cursor = Cursor::after(cluster.revision);
        }
        Ok(())
    }

    fn cluster(&self) -> i32 {
        self.state.lock().cluster
    }

    fn reader(&self) -> Reader<'_> {
        Reader { cluster: self.cluster(), id: self.id, namespaces: &self.owner.namespaces }
    }

    /// Names the database in a failure, and has the next transaction prepare anew.
    fn check<T>(&self, result: Result<T, Failure>) -> Result<T, Error> {
        result.map_err(|failure| {
            self.state.lock().is_prepared = false;
            Error { message: format!("database {}: {failure}", self.address), is_transient: failure.is_transient() }
        })
    }
}

/// Allows a second more for each MiB.
fn write_timeout(rows: &[&Row]) -> Duration {
    let bytes: usize = rows.iter().map(|(task, _)| task.encoded_len()).sum();
    TIMEOUT + Duration::from_secs((bytes >> 20) as u64)
}

/// The time as `to_timestamp` takes it.
fn seconds(time: Timestamp) -> f64 {
    time.max(Timestamp::UNIX_EPOCH).as_duration().as_secs_f64()
}

/// PostgreSQL's text can't hold a NUL, which an annotation, and so a key, can.
fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}
