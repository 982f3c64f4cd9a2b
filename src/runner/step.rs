//! Runs the engine under one lock, and carries out its effects.
//!
//! Each step runs on its caller's task, such as an informer's. There is no queue to grow or to wait in.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::{Mutex, RecursiveRwLock, RecursiveRwLockReadGuard, RecursiveRwLockWriteGuard};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::{Notify, mpsc, watch},
    time::Instant,
};

use super::{Changed, Options, Turns, audit, changes::Hints, gaps::KnownSpans, stats};
use crate::{
    clock::{HoldableClock, StepDetector},
    engine::{Batch, Effect, Engine, Health, WatchId},
    feed::Feed,
    model::{ApiError, Resource, time},
    search::{Claim, Facts, SpanKey},
    store::{Store, Tails},
    task::{Rules, TailRequest},
    work::{Change, Kind},
};

/// The alarm loop reads the time of day at least this often, so that a corrected clock takes effect.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// How many look-ups of single tasks and Jobs run in the store at once.
const LOOKUPS_IN_STORE: usize = 4;

pub(super) struct Runner {
    pub options: Options,
    pub rules: Arc<Rules>,
    pub feed: Arc<Feed>,
    pub job_feed: Arc<Feed>,
    pub hints: Hints,
    /// The engine's health, as of its last change of state.
    pub health: watch::Sender<Health>,
    /// Notified when something waits for the store.
    pub store_now: Notify,
    /// Set once it is open.
    pub store: OnceLock<Arc<dyn Store>>,
    pub lookups: Turns,
    /// Set before the first pod is seen.
    pub tails: OnceLock<Tails>,
    /// When the last round of writing and reading the store began that succeeded.
    pub last_store_round: watch::Sender<Option<Instant>>,
    pub kubernetes_version: OnceLock<String>,
    pub spans: KnownSpans,
    pub holdable_clock: HoldableClock,
    /// Effects are carried out under this lock, which keeps them in order. Take it before the feed's or `health`.
    /// It is recursive, so that a second read never waits behind a writer that waits for the first.
    engine: RecursiveRwLock<Engine>,
    /// Read only under the engine's lock.
    engine_clock: Mutex<StepDetector>,
    /// Notified whenever the engine has been changed, and can be read again.
    pub stepped: Notify,
    next_alarm: watch::Sender<Timestamp>,
    /// Its reader takes each request at once, and bounds the work.
    tail_requests: mpsc::UnboundedSender<TailRequest>,
}

impl Runner {
    pub fn new(options: Options, rules: Arc<Rules>, tail_requests: mpsc::UnboundedSender<TailRequest>) -> Self {
        let engine = Engine::new(&options.name, &options.namespaces, rules.clone(), options.clock.now());
        Self {
            feed: Arc::new(Feed::new(options.log_bytes)),
            job_feed: Arc::new(Feed::new(options.log_bytes)),
            hints: Hints::new(),
            tails: OnceLock::new(),
            tail_requests,
            health: watch::Sender::new(engine.health().clone()),
            store_now: Notify::new(),
            store: OnceLock::new(),
            lookups: Turns::new(LOOKUPS_IN_STORE),
            last_store_round: watch::Sender::new(None),
            kubernetes_version: OnceLock::new(),
            spans: KnownSpans::default(),
            holdable_clock: HoldableClock::new(options.clock),
            engine: RecursiveRwLock::new(engine),
            engine_clock: Mutex::new(StepDetector::new(options.clock)),
            stepped: Notify::new(),
            next_alarm: watch::Sender::new(Timestamp::MAX),
            options,
            rules,
        }
    }

    pub fn feed_of(&self, kind: Kind) -> &Arc<Feed> {
        match kind {
            Kind::Task => &self.feed,
            Kind::Job => &self.job_feed,
        }
    }

