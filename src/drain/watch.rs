//! Reads one drain's part of the cache, and waits for the changes that bear on it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::FutureExt;
use jiff::Timestamp;
use tokio::{sync::watch::Receiver, time::Instant};

use super::{
    Drains, Key,
    plan::{
        budget::is_unschedulable,
        input::NodeView,
        status::{self, Ending, Pause},
    },
    queue::Queue,
    require_current, view,
};
use crate::{
    model::{Node, Pod, Text, Uid, time},
    runner::{Changed, Changes, Health},
};

/// Reads are spaced by a multiple of the time that one took, which folds a burst of changes into a few.
const DEBOUNCE_FACTOR: u32 = 3;
const MAX_DEBOUNCE: Duration = Duration::from_millis(100);
/// The longest wait between two reads, so that a corrected wall clock takes effect.
const MAX_SLEEP: Duration = Duration::from_secs(60);

pub struct Watch {
    drains: Arc<Drains>,
    key: Key,
    changes: Changes,
    health: Receiver<Health>,
    queue: Receiver<Queue>,
    /// The namespaces of the node's pods, in which a budget matters.
    namespaces: HashSet<Text>,
    siblings_matter: bool,
    /// The pods that the last read found unschedulable.
    unschedulable: HashSet<Uid>,
    is_outdated: bool,
    /// Whether the watches were current before the last read, which may be from before a list that makes them so.
    watches_before_read: super::Result<()>,
    next_read: Instant,
    /// A recorded ending that passed by, which the cache may no longer show.
    ending: Option<Ending>,
    /// The node's pods that were seen being deleted, which the cache may no longer have.
    deleted_pods: Vec<Arc<Pod>>,
}

impl Watch {
    pub(super) fn new(drains: Arc<Drains>, key: Key) -> Self {
        Self {
            changes: drains.view.changes(),
            health: drains.view.health(),
            queue: drains.queue.subscribe(),
            drains,
            key,
            namespaces: HashSet::new(),
            siblings_matter: false,
            unschedulable: HashSet::new(),
            is_outdated: false,
            watches_before_read: Ok(()),
            next_read: Instant::now(),
            ending: None,
            deleted_pods: Vec::new(),
        }
    }

    /// The node as the cache has it now, or else how its drain has ended.
    pub fn read(&mut self) -> Result<NodeView, Ending> {
        let began = Instant::now();
        self.catch_up();
        self.is_outdated = false;
        self.watches_before_read = require_current(&self.health.borrow());
        let view = self.read_cache();
        if let Ok(view) = &view {
            self.namespaces = view.pods.iter().map(|it| it.pod.meta.namespace.clone()).collect();
            self.siblings_matter = !view.siblings.is_empty();
            self.unschedulable = view.unschedulable.values().flatten().map(|pod| pod.meta.uid.clone()).collect();
        }
        // Takes the hints for all that was just read, which were sent under the cache's lock.
        self.catch_up();
        self.next_read = Instant::now() + (began.elapsed() * DEBOUNCE_FACTOR).min(MAX_DEBOUNCE);
        match self.ending {
            Some(ending) => Err(ending),
            None => view,
        }
    }

    /// Why nothing may be done for now, on any replica.
    pub fn pause(&self, view: &NodeView) -> Option<Pause> {
        if let Err(stale) = self.watches_before_read.clone().and(require_current(&self.health.borrow())) {
            return Some(Pause::CacheStale(stale.to_string()));
        }
        let limit = self.drains.config.max_concurrent;
        let ahead = self.queue.borrow().count_ahead_of(&self.key.node, view.record.started);
        (ahead >= limit.get()).then_some(Pause::Queued(limit))
    }

    pub fn take_deleted_pods(&mut self) -> Vec<Arc<Pod>> {
        std::mem::take(&mut self.deleted_pods)
    }

    /// Completes at `alarm`, or when something has changed that the next read could see.
    pub async fn changed(&mut self, alarm: Option<Timestamp>) {
        let wait = alarm.map_or(MAX_SLEEP, |alarm| time::between(self.drains.view.now(), alarm).min(MAX_SLEEP));
        let mut alarm = std::pin::pin!(tokio::time::sleep(wait));
        while !self.is_outdated {
            tokio::select! {
                changed = self.changes.next() => self.note(changed),
                Ok(()) = self.health.changed() => break,
                Ok(()) = self.queue.changed() => break,
                () = &mut alarm => break,
            }
        }
    }

    pub async fn debounce(&self) {
        if Instant::now() < self.next_read {
            tokio::time::sleep_until(self.next_read).await;
        }
        self.drains.view.until_readable().await;
    }

    fn read_cache(&self) -> Result<NodeView, Ending> {
        let now = self.drains.view.now();
        let cache = self.drains.view.cache();
        let node = cache.nodes.get(&self.key.node_uid).cloned().ok_or(Ending::NodeDeleted)?;
        let pods = cache.pods_on(&node.meta.name).cloned().collect();
        drop(cache);
        let record = status::ongoing(&node, &self.key.id, now)?;
        Ok(view::gather(&self.drains, node, record, pods, now))
    }

    fn catch_up(&mut self) {
        while let Some(changed) = tokio::task::unconstrained(self.changes.next()).now_or_never() {
            self.note(changed);
        }
    }

    fn note(&mut self, changed: Changed) {
        if self.matters(&changed) {
            self.is_outdated = true;
        }
        match changed {
            Changed::Pod(pod) if pod.node == self.key.node && pod.deletion.is_some() => self.deleted_pods.push(pod),
            Changed::Node(node) if node.meta.uid == self.key.node_uid => self.note_ending(&node),
            _ => {}
        }
    }

    fn matters(&self, changed: &Changed) -> bool {
        match changed {
            Changed::Pod(pod) if pod.node == self.key.node => true,
            Changed::Pod(pod) if self.unschedulable.contains(&pod.meta.uid) => true,
            Changed::Pod(pod) => {
                (self.siblings_matter || is_unschedulable(pod)) && self.namespaces.contains(&pod.meta.namespace)
            }
            Changed::Node(node) => node.meta.uid == self.key.node_uid,
            Changed::Budget(budget) => self.namespaces.contains(&budget.meta.namespace),
            Changed::Task(task) if task.node == self.key.node => true,
            Changed::Task(task) => task.state.is_terminal() && self.namespaces.contains(&task.namespace),
            Changed::Job(_) => false,
            Changed::Anything => true,
        }
    }

    fn note_ending(&mut self, node: &Node) {
        match status::ongoing(node, &self.key.id, self.drains.view.now()) {
            // A version without the record may be from before the drain, so only the cache can tell of a withdrawal.
            Ok(_) | Err(Ending::Withdrawn) => {}
            Err(ending) => self.ending = self.ending.or(Some(ending)),
        }
    }
}
