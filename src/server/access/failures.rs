//! Limits how many bad tokens one peer can have reviewed.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use crate::error::{Error, Result};

const BURST: Duration = Duration::from_secs(2);
const MAX_PEERS: u64 = 10_000;
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// A connection has a lower limit than its address, which leaves room for others behind the same proxy or NAT.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Peer {
    Connection(SocketAddr),
    Address(IpAddr),
}

#[derive(Clone)]
pub struct FailureLimit {
    reviews_per_second: u32,
    peers: moka::future::Cache<Peer, Arc<Failures>>,
}

struct Failures {
    /// Reviews go a few at a time, since only their answers show whether they count.
    turns: Semaphore,
    per_second: u32,
    /// When the failures so far will have been waited out.
    horizon: Mutex<Instant>,
}

impl FailureLimit {
    pub fn new(reviews_per_second: u32) -> Self {
        let peers = moka::future::Cache::builder().max_capacity(MAX_PEERS).time_to_idle(FORGET_AFTER).build();
        Self { reviews_per_second, peers }
    }

    /// Runs `review`, unless too many of the peer's have come to nothing lately.
    pub async fn run<T>(&self, peer: SocketAddr, review: impl Future<Output = Result<Option<T>>>) -> Result<Option<T>> {
        let of_address = self.failures_of(Peer::Address(peer.ip())).await;
        self.failures_of(Peer::Connection(peer)).await.run(of_address.run(review)).await
    }

    async fn failures_of(&self, peer: Peer) -> Arc<Failures> {
        let (turns, divisor) = match peer {
            Peer::Connection(_) => (4, 50),
            Peer::Address(_) => (16, 5),
        };
        let per_second = self.reviews_per_second.div_ceil(divisor);
        let new = async {
            Arc::new(Failures { turns: Semaphore::new(turns), per_second, horizon: Mutex::new(Instant::now()) })
        };
        self.peers.get_with(peer, new).await
    }
}

impl Failures {
    async fn run<T>(&self, review: impl Future<Output = Result<Option<T>>>) -> Result<Option<T>> {
        let _turn = self.turns.acquire().await;
        if *self.horizon.lock() > Instant::now() + BURST {
            return Err(Error::over_limit("too many tokens from your address were refused; try again in a moment"));
        }
        let outcome = review.await;
        if matches!(outcome, Ok(None)) {
            let mut horizon = self.horizon.lock();
            *horizon = Instant::now().max(*horizon) + Duration::from_secs(1) / self.per_second;
        }
        outcome
    }
}
