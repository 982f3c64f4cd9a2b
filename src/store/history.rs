//! The tasks that are past their retention, in a file beside the data file.
//!
//! It is a file of its own because it is never read whole, so that its size does not slow podherd's start.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use redb::{
    Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, Table, TableDefinition, WriteTransaction,
};

use super::{
    file::{self, StoreError},
    history_search::{self, FACTS, HistorySearch},
    room, row,
};
use crate::{
    engine::{Row, StoredTask},
    search::Facts,
    work::Kind,
};

/// The end time in milliseconds, the namespace, the `Task` and its `Evidence`.
pub(super) type Entry<'a> = (i64, &'a str, &'a [u8], &'a [u8]);

/// By UID.
pub(super) const TASKS: TableDefinition<&str, Entry<'_>> = TableDefinition::new("history");
const BY_END: TableDefinition<(i64, &str), ()> = TableDefinition::new("by_end");
const BY_NAMESPACE: TableDefinition<(&str, i64, &str), ()> = TableDefinition::new("by_namespace");
/// Namespace → the bytes of its tasks.
const USAGE: TableDefinition<&str, u64> = TableDefinition::new("usage");

/// The most tasks that one transaction removes or one page holds.
const STEP: usize = 1000;

pub struct History {
    path: PathBuf,
    database: Database,
}

struct Tables<'t> {
    tasks: Table<'t, &'static str, Entry<'static>>,
    by_end: Table<'t, (i64, &'static str), ()>,
    by_namespace: Table<'t, (&'static str, i64, &'static str), ()>,
    usage: Table<'t, &'static str, u64>,
    facts: Table<'t, history_search::Key<'static>, history_search::Value<'static>>,
}

impl History {
    pub fn path_beside(data_file: &Path) -> PathBuf {
        data_file.with_extension("history")
    }

    /// Opens or creates the file.
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        Ok(Self { path: path.into(), database: file::open_unchecked(path)? })
    }

    /// Opens the file so that nothing is ever written to it.
    pub fn open_to_read(path: &Path) -> Result<Self, StoreError> {
        Ok(Self { path: path.into(), database: file::open_in_overlay(path)? })
    }

    /// Adds ended tasks, in place of earlier versions of them.
    pub fn add(&self, rows: &[Row]) -> Result<(), StoreError> {
        self.change(|tables| rows.iter().try_for_each(|row| tables.insert(row)))
    }

    pub fn get(&self, uid: &str) -> Result<Option<StoredTask>, StoreError> {
        Ok(self.page(std::ops::Bound::Included(uid), 1)?.pop().filter(|(task, _)| *task.uid == *uid))
    }

    /// The next tasks in order of UID. None are left once it is empty.
    pub fn page_after(&self, uid: &str) -> Result<Vec<StoredTask>, StoreError> {
        self.page(std::ops::Bound::Excluded(uid), STEP)
    }

    pub fn search(&self) -> Result<HistorySearch, StoreError> {
        self.database.begin_read().map(HistorySearch).map_err(|error| StoreError::unreadable(&self.path, error))
    }

    /// The bytes of all its tasks.
    pub fn bytes(&self) -> Result<u64, StoreError> {
        let read = || -> Result<u64, redb::Error> {
            let usage = match self.database.begin_read()?.open_table(USAGE) {
                Err(redb::TableError::TableDoesNotExist(_)) => return Ok(0),
                table => table?,
            };
            usage.iter()?.map(|entry| Ok(entry?.1.value())).sum()
        };
        read().map_err(|error| StoreError::unreadable(&self.path, error))
    }

    /// Removes some of the tasks that ended before `oldest`, or that don't fit in `max_bytes`. Returns how many.
    pub fn prune_some(&self, oldest: Timestamp, max_bytes: u64) -> Result<usize, StoreError> {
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
    pub fn compact(&mut self) -> Result<(), StoreError> {
        let compacted = self.database.compact(redb::CompactionMode::default());
        compacted.map(drop).map_err(|error| StoreError::unwritable(&self.path, error.into()))
    }

    fn page(&self, from: std::ops::Bound<&str>, limit: usize) -> Result<Vec<StoredTask>, StoreError> {
        let read = || -> Result<Vec<StoredTask>, redb::Error> {
            let tasks = match self.database.begin_read()?.open_table(TASKS) {
                Err(redb::TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
                table => table?,
            };
            let mut page = Vec::new();
            for entry in tasks.range((from, std::ops::Bound::Unbounded))?.take(limit) {
                let (_, value) = entry?;
                let (_, _, task, evidence) = value.value();
                page.push(row::decode(Kind::Task, task, evidence)?);
            }
            Ok(page)
        };
        read().map_err(|error| StoreError::unreadable(&self.path, error))
    }

    fn change<T>(&self, work: impl FnOnce(&mut Tables<'_>) -> Result<T, redb::Error>) -> Result<T, StoreError> {
        let write = || -> Result<T, redb::Error> {
            let mut transaction = self.database.begin_write()?;
            // Without this, the start after a crash would read the whole file.
            transaction.set_quick_repair(true);
            let result = work(&mut Tables::open(&transaction)?)?;
            transaction.commit()?;
            Ok(result)
        };
        write().map_err(|error| StoreError::unwritable(&self.path, error))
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
        self.facts.insert(history_search::key_of(&facts), history_search::value_of(&facts))?;
        let usage = self.usage_of(namespace)?;
        self.usage.insert(namespace, usage + task.len() as u64)?;
        Ok(())
    }

    fn remove(&mut self, uid: &str) -> Result<(), redb::Error> {
        let Some(removed) = self.tasks.remove(uid)? else { return Ok(()) };
        let (ended, namespace, task, evidence) = removed.value();
        self.facts.remove(history_search::key_of(&Facts::of(&row::decode(Kind::Task, task, evidence)?.0)))?;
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
        let share = room::fair_share(usages.iter().map(|(_, bytes)| *bytes), max_bytes);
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
