//! The latest version of each task or of each Job, with its alarm and its retention, and what changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use jiff::{SignedDuration, Timestamp};

use super::{Snapshot, timers::WakeUp};
use crate::model::{Text, Uid, time};

#[derive(Clone, Debug)]
pub enum Change {
    /// The task or Job reads differently. `ended` if this is the version that brings its verdict.
    Updated { snapshot: Arc<Snapshot>, ended: bool },
    /// Only its evidence changed.
    Evidence(Uid),
    /// Its retention is over.
    Expired(Uid),
}

impl Change {
    pub fn uid(&self) -> &Uid {
        match self {
            Self::Updated { snapshot, .. } => &snapshot.uid,
            Self::Evidence(uid) | Self::Expired(uid) => uid,
        }
    }
}

/// What a tracker knows of a task or a Job besides its snapshot.
pub trait KeptEvidence: Default + PartialEq {
    /// When podherd saw the pod or the Job go, from which the retention counts.
    fn gone_at(&self) -> Option<Timestamp>;

    /// The times that were read from podherd's own clock, and not from the cluster. Its waits count from these.
    fn own_times(&mut self) -> impl Iterator<Item = &mut Timestamp>;

    /// Takes back the times that lie after `now`. They were stored before the clock was set back, or by a replica
    /// whose clock is ahead.
    fn not_after(mut self, now: Timestamp) -> Self {
        self.own_times().for_each(|time| *time = now.min(*time));
        self
    }
}

pub struct Entries<E> {
    retention: Retention,
    entries: HashMap<Uid, Tracked<E>>,
    alarms: BTreeSet<(Timestamp, Uid)>,
    /// Those with a deadline that has passed, and that waits for a watch to be current again.
    awaiting_watches: HashSet<Uid>,
    retained: Retained,
    changes: Vec<Change>,
}

struct Tracked<E> {
    snapshot: Arc<Snapshot>,
    /// Boxed, since work that runs undisturbed has none.
    evidence: Option<Box<E>>,
    alarm: Option<Timestamp>,
}

impl<E: KeptEvidence> Tracked<E> {
    fn gone_at(&self) -> Option<Timestamp> {
        self.evidence.as_ref()?.gone_at()
    }
}

fn boxed_unless_empty<E: KeptEvidence>(evidence: E) -> Option<Box<E>> {
    (evidence != E::default()).then(|| Box::new(evidence))
}

impl<E: KeptEvidence> Entries<E> {
    pub fn new(retention: Retention) -> Self {
        Self {
            retention,
            entries: HashMap::default(),
            alarms: BTreeSet::new(),
            awaiting_watches: HashSet::default(),
            retained: Retained::default(),
            changes: Vec::new(),
        }
    }

    pub fn get(&self, uid: &str) -> Option<&Arc<Snapshot>> {
        self.entries.get(uid).map(|entry| &entry.snapshot)
    }

    pub fn evidence(&self, uid: &str) -> Option<&E> {
        self.entries.get(uid)?.evidence.as_deref()
    }

    /// The evidence of an unfinished entry, for a note that the next look at it will read.
    pub fn evidence_to_amend(&mut self, uid: &str) -> Option<&mut E> {
        let entry = self.entries.get_mut(uid).filter(|entry| !entry.snapshot.state.is_terminal())?;
        Some(entry.evidence.get_or_insert_default())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.entries.values().map(|entry| &entry.snapshot)
    }

    /// The changes since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Takes up a stored entry. That is no change.
    pub fn restore(&mut self, snapshot: Arc<Snapshot>, evidence: E) {
        let snapshot = snapshot.with_gone_at(evidence.gone_at());
        self.insert(Tracked { snapshot, evidence: boxed_unless_empty(evidence), alarm: None });
    }

    /// Replaces an entry, notes what changed, and returns the version before. Its alarm is dropped.
    pub fn record(&mut self, snapshot: Arc<Snapshot>, evidence: E) -> Option<Arc<Snapshot>> {
        let old = self.remove(&snapshot.uid);
        let snapshot = snapshot.with_gone_at(evidence.gone_at());
        let evidence = boxed_unless_empty(evidence);
        let snapshot = match &old {
            Some(old) if old.snapshot == snapshot => {
                if old.evidence != evidence {
                    self.changes.push(Change::Evidence(snapshot.uid.clone()));
                }
                old.snapshot.clone()
            }
            old => {
                let had_ended = old.as_ref().is_some_and(|old| old.snapshot.state.is_terminal());
                let ended = snapshot.state.is_terminal() && !had_ended;
                self.changes.push(Change::Updated { snapshot: snapshot.clone(), ended });
                snapshot
            }
        };
        self.insert(Tracked { snapshot, evidence, alarm: None });
        old.map(|old| old.snapshot)
    }

    /// Whether a verdict that another replica has committed says anything new. `exists` if the cache has its object.
    pub fn is_news(&self, theirs: &Snapshot, their_evidence: &E, exists: bool, now: Timestamp) -> bool {
        match self.get(&theirs.uid) {
            None => their_evidence.gone_at().is_none_or(|gone_at| now < time::after(gone_at, self.retention.age)),
            // This replica has its own view of whether the object is gone, so only the verdict can be news.
            Some(ours) if exists || ours.is_deleted => !ours.has_verdict_of(theirs),
            // The other replica may have seen the deletion that this one has yet to see.
            Some(_) => true,
        }
    }

    pub fn schedule(&mut self, uid: &Uid, wake_up: WakeUp) {
        self.set_alarm(uid, wake_up.at);
        if wake_up.when_watches_recover {
            self.awaiting_watches.insert(uid.clone());
        }
    }

