//! The journal: what has changed since the store was last written, and which verdicts wait for that.
//!
//! Tasks and Jobs are treated alike here, and both are called entries.
//!
//! # Flow
//!
//! 1. A tracker changes an entry. The journal keeps its latest version for the next batch. A change that brings no
//!    verdict is published at once.
//! 2. A verdict is *proposed*: it waits for the next batch, and its entry's later changes wait with it.
//! 3. On a shared store, a *guess* first waits for `guess_wait`. A guess is a verdict of a replica that did not see the
//!    ending, so the wait lets a *witness*, which did, commit first.
//! 4. A batch has every changed entry, and the *positions*: the versions up to which the watches on pods and on Jobs
//!    have been applied. Once the store has it, its verdicts are published.
//! 5. A shared store keeps the first verdict that it gets for an entry. A replica *adopts* that one in place of its
//!    own, whether it finds it by losing the write or by reading what the others have committed.
//! 6. A restart takes up the stored entries, and has the API server replay all that came after the positions.
//!
//! # Guarantees
//!
//! - A verdict that a caller has seen is stored, and no restart or other replica gives another.
//! - An ending is never skipped by a restart: the positions pass it only together with its verdict, or with what is
//!   needed to make the same guess again.
//! - Each entry's changes are published in order. There is no order between entries.
//!
//! # Assumptions
//!
//! - The store writes a batch's positions no earlier than its entries, and one batch is written at a time.
//! - A witness that can reach the store commits within `guess_wait`. After an outage of the store, the wait starts again.
//!
//! # Caveats
//!
//! - A witness that is cut off for longer loses to the guess. So no guess calls work a success that was not seen to be one.
//! - While a shared store is down, verdicts that are past their retention are kept only up to `MAX_EXPIRED_BYTES`.
//!   Past that the oldest are dropped, and subscribers are reset.
//! - If the store loses rows, a replica keeps the verdicts that it has shown, even where the store later has others.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use jiff::{SignedDuration, Timestamp};

use super::batch::{Batch, Evidence, Positions, Row};
use crate::{
    model::{Resource, Uid, Version, time},
    work::{Change, Snapshot},
};

/// While a shared store is down, this much is kept of entries that are past their retention and not stored yet.
const MAX_EXPIRED_BYTES: usize = 32 << 20;

/// Who else writes to the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sharing {
    #[default]
    Private,
    /// Other replicas do. A guess is proposed only after `guess_wait`, so that one that saw the ending commits first.
    Shared { guess_wait: Duration },
}

#[derive(Default)]
pub struct Journal {
    sharing: Sharing,
    /// The latest version of each entry that the next batch has to write.
    changed: HashMap<Uid, Row>,
    /// The entries whose retention has ended since the last batch, where the next one has to say so.
    expired: HashSet<Uid>,
    /// Those of `changed` that have expired, oldest first, with their size.
    expired_changes: VecDeque<(Uid, usize)>,
    expired_bytes: usize,
    positions: Positions,
    job_positions: Positions,
    unpublished: HashMap<Uid, Unpublished>,
    verdicts_noted: u64,
    batches_taken: u64,
    batches_stored: u64,
    first_list: Option<FirstList>,
    /// A guess waits anew after an outage, since the replica that knows better could not commit either.
    guesses_wait_from: Timestamp,
}

/// A verdict that callers have not been shown.
pub struct Unpublished {
    /// The entry's latest version.
    pub snapshot: Arc<Snapshot>,
    pub is_expired: bool,
    stage: VerdictStage,
    number: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum VerdictStage {
    Guess {
        since: Timestamp,
        /// The store has what a restart needs to guess again.
        is_saved: bool,
    },
    Proposed,
    /// It is in the batch that is being written.
    Writing,
}

/// What has to be stored before the first list of pods counts as complete.
struct FirstList {
    batch: u64,
    last_verdict: u64,
}

/// What became of a change.
pub enum Noted {
    Publish(Change),
    /// It waits for the store, which should be written now.
    Proposed,
    /// It waits with an earlier verdict, is a guess, or is nothing that callers see.
    Kept,
}

impl Journal {
    pub fn new(sharing: Sharing) -> Self {
        Self { sharing, ..Self::default() }
    }

