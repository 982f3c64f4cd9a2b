//! Watching one drain's corner of the cache.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::FutureExt;
use jiff::Timestamp;
use tokio::{sync::watch, time::Instant};

use super::{
    Drains,
    hold::Hold,
    narrator::Ending,
    record::{Record, State},
    roster::{Key, Queue},
    scene::Scene,
};
use crate::{
    herd::{Changed, Changes, Health},
    model::{Pod, Text, time},
};

/// Resting for a multiple of the time that a look took folds a burst of changes into a few looks.
const REST_FACTOR: u32 = 3;
const MAX_REST: Duration = Duration::from_millis(100);
/// Lets a corrected wall clock take effect.
const MAX_SLEEP: Duration = Duration::from_secs(60);

pub struct Lookout {
    drains: Arc<Drains>,
    key: Key,
    changes: Changes,
    health: watch::Receiver<Health>,
    queue: watch::Receiver<Queue>,
    /// Where a budget matters.
    namespaces: HashSet<Text>,
    siblings_matter: bool,
    is_outdated: bool,
    rested: Instant,
    /// An ending that passed by, which the cache may no longer show.
    ending: Option<Ending>,
    /// The node's pods that were seen being deleted, which the cache may no longer have.
    pub departures: Vec<Arc<Pod>>,
}

fn ending_of(record: &Record) -> Option<Ending> {
    match record.state {
        State::Draining => None,
        State::Drained => Some(Ending::Drained),
        State::TimedOut => Some(Ending::TimedOut),
        State::Cancelled => Some(Ending::Cancelled),
    }
}

impl Lookout {
    pub fn new(drains: Arc<Drains>, key: Key) -> Self {
        Self {
            changes: drains.herd.changes(),
            health: drains.herd.health(),
            queue: drains.roster.queue(),
            drains,
            key,
            namespaces: HashSet::new(),
            siblings_matter: false,
            is_outdated: false,
            rested: Instant::now(),
            ending: None,
            departures: Vec::new(),
        }
    }

    pub fn look(&mut self) -> Result<Scene, Ending> {
        let began = Instant::now();
        self.catch_up();
        self.is_outdated = false;
        let scene = self.read();
        if let Ok(scene) = &scene {
            self.namespaces = scene.residents.iter().map(|resident| resident.pod.meta.namespace.clone()).collect();
            self.siblings_matter = !scene.siblings.is_empty();
        }
        // Hints are sent under the cache's lock, so this gets those for all that was just read.
        self.catch_up();
        self.rested = Instant::now() + (began.elapsed() * REST_FACTOR).min(MAX_REST);
        self.ending.map_or(scene, Err)
    }

    fn read(&self) -> Result<Scene, Ending> {
        let (herd, now) = (&self.drains.herd, Timestamp::now());
        let node = herd.cache().nodes.get(&self.key.node_uid).cloned().ok_or(Ending::NodeDeleted)?;
        let record = Record::in_force(&node, now).filter(|it| it.id == self.key.id).ok_or(Ending::Withdrawn)?;
        ending_of(&record).map_or_else(|| Ok(Scene::from_cache(herd, node, record, now)), Err)
    }

    /// Why nothing may be done for now, on any replica.
    pub fn standstill(&mut self, scene: &Scene) -> Option<Hold> {
        if let Err(stale) = super::require_current(&self.health.borrow_and_update()) {
            return Some(Hold::new(Hold::CACHE_STALE, format!("nothing is done for now: {stale}")));
        }
        let limit = self.drains.config.max_concurrent;
        let message =
            || format!("at most {limit} nodes are drained at once (drain.max_concurrent), oldest drain first");
        let is_queued = self.queue.borrow_and_update().is_behind(&self.key.node, scene.record.started, limit.get());
        is_queued.then(|| Hold::new(Hold::QUEUED, message()))
    }

    /// Completes at `alarm`, or when something has changed that the next look could see.
    pub async fn news(&mut self, alarm: Option<Timestamp>) {
        let wait = alarm.map_or(MAX_SLEEP, |alarm| time::between(Timestamp::now(), alarm).min(MAX_SLEEP));
        let mut alarm = std::pin::pin!(tokio::time::sleep(wait));
        while !self.is_outdated {
            tokio::select! {
                changed = self.changes.next() => self.take_in(changed),
                Ok(()) = self.health.changed() => break,
                Ok(()) = self.queue.changed() => break,
                () = &mut alarm => break,
            }
        }
    }

    pub async fn rest(&self) {
        if Instant::now() < self.rested {
            tokio::time::sleep_until(self.rested).await;
        }
    }

    fn catch_up(&mut self) {
        while let Some(changed) = tokio::task::unconstrained(self.changes.next()).now_or_never() {
            self.take_in(changed);
        }
    }

    fn take_in(&mut self, changed: Changed) {
        self.is_outdated |= match changed {
            Changed::Pod(pod) if pod.node == self.key.node => {
                self.departures.extend(pod.deletion.is_some().then_some(pod));
                true
            }
            Changed::Pod(pod) => self.siblings_matter && self.namespaces.contains(&pod.meta.namespace),
            Changed::Node(node) if node.meta.uid == self.key.node_uid => {
                let record = Record::in_force(&node, Timestamp::now()).filter(|record| record.id == self.key.id);
                self.ending = self.ending.or(record.as_ref().and_then(ending_of));
                true
            }
            Changed::Node(_) => false,
            Changed::Budget(budget) => self.namespaces.contains(&budget.meta.namespace),
            Changed::Task(task) => task.state.is_terminal() && self.namespaces.contains(&task.namespace),
            Changed::Anything => true,
        };
    }
}
