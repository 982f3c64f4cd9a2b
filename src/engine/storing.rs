//! The engine's dealings with its store. `journal` explains the protocol.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    Batch, Effect, Engine, Evidence, Positions, Sharing, StoredRow,
    journal::{Journal, Noted},
};
use crate::{
    job::Surroundings,
    model::Pod,
    search::Coverage,
    work::{Change, KeptEvidence, Kind, Snapshot},
};

impl Engine {
    /// Takes up what a store holds. From now on a verdict is published only once it is stored.
    pub fn restore(
        &mut self,
        rows: impl IntoIterator<Item = StoredRow>,
        sharing: Sharing,
        now: Timestamp,
    ) -> Vec<Effect> {
        self.journal = Some(Journal::new(sharing));
        for (snapshot, evidence) in rows {
            let snapshot = snapshot.in_cluster(self.tracker.cluster());
            match evidence {
                Evidence::Task(evidence) => self.tracker.restore(snapshot.clone(), evidence.not_after(now)),
                Evidence::Job(evidence) => self.jobs.restore(snapshot.clone(), evidence.not_after(now)),
            }
            if let Some(snapshot) = self.get(snapshot.kind, &snapshot.uid).cloned() {
                self.effects.push(Effect::Publish(Change::Updated { snapshot, ended: false }));
            }
        }
        let guess_wait = match sharing {
            Sharing::Private => None,
            Sharing::Shared { guess_wait } => Some(guess_wait),
        };
        self.jobs.on_restored(guess_wait, Surroundings { cache: &self.cache, tasks: &self.tracker, now });
        self.take_effects()
    }

    /// Says where an earlier podherd has watched Jobs. Elsewhere, those that have ended by the first list predate it.
    pub fn resume_jobs(&mut self, positions: &Positions) -> Vec<Effect> {
        for scope in positions.keys() {
            self.jobs.note_watched(scope);
        }
        self.take_effects()
    }

    /// What the store has to write next, if anything. Call `batch_stored` before taking another.
    pub fn take_batch(&mut self, now: Timestamp) -> Option<Batch> {
        let batch = self.journal.as_mut()?.take_batch(now)?;
        Some(Batch { coverage: self.health.coverage(), ..batch })
    }

    /// Takes up the stored spans. Each watch adds to its last one, unless it says that it has missed changes.
    pub fn resume_spans(&mut self, stored: &Coverage) -> Vec<Effect> {
        self.health.resume_spans(stored);
        vec![Effect::HealthChanged]
    }

    /// Says that the last batch is stored, which publishes its verdicts.
    /// `winners` are the rows for which the store already had another verdict.
    pub fn batch_stored(&mut self, winners: Vec<StoredRow>, now: Timestamp) -> Vec<Effect> {
        for (winner, evidence) in winners {
            self.adopt_one(winner, evidence, now);
        }
        for verdict in self.journal.as_mut().map(Journal::batch_stored).unwrap_or_default() {
            self.publish_verdict(verdict.snapshot, verdict.is_expired);
        }
        self.sync_if_complete(now);
        self.take_effects()
    }

    /// Takes verdicts that other replicas have committed.
    pub fn adopt(&mut self, rows: Vec<StoredRow>, now: Timestamp) -> Vec<Effect> {
        for (theirs, evidence) in rows {
            self.adopt_one(theirs, evidence, now);
        }
        // No tick comes while the pods are not current, but verdicts are still adopted and would pile up.
        self.tracker.expire(now);
        self.jobs.expire(now);
        self.route_changes(now);
        self.sync_if_complete(now);
        self.take_effects()
    }

    /// Says that the store has lost commits, so the next batch holds every task and Job.
    pub fn store_again(&mut self) -> Vec<Effect> {
        let snapshots = self.tracker.tasks().chain(self.jobs.entries().iter());
        let rows = Vec::from_iter(snapshots.map(|it| (it.clone(), self.evidence(it.kind, &it.uid))));
        if let Some(journal) = &mut self.journal {
            rows.into_iter().for_each(|row| journal.write(row));
        }
        vec![Effect::StoreNow]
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
        self.note_health_change();
        self.take_effects()
    }

    /// Says that the store has answered.
    pub fn store_works(&mut self, now: Timestamp) -> Vec<Effect> {
        if self.health.store_outage().is_some() {
            if let Some(journal) = &mut self.journal {
                journal.delay_guesses(now);
            }
            if self.dropped_verdicts > 0 {
                self.health.abandon_spans(now);
            }
            self.health.set_store_up();
            self.effects.push(Effect::StoreRecovered { dropped_verdicts: std::mem::take(&mut self.dropped_verdicts) });
            self.note_health_change();
        }
        self.take_effects()
    }

