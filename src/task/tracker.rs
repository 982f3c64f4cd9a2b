//! All tasks of one cluster: follows the cache's deltas and the clock, and says what changed.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::{HashMap, HashMapExt};
use jiff::Timestamp;

use super::{
    Chore, Evidence, Rules, Snapshot,
    advance::{self, FollowUp, Observation, Waits},
    template::Sources,
};
use crate::{
    api::Task,
    cache::{Cache, Delta},
    model::{Event, Node, Pairs, Pod, Service, Uid, time},
};

#[derive(Clone, Debug)]
pub enum Change {
    /// The task reads differently. `ended` if this is the version that brings its verdict.
    Task { snapshot: Arc<Snapshot>, ended: bool },
    /// Only its evidence changed.
    Evidence(Uid),
    /// Its retention is over.
    Expired(Uid),
}

impl Change {
    pub fn uid(&self) -> &Uid {
        match self {
            Self::Task { snapshot, .. } => &snapshot.uid,
            Self::Evidence(uid) | Self::Expired(uid) => uid,
        }
    }
}

pub struct Tracker {
    cluster: String,
    rules: Arc<Rules>,
    waits: Waits,
    entries: HashMap<Uid, Entry>,
    alarms: BTreeSet<(Timestamp, Uid)>,
    /// Tasks whose pod is gone, by when it went.
    retained: BTreeSet<(Timestamp, Uid)>,
    chores: HashMap<Uid, Chore>,
    changes: Vec<Change>,
}

struct Entry {
    snapshot: Arc<Snapshot>,
    /// Boxed, since a task that runs undisturbed has none.
    evidence: Option<Box<Evidence>>,
    alarm: Option<Timestamp>,
}

impl Entry {
    fn evidence(&self) -> Evidence {
        self.evidence.as_deref().cloned().unwrap_or_default()
    }
}

impl Tracker {
    pub fn new(cluster: &str, rules: Arc<Rules>) -> Self {
        Self {
            cluster: cluster.into(),
            rules,
            waits: Waits::ByClock,
            entries: HashMap::new(),
            alarms: BTreeSet::new(),
            retained: BTreeSet::new(),
            chores: HashMap::new(),
            changes: Vec::new(),
        }
    }

    /// For recorded input: a verdict that would wait does so until `finish`.
    pub fn offline(rules: Arc<Rules>) -> Self {
        Self { waits: Waits::Never, ..Self::new("", rules) }
    }

    /// While the pods are not current, no wait ends a task.
    pub fn set_current(&mut self, is_current: bool) {
        self.waits = if is_current { Waits::ByClock } else { Waits::Never };
    }

    /// Gives the verdicts that waited for more recorded input.
    pub fn finish(&mut self, cache: &Cache, now: Timestamp) {
        self.waits = Waits::Now;
        for pod in cache.pods.iter() {
            self.observe(cache, pod, false, now);
        }
    }

    pub fn get(&self, uid: &str) -> Option<&Arc<Snapshot>> {
        self.entries.get(uid).map(|entry| &entry.snapshot)
    }

    pub fn evidence(&self, uid: &str) -> Option<&Evidence> {
        self.entries.get(uid)?.evidence.as_deref()
    }

    pub fn tasks(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.entries.values().map(|entry| &entry.snapshot)
    }

    /// What profiles ask for and has not happened yet.
    pub fn chores(&self) -> &HashMap<Uid, Chore> {
        &self.chores
    }

    /// The changes since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Takes up a stored task. That is no change.
    pub fn restore(&mut self, snapshot: Arc<Snapshot>, evidence: Evidence) {
        self.retained.extend(evidence.gone_at.map(|gone_at| (gone_at, snapshot.uid.clone())));
        let evidence = (evidence != Evidence::default()).then(|| Box::new(evidence));
        self.entries.insert(snapshot.uid.clone(), Entry { snapshot, evidence, alarm: None });
    }

    pub fn on_pod(&mut self, cache: &Cache, delta: &Delta<Pod>, now: Timestamp) {
        match delta {
            Delta::Vanished(pod) => self.vanish(&pod.meta.uid, now),
            _ => self.observe(cache, delta.object(), delta.is_gone(), now),
        }
    }

    pub fn on_node(&mut self, cache: &Cache, delta: &Delta<Node>, now: Timestamp) {
        for pod in cache.pods_on(&delta.object().meta.name) {
            let entry = self.entries.get_mut(&pod.meta.uid);
            if let Some(entry) = entry.filter(|entry| delta.is_gone() && !entry.snapshot.state.is_terminal()) {
                entry.evidence.get_or_insert_default().node_gone_since = Some(now);
            }
            self.observe(cache, pod, false, now);
        }
    }

    pub fn on_event(&mut self, cache: &Cache, delta: &Delta<Event>, now: Timestamp) {
        if let Some(pod) = cache.pods.get(&delta.object().pod_uid) {
            self.observe(cache, pod, false, now);
        }
    }

    pub fn on_service(&mut self, cache: &Cache, delta: &Delta<Service>, now: Timestamp) {
        let service = delta.object();
        if !delta.is_gone() {
            for pod in cache.pods.in_namespace(&service.meta.namespace).filter(|pod| service.selects(pod)) {
                self.observe(cache, pod, false, now);
            }
        }
    }

