//! Creating, checking and opening a redb file of podherd's format.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use redb::{
    BackendError, Builder, Database, DatabaseError, Key, ReadOnlyTable, ReadTransaction, ReadableDatabase,
    ReadableTable, StorageBackend, TableDefinition, TableError, Value, WriteTransaction,
};

use crate::store::interface::StoreError;

pub type Rows = TableDefinition<'static, &'static str, (&'static [u8], &'static [u8])>;

const FORMAT: &str = "1";
const META: TableDefinition<&str, &str> = TableDefinition::new("meta");
/// UID → the `Task` in protobuf and its `Evidence` in JSON.
pub const TASKS: Rows = TableDefinition::new("tasks");
/// Namespace, or "" for all → the pods' `resourceVersion` that the tasks reflect.
pub const POSITIONS: TableDefinition<&str, &str> = TableDefinition::new("positions");
/// Everything is in memory anyway; this only has to hold the pages of one commit.
const CACHE_BYTES: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
#[error("data file {}: {problem}", path.display())]
pub struct FileError {
    path: PathBuf,
    problem: String,
    is_out_of_space: bool,
}

impl FileError {
    pub(super) fn new(path: &Path, problem: String) -> Self {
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

/// Runs work on files away from the threads that serve.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, FileError> + Send + 'static,
) -> Result<T, StoreError> {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result.map_err(StoreError::permanent),
        Err(error) => Err(StoreError::permanent(format!("cannot use the data directory: {error}"))),
    }
}

/// Opens a file that exists.
pub fn open(path: &Path) -> Result<Database, FileError> {
    builder().open(path).map_err(|error| FileError::new(path, unopenable(error)))
}

/// Opens or creates a file of this format, without reading it whole.
pub fn open_unchecked(path: &Path) -> Result<Database, FileError> {
    if !path.exists() {
        create(path).map_err(|error| FileError::unwritable(path, error))?;
    }
    let database = open(path)?;
    read_identity(&database).map_err(|problem| FileError::new(path, problem))?;
    Ok(database)
}

/// Opens a file of this format so that all writes, such as those of a recovery, stay in memory.
pub fn open_in_overlay(path: &Path) -> Result<Database, FileError> {
    let database = in_overlay(&builder(), path).map_err(|error| FileError::new(path, unopenable(error)))?;
    read_identity(&database).map_err(|problem| FileError::new(path, problem))?;
    Ok(database)
}

fn in_overlay(builder: &Builder, path: &Path) -> Result<Database, DatabaseError> {
    builder.create_with_backend(Overlay::on(path)?)
}

pub fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

/// The file gets its name only once it is whole, so that an empty or cut-off one is always damage.
pub fn create(path: &Path) -> Result<(), redb::Error> {
    let directory = File::open(std::path::absolute(path)?.with_file_name("."))?;
    // The lock keeps two processes from creating the file at once. Some file systems have none, which is no error.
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
pub fn inspect(path: &Path) -> Result<Option<String>, String> {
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
pub fn read_identity(database: &impl ReadableDatabase) -> Result<Option<String>, String> {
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

/// A table is made when it is first written, and an older file lacks the newer ones.
pub fn open_if_present<K: Key + 'static, V: Value + 'static>(
    transaction: &ReadTransaction,
    table: TableDefinition<'_, K, V>,
) -> Result<Option<ReadOnlyTable<K, V>>, redb::Error> {
    match transaction.open_table(table) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        table => Ok(Some(table?)),
    }
}

pub fn begin_write(database: &Database) -> Result<WriteTransaction, redb::Error> {
    let mut transaction = database.begin_write()?;
    // In one phase, a damaged last commit would pass for an interrupted one, and be dropped in silence.
    transaction.set_two_phase_commit(true);
    Ok(transaction)
}

pub fn write_meta(database: &Database, identity: Option<&str>) -> Result<(), redb::Error> {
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

/// A redb back end that keeps its writes in memory, so that recovery can be tried without touching the file.
#[derive(Debug)]
struct Overlay {
    file: File,
    changes: Mutex<OverlayWrites>,
}

#[derive(Debug)]
struct OverlayWrites {
    length: u64,
    /// Each one's offset and bytes, oldest first. Recovery makes only a few.
    writes: Vec<(u64, Vec<u8>)>,
}

impl Overlay {
    fn on(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let changes = OverlayWrites { length: file.metadata()?.len(), writes: Vec::new() };
        Ok(Self { file, changes: changes.into() })
    }
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes.lock().length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read_exact_at(out, offset)?;
        for (start, bytes) in &self.changes.lock().writes {
            let from = offset.max(*start);
            let written = bytes.iter().skip((from - start) as usize);
            let overlap = out.iter_mut().skip((from - offset) as usize);
            for (old, new) in overlap.zip(written) {
                *old = *new;
            }
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.changes.lock().length = length;
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.changes.lock().writes.push((offset, bytes.into()));
        Ok(())
    }
}
