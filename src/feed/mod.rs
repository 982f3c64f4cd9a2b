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
#[doc(hidden)]
pub use crate::store::{Batch, Contents, Store, StoreError};
use crate::{api::TaskState, task::Snapshot};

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

    /// Up to `limit` matching tasks whose UID comes after `after`.
    pub fn page(&self, filter: &Filter, after: &str, limit: usize) -> Vec<Arc<Snapshot>> {
        self.state.lock().tasks.after_uid(after).filter(|task| filter.matches(task)).take(limit).cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Snapshot>> {
        self.state.lock().tasks.after_change(0).map(|(_, task)| task.clone()).collect()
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