    /// Notes how far a watch has come, if a restart takes that kind up from there.
    pub fn reach(&mut self, resource: Resource, namespace: Option<&str>, version: &Version) {
        let positions = match resource {
            Resource::Pods => &mut self.positions,
            Resource::Jobs => &mut self.job_positions,
            _ => return,
        };
        positions.insert(namespace.unwrap_or_default().into(), version.clone());
    }

    /// Puts an entry's latest version into the next batch.
    pub fn write(&mut self, row: Row) {
        self.expired.remove(&row.0.uid);
        self.changed.insert(row.0.uid.clone(), row);
    }

    /// Decides whether callers may see a change now.
    pub fn note(&mut self, change: Change, is_guess: bool, now: Timestamp) -> Noted {
        if let Change::Expired(uid) = &change {
            self.note_expiry(uid);
        }
        match (change, self.sharing) {
            (Change::Evidence(_), _) => Noted::Kept,
            (Change::Updated { snapshot, ended: true }, Sharing::Shared { .. }) if is_guess => {
                self.add_unpublished(snapshot, VerdictStage::Guess { since: now, is_saved: false });
                Noted::Kept
            }
            (Change::Updated { snapshot, ended: true }, _) => {
                self.add_unpublished(snapshot, VerdictStage::Proposed);
                Noted::Proposed
            }
            (change, _) => {
                let Some(unpublished) = self.unpublished.get_mut(change.uid()) else { return Noted::Publish(change) };
                match change {
                    Change::Updated { snapshot, .. } => unpublished.snapshot = snapshot,
                    _ => unpublished.is_expired = true,
                }
                Noted::Kept
            }
        }
    }

    fn add_unpublished(&mut self, snapshot: Arc<Snapshot>, stage: VerdictStage) {
        self.verdicts_noted += 1;
        let unpublished = Unpublished { snapshot, is_expired: false, stage, number: self.verdicts_noted };
        self.unpublished.insert(unpublished.snapshot.uid.clone(), unpublished);
    }

    fn note_expiry(&mut self, uid: &Uid) {
        let unstored = self.changed.get(uid).map(|(snapshot, _)| snapshot.own_size() + snapshot.labels_len());
        if let Some(bytes) = unstored {
            self.expired_changes.push_back((uid.clone(), bytes));
            self.expired_bytes += bytes;
        }
        // A shared store ages its rows by itself.
        if unstored.is_some() || self.sharing == Sharing::Private {
            self.expired.insert(uid.clone());
        }
    }

    /// Gives up the oldest expired entries that are past the limit. Returns those whose verdict nobody was shown.
    pub fn drop_overflow(&mut self) -> Vec<Uid> {
        let mut dropped = Vec::new();
        while self.expired_bytes > MAX_EXPIRED_BYTES
            && let Some((uid, bytes)) = self.expired_changes.pop_front()
        {
            self.expired_bytes -= bytes;
            if !self.expired.remove(&uid) {
                continue;
            }
            self.changed.remove(&uid);
            if self.unpublished.get(&uid).is_some_and(|verdict| verdict.stage != VerdictStage::Writing) {
                self.unpublished.remove(&uid);
                dropped.push(uid);
            }
        }
        dropped
    }

    /// Takes back this replica's verdict, since another's was committed first.
    pub fn withdraw(&mut self, uid: &str) -> Option<Unpublished> {
        let unpublished = self.unpublished.remove(uid)?;
        self.changed.remove(uid);
        Some(unpublished)
    }

    pub fn unpublished(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.unpublished.values().map(|verdict| &verdict.snapshot)
    }

    /// Starts the wait of every guess again, from `time`.
    pub fn delay_guesses(&mut self, time: Timestamp) {
        self.guesses_wait_from = time;
    }

