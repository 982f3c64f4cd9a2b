//! The engine's dealings with its store.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    Batch, Effect, Engine, Sharing,
    journal::{Journal, Noted},
};
use crate::{
    job::Surroundings,
    model::Pod,
    task::{Change, Evidence, Kind, Snapshot},
};

/// A task or a Job that was read from the store.
pub type StoredTask = (Arc<Snapshot>, Evidence);

impl Engine {
    /// Takes up a store's tasks. From now on a verdict is published only once it is stored.
    pub fn restore(&mut self, tasks: impl IntoIterator<Item = StoredTask>, sharing: Sharing) -> Vec<Effect> {
        self.journal = Some(Journal::new(sharing));
        for (snapshot, evidence) in tasks {
            let (kind, uid) = (snapshot.kind, snapshot.uid.clone());
            match kind {
                Kind::Task => self.tracker.restore(snapshot, evidence),
                Kind::Job => self.jobs.restore(snapshot.in_cluster(self.tracker.cluster()), evidence),
            }
            if let Some(snapshot) = self.entries(kind).get(&uid).cloned() {
                self.effects.push(Effect::Publish(Change::Task { snapshot, ended: false }));
            }
        }
        self.take_effects()
    }

    /// What the store has to write next, if anything. Call `batch_stored` before taking another.
    pub fn take_batch(&mut self, now: Timestamp) -> Option<Batch> {
        self.journal.as_mut()?.take_batch(now)
    }

    /// Says that the last batch is stored, which publishes its verdicts.
    /// `winners` are the tasks for which the store already had another verdict.
    pub fn batch_stored(&mut self, winners: Vec<StoredTask>, now: Timestamp) -> Vec<Effect> {
        for (winner, evidence) in winners {
            self.adopt_one(winner, &evidence, now);
        }
        for verdict in self.journal.as_mut().map(Journal::batch_stored).unwrap_or_default() {
            self.publish_verdict(verdict.snapshot, verdict.is_expired);
        }
        self.sync_if_complete(now);
        self.take_effects()
    }

    /// Takes verdicts that other replicas have committed.
    pub fn adopt(&mut self, tasks: Vec<StoredTask>, now: Timestamp) -> Vec<Effect> {
        for (theirs, evidence) in tasks {
            self.adopt_one(theirs, &evidence, now);
        }
        // No tick comes while the pods are not current, and these keep coming.
        self.tracker.expire(now);
        self.jobs.expire(now);
        self.route_changes(now);
        self.sync_if_complete(now);
        self.take_effects()
    }

    /// Says that the store can't be used. Verdicts wait until it can.
    pub fn store_failed(&mut self, problem: String, now: Timestamp) -> Vec<Effect> {
        if let Some(journal) = &mut self.journal {
            journal.delay_guesses(Timestamp::MAX);
        }
        if self.health.store_outage().is_none() {
            self.effects.push(Effect::StoreFailed(problem.clone()));
        }
        self.health.set_store_down(problem, now);
        self.effects.push(Effect::HealthChanged);
        self.take_effects()
    }

    /// Says that the store has answered.
    pub fn store_works(&mut self, now: Timestamp) -> Vec<Effect> {
        if self.health.store_outage().is_some() {
            if let Some(journal) = &mut self.journal {
                journal.delay_guesses(now);
            }
            self.health.set_store_up();
            self.effects.push(Effect::StoreRecovered { dropped_verdicts: std::mem::take(&mut self.dropped_verdicts) });
            self.effects.push(Effect::HealthChanged);
        }
        self.take_effects()
    }

    /// The tasks whose verdict waits for the store.
    pub fn unpublished_tasks(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.unpublished(Kind::Task)
    }

