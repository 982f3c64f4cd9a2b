//! Keeps each verdict from subscribers until it is on disk, and holds up nothing else.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::HashSet;
use tokio::{sync::Notify, time::Instant};

use super::{Herd, stats};
use crate::{
    feed::{Batch, Store},
    model::{Uid, Version},
    task::{Change, Snapshot, Tracker},
};

/// How often unfinished tasks and the watch position are stored when no verdict asks for it.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);
/// Under a stream of verdicts, this spacing lets each commit carry several, however fast the disk is.
const COMMIT_SPACING: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Journal {
    dirty: HashSet<Uid>,
    positions: BTreeMap<String, Version>,
    /// Verdicts, and what followed them for the same tasks, in order.
    held: VecDeque<Change>,
    held_tasks: HashSet<Uid>,
    batches_cut: u64,
    batches_stored: u64,
    /// The batch that completes the first snapshot.
    first_snapshot: Option<u64>,
    is_due: Arc<Notify>,
}

impl Journal {
    pub fn reach(&mut self, namespace: Option<&str>, version: &Version) {
        self.positions.insert(namespace.unwrap_or_default().into(), version.clone());
    }

    /// Notes a change for the next batch. Returns whether the journal holds it back until then.
    pub fn note(&mut self, change: &Change) -> bool {
        let uid = change.uid();
        self.dirty.insert(uid.clone());
        let is_held = matches!(change, Change::Task { ended: true, .. }) || self.held_tasks.contains(uid);
        if is_held {
            self.held_tasks.insert(uid.clone());
            self.held.push_back(change.clone());
            self.is_due.notify_one();
        }
        is_held
    }

    pub fn held_tasks(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.held.iter().filter_map(|change| match change {
            Change::Task { snapshot, .. } => Some(snapshot),
            _ => None,
        })
    }

    /// Whether all that was noted before the first call is on disk. Until then, a restart could not catch up.
    pub fn has_stored_first_snapshot(&mut self) -> bool {
        let batch = self.first_snapshot.get_or_insert_with(|| {
            self.is_due.notify_one();
            self.batches_cut + 1
        });
        self.batches_stored >= *batch
    }

    /// All that changed since the last batch, and how many held changes it covers.
    fn cut(&mut self, tracker: &Tracker) -> (Batch, usize) {
        let row = |uid: Uid| {
            let task =
                tracker.get(&uid).map(|snapshot| (snapshot.clone(), tracker.evidence(&uid).cloned().map(Box::new)));
            (uid, task)
        };
        self.batches_cut += 1;
        let tasks = std::mem::take(&mut self.dirty).into_iter().map(row).collect();
        (Batch { tasks, positions: std::mem::take(&mut self.positions) }, self.held.len())
    }

    fn release(&mut self, count: usize) -> Vec<Change> {
        let released = self.held.drain(..count).collect();
        self.batches_stored = self.batches_cut;
        self.held_tasks = self.held.iter().map(|change| change.uid().clone()).collect();
        released
    }
}

impl Herd {
    /// From now on, stores the tasks in `store`.
    pub(super) fn start_journal(self: &Arc<Self>, store: Store) {
        let is_due = self.engine.lock().journal.insert(Journal::default()).is_due.clone();
        let (herd, store) = (self.clone(), Arc::new(store));
        self.lifecycle.spawn_graceful(async move {
            let (mut is_last, mut began) = (false, Instant::now());
            while !is_last {
                let due = tokio::time::timeout(CHECKPOINT_INTERVAL, is_due.notified());
                is_last = herd.lifecycle.unless_stopping(due).await.is_none();
                if began.elapsed() < COMMIT_SPACING {
                    tokio::time::sleep_until(began + COMMIT_SPACING).await;
                }
                began = Instant::now();
                if let Err(error) = herd.commit(&store).await {
                    // A verdict that can't be stored must not be shown. A restart catches up.
                    return herd.lifecycle.fail(error.to_string());
                }
            }
        });
    }

    async fn commit(&self, store: &Arc<Store>) -> anyhow::Result<()> {
        let cut = {
            let engine = &mut *self.engine.lock();
            engine.journal.as_mut().map(|journal| journal.cut(&engine.tracker))
        };
        let Some((batch, covered)) = cut.filter(|(batch, _)| !batch.tasks.is_empty() || !batch.positions.is_empty())
        else {
            return Ok(());
        };
        let (store, began) = (store.clone(), Instant::now());
        tokio::task::spawn_blocking(move || store.write(&batch)).await??;
        stats::time_commit(began.elapsed());

        let engine = &mut *self.engine.lock();
        for change in engine.journal.iter_mut().flat_map(|journal| journal.release(covered)) {
            self.release(change);
        }
        self.open_when_complete(engine);
        Ok(())
    }
}
