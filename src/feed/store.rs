//! One cluster's tasks on disk. docs/operations.md describes the format.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::{self, File},
    ops::Bound,
    path::{Path, PathBuf},
    sync::Arc,
};

use prost::Message;
use redb::{
    Builder, Database, DatabaseError, ReadableDatabase, ReadableTable, ReadableTableMetadata, Table, TableDefinition,
    WriteTransaction,
};

use super::draft::Draft;
use crate::{
    api::Task,
    model::{Uid, Version},
    task::{Evidence, Snapshot},
};

const FORMAT: &str = "1";
const META: TableDefinition<&str, &str> = TableDefinition::new("meta");
/// UID → the `Task` in protobuf and its `Evidence` in JSON.
const TASKS: TableDefinition<&str, (&[u8], &[u8])> = TableDefinition::new("tasks");
/// Namespace, or "" for all → the pods' `resourceVersion` that the tasks reflect.
const POSITIONS: TableDefinition<&str, &str> = TableDefinition::new("positions");
/// Everything is in memory anyway; this only has to hold the pages of one commit.
const CACHE_BYTES: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
#[error("data file {}: {problem}", path.display())]
pub struct StoreError {
    path: PathBuf,
    problem: String,
}

pub struct Store {
    path: PathBuf,
    database: Database,
}

#[derive(Default)]
pub struct Contents {
    pub tasks: Vec<(Arc<Snapshot>, Evidence)>,
    pub positions: BTreeMap<String, Version>,
}

type Row = (Arc<Snapshot>, Option<Box<Evidence>>);

/// All that changed since the last batch, so that what is on disk is always one moment's state.
#[derive(Default)]
pub struct Batch {
    /// `None` removes the task.
    pub tasks: BTreeMap<Uid, Option<Row>>,
    pub positions: BTreeMap<String, Version>,
}

impl Store {
    /// Checks, without writing, that the file is absent or usable for the cluster `identity`.
    pub fn check(path: &Path, identity: Option<&str>) -> Result<(), StoreError> {
        check(path, identity).map_err(|problem| StoreError { path: path.into(), problem })
    }

    /// Opens or creates the file. `identity` is `None` where podherd may not read the cluster's.
    pub fn open(path: &Path, identity: Option<&str>) -> Result<(Self, Contents), StoreError> {
        let open = || {
            if !path.exists() {
                create(path).map_err(unwritable)?;
            }
            check(path, identity)?;
            let database = builder().open(path).map_err(unopenable)?;
            let contents = read(&database).map_err(damaged)?;
            write_meta(&database, identity).map_err(unwritable)?;
            Ok((Self { path: path.into(), database }, contents))
        };
        open().map_err(|problem| StoreError { path: path.into(), problem })
    }

    /// Returns once the batch is on disk.
    pub fn write(&self, batch: &Batch) -> Result<(), StoreError> {
        write(&self.database, batch).map_err(|error| StoreError { path: self.path.clone(), problem: unwritable(error) })
    }
}

fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

/// The file gets its name only once it is whole, so that an empty or cut-off one is always damage.
fn create(path: &Path) -> anyhow::Result<()> {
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
    // Or a power cut could take the name away again.
    Ok(directory.sync_all()?)
}

fn check(path: &Path, identity: Option<&str>) -> Result<(), String> {
    if !path.exists() {
        return Ok(());
    }
    // Without its checksums, redb trusts what it reads, and may panic.
    let mut builder = builder();
    builder.set_check_integrity_on_open(true);
    match builder.open_read_only(path) {
        Ok(database) => check_meta(&database, identity),
        // After a crash it can be read only once it is recovered, which writes.
        Err(DatabaseError::RepairAborted) => {
            let recovered = Draft::of(path).map_err(Into::into).and_then(|draft| builder.create_with_backend(draft));
            check_meta(&recovered.map_err(unopenable)?, identity)
        }
        Err(error) => Err(unopenable(error)),
    }
}

