//! The store in a data directory: a data file, and beside it files for the history and for log tails.

mod data_file;
mod full_disk;
mod history_file;
mod history_packs;
mod history_search;
mod history_tables;
mod redb_file;
mod room;
mod span_table;
mod tail_file;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};

pub(super) use self::redb_file::blocking;
pub use self::{data_file::DataFile, history_file::HistoryFile, tail_file::TailFile};
use self::{
    full_disk::GivenUp,
    history_search::HistorySearch,
    redb_file::FileError,
    room::{DiskShare, Reserve},
};
use super::{
    interface::{Contents, HistoryLimits, News, Scope, Search, Store, StoreError, TailStore},
    row,
};
use crate::{
    engine::{Batch, Row, StoredRow},
    model::time,
    search::{Claim, Coverage, Criteria, Dimension, Doubts, Page, Sieve, Summary, Tally, TooMuch},
    work::{Kind, Snapshot},
};

/// Where one cluster's data file is.
#[derive(Clone)]
pub struct DataPath {
    pub path: PathBuf,
    /// The files of all configured clusters. Any other in the directory may be this cluster's under an earlier name.
    pub in_use: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct DataDirectory {
    path: PathBuf,
    limits: HistoryLimits,
    files: Arc<Mutex<OpenFiles>>,
    /// Searches hold this for reading, so that making room can wait until none has the history open. Lock `files` first.
    searches: Arc<RwLock<()>>,
    tails: TailFile,
}

struct OpenFiles {
    /// `None` from a failed write until it is opened again.
    data: Option<DataFile>,
    history: Option<HistoryFile>,
    /// `None` while room is made, and where the file system can't set space aside.
    reserve: Option<Reserve>,
    disk_share: DiskShare,
    /// The disk has been full, so very large sets of labels are no longer stored.
    strips_labels: bool,
    given_up: GivenUp,
}

#[async_trait]
impl Store for DataDirectory {
    async fn write(&self, batch: Arc<Batch>) -> Result<Vec<StoredRow>, StoreError> {
        self.run(move |this| this.write_or_make_room(&batch)).await?;
        Ok(Vec::new())
    }

    async fn read_news(&self) -> Result<News, StoreError> {
        Ok(News::default())
    }

    async fn coverage(&self) -> Result<Coverage, StoreError> {
        self.run(|this| {
            let files = &mut *this.files.lock();
            let mut coverage = this.data(files)?.coverage()?;
            match this.existing_history(files)? {
                Some(history) => coverage.merge(&history.dropped()?),
                None => coverage.merge(&coverage.losses_without_history()),
            }
            Ok(coverage)
        })
        .await
    }

    async fn find_in_history(&self, kind: Kind, uid: &str) -> Result<Option<Arc<Snapshot>>, StoreError> {
        let uid = uid.to_owned();
        self.run(move |this| Ok(this.search(|history| history.get(kind, &uid))?.flatten())).await
    }

    async fn newest_in_history(&self, criteria: Criteria) -> Result<Vec<Arc<Snapshot>>, StoreError> {
        self.run(move |this| Ok(this.search_indexes(|history| history.newest(&criteria))?.unwrap_or_default())).await
    }

    async fn page(&self, search: Search, page: Page) -> Result<Vec<Arc<Snapshot>>, StoreError> {
        self.run(move |this| {
            let mut found = search.candidates(&page);
            found.extend(this.search_indexes(|history| history.candidates(&search, &page))?.unwrap_or_default());
            Ok(page.select(found))
        })
        .await
    }

    async fn summarize(
        &self,
        search: Search,
        dimensions: Vec<Dimension>,
    ) -> Result<Result<Summary, TooMuch>, StoreError> {
        self.run(move |this| {
            let mut tally = Tally::new(dimensions);
            // A task can move into the history while this runs, and must not count twice.
            let counted = search.count(&mut tally);
            this.search_indexes(|history| history.count(&search, &counted, &mut tally))?;
            Ok(tally.finish())
        })
        .await
    }

    async fn sift(&self, search: Search, mut sieve: Sieve) -> Result<Sieve, StoreError> {
        self.run(move |this| {
            let sifted = search.sift(&mut sieve);
            this.search_indexes(|history| history.sift(&search, &sifted, &mut sieve))?;
            Ok(sieve)
        })
        .await
    }

    async fn settle(&self, mut doubts: Doubts) -> Result<Doubts, StoreError> {
        self.run(move |this| {
            this.search_indexes(|history| history.settle(&mut doubts))?;
            Ok(doubts)
        })
        .await
    }

