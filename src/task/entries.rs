//! The bookkeeping that tasks and Jobs share: the latest version of each, its alarm, its retention, and what changed.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::{Evidence, Retention, Snapshot, WakeUp, retained::Retained};
use crate::model::{Uid, time};

#[derive(Clone, Debug)]
pub enum Change {
    /// The task or Job reads differently. `ended` if this is the version that brings its verdict.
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

pub struct Entries {
    retention: Retention,
    entries: HashMap<Uid, Entry>,
    alarms: BTreeSet<(Timestamp, Uid)>,
    /// Those with a deadline that has passed, and that waits for a watch to be current again.
    awaiting_watches: HashSet<Uid>,
    retained: Retained,
    changes: Vec<Change>,
}

struct Entry {
    snapshot: Arc<Snapshot>,
    /// Boxed, since a task that runs undisturbed has none.
    evidence: Option<Box<Evidence>>,
    alarm: Option<Timestamp>,
}

impl Entry {
    fn gone_at(&self) -> Option<Timestamp> {
        self.evidence.as_ref()?.gone_at
    }
}

fn boxed_unless_empty(evidence: Evidence) -> Option<Box<Evidence>> {
    (evidence != Evidence::default()).then(|| Box::new(evidence))
}

impl Entries {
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

    pub fn evidence(&self, uid: &str) -> Option<&Evidence> {
        self.entries.get(uid)?.evidence.as_deref()
    }

    /// The evidence of an unfinished entry, for a note that the next look at it will read.
    pub fn evidence_to_amend(&mut self, uid: &str) -> Option<&mut Evidence> {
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
    pub fn restore(&mut self, snapshot: Arc<Snapshot>, evidence: Evidence) {
        self.insert(Entry { snapshot, evidence: boxed_unless_empty(evidence), alarm: None });
    }

    /// Replaces an entry, notes what changed, and returns the version before. Its alarm is dropped.
    pub fn record(&mut self, snapshot: Arc<Snapshot>, evidence: Evidence) -> Option<Arc<Snapshot>> {
        let old = self.remove(&snapshot.uid);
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
                self.changes.push(Change::Task { snapshot: snapshot.clone(), ended });
                snapshot
            }
        };
        self.insert(Entry { snapshot, evidence, alarm: None });
        old.map(|old| old.snapshot)
    }

    /// Whether a verdict that another replica has committed says anything new. `exists` if the cache has its object.
    pub fn is_news(&self, theirs: &Snapshot, their_evidence: &Evidence, exists: bool, now: Timestamp) -> bool {
        match self.get(&theirs.uid) {
            None => their_evidence.gone_at.is_none_or(|gone_at| now < time::after(gone_at, self.retention.age)),
            // Of an object that it sees or saw go, this replica knows as much.
            Some(ours) if exists || ours.is_deleted => !ours.has_verdict_of(theirs),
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

    fn insert(&mut self, entry: Entry) {
        if let Some(gone_at) = entry.gone_at() {
            self.retained.insert(&entry.snapshot, gone_at);
        }
        self.entries.insert(entry.snapshot.uid.clone(), entry);
    }

    /// Takes the entry out of every index.
    fn remove(&mut self, uid: &Uid) -> Option<Entry> {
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
