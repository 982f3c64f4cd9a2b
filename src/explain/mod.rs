//! Verdicts for recorded pods, by the same cache and tracker that a server runs.

mod documents;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

pub use self::documents::{Item, Object, parse};
use crate::{
    api::{GetTaskResponse, PodEvent},
    cache::Cache,
    cluster::Update,
    model::{Event, Pod, Uid},
    task::{Change, Rules, Tracker},
};

#[derive(Default)]
pub struct Explanation {
    /// The last state of each task, in order of appearance, with its Events.
    pub tasks: Vec<GetTaskResponse>,
    /// The pods that no profile matches.
    pub other_pods: Vec<Arc<Pod>>,
}

/// Plays recorded objects. Its clock is the latest timestamp that they have shown.
pub struct Replay {
    cache: Cache,
    tracker: Tracker,
    now: Timestamp,
}

impl Replay {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self { cache: Cache::default(), tracker: Tracker::offline(rules), now: Timestamp::UNIX_EPOCH }
    }

    /// Plays one item, and returns what it changed.
    pub fn play(&mut self, item: Item) -> Vec<Change> {
        fn update<K>(object: K, is_deleted: bool) -> Update<K> {
            if is_deleted { Update::Deleted(object) } else { Update::Applied(object) }
        }
        let Self { cache, tracker, now } = self;
        match item.object {
            Object::Pod(pod) => {
                *now = latest_time(&pod).max(*now);
                for delta in cache.pods.apply(None, update(*pod, item.is_deleted)) {
                    tracker.on_pod(cache, &delta, *now);
                }
            }
            // An Event that expired is evidence all the same.
            Object::Event(event) => {
                for delta in cache.events.apply(None, Update::Applied(event)) {
                    tracker.on_event(cache, &delta, *now);
                }
            }
            Object::Node(node) => {
                for delta in cache.nodes.apply(None, update(node, item.is_deleted)) {
                    tracker.on_node(cache, &delta, *now);
                }
            }
            Object::Service(service) => {
                for delta in cache.services.apply(None, update(service, item.is_deleted)) {
                    tracker.on_service(cache, &delta, *now);
                }
            }
        }
        tracker.take_changes()
    }

    /// Gives the verdicts that waited for more input.
    pub fn finish(&mut self) -> Vec<Change> {
        self.tracker.finish(&self.cache, self.now);
        self.tracker.take_changes()
    }
}

pub fn explain(rules: Arc<Rules>, mut items: Vec<Item>) -> Explanation {
    // As at a cold start, whatever has no place in a pod's watch is known before the first verdict.
    items.sort_by_key(|item| item.is_ordered || matches!(item.object, Object::Pod(_)));
    let mut last_versions = HashMap::new();
    for item in &mut items {
        if let Object::Pod(pod) = &item.object {
            last_versions.insert(pod.meta.uid.clone(), item);
        }
    }
    for item in last_versions.into_values().filter(|item| !item.is_ordered) {
        // Without event types, a removal shows only as a version that nothing holds back any more.
        item.is_deleted = matches!(&item.object, Object::Pod(pod)
            if pod.finalizers.is_empty() && pod.deletion.is_some_and(|deletion| deletion.grace_period.is_zero()));
    }

    let mut replay = Replay::new(rules);
    let mut changes: Vec<Change> = items.into_iter().flat_map(|item| replay.play(item)).collect();
    changes.extend(replay.finish());

    let Replay { cache, tracker, .. } = replay;
    let mut seen: HashSet<&Uid> = HashSet::new();
    let tasks = changes.iter().map(Change::uid).filter(|uid| seen.insert(uid)).filter_map(|uid| {
        let mut events: Vec<&Arc<Event>> = cache.events_of(uid).collect();
        events.sort_by_key(|event| (event.first_time, &event.meta.name));
        let events = events.into_iter().map(|event| PodEvent::from(event.as_ref())).collect();
        Some(GetTaskResponse { task: Some(tracker.get(uid)?.task()), events })
    });
    let mut other_pods: Vec<_> =
        cache.pods.iter().filter(|pod| tracker.get(&pod.meta.uid).is_none()).cloned().collect();
    other_pods.sort_by_key(|pod| (pod.meta.namespace.clone(), pod.meta.name.clone()));
    Explanation { tasks: tasks.collect(), other_pods }
}

fn latest_time(pod: &Pod) -> Timestamp {
    let runs = pod.containers.iter().flat_map(|it| [it.started_at(), it.exit().and_then(|exit| exit.finished)]);
    let deleted = pod.deletion.map(|deletion| crate::model::time::before(deletion.deadline, deletion.grace_period));
    let disrupted = pod.disruption.as_ref().and_then(|condition| condition.since);
    [pod.meta.created, pod.scheduled_at, pod.start_time, deleted, disrupted]
        .into_iter()
        .chain(runs)
        .flatten()
        .max()
        .unwrap_or_default()
}
