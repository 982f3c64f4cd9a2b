//! One cluster's decisions: an update or a tick goes in with the time, and effects come out. No I/O.
//!
//! An update goes through the cache, then the trackers of tasks and of Jobs, then the journal. The server,
//! `podherd explain` and the tests all run this one pipeline.

mod batch;
mod health;
mod journal;
mod storing;
mod watched;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use self::journal::Journal;
pub use self::{
    batch::{Batch, Evidence, Positions, Row, StoredRow, position_of},
    health::{Health, StoreOutage, WatchId, WatchState},
    journal::Sharing,
    watched::Watched,
};
use crate::{
    cache::{Cache, Delta},
    job::{JobTracker, Surroundings},
    model::{ApiError, Budget, Event, Job, Listing, Node, Pod, Resource, Update},
    node_health::Detector,
    search::SpanKey,
    task::{Rules, TailRequest, TaskTracker},
    work::{Change, Kind, Snapshot},
};

/// What the engine asks of the code that runs it. Carry them out in order.
#[derive(Debug)]
pub enum Effect {
    /// Show this change to callers. A change of evidence alone is never published.
    Publish(Change),
    /// Something waits for the store: take a batch, and write it.
    StoreNow,
    /// The published tasks are complete for the first time.
    Synced,
    /// `Engine::health` reads differently.
    HealthChanged,
    /// A watch has a problem that none had so far.
    WatchFailed {
        source: WatchId,
        error: ApiError,
    },
    WatchRecovered(WatchId),
    /// A watch has missed changes after this span, in which it had missed none.
    SpanEnded {
        key: SpanKey,
        end: i64,
    },
    /// The store has stopped answering, with this problem.
    StoreFailed(String),
    /// If verdicts were dropped meanwhile, subscribers have tasks and Jobs that will never end, and need a reset.
    StoreRecovered {
        dropped_verdicts: usize,
    },
    /// A pod was added, changed or removed. `task` is its task as of that change, published or not.
    PodChanged {
        delta: Delta<Pod>,
        task: Option<Arc<Snapshot>>,
    },
    /// Read this log and keep its last lines. Then call `tail_done`, for which a verdict may wait.
    KeepTail(TailRequest),
    /// A node was added, changed or removed, or another task has gone wrong on one that looks bad.
    NodeChanged(Arc<Node>),
    BudgetChanged(Arc<Budget>),
}

impl Effect {
    /// The change that it publishes, if it does.
    pub fn into_published(self) -> Option<Change> {
        match self {
            Self::Publish(change) => Some(change),
            _ => None,
        }
    }
}

