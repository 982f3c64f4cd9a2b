//! Running a search in a transaction, and cancelling its query when its caller hangs up.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use sqlx::Row;
use tokio_util::sync::CancellationToken;

use super::{
    Postgres, TIMEOUT,
    connection::{Failure, Transaction, query, within},
    search,
};
use crate::{
    search::{Criteria, Dimension, Page, Summary},
    store::Error,
    work::Snapshot,
};

/// The timeout ends a query that could not be cancelled. Compiling one takes longer than it saves.
const SETTINGS: &str = "SET LOCAL statement_timeout = '60s'; SET LOCAL jit = off";
/// A little longer than the database gives a search.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(65);

impl Postgres {
    pub async fn page(
        &self,
        criteria: &Criteria,
        page: &Page,
        abandoned: &CancellationToken,
    ) -> Result<Vec<Arc<Snapshot>>, Error> {
        let search = async {
            let (mut transaction, process) = self.begin_search().await?;
            let query = search::page(&mut transaction.connection, self.cluster(), criteria, page);
            let Some(found) = self.run_or_cancel(query, process, abandoned).await? else { return Ok(Vec::new()) };
            transaction.commit().await?;
            Ok(found.into_iter().map(|(task, _)| task).collect())
        };
        self.check(within(SEARCH_TIMEOUT, search).await)
    }

    pub async fn summarize(
        &self,
        criteria: &Criteria,
        dimensions: &[Dimension],
        abandoned: &CancellationToken,
    ) -> Result<Summary, Error> {
        let search = async {
            let (mut transaction, process) = self.begin_search().await?;
            let query = search::summarize(&mut transaction.connection, self.cluster(), criteria, dimensions);
            let Some(summary) = self.run_or_cancel(query, process, abandoned).await? else {
                return Ok(Summary::default());
            };
            transaction.commit().await?;
            Ok(summary)
        };
        self.check(within(SEARCH_TIMEOUT, search).await)
    }

    /// Also returns the ID of the server's process. Behind a pooler, that holds only until the transaction ends.
    async fn begin_search(&self) -> Result<(Transaction<'_>, i32), Failure> {
        let turn = self.searches_begun.fetch_add(1, Ordering::Relaxed) % self.searches.len();
        let mut transaction = self.searches[turn].begin_read().await?;
        sqlx::raw_sql(SETTINGS).execute(&mut transaction.connection).await?;
        let process = query("SELECT pg_backend_pid()").fetch_one(&mut transaction.connection).await?.try_get(0)?;
        Ok((transaction, process))
    }

    /// `None` for a search that was abandoned, once its query has really ended.
    async fn run_or_cancel<T>(
        &self,
        query: impl Future<Output = Result<T, Failure>>,
        process: i32,
        abandoned: &CancellationToken,
    ) -> Result<Option<T>, Failure> {
        if abandoned.is_cancelled() {
            return Ok(None);
        }
        let mut query = pin!(query);
        if let Some(result) = abandoned.run_until_cancelled(&mut query).await {
            return result.map(Some);
        }
        // Nobody is left to hear how either went.
        let _ = tokio::join!(query, within(TIMEOUT, self.cancel_query(process)));
        Ok(None)
    }

    async fn cancel_query(&self, process: i32) -> Result<(), Failure> {
        let mut transaction = self.lookups.begin_read().await?;
        query("SELECT pg_cancel_backend($1)").bind(process).execute(&mut transaction.connection).await?;
        transaction.commit().await
    }
}