    async fn prune(&self, now: Timestamp) -> Result<(), StoreError> {
        // In steps, so that a verdict never waits long for the files.
        while self.run(move |this| this.prune_some(now)).await? > 0 {}
        while self.run(|this| this.change_history(&mut this.files.lock(), HistoryFile::pack_some)).await? {}
        Ok(())
    }

    fn tails(self: Arc<Self>) -> Arc<dyn TailStore> {
        Arc::new(self.tails.clone())
    }
}

impl DataDirectory {
    pub async fn open(
        file: DataPath,
        scope: Scope,
        limits: HistoryLimits,
        now: Timestamp,
    ) -> Result<(Self, Contents), StoreError> {
        blocking(move || Self::open_files(&file, &scope, limits, now)).await
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, FileError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let this = self.clone();
        blocking(move || work(&this)).await
    }

    fn open_files(
        file: &DataPath,
        scope: &Scope,
        limits: HistoryLimits,
        now: Timestamp,
    ) -> Result<(Self, Contents), FileError> {
        let path = &file.path;
        if let Some(earlier) = file.under_earlier_name(scope) {
            rename(&HistoryFile::path_beside(&earlier), &HistoryFile::path_beside(path))?;
            rename(&TailFile::path_beside(&earlier), &TailFile::path_beside(path))?;
            rename(&earlier, path)?;
            tracing::info!(cluster = scope.cluster, from = ?earlier, "the cluster was renamed, and its data file with it");
        }
        let (data, mut contents) = DataFile::open(path, scope.identity.as_deref())?;
        contents.tasks.retain(|(task, _)| scope.watches(&task.namespace));
        data.end_spans_by(now)?;

        let mut history = None;
        let history_path = HistoryFile::path_beside(path);
        if !limits.age.is_zero() && history_path.exists() {
            let file = HistoryFile::open(&history_path)?;
            // On a full disk podherd has to start, so that it can make room. The first look-up tries again.
            history = file.index().is_ok().then_some(file);
        }
        let files = OpenFiles {
            data: Some(data),
            history,
            reserve: Reserve::beside(path).ok(),
            disk_share: DiskShare::default(),
            strips_labels: false,
            given_up: GivenUp::default(),
        };
        let files = Arc::new(Mutex::new(files));
        let tails = TailFile::beside(path);
        Ok((Self { path: path.clone(), limits, files, searches: Arc::default(), tails }, contents))
    }

    /// Runs `work` on the history, if there is one. Writes go on meanwhile.
    fn search<T>(&self, work: impl FnOnce(&HistorySearch) -> Result<T, redb::Error>) -> Result<Option<T>, FileError> {
        let mut files = self.files.lock();
        let Some(history) = self.existing_history(&mut files)? else { return Ok(None) };
        let _searching = self.searches.read();
        let search = history.search()?;
        drop(files);
        work(&search).map(Some).map_err(|error| FileError::unreadable(&HistoryFile::path_beside(&self.path), error))
    }

    /// As `search`, for work that reads the newer tables. A full disk may have kept them from being made at the start.
    fn search_indexes<T>(
        &self,
        work: impl FnOnce(&HistorySearch) -> Result<T, redb::Error>,
    ) -> Result<Option<T>, FileError> {
        self.change_history(&mut self.files.lock(), HistoryFile::index)?;
        self.search(work)
    }

    /// Removes some of the history that is past its limits. Returns how many rows.
    fn prune_some(&self, now: Timestamp) -> Result<usize, FileError> {
        let oldest = time::before(now, self.limits.age);
        self.change_history(&mut self.files.lock(), |history| history.prune_some(oldest, self.limits.max_bytes))
    }

    /// Runs `change` on the history, if there is one. After a failure, the file has to be opened again.
    fn change_history<T: Default>(
        &self,
        files: &mut OpenFiles,
        change: impl FnOnce(&HistoryFile) -> Result<T, FileError>,
    ) -> Result<T, FileError> {
        let Some(history) = self.existing_history(files)? else { return Ok(T::default()) };
        change(history).inspect_err(|_| files.history = None)
    }

