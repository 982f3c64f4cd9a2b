//! The tasks and Jobs that are past their retention, in a file beside the data file.
//!
//! It is a file of its own because it is never read whole, so that its size does not slow podherd's start.

use std::{
    collections::BTreeMap,
    ops::Bound,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition};

use super::{
    history_search::HistorySearch,
    history_tables::{FactsKey, OpenShelf, STEP, Shelf},
    redb_file::{self, FileError, open_if_present},
    span_table,
};
use crate::{
    engine::{Row, StoredRow},
    search::{Claim, Coverage},
    store::{row, share},
    work::Kind,
};

pub struct HistoryFile {
    path: PathBuf,
    database: Database,
}

/// One transaction.
struct HistoryChange<'t> {
    tasks: OpenShelf<'t>,
    jobs: OpenShelf<'t>,
    losses: Coverage,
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

    /// Adds ended tasks and Jobs, in place of earlier versions of them.
    pub fn add(&self, rows: &[Row]) -> Result<(), FileError> {
        self.change(|change| rows.iter().try_for_each(|row| change.shelf(row.0.kind).insert(row)))
    }

    /// Brings the newer tables up to date, if an older podherd has written the file without them.
    pub(super) fn index(&self) -> Result<(), FileError> {
        for kind in [Kind::Task, Kind::Job] {
            if !self.read(|transaction| is_indexed(transaction, &Shelf::of(kind)))? {
                tracing::info!(file = ?self.path, "indexing the history");
                self.change(|change| change.shelf(kind).index_anew())?;
            }
        }
        Ok(())
    }

    /// The next rows in order of UID. None are left once it is empty.
    pub fn page_after(&self, kind: Kind, uid: &str) -> Result<Vec<StoredRow>, FileError> {
        self.read(|transaction| {
            let mut page = Vec::new();
            let Some(rows) = open_if_present(transaction, Shelf::of(kind).rows)? else { return Ok(page) };
            for entry in rows.range((Bound::Excluded(uid), Bound::Unbounded))?.take(STEP) {
                let (_, value) = entry?;
                let (_, _, message, evidence) = value.value();
                page.push(row::decode(kind, message, evidence)?);
            }
            Ok(page)
        })
    }

    pub fn search(&self) -> Result<HistorySearch, FileError> {
        self.database.begin_read().map(HistorySearch).map_err(|error| FileError::unreadable(&self.path, error))
    }

    /// What has been pruned from it.
    pub fn dropped(&self) -> Result<Coverage, FileError> {
        span_table::read(&self.database).map_err(|error| FileError::unreadable(&self.path, error))
    }

    /// The bytes of all its tasks and Jobs.
    pub fn bytes(&self) -> Result<u64, FileError> {
        Ok(self.read(usage_by_namespace)?.values().sum())
    }

    /// Removes some of the rows that ended before `oldest`, or that don't fit in `max_bytes`. Returns how many.
    pub fn prune_some(&self, oldest: Timestamp, max_bytes: u64) -> Result<usize, FileError> {
        let usages = self.read(usage_by_namespace)?;
        let share = share::fair_share(usages.values().copied(), max_bytes);
        self.change(|change| {
            // Those that are too old go first, since that may be enough.
            let too_old = change.remove_ended_before(oldest.as_millisecond())?;
            match usages.iter().max_by_key(|(_, bytes)| **bytes) {
                Some((namespace, bytes)) if too_old == 0 && *bytes > share => change.free(namespace, bytes - share),
                _ => Ok(too_old),
            }
        })
    }

    /// Packs a section that has changed, for faster counts. Returns whether there was one.
    pub fn pack_some(&self) -> Result<bool, FileError> {
        self.change(|change| Ok(change.tasks.pack_one()? || change.jobs.pack_one()?))
    }

    /// Gives the file's free pages back to the file system.
    pub fn compact(&mut self) -> Result<(), FileError> {
        let compacted = self.database.compact(redb::CompactionMode::default());
        compacted.map(drop).map_err(|error| FileError::unwritable(&self.path, error.into()))
    }

    fn read<T>(&self, work: impl FnOnce(&ReadTransaction) -> Result<T, redb::Error>) -> Result<T, FileError> {
        work(&self.search()?.0).map_err(|error| FileError::unreadable(&self.path, error))
    }

    fn change<T>(&self, work: impl FnOnce(&mut HistoryChange<'_>) -> Result<T, redb::Error>) -> Result<T, FileError> {
        let write = || -> Result<T, redb::Error> {
            let mut transaction = self.database.begin_write()?;
            // Without this, the start after a crash would read the whole file.
            transaction.set_quick_repair(true);
            let mut change = HistoryChange {
                tasks: OpenShelf::open(&transaction, Kind::Task)?,
                jobs: OpenShelf::open(&transaction, Kind::Job)?,
                losses: Coverage::default(),
            };
            let result = work(&mut change)?;
            span_table::add(&transaction, &change.losses)?;
            drop(change);
            transaction.commit()?;
            Ok(result)
        };
        write().map_err(|error| FileError::unwritable(&self.path, error))
    }
}

