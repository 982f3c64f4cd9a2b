//! Running searches, a few at a time.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::{
    error::{Error, Result},
    runner::View,
    search::{Criteria, Dimension, Page, Summary},
    store::{self, Search},
    work::Snapshot,
};

/// Each can keep a core or a database connection busy. The others wait their turn.
const RUNNING_SEARCHES: usize = 2;

pub struct Searcher {
    view: View,
    turns: Arc<Semaphore>,
}

impl Searcher {
    pub fn new(view: View) -> Self {
        Self { view, turns: Arc::new(Semaphore::new(RUNNING_SEARCHES)) }
    }

    pub async fn page(&self, criteria: Criteria, page: Page) -> Result<Vec<Arc<Snapshot>>> {
        let tasks = self.run(criteria, |search| search.page(page)).await?;
        Ok(tasks.into_iter().map(|task| self.view.as_configured(task)).collect())
    }

    pub async fn summarize(&self, criteria: Criteria, dimensions: Vec<Dimension>) -> Result<Summary> {
        self.run(criteria, |search| search.summarize(dimensions)).await?.map_err(Error::over_limit)
    }

    async fn run<T: Send + 'static, F: Future<Output = Result<T, store::Error>> + Send + 'static>(
        &self,
        criteria: Criteria,
        work: impl FnOnce(Search) -> F,
    ) -> Result<T> {
        self.view.health().borrow().require_synced()?;
        let turn = self.turns.clone().acquire_owned().await;
        let abandoned = CancellationToken::new();
        let _on_hang_up = abandoned.clone().drop_guard();
        let work = work(self.view.search(criteria, abandoned).await?);
        // A search keeps its turn until it has really ended, so that hanging up starts no more of them at once.
        let (result, _turn) = tokio::spawn(async { (work.await, turn) }).await.map_err(|_| Error::shutting_down())?;
        result.map_err(|error| Error::unavailable("STORE_UNAVAILABLE", error))
    }
}
