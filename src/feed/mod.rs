//! The entries that callers may see, and the ordered log of their changes. Tasks have one feed, and Jobs another.
//!
//! A subscriber is a position in one shared log. It has no queue, so one that stalls costs nothing.

mod contents;
mod filter;
mod frame;
mod routes;
mod subscription;

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use self::{
    contents::{ChangeLog, Latest, LoggedChange},
    routes::Subscribers,
};
pub use self::{
    filter::{Filter, Query},
    frame::{Frame, Token},
    subscription::Subscription,
};
use crate::{api::TaskState, model::Uid, work::Snapshot};

/// How many ordinary entries are looked at in one go, which bounds how long a lock or a thread is held.
const PIECE: usize = 256;

pub struct Feed {
    /// Tells this process's tokens from those of any other.
    epoch: u64,
    state: Mutex<FeedState>,
}

struct FeedState {
    latest: Latest,
    log: ChangeLog,
    subscribers: Subscribers,
    is_open: bool,
}

impl Feed {
    pub fn new(log_bytes: usize) -> Self {
        LazyLock::force(&subscription::RESETS);
        let state = FeedState {
            latest: Latest::default(),
            log: ChangeLog::new(log_bytes),
            subscribers: Subscribers::default(),
            is_open: false,
        };
        Self { epoch: fastrand::u64(..), state: Mutex::new(state) }
    }

    /// Declares the entries complete. Until then changes are not logged, and nobody may subscribe.
    pub fn open(&self) {
        self.state.lock().is_open = true;
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>) {
        let FeedState { latest, log, subscribers, is_open } = &mut *self.state.lock();
        let previous = latest.put(log.head() + 1, snapshot.clone());
        if *is_open {
            let labels_before = previous.map(|it| it.labels().into_owned()).filter(|it| *it != *snapshot.labels());
            let record = LoggedChange { snapshot, labels_before };
            subscribers.notify(log.head() + 1, &record);
            log.push(record);
        } else {
            log.skip();
        }
    }

    /// Makes every subscriber start again with a snapshot.
    pub fn reset_subscribers(&self) {
        let FeedState { log, subscribers, .. } = &mut *self.state.lock();
        log.invalidate();
        subscribers.notify_all(log.head());
    }

    /// Drops an entry whose retention is over, and returns it.
    pub fn forget(&self, uid: &str) -> Option<Arc<Snapshot>> {
        self.state.lock().latest.remove(uid)
    }

    pub fn get(&self, uid: &str) -> Option<Arc<Snapshot>> {
        self.state.lock().latest.get(uid).cloned()
    }

    /// The entries that `query` names, oldest first.
    pub fn find(&self, query: &Query) -> Vec<Arc<Snapshot>> {
        self.state.lock().latest.find(query)
    }

    /// Up to `limit` matching entries whose UID comes after `after`. Lets other work run between pieces.
    pub async fn page(&self, filter: &Filter, after: &str, limit: usize) -> Vec<Arc<Snapshot>> {
        let mut looked_up = self.state.lock().latest.look_up(filter).map(|entries| {
            Vec::from_iter(entries.into_iter().map(|(_, entry)| entry).filter(|entry| *entry.uid > *after).cloned())
                .into_iter()
        });
        let mut found = Vec::new();
        let mut after = Uid::from(after);
        loop {
            let cost = |entry: &Arc<Snapshot>| filter.cost_of(entry);
            let piece = match &mut looked_up {
                Some(entries) => take_piece(entries, cost),
                None => take_piece(self.state.lock().latest.after_uid(&after).cloned(), cost),
            };
            let Some(last) = piece.last() else { return found };
            after = last.uid.clone();
            found.extend(piece.into_iter().filter(|entry| filter.matches(entry)).take(limit - found.len()));
            if found.len() == limit {
                return found;
            }
            tokio::task::yield_now().await;
        }
    }

    /// The entries that have changed since `position`, as they are now. Moves `position` on. From 0 it gives all.
    pub fn changed_since(&self, position: &mut u64) -> Vec<Arc<Snapshot>> {
        let mut changed = Vec::new();
        loop {
            let count_before = changed.len();
            for (change, entry) in self.state.lock().latest.after_change(*position).take(PIECE) {
                *position = change;
                changed.push(entry.clone());
            }
            if changed.len() - count_before < PIECE {
                return changed;
            }
        }
    }

    pub fn count_stuck(&self) -> usize {
        self.state.lock().latest.count_stuck()
    }

    pub fn count_by_state(&self) -> Vec<(TaskState, usize)> {
        self.state.lock().latest.count_by_state()
    }

    pub fn subscriber_count(&self) -> usize {
        self.state.lock().subscribers.len()
    }
}

/// The first of `items`, until their costs add up to a piece.
fn take_piece<T>(items: impl Iterator<Item = T>, cost: impl Fn(&T) -> usize) -> Vec<T> {
    let mut piece = Vec::new();
    let mut spent = 0;
    for item in items {
        spent += cost(&item);
        piece.push(item);
        if spent >= PIECE {
            break;
        }
    }
    piece
}