    /// The same for either kind.
    pub fn unpublished(&self, kind: Kind) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.journal.iter().flat_map(Journal::unpublished).filter(move |snapshot| snapshot.kind == kind)
    }

    /// Publishes a tracker's changes, except those that have to wait for the store.
    pub(super) fn publish_or_hold(&mut self, kind: Kind, changes: Vec<Change>, now: Timestamp) {
        let Some(journal) = &mut self.journal else {
            let visible = changes.into_iter().filter(|change| !matches!(change, Change::Evidence(_)));
            self.effects.extend(visible.map(Effect::Publish));
            return;
        };
        let entries = if kind == Kind::Task { self.tracker.entries() } else { self.jobs.entries() };
        for change in changes {
            let evidence = entries.evidence(change.uid());
            let latest = match &change {
                Change::Task { snapshot, .. } => Some(snapshot),
                Change::Evidence(uid) => entries.get(uid),
                Change::Expired(_) => None,
            };
            if let Some(snapshot) = latest {
                journal.write((snapshot.clone(), evidence.cloned().map(Box::new)));
            }
            match journal.note(change, evidence.is_some_and(|evidence| evidence.is_guess), now) {
                Noted::Publish(change) => self.effects.push(Effect::Publish(change)),
                Noted::Proposed => self.effects.push(Effect::StoreNow),
                Noted::Kept => {}
            }
        }
        if self.health.store_outage().is_some() {
            for uid in journal.drop_overflow() {
                self.dropped_verdicts += 1;
                self.effects.push(Effect::Publish(Change::Expired(uid)));
            }
        }
    }

    /// Declares the tasks complete once every pod is listed and stored. Until then, a restart could not catch up.
    pub(super) fn sync_if_complete(&mut self, now: Timestamp) {
        if self.health.is_synced() || !self.health.has_listed::<Pod>() {
            return;
        }
        self.jobs.on_pods_listed(Surroundings { cache: &self.cache, tasks: &self.tracker, now });
        self.route_changes(now);
        if let Some(journal) = &mut self.journal {
            if journal.note_first_list() {
                self.effects.push(Effect::StoreNow);
            }
            if !journal.has_stored_first_list() {
                return;
            }
        }
        self.health.set_synced();
        self.effects.push(Effect::Synced);
        self.note_health_change();
    }

    fn adopt_one(&mut self, theirs: Arc<Snapshot>, evidence: &Evidence, now: Timestamp) {
        let (kind, uid) = (theirs.kind, theirs.uid.clone());
        let withdrawn = self.journal.as_mut().and_then(|journal| journal.withdraw(&uid));
        if withdrawn.as_ref().is_some_and(|ours| ours.is_expired) {
            return self.publish_verdict(theirs.in_cluster(self.tracker.cluster()), true);
        }
        // A verdict that was shown never changes. The store can have another only after it has lost rows.
        let ours = self.entries(kind).get(&uid);
        let is_shown = withdrawn.is_none() && ours.is_some_and(|ours| ours.state.is_terminal());
        if is_shown && ours.is_some_and(|ours| !ours.has_verdict_of(&theirs)) {
            return;
        }

        let changes = match kind {
            Kind::Task => {
                self.tracker.adopt(&self.cache, &theirs, evidence, now);
                self.tracker.take_changes()
            }
            Kind::Job => {
                self.jobs.adopt(&theirs, evidence, Surroundings { cache: &self.cache, tasks: &self.tracker, now });
                self.jobs.take_changes()
            }
        };
        let Some(snapshot) = self.entries(kind).get(&uid).cloned() else { return };
        if changes.is_empty() && withdrawn.is_none() {
            return;
        }
        // The store has the rest already.
        let evidence = self.entries(kind).evidence(&uid).cloned().map(Box::new);
        if let Some(journal) = self.journal.as_mut().filter(|_| snapshot.is_deleted && !theirs.is_deleted) {
            journal.write((snapshot.clone(), evidence));
        }
        self.effects.push(Effect::Publish(Change::Task { snapshot, ended: !is_shown }));
        if kind == Kind::Task {
            self.jobs.on_tasks(&changes, Surroundings { cache: &self.cache, tasks: &self.tracker, now });
        }
        self.route_changes(now);
    }

    fn publish_verdict(&mut self, snapshot: Arc<Snapshot>, is_expired: bool) {
        let uid = snapshot.uid.clone();
        self.effects.push(Effect::Publish(Change::Task { snapshot, ended: true }));
        if is_expired {
            self.effects.push(Effect::Publish(Change::Expired(uid)));
        }
    }
}
