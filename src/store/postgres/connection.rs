//! One connection, made on demand. Everything happens in a transaction, so a pooler may stand in between.

use std::{io, time::Duration};

use sqlx::{Connection as _, PgConnection, Postgres, postgres::PgArguments, query::Query};
use tokio::sync::{Mutex, MutexGuard};

use super::UrlSource;

/// A replica that freezes inside a transaction holds a lock that the others need, so the server has to end it.
const BEGIN_WRITE: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";
const BEGIN_READ: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY";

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

pub struct Connection {
    url: UrlSource,
    idle: Mutex<Option<PgConnection>>,
}

/// Dropping it closes the connection, which rolls it back.
pub struct Transaction<'a> {
    pub connection: PgConnection,
    idle: MutexGuard<'a, Option<PgConnection>>,
}

impl Connection {
    pub fn new(url: &UrlSource) -> Self {
        Self { url: url.clone(), idle: Mutex::default() }
    }

    pub async fn begin_write(&self) -> Result<Transaction<'_>, Failure> {
        self.begin(BEGIN_WRITE).await
    }

    /// All its statements see one moment's state.
    pub async fn begin_read(&self) -> Result<Transaction<'_>, Failure> {
        self.begin(BEGIN_READ).await
    }

    async fn begin(&self, statement: &'static str) -> Result<Transaction<'_>, Failure> {
        let mut idle = self.idle.lock().await;
        // The server may have closed a connection while it was idle.
        if let Some(mut connection) = idle.take()
            && sqlx::raw_sql(statement).execute(&mut connection).await.is_ok()
        {
            return Ok(Transaction { connection, idle });
        }
        let url = self.url.read().map_err(Failure::Unusable)?;
        let mut connection = PgConnection::connect_with(url.options()).await?;
        sqlx::raw_sql(statement).execute(&mut connection).await?;
        Ok(Transaction { connection, idle })
    }
}

impl Transaction<'_> {
    pub async fn commit(mut self) -> Result<(), Failure> {
        sqlx::raw_sql("COMMIT").execute(&mut self.connection).await?;
        *self.idle = Some(self.connection);
        Ok(())
    }
}

/// A statement that is not prepared under a name, since a pooler would lose that.
pub fn query(sql: &'static str) -> Query<'static, Postgres, PgArguments> {
    sqlx::query(sql).persistent(false)
}

pub async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    tokio::time::timeout(timeout, work).await.unwrap_or(Err(Failure::Timeout(timeout)))
}
