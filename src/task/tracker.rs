//! All tasks of one cluster: follows the cache's deltas and the clock, and says what changed.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::{HashMap, HashMapExt, HashSet};
use jiff::Timestamp;

use super::{
    DueDeletion, Evidence, Profile, Rules, Snapshot, advance,
    observation::Observation,
    retained::Retained,
    template::Sources,
    timers::{CurrentWatches, Timers, WakeUp},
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
    current: CurrentWatches,
    input_has_ended: bool,
    entries: HashMap<Uid, Entry>,
    /// The last versions of pods that are gone, while their verdict waits for an Event.
    gone_pods: HashMap<Uid, Arc<Pod>>,
    alarms: BTreeSet<(Timestamp, Uid)>,
    /// Tasks with a deadline that has passed, and that waits for a watch to be current again.
    awaiting_watches: HashSet<Uid>,
    retained: Retained,
    due_deletions: HashMap<Uid, DueDeletion>,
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

    fn gone_at(&self) -> Option<Timestamp> {
        self.evidence.as_ref()?.gone_at
    }
}

fn boxed_unless_empty(evidence: Evidence) -> Option<Box<Evidence>> {
    (evidence != Evidence::default()).then(|| Box::new(evidence))
}

impl Tracker {
    pub fn new(cluster: &str, rules: Arc<Rules>) -> Self {
        Self {
            cluster: cluster.into(),
            rules,
            current: CurrentWatches::ALL,
            input_has_ended: false,
            entries: HashMap::new(),
            gone_pods: HashMap::new(),
            alarms: BTreeSet::new(),
            awaiting_watches: HashSet::default(),
            retained: Retained::default(),
            due_deletions: HashMap::new(),
            changes: Vec::new(),
        }
    }

    #[doc(hidden)]
    pub fn offline(rules: Arc<Rules>) -> Self {
        Self { current: CurrentWatches { pods: false, ..CurrentWatches::ALL }, ..Self::new("", rules) }
    }

    /// Says whether the watch on pods is current. While it is not, no timer ends a task.
    pub fn set_current(&mut self, is_current: bool) {
        self.current.pods = is_current;
    }

    /// Says which watches are current. A timer that reads one that is not waits for it.
    pub fn set_current_watches(&mut self, current: CurrentWatches) {
        if current == self.current {
            return;
        }
        self.current = current;
        for uid in std::mem::take(&mut self.awaiting_watches) {
            self.set_alarm(&uid, Some(Timestamp::MIN));
        }
    }

    /// Gives the verdicts that waited for more recorded input.
    pub fn finish(&mut self, cache: &Cache, now: Timestamp) {
        self.current = CurrentWatches::ALL;
        self.input_has_ended = true;
        for uid in Vec::from_iter(self.entries.keys().cloned()) {
            self.observe_again(cache, &uid, now);
        }
    }

