//! How many requests a second go to the API server, and how many of them one caller gets.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::ApiError;

const BURST: Duration = Duration::from_secs(2);
const MAX_WAIT: Duration = Duration::from_secs(2);
/// Past this many, the callers whose requests have all been sent are forgotten.
const MANY_CALLERS: usize = 1024;

tokio::task_local! {
    static REQUESTER: Requester;
}

/// The caller on whose behalf requests are made. One caller gets half of each rate limit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requester {
    pub caller: Arc<str>,
    /// Such requests wait for no others, and are only limited among themselves.
    pub is_urgent: bool,
}

impl Requester {
    pub fn named(caller: &str) -> Self {
        Self { caller: caller.into(), is_urgent: false }
    }

    /// The caller for whom the present task works. `None` for podherd's own work.
    pub fn current() -> Option<Arc<str>> {
        REQUESTER.try_with(|requester| requester.caller.clone()).ok()
    }

    /// As `run`, for one poll of a stream.
    pub fn during<T>(&self, poll: impl FnOnce() -> T) -> T {
        REQUESTER.sync_scope(self.clone(), poll)
    }

    /// Runs `work`, and counts its requests as this caller's. Those of tasks that it spawns are podherd's own.
    pub async fn run<T>(self, work: impl Future<Output = T>) -> T {
        REQUESTER.scope(self, work).await
    }

    /// For `work` that is about to be spawned: its requests go on counting as the present caller's.
    pub fn inherit<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
        match REQUESTER.try_get() {
            Ok(requester) => REQUESTER.scope(requester, work).left_future(),
            Err(_) => work.right_future(),
        }
    }
}

/// Allows a burst of two seconds' worth, and then spaces what follows evenly.
pub struct TokenBucket {
    per_second: u32,
    /// When all the tokens that were taken will have come back.
    full_at: Instant,
}

impl TokenBucket {
    pub fn new(per_second: u32) -> Self {
        Self { per_second: per_second.max(1), full_at: Instant::now() }
    }

    /// How long it is until there is a token.
    pub fn delay(&self) -> Duration {
        (self.full_at_after_one_more() - Instant::now()).saturating_sub(BURST)
    }

    /// Takes a token, even one that has yet to come.
    pub fn take(&mut self) {
        self.full_at = self.full_at_after_one_more();
    }

    fn is_full(&self) -> bool {
        self.full_at <= Instant::now()
    }

    fn full_at_after_one_more(&self) -> Instant {
        Instant::now().max(self.full_at) + Duration::from_secs(1) / self.per_second
    }
}

/// Makes requests wait for their turn, and refuses those that would wait too long.
pub struct RateLimit {
    per_second: u32,
    of_all: Mutex<TokenBucket>,
    by_requester: Mutex<HashMap<Requester, TokenBucket>>,
}

impl RateLimit {
    pub fn new(per_second: u32) -> Self {
        Self { per_second, of_all: TokenBucket::new(per_second).into(), by_requester: Mutex::default() }
    }

    pub async fn admit(&self) -> Result<(), ApiError> {
        let requester = REQUESTER.try_get().ok();
        // A caller waits for its own share first, so that it never fills the queue that all share.
        if let Some(requester) = &requester {
            wait(self.reserve_share(requester)?).await;
        }
        if !requester.is_some_and(|requester| requester.is_urgent) {
            let delay = reserve(&mut self.of_all.lock())?;
            wait(delay).await;
        }
        Ok(())
    }

    fn reserve_share(&self, requester: &Requester) -> Result<Duration, ApiError> {
        let mut buckets = self.by_requester.lock();
        if buckets.len() >= MANY_CALLERS {
            buckets.retain(|_, bucket| !bucket.is_full());
        }
        reserve(buckets.entry(requester.clone()).or_insert_with(|| TokenBucket::new(self.per_second.div_ceil(2))))
    }
}

/// Takes the next token, and returns how long to wait for it.
fn reserve(bucket: &mut TokenBucket) -> Result<Duration, ApiError> {
    let delay = bucket.delay();
    if delay > MAX_WAIT {
        return Err(ApiError::RateLimited { per_second: bucket.per_second });
    }
    bucket.take();
    Ok(delay)
}

async fn wait(delay: Duration) {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    fn requester(caller: &str, is_urgent: bool) -> Requester {
        Requester { caller: caller.into(), is_urgent }
    }

    #[tokio::test(start_paused = true)]
    async fn bursts_then_queues_then_refuses() {
        let (limit, start) = (RateLimit::new(5), Instant::now());
        let admit = async || limit.admit().await.ok().map(|()| start.elapsed().as_millis());
        let admitted = join_all((0..21).map(|_| admit())).await;
        assert_eq!([9, 10, 19, 20].map(|index| admitted[index]), [Some(0), Some(200), Some(2000), None]);
    }

    #[tokio::test(start_paused = true)]
    async fn one_callers_flood_delays_no_other_and_nothing_delays_an_urgent_request() {
        let (limit, start) = (RateLimit::new(10), Instant::now());
        let delay_of = async |requester: Requester| requester.run(limit.admit()).await.map(|()| start.elapsed());
        let flood = join_all((0..100).map(|_| delay_of(requester("greedy", false))));
        let others = async {
            let delay = delay_of(requester("other", false)).await;
            let own_flood = join_all((0..100).map(|_| limit.admit()));
            (delay, tokio::join!(biased; own_flood, delay_of(requester("greedy", true))).1)
        };
        let (flood, delays) = tokio::join!(biased; flood, others);
        assert!(flood[99].is_err());
        assert_eq!(delays, (Ok(Duration::ZERO), Ok(Duration::ZERO)));
    }
}
