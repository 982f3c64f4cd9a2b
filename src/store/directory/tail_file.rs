//! Log tails in a file beside the data file, or in memory where there is no store.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError, backends::InMemoryBackend};

use super::redb_file::{self, FileError, blocking};
use crate::{
    model::Uid,
    store::interface::{LogTail, StoreError, StoredItem, TailStore},
};

/// By UID: the container, the note and the log's bytes.
const TAILS: TableDefinition<&str, (&str, &str, &[u8])> = TableDefinition::new("tails");
/// By UID: the namespace, when the tail was kept in milliseconds, and its size. Pruning reads only these.
const SIZES: TableDefinition<&str, (&str, i64, u64)> = TableDefinition::new("tail_sizes");

#[derive(Clone)]
pub struct TailFile {
    /// `None` for one in memory.
    path: Option<PathBuf>,
    /// `None` until it is needed, and again after a failure.
    database: Arc<Mutex<Option<Database>>>,
}

#[async_trait]
impl TailStore for TailFile {
    async fn put(&self, item: StoredItem, tail: LogTail) -> Result<(), StoreError> {
        self.change(move |database| {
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
        .await
    }

    async fn get(&self, uid: &Uid) -> Result<Option<LogTail>, StoreError> {
        let uid = uid.clone();
        self.read(move |database| {
            let found = database.begin_read()?.open_table(TAILS)?.get(&*uid)?.map(|stored| {
                let (container, note, data) = stored.value();
                LogTail { container: container.into(), note: note.into(), data: data.into() }
            });
            Ok(found)
        })
        .await
    }

    async fn list(&self) -> Result<Vec<StoredItem>, StoreError> {
        self.read(|database| {
            let mut items = Vec::new();
            for entry in database.begin_read()?.open_table(SIZES)?.iter()? {
                let (uid, size) = entry?;
                let (namespace, time, bytes) = size.value();
                items.push(StoredItem { uid: uid.value().into(), namespace: namespace.into(), time, bytes });
            }
            Ok(items)
        })
        .await
    }

    async fn remove(&self, uids: Vec<Uid>) -> Result<(), StoreError> {
        self.change(move |database| {
            let transaction = database.begin_write()?;
            {
                let mut tails = transaction.open_table(TAILS)?;
                let mut sizes = transaction.open_table(SIZES)?;
                for uid in uids {
                    tails.remove(&*uid)?;
                    sizes.remove(&*uid)?;
                }
            }
            Ok(transaction.commit()?)
        })
        .await
    }

    async fn own_time(&self) -> Result<Option<Timestamp>, StoreError> {
        Ok(None)
    }
}

impl TailFile {
    pub fn in_memory() -> Self {
        Self { path: None, database: Arc::default() }
    }

    pub(super) fn beside(data_file: &Path) -> Self {
        Self { path: Some(Self::path_beside(data_file)), database: Arc::default() }
    }

    /// Opens the file beside `data_file`, if there is one, so that nothing is ever written to it.
    pub fn open_to_read(data_file: &Path) -> Result<Self, FileError> {
        let path = Self::path_beside(data_file);
        let database = path.exists().then(|| redb_file::open_in_overlay(&path)).transpose()?;
        Ok(Self { path: Some(path), database: Arc::new(database.into()) })
    }

    pub(super) fn path_beside(data_file: &Path) -> PathBuf {
        data_file.with_extension("logs")
    }

    /// Removes the file, to make room on a full disk. Returns whether there was one.
    pub(super) fn discard(&self) -> bool {
        let mut database = self.database.lock();
        *database = None;
        self.path.as_ref().is_some_and(|path| fs::remove_file(path).is_ok())
    }

    /// Reads without creating the file. Where nothing was ever kept, the result is empty.
    async fn read<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, redb::Error> + Send + 'static,
    ) -> Result<T, StoreError> {
        let this = self.clone();
        blocking(move || {
            if this.database.lock().is_none() && !this.path.as_deref().is_some_and(Path::exists) {
                return Ok(T::default());
            }
            this.with_database(|database| match database.begin_read()?.open_table(TAILS) {
                Err(TableError::TableDoesNotExist(_)) => Ok(T::default()),
                _ => work(database),
            })
        })
        .await
    }

    async fn change(
        &self,
        work: impl FnOnce(&Database) -> Result<(), redb::Error> + Send + 'static,
    ) -> Result<(), StoreError> {
        let this = self.clone();
        blocking(move || this.with_database(work)).await
    }

    fn with_database<T>(&self, work: impl FnOnce(&Database) -> Result<T, redb::Error>) -> Result<T, FileError> {
        let name = self.path.as_deref().unwrap_or(Path::new("(memory)"));
        let mut slot = self.database.lock();
        let database = match slot.take() {
            Some(database) => database,
            None => self.open(name)?,
        };
        let result = work(&database).map_err(|error| FileError::unwritable(name, error))?;
        *slot = Some(database);
        Ok(result)
    }

    fn open(&self, name: &Path) -> Result<Database, FileError> {
        let Some(path) = &self.path else {
            let created = redb_file::builder().create_with_backend(InMemoryBackend::new());
            return created.map_err(|error| FileError::unwritable(name, error.into()));
        };
        let database = redb_file::open_unchecked(path)?;
        // Logs can hold secrets.
        fs::set_permissions(path, Permissions::from_mode(0o600))
            .map_err(|error| FileError::unwritable(path, error.into()))?;
        Ok(database)
    }
}