    pub fn cluster(&self) -> &str {
        &self.cluster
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

    /// The deletions that profiles ask for, and that have not happened yet.
    pub fn due_deletions(&self) -> &HashMap<Uid, DueDeletion> {
        &self.due_deletions
    }

    #[doc(hidden)]
    pub fn chores(&self) -> &HashMap<Uid, DueDeletion> {
        self.due_deletions()
    }

    /// The changes since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Takes up a stored task. That is no change.
    pub fn restore(&mut self, snapshot: Arc<Snapshot>, evidence: Evidence) {
        let snapshot = self.rules.in_current_profile(snapshot.in_cluster(&self.cluster));
        let uid = snapshot.uid.clone();
        self.insert(uid, Entry { snapshot, evidence: boxed_unless_empty(evidence), alarm: None });
    }

    /// Gives a task the verdict that another replica has committed, in place of any of its own.
    pub fn adopt(&mut self, cache: &Cache, theirs: &Snapshot, their_evidence: &Evidence, now: Timestamp) {
        let uid = &theirs.uid;
        let ours = self.entries.get(uid);
        let has_pod = cache.pods.get(uid).is_some();
        let has_news = match ours {
            None => their_evidence.gone_at.is_none_or(|gone_at| now < time::after(gone_at, self.rules.retention.age)),
            // Of a pod that it sees or saw go, this replica knows as much.
            Some(ours) if has_pod || ours.snapshot.pod_deleted => !ours.snapshot.has_verdict_of(theirs),
            Some(_) => true,
        };
        if !has_news {
            return;
        }

        let mut evidence = Evidence::default();
        evidence.decided_at = their_evidence.decided_at;
        let mut base = theirs;
        if let (Some(ours), true) = (ours, has_pod) {
            base = &ours.snapshot;
        } else if self.gone_pods.contains_key(uid) {
            evidence.gone_at = Some(now);
        } else {
            evidence.gone_at = ours.and_then(Entry::gone_at).or(their_evidence.gone_at);
        }
        let mut task = base.with_verdict_of(theirs);
        task.cluster = self.cluster.clone();
        task.pod_deleted = evidence.gone_at.is_some();
        self.record(uid, &task, base.labels.clone(), evidence);
        self.observe_again(cache, uid, now);
    }

    pub fn on_pod(&mut self, cache: &Cache, delta: &Delta<Pod>, now: Timestamp) {
        let pod = delta.object();
        let is_over = self.evidence(&pod.meta.uid).is_some_and(|evidence| evidence.over_since.is_some());
        match delta {
            Delta::Vanished(_) if !is_over => self.vanish(cache, &pod.meta.uid, now),
            // Of work that was seen to be over, the last version has all that matters.
            _ => self.observe(cache, pod, delta.is_gone(), now),
        }
    }

    pub fn on_node(&mut self, cache: &Cache, delta: &Delta<Node>, now: Timestamp) {
        for pod in cache.pods_on(&delta.object().meta.name) {
            if delta.is_gone()
                && let Some(entry) = self.entries.get_mut(&pod.meta.uid)
                && !entry.snapshot.state.is_terminal()
            {
                entry.evidence.get_or_insert_default().node_gone_since = Some(now);
            }
            self.observe(cache, pod, false, now);
        }
    }

    pub fn on_event(&mut self, cache: &Cache, delta: &Delta<Event>, now: Timestamp) {
        let event = delta.object();
        // No Event changes a task that has its verdict.
        let concerns = |task: &Arc<Snapshot>| task.namespace == event.meta.namespace && !task.state.is_terminal();
        if self.get(&event.pod_uid).is_some_and(concerns) {
            self.observe_again(cache, &event.pod_uid, now);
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
        let is_unlisted = |task: &&Arc<Snapshot>| {
            let is_in_scope = !task.pod_deleted && namespace.is_none_or(|namespace| task.namespace == namespace);
            let is_accounted_for = cache.pods.get(&task.uid).is_some()
                || self.gone_pods.contains_key(&task.uid)
                || unreadable.contains(&task.uid);
            is_in_scope && !is_accounted_for
        };
        for uid in Vec::from_iter(self.tasks().filter(is_unlisted).map(|task| task.uid.clone())) {
            self.vanish(cache, &uid, now);
        }
    }

    /// When `tick` next has something to do.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        let expiry = self.retained.next_expiry(self.rules.retention);
        self.alarms.first().map(|(alarm, _)| *alarm).into_iter().chain(expiry).min()
    }

    /// Lets time pass. Call it only while the watch on pods is current.
    pub fn tick(&mut self, cache: &Cache, now: Timestamp) {
        self.set_current(true);
        let due = self.alarms.iter().take_while(|(alarm, _)| *alarm <= now).map(|(_, uid)| uid.clone());
        for uid in Vec::from_iter(due) {
            self.set_alarm(&uid, None);
            self.observe_again(cache, &uid, now);
        }
        self.expire(now);
    }

    /// Forgets the tasks whose retention is over.
    pub fn expire(&mut self, now: Timestamp) {
        while let Some(uid) = self.retained.next_expired(self.rules.retention, now).cloned() {
            self.remove(&uid);
            self.changes.push(Change::Expired(uid));
        }
    }

    fn vanish(&mut self, cache: &Cache, uid: &Uid, now: Timestamp) {
        let Some(entry) = self.entries.get(uid) else { return };
        let mut task = entry.snapshot.task_without_labels();
        let mut evidence = entry.evidence();
        let events = Vec::from_iter(cache.events_of(&entry.snapshot.namespace, uid));
        advance::vanish(&mut task, &mut evidence, &events, now);
        self.record(uid, &task, entry.snapshot.labels.clone(), evidence);
    }

    /// Looks at the last known version of the task's pod, since something around it has changed.
    fn observe_again(&mut self, cache: &Cache, uid: &Uid, now: Timestamp) {
        if let Some(pod) = cache.pods.get(uid) {
            self.observe(cache, pod, false, now);
        } else if let Some(pod) = self.gone_pods.get(uid).cloned() {
            self.observe(cache, &pod, true, now);
        }
    }

    fn observe(&mut self, cache: &Cache, pod: &Arc<Pod>, is_gone: bool, now: Timestamp) {
        let uid = &pod.meta.uid;
        let rules = self.rules.clone();
        let (mut task, mut evidence, profile) = match self.entries.get(uid) {
            // A task keeps the key that it was first seen with, and its profile for as long as that is configured.
            Some(entry) => {
                let mut task = entry.snapshot.task_without_labels();
                let profile = rules.profile_of_task(&task.profile, pod);
                if let Some(profile) = profile {
                    task.profile.clone_from(&profile.name);
                }
                (task, entry.evidence(), rules.or_plain(profile))
            }
            None => {
                let Some(profile) = rules.profile_for(pod) else { return };
                (self.new_task(pod, profile), Evidence::default(), profile)
            }
        };
        let node = cache.node(&pod.node).map(Arc::as_ref);
        let service = cache.service_of(pod).map(Arc::as_ref);
        let seen = Observation {
            sources: Sources { cluster: &self.cluster, pod, node, service },
            events: cache.events_of(&pod.meta.namespace, uid).collect(),
            is_gone,
            now,
            rules: &rules,
            profile,
            roles: rules.roles(pod, Some(profile)),
        };
        let mut timers = Timers::new(now, self.current, self.input_has_ended);
        let deletion = advance::advance(&mut task, &mut evidence, &seen, &mut timers);

        self.record(uid, &task, pod.meta.labels.clone(), evidence);
        if !task.pod_deleted {
            self.schedule(uid, timers.finish(), deletion);
            if is_gone {
                self.gone_pods.insert(uid.clone(), pod.clone());
            }
        }
    }

    fn new_task(&self, pod: &Pod, profile: &Profile) -> Task {
        Task {
            uid: pod.meta.uid.to_string(),
            cluster: self.cluster.clone(),
            namespace: pod.meta.namespace.to_string(),
            pod_name: pod.meta.name.to_string(),
            key: profile.key(&self.cluster, pod),
            profile: profile.name.clone(),
            ..Task::default()
        }
    }

    /// Replaces the task's entry, and notes what changed. Whatever was scheduled for it is dropped.
    fn record(&mut self, uid: &Uid, task: &Task, labels: Pairs, evidence: Evidence) {
        let old = self.remove(uid);
        let evidence = boxed_unless_empty(evidence);
        let snapshot = self.rules.in_current_profile(Arc::new(Snapshot::new(uid.clone(), task, labels)));
        let snapshot = match old {
            Some(old) if old.snapshot == snapshot => {
                if old.evidence != evidence {
                    self.changes.push(Change::Evidence(uid.clone()));
                }
                old.snapshot
            }
            old => {
                let ended = snapshot.state.is_terminal() && old.is_none_or(|old| !old.snapshot.state.is_terminal());
                self.changes.push(Change::Task { snapshot: snapshot.clone(), ended });
                snapshot
            }
        };
        self.insert(uid.clone(), Entry { snapshot, evidence, alarm: None });
    }

    fn schedule(&mut self, uid: &Uid, wake_up: WakeUp, deletion: Option<DueDeletion>) {
        self.set_alarm(uid, wake_up.at);
        if wake_up.when_watches_recover {
            self.awaiting_watches.insert(uid.clone());
        }
        if let Some(deletion) = deletion {
            self.due_deletions.insert(uid.clone(), deletion);
        }
    }

    fn set_alarm(&mut self, uid: &Uid, alarm: Option<Timestamp>) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        if let Some(old) = std::mem::replace(&mut entry.alarm, alarm) {
            self.alarms.remove(&(old, uid.clone()));
        }
        if let Some(alarm) = alarm {
            self.alarms.insert((alarm, uid.clone()));
        }
    }

    fn insert(&mut self, uid: Uid, entry: Entry) {
        if let Some(gone_at) = entry.gone_at() {
            self.retained.insert(&entry.snapshot, gone_at);
        }
        self.entries.insert(uid, entry);
    }

    /// Takes the task out of every index.
    fn remove(&mut self, uid: &Uid) -> Option<Entry> {
        let entry = self.entries.remove(uid)?;
        if let Some(alarm) = entry.alarm {
            self.alarms.remove(&(alarm, uid.clone()));
        }
        if let Some(gone_at) = entry.gone_at() {
            self.retained.remove(&entry.snapshot, gone_at);
        }
        self.awaiting_watches.remove(uid);
        self.due_deletions.remove(uid);
        self.gone_pods.remove(uid);
        Some(entry)
    }
}