    /// After a list of `namespace`, or of all, ends the restored tasks whose pods it lacked.
    pub fn vanish_unlisted(&mut self, cache: &Cache, namespace: Option<&str>, unreadable: &[Uid], now: Timestamp) {
        let in_scope =
            |task: &&Arc<Snapshot>| !task.pod_deleted && namespace.is_none_or(|namespace| task.namespace == namespace);
        let is_unlisted = |uid: &Uid| cache.pods.get(uid).is_none() && !unreadable.contains(uid);
        let unlisted: Vec<Uid> =
            self.tasks().filter(in_scope).map(|task| task.uid.clone()).filter(is_unlisted).collect();
        for uid in unlisted {
            self.vanish(&uid, now);
        }
    }

    fn vanish(&mut self, uid: &Uid, now: Timestamp) {
        if let Some(entry) = self.entries.get(uid) {
            let (mut task, mut evidence) = (entry.snapshot.task_without_labels(), entry.evidence());
            advance::vanish(&mut task, &mut evidence, now);
            self.record(uid, &task, entry.snapshot.labels.clone(), evidence, FollowUp::default());
        }
    }

    /// When `tick` next has something to do.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        let expiry = self.retained.first().map(|(gone_at, _)| self.expiry(*gone_at));
        self.alarms.first().map(|(alarm, _)| *alarm).into_iter().chain(expiry).min()
    }

    /// Lets time pass. Call it only while the cache is current.
    pub fn tick(&mut self, cache: &Cache, now: Timestamp) {
        self.set_current(true);
        let due: Vec<_> = self.alarms.iter().take_while(|(alarm, _)| *alarm <= now).cloned().collect();
        for alarm in due {
            self.alarms.remove(&alarm);
            if let Some(pod) = cache.pods.get(&alarm.1) {
                self.observe(cache, pod, false, now);
            }
        }
        while self.retained.first().is_some_and(|(gone_at, _)| self.expiry(*gone_at) <= now)
            && let Some((_, uid)) = self.retained.pop_first()
        {
            self.entries.remove(&uid);
            self.changes.push(Change::Expired(uid));
        }
    }

    /// When the oldest retained task is due to be forgotten.
    fn expiry(&self, gone_at: Timestamp) -> Timestamp {
        if self.retained.len() > self.rules.max_retained { gone_at } else { time::after(gone_at, self.rules.retention) }
    }

    fn observe(&mut self, cache: &Cache, pod: &Pod, is_gone: bool, now: Timestamp) {
        // A task keeps the profile and the key that it was first seen with.
        let (mut task, mut evidence, profile) = match self.entries.get(&pod.meta.uid) {
            Some(entry) => {
                let profile = self.rules.or_plain(self.rules.profile_named(&entry.snapshot.profile));
                (entry.snapshot.task_without_labels(), entry.evidence(), profile)
            }
            None => {
                let Some(profile) = self.rules.profile_for(pod) else { return };
                let task = Task {
                    uid: pod.meta.uid.to_string(),
                    cluster: self.cluster.clone(),
                    namespace: pod.meta.namespace.to_string(),
                    pod_name: pod.meta.name.to_string(),
                    key: profile.key(&self.cluster, pod),
                    profile: profile.name.clone(),
                    ..Task::default()
                };
                (task, Evidence::default(), profile)
            }
        };
        let (node, service) = (cache.node(&pod.node).map(Arc::as_ref), cache.service_of(pod).map(Arc::as_ref));
        let seen = Observation {
            sources: Sources { cluster: &self.cluster, pod, node, service },
            events: cache.events_of(&pod.meta.uid).collect(),
            is_gone,
            now,
            waits: self.waits,
        };
        let follow_up = advance::advance(&mut task, &mut evidence, &seen, profile, &self.rules);
        self.record(&pod.meta.uid, &task, pod.meta.labels.clone(), evidence, follow_up);
    }

    fn record(&mut self, uid: &Uid, task: &Task, labels: Pairs, evidence: Evidence, follow_up: FollowUp) {
        let old = self.entries.remove(uid);
        if let Some(old) = &old {
            old.alarm.map(|alarm| self.alarms.remove(&(alarm, uid.clone())));
            old.evidence
                .as_ref()
                .and_then(|it| it.gone_at)
                .map(|gone_at| self.retained.remove(&(gone_at, uid.clone())));
        }
        let alarm = follow_up.alarm.filter(|_| evidence.gone_at.is_none());
        self.alarms.extend(alarm.map(|alarm| (alarm, uid.clone())));
        self.retained.extend(evidence.gone_at.map(|gone_at| (gone_at, uid.clone())));
        match follow_up.chore {
            Some(chore) => self.chores.insert(uid.clone(), chore),
            None => self.chores.remove(uid),
        };

        let evidence = (evidence != Evidence::default()).then(|| Box::new(evidence));
        let snapshot = Snapshot::new(uid.clone(), task, labels);
        let snapshot = match old {
            Some(old) if *old.snapshot == snapshot => {
                self.changes.extend((old.evidence != evidence).then(|| Change::Evidence(uid.clone())));
                old.snapshot
            }
            old => {
                let ended = snapshot.state.is_terminal() && old.is_none_or(|old| !old.snapshot.state.is_terminal());
                let snapshot = Arc::new(snapshot);
                self.changes.push(Change::Task { snapshot: snapshot.clone(), ended });
                snapshot
            }
        };
        self.entries.insert(uid.clone(), Entry { snapshot, evidence, alarm });
    }
}
