//! The path of every update: informer → cache → tracker → journal → feed.
//!
//! It runs on the informer's own task, under one lock. There is no queue to grow or to wait in.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Changed, Herd, audit, health::Source, journal::Journal, stats};
use crate::{
    cache::{Cache, Delta, Grouped, Table},
    cluster::{ApiError, Listing, Update, wire::Kind},
    model::{Budget, Event, Node, Pod, Service, Version, time},
    task::{Change, Snapshot, Tracker},
};

pub struct Engine {
    pub tracker: Tracker,
    /// Only with a data directory.
    pub journal: Option<Journal>,
    /// The alarm that `run_alarms` is sleeping towards.
    awaited_alarm: Option<Timestamp>,
}

impl Engine {
    pub fn new(tracker: Tracker) -> Self {
        Self { tracker, journal: None, awaited_alarm: None }
    }
}

/// What each kind's updates do.
pub trait Watched: Kind + Grouped {
    fn table(cache: &mut Cache) -> &mut Table<Self>;
    fn track(_: &mut Tracker, _: &Cache, _: &Delta<Self>, _now: Timestamp) {}
    fn hint(_: &Arc<Self>) -> Option<Changed> {
        None
    }
    fn audit(_: &Tracker, _cluster: &str, _: &Delta<Self>) {}
}

impl Watched for Pod {
    fn table(cache: &mut Cache) -> &mut Table<Self> {
        &mut cache.pods
    }
    fn track(tracker: &mut Tracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_pod(cache, delta, now);
    }
    fn hint(pod: &Arc<Self>) -> Option<Changed> {
        Some(Changed::Pod(pod.clone()))
    }
    fn audit(tracker: &Tracker, cluster: &str, delta: &Delta<Self>) {
        if let Some(task) = tracker.get(&delta.object().meta.uid) {
            audit::pod_event(cluster, delta, task);
        }
    }
}

impl Watched for Node {
    fn table(cache: &mut Cache) -> &mut Table<Self> {
        &mut cache.nodes
    }
    fn track(tracker: &mut Tracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_node(cache, delta, now);
    }
    fn hint(node: &Arc<Self>) -> Option<Changed> {
        Some(Changed::Node(node.clone()))
    }
}

impl Watched for Budget {
    fn table(cache: &mut Cache) -> &mut Table<Self> {
        &mut cache.budgets
    }
    fn hint(budget: &Arc<Self>) -> Option<Changed> {
        Some(Changed::Budget(budget.clone()))
    }
}

impl Watched for Event {
    fn table(cache: &mut Cache) -> &mut Table<Self> {
        &mut cache.events
    }
    fn track(tracker: &mut Tracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_event(cache, delta, now);
    }
}

impl Watched for Service {
    fn table(cache: &mut Cache) -> &mut Table<Self> {
        &mut cache.services
    }
    fn track(tracker: &mut Tracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_service(cache, delta, now);
    }
}

impl Herd {
    pub(super) fn ingest<K: Watched>(&self, source: &Source, updates: Vec<Update<K>>) {
        let (now, namespace) = (Timestamp::now(), source.1.as_deref());
        let is_pod = K::PLURAL == Pod::PLURAL;
        let engine = &mut *self.engine.lock();
        engine.tracker.set_current(self.health.borrow().is_live());
        let (mut listed, mut reached) = (false, Version::default());
        for update in updates {
            let mut unreadable = None;
            match &update {
                Update::Failed(error) => return self.report_failure(source, error),
                Update::Reached(version) => {
                    if let Some(journal) = engine.journal.as_mut().filter(|_| is_pod) {
                        journal.reach(namespace, version);
                    }
                    reached = version.clone();
                }
                Update::Listed(Listing { unreadable: uids, .. }) => (listed, unreadable) = (true, Some(uids.clone())),
                _ => {}
            }
            let cache = &mut *self.cache.write();
            for delta in K::table(cache).apply(namespace, update) {
                K::track(&mut engine.tracker, cache, &delta, now);
                self.pass_on(engine);
                K::audit(&engine.tracker, self.name(), &delta);
                if let Some(changed) = K::hint(delta.object()) {
                    self.hint(changed);
                }
            }
            if let Some(unreadable) = unreadable.filter(|_| is_pod) {
                // Stored tasks were never in the cache, so it can't tell that their pods are gone.
                engine.tracker.vanish_unlisted(cache, namespace, &unreadable, now);
                self.pass_on(engine);
            }
        }
        self.report_success(source, listed, reached, now);
        if listed && is_pod {
            self.open_when_complete(engine);
        }
    }

