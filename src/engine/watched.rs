//! What each watched kind's changes do.

use jiff::Timestamp;

use super::Effect;
use crate::{
    cache::{Cache, Delta, Grouped, Table},
    model::{Budget, Event, Node, Pod, Service, Uid},
    task::Tracker,
};

pub trait Watched: Grouped {
    fn table(cache: &mut Cache) -> &mut Table<Self>;

    /// Tells the tracker of a change, if tasks depend on this kind.
    fn track(_: &mut Tracker, _: &Cache, _: &Delta<Self>, _now: Timestamp) {}

    /// Tells the tracker that a list is complete, after its changes.
    fn track_list(_: &mut Tracker, _: &Cache, _namespace: Option<&str>, _unreadable: &[Uid], _now: Timestamp) {}

    /// Announces a change, if anything outside the engine follows this kind.
    fn effect(_: Delta<Self>, _: &Tracker) -> Option<Effect> {
        None
    }
}

impl Watched for Pod {
    fn table(cache: &mut Cache) -> &mut Table<Self> {
        &mut cache.pods
    }

    fn track(tracker: &mut Tracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_pod(cache, delta, now);
    }

    /// Restored tasks were never in the cache, so it can't tell that their pods are gone.
    fn track_list(tracker: &mut Tracker, cache: &Cache, namespace: Option<&str>, unreadable: &[Uid], now: Timestamp) {
        tracker.vanish_unlisted(cache, namespace, unreadable, now);
    }

    fn effect(delta: Delta<Self>, tracker: &Tracker) -> Option<Effect> {
        let task = tracker.get(&delta.object().meta.uid).cloned();
        Some(Effect::PodChanged { delta, task })
    }
}

impl Watched for Node {
    fn table(cache: &mut Cache) -> &mut Table<Self> {
        &mut cache.nodes
    }

    fn track(tracker: &mut Tracker, cache: &Cache, delta: &Delta<Self>, now: Timestamp) {
        tracker.on_node(cache, delta, now);
    }

    fn effect(delta: Delta<Self>, _: &Tracker) -> Option<Effect> {
        Some(Effect::NodeChanged(delta.object().clone()))
    }
}

impl Watched for Budget {
    fn table(cache: &mut Cache) -> &mut Table<Self> {
        &mut cache.budgets
    }

    fn effect(delta: Delta<Self>, _: &Tracker) -> Option<Effect> {
        Some(Effect::BudgetChanged(delta.object().clone()))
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
