//! Verdicts for recorded pods, by the same engine that a server runs.

mod documents;
mod respelling;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

pub use self::documents::{InputItem, InputObject, parse};
use crate::{
    api::{self, GetTaskResponse, PodEvent},
    engine::{Effect, Engine, Watched},
    model::{Event, Job, Pod, Text, Uid, Update},
    task::{self, Rules},
    work::{Change, Kind},
};

#[derive(Default)]
pub struct Explanation {
    /// The last state of each task, in order of appearance, with its Events.
    pub tasks: Vec<GetTaskResponse>,
    /// The last state of each Job, in order of appearance.
    pub jobs: Vec<api::Job>,
    /// The pods that no profile matches.
    pub other_pods: Vec<Arc<Pod>>,
    /// The Events that are about none of the pods, the Jobs and their owners, or about one of another namespace.
    pub other_events: Vec<Event>,
}

/// Plays recorded objects. Its clock is the latest timestamp that they have shown.
pub struct Replay {
    engine: Engine,
    now: Timestamp,
}

impl Replay {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self { engine: Engine::offline(rules), now: Timestamp::UNIX_EPOCH }
    }

    /// Plays one item, and returns what it changed.
    pub fn play(&mut self, item: InputItem) -> Vec<Change> {
        match item.object {
            InputObject::Pod(pod) => {
                self.now = self.now.max(latest_time(&pod));
                self.apply(*pod, item.is_deleted)
            }
            // An Event still counts as evidence after the API server has expired it.
            InputObject::Event(event) => self.apply(event, false),
            InputObject::Node(node) => self.apply(node, item.is_deleted),
            InputObject::Service(service) => self.apply(service, item.is_deleted),
            InputObject::Job(job) => {
                self.now = self.now.max(latest_time_of_job(&job));
                self.apply(*job, item.is_deleted)
            }
            InputObject::Skipped(_) => Vec::new(),
        }
    }

    /// Gives the verdicts that waited for more input.
    pub fn finish(&mut self) -> Vec<Change> {
        published(self.engine.finish(self.now))
    }

    fn apply<K: Watched>(&mut self, object: K, is_deleted: bool) -> Vec<Change> {
        let update = if is_deleted { Update::Deleted(object) } else { Update::Applied(object) };
        published(self.engine.apply(None, [update], self.now))
    }
}

fn published(effects: Vec<Effect>) -> Vec<Change> {
    effects.into_iter().filter_map(Effect::into_published).collect()
}

pub fn explain(rules: Arc<Rules>, mut items: Vec<InputItem>) -> Explanation {
    // Pods, and the watch events recorded among them, keep their order and are played last. All else is played first,
    // as a server lists it before its first verdict. That includes Events about a container's stop: a recording can
    // have them after the exit that they explain, and they do no harm before it.
    items.sort_by_key(|item| match &item.object {
        InputObject::Pod(_) => true,
        InputObject::Event(event) if task::is_about_a_stop(event) || event.reason == Event::SYSTEM_OOM => false,
        _ => item.is_ordered,
    });
    let subjects: HashSet<(Text, Text)> = items.iter().flat_map(|item| event_subjects(&item.object)).collect();
    let mut last_versions = HashMap::new();
    for item in &mut items {
        if let InputObject::Pod(pod) = &item.object {
            last_versions.insert(pod.meta.uid.clone(), item);
        }
    }
    for item in last_versions.into_values().filter(|item| !item.is_ordered) {
        // A recording without event types has no DELETED. A pod counts as deleted if its last version has a grace period
        // of zero and no finalizer.
        item.is_deleted = matches!(&item.object, InputObject::Pod(pod)
            if pod.finalizers.is_empty() && pod.deletion.is_some_and(|deletion| deletion.grace_period.is_zero()));
    }

    let mut replay = Replay::new(rules);
    let mut changes: Vec<Change> = items.into_iter().flat_map(|item| replay.play(item)).collect();
    changes.extend(replay.finish());

    let cache = replay.engine.cache();
    let tracker = replay.engine.tracker();
    let mut seen: HashSet<&Uid> = HashSet::new();
    let uids = Vec::from_iter(changes.iter().map(Change::uid).filter(|uid| seen.insert(uid)));
    let jobs = uids.iter().filter_map(|uid| replay.engine.get(Kind::Job, uid)).map(|job| job.job()).collect();
    let tasks = uids.iter().filter_map(|uid| {
        let task = tracker.get(uid)?;
        let events = cache.warnings_of(&task.namespace, uid).iter().map(PodEvent::from).collect();
        Some(GetTaskResponse { task: Some(task.task()), events, gaps: Vec::new() })
    });
    let mut other_pods: Vec<_> =
        cache.pods.iter().filter(|pod| tracker.get(&pod.meta.uid).is_none()).cloned().collect();
    other_pods.sort_by_key(|pod| (pod.meta.namespace.clone(), pod.meta.name.clone()));
    let is_unrelated = |event: &Event| !subjects.contains(&(event.meta.namespace.clone(), Text::new(event.subject())));
    let mut other_events = Vec::from_iter(cache.events.iter().filter(is_unrelated));
    other_events.sort_by_key(|event| (event.meta.namespace.clone(), event.meta.name.clone()));
    Explanation { tasks: tasks.collect(), jobs, other_pods, other_events }
}

/// The namespace and the UID of the object and of its owners.
fn event_subjects(object: &InputObject) -> Vec<(Text, Text)> {
    match object {
        InputObject::Pod(pod) => {
            let uids = [Text::new(&pod.meta.uid)].into_iter().chain(pod.controller.as_ref().map(|it| it.uid.clone()));
            let node = ("default".into(), Event::node_uid(&pod.node).into());
            uids.map(|uid| (pod.meta.namespace.clone(), uid)).chain([node]).collect()
        }
        InputObject::Job(job) => job.lineage().map(|uid| (job.meta.namespace.clone(), uid)).collect(),
        _ => Vec::new(),
    }
}

fn latest_time_of_job(job: &Job) -> Timestamp {
    let conditions = job.conditions.iter().map(|condition| condition.since);
    [job.meta.created, job.start_time, job.deleted_at].into_iter().chain(conditions).flatten().max().unwrap_or_default()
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