fn check_meta(database: &impl ReadableDatabase, identity: Option<&str>) -> Result<(), String> {
    let meta = database.begin_read().map_err(damaged)?.open_table(META).map_err(damaged)?;
    let get = |key| meta.get(key).map(|value| value.map(|value| value.value().to_owned())).map_err(damaged);
    match (get("format")?, get("cluster")?.zip(identity)) {
        (None, _) => Err(damaged("it has no format version")),
        (Some(format), _) if format != FORMAT => Err(format!(
            "it has format version {format}, and this podherd reads {FORMAT}; run the newer podherd that wrote it"
        )),
        (_, Some((stored, identity))) if stored != identity => Err(format!(
            "it belongs to another cluster (kube-system UID {stored}, not {identity}); give this cluster another name or data directory"
        )),
        _ => Ok(()),
    }
}

fn begin_write(database: &Database) -> anyhow::Result<WriteTransaction> {
    let mut transaction = database.begin_write()?;
    // In one phase, a damaged last commit would pass for an interrupted one, and be dropped in silence.
    transaction.set_two_phase_commit(true);
    Ok(transaction)
}

fn write_meta(database: &Database, identity: Option<&str>) -> anyhow::Result<()> {
    let transaction = begin_write(database)?;
    {
        let mut meta = transaction.open_table(META)?;
        meta.insert("format", FORMAT)?;
        identity.map(|identity| meta.insert("cluster", identity)).transpose()?;
        transaction.open_table(TASKS)?;
        transaction.open_table(POSITIONS)?;
    }
    Ok(transaction.commit()?)
}

fn read(database: &Database) -> anyhow::Result<Contents> {
    let (transaction, mut contents) = (database.begin_read()?, Contents::default());
    for row in transaction.open_table(TASKS)?.iter()? {
        let (_, value) = row?;
        let (task, evidence) = value.value();
        contents.tasks.push((Snapshot::from_task(Task::decode(task)?).into(), serde_json::from_slice(evidence)?));
    }
    for row in transaction.open_table(POSITIONS)?.iter()? {
        let (namespace, version) = row?;
        contents.positions.insert(namespace.value().into(), Version(version.value().into()));
    }
    Ok(contents)
}

fn write(database: &Database, batch: &Batch) -> anyhow::Result<()> {
    let transaction = begin_write(database)?;
    {
        write_tasks(&mut transaction.open_table(TASKS)?, batch)?;
        let mut positions = transaction.open_table(POSITIONS)?;
        for (namespace, version) in &batch.positions {
            positions.insert(&**namespace, &*version.0)?;
        }
    }
    Ok(transaction.commit()?)
}

fn write_tasks(table: &mut Table<'_, &str, (&[u8], &[u8])>, batch: &Batch) -> anyhow::Result<()> {
    if table.is_empty()? {
        // The first batch has every task. Appended in order, they fill each page once.
        let mut end = table.upper_bound_mut(Bound::<&str>::Unbounded)?;
        for (uid, row) in batch.tasks.iter().filter_map(|(uid, row)| Some((uid, row.as_ref()?))) {
            let (task, evidence) = encode(row)?;
            end.insert_before(&**uid, (&*task, &*evidence))?;
        }
        return Ok(end.close()?);
    }
    for (uid, row) in &batch.tasks {
        match row.as_ref().map(encode).transpose()? {
            Some((task, evidence)) => table.insert(&**uid, (&*task, &*evidence))?,
            None => table.remove(&**uid)?,
        };
    }
    Ok(())
}

fn encode((snapshot, evidence): &Row) -> serde_json::Result<(Vec<u8>, Vec<u8>)> {
    Ok((snapshot.encoded().concat(), evidence.as_ref().map_or_else(|| Ok("{}".into()), serde_json::to_vec)?))
}

fn unopenable(error: DatabaseError) -> String {
    match error {
        DatabaseError::DatabaseAlreadyOpen => {
            "another process has it open; each replica needs a data directory of its own".into()
        }
        DatabaseError::Storage(redb::StorageError::Io(error))
            if !matches!(error.kind(), std::io::ErrorKind::InvalidData | std::io::ErrorKind::UnexpectedEof) =>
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

fn unwritable(error: anyhow::Error) -> String {
    format!("cannot write to it: {error}")
}
