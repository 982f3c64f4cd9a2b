//! The tasks that callers may see, and the ordered log of their changes. Jobs have a feed of their own.
//!
//! A subscriber is a position in one shared log. It has no queue, so one that stalls costs nothing.

mod filter;
mod frame;
mod log;
mod routes;
mod subscription;
mod tasks;
mod token;

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

pub use self::{
    filter::{Filter, Query},
    frame::Frame,
    subscription::Subscription,
    token::Token,
};
use self::{
    log::{Log, Record},
    routes::Subscribers,
    tasks::Tasks,
};
use crate::{api::TaskState, model::Uid, task::Snapshot};

/// How many ordinary tasks are looked at in one go, which bounds how long a lock or a thread is held.
const PIECE: usize = 256;

pub struct Feed {
    /// Tells this process's tokens from those of any other.
    epoch: u64,
    state: Mutex<State>,
}

struct State {
    tasks: Tasks,
    log: Log,
    subscribers: Subscribers,
    is_open: bool,
}

impl Feed {
    pub fn new(log_bytes: usize) -> Self {
        LazyLock::force(&subscription::RESETS);
        let state = State {
            tasks: Tasks::default(),
            log: Log::new(log_bytes),
            subscribers: Subscribers::default(),
            is_open: false,
        };
        Self { epoch: fastrand::u64(..), state: Mutex::new(state) }
    }

    /// Declares the tasks complete. Until then changes are not logged, and nobody may subscribe.
    pub fn open(&self) {
        self.state.lock().is_open = true;
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>) {
        let State { tasks, log, subscribers, is_open } = &mut *self.state.lock();
        let previous = tasks.put(log.head() + 1, snapshot.clone());
        if *is_open {
            let labels_before = previous.map(|it| it.labels.clone()).filter(|labels| *labels != snapshot.labels);
            let record = Record { snapshot, labels_before };
            subscribers.notify(log.head() + 1, &record);
            log.push(record);
        } else {
            log.skip();
        }
    }

    /// Makes every subscriber start again with a snapshot.
    pub fn reset_subscribers(&self) {
        let State { log, subscribers, .. } = &mut *self.state.lock();
        log.invalidate();
        subscribers.notify_all(log.head());
    }

    /// Drops a task whose retention is over, and returns it.
    pub fn forget(&self, uid: &str) -> Option<Arc<Snapshot>> {
        self.state.lock().tasks.remove(uid)
    }

    pub fn get(&self, uid: &str) -> Option<Arc<Snapshot>> {
        self.state.lock().tasks.get(uid).cloned()
    }

    /// The tasks that `query` names, oldest first.
    pub fn find(&self, query: &Query) -> Vec<Arc<Snapshot>> {
        self.state.lock().tasks.find(query)
    }

    /// Up to `limit` matching tasks whose UID comes after `after`. Lets other work run between pieces.
    pub async fn page(&self, filter: &Filter, after: &str, limit: usize) -> Vec<Arc<Snapshot>> {
        let mut looked_up = self.state.lock().tasks.look_up(filter).map(|tasks| {
            Vec::from_iter(tasks.into_iter().map(|(_, task)| task).filter(|task| *task.uid > *after).cloned())
                .into_iter()
        });
        let (mut found, mut after) = (Vec::new(), Uid::from(after));
        loop {
            let cost = |task: &Arc<Snapshot>| filter.cost_of(task);
            let piece = match &mut looked_up {
                Some(tasks) => take_piece(tasks, cost),
                None => take_piece(self.state.lock().tasks.after_uid(&after).cloned(), cost),
            };
            let Some(last) = piece.last() else { return found };
            after = last.uid.clone();
            found.extend(piece.into_iter().filter(|task| filter.matches(task)).take(limit - found.len()));
            if found.len() == limit {
                return found;
            }
            tokio::task::yield_now().await;
        }
    }

    pub fn count_stuck(&self) -> usize {
        self.state.lock().tasks.count_stuck()
    }

    pub fn count_by_state(&self) -> Vec<(TaskState, usize)> {
        self.state.lock().tasks.count_by_state()
    }

    pub fn subscriber_count(&self) -> usize {
        self.state.lock().subscribers.len()
    }
}

/// The first of `items`, until their costs add up to a piece.
fn take_piece<T>(items: impl Iterator<Item = T>, cost: impl Fn(&T) -> usize) -> Vec<T> {
    let (mut piece, mut spent) = (Vec::new(), 0);
    for item in items {
        spent += cost(&item);
        piece.push(item);
        if spent >= PIECE {
            break;
        }
    }
    piece
}
