//! The store in a data directory: a data file, and beside it files for the history and for log tails.

mod data_file;
mod history_file;
mod history_search;
mod history_tables;
mod redb_file;
mod room;
mod span_table;
mod tail_file;

use std::{
    collections::BTreeSet,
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
    model::{Uid, time},
    search::{Claim, Coverage, Criteria, Dimension, Page, Summary, Tally, TooManyGroups},
    work::{Kind, Snapshot},
};

const MAX_ROWS_PER_STEP: usize = 1024;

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
    files: Arc<Mutex<Files>>,
    /// Searches hold this for reading, so that making room can wait until none has the history open. Lock `files` first.
    searches: Arc<RwLock<()>>,
    tails: TailFile,
}

struct Files {
    /// `None` from a failed write until it is opened again.
    data: Option<DataFile>,
    history: Option<HistoryFile>,
    /// `None` while room is made, and where the file system can't set space aside.
    reserve: Option<Reserve>,
    disk_share: DiskShare,
    /// The disk has been full, so very large sets of labels are no longer stored.
    strips_labels: bool,
    /// Each write discards the tails only once. New ones may arrive at any time, and then something else has to go.
    has_discarded_tails: bool,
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
        self.run(move |this| {
            this.change_history(&mut this.files.lock(), HistoryFile::index_names)?;
            Ok(this.search(|history| history.newest(&criteria))?.unwrap_or_default())
        })
        .await
    }

    async fn page(&self, search: Search, page: Page) -> Result<Vec<Arc<Snapshot>>, StoreError> {
        self.run(move |this| {
            let mut found = search.candidates(&page);
            found.extend(this.search(|history| history.candidates(&search, &page))?.unwrap_or_default());
            Ok(page.select(found))
        })
        .await
    }

    async fn summarize(
        &self,
        search: Search,
        dimensions: Vec<Dimension>,
    ) -> Result<Result<Summary, TooManyGroups>, StoreError> {
        self.run(move |this| {
            let mut tally = Tally::new(dimensions);
            // A task can move into the history while this runs, and must not count twice.
            let counted = search.count(&mut tally);
            this.search(|history| history.count(&search, &counted, &mut tally))?;
            Ok(tally.finish())
        })
        .await
    }

    async fn prune(&self, now: Timestamp) -> Result<(), StoreError> {
        // In steps, so that a verdict never waits long for the files.
        while self.run(move |this| this.prune_some(now)).await? > 0 {}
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
            history = file.index_names().is_ok().then_some(file);
        }
        let files = Files {
            data: Some(data),
            history,
            reserve: Reserve::beside(path).ok(),
            disk_share: DiskShare::default(),
            strips_labels: false,
            has_discarded_tails: false,
        };
        let files = Arc::new(Mutex::new(files));
        let tails = TailFile::beside(path);
        Ok((Self { path: path.clone(), limits, files, searches: Arc::default(), tails }, contents))
    }

    /// Writes the batch. On a full disk it makes room first, for as long as anything can give way.
    fn write_or_make_room(&self, batch: &Batch) -> Result<(), FileError> {
        let files = &mut *self.files.lock();
        files.has_discarded_tails = false;
        loop {
            let error = match self.try_write(files, batch) {
                Err(error) if error.is_out_of_space() => error,
                result => return result,
            };
            let _no_searches = self.searches.write();
            // A redb file is of no use after a failed write until it is opened again.
            files.data = None;
            files.history = None;
            files.reserve = None;
            let Ok(Some(what)) = self.make_room(files, batch) else { return Err(error) };
            tracing::warn!(file = ?self.path, what, "the disk is full; making room");
            // A compaction that fails leaves the file whole, and its free pages may be enough.
            if self.data(files)?.compact().is_err() {
                files.data = None;
            }
            files.reserve = Reserve::beside(&self.path).ok();
        }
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

    /// Removes some of the history that is past its limits. Returns how many tasks.
    fn prune_some(&self, now: Timestamp) -> Result<usize, FileError> {
        let oldest = time::before(now, self.limits.age);
        self.change_history(&mut self.files.lock(), |history| history.prune_some(oldest, self.limits.max_bytes))
    }

    /// Runs `change` on the history, if there is one. After a failure, the file has to be opened again.
    fn change_history<T: Default>(
        &self,
        files: &mut Files,
        change: impl FnOnce(&HistoryFile) -> Result<T, FileError>,
    ) -> Result<T, FileError> {
        let Some(history) = self.existing_history(files)? else { return Ok(T::default()) };
        change(history).inspect_err(|_| files.history = None)
    }

    fn try_write(&self, files: &mut Files, batch: &Batch) -> Result<(), FileError> {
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
        if self.limits.age.is_zero() {
            let mut batch = batch.clone();
            expired.iter().for_each(|(lost, _)| batch.coverage.add_loss(Claim::Dropped, lost));
            return self.data(files)?.write(&batch);
        }
        // The history comes first, so that a crash in between leaves a task in both files and not in neither.
        self.add_to_history(files, &expired)?;
        self.data(files)?.write(batch)
    }

    fn add_to_history(&self, files: &mut Files, rows: &[Row]) -> Result<(), FileError> {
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

    /// Gives up whatever is missed least, and says what that was. `None` if nothing is left to give up.
    fn make_room(&self, files: &mut Files, batch: &Batch) -> Result<Option<&'static str>, FileError> {
        let tasks = self.data(files)?.contents()?.tasks;

        let large = tasks.iter().filter(|(task, _)| room::has_large_labels(task));
        let mut large = Vec::from_iter(large.cloned().map(row::of));
        let writes_large = !files.strips_labels && batch.rows().any(|(task, _)| room::has_large_labels(task));
        if writes_large || !large.is_empty() {
            files.strips_labels = true;
            large.iter_mut().for_each(room::strip_large_labels);
            self.shrink(
                files,
                large.into_iter().map(|row| (row.0.uid.clone(), Some(row))).collect(),
                Coverage::default(),
            )?;
            return Ok(Some("tasks with very large labels are stored without them"));
        }

        if !files.has_discarded_tails && self.tails.discard() {
            files.has_discarded_tails = true;
            return Ok(Some("the kept logs are dropped"));
        }

        if self.halve_history(files)? {
            return Ok(Some("the history is cut"));
        }

        let dropped = BTreeSet::from_iter(room::half_of_retained(&tasks));
        if dropped.is_empty() {
            return Ok(None);
        }
        let mut losses = Coverage::default();
        for (lost, _) in tasks.iter().filter(|(task, _)| dropped.contains(&task.uid)) {
            losses.add_loss(Claim::Dropped, lost);
        }
        self.shrink(files, dropped.into_iter().map(|uid| (uid, None)).collect(), losses)?;
        Ok(Some("the oldest retained tasks of the largest namespaces are dropped"))
    }

    /// Makes changes that free space. Where there is no room even for those, the file is replaced by a smaller one.
    ///
    /// That removes the file first, so it is done only where the file itself has filled the disk. Under a limit on
    /// file size, or beside another file that grows, there might be no room for the new one.
    fn shrink(&self, files: &mut Files, changes: Vec<(Uid, Option<Row>)>, losses: Coverage) -> Result<(), FileError> {
        match write_in_steps(self.data(files)?, &changes, &losses) {
            Err(error) if error.is_out_of_space() && room::takes_most_of_its_disk(&self.path) => files.data = None,
            result => return result,
        }
        tracing::warn!(file = ?self.path, "the disk has no room for any change; writing the data file anew");
        let identity = DataFile::identity_of(&self.path);
        let (Contents { tasks, positions, job_positions }, mut coverage) = DataFile::read(&self.path, None)?;
        coverage.merge(&losses);
        let rows = tasks.into_iter().map(|task| (task.0.uid.clone(), Some(row::of(task))));
        let mut whole = Batch { changed: rows.collect(), positions, job_positions, coverage, ..Batch::default() };
        whole.changed.extend(changes);

        // A crash from here to the commit loses the file. The next start is then a cold one, which invents nothing.
        remove(&self.path)?;
        let (data, _) = DataFile::open(&self.path, identity.as_deref())?;
        files.data.insert(data).write(&whole)
    }

    /// Returns whether there was any history. Where there is no room even to remove half, all of it goes.
    fn halve_history(&self, files: &mut Files) -> Result<bool, FileError> {
        let mut halve = || {
            let Some(history) = self.existing_history(files)? else { return Ok(false) };
            let bytes = history.bytes()?;
            while history.prune_some(Timestamp::MIN, bytes / 2)? > 0 {}
            history.compact()?;
            Ok::<_, FileError>(bytes > 0)
        };
        match halve() {
            Err(error) if error.is_out_of_space() => {
                files.history = None;
                remove(&HistoryFile::path_beside(&self.path))?;
                Ok(true)
            }
            result => result,
        }
    }

    fn data<'f>(&self, files: &'f mut Files) -> Result<&'f mut DataFile, FileError> {
        let data = match files.data.take() {
            Some(data) => data,
            None => DataFile::reopen(&self.path)?,
        };
        Ok(files.data.insert(data))
    }

    fn history<'f>(&self, files: &'f mut Files) -> Result<&'f mut HistoryFile, FileError> {
        let history = match files.history.take() {
            Some(history) => history,
            None => HistoryFile::open(&HistoryFile::path_beside(&self.path))?,
        };
        Ok(files.history.insert(history))
    }

    fn existing_history<'f>(&self, files: &'f mut Files) -> Result<Option<&'f mut HistoryFile>, FileError> {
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

/// Writes one row, then two, and so on, since a transaction needs the room that those before it have freed.
fn write_in_steps(data: &DataFile, changes: &[(Uid, Option<Row>)], losses: &Coverage) -> Result<(), FileError> {
    let mut changes = changes.iter().cloned();
    let mut step = 1;
    loop {
        let batch =
            Batch { changed: changes.by_ref().take(step).collect(), coverage: losses.clone(), ..Batch::default() };
        if batch.changed.is_empty() {
            return Ok(());
        }
        data.write(&batch)?;
        step = MAX_ROWS_PER_STEP.min(step * 2);
    }
}

fn remove(path: &Path) -> Result<(), FileError> {
    fs::remove_file(path).map_err(|error| FileError::unwritable(path, error.into()))
}

/// Renames a file, if it exists.
fn rename(from: &Path, to: &Path) -> Result<(), FileError> {
    match fs::rename(from, to) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(FileError::unwritable(from, error.into())),
        _ => Ok(()),
    }
}
