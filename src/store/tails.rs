//! The last lines of the logs of tasks that did not succeed: one interface, whatever keeps them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;

use super::{
    Error, blocking,
    postgres::Postgres,
    room::{self, Item},
    tail_file::TailFile,
};
use crate::model::{Text, Uid, time};

/// What a tail takes besides its lines and its note, so that empty ones count too.
const OVERHEAD_BYTES: u64 = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tail {
    pub container: String,
    pub data: Vec<u8>,
    /// What it lacks, or why it is empty.
    pub note: String,
}

#[derive(Clone, Copy, Debug)]
pub struct TailLimits {
    pub age: Duration,
    pub max_bytes: u64,
}

pub struct Tails {
    place: TailPlace,
    limits: TailLimits,
    written_since_pruning: AtomicU64,
}

pub(super) enum TailPlace {
    File(Arc<TailFile>),
    Postgres(Arc<Postgres>),
}

impl Tails {
    pub(super) fn new(place: TailPlace, limits: TailLimits) -> Self {
        Self { place, limits, written_since_pruning: AtomicU64::new(0) }
    }

    /// For a podherd with no store.
    pub fn in_memory(limits: TailLimits) -> Self {
        Self::new(TailPlace::File(TailFile::new(None).into()), limits)
    }

    pub async fn put(&self, uid: &Uid, namespace: &Text, tail: Tail, now: Timestamp) -> Result<(), Error> {
        let bytes = OVERHEAD_BYTES + (tail.data.len() + tail.note.len()) as u64;
        let item = Item { uid: uid.clone(), namespace: namespace.clone(), time: now.as_millisecond(), bytes };
        match &self.place {
            TailPlace::File(file) => {
                let file = file.clone();
                blocking(move || file.put(&item, &tail)).await?;
            }
            TailPlace::Postgres(postgres) => postgres.put_tail(&item, &tail).await?,
        }
        if self.written_since_pruning.fetch_add(bytes, Ordering::Relaxed) + bytes > self.headroom() {
            self.prune(now).await?;
        }
        Ok(())
    }

    pub async fn get(&self, uid: &Uid) -> Result<Option<Tail>, Error> {
        match &self.place {
            TailPlace::File(file) => {
                let (file, uid) = (file.clone(), uid.clone());
                blocking(move || file.get(&uid)).await
            }
            TailPlace::Postgres(postgres) => postgres.tail(uid).await,
        }
    }

    /// Removes the tails that are too old, and then the oldest of the namespaces that are over their share.
    pub async fn prune(&self, now: Timestamp) -> Result<(), Error> {
        self.written_since_pruning.store(0, Ordering::Relaxed);
        let items = match &self.place {
            TailPlace::File(file) => {
                let file = file.clone();
                blocking(move || file.list()).await?
            }
            TailPlace::Postgres(postgres) => postgres.list_tails().await?,
        };
        let oldest = time::before(now, self.limits.age).as_millisecond();
        let (old, young): (Vec<Item>, Vec<Item>) = items.into_iter().partition(|item| item.time < oldest);
        let over = room::oldest_over_share(young, self.limits.max_bytes - self.headroom());
        let uids = Vec::from_iter(old.into_iter().map(|item| item.uid).chain(over).map(|uid| uid.to_string()));
        match &self.place {
            _ if uids.is_empty() => Ok(()),
            TailPlace::File(file) => {
                let file = file.clone();
                blocking(move || file.remove(&uids)).await
            }
            TailPlace::Postgres(postgres) => postgres.remove_tails(uids).await,
        }
    }

    /// Pruning leaves this much free, and comes again once that is written.
    fn headroom(&self) -> u64 {
        self.limits.max_bytes / 10
    }
}
