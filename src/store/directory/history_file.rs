//! The tasks that are past their retention, in a file beside the data file, with an index of all that a search reads.
//!
//! It is a file of its own because it is never read whole, so that its size does not slow podherd's start.

use std::{
    ops::Bound,
    path::{Path, PathBuf},
    sync::Arc,
};

use foldhash::HashSet;
use jiff::Timestamp;
use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, ReadableTableMetadata, Table, TableDefinition,
    TableError, WriteTransaction,
};

use super::redb_file::{self, FileError};
use crate::{
    api::{Fault, TaskState},
    engine::{Row, StoredRow},
    model::{Pairs, Uid},
    search::{Criteria, Facts, Order, Page, Tally},
    store::{
        interface::{ROWS_BETWEEN_CHECKS, Search},
        row, share,
    },
    work::{Kind, Snapshot},
};

/// The end time in milliseconds, the namespace, the `Task` and its `Evidence`.
type Entry<'a> = (i64, &'a str, &'a [u8], &'a [u8]);

/// By UID.
const TASKS: TableDefinition<&str, Entry<'_>> = TableDefinition::new("history");
const BY_END: TableDefinition<(i64, &str), ()> = TableDefinition::new("by_end");
const BY_NAMESPACE: TableDefinition<(&str, i64, &str), ()> = TableDefinition::new("by_namespace");
/// Namespace → the bytes of its tasks.
const USAGE: TableDefinition<&str, u64> = TableDefinition::new("usage");

/// Whether the task succeeded, its end, and its UID. Failures are few, so a search for them reads little.
type FactsKey<'a> = (bool, i64, &'a str);
/// The state, fault and run time; the namespace, pod name, profile, key, node and reason; and the labels.
type FactsValue<'a> = (i32, i32, i64, &'a str, &'a str, &'a str, &'a str, &'a str, &'a str, &'a [u8]);

const FACTS: TableDefinition<FactsKey<'_>, FactsValue<'_>> = TableDefinition::new("facts");

/// The most tasks that one transaction removes or one page holds.
const STEP: usize = 1000;

pub struct HistoryFile {
    path: PathBuf,
    database: Database,
}

struct Tables<'t> {
    tasks: Table<'t, &'static str, Entry<'static>>,
    by_end: Table<'t, (i64, &'static str), ()>,
    by_namespace: Table<'t, (&'static str, i64, &'static str), ()>,
    usage: Table<'t, &'static str, u64>,
    facts: Table<'t, FactsKey<'static>, FactsValue<'static>>,
}

impl HistoryFile {
    pub fn path_beside(data_file: &Path) -> PathBuf {
        data_file.with_extension("history")
    }