pub struct Engine {
    cache: Cache,
    tracker: TaskTracker,
    jobs: JobTracker,
    detector: Detector,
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
        let jobs = JobTracker::new(rules.clone());
        let mut tracker = TaskTracker::new(cluster, rules);
        let health = Health::new(namespaces, now);
        tracker.set_current_watches(health.current_watches());
        Self {
            cache: Cache::default(),
            tracker,
            jobs,
            detector: Detector::default(),
            health,
            journal: None,
            dropped_verdicts: 0,
            effects: Vec::new(),
        }
    }

    /// An engine for recorded input. Its pods are never current, so a verdict that would wait does so until `finish`.
    pub fn offline(rules: Arc<Rules>) -> Self {
        let now = Timestamp::UNIX_EPOCH;
        let mut engine = Self::new("", &[], rules, now);
        engine.apply::<Event>(None, [Update::Listed(Listing::default())], now);
        engine.apply::<Node>(None, [Update::Listed(Listing::default())], now);
        engine.apply::<Job>(None, [Update::Listed(Listing::default())], now);
        engine
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// Every task as it is now, whether published yet or not.
    pub fn tracker(&self) -> &TaskTracker {
        &self.tracker
    }

    /// The latest version of a task or a Job, whether published yet or not.
    pub fn get(&self, kind: Kind, uid: &str) -> Option<&Arc<Snapshot>> {
        match kind {
            Kind::Task => self.tracker.get(uid),
            Kind::Job => self.jobs.entries().get(uid),
        }
    }

    pub fn detector(&self) -> &Detector {
        &self.detector
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Takes updates from the informer of `namespace`, or of all namespaces.
    pub fn apply<K: Watched>(
        &mut self,
        namespace: Option<&str>,
        updates: impl IntoIterator<Item = Update<K>>,
        mut now: Timestamp,
    ) -> Vec<Effect> {
        let source = WatchId { resource: K::RESOURCE, namespace: namespace.map(String::from) };
        for update in updates {
            match update {
                Update::Applied(_) => self.change_objects(namespace, update, now),
                Update::Deleted(_) | Update::Vanished(_) => {
                    self.change_objects(namespace, update, now);
                    // Namesakes are ordered by when they went, so no two that arrive together go at the same time.
                    now = now.checked_add(SignedDuration::from_nanos(1)).unwrap_or(now);
                }
                Update::Listed(listing) => {
                    self.replace_objects(namespace, listing, now);
                    self.enter(&source, WatchState::Current, now);
                }
                Update::Reached(version) => {
                    if let Some(journal) = &mut self.journal {
                        journal.reach(K::RESOURCE, namespace, &version);
                    }
                    if K::RESOURCE == Resource::Pods {
                        self.jobs.on_pods_reached(namespace, &version, now);
                    }
                    self.health.reach(&source, version, now);
                    if self.health.problem(&source).is_some() {
                        self.enter(&source, WatchState::CatchingUp, now);
                    }
                }
                Update::Failed(error) => self.fail(&source, error, now),
                Update::Interrupted => self.enter(&source, WatchState::CatchingUp, now),
                Update::CaughtUp => self.enter(&source, WatchState::Current, now),
                Update::Missed => {
                    self.effects.extend(self.health.end_span(&source).map(|(key, end)| Effect::SpanEnded { key, end }));
                    self.effects.push(Effect::HealthChanged);
                }
            }
        }
        self.sync_if_complete(now);
        self.take_effects()
    }

    /// When `tick` next has something to do. Nothing has while the pods are not current.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        if !self.health.is_live() {
            return None;
        }
        self.tracker.next_alarm().into_iter().chain(self.jobs.entries().next_alarm()).min()
    }

    /// Lets time pass.
    pub fn tick(&mut self, now: Timestamp) -> Vec<Effect> {
        if self.health.is_live() {
            self.tracker.tick(&self.cache, now);
            self.route_changes(now);
            self.jobs.tick(Surroundings { cache: &self.cache, tasks: &self.tracker, now });
            self.route_changes(now);
        }
        self.take_effects()
    }

    /// Says that the clock has jumped by `step` since the last call.
    ///
    /// The time that the engine is given follows the jump, since it is compared with the cluster's timestamps. The
    /// times from which its own waits count move along, so that none gets longer or shorter.
    pub fn follow_clock(&mut self, step: SignedDuration) {
        self.tracker.follow_clock(step);
        self.jobs.follow_clock(step);
        if let Some(journal) = &mut self.journal {
            journal.follow_clock(step);
        }
    }

    /// Says that the log which `Effect::KeepTail` asked for has been read, or can't be.
    pub fn tail_done(&mut self, request: &TailRequest, now: Timestamp) -> Vec<Effect> {
        self.tracker.on_tail_done(&self.cache, request, now);
        self.route_changes(now);
        self.take_effects()
    }

    /// Says that recorded input has ended, which gives the verdicts that waited for more.
    pub fn finish(&mut self, now: Timestamp) -> Vec<Effect> {
        self.tracker.finish(&self.cache, now);
        self.route_changes(now);
        self.jobs.finish(Surroundings { cache: &self.cache, tasks: &self.tracker, now });
        self.route_changes(now);
        self.take_effects()
    }

    fn change_objects<K: Watched>(&mut self, namespace: Option<&str>, update: Update<K>, now: Timestamp) {
        for delta in K::apply(&mut self.cache, namespace, update) {
            K::track(&mut self.tracker, &self.cache, &delta, now);
            K::track_jobs(&mut self.jobs, &delta, Surroundings { cache: &self.cache, tasks: &self.tracker, now });
            self.route_changes(now);
            self.effects.extend(K::effect(delta, &self.tracker));
        }
    }

    fn replace_objects<K: Watched>(&mut self, namespace: Option<&str>, listing: Listing<K>, now: Timestamp) {
        let unreadable = listing.unreadable.clone();
        self.change_objects(namespace, Update::Listed(listing), now);
        K::track_list(&mut self.tracker, &self.cache, namespace, &unreadable, now);
        let around = Surroundings { cache: &self.cache, tasks: &self.tracker, now };
        K::track_list_of_jobs(&mut self.jobs, namespace, &unreadable, around);
        self.route_changes(now);
    }

    /// Passes on what the trackers have changed: to each other, since a Job depends on its tasks and a deleted pod on
    /// its Job, and to the journal.
    fn route_changes(&mut self, now: Timestamp) {
        loop {
            self.effects.extend(self.tracker.take_tail_requests().into_iter().map(Effect::KeepTail));
            let changes = self.tracker.take_changes();
            self.note_for_nodes(&changes, now);
            self.jobs.on_tasks(&changes, Surroundings { cache: &self.cache, tasks: &self.tracker, now });
            self.publish_or_hold(Kind::Task, changes, now);
            let changes = self.jobs.take_changes();
            self.publish_or_hold(Kind::Job, changes, now);

            let endings = self.jobs.take_pod_endings();
            if endings.is_empty() {
                return;
            }
            for (job, ending) in endings {
                self.tracker.on_owner_ending(&self.cache, &job, ending, now);
            }
        }
    }

    /// Tells the detector of bad nodes how tasks are going. It hears of those before the sync all at once.
    fn note_for_nodes(&mut self, changes: &[Change], now: Timestamp) {
        for change in changes {
            if let Change::Updated { snapshot, ended } = change
                && self.health.is_synced()
                && !snapshot.node.is_empty()
                && (*ended || !snapshot.state.is_terminal())
            {
                let suspect = self.detector.note(&snapshot.task_without_labels(), &snapshot.labels(), &self.cache, now);
                self.effects.extend(suspect.map(Effect::NodeChanged));
            }
        }
    }

    fn fail(&mut self, source: &WatchId, error: ApiError, now: Timestamp) {
        if !self.health.has_problem(&error) && !matches!(error, ApiError::SwitchedOff(_)) {
            self.effects.push(Effect::WatchFailed { source: source.clone(), error: error.clone() });
        }
        self.enter(source, WatchState::Failed(error), now);
    }

    fn enter(&mut self, source: &WatchId, state: WatchState, now: Timestamp) {
        let has_recovered = self.health.problem(source).is_some() && !matches!(state, WatchState::Failed(_));
        if has_recovered {
            self.effects.push(Effect::WatchRecovered(source.clone()));
        }
        self.health.enter(source, state, now);
        self.note_health_change();
    }

    fn note_health_change(&mut self) {
        let current = self.health.current_watches();
        self.tracker.set_current_watches(current);
        self.jobs.set_current_watches(current, self.health.is_up::<Pod>());
        self.effects.push(Effect::HealthChanged);
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }
}
