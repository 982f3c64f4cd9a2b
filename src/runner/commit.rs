//! The loops that write the engine's batches to the store, read other replicas' verdicts, and prune.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, sleep};

use super::{stats, step::Runner};
use crate::{
    engine::{Batch, Engine, Sharing},
    lifecycle::Lifecycle,
    search::Coverage,
    store::{Store, StoreError},
    work::Kind,
};

/// How often unfinished tasks and the watch position are stored when no verdict asks for it.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);
/// The same for a shared store, which is also how soon another replica's verdict is seen.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// After a commit, the next waits this long for each verdict that it carried, up to the maximum. So a lone verdict
/// hardly delays the next, and a burst is written in few large commits, however fast the store is.
const COMMIT_SPACING: Duration = Duration::from_millis(5);
const MAX_COMMIT_SPACING: Duration = Duration::from_millis(40);
/// How soon an answer from memory knows what other replicas have watched.
const SPANS_INTERVAL: Duration = Duration::from_secs(10);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// This is for their age. Tails are pruned for their size as they are written.
const TAIL_PRUNE_INTERVAL: Duration = Duration::from_secs(600);
/// The longest delay is well under a guess's wait, so that the replica that saw an ending is back in time.
pub(super) const STORE_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_millis(500))
    .without_max_times()
    .with_jitter();

pub(super) struct Committer {
    runner: Arc<Runner>,
    store: Arc<dyn Store>,
    /// A batch stays here until it is stored.
    batch: Option<Arc<Batch>>,
}

impl Committer {
    pub fn new(runner: Arc<Runner>, store: Arc<dyn Store>) -> Self {
        Self { runner, store, batch: None }
    }

    /// Commits until podherd stops, and once more then.
    pub async fn run(mut self, sharing: Sharing, lifecycle: Lifecycle) {
        let interval = if sharing == Sharing::Private { CHECKPOINT_INTERVAL } else { POLL_INTERVAL };
        let mut delays = STORE_BACKOFF.build();
        loop {
            let is_last = lifecycle.is_stopping();
            let began = Instant::now();
            let mut spacing = COMMIT_SPACING;
            match self.round().await {
                Ok(verdicts) => {
                    spacing = COMMIT_SPACING.saturating_mul(verdicts).clamp(COMMIT_SPACING, MAX_COMMIT_SPACING);
                    self.runner.step(Engine::store_works);
                    self.runner.last_store_round.send_replace(Some(began));
                    delays = STORE_BACKOFF.build();
                    let due = tokio::time::timeout(interval, self.runner.store_now.notified());
                    lifecycle.unless_stopping(due).await;
                }
                // A verdict that can't be stored must not be shown. A restart catches up.
                Err(error) if sharing == Sharing::Private => return lifecycle.fail(error.to_string()),
                Err(error) => {
                    self.runner.step(|engine, now| engine.store_failed(error.to_string(), now));
                    lifecycle.unless_stopping(sleep(delays.next().unwrap_or(interval))).await;
                }
            }
            if is_last {
                return self.report_unstored_verdicts();
            }
            if began.elapsed() < spacing {
                tokio::time::sleep_until(began + spacing).await;
            }
        }
    }

    fn report_unstored_verdicts(&self) {
        let verdicts =
            [Kind::Task, Kind::Job].map(|kind| self.runner.engine().unpublished(kind).count()).iter().sum::<usize>();
        if verdicts > 0 && self.runner.health.borrow().store_outage().is_some() {
            tracing::error!(
                cluster = self.runner.options.name,
                verdicts,
                "stopping with verdicts that are not stored; the next start recovers those that the API server still shows"
            );
        }
    }

    /// Writes what has changed, and reads all that others have committed. Returns how many verdicts it wrote.
    async fn round(&mut self) -> Result<u32, StoreError> {
        if self.batch.is_some() {
            self.write().await?;
        }
        self.batch = self.runner.take_batch().map(Arc::new);
        let verdicts = self.batch.as_ref().map_or(0, |batch| batch.new_verdicts);
        self.write().await?;
        loop {
            let news = self.store.read_news().await?;
            if news.has_lost_commits {
                let cluster = &self.runner.options.name;
                tracing::warn!(
                    cluster,
                    "the database has lost commits, as after a restore; storing all that is in memory again"
                );
                self.runner.spans.store_again();
                self.runner.step(|engine, _| engine.store_again());
            }
            if !news.tasks.is_empty() {
                self.runner.step(|engine, now| engine.adopt(news.tasks, now));
            }
            if !news.has_more {
                return Ok(verdicts);
            }
        }
    }

    async fn write(&mut self) -> Result<(), StoreError> {
        let Some(batch) = &self.batch else { return Ok(()) };
        let began = Instant::now();
        let winners = self.store.write(batch.clone()).await?;
        stats::time_commit(began.elapsed());
        self.batch = None;
        self.runner.step(|engine, now| engine.batch_stored(winners, now));
        Ok(())
    }
}

pub(super) async fn prune_history(runner: Arc<Runner>, store: Arc<dyn Store>) {
    // Pruning can wait until podherd serves.
    let _ = runner.health.subscribe().wait_for(|health| health.is_synced()).await;
    loop {
        let began = Instant::now();
        // An outage has been logged already.
        if let Err(error) = store.prune(runner.options.clock.now()).await
            && runner.health.borrow().store_outage().is_none()
        {
            tracing::warn!(cluster = runner.options.name, error = error.to_string(), "cannot prune the history");
        }
        // A large history is pruned less often, so that pruning stays a small part of the store's work.
        sleep(PRUNE_INTERVAL.max(began.elapsed() * 100)).await;
    }
}

pub(super) async fn prune_tails(runner: Arc<Runner>) {
    let _ = runner.health.subscribe().wait_for(|health| health.is_synced()).await;
    while let Some(tails) = runner.tails.get() {
        if let Err(error) = tails.prune(runner.options.clock.now()).await
            && runner.health.borrow().store_outage().is_none()
        {
            tracing::warn!(cluster = runner.options.name, error = error.to_string(), "cannot prune the kept logs");
        }
        sleep(TAIL_PRUNE_INTERVAL.min(runner.options.tails.age).max(Duration::from_secs(1))).await;
    }
}

impl Runner {
    /// Takes in the store's spans, and returns them.
    pub(super) async fn read_spans(&self, store: &dyn Store) -> Result<Coverage, StoreError> {
        let stored = store.coverage().await?.not_after(self.options.clock.now());
        self.spans.merge(&stored);
        Ok(stored)
    }

    pub(super) async fn refresh_spans(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SPANS_INTERVAL).await;
            if let Some(store) = self.store.get() {
                // The committer reports an outage. Until it is over, the gaps are only wider than they need to be.
                let _ = self.read_spans(&**store).await;
            }
            self.spans.bound();
        }
    }
}
