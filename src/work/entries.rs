//! The latest version of each task or of each Job, with its alarm and its retention, and what changed.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use foldhash::{HashMap, HashSet};
use jiff::{SignedDuration, Timestamp};

use super::{
    Snapshot,
    retained::{Retained, Retention},
    timers::WakeUp,
};
use crate::model::{Compressor, Uid, time};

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
pub trait KeptEvidence: Clone + Default + PartialEq {
    /// The evidence that has nothing but these.
    fn of_times(times: EndTimes) -> Self;

    /// When the verdict was given.
    fn decided_at(&self) -> Option<Timestamp>;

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

/// All the evidence that is left of most tasks and Jobs once they are gone.
#[derive(Clone, Copy, PartialEq)]
pub struct EndTimes {
    pub decided_at: Timestamp,
    pub gone_at: Timestamp,
}

pub struct Entries<E> {
    retention: Retention,
    entries: HashMap<Uid, Tracked<E>>,
    alarms: BTreeSet<(Timestamp, Uid)>,
    alarm_times: HashMap<Uid, Timestamp>,
    /// Those with a deadline that has passed, and that waits for a watch to be current again.
    awaiting_watches: HashSet<Uid>,
    retained: Retained,
    compressor: Compressor,
    changes: Vec<Change>,
}

struct Tracked<E> {
    snapshot: Arc<Snapshot>,
    evidence: Kept<E>,
}

/// Evidence, in as little room as it needs.
#[derive(PartialEq)]
enum Kept<E> {
    /// Work that runs undisturbed has none.
    Nothing,
    Times(Box<EndTimes>),
    Whole(Box<E>),
}

impl<E: KeptEvidence> Kept<E> {
    fn new(evidence: E) -> Self {
        let times = evidence.decided_at().zip(evidence.gone_at());
        match times.map(|(decided_at, gone_at)| EndTimes { decided_at, gone_at }) {
            Some(times) if evidence == E::of_times(times) => Self::Times(times.into()),
            _ if evidence == E::default() => Self::Nothing,
            _ => Self::Whole(evidence.into()),
        }
    }

    fn get(&self) -> Option<Cow<'_, E>> {
        match self {
            Self::Nothing => None,
            Self::Times(times) => Some(Cow::Owned(E::of_times(**times))),
            Self::Whole(evidence) => Some(Cow::Borrowed(evidence)),
        }
    }

    fn gone_at(&self) -> Option<Timestamp> {
        self.get()?.gone_at()
    }
}

impl<E: KeptEvidence> Entries<E> {
    pub fn new(retention: Retention) -> Self {
        Self {
            retention,
            entries: HashMap::default(),
            alarms: BTreeSet::new(),
            alarm_times: HashMap::default(),
            awaiting_watches: HashSet::default(),
            retained: Retained::default(),
            compressor: Compressor::default(),
            changes: Vec::new(),
        }
    }

    pub fn get(&self, uid: &str) -> Option<&Arc<Snapshot>> {
        self.entries.get(uid).map(|entry| &entry.snapshot)
    }

    pub fn evidence(&self, uid: &str) -> Option<Cow<'_, E>> {
        self.entries.get(uid)?.evidence.get()
    }

    /// A copy to work on. It is empty where there is none.
    pub fn evidence_or_default(&self, uid: &str) -> E {
        self.evidence(uid).unwrap_or_default().into_owned()
    }

    /// The evidence of an unfinished entry, for a note that the next look at it will read.
    pub fn evidence_to_amend(&mut self, uid: &str) -> Option<&mut E> {
        let entry = self.entries.get_mut(uid).filter(|entry| !entry.snapshot.state.is_terminal())?;
        if let Kept::Nothing = entry.evidence {
            entry.evidence = Kept::Whole(Box::default());
        }
        match &mut entry.evidence {
            Kept::Whole(evidence) => Some(evidence),
            Kept::Nothing | Kept::Times(_) => None,
        }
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
        let snapshot = self.as_kept(snapshot, &evidence);
        self.insert(Tracked { snapshot, evidence: Kept::new(evidence) });
    }

    /// Replaces an entry, notes what changed, and returns the version before. Its alarm is dropped.
    pub fn record(&mut self, snapshot: Arc<Snapshot>, evidence: E) -> Option<Arc<Snapshot>> {
        let old = self.remove(&snapshot.uid);
        let snapshot = self.as_kept(snapshot, &evidence);
        let evidence = Kept::new(evidence);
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
        self.insert(Tracked { snapshot, evidence });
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
            let mut evidence = self.evidence_or_default(&uid);
            let Some(Tracked { snapshot, .. }) = self.remove(&uid) else { continue };
            evidence.own_times().for_each(|time| *time = time::shifted(*time, step));
            // Some deadlines count from the cluster's timestamps and don't move, so all are worked out anew.
            let alarm = evidence.gone_at().is_none().then_some(Timestamp::MIN);
            self.insert(Tracked { snapshot, evidence: Kept::new(evidence) });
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

    /// What is gone changes no more and is seldom read, so it is compressed.
    fn as_kept(&mut self, snapshot: Arc<Snapshot>, evidence: &E) -> Arc<Snapshot> {
        let snapshot = snapshot.with_gone_at(evidence.gone_at());
        if snapshot.gone_at.is_some() { snapshot.compressed(&mut self.compressor) } else { snapshot }
    }

    fn set_alarm(&mut self, uid: &Uid, alarm: Option<Timestamp>) {
        if let Some(old) = self.alarm_times.remove(uid) {
            self.alarms.remove(&(old, uid.clone()));
        }
        if let Some(alarm) = alarm.filter(|_| self.entries.contains_key(uid)) {
            self.alarm_times.insert(uid.clone(), alarm);
            self.alarms.insert((alarm, uid.clone()));
        }
    }

    fn insert(&mut self, entry: Tracked<E>) {
        if let Some(gone_at) = entry.evidence.gone_at() {
            self.retained.insert(&entry.snapshot, gone_at);
        }
        self.entries.insert(entry.snapshot.uid.clone(), entry);
    }

    /// Takes the entry out of every index.
    fn remove(&mut self, uid: &Uid) -> Option<Tracked<E>> {
        let entry = self.entries.remove(uid)?;
        self.set_alarm(uid, None);
        if let Some(gone_at) = entry.evidence.gone_at() {
            self.retained.remove(&entry.snapshot, gone_at);
        }
        self.awaiting_watches.remove(uid);
        Some(entry)
    }
}
