//! Keeping log tails within their limits, whatever holds them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;

use super::{
    interface::{LogTail, StoreError, StoredItem, TailStore},
    share,
};
use crate::model::{Text, Uid, time};

/// What a tail takes besides its lines and its note, so that empty ones count too.
const OVERHEAD_BYTES: u64 = 256;

#[derive(Clone, Copy, Debug)]
pub struct TailLimits {
    pub age: Duration,
    pub max_bytes: u64,
}

pub struct Tails {
    store: Arc<dyn TailStore>,
    limits: TailLimits,
    written_since_pruning: AtomicU64,
}

impl Tails {
    pub fn new(store: Arc<dyn TailStore>, limits: TailLimits) -> Self {
        Self { store, limits, written_since_pruning: AtomicU64::new(0) }
    }

    pub async fn put(&self, uid: &Uid, namespace: &Text, tail: LogTail, now: Timestamp) -> Result<(), StoreError> {
        let bytes = OVERHEAD_BYTES + (tail.data.len() + tail.note.len()) as u64;
        let item = StoredItem { uid: uid.clone(), namespace: namespace.clone(), time: now.as_millisecond(), bytes };
        self.store.put(item, tail).await?;
        if self.written_since_pruning.fetch_add(bytes, Ordering::Relaxed) + bytes > self.headroom() {
            self.prune(now).await?;
        }
        Ok(())
    }

    pub async fn get(&self, uid: &Uid) -> Result<Option<LogTail>, StoreError> {
        self.store.get(uid).await
    }

    /// Removes the tails that are too old, and then the oldest of the namespaces that are over their share.
    pub async fn prune(&self, now: Timestamp) -> Result<(), StoreError> {
        self.written_since_pruning.store(0, Ordering::Relaxed);
        let now = self.store.own_time().await?.unwrap_or(now);
        let oldest = time::before(now, self.limits.age).as_millisecond();
        let (old, young): (Vec<_>, Vec<_>) = self.store.list().await?.into_iter().partition(|item| item.time < oldest);
        let mut uids = share::oldest_over_share(young, self.limits.max_bytes - self.headroom());
        uids.extend(old.into_iter().map(|item| item.uid));
        if uids.is_empty() { Ok(()) } else { self.store.remove(uids).await }
    }

    /// Pruning leaves this much free, and comes again once that is written.
    fn headroom(&self) -> u64 {
        self.limits.max_bytes / 10
    }
}
