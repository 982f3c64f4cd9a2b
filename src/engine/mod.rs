//! One cluster's decisions: an update or a tick goes in with the time, and effects come out. No I/O.
//!
//! An update goes through the cache, then the tracker, then the journal. The server, `podherd explain` and the
//! tests all run this one pipeline.

mod batch;
mod effect;
mod health;
mod journal;
mod storing;
mod watched;

use std::sync::Arc;

use jiff::Timestamp;

use self::journal::Journal;
pub use self::{
    batch::{Batch, Positions, Row, position_of},
    effect::Effect,
    health::{Health, Source, StoreOutage, WatchState},
    journal::Sharing,
    storing::StoredTask,
    watched::Watched,
};
use crate::{
    cache::Cache,
    model::{ApiError, Event, Listing, Node, Resource, Update},
    task::{Rules, Tracker},
};

pub struct Engine {
    cache: Cache,
    tracker: Tracker,
    health: Health,
    /// Only with a store.
    journal: Option<Journal>,
    /// How many verdicts the journal has had to give up during the store's outage.
    dropped_verdicts: usize,
    effects: Vec<Effect>,
}

impl Engine {
    /// An engine that watches `namespaces`, or all if that is empty.
    pub fn new(cluster: &str, namespaces: &[String], rules: Arc<Rules>, now: Timestamp) -> Self {
        let mut tracker = Tracker::new(cluster, rules);
        let health = Health::new(namespaces, now);
        tracker.set_current_watches(health.current_watches());
        Self { cache: Cache::default(), tracker, health, journal: None, dropped_verdicts: 0, effects: Vec::new() }
    }

    /// An engine for recorded input. Its pods are never current, so a verdict that would wait does so until `finish`.
    pub fn offline(rules: Arc<Rules>) -> Self {
        let now = Timestamp::UNIX_EPOCH;
        let mut engine = Self::new("", &[], rules, now);
        engine.apply::<Event>(None, [Update::Listed(Listing::default())], now);
        engine.apply::<Node>(None, [Update::Listed(Listing::default())], now);
        engine
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// Every task as it is now, whether published yet or not.
    pub fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Takes updates from the informer of `namespace`, or of all namespaces.
    pub fn apply<K: Watched>(
        &mut self,
        namespace: Option<&str>,
        updates: impl IntoIterator<Item = Update<K>>,
        now: Timestamp,
    ) -> Vec<Effect> {
        let source = Source { resource: K::RESOURCE, namespace: namespace.map(String::from) };
        for update in updates {
            match update {
                Update::Applied(_) | Update::Deleted(_) | Update::Vanished(_) => {
                    self.change_objects(namespace, update, now);
                }
                Update::Listed(listing) => {
                    self.replace_objects(namespace, listing, now);
                    self.enter(&source, WatchState::Current, now);
                }
                Update::Reached(version) => {
                    if let (Resource::Pods, Some(journal)) = (K::RESOURCE, &mut self.journal) {
                        journal.reach(namespace, &version);
                    }
                    self.health.reach(&source, version, now);
                    if self.health.problem(&source).is_some() {
                        self.enter(&source, WatchState::CatchingUp, now);
                    }
                }
                Update::Failed(error) => self.fail(&source, error, now),
                Update::Interrupted => self.enter(&source, WatchState::CatchingUp, now),
                Update::CaughtUp => self.enter(&source, WatchState::Current, now),
            }
        }
        self.sync_if_complete();
        self.take_effects()
    }

    /// When `tick` next has something to do. Nothing has while the pods are not current.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        if self.health.is_live() { self.tracker.next_alarm() } else { None }
    }

    /// Lets time pass.
    pub fn tick(&mut self, now: Timestamp) -> Vec<Effect> {
        if self.health.is_live() {
            self.tracker.tick(&self.cache, now);
            self.route_changes(now);
        }
        self.take_effects()
    }

    /// Says that recorded input has ended, which gives the verdicts that waited for more.
    pub fn finish(&mut self, now: Timestamp) -> Vec<Effect> {
        self.tracker.finish(&self.cache, now);
        self.route_changes(now);
        self.take_effects()
    }

    fn change_objects<K: Watched>(&mut self, namespace: Option<&str>, update: Update<K>, now: Timestamp) {
        for delta in K::table(&mut self.cache).apply(namespace, update) {
            K::track(&mut self.tracker, &self.cache, &delta, now);
            self.route_changes(now);
            self.effects.extend(K::effect(delta, &self.tracker));
        }
    }

    fn replace_objects<K: Watched>(&mut self, namespace: Option<&str>, listing: Listing<K>, now: Timestamp) {
        let unreadable = listing.unreadable.clone();
        self.change_objects(namespace, Update::Listed(listing), now);
        K::track_list(&mut self.tracker, &self.cache, namespace, &unreadable, now);
        self.route_changes(now);
    }

    fn fail(&mut self, source: &Source, error: ApiError, now: Timestamp) {
        if !self.health.has_problem(&error) {
            self.effects.push(Effect::WatchFailed { source: source.clone(), error: error.clone() });
        }
        self.enter(source, WatchState::Failed(error), now);
    }

    fn enter(&mut self, source: &Source, state: WatchState, now: Timestamp) {
        let has_recovered = self.health.problem(source).is_some() && !matches!(state, WatchState::Failed(_));
        if has_recovered {
            self.effects.push(Effect::WatchRecovered(source.clone()));
        }
        self.health.enter(source, state, now);
        self.note_health_change();
    }

    fn note_health_change(&mut self) {
        self.tracker.set_current_watches(self.health.current_watches());
        self.effects.push(Effect::HealthChanged);
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }
}
