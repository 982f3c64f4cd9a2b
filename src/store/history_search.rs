//! Searching a history file, through an index that holds all that a search reads.

use std::{ops::Bound, sync::Arc};

use foldhash::HashSet;
use redb::{ReadTransaction, ReadableTable, TableDefinition, TableError};

use super::{
    history::TASKS,
    row,
    searching::{ROWS_BETWEEN_CHECKS, Search},
};
use crate::{
    api::{Fault, TaskState},
    model::{Pairs, Uid},
    search::{Criteria, Facts, Order, Page, Tally},
    work::{Kind, Snapshot},
};

/// Whether the task succeeded, its end, and its UID. Failures are few, so a search for them reads little.
pub type Key<'a> = (bool, i64, &'a str);
/// The state, fault and run time; the namespace, pod name, profile, key, node and reason; and the labels.
pub type Value<'a> = (i32, i32, i64, &'a str, &'a str, &'a str, &'a str, &'a str, &'a str, &'a [u8]);

pub const FACTS: TableDefinition<Key<'_>, Value<'_>> = TableDefinition::new("facts");

pub fn key_of<'a>(task: &Facts<'a>) -> Key<'a> {
    (task.state == TaskState::Succeeded, task.time, task.uid)
}

pub fn value_of<'a>(task: &'a Facts<'_>) -> Value<'a> {
    let Facts { namespace, pod_name, profile, key, node, reason, labels, .. } = task;
    (
        task.state.into(),
        task.fault.into(),
        task.run_time,
        namespace,
        pod_name,
        profile,
        key,
        node,
        reason,
        labels.encoded(),
    )
}

/// The history as it was at one moment. Reading it holds up no write.
pub struct HistorySearch(pub(super) ReadTransaction);

impl HistorySearch {
    /// Counts the matching tasks, except those in `counted`.
    pub fn count(&self, search: &Search, counted: &HashSet<Uid>, tally: &mut Tally) -> Result<(), redb::Error> {
        let criteria = &search.criteria;
        let reads_labels = criteria.reads_labels() || tally.reads_labels();
        for succeeded in outcomes(criteria) {
            self.scan(succeeded, search, None, reads_labels, |task| {
                if !counted.contains(task.uid) {
                    tally.add(task);
                }
                true
            })?;
        }
        Ok(())
    }

    /// At least the tasks that belong on the page, each with its end, in any order.
    pub fn candidates(&self, search: &Search, page: &Page) -> Result<Vec<(i64, Arc<Snapshot>)>, redb::Error> {
        let criteria = &search.criteria;
        let mut found = Vec::new();
        for succeeded in outcomes(criteria) {
            let mut keys = Vec::new();
            self.scan(succeeded, search, Some(page), criteria.reads_labels(), |task| {
                if page.may_hold(task) {
                    keys.push((task.time, task.uid.to_owned()));
                }
                keys.len() < page.limit
            })?;
            let mut bytes = 0;
            for (time, uid) in keys {
                let tasks = self.0.open_table(TASKS)?;
                let Some(entry) = tasks.get(&*uid)? else { continue };
                let (_, _, task, evidence) = entry.value();
                found.push((time, row::decode(Kind::Task, task, evidence)?.0));
                if bytes > page.max_bytes {
                    break;
                }
                bytes += task.len();
            }
        }
        Ok(found)
    }

    /// Passes the matching tasks to `visit`, in the page's order, for as long as it returns true.
    fn scan(
        &self,
        succeeded: bool,
        Search { criteria, abandoned, .. }: &Search,
        page: Option<&Page>,
        reads_labels: bool,
        mut visit: impl FnMut(&Facts<'_>) -> bool,
    ) -> Result<(), redb::Error> {
        let table = match self.0.open_table(FACTS) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(()),
            table => table?,
        };
        let is_reversed = page.is_some_and(|page| page.order == Order::NewestFirst);
        let mut ended = criteria.ended.clone().unwrap_or(i64::MIN..i64::MAX);
        match page.and_then(|page| page.after.as_ref()) {
            Some(last) if is_reversed => ended.end = ended.end.min(last.time.saturating_add(1)),
            Some(last) => ended.start = ended.start.max(last.time),
            None => {}
        }
        if ended.is_empty() {
            return Ok(());
        }

        let bounds = (Bound::Included((succeeded, ended.start, "")), Bound::Excluded((succeeded, ended.end, "")));
        let mut entries = table.range(bounds)?;
        let mut labels = Pairs::default();
        let mut rows = 0;
        while let Some(entry) = if is_reversed { entries.next_back() } else { entries.next() } {
            rows += 1;
            if rows % ROWS_BETWEEN_CHECKS == 0 && abandoned.is_cancelled() {
                break;
            }
            let (stored_key, stored_value) = entry?;
            let (_, time, uid) = stored_key.value();
            let (state, fault, run_time, namespace, pod_name, profile, key, node, reason, encoded_labels) =
                stored_value.value();
            if reads_labels {
                labels = Pairs::from_encoded(encoded_labels);
            }
            let task = Facts {
                uid,
                namespace,
                pod_name,
                profile,
                key,
                node,
                labels: &labels,
                state: TaskState::try_from(state).unwrap_or_default(),
                reason: reason.into(),
                fault: Fault::try_from(fault).unwrap_or_default(),
                is_stuck: false,
                time,
                run_time,
            };
            if criteria.matches(&task) && !visit(&task) {
                break;
            }
        }
        Ok(())
    }
}

/// The parts of the index to read.
fn outcomes(criteria: &Criteria) -> impl Iterator<Item = bool> {
    [false].into_iter().chain(criteria.allows_successes().then_some(true))
}
