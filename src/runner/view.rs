//! The read-only handle on a running cluster.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::{MappedRecursiveRwLockReadGuard, RecursiveRwLockReadGuard};
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Changes, step::Runner};
use crate::{
    api::{StoreKind, Task},
    cache::Cache,
    clock::ClockHold,
    cluster::Requester,
    engine::{Engine, Health, WatchId},
    error::{Error, Result},
    feed::{Feed, Filter, Query, Subscription, Token},
    model::{Features, Pod, Uid, Version},
    node_health::NodeSurvey,
    search::Criteria,
    store::{LogTail, Search, Store, StoreError},
    task::{DueDeletion, Profile, Roles, Rules},
    work::{Kind, Snapshot},
};

/// Reads one cluster's objects, tasks and health. Nothing can be changed through it.
#[derive(Clone)]
pub struct View(pub(super) Arc<Runner>);

/// How far a pod's task has come, as far as subscribers have been told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskStatus {
    NotATask,
    Unfinished,
    Finished,
}

impl View {
    pub(super) fn new(runner: Arc<Runner>) -> Self {
        Self(runner)
    }

    pub(super) fn feed(&self, kind: Kind) -> &Feed {
        self.0.feed_of(kind)
    }

    /// The cluster's name.
    pub fn name(&self) -> &str {
        &self.0.options.name
    }

    /// The namespaces that are watched. Empty means all.
    pub fn namespaces(&self) -> &[String] {
        &self.0.options.namespaces
    }

    /// Empty until the API server has told it.
    pub fn kubernetes_version(&self) -> &str {
        self.0.kubernetes_version.get().map_or("", String::as_str)
    }

    pub fn rules(&self) -> &Rules {
        &self.0.rules
    }

    pub fn features(&self) -> &Features {
        &self.0.options.features
    }

    /// The time for waits of podherd's own. It does not follow a jump of the clock while that is held.
    pub fn now(&self) -> Timestamp {
        self.0.holdable_clock.now()
    }

    /// The time to compare with the cluster's timestamps, such as a heartbeat. It follows every jump.
    pub fn time_of_day(&self) -> Timestamp {
        self.0.options.clock.now()
    }

    /// Keeps `now` from jumping until the result is dropped.
    pub fn hold_clock(&self) -> ClockHold {
        self.0.holdable_clock.hold()
    }

