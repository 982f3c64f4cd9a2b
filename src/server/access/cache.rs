//! The API server's recent answers to token and access reviews.

use std::{hash::Hash, pin::pin, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::error::Result;

const MAX_ENTRIES: u64 = 10_000;
/// Frees an answer after this long at the latest. moka panics at a lifetime of centuries.
const MAX_LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);

/// Remembers answers for a while, but not errors. Callers that ask at once share one request.
#[derive(Clone)]
pub struct ReviewCache<K, V> {
    lifetime: Duration,
    answers: moka::future::Cache<K, Answer<V>>,
}

#[derive(Clone)]
struct Answer<V> {
    /// Its age counts from here: a right may be revoked while a slow answer is on its way.
    asked: Instant,
    value: V,
}

impl<K, V> ReviewCache<K, V>
where
    K: Clone + Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(lifetime: Duration) -> Self {
        let answers = moka::future::Cache::builder().max_capacity(MAX_ENTRIES).time_to_live(lifetime.min(MAX_LIFETIME));
        Self { lifetime, answers: answers.build() }
    }

    /// The answer for `key`. Awaits `ask` only if no request for it was sent within the lifetime.
    pub async fn get(&self, key: K, ask: impl Future<Output = Result<V>>) -> Result<V> {
        let now = Instant::now();
        let mut ask = pin!(async {
            let asked = Instant::now();
            ask.await.map(|value| Answer { asked, value })
        });
        // This call's own answer is never too old, so `ask` is not awaited twice.
        loop {
            let answer = self.answers.try_get_with_by_ref(&key, &mut ask).await.map_err(Arc::unwrap_or_clone)?;
            if now <= answer.asked || now - answer.asked < self.lifetime {
                return Ok(answer.value);
            }
            self.answers.invalidate(&key).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    const LIFETIME: Duration = Duration::from_secs(15);

    async fn answer_after(seconds: u64, value: u32) -> Result<u32> {
        sleep(Duration::from_secs(seconds)).await;
        Ok(value)
    }

    #[tokio::test(start_paused = true)]
    async fn callers_that_ask_at_once_share_one_request() {
        let cache = ReviewCache::new(LIFETIME);
        let answers = tokio::join!(
            cache.get("a", answer_after(1, 1)),
            cache.get("a", answer_after(0, 2)),
            cache.get("b", answer_after(0, 3))
        );
        assert_eq!(answers, (Ok(1), Ok(1), Ok(3)));
    }

    #[tokio::test(start_paused = true)]
    async fn an_error_is_not_kept() {
        let cache = ReviewCache::new(LIFETIME);
        let error = crate::error::Error::over_limit("too many");
        assert_eq!(cache.get("a", async { Err(error.clone()) }).await, Err(error));
        assert_eq!(cache.get("a", answer_after(0, 2)).await, Ok(2));
    }

    #[tokio::test(start_paused = true)]
    async fn an_answers_age_counts_from_the_asking() {
        let cache = ReviewCache::new(LIFETIME);
        assert_eq!(cache.get("a", answer_after(14, 1)).await, Ok(1));
        assert_eq!(cache.get("a", answer_after(0, 2)).await, Ok(1));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(cache.get("a", answer_after(0, 3)).await, Ok(3));
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_older_than_the_lifetime_answers_only_its_own_caller() {
        let cache = ReviewCache::new(LIFETIME);
        let late = async {
            sleep(LIFETIME).await;
            cache.get("a", answer_after(0, 2)).await
        };
        assert_eq!(tokio::join!(cache.get("a", answer_after(20, 1)), late), (Ok(1), Ok(2)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_hangs_up_does_not_strand_the_others() {
        let cache = ReviewCache::new(LIFETIME);
        let impatient = timeout(Duration::from_secs(1), cache.get("a", answer_after(5, 1)));
        let (first, second) = tokio::join!(impatient, cache.get("a", answer_after(0, 2)));
        assert!(first.is_err());
        assert_eq!(second, Ok(2));
    }
}
