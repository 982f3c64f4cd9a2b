//! What each watched kind's changes do.

use jiff::Timestamp;

use super::Effect;
use crate::{
    cache::{Cache, Delta},
    job::{JobTracker, Surroundings},
    model::{Budget, CronJob, Event, Job, Node, Object, Pod, ProtectedNamespace, Service, Uid, Update},
    task::TaskTracker,
};

pub trait Watched: Object {
    /// Applies an update from the informer of `namespace`, or of all namespaces.
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>>;

    /// Tells the tracker of a change, if tasks depend on this kind.
    fn track(_: &mut TaskTracker, _: &Cache, _: &Delta<Self>, _now: Timestamp) {}

    /// Tells the tracker that a list is complete, after its changes.
    fn track_list(_: &mut TaskTracker, _: &Cache, _namespace: Option<&str>, _unreadable: &[Uid], _now: Timestamp) {}

    /// As `track`, if Jobs depend on this kind.
    fn track_jobs(_: &mut JobTracker, _: &Delta<Self>, _: Surroundings<'_>) {}

    /// As `track_list`, for Jobs.
    fn track_list_of_jobs(_: &mut JobTracker, _namespace: Option<&str>, _unreadable: &[Uid], _: Surroundings<'_>) {}

    /// Announces a change, if anything outside the engine follows this kind.
    fn effect(_: Delta<Self>, _: &TaskTracker) -> Option<Effect> {
        None
    }
}

impl Watched for Pod {
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>> {
        cache.pods.apply(namespace, update)
    }

    fn track(tracker: &mut TaskTracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_pod(cache, delta, now);
    }

    fn track_jobs(jobs: &mut JobTracker, delta: &Delta<Self>, around: Surroundings<'_>) {
        jobs.on_pod(delta, around);
    }

    /// Restored tasks were never in the cache, so it can't tell that their pods are gone.
    fn track_list(
        tracker: &mut TaskTracker,
        cache: &Cache,
        namespace: Option<&str>,
        unreadable: &[Uid],
        now: Timestamp,
    ) {
        tracker.vanish_unlisted(cache, namespace, unreadable, now);
    }

    fn effect(delta: Delta<Self>, tracker: &TaskTracker) -> Option<Effect> {
        let task = tracker.get(&delta.object().meta.uid).cloned();
        Some(Effect::PodChanged { delta, task })
    }
}

impl Watched for Node {
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>> {
        cache.nodes.apply(namespace, update)
    }

    fn track(tracker: &mut TaskTracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_node(cache, delta, now);
    }

    fn effect(delta: Delta<Self>, _: &TaskTracker) -> Option<Effect> {
        Some(Effect::NodeChanged(delta.object().clone()))
    }
}

impl Watched for Budget {
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>> {
        cache.budgets.apply(namespace, update)
    }

    fn effect(delta: Delta<Self>, _: &TaskTracker) -> Option<Effect> {
        Some(Effect::BudgetChanged(delta.object().clone()))
    }
}

impl Watched for ProtectedNamespace {
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>> {
        cache.protected_namespaces.apply(namespace, update)
    }
}

impl Watched for CronJob {
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>> {
        cache.cron_jobs.apply(namespace, update)
    }
}

impl Watched for Event {
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>> {
        cache.events.apply(namespace, update)
    }

    fn track(tracker: &mut TaskTracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_event(cache, delta, now);
    }

    fn track_jobs(jobs: &mut JobTracker, delta: &Delta<Self>, around: Surroundings<'_>) {
        jobs.on_event(delta, around);
    }
}

impl Watched for Service {
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>> {
        cache.services.apply(namespace, update)
    }

    fn track(tracker: &mut TaskTracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_service(cache, delta, now);
    }
}

impl Watched for Job {
    fn apply(cache: &mut Cache, namespace: Option<&str>, update: Update<Self>) -> Vec<Delta<Self>> {
        cache.jobs.apply(namespace, update)
    }

    fn track(tracker: &mut TaskTracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_job(cache, delta, now);
    }

    fn track_jobs(jobs: &mut JobTracker, delta: &Delta<Self>, around: Surroundings<'_>) {
        jobs.on_job(delta, around);
    }

    fn track_list_of_jobs(
        jobs: &mut JobTracker,
        namespace: Option<&str>,
        unreadable: &[Uid],
        around: Surroundings<'_>,
    ) {
        jobs.on_listed(namespace, unreadable, around);
    }
}
