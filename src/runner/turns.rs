//! Turns at something scarce, such as the store, with a share for each caller.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result};

/// A queue in which one caller can hold all turns but one. Its further requests wait outside the queue, so callers alternate.
pub struct Turns {
    of_all: Arc<Semaphore>,
    for_each_caller: usize,
    /// A caller's semaphore lives for as long as one of its requests waits or runs.
    of_callers: Mutex<HashMap<String, Weak<Semaphore>>>,
}

type Turn = [OwnedSemaphorePermit; 2];

impl Turns {
    pub fn new(count: usize) -> Self {
        Self { of_all: Arc::new(Semaphore::new(count)), for_each_caller: count - 1, of_callers: Mutex::default() }
    }

    /// Runs `work` in the caller's turn. That lasts until the work has really ended, so that hanging up starts no more.
    pub async fn run<T: Send + 'static>(
        &self,
        caller: &str,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        Self::run_in(self.wait(caller).await, work).await
    }

    /// As `run`, for a caller that has waited already.
    pub async fn run_in<T: Send + 'static>(turn: Turn, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        let running = tokio::spawn(async {
            let _turn = turn;
            work.await
        });
        running.await.map_err(|_| Error::shutting_down())
    }

    pub async fn wait(&self, caller: &str) -> Turn {
        let take = async |turns: Arc<Semaphore>| turns.acquire_owned().await.expect("it is never closed");
        [take(self.of_caller(caller)).await, take(self.of_all.clone()).await]
    }

    fn of_caller(&self, caller: &str) -> Arc<Semaphore> {
        let mut callers = self.of_callers.lock();
        callers.retain(|_, turns| turns.upgrade().is_some());
        callers.get(caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Arc::new(Semaphore::new(self.for_each_caller));
            callers.insert(caller.into(), Arc::downgrade(&turns));
            turns
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, time::Duration};

    use futures::future::join_all;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_floods_and_hangs_up_leaves_a_turn_for_others() {
        let turns = Turns::new(3);
        let second = Duration::from_secs(1);
        let flood = join_all((0..100).map(|_| turns.run("greedy", pending::<()>())));
        assert!(timeout(second, flood).await.is_err());

        assert!(timeout(second, turns.run("greedy", async {})).await.is_err());
        assert!(timeout(second, turns.run("other", async {})).await.is_ok());
    }
}