    /// Makes the entries that wait for a watch due.
    pub fn watches_changed(&mut self) {
        for uid in std::mem::take(&mut self.awaiting_watches) {
            self.set_alarm(&uid, Some(Timestamp::MIN));
        }
    }

    /// Keeps every wait as long as it was, after the clock has jumped by `step`.
    pub fn follow_clock(&mut self, step: SignedDuration) {
        for uid in Vec::from_iter(self.entries.keys().cloned()) {
            let Some(mut entry) = self.remove(&uid) else { continue };
            if let Some(evidence) = &mut entry.evidence {
                evidence.own_times().for_each(|time| *time = time::shifted(*time, step));
            }
            // Some deadlines count from the cluster's timestamps and don't move, so all are worked out anew.
            let alarm = entry.gone_at().is_none().then_some(Timestamp::MIN);
            self.insert(Tracked { alarm: None, ..entry });
            self.set_alarm(&uid, alarm);
        }
    }

    /// When `take_due` or `expire` next has something to do.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        let expiry = self.retained.next_expiry(self.retention);
        self.alarms.first().map(|(alarm, _)| *alarm).into_iter().chain(expiry).min()
    }

    /// The entries whose alarm is due. Their alarms are cleared.
    pub fn take_due(&mut self, now: Timestamp) -> Vec<Uid> {
        let due = Vec::from_iter(self.alarms.iter().take_while(|(alarm, _)| *alarm <= now).map(|(_, uid)| uid.clone()));
        for uid in &due {
            self.set_alarm(uid, None);
        }
        due
    }

    /// Forgets the entries whose retention is over, and returns them.
    pub fn expire(&mut self, now: Timestamp) -> Vec<Arc<Snapshot>> {
        let mut expired = Vec::new();
        while let Some(uid) = self.retained.next_expired(self.retention, now).cloned() {
            expired.extend(self.remove(&uid).map(|entry| entry.snapshot));
            self.changes.push(Change::Expired(uid));
        }
        expired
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

    fn insert(&mut self, entry: Tracked<E>) {
        if let Some(gone_at) = entry.gone_at() {
            self.retained.insert(&entry.snapshot, gone_at);
        }
        self.entries.insert(entry.snapshot.uid.clone(), entry);
    }

    /// Takes the entry out of every index.
    fn remove(&mut self, uid: &Uid) -> Option<Tracked<E>> {
        let entry = self.entries.remove(uid)?;
        if let Some(alarm) = entry.alarm {
            self.alarms.remove(&(alarm, uid.clone()));
        }
        if let Some(gone_at) = entry.gone_at() {
            self.retained.remove(&entry.snapshot, gone_at);
        }
        self.awaiting_watches.remove(uid);
        Some(entry)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Counted from when the pod or the Job went.
    pub age: Duration,
    pub max_count: usize,
    pub max_bytes: usize,
}

/// The entries whose pod or Job is gone, and which of them to forget next.
#[derive(Default)]
struct Retained {
    by_age: BTreeSet<(Timestamp, Uid)>,
    namespaces: BTreeMap<Text, RetainedShare>,
    bytes: usize,
}

/// What one namespace has retained.
#[derive(Default)]
struct RetainedShare {
    by_age: BTreeSet<(Timestamp, Uid)>,
    bytes: usize,
}

impl Retained {
    fn insert(&mut self, snapshot: &Snapshot, gone_at: Timestamp) {
        let share = self.namespaces.entry(snapshot.namespace.clone()).or_default();
        share.by_age.insert((gone_at, snapshot.uid.clone()));
        share.bytes += snapshot.encoded_len();
        self.by_age.insert((gone_at, snapshot.uid.clone()));
        self.bytes += snapshot.encoded_len();
    }

    /// Takes the same arguments as `insert` did.
    fn remove(&mut self, snapshot: &Snapshot, gone_at: Timestamp) {
        let key = (gone_at, snapshot.uid.clone());
        if !self.by_age.remove(&key) {
            return;
        }
        self.bytes -= snapshot.encoded_len();
        if let Some(share) = self.namespaces.get_mut(&snapshot.namespace) {
            share.by_age.remove(&key);
            share.bytes -= snapshot.encoded_len();
            if share.by_age.is_empty() {
                self.namespaces.remove(&snapshot.namespace);
            }
        }
    }

    /// When `next_expired` next gives a snapshot.
    fn next_expiry(&self, limits: Retention) -> Option<Timestamp> {
        let (gone_at, _) = self.by_age.first()?;
        if self.bytes > limits.max_bytes || self.by_age.len() > limits.max_count {
            return Some(Timestamp::MIN);
        }
        Some(time::after(*gone_at, limits.age))
    }

    /// An entry that is too old. Or else, past a limit, the oldest of the namespace that has most.
    fn next_expired(&self, limits: Retention, now: Timestamp) -> Option<&Uid> {
        let (gone_at, oldest) = self.by_age.first()?;
        if time::after(*gone_at, limits.age) <= now {
            return Some(oldest);
        }
        // Of namespaces that have equally much, the one with the oldest entry gives way.
        let age = |share: &RetainedShare| std::cmp::Reverse(share.by_age.first().map(|(gone_at, _)| *gone_at));
        let largest = if self.bytes > limits.max_bytes {
            self.namespaces.values().max_by_key(|share| (share.bytes, age(share)))
        } else if self.by_age.len() > limits.max_count {
            self.namespaces.values().max_by_key(|share| (share.by_age.len(), age(share)))
        } else {
            None
        };
        largest?.by_age.first().map(|(_, uid)| uid)
    }
}
