//! Transactions with a time limit, on a pool of connections. Nothing happens outside one, so a pooler may stand in between.

use std::{
    io,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use sqlx::{
    AssertSqlSafe, Connection, PgConnection, PgPool, Postgres,
    pool::PoolConnection,
    postgres::{PgArguments, PgConnectOptions, PgPoolOptions},
    query::Query,
};
use tokio::{sync::Semaphore, time::Instant};

use super::url::Connector;

/// How a transaction begins, and how long it may take.
#[derive(Clone, Copy)]
pub enum Access {
    /// All its statements see one moment's state.
    Read(Duration),
    Write(Duration),
}

impl Access {
    fn timeout(self) -> Duration {
        let (Self::Read(timeout) | Self::Write(timeout)) = self;
        timeout
    }

    fn begin_statement(self, time_left: Duration) -> String {
        let begin = match self {
            // Compiling a query takes longer than it saves.
            Self::Read(_) => "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; SET LOCAL jit = off",
            // A replica that freezes inside a transaction holds a lock that the others need, so the server has to end it.
            Self::Write(_) => {
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'"
            }
        };
        // The server gives up when podherd does. Otherwise each retry would leave a process that waits for a lock.
        format!("{begin}; SET LOCAL statement_timeout = {}", time_left.as_millis() + 1)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", describe(.0))]
    Sql(#[from] sqlx::Error),
    #[error("no answer within {} s", .0.as_secs())]
    Timeout(Duration),
    /// podherd will not use the database as it is.
    #[error("{0}")]
    Unusable(String),
}

impl Failure {
    /// Whether waiting can help, as opposed to changing the URL, the permissions or the database.
    pub fn is_transient(&self) -> bool {
        match self {
            // By SQLSTATE class: authentication, no such database, no such schema, permissions.
            Self::Sql(sqlx::Error::Database(error)) => {
                !error.code().is_some_and(|code| ["28", "3D", "3F", "42"].iter().any(|class| code.starts_with(class)))
            }
            // rustls reports a certificate that it does not trust as invalid data.
            Self::Sql(sqlx::Error::Io(error)) => error.kind() != io::ErrorKind::InvalidData,
            Self::Sql(sqlx::Error::Tls(_) | sqlx::Error::Configuration(_)) | Self::Unusable(_) => false,
            Self::Sql(_) | Self::Timeout(_) => true,
        }
    }
}

fn describe(error: &sqlx::Error) -> String {
    match error {
        sqlx::Error::Database(error) => error.message().into(),
        sqlx::Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => "the connection was closed".into(),
        sqlx::Error::Io(error) => error.to_string(),
        other => other.to_string(),
    }
}

pub struct Pool {
    connector: Arc<Connector>,
    size: u32,
    /// Holds the transactions to `size`, also while some still run on a pool that has been replaced.
    turns: Semaphore,
    connections: Mutex<PgPool>,
}

impl Pool {
    pub fn new(connector: Arc<Connector>, size: u32) -> Self {
        Self { connector, size, turns: Semaphore::new(size as usize), connections: Mutex::new(empty_pool(size)) }
    }

    /// Begins a transaction and runs `work`, which commits it.
    pub async fn run<T, F>(&self, access: Access, work: impl FnOnce(Transaction) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let deadline = Instant::now() + access.timeout();
        let running = async {
            let _turn = self.turns.acquire().await;
            work(self.begin(access, deadline).await?).await
        };
        tokio::time::timeout_at(deadline, running).await.unwrap_or_else(|_| {
            // Where the network has gone silent, the other connections would hang too, one after another.
            *self.connections.lock() = empty_pool(self.size);
            Err(Failure::Timeout(access.timeout()))
        })
    }

    async fn begin(&self, access: Access, deadline: Instant) -> Result<Transaction, Failure> {
        // The server may have closed any of the connections while they were idle.
        let mut retries = self.size;
        loop {
            let mut transaction = Transaction { connection: Some(self.acquire().await?) };
            let statement = access.begin_statement(deadline.saturating_duration_since(Instant::now()));
            match sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut *transaction).await {
                Ok(_) => return Ok(transaction),
                Err(_) if retries > 0 => retries -= 1,
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn acquire(&self) -> Result<PoolConnection<Postgres>, Failure> {
        let pool = self.connections.lock().clone();
        let options = self.connector.options().map_err(Failure::Unusable);
        if pool.size() == 0 {
            // sqlx's pool retries a server that is down or full until its timeout, and then hides the cause.
            let options = options?;
            PgConnection::connect_with(&options).await?.close().await?;
            pool.set_connect_options(options);
        } else if let Ok(options) = options {
            pool.set_connect_options(options);
        }
        Ok(pool.acquire().await?)
    }
}

/// It gets its real options before each use.
fn empty_pool(size: u32) -> PgPool {
    let options = PgPoolOptions::new().max_connections(size).test_before_acquire(false);
    options.connect_lazy_with(PgConnectOptions::new_without_pgpass())
}

/// Dropping it closes the connection, which rolls it back. sqlx's own would wait for the server, however long.
pub struct Transaction {
    /// `None` only once it is committed.
    connection: Option<PoolConnection<Postgres>>,
}

impl Transaction {
    pub async fn commit(mut self) -> Result<(), Failure> {
        sqlx::raw_sql("COMMIT").execute(&mut *self).await?;
        // This returns the connection to its pool.
        self.connection = None;
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            drop(connection.detach());
        }
    }
}

impl Deref for Transaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.connection.as_ref().expect("committing consumes a transaction")
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.connection.as_mut().expect("committing consumes a transaction")
    }
}

pub type Statement = Query<'static, Postgres, PgArguments>;

/// A statement that is not prepared under a name, since a pooler would lose that.
pub fn query(sql: &'static str) -> Statement {
    sqlx::query(sql).persistent(false)
}

/// The time as `to_timestamp` takes it.
pub fn seconds(time: Timestamp) -> f64 {
    time.max(Timestamp::UNIX_EPOCH).as_duration().as_secs_f64()
}

/// PostgreSQL's text can't hold a NUL, which an annotation, and so a key, can.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}
