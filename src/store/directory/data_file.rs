//! The data file: one cluster's unfinished and retained tasks and Jobs.

use std::{
    ops::Bound,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use redb::{Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, Table, TableDefinition};

use super::{
    redb_file::{
        self, FileError, POSITIONS, Rows, TASKS, begin_write, create, inspect, open_if_present, open_in_overlay,
        read_identity, write_meta,
    },
    span_table,
};
use crate::{
    engine::{Batch, StoredRow},
    model::Version,
    search::Coverage,
    store::{interface::Contents, row},
    work::Kind,
};

/// As `TASKS` and `POSITIONS`, for Jobs. A file that was written before podherd knew Jobs lacks them.
const JOBS: Rows = TableDefinition::new("jobs");
const JOB_POSITIONS: TableDefinition<&str, &str> = TableDefinition::new("job_positions");

pub struct DataFile {
    path: PathBuf,
    database: Database,
}

impl DataFile {
    /// Checks, without writing, that the file is absent or usable for the cluster `identity`.
    pub fn check(path: &Path, identity: Option<&str>) -> Result<(), FileError> {
        if !path.exists() {
            return Ok(());
        }
        let stored = inspect(path).map_err(|problem| FileError::new(path, problem))?;
        match (stored, identity) {
            (Some(stored), Some(identity)) if stored != identity => {
                let problem = format!(
                    "it belongs to another cluster (kube-system UID {stored}, not {identity}); \
                     give this cluster another name or data directory"
                );
                Err(FileError::new(path, problem))
            }
            _ => Ok(()),
        }
    }

    /// Opens or creates the file. `identity` is `None` where podherd may not read the cluster's.
    pub fn open(path: &Path, identity: Option<&str>) -> Result<(Self, Contents), FileError> {
        if !path.exists() {
            create(path).map_err(|error| FileError::unwritable(path, error))?;
        }
        Self::check(path, identity)?;
        let store = Self::reopen(path)?;
        let contents = store.contents()?;
        if identity.is_none() || read_identity(&store.database).is_ok_and(|stored| stored.is_some()) {
            return Ok((store, contents));
        }
        match write_meta(&store.database, identity).map_err(|error| FileError::unwritable(path, error)) {
            Ok(()) => Ok((store, contents)),
            // On a full disk podherd has to start, so that it can make room. A later start records the cluster.
            Err(error) if error.is_out_of_space() => {
                drop(store);
                Ok((Self::reopen(path)?, contents))
            }
            Err(error) => Err(error),
        }
    }

    /// Reads a file and leaves it as it is.
    pub fn read(path: &Path, identity: Option<&str>) -> Result<(Contents, Coverage), FileError> {
        Self::check(path, identity)?;
        let file = Self { path: path.into(), database: open_in_overlay(path)? };
        Ok((file.contents()?, file.coverage()?))
    }

    /// Opens a file that has been checked.
    pub(super) fn reopen(path: &Path) -> Result<Self, FileError> {
        Ok(Self { path: path.into(), database: redb_file::open(path)? })
    }

    /// The cluster that a usable file belongs to, if it says.
    pub(super) fn identity_of(path: &Path) -> Option<String> {
        inspect(path).ok()?
    }

    /// Returns once the batch is on disk.
    pub fn write(&self, batch: &Batch) -> Result<(), FileError> {
        write(&self.database, batch).map_err(|error| FileError::unwritable(&self.path, error))
    }

    /// Gives the file's free pages back to the file system.
    pub(super) fn compact(&mut self) -> Result<(), FileError> {
        let compacted = self.database.compact(redb::CompactionMode::default());
        compacted.map(drop).map_err(|error| FileError::unwritable(&self.path, error.into()))
    }

    pub(super) fn contents(&self) -> Result<Contents, FileError> {
        read_contents(&self.database).map_err(|error| FileError::unreadable(&self.path, error))
    }

    pub(super) fn coverage(&self) -> Result<Coverage, FileError> {
        span_table::read(&self.database).map_err(|error| FileError::unreadable(&self.path, error))
    }

    /// Takes back what the spans say of the time after `now`. They were written by a clock that was ahead.
    pub(super) fn end_spans_by(&self, now: Timestamp) -> Result<(), FileError> {
        let stored = self.coverage()?;
        let credible = stored.not_after(now);
        let write = || -> Result<(), redb::Error> {
            let transaction = begin_write(&self.database)?;
            span_table::replace(&transaction, &credible)?;
            Ok(transaction.commit()?)
        };
        if credible == stored { Ok(()) } else { write().map_err(|error| FileError::unwritable(&self.path, error)) }
    }

    /// The tasks and Jobs that the file has under these UIDs.
    pub(super) fn get_many(&self, uids: &[&str]) -> Result<Vec<StoredRow>, FileError> {
        let read = || -> Result<Vec<StoredRow>, redb::Error> {
            let transaction = self.database.begin_read()?;
            let mut found = Vec::new();
            for (kind, rows) in [(Kind::Task, TASKS), (Kind::Job, JOBS)] {
                let Some(table) = open_if_present(&transaction, rows)? else { continue };
                for uid in uids {
                    if let Some(value) = table.get(*uid)? {
                        let (message, evidence) = value.value();
                        found.push(row::decode(kind, message, evidence)?);
                    }
                }
            }
            Ok(found)
        };
        read().map_err(|error| FileError::unreadable(&self.path, error))
    }
}

fn read_contents(database: &Database) -> Result<Contents, redb::Error> {
    let transaction = database.begin_read()?;
    let mut contents = Contents::default();
    let kinds = [
        (Kind::Task, TASKS, POSITIONS, &mut contents.positions),
        (Kind::Job, JOBS, JOB_POSITIONS, &mut contents.job_positions),
    ];
    for (kind, rows, stored_positions, positions) in kinds {
        let Some(rows) = open_if_present(&transaction, rows)? else { continue };
        for entry in rows.iter()? {
            let (_, value) = entry?;
            let (message, evidence) = value.value();
            contents.tasks.push(row::decode(kind, message, evidence)?);
        }
        for entry in transaction.open_table(stored_positions)?.iter()? {
            let (namespace, version) = entry?;
            positions.insert(namespace.value().into(), Version(version.value().into()));
        }
    }
    Ok(contents)
}

fn write(database: &Database, batch: &Batch) -> Result<(), redb::Error> {
    let transaction = begin_write(database)?;
    let kinds =
        [(Kind::Task, TASKS, POSITIONS, &batch.positions), (Kind::Job, JOBS, JOB_POSITIONS, &batch.job_positions)];
    for (kind, rows, stored_positions, positions) in kinds {
        write_rows(&mut transaction.open_table(rows)?, kind, batch)?;
        let mut stored_positions = transaction.open_table(stored_positions)?;
        for (namespace, version) in positions {
            stored_positions.insert(&**namespace, &*version.0)?;
        }
    }
    span_table::add(&transaction, &batch.coverage)?;
    Ok(transaction.commit()?)
}

/// Writes the rows of this kind, and removes what the batch removes.
fn write_rows(table: &mut Table<'_, &str, (&[u8], &[u8])>, kind: Kind, batch: &Batch) -> Result<(), redb::Error> {
    let changes =
        batch.changed.iter().filter(|(_, row)| row.as_ref().is_none_or(|(snapshot, _)| snapshot.kind == kind));
    if table.is_empty()? {
        // The first batch has every task. Appended in order, they fill each page once.
        let mut end = table.upper_bound_mut(Bound::<&str>::Unbounded)?;
        for (uid, row) in changes.filter_map(|(uid, row)| Some((uid, row.as_ref()?))) {
            let (task, evidence) = row::encode(row)?;
            end.insert_before(&**uid, (&*task, &*evidence))?;
        }
        return Ok(end.close()?);
    }
    for (uid, row) in changes {
        match row.as_ref().map(row::encode).transpose()? {
            Some((task, evidence)) => table.insert(&**uid, (&*task, &*evidence))?,
            None => table.remove(&**uid)?,
        };
    }
    Ok(())
}