impl<'t> HistoryChange<'t> {
    fn shelf(&mut self, kind: Kind) -> &mut OpenShelf<'t> {
        match kind {
            Kind::Task => &mut self.tasks,
            Kind::Job => &mut self.jobs,
        }
    }

    /// Removes a row for good, and returns its bytes.
    fn give_up(&mut self, kind: Kind, uid: &str) -> Result<u64, redb::Error> {
        let Some(lost) = self.shelf(kind).remove(uid)? else { return Ok(0) };
        self.losses.add_loss(Claim::Dropped, &lost);
        Ok(lost.encoded_len() as u64)
    }

    fn remove_ended_before(&mut self, oldest: i64) -> Result<usize, redb::Error> {
        let mut count = 0;
        for kind in [Kind::Task, Kind::Job] {
            for uid in self.shelf(kind).ended_before(oldest)? {
                self.give_up(kind, &uid)?;
                count += 1;
            }
        }
        Ok(count)
    }

    /// Removes the namespace's oldest rows, of either kind, until that has freed `bytes` or a step is full.
    fn free(&mut self, namespace: &str, bytes: u64) -> Result<usize, redb::Error> {
        let mut oldest = [self.tasks.oldest_of(namespace)?, self.jobs.oldest_of(namespace)?].concat();
        oldest.sort();
        let mut count = 0;
        let mut freed = 0;
        for (_, kind, uid) in oldest.into_iter().take(STEP) {
            if freed >= bytes {
                break;
            }
            freed += self.give_up(kind, &uid)?;
            count += 1;
        }
        Ok(count)
    }
}

fn is_indexed(transaction: &ReadTransaction, shelf: &Shelf) -> Result<bool, redb::Error> {
    let (briefs, ends) = outline(transaction, shelf.briefs)?;
    let (sections, _) = outline(transaction, shelf.sections)?;
    Ok((briefs == 0 || sections > 0) && (briefs, ends) == outline(transaction, shelf.facts)?)
}

/// A table's length, and the ends of its oldest and newest failure and success. Adding and pruning changes those.
fn outline<V: redb::Value + 'static>(
    transaction: &ReadTransaction,
    table: TableDefinition<'static, FactsKey<'static>, V>,
) -> Result<(u64, Vec<i64>), redb::Error> {
    let Some(table) = open_if_present(transaction, table)? else { return Ok((0, Vec::new())) };
    let mut ends = Vec::new();
    for succeeded in [false, true] {
        let mut entries = table.range((succeeded, i64::MIN, "")..(succeeded, i64::MAX, ""))?;
        for entry in [entries.next(), entries.next_back()].into_iter().flatten() {
            ends.push(entry?.0.value().1);
        }
    }
    Ok((table.len()?, ends))
}

fn usage_by_namespace(transaction: &ReadTransaction) -> Result<BTreeMap<String, u64>, redb::Error> {
    let mut usages = BTreeMap::new();
    for kind in [Kind::Task, Kind::Job] {
        let Some(table) = open_if_present(transaction, Shelf::of(kind).usage)? else { continue };
        for entry in table.iter()? {
            let (namespace, bytes) = entry?;
            *usages.entry(namespace.value().to_owned()).or_default() += bytes.value();
        }
    }
    Ok(usages)
}