    fn try_write(&self, files: &mut OpenFiles, batch: &Batch) -> Result<(), FileError> {
        let mut stripped;
        let mut batch = batch;
        if files.strips_labels {
            stripped = batch.clone();
            stripped.changed.values_mut().flatten().chain(&mut stripped.expired).for_each(room::strip_large_labels);
            batch = &stripped;
        }
        let removed = Vec::from_iter(batch.changed.iter().filter(|(_, row)| row.is_none()).map(|(uid, _)| &**uid));
        let mut expired = Vec::from_iter(self.data(files)?.get_many(&removed)?.into_iter().map(row::of));
        expired.extend(batch.expired.iter().cloned());
        if expired.is_empty() {
            return self.data(files)?.write(batch);
        }
        if self.limits.age.is_zero() || files.given_up.expired_rows {
            let mut batch = batch.clone();
            expired.iter().for_each(|(lost, _)| batch.coverage.add_loss(Claim::Dropped, lost));
            return self.data(files)?.write(&batch);
        }
        // The history comes first, so that a crash in between leaves a task in both files and not in neither.
        self.add_to_history(files, &expired)?;
        self.data(files)?.write(batch)
    }

    fn add_to_history(&self, files: &mut OpenFiles, rows: &[Row]) -> Result<(), FileError> {
        let path = HistoryFile::path_beside(&self.path);
        if !path.exists() {
            // Whatever left the memory before is not in the new file. A full disk may have taken the old one.
            let data = self.data(files)?;
            data.write(&Batch { coverage: data.coverage()?.losses_without_history(), ..Batch::default() })?;
        }
        self.history(files)?.add(rows)?;
        let bytes = self.history(files)?.bytes()?;
        let limit = files.disk_share.limit(&path, bytes).unwrap_or(u64::MAX);
        let history = self.history(files)?;
        while history.bytes()? > limit && history.prune_some(Timestamp::MIN, limit)? > 0 {}
        Ok(())
    }

    fn data<'f>(&self, files: &'f mut OpenFiles) -> Result<&'f mut DataFile, FileError> {
        let data = match files.data.take() {
            Some(data) => data,
            None => DataFile::reopen(&self.path)?,
        };
        Ok(files.data.insert(data))
    }

    fn history<'f>(&self, files: &'f mut OpenFiles) -> Result<&'f mut HistoryFile, FileError> {
        let history = match files.history.take() {
            Some(history) => history,
            None => HistoryFile::open(&HistoryFile::path_beside(&self.path))?,
        };
        Ok(files.history.insert(history))
    }

    fn existing_history<'f>(&self, files: &'f mut OpenFiles) -> Result<Option<&'f mut HistoryFile>, FileError> {
        if self.limits.age.is_zero() || !HistoryFile::path_beside(&self.path).exists() {
            return Ok(None);
        }
        self.history(files).map(Some)
    }
}

impl DataPath {
    /// The same files one folder further down, which this creates. The folder is named for `cluster`.
    pub(super) fn in_folder(&self, cluster: &str) -> Result<Self, StoreError> {
        let folder = self.path.with_file_name(cluster.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
        fs::create_dir_all(&folder)
            .map_err(|error| StoreError::permanent(format!("cannot create {}: {error}", folder.display())))?;
        let moved = |file: &PathBuf| folder.join(file.file_name().unwrap_or_default());
        Ok(Self { path: moved(&self.path), in_use: self.in_use.iter().map(moved).collect() })
    }

    /// Where the file is absent: the one that the same cluster has under a name that is no longer configured.
    pub(super) fn under_earlier_name(&self, scope: &Scope) -> Option<PathBuf> {
        if self.path.exists() {
            return None;
        }
        let paths = fs::read_dir(self.path.parent()?).ok()?.filter_map(|entry| Some(entry.ok()?.path()));
        let unused =
            paths.filter(|path| path.extension().is_some_and(|it| it == "redb") && !self.in_use.contains(path));
        let (mut same_cluster, others): (Vec<_>, Vec<_>) =
            unused.partition(|path| scope.identity.is_some() && DataFile::identity_of(path) == scope.identity);
        if same_cluster.len() == 1 {
            return same_cluster.pop();
        }
        for unused in same_cluster.iter().chain(&others) {
            tracing::warn!(
                cluster = scope.cluster,
                file = ?self.path,
                ?unused,
                "this cluster has no data file yet, and another is unused; if the cluster was renamed, rename that file"
            );
        }
        None
    }
}

/// Renames a file, if it exists.
fn rename(from: &Path, to: &Path) -> Result<(), FileError> {
    match fs::rename(from, to) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(FileError::unwritable(from, error.into())),
        _ => Ok(()),
    }
}
