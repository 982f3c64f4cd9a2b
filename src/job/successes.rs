//! Counts a Job's successful tasks, each once, although they are seen again after a restart and expire meanwhile.

use std::collections::BTreeSet;

use crate::{
    api::{Task, TaskState},
    model::Uid,
    task::JobEvidence,
};

#[derive(Default)]
pub struct Successes {
    seen: BTreeSet<Uid>,
    /// Those that the stored evidence counts, and that had expired before this process saw them.
    expired: usize,
}

impl Successes {
    /// `retained` is how many of the Job's successful tasks podherd still has. Each is then passed to `note`.
    pub fn resume(evidence: &JobEvidence, retained: usize) -> Self {
        Self { seen: BTreeSet::new(), expired: evidence.successes.saturating_sub(retained) }
    }

    /// Takes the latest version of a task that has its verdict. Another replica's can replace an earlier one.
    pub fn note(&mut self, evidence: &mut JobEvidence, uid: &Uid, task: &Task) {
        let index = task.job_index.map(|index| index..=index);
        if task.state() == TaskState::Succeeded {
            self.seen.insert(uid.clone());
            evidence.succeeded_indexes.extend(index);
        } else if let (true, Some(index)) = (self.seen.remove(uid), index) {
            evidence.succeeded_indexes.remove(index);
        }
        evidence.successes = self.expired + self.seen.len();
    }
}