    /// Keeps the wait of every guess as long as it was, after the clock has jumped by `step`.
    pub fn follow_clock(&mut self, step: SignedDuration) {
        self.guesses_wait_from = time::shifted(self.guesses_wait_from, step);
        for verdict in self.unpublished.values_mut() {
            if let VerdictStage::Guess { since, .. } = &mut verdict.stage {
                *since = time::shifted(*since, step);
            }
        }
    }

    /// Notes that the first list of pods is complete. Returns whether that is news.
    pub fn note_first_list(&mut self) -> bool {
        let is_news = self.first_list.is_none();
        self.first_list.get_or_insert(FirstList { batch: self.batches_taken + 1, last_verdict: self.verdicts_noted });
        is_news
    }

    pub fn has_stored_first_list(&self) -> bool {
        let Some(first) = &self.first_list else { return false };
        self.batches_stored >= first.batch && self.unpublished.values().all(|it| it.number > first.last_verdict)
    }

    pub fn take_batch(&mut self, now: Timestamp) -> Option<Batch> {
        self.propose_due_guesses(now);
        let mut batch = Batch {
            positions: std::mem::take(&mut self.positions),
            job_positions: std::mem::take(&mut self.job_positions),
            ..Batch::default()
        };
        let expired = std::mem::take(&mut self.expired);
        self.expired_changes.clear();
        self.expired_bytes = 0;
        for (uid, row) in std::mem::take(&mut self.changed) {
            if let Some(verdict) = self.unpublished.get_mut(&uid) {
                if let VerdictStage::Guess { is_saved, .. } = &mut verdict.stage {
                    // This batch's position may be past the pod's last change, which no restart would then replay.
                    if !*is_saved && let Some(unfinished) = before_guess(&row) {
                        batch.changed.insert(uid.clone(), Some(unfinished));
                        *is_saved = true;
                    }
                    self.changed.insert(uid.clone(), row);
                    if expired.contains(&uid) {
                        self.note_expiry(&uid);
                    }
                    continue;
                }
                verdict.stage = VerdictStage::Writing;
                batch.new_verdicts += 1;
            }
            if expired.contains(&uid) {
                batch.expired.push(row);
            } else {
                batch.changed.insert(uid, Some(row));
            }
        }
        if self.sharing == Sharing::Private {
            batch.changed.extend(expired.into_iter().map(|uid| (uid, None)));
        }

        let is_awaited = self.first_list.as_ref().is_some_and(|first| first.batch > self.batches_taken);
        let has_moved = !batch.positions.is_empty() || !batch.job_positions.is_empty();
        if batch.changed.is_empty() && batch.expired.is_empty() && !has_moved && !is_awaited {
            return None;
        }
        self.batches_taken += 1;
        Some(batch)
    }

    fn propose_due_guesses(&mut self, now: Timestamp) {
        let Sharing::Shared { guess_wait } = self.sharing else { return };
        for verdict in self.unpublished.values_mut() {
            if let VerdictStage::Guess { since, .. } = verdict.stage
                && time::after(since.max(self.guesses_wait_from), guess_wait) <= now
            {
                verdict.stage = VerdictStage::Proposed;
            }
        }
    }

    /// Returns the verdicts that waited for the last batch, in the order in which they were given.
    pub fn batch_stored(&mut self) -> Vec<Unpublished> {
        self.batches_stored = self.batches_taken;
        let stored = self.unpublished.extract_if(|_, verdict| verdict.stage == VerdictStage::Writing);
        let mut stored = Vec::from_iter(stored.map(|(_, verdict)| verdict));
        stored.sort_by_key(|verdict| verdict.number);
        stored
    }
}

/// The unfinished row from which a restart would come to the same guess, where the stored one may not do for that.
fn before_guess((guessed, evidence): &Row) -> Option<Row> {
    let Evidence::Task(evidence) = evidence.as_deref()? else { return None };
    let (task, evidence) = evidence.before_guess(guessed)?;
    Some((Arc::new(task), Some(Box::new(Evidence::Task(evidence)))))
}