    /// Opens or creates the file.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        Ok(Self { path: path.into(), database: redb_file::open_unchecked(path)? })
    }

    /// Opens the file so that nothing is ever written to it.
    pub fn open_to_read(path: &Path) -> Result<Self, FileError> {
        Ok(Self { path: path.into(), database: redb_file::open_in_overlay(path)? })
    }

    /// Adds ended tasks, in place of earlier versions of them.
    pub fn add(&self, rows: &[Row]) -> Result<(), FileError> {
        self.change(|tables| rows.iter().try_for_each(|row| tables.insert(row)))
    }

    pub fn get(&self, uid: &str) -> Result<Option<StoredRow>, FileError> {
        Ok(self.page(Bound::Included(uid), 1)?.pop().filter(|(task, _)| *task.uid == *uid))
    }

    /// The next tasks in order of UID. None are left once it is empty.
    pub fn page_after(&self, uid: &str) -> Result<Vec<StoredRow>, FileError> {
        self.page(Bound::Excluded(uid), STEP)
    }

    pub fn search(&self) -> Result<HistorySearch, FileError> {
        self.database.begin_read().map(HistorySearch).map_err(|error| FileError::unreadable(&self.path, error))
    }

    /// The bytes of all its tasks.
    pub fn bytes(&self) -> Result<u64, FileError> {
        let read = || -> Result<u64, redb::Error> {
            let usage = match self.database.begin_read()?.open_table(USAGE) {
                Err(TableError::TableDoesNotExist(_)) => return Ok(0),
                table => table?,
            };
            usage.iter()?.map(|entry| Ok(entry?.1.value())).sum()
        };
        read().map_err(|error| FileError::unreadable(&self.path, error))
    }

    /// Removes some of the tasks that ended before `oldest`, or that don't fit in `max_bytes`. Returns how many.
    pub fn prune_some(&self, oldest: Timestamp, max_bytes: u64) -> Result<usize, FileError> {
        self.change(|tables| {
            let before = tables.tasks.len()?;
            tables.remove_ended_before(oldest.as_millisecond())?;
            // Those that are too old go first, since that may be enough.
            if tables.tasks.len()? == before {
                tables.remove_over_share(max_bytes)?;
            }
            Ok((before - tables.tasks.len()?) as usize)
        })
    }

    /// Gives the file's free pages back to the file system.
    pub fn compact(&mut self) -> Result<(), FileError> {
        let compacted = self.database.compact(redb::CompactionMode::default());
        compacted.map(drop).map_err(|error| FileError::unwritable(&self.path, error.into()))
    }

    fn page(&self, from: Bound<&str>, limit: usize) -> Result<Vec<StoredRow>, FileError> {
        let read = || -> Result<Vec<StoredRow>, redb::Error> {
            let tasks = match self.database.begin_read()?.open_table(TASKS) {
                Err(TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
                table => table?,
            };
            let mut page = Vec::new();
            for entry in tasks.range((from, Bound::Unbounded))?.take(limit) {
                let (_, value) = entry?;
                let (_, _, task, evidence) = value.value();
                page.push(row::decode(Kind::Task, task, evidence)?);
            }
            Ok(page)
        };
        read().map_err(|error| FileError::unreadable(&self.path, error))
    }

    fn change<T>(&self, work: impl FnOnce(&mut Tables<'_>) -> Result<T, redb::Error>) -> Result<T, FileError> {
        let write = || -> Result<T, redb::Error> {
            let mut transaction = self.database.begin_write()?;
            // Without this, the start after a crash would read the whole file.
            transaction.set_quick_repair(true);
            let result = work(&mut Tables::open(&transaction)?)?;
            transaction.commit()?;
            Ok(result)
        };
        write().map_err(|error| FileError::unwritable(&self.path, error))
    }
}

impl<'t> Tables<'t> {
    fn open(transaction: &'t WriteTransaction) -> Result<Self, redb::Error> {
        Ok(Self {
            tasks: transaction.open_table(TASKS)?,
            by_end: transaction.open_table(BY_END)?,
            by_namespace: transaction.open_table(BY_NAMESPACE)?,
            usage: transaction.open_table(USAGE)?,
            facts: transaction.open_table(FACTS)?,
        })
    }

    fn insert(&mut self, row: &Row) -> Result<(), redb::Error> {
        let uid = &*row.0.uid;
        let namespace = row.0.namespace.as_str();
        let ended = row::ended_at(row).unwrap_or_default().as_millisecond();
        let (task, evidence) = row::encode(row)?;
        self.remove(uid)?;
        self.tasks.insert(uid, (ended, namespace, &*task, &*evidence))?;
        self.by_end.insert((ended, uid), ())?;
        self.by_namespace.insert((namespace, ended, uid), ())?;
        let facts = Facts::of(&row.0);
        self.facts.insert(key_of(&facts), value_of(&facts))?;
        let usage = self.usage_of(namespace)?;
        self.usage.insert(namespace, usage + task.len() as u64)?;
        Ok(())
    }

    fn remove(&mut self, uid: &str) -> Result<(), redb::Error> {
        let Some(removed) = self.tasks.remove(uid)? else { return Ok(()) };
        let (ended, namespace, task, evidence) = removed.value();
        self.facts.remove(key_of(&Facts::of(&row::decode(Kind::Task, task, evidence)?.0)))?;
        self.by_end.remove((ended, uid))?;
        self.by_namespace.remove((namespace, ended, uid))?;
        let usage = self.usage.get(namespace)?.map_or(0, |usage| usage.value());
        match usage.saturating_sub(task.len() as u64) {
            0 => self.usage.remove(namespace)?,
            left => self.usage.insert(namespace, left)?,
        };
        Ok(())
    }

    fn usage_of(&self, namespace: &str) -> Result<u64, redb::Error> {
        Ok(self.usage.get(namespace)?.map_or(0, |usage| usage.value()))
    }

    fn remove_ended_before(&mut self, oldest: i64) -> Result<(), redb::Error> {
        let mut uids = Vec::new();
        for entry in self.by_end.range(..(oldest, ""))?.take(STEP) {
            uids.push(entry?.0.value().1.to_owned());
        }
        uids.iter().try_for_each(|uid| self.remove(uid))
    }

    fn remove_over_share(&mut self, max_bytes: u64) -> Result<(), redb::Error> {
        let mut usages = Vec::new();
        for entry in self.usage.iter()? {
            let (namespace, bytes) = entry?;
            usages.push((namespace.value().to_owned(), bytes.value()));
        }
        let share = share::fair_share(usages.iter().map(|(_, bytes)| *bytes), max_bytes);
        let Some((namespace, _)) = usages.iter().find(|(_, bytes)| *bytes > share) else { return Ok(()) };

        let mut oldest = Vec::new();
        for entry in self.by_namespace.range((namespace.as_str(), i64::MIN, "")..)?.take(STEP) {
            oldest.push(entry?.0.value().2.to_owned());
        }
        for uid in oldest {
            if self.usage_of(namespace)? <= share {
                break;
            }
            self.remove(&uid)?;
        }
        Ok(())
    }
}

fn key_of<'a>(task: &Facts<'a>) -> FactsKey<'a> {
    (task.state == TaskState::Succeeded, task.time, task.uid)
}

fn value_of<'a>(task: &'a Facts<'_>) -> FactsValue<'a> {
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
pub struct HistorySearch(ReadTransaction);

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