    pub fn engine(&self) -> RecursiveRwLockReadGuard<'_, Engine> {
        self.engine.try_read().unwrap_or_else(|| wait_for_lock(|| self.engine.read()))
    }

    pub async fn until_readable(&self) {
        loop {
            let readable = self.stepped.notified();
            if self.engine.try_read().is_some() {
                return;
            }
            readable.await;
        }
    }

    /// Calls `input` with the engine and the time, and carries out the effects that it returns.
    pub fn step(&self, input: impl FnOnce(&mut Engine, Timestamp) -> Vec<Effect>) {
        let mut engine = self.engine.try_write().unwrap_or_else(|| wait_for_lock(|| self.engine.write()));
        let now = self.read_clock(&mut engine);
        let effects = input(&mut engine, now);
        // Whoever hears that podherd is synced reads the feed at once, so the feed comes first.
        let has_health_changed = effects.iter().any(|effect| matches!(effect, Effect::HealthChanged));
        for effect in effects {
            self.carry_out(effect, &engine);
        }
        // Whoever has borrowed the health may be waiting to read the engine.
        let engine = RecursiveRwLockWriteGuard::downgrade(engine);
        self.stepped.notify_waiters();
        if has_health_changed {
            self.health.send_replace(engine.health().clone());
        }
        let alarm = engine.next_alarm().unwrap_or(Timestamp::MAX);
        // Only an earlier alarm wakes the loop. It finds a later one by itself.
        self.next_alarm.send_if_modified(|next| alarm < std::mem::replace(next, alarm));
    }

    pub fn take_batch(&self) -> Option<Batch> {
        let mut batch = None;
        self.step(|engine, now| {
            batch = engine.take_batch(now);
            if let Some(batch) = &mut batch {
                self.spans.merge(&batch.coverage);
                batch.coverage.merge(&self.spans.take_unstored());
            }
            Vec::new()
        });
        batch
    }

    /// Ticks the engine whenever an alarm is due.
    pub async fn run_alarms(self: Arc<Self>) {
        let mut next_alarm = self.next_alarm.subscribe();
        loop {
            self.step(Engine::tick);
            let wait = time::between(self.options.clock.now(), *next_alarm.borrow_and_update());
            let _ = tokio::time::timeout(wait.min(LONGEST_SLEEP), next_alarm.changed()).await;
        }
    }

    /// The time, after telling the engine of any jump of the clock.
    fn read_clock(&self, engine: &mut Engine) -> Timestamp {
        let (now, step) = self.engine_clock.lock().read();
        if let Some(step) = step {
            tracing::warn!(cluster = self.options.name, step = format!("{step:#}"), "the clock has jumped");
            engine.follow_clock(step);
        }
        now
    }

    fn carry_out(&self, effect: Effect, engine: &Engine) {
        let cluster = self.options.name.as_str();
        match effect {
            Effect::Publish(change) => self.publish(change),
            Effect::StoreNow => self.store_now.notify_one(),
            Effect::Synced => {
                self.feed.open();
                self.job_feed.open();
                tracing::info!(cluster, tasks = engine.tracker().tasks().count(), "synced");
            }
            Effect::HealthChanged => {}
            Effect::SpanEnded { key, end } => self.spans.add(key, end),
            Effect::WatchFailed { source, error } => log_failure(cluster, &source, &error),
            Effect::WatchRecovered(WatchId { resource, namespace }) => {
                tracing::info!(cluster, kind = resource.plural(), namespace, "the watch is up again");
            }
            Effect::StoreFailed(error) => tracing::error!(cluster, error, "cannot use the store; verdicts wait for it"),
            Effect::StoreRecovered { dropped_verdicts } => {
                tracing::info!(cluster, "the store is up again");
                if dropped_verdicts > 0 {
                    tracing::error!(cluster, dropped_verdicts, "more verdicts waited for the store than fit in memory");
                    self.feed.reset_subscribers();
                    self.job_feed.reset_subscribers();
                }
            }
            Effect::PodChanged { delta, task } => {
                if let Some(task) = task {
                    audit::pod_event(cluster, &delta, &task);
                }
                self.hints.send(Changed::Pod(delta.object().clone()));
            }
            // Where nobody reads, the verdict goes ahead once its wait is over.
            Effect::KeepTail(request) => drop(self.tail_requests.send(request)),
            Effect::NodeChanged(node) => self.hints.send(Changed::Node(node)),
            Effect::BudgetChanged(budget) => self.hints.send(Changed::Budget(budget)),
        }
    }

    fn publish(&self, change: Change) {
        match change {
            Change::Updated { snapshot, ended } => {
                if ended && !snapshot.predates_podherd {
                    stats::count_verdict(&self.options.name, &snapshot, &self.rules);
                    audit::verdict(&self.options.name, &snapshot);
                }
                self.feed_of(snapshot.kind).publish(snapshot.clone());
                if snapshot.kind == Kind::Task {
                    self.hints.send(Changed::Task(snapshot));
                }
            }
            Change::Expired(uid) => {
                if let Some(gone) = self.feed.forget(&uid).or_else(|| self.job_feed.forget(&uid)) {
                    self.spans
                        .add(SpanKey::of_loss(gone.kind, Claim::LeftMemory, &gone.namespace), Facts::of(&gone).time);
                }
            }
            Change::Evidence(_) => {}
        }
    }
}

/// A large list holds the engine's lock for seconds, so a serving thread first hands its other tasks to another.
fn wait_for_lock<T>(lock: impl FnOnce() -> T) -> T {
    if Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread) {
        tokio::task::block_in_place(lock)
    } else {
        lock()
    }
}

fn log_failure(cluster: &str, source: &WatchId, problem: &ApiError) {
    let kind = source.resource.plural();
    let error = problem.to_string();
    let is_essential = matches!(source.resource, Resource::Pods | Resource::Events);
    if problem.is_expired() {
        tracing::info!(cluster, kind, "the watch has expired; listing again");
    } else if problem.is_forbidden_or_not_found() && !is_essential {
        tracing::warn!(cluster, kind, error, "going on without this kind");
    } else {
        tracing::error!(cluster, error, "cannot watch the cluster; retrying");
    }
}
