//! The data file: one cluster's unfinished and retained tasks and Jobs. docs/store.md describes the format.

use std::{
    fmt::Display,
    fs::{self, File},
    io::ErrorKind,
    ops::Bound,
    path::{Path, PathBuf},
};

use redb::{
    Builder, Database, DatabaseError, ReadableDatabase, ReadableTable, ReadableTableMetadata, Table, TableDefinition,
    TableError, WriteTransaction,
};

use super::{Contents, overlay::Overlay, row};
use crate::{
    engine::{Batch, StoredTask},
    model::Version,
    work::Kind,
};

type Rows = TableDefinition<'static, &'static str, (&'static [u8], &'static [u8])>;

const FORMAT: &str = "1";
const META: TableDefinition<&str, &str> = TableDefinition::new("meta");
/// UID → the `Task` in protobuf and its `Evidence` in JSON.
const TASKS: Rows = TableDefinition::new("tasks");
/// Namespace, or "" for all → the pods' `resourceVersion` that the tasks reflect.
const POSITIONS: TableDefinition<&str, &str> = TableDefinition::new("positions");
/// The same two for Jobs. A file that was written before podherd knew Jobs lacks them.
const JOBS: Rows = TableDefinition::new("jobs");
const JOB_POSITIONS: TableDefinition<&str, &str> = TableDefinition::new("job_positions");
/// Everything is in memory anyway; this only has to hold the pages of one commit.
const CACHE_BYTES: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
#[error("data file {}: {problem}", path.display())]
pub struct StoreError {
    path: PathBuf,
    problem: String,
    is_out_of_space: bool,
}

impl StoreError {
    fn new(path: &Path, problem: String) -> Self {
        Self { path: path.into(), problem, is_out_of_space: false }
    }

    pub(super) fn unreadable(path: &Path, error: impl Display) -> Self {
        Self::new(path, damaged(error))
    }

    pub(super) fn unwritable(path: &Path, error: redb::Error) -> Self {
        let is_out_of_space = matches!(&error, redb::Error::Io(error)
            if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge));
        Self { is_out_of_space, ..Self::new(path, format!("cannot write to it: {error}")) }
    }

    pub(super) fn is_out_of_space(&self) -> bool {
        self.is_out_of_space
    }
}

pub struct Store {
    path: PathBuf,
    database: Database,
}

impl Store {
    /// Checks, without writing, that the file is absent or usable for the cluster `identity`.
    pub fn check(path: &Path, identity: Option<&str>) -> Result<(), StoreError> {
        if !path.exists() {
            return Ok(());
        }
        let stored = inspect(path).map_err(|problem| StoreError::new(path, problem))?;
        match (stored, identity) {
            (Some(stored), Some(identity)) if stored != identity => {
                let problem = format!(
                    "it belongs to another cluster (kube-system UID {stored}, not {identity}); \
                     give this cluster another name or data directory"
                );
                Err(StoreError::new(path, problem))
            }
            _ => Ok(()),
        }
    }