    /// Hands the tracker's changes to the journal and the feed.
    fn pass_on(&self, engine: &mut Engine) {
        for change in engine.tracker.take_changes() {
            let is_held = engine.journal.as_mut().is_some_and(|journal| journal.note(&change));
            if !is_held {
                self.release(change);
            }
        }
        let alarm = engine.tracker.next_alarm();
        if alarm.is_some_and(|alarm| engine.awaited_alarm.is_none_or(|awaited| alarm < awaited)) {
            engine.awaited_alarm = alarm;
            self.alarm_moved.notify_one();
        }
    }

    /// Shows a change to callers.
    pub(super) fn release(&self, change: Change) {
        match change {
            Change::Task { snapshot, ended } => {
                if ended {
                    stats::count_verdict(self.name(), &snapshot);
                }
                self.publish(snapshot);
            }
            Change::Expired(uid) => self.feed.forget(&uid),
            Change::Evidence(_) => {}
        }
    }

    fn publish(&self, snapshot: Arc<Snapshot>) {
        self.feed.publish(snapshot.clone());
        self.hint(Changed::Task(snapshot));
    }

    /// Opens the feed once every pod is listed and stored.
    pub(super) fn open_when_complete(&self, engine: &mut Engine) {
        let is_complete = {
            let health = self.health.borrow();
            !health.is_synced() && health.has_listed::<Pod>()
        };
        if is_complete && engine.journal.as_mut().is_none_or(Journal::has_stored_first_snapshot) {
            self.feed.open();
            self.health.send_modify(super::Health::set_synced);
            tracing::info!(cluster = self.name(), tasks = engine.tracker.tasks().count(), "synced");
        }
    }

    /// Lets time pass for the tracker, but never on a stale cache.
    pub(super) async fn run_alarms(self: Arc<Self>) {
        loop {
            self.until_live().await;
            let alarm = {
                let engine = &mut *self.engine.lock();
                engine.tracker.tick(&self.cache(), Timestamp::now());
                engine.awaited_alarm = engine.tracker.next_alarm();
                self.pass_on(engine);
                engine.awaited_alarm
            };
            let wait = time::between(Timestamp::now(), alarm.unwrap_or(Timestamp::MAX));
            // The cap lets a corrected wall clock take effect.
            let _ =
                tokio::time::timeout(wait.min(std::time::Duration::from_secs(60)), self.alarm_moved.notified()).await;
        }
    }

    fn report_success(&self, source: &Source, listed: bool, reached: Version, now: Timestamp) {
        self.health.send_if_modified(|health| {
            if health.has_problem(|other, _| other == source) {
                tracing::info!(cluster = self.name(), kind = source.0, namespace = source.1, "the watch is up again");
            }
            health.heard(source, listed, reached, now)
        });
    }

    /// Logs a problem once, however many watches have it and however often they retry.
    fn report_failure(&self, source: &Source, problem: &ApiError) {
        self.health.send_modify(|health| {
            let (cluster, kind, error) = (self.name(), source.0, problem.to_string());
            let is_essential = [Pod::PLURAL, Event::PLURAL].contains(&kind);
            match problem.code() {
                _ if health.has_problem(|_, other| other == problem) => {}
                Some(410) => tracing::info!(cluster, kind, "the watch has expired; listing again"),
                Some(403) if !is_essential => tracing::warn!(cluster, kind, error, "going on without this kind"),
                _ => tracing::error!(cluster, error, "cannot watch the cluster; retrying"),
            }
            health.failed(source, problem.clone());
        });
    }
}
