//! Limits how many bad tokens one peer can have reviewed.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    cluster::TokenBucket,
    error::{Error, Result},
};

const MAX_PEERS: u64 = 10_000;
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// A connection has a lower limit than its address, which leaves room for others behind the same proxy or NAT.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum RemoteEnd {
    Connection(SocketAddr),
    Address(IpAddr),
}

#[derive(Clone)]
pub struct FailureLimit {
    reviews_per_second: u32,
    peers: moka::future::Cache<RemoteEnd, Arc<Failures>>,
}

struct Failures {
    /// Reviews go a few at a time, since only their answers show whether they count.
    turns: Semaphore,
    /// Only a review that refuses its token is charged.
    allowance: Mutex<TokenBucket>,
}

impl FailureLimit {
    pub fn new(reviews_per_second: u32) -> Self {
        let peers = moka::future::Cache::builder().max_capacity(MAX_PEERS).time_to_idle(FORGET_AFTER).build();
        Self { reviews_per_second, peers }
    }

    /// Runs `review`, unless too many of the peer's tokens have been refused lately.
    pub async fn run<T>(&self, peer: SocketAddr, review: impl Future<Output = Result<Option<T>>>) -> Result<Option<T>> {
        let of_address = self.failures_of(RemoteEnd::Address(peer.ip())).await;
        self.failures_of(RemoteEnd::Connection(peer)).await.run(of_address.run(review)).await
    }

    async fn failures_of(&self, peer: RemoteEnd) -> Arc<Failures> {
        let (turns, divisor) = match peer {
            RemoteEnd::Connection(_) => (4, 50),
            RemoteEnd::Address(_) => (16, 5),
        };
        let per_second = self.reviews_per_second.div_ceil(divisor);
        let new = async {
            Arc::new(Failures { turns: Semaphore::new(turns), allowance: TokenBucket::new(per_second).into() })
        };
        self.peers.get_with(peer, new).await
    }
}

impl Failures {
    async fn run<T>(&self, review: impl Future<Output = Result<Option<T>>>) -> Result<Option<T>> {
        let _turn = self.turns.acquire().await;
        if !self.allowance.lock().delay().is_zero() {
            return Err(Error::over_limit("too many tokens from your address were refused; try again in a moment"));
        }
        let outcome = review.await;
        if matches!(outcome, Ok(None)) {
            self.allowance.lock().take();
        }
        outcome
    }
}
