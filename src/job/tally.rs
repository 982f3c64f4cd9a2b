//! Counts a Job's ended tasks, each once.
//!
//! The count of successes has to outlast the tasks' retention and a restart, so it is stored with the Job. But the same
//! task is met again: at each change of its pod, from another replica, and among the stored tasks after a restart.
//! The stored Job can also be a little behind the stored tasks, since different replicas write them. A count that is
//! too low takes a true success away, and one that is too high can hide an eviction.
//!
//! So the stored count names the successes that ended last. After a restart, a task that is not among those and ended
//! no earlier is new. While podherd runs, it tells them apart in memory.

use foldhash::{HashMap, HashSet};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::indexes::Indexes;
use crate::{
    api::{Fault, Task, TaskState},
    model::{Goal, SuccessRule},
    task::KueueStop,
    work::transitions,
};

/// How many successes the stored count names. Far fewer end while one replica is behind another.
const MAX_NAMED: usize = 256;
/// After this many more tasks have ended, the tally forgets those that podherd no longer has.
const FORGET_AFTER: usize = 50_000;

/// Stands for a task's UID, in less room. It is the same on every replica.
type Digest = u64;
/// The second in which a task ended, and its digest.
type Stamp = (i64, Digest);

fn digest_of(uid: &str) -> Digest {
    let hash = digest(&SHA256, uid.as_bytes());
    Digest::from_be_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default())
}

/// The stored count of a Job's successful tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Successes {
    #[serde(rename = "successes")]
    count: usize,
    #[serde(flatten)]
    pub indexes: Indexes,
    /// Every counted success that comes after `unnamed_through`, in order. It is copied at each change of the Job.
    #[serde(rename = "named_successes")]
    named: Vec<Stamp>,
    unnamed_through: Option<Stamp>,
}

impl Successes {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether these are enough for the Job's completions or for its success policy.
    pub fn meet(&self, goal: &Goal) -> bool {
        let needed = goal.completions.unwrap_or(1);
        if !goal.is_indexed {
            return self.count >= usize::try_from(needed).unwrap_or_default();
        }
        self.indexes.count_within(0, needed.saturating_sub(1)) >= needed.into()
            || goal.rules.iter().any(|rule| self.meet_rule(rule))
    }

    fn meet_rule(&self, rule: &SuccessRule) -> bool {
        let listed = rule.ranges.iter().map(|(first, last)| i64::from(*last) - i64::from(*first) + 1).sum();
        let needed = rule.count.map_or(listed, i64::from);
        let ranges = if rule.ranges.is_empty() { &[(0, i32::MAX)][..] } else { &rule.ranges };
        let succeeded: i64 = ranges.iter().map(|(first, last)| self.indexes.count_within(*first, *last)).sum();
        needed > 0 && succeeded >= needed
    }

    fn name(&mut self, stamp: Stamp) {
        if Some(stamp) > self.unnamed_through
            && let Err(place) = self.named.binary_search(&stamp)
        {
            self.named.insert(place, stamp);
        }
        if self.named.len() > MAX_NAMED {
            self.unnamed_through = Some(self.named.remove(0));
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TaskResult {
    Success,
    Failure,
    /// It was released, or its end is unknown.
    Neither,
}

impl TaskResult {
    fn of(task: &Task) -> Self {
        match task.state() {
            TaskState::Succeeded => Self::Success,
            TaskState::Failed | TaskState::Killed if !is_let_go(task.fault(), &task.message) => Self::Failure,
            _ => Self::Neither,
        }
    }
}

/// Whether a task's verdict is that its Job let it go, and so does not count it. Kueue's causes are among those.
pub fn is_let_go(fault: Fault, message: &str) -> bool {
    fault == Fault::None || KueueStop::is_told_in(message)
}

/// Which of a Job's tasks this process has counted.
#[derive(Default)]
pub struct TaskTally {
    results: HashMap<Digest, TaskResult>,
    /// The successes that this process has met. The stored count is never below this.
    successes: usize,
    failures: usize,
    /// Up to here, the count that was restored has successes that it does not name.
    restored_through: Option<Stamp>,
    noted_since_forgetting: usize,
}

impl TaskTally {
    /// Goes on from a stored count.
    pub fn resume(stored: &Successes) -> Self {
        // Version 0.2 named none.
        let names_none = stored.count > 0 && stored.named.is_empty();
        Self {
            results: stored.named.iter().map(|(_, digest)| (*digest, TaskResult::Success)).collect(),
            successes: stored.named.len(),
            restored_through: if names_none { Some((i64::MAX, Digest::MAX)) } else { stored.unnamed_through },
            ..Self::default()
        }
    }

    /// How many tasks were seen to fail or to be killed. Those that were forgotten before a restart are left out.
    pub fn failures(&self) -> usize {
        self.failures
    }

    pub fn result_of(&self, uid: &str) -> Option<TaskResult> {
        self.results.get(&digest_of(uid)).copied()
    }

    /// Takes the latest version of a task that has its verdict, which may replace an earlier verdict.
    /// `may_be_stored` if an earlier process can have counted it. Returns whether this changes the tally.
    pub fn note(&mut self, stored: &mut Successes, task: &Task, may_be_stored: bool) -> bool {
        let digest = digest_of(&task.uid);
        let result = TaskResult::of(task);
        match self.results.insert(digest, result) {
            Some(earlier) if earlier == result => return false,
            Some(TaskResult::Success) => {
                self.successes = self.successes.saturating_sub(1);
                stored.count = stored.count.saturating_sub(1);
                stored.named.retain(|(_, other)| *other != digest);
                if let Some(index) = task.job_index {
                    stored.indexes.remove(index);
                }
            }
            Some(TaskResult::Failure) => self.failures -= 1,
            Some(TaskResult::Neither) => {}
            None => self.noted_since_forgetting += 1,
        }

        match result {
            TaskResult::Success => {
                let ended = transitions::entered(&task.history, TaskState::Succeeded).unwrap_or_default();
                let stamp = (ended.as_second(), digest);
                let is_counted = may_be_stored && Some(stamp) <= self.restored_through;
                self.successes += 1;
                stored.count = self.successes.max(stored.count + usize::from(!is_counted));
                if let Some(index) = task.job_index {
                    stored.indexes.insert(index);
                }
                stored.name(stamp);
            }
            TaskResult::Failure => self.failures += 1,
            TaskResult::Neither => {}
        }
        true
    }

    pub fn should_forget(&self) -> bool {
        self.noted_since_forgetting >= FORGET_AFTER
    }

    /// Keeps the memory bounded: forgets all but the named successes and the UIDs in `kept`, which can be met again.
    pub fn forget_all_but<'a>(&mut self, stored: &Successes, kept: impl Iterator<Item = &'a str>) {
        let kept: HashSet<Digest> = kept.map(digest_of).chain(stored.named.iter().map(|(_, digest)| *digest)).collect();
        self.results.retain(|digest, _| kept.contains(digest));
        self.noted_since_forgetting = 0;
    }
}