    /// Locks the cache for reading. That holds up the informers, so keep it short.
    pub fn cache(&self) -> MappedRecursiveRwLockReadGuard<'_, Cache> {
        RecursiveRwLockReadGuard::map(self.0.engine(), Engine::cache)
    }

    /// Waits while the cache is being changed. Loops do so before each read, since waiting in `cache` takes a thread.
    pub async fn until_readable(&self) {
        self.0.until_readable().await;
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.0.health.subscribe()
    }

    /// The version up to which this watch's changes have been applied.
    pub fn position(&self, source: &WatchId) -> Version {
        self.0.engine().health().position(source).cloned().unwrap_or_default()
    }

    /// Subscribes to hints of changes. Do so before reading the cache, so that no change falls in between.
    pub fn changes(&self) -> Changes {
        self.0.hints.subscribe()
    }

    /// As `changes`, but for nodes only.
    pub fn node_changes(&self) -> Changes {
        self.0.hints.subscribe_to_nodes()
    }

    /// Waits until `check` gives something, trying it now and after each step of the engine.
    pub async fn wait_for<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            let stepped = self.0.stepped.notified();
            self.until_readable().await;
            if let Some(found) = check() {
                return found;
            }
            stepped.await;
        }
    }

    /// Waits until the tasks are complete and the pods are current.
    pub async fn until_live(&self) {
        // The sender lives as long as `self`, so this can't fail.
        let _ = self.health().wait_for(Health::is_live).await;
    }

    /// Fails unless the namespace is watched.
    pub fn require_namespace(&self, namespace: &str) -> Result<()> {
        if self.0.options.watches(namespace) {
            return Ok(());
        }
        let watched = self.namespaces().join(", ");
        let message = format!("this podherd does not watch the namespace {namespace}; it is confined to {watched}");
        Err(Error::precondition("NAMESPACE_NOT_WATCHED", message))
    }

    /// The task of the pod with this UID, as subscribers were last told of it.
    pub fn task(&self, uid: &str) -> Option<Arc<Snapshot>> {
        self.0.feed.get(uid)
    }

    /// The same for a task or a Job.
    pub fn get(&self, kind: Kind, uid: &str) -> Option<Arc<Snapshot>> {
        self.feed(kind).get(uid)
    }

    /// The published tasks or Jobs that `query` names, oldest first.
    pub fn find(&self, kind: Kind, query: &Query) -> Vec<Arc<Snapshot>> {
        self.feed(kind).find(query)
    }

    /// Up to `limit` published tasks or Jobs that match and whose UID comes after `after`.
    pub async fn page(&self, kind: Kind, filter: &Filter, after: &str, limit: usize) -> Vec<Arc<Snapshot>> {
        self.feed(kind).page(filter, after, limit).await
    }

    /// As `Feed::changed_since`, for work that polls.
    pub fn changed_since(&self, kind: Kind, position: &mut u64) -> Vec<Arc<Snapshot>> {
        self.feed(kind).changed_since(position)
    }

    pub fn subscribe(&self, kind: Kind, filter: Arc<Filter>, resume: Option<Token>) -> Subscription {
        Subscription::new(self.0.feed_of(kind).clone(), filter, resume)
    }

    /// Whether the verdict of such a task or Job is waiting for the store.
    pub fn has_unpublished(&self, kind: Kind, is_it: impl Fn(&Snapshot) -> bool) -> bool {
        self.0.engine().unpublished(kind).any(|task| is_it(task))
    }

    /// The tasks or Jobs whose verdict is waiting for the store.
    pub fn unpublished(&self, kind: Kind) -> Vec<Arc<Snapshot>> {
        self.0.engine().unpublished(kind).cloned().collect()
    }

    /// The store, if this search has to read it. Only one with a time filter does.
    pub fn store_for(&self, criteria: &Criteria) -> Option<Arc<dyn Store>> {
        criteria.ended.as_ref().and(self.0.store.get()).cloned()
    }

    /// Sets a search up, within the watched namespaces.
    pub async fn search(&self, mut criteria: Criteria, abandoned: CancellationToken) -> Result<Search> {
        if criteria.namespaces.is_empty() {
            criteria.namespaces = self.namespaces().iter().map(Into::into).collect();
        }
        let reads_store = self.store_for(&criteria).is_some();
        if reads_store && self.0.options.has_shared_store() {
            return Ok(Search { criteria, in_memory: Vec::new(), abandoned });
        }
        let scope =
            Filter { namespaces: criteria.namespaces.clone(), keys: criteria.keys.clone(), ..Filter::default() };
        let in_memory = self.feed(criteria.kind).page(&scope, "", usize::MAX).await;
        // A task leaves the memory a moment before it is written to the history.
        if reads_store {
            self.await_store_round().await?;
        }
        Ok(Search { criteria, in_memory, abandoned })
    }

    /// The tail that was kept of this task's log.
    pub async fn kept_tail(&self, uid: &Uid) -> Result<Option<LogTail>> {
        let (runner, uid) = (self.0.clone(), uid.clone());
        self.look_up(async move {
            let Some(tails) = runner.tails.get() else { return Ok(None) };
            tails.get(&uid).await
        })
        .await
    }

    /// A task or a Job that came from the store, under the names that its cluster and its profile have now.
    pub fn as_configured(&self, task: Arc<Snapshot>) -> Arc<Snapshot> {
        let task = task.in_cluster(self.name());
        if task.kind == Kind::Job { task } else { self.rules().in_current_profile(task) }
    }

    /// Waits until every verdict that other replicas have committed by now is published here. Fails if the store is down.
    pub async fn catch_up_with_store(&self) -> Result<()> {
        if self.0.options.has_shared_store() { self.await_store_round().await } else { Ok(()) }
    }

    pub fn store_kind(&self) -> StoreKind {
        self.0.options.store.as_ref().map_or(StoreKind::Memory, |store| store.place.kind())
    }

    /// Has the store take what has changed by now. Fails if it is down.
    pub async fn check_store(&self) -> Result<()> {
        if self.0.options.store.is_some() { self.await_store_round().await } else { Ok(()) }
    }

    /// Waits until all that has changed by now is written, and all that others have committed is read.
    async fn await_store_round(&self) -> Result<()> {
        let asked = Instant::now();
        let mut rounds = self.0.last_store_round.subscribe();
        let mut health = self.health();
        self.0.store_now.notify_one();
        tokio::select! {
            _ = rounds.wait_for(|began| began.is_some_and(|began| began >= asked)) => {}
            _ = health.wait_for(|health| health.store_outage().is_some()) => {}
        }
        health.borrow().require_store()
    }

    /// The ended task or Job with this UID from the store, also if its retention is over.
    pub async fn in_history(&self, kind: Kind, uid: &str) -> Result<Option<Arc<Snapshot>>> {
        let Some(store) = self.store_with_all_that_left().await? else { return Ok(None) };
        let uid = uid.to_owned();
        let found = self.look_up(async move { store.find_in_history(kind, &uid).await }).await?;
        let watched = found.filter(|it| self.0.options.watches(&it.namespace));
        Ok(watched.map(|it| self.as_configured(it)))
    }

    /// As `Store::newest_in_history`, within the watched namespaces. Filter by profile afterwards, since the store may
    /// have a profile under an earlier name.
    pub async fn newest_in_history(&self, mut criteria: Criteria) -> Result<Vec<Arc<Snapshot>>> {
        let Some(store) = self.store_with_all_that_left().await? else { return Ok(Vec::new()) };
        if criteria.namespaces.is_empty() {
            criteria.namespaces = self.namespaces().iter().map(Into::into).collect();
        }
        let found = self.look_up(async move { store.newest_in_history(criteria).await }).await?;
        Ok(found.into_iter().map(|it| self.as_configured(it)).collect())
    }

    /// Runs a look-up in the store, within the present caller's share. podherd's own count as one more caller's.
    async fn look_up<T: Send + 'static>(
        &self,
        lookup: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    ) -> Result<T> {
        Ok(self.0.lookups.run(&Requester::current().unwrap_or_default(), lookup).await??)
    }

    /// The store, once it has all that has left the memory by now. A shared one has each verdict from the start.
    async fn store_with_all_that_left(&self) -> Result<Option<Arc<dyn Store>>> {
        if self.0.options.has_shared_store() {
            self.health().borrow().require_store()?;
        } else {
            self.check_store().await?;
        }
        Ok(self.0.store.get().cloned())
    }

    /// The nodes that look bad or have podherd's marks, and all that it takes to weigh them.
    pub fn survey_nodes(&self) -> NodeSurvey {
        let engine = self.0.engine();
        engine.detector().survey(engine.cache(), self.time_of_day())
    }

    pub fn suspects_node(&self, name: &str) -> bool {
        self.0.engine().detector().suspects(name, self.time_of_day())
    }

    /// The UIDs of the pods that their profiles want deleted.
    pub fn due_deletions(&self) -> Vec<Uid> {
        self.0.engine().tracker().due_deletions().keys().cloned().collect()
    }

    /// The deletion that is due for this pod, and the version of the pod that it was decided on.
    pub fn due_deletion(&self, uid: &str) -> Option<(DueDeletion, Arc<Pod>)> {
        let engine = self.0.engine();
        let deletion = engine.tracker().due_deletions().get(uid)?;
        let pod = engine.cache().pods.get(uid)?;
        Some((deletion.clone(), pod.clone()))
    }

    /// The verdict that a pod's task will have if the API server accepts `proposed` in place of `stored`, if that is sure.
    pub fn foresee(&self, stored: &Pod, proposed: &Pod) -> Option<Task> {
        let engine = self.0.engine();
        engine.tracker().foresee(engine.cache(), stored, proposed, self.time_of_day())
    }

    pub fn task_status(&self, pod: &Pod) -> TaskStatus {
        match self.task(&pod.meta.uid) {
            Some(task) if task.state.is_terminal() => TaskStatus::Finished,
            None if self.rules().profile_for(pod).is_none() => TaskStatus::NotATask,
            _ => TaskStatus::Unfinished,
        }
    }

    /// The profile that the pod's task has. `None` for a pod that is not a task.
    pub fn profile(&self, pod: &Pod) -> Option<&Profile> {
        match self.task(&pod.meta.uid) {
            Some(task) => self.rules().profile_of_task(&task.profile, pod),
            None => self.rules().profile_for(pod),
        }
    }

    /// The roles of the pod's containers, by its profile.
    pub fn roles<'a>(&self, pod: &'a Pod) -> Roles<'a> {
        self.rules().roles(pod, self.profile(pod))
    }
}
