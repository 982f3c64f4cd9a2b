//! Running searches, a few at a time, with a share for each caller.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::{
    error::{Error, Result},
    feed::Filter,
    runner::{Turns, View},
    search::{Criteria, Dimension, Page, Sieve, Summary, Tally},
    store::{Search, Store},
    work::{Kind, Snapshot},
};

/// How many searches run at once. Each keeps a core or a database connection busy.
const RUNNING_IN_MEMORY: usize = 2;
const RUNNING_IN_STORE: usize = 3;

/// Searches of the memory and of the store queue apart, so that a slow store holds up only those that need it.
pub struct Searcher {
    view: View,
    in_memory: Turns,
    in_store: Turns,
}

impl Searcher {
    pub fn new(view: View) -> Self {
        Self { view, in_memory: Turns::new(RUNNING_IN_MEMORY), in_store: Turns::new(RUNNING_IN_STORE) }
    }

    pub async fn page(&self, caller: &str, criteria: Criteria, page: Page) -> Result<Vec<Arc<Snapshot>>> {
        let tasks = self.run(caller, criteria, async |search, store| match store {
            Some(store) => Ok(store.page(search, page).await?),
            None => compute(move || page.select(search.candidates(&page))).await,
        });
        Ok(tasks.await?.into_iter().map(|task| self.view.as_configured(task)).collect())
    }

    pub async fn summarize(&self, caller: &str, criteria: Criteria, dimensions: Vec<Dimension>) -> Result<Summary> {
        let summary = self.run(caller, criteria, async |search, store| match store {
            Some(store) => Ok(store.summarize(search, dimensions).await?),
            None => {
                compute(move || {
                    let mut tally = Tally::new(dimensions);
                    search.count(&mut tally);
                    tally.finish()
                })
                .await
            }
        });
        summary.await?.map_err(Error::over_limit)
    }

    /// Counts the work that failed for good. Without `reads_jobs`, it goes by tasks alone.
    pub async fn summarize_finals(
        &self,
        caller: &str,
        criteria: Criteria,
        dimensions: Vec<Dimension>,
        reads_jobs: bool,
    ) -> Result<Summary> {
        let view = self.view.clone();
        let summary = self.run(caller, Sieve::input(&criteria, Kind::Task), move |tasks, store| async move {
            let scope = Filter { namespaces: tasks.criteria.namespaces.clone(), ..Filter::default() };
            let jobs = Sieve::input(&criteria, Kind::Job);
            let mut sieve = Sieve::new(criteria, dimensions);
            if reads_jobs {
                sieve = sift(view.search(jobs, tasks.abandoned.clone()).await?, store.as_deref(), sieve).await?;
            }
            sieve = sift(tasks, store.as_deref(), sieve).await?;

            // Only the memory has what is unfinished. What has left it by now is in the store after one more round.
            let mut in_memory = view.page(Kind::Task, &scope, "", usize::MAX).await;
            in_memory.extend(view.page(Kind::Job, &scope, "", usize::MAX).await);
            view.check_store().await?;
            let (sieve, mut doubts) = compute(move || {
                let mut doubts = sieve.doubts(reads_jobs);
                doubts.settle_by(&in_memory);
                (sieve, doubts)
            })
            .await?;
            if let Some(store) = store {
                doubts = store.settle(doubts).await?;
            }
            compute(move || sieve.finish(&doubts, reads_jobs)).await
        });
        summary.await?.map_err(Error::over_limit)
    }

    async fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        caller: &str,
        criteria: Criteria,
        work: impl FnOnce(Search, Option<Arc<dyn Store>>) -> F,
    ) -> Result<T> {
        self.view.health().borrow().require_synced()?;
        let store = self.view.store_for(&criteria);
        let turns = if store.is_some() { &self.in_store } else { &self.in_memory };
        let turn = turns.wait(caller).await;
        let abandoned = CancellationToken::new();
        let _on_hang_up = abandoned.clone().drop_guard();
        let work = work(self.view.search(criteria, abandoned).await?, store);
        Turns::run_in(turn, work).await?
    }
}

async fn sift(search: Search, store: Option<&dyn Store>, mut sieve: Sieve) -> Result<Sieve> {
    if let Some(store) = store {
        return Ok(store.sift(search, sieve).await?);
    }
    compute(move || {
        search.sift(&mut sieve);
        sieve
    })
    .await
}

async fn compute<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::shutting_down())
}
