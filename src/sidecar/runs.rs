//! Shutdowns under way. Each belongs to its pod, and any number of calls follow it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{Exec, ShutdownError, Step};
use crate::{
    lifecycle::Lifecycle,
    model::Uid,
    progress::{ProgressLog, Reader},
};

pub type Log = ProgressLog<Step, ShutdownError>;

/// What a call asks of a pod. Calls that ask the same share a run.
#[derive(PartialEq)]
pub struct RunKey {
    /// Empty means all sidecars.
    pub containers: BTreeSet<String>,
    pub exec: Exec,
}

struct Run {
    key: RunKey,
    log: Log,
}

/// Each pod's runs, oldest first. Only the first is acting.
#[derive(Clone, Default)]
pub struct Runs(Arc<Mutex<HashMap<Uid, Vec<Run>>>>);

impl Runs {
    /// Follows the pod's run for `key` from its first step. If there is none, `work` becomes that run.
    pub fn join<F: Future<Output = Result<(), ShutdownError>> + Send + 'static>(
        &self,
        lifecycle: &Lifecycle,
        uid: Uid,
        key: RunKey,
        work: impl FnOnce(Log) -> F,
    ) -> Reader<Step, ShutdownError> {
        let mut all = self.0.lock();
        let runs = all.entry(uid.clone()).or_default();
        if let Some(run) = runs.iter().find(|run| run.key == key) {
            return run.log.read_from_start();
        }
        let previous = runs.last().map(|run| run.log.clone());
        let log = Log::default();
        let reader = log.read_from_start();
        runs.push(Run { key, log: log.clone() });

        let this = self.clone();
        let work = work(log.clone());
        lifecycle.spawn(async move {
            if let Some(previous) = previous {
                previous.ended().await;
            }
            let outcome = work.await;
            this.remove_first(&uid);
            log.end(outcome);
        });
        reader
    }

    fn remove_first(&self, uid: &Uid) {
        let mut all = self.0.lock();
        let Some(runs) = all.get_mut(uid) else { return };
        runs.remove(0);
        if runs.is_empty() {
            all.remove(uid);
        }
    }
}
