use std::{cmp::Ordering, sync::Arc};

use super::Facts;
use crate::{model::Uid, work::Snapshot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    ByUid,
    OldestFirst,
    NewestFirst,
}

/// A task's place in any order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    /// As in `Facts`.
    pub time: i64,
    pub uid: Uid,
}

/// Which of the matching tasks to return.
#[derive(Clone, Debug)]
pub struct Page {
    pub order: Order,
    /// The last task of the page before.
    pub after: Option<Position>,
    pub limit: usize,
    /// A store may stop once the tasks that it has found, without the last, take more than this.
    pub max_bytes: usize,
}

impl Position {
    pub fn of(task: &Snapshot) -> Self {
        Self { time: Facts::of(task).time, uid: task.uid.clone() }
    }
}

impl Order {
    fn compare(self, a: (i64, &str), b: (i64, &str)) -> Ordering {
        match self {
            Self::ByUid => a.1.cmp(b.1),
            Self::OldestFirst => a.cmp(&b),
            Self::NewestFirst => b.cmp(&a),
        }
    }
}

impl Page {
    /// Whether the task comes after the page before.
    pub fn may_hold(&self, task: &Facts<'_>) -> bool {
        self.after.as_ref().is_none_or(|last| self.order.compare((last.time, &last.uid), (task.time, task.uid)).is_lt())
    }

    /// The first of `tasks`, in order. Of two versions of a task, the one that is given first counts.
    pub fn select(&self, tasks: impl IntoIterator<Item = (i64, Arc<Snapshot>)>) -> Vec<Arc<Snapshot>> {
        let mut tasks = Vec::from_iter(tasks);
        tasks.sort_by(|(a_time, a), (b_time, b)| self.order.compare((*a_time, &a.uid), (*b_time, &b.uid)));
        tasks.dedup_by(|(_, later), (_, earlier)| later.uid == earlier.uid);
        tasks.into_iter().take(self.limit).map(|(_, task)| task).collect()
    }
}