    /// The tasks or Jobs whose verdict waits for the store.
    pub fn unpublished(&self, kind: Kind) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.journal.iter().flat_map(Journal::unpublished).filter(move |snapshot| snapshot.kind == kind)
    }

    /// Publishes a tracker's changes, except those that have to wait for the store.
    pub(super) fn publish_or_hold(&mut self, kind: Kind, changes: Vec<Change>, now: Timestamp) {
        if self.journal.is_none() {
            let visible = changes.into_iter().filter(|change| !matches!(change, Change::Evidence(_)));
            self.effects.extend(visible.map(Effect::Publish));
            return;
        }
        for change in changes {
            let evidence = self.evidence(kind, change.uid());
            let is_guess = evidence.as_ref().is_some_and(|evidence| evidence.is_guess());
            let latest = match &change {
                Change::Updated { snapshot, .. } => Some(snapshot.clone()),
                Change::Evidence(uid) => self.get(kind, uid).cloned(),
                Change::Expired(_) => None,
            };
            let Some(journal) = &mut self.journal else { return };
            if let Some(snapshot) = latest {
                journal.write((snapshot, evidence));
            }
            match journal.note(change, is_guess, now) {
                Noted::Publish(change) => self.effects.push(Effect::Publish(change)),
                Noted::Proposed => self.effects.push(Effect::StoreNow),
                Noted::Kept => {}
            }
        }
        if self.health.store_outage().is_some()
            && let Some(journal) = &mut self.journal
        {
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
        self.detector.note_all(self.tracker.tasks(), &self.cache, now);
        self.health.set_synced();
        self.effects.push(Effect::Synced);
        self.note_health_change();
    }

    fn adopt_one(&mut self, theirs: Arc<Snapshot>, evidence: Evidence, now: Timestamp) {
        let kind = theirs.kind;
        let uid = theirs.uid.clone();
        let withdrawn = self.journal.as_mut().and_then(|journal| journal.withdraw(&uid));
        if withdrawn.as_ref().is_some_and(|ours| ours.is_expired) {
            self.count_for_job(&theirs, now);
            return self.publish_verdict(theirs.in_cluster(self.tracker.cluster()), true);
        }
        // A verdict that was shown never changes. The store can have another only after it has lost rows.
        let ours = self.get(kind, &uid);
        let is_shown = withdrawn.is_none() && ours.is_some_and(|ours| ours.state.is_terminal());
        if is_shown && ours.is_some_and(|ours| !ours.has_verdict_of(&theirs)) {
            return;
        }

        let changes = match evidence {
            Evidence::Task(evidence) => {
                self.tracker.adopt(&self.cache, &theirs, &evidence.not_after(now), now);
                self.tracker.take_changes()
            }
            Evidence::Job(evidence) => {
                let around = Surroundings { cache: &self.cache, tasks: &self.tracker, now };
                self.jobs.adopt(&theirs, &evidence.not_after(now), around);
                self.jobs.take_changes()
            }
        };
        let Some(snapshot) = self.get(kind, &uid).cloned() else { return self.count_for_job(&theirs, now) };
        if changes.is_empty() && withdrawn.is_none() {
            return;
        }
        // The store has the verdict already. Only a deletion that the other replica had not seen is left to write.
        let evidence = self.evidence(kind, &uid);
        if let Some(journal) = self.journal.as_mut().filter(|_| snapshot.is_deleted && !theirs.is_deleted) {
            journal.write((snapshot.clone(), evidence));
        }
        self.effects.push(Effect::Publish(Change::Updated { snapshot, ended: !is_shown }));
        if kind == Kind::Task {
            self.note_for_nodes(&changes, now);
            self.jobs.on_tasks(&changes, Surroundings { cache: &self.cache, tasks: &self.tracker, now });
        }
        self.route_changes(now);
    }

    /// A task that another replica has committed counts for its Job, also if its retention is over.
    fn count_for_job(&mut self, theirs: &Snapshot, now: Timestamp) {
        if theirs.kind == Kind::Task {
            self.jobs.on_task(theirs, Surroundings { cache: &self.cache, tasks: &self.tracker, now });
            self.route_changes(now);
        }
    }

    fn evidence(&self, kind: Kind, uid: &str) -> Option<Box<Evidence>> {
        let evidence = match kind {
            Kind::Task => Evidence::Task(self.tracker.evidence(uid)?.into_owned()),
            Kind::Job => Evidence::Job(self.jobs.entries().evidence(uid)?.into_owned()),
        };
        Some(Box::new(evidence))
    }

    fn publish_verdict(&mut self, snapshot: Arc<Snapshot>, is_expired: bool) {
        let uid = snapshot.uid.clone();
        self.effects.push(Effect::Publish(Change::Updated { snapshot, ended: true }));
        if is_expired {
            self.effects.push(Effect::Publish(Change::Expired(uid)));
        }
    }
}
