//! Log tails in a file beside the data file, or in memory where there is no store.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError, backends::InMemoryBackend};

use super::{StoreError, Tail, file, room::Item};

/// By UID: the container, the note and the log's bytes.
const TAILS: TableDefinition<&str, (&str, &str, &[u8])> = TableDefinition::new("tails");
/// By UID: the namespace, when the tail was kept in milliseconds, and its size. Pruning reads only these.
const SIZES: TableDefinition<&str, (&str, i64, u64)> = TableDefinition::new("tail_sizes");

pub struct TailFile {
    /// `None` for one in memory.
    path: Option<PathBuf>,
    /// `None` until it is needed, and again after a failure.
    database: Mutex<Option<Database>>,
}

impl TailFile {
    pub fn path_beside(data_file: &Path) -> PathBuf {
        data_file.with_extension("logs")
    }

    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path, database: Mutex::new(None) }
    }

    /// Keeps a tail. An empty one does not replace one that has lines.
    pub fn put(&self, item: &Item, tail: &Tail) -> Result<(), StoreError> {
        self.with_database(|database| {
            let transaction = database.begin_write()?;
            {
                let mut tails = transaction.open_table(TAILS)?;
                let has_lines = tails.get(&*item.uid)?.is_some_and(|stored| !stored.value().2.is_empty());
                if has_lines && tail.data.is_empty() {
                    return Ok(());
                }
                tails.insert(&*item.uid, (&*tail.container, &*tail.note, &*tail.data))?;
                transaction.open_table(SIZES)?.insert(&*item.uid, (item.namespace.as_str(), item.time, item.bytes))?;
            }
            Ok(transaction.commit()?)
        })
    }

    pub fn get(&self, uid: &str) -> Result<Option<Tail>, StoreError> {
        self.read(|database| {
            let found = database.begin_read()?.open_table(TAILS)?.get(uid)?.map(|stored| {
                let (container, note, data) = stored.value();
                Tail { container: container.into(), note: note.into(), data: data.into() }
            });
            Ok(found)
        })
    }

    pub fn list(&self) -> Result<Vec<Item>, StoreError> {
        self.read(|database| {
            let mut items = Vec::new();
            for entry in database.begin_read()?.open_table(SIZES)?.iter()? {
                let (uid, size) = entry?;
                let (namespace, time, bytes) = size.value();
                items.push(Item { uid: uid.value().into(), namespace: namespace.into(), time, bytes });
            }
            Ok(items)
        })
    }

    pub fn remove(&self, uids: &[String]) -> Result<(), StoreError> {
        self.with_database(|database| {
            let transaction = database.begin_write()?;
            {
                let (mut tails, mut sizes) = (transaction.open_table(TAILS)?, transaction.open_table(SIZES)?);
                for uid in uids {
                    tails.remove(&**uid)?;
                    sizes.remove(&**uid)?;
                }
            }
            Ok(transaction.commit()?)
        })
    }

    /// Removes the file, to make room on a full disk. Returns whether there was one.
    pub fn discard(&self) -> bool {
        let mut database = self.database.lock();
        *database = None;
        self.path.as_ref().is_some_and(|path| fs::remove_file(path).is_ok())
    }

    /// Reads without creating the file. Where nothing was ever kept, the result is empty.
    fn read<T: Default>(&self, work: impl FnOnce(&Database) -> Result<T, redb::Error>) -> Result<T, StoreError> {
        if self.database.lock().is_none() && !self.path.as_deref().is_some_and(Path::exists) {
            return Ok(T::default());
        }
        self.with_database(|database| match database.begin_read()?.open_table(TAILS) {
            Err(TableError::TableDoesNotExist(_)) => Ok(T::default()),
            _ => work(database),
        })
    }

    fn with_database<T>(&self, work: impl FnOnce(&Database) -> Result<T, redb::Error>) -> Result<T, StoreError> {
        let name = self.path.as_deref().unwrap_or(Path::new("(memory)"));
        let mut slot = self.database.lock();
        let database = match slot.take() {
            Some(database) => database,
            None => self.open(name)?,
        };
        let result = work(&database).map_err(|error| StoreError::unwritable(name, error))?;
        *slot = Some(database);
        Ok(result)
    }

    fn open(&self, name: &Path) -> Result<Database, StoreError> {
        let Some(path) = &self.path else {
            let created = file::builder().create_with_backend(InMemoryBackend::new());
            return created.map_err(|error| StoreError::unwritable(name, error.into()));
        };
        let database = file::open_unchecked(path)?;
        // Logs can hold secrets.
        fs::set_permissions(path, Permissions::from_mode(0o600))
            .map_err(|error| StoreError::unwritable(path, error.into()))?;
        Ok(database)
    }
}