    /// Opens or creates the file. `identity` is `None` where podherd may not read the cluster's.
    pub fn open(path: &Path, identity: Option<&str>) -> Result<(Self, Contents), StoreError> {
        if !path.exists() {
            create(path).map_err(|error| StoreError::unwritable(path, error))?;
        }
        Self::check(path, identity)?;
        let store = Self::reopen(path)?;
        let contents = store.contents()?;
        if identity.is_none() || read_identity(&store.database).is_ok_and(|stored| stored.is_some()) {
            return Ok((store, contents));
        }
        match write_meta(&store.database, identity).map_err(|error| StoreError::unwritable(path, error)) {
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
    pub(super) fn read(path: &Path, identity: Option<&str>) -> Result<Contents, StoreError> {
        Self::check(path, identity)?;
        Self { path: path.into(), database: open_in_overlay(path)? }.contents()
    }

    /// Opens a file that has been checked.
    pub(super) fn reopen(path: &Path) -> Result<Self, StoreError> {
        let database = builder().open(path).map_err(|error| StoreError::new(path, unopenable(error)))?;
        Ok(Self { path: path.into(), database })
    }

    /// The cluster that a usable file belongs to, if it says.
    pub(super) fn identity_of(path: &Path) -> Option<String> {
        inspect(path).ok()?
    }

    /// Returns once the batch is on disk.
    pub fn write(&self, batch: &Batch) -> Result<(), StoreError> {
        write(&self.database, batch).map_err(|error| StoreError::unwritable(&self.path, error))
    }

    /// Gives the file's free pages back to the file system.
    pub(super) fn compact(&mut self) -> Result<(), StoreError> {
        let compacted = self.database.compact(redb::CompactionMode::default());
        compacted.map(drop).map_err(|error| StoreError::unwritable(&self.path, error.into()))
    }

    pub(super) fn contents(&self) -> Result<Contents, StoreError> {
        read_contents(&self.database).map_err(|error| StoreError::unreadable(&self.path, error))
    }

    /// Those of the tasks that the file has.
    pub(super) fn get_many<'a>(&self, uids: impl Iterator<Item = &'a str>) -> Result<Vec<StoredTask>, StoreError> {
        let read = || -> Result<Vec<StoredTask>, redb::Error> {
            let table = self.database.begin_read()?.open_table(TASKS)?;
            let mut tasks = Vec::new();
            for uid in uids {
                if let Some(value) = table.get(uid)? {
                    let (task, evidence) = value.value();
                    tasks.push(row::decode(Kind::Task, task, evidence)?);
                }
            }
            Ok(tasks)
        };
        read().map_err(|error| StoreError::unreadable(&self.path, error))
    }
}

/// Opens or creates a file of this format, without reading it whole.
pub(super) fn open_unchecked(path: &Path) -> Result<Database, StoreError> {
    if !path.exists() {
        create(path).map_err(|error| StoreError::unwritable(path, error))?;
    }
    let database = Store::reopen(path)?.database;
    read_identity(&database).map_err(|problem| StoreError::new(path, problem))?;
    Ok(database)
}

/// Opens a file of this format so that all writes, such as those of a recovery, stay in memory.
pub(super) fn open_in_overlay(path: &Path) -> Result<Database, StoreError> {
    let database = in_overlay(&builder(), path).map_err(|error| StoreError::new(path, unopenable(error)))?;
    read_identity(&database).map_err(|problem| StoreError::new(path, problem))?;
    Ok(database)
}

fn in_overlay(builder: &Builder, path: &Path) -> Result<Database, DatabaseError> {
    builder.create_with_backend(Overlay::on(path)?)
}

pub(super) fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

/// The file gets its name only once it is whole, so that an empty or cut-off one is always damage.
fn create(path: &Path) -> Result<(), redb::Error> {
    let directory = File::open(std::path::absolute(path)?.with_file_name("."))?;
    // Where a file system has no such lock, only two first starts at one moment can clash.
    let _ = directory.lock();
    if path.exists() {
        return Ok(());
    }
    let unfinished = path.with_added_extension("new");
    File::create(&unfinished)?;
    write_meta(&builder().create(&unfinished)?, None)?;
    fs::rename(&unfinished, path)?;
    // Syncs the directory, so that a power cut can't undo the rename.
    Ok(directory.sync_all()?)
}

/// Verifies the file's checksums and format without writing. Returns the cluster that it belongs to, if it says.
fn inspect(path: &Path) -> Result<Option<String>, String> {
    // Without its checksums, redb trusts what it reads, and may panic.
    let mut builder = builder();
    builder.set_check_integrity_on_open(true);
    match builder.open_read_only(path) {
        Ok(database) => read_identity(&database),
        // After a crash it can be read only once it is recovered, which writes.
        Err(DatabaseError::RepairAborted) => read_identity(&in_overlay(&builder, path).map_err(unopenable)?),
        Err(error) => Err(unopenable(error)),
    }
}

/// Fails unless the file has this podherd's format.
fn read_identity(database: &impl ReadableDatabase) -> Result<Option<String>, String> {
    let meta = database.begin_read().map_err(damaged)?.open_table(META).map_err(damaged)?;
    let get = |key| meta.get(key).map(|value| value.map(|value| value.value().to_owned())).map_err(damaged);
    match get("format")? {
        None => Err(damaged("it has no format version")),
        Some(format) if format != FORMAT => Err(format!(
            "it has format version {format}, and this podherd reads {FORMAT}; run the newer podherd that wrote it"
        )),
        Some(_) => get("cluster"),
    }
}

fn begin_write(database: &Database) -> Result<WriteTransaction, redb::Error> {
    let mut transaction = database.begin_write()?;
    // In one phase, a damaged last commit would pass for an interrupted one, and be dropped in silence.
    transaction.set_two_phase_commit(true);
    Ok(transaction)
}

fn write_meta(database: &Database, identity: Option<&str>) -> Result<(), redb::Error> {
    let transaction = begin_write(database)?;
    {
        let mut meta = transaction.open_table(META)?;
        meta.insert("format", FORMAT)?;
        if let Some(identity) = identity {
            meta.insert("cluster", identity)?;
        }
        transaction.open_table(TASKS)?;
        transaction.open_table(POSITIONS)?;
    }
    Ok(transaction.commit()?)
}

fn read_contents(database: &Database) -> Result<Contents, redb::Error> {
    let transaction = database.begin_read()?;
    let mut contents = Contents::default();
    let has_jobs = !matches!(transaction.open_table(JOBS), Err(TableError::TableDoesNotExist(_)));
    let kinds = [
        (Kind::Task, TASKS, POSITIONS, &mut contents.positions),
        (Kind::Job, JOBS, JOB_POSITIONS, &mut contents.job_positions),
    ];
    for (kind, rows, stored_positions, positions) in kinds {
        if kind == Kind::Job && !has_jobs {
            continue;
        }
        for entry in transaction.open_table(rows)?.iter()? {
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
    Ok(transaction.commit()?)
}

/// Writes the rows of this kind, and removes what the batch removes.
fn write_rows(table: &mut Table<'_, &str, (&[u8], &[u8])>, kind: Kind, batch: &Batch) -> Result<(), redb::Error> {
    let changes = batch.tasks.iter().filter(|(_, row)| row.as_ref().is_none_or(|(snapshot, _)| snapshot.kind == kind));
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

fn unopenable(error: DatabaseError) -> String {
    match error {
        DatabaseError::DatabaseAlreadyOpen => {
            "another process has it open; each replica needs a data directory of its own".into()
        }
        DatabaseError::Storage(redb::StorageError::Io(error))
            if !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
        {
            format!("cannot open it: {error}")
        }
        other => damaged(other),
    }
}

fn damaged(error: impl Display) -> String {
    format!(
        "it is damaged or not podherd's ({error}); restore it, or move it away to start without the stored verdicts"
    )
}
