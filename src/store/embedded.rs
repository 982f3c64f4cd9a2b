//! The store in a data directory: a data file, and beside it files for the history and for log tails.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};

use super::{
    Contents, DataFile, History, HistoryLimits, Owner, Store, StoreError,
    history_search::HistorySearch,
    room, row,
    space::{Reserve, takes_most_of_its_disk},
    tail_file::TailFile,
};
use crate::{
    engine::{Batch, Row},
    model::{Uid, time},
    work::{Kind, Snapshot},
};

const MAX_ROWS_PER_STEP: usize = 1024;

pub struct Embedded {
    path: PathBuf,
    limits: HistoryLimits,
    files: Mutex<Files>,
    /// Shared by searches, which read without `files`, and taken after that. Making room has to wait for them.
    searches: RwLock<()>,
    pub tails: Arc<TailFile>,
}

struct Files {
    /// `None` from a failed write until it is opened again.
    data: Option<Store>,
    history: Option<History>,
    /// `None` while room is made, and where the file system can't set space aside.
    reserve: Option<Reserve>,
    /// The disk has been full, so very large sets of labels are no longer stored.
    strips_labels: bool,
    /// During this write. The file may come back at once, and must not keep anything else from giving way.
    has_discarded_tails: bool,
}

impl Embedded {
    pub fn open(file: &DataFile, owner: &Owner, limits: HistoryLimits) -> Result<(Self, Contents), StoreError> {
        let path = &file.path;
        if let Some(earlier) = file.under_earlier_name(owner) {
            rename(&History::path_beside(&earlier), &History::path_beside(path))?;
            rename(&TailFile::path_beside(&earlier), &TailFile::path_beside(path))?;
            rename(&earlier, path)?;
            tracing::info!(cluster = owner.name, from = ?earlier, "the cluster was renamed, and its data file with it");
        }
        let (data, mut contents) = Store::open(path, owner.identity.as_deref())?;
        contents.tasks.retain(|(task, _)| owner.watches(&task.namespace));

        let mut history = None;
        let history_path = History::path_beside(path);
        if !limits.age.is_zero() && history_path.exists() {
            history = Some(History::open(&history_path)?);
        }
        let files = Files {
            data: Some(data),
            history,
            reserve: Reserve::beside(path).ok(),
            strips_labels: false,
            has_discarded_tails: false,
        };
        let tails = TailFile::new(Some(TailFile::path_beside(path))).into();
        Ok((Self { path: path.clone(), limits, files: files.into(), searches: RwLock::default(), tails }, contents))
    }

    /// Writes the batch. On a full disk it makes room first, for as long as anything can give way.
    pub fn write(&self, batch: &Batch) -> Result<(), StoreError> {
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

    pub fn find_in_history(&self, uid: &str) -> Result<Option<Arc<Snapshot>>, StoreError> {
        let files = &mut *self.files.lock();
        let Some(history) = self.existing_history(files)? else { return Ok(None) };
        Ok(history.get(uid)?.map(|(task, _)| task))
    }

    /// Runs `work` on the history, if there is one. Writes go on meanwhile.
    pub fn search<T>(
        &self,
        work: impl FnOnce(&HistorySearch) -> Result<T, redb::Error>,
    ) -> Result<Option<T>, StoreError> {
        let mut files = self.files.lock();
        let Some(history) = self.existing_history(&mut files)? else { return Ok(None) };
        let _searching = self.searches.read();
        let search = history.search()?;
        drop(files);
        work(&search).map(Some).map_err(|error| StoreError::unreadable(&History::path_beside(&self.path), error))
    }

    /// Removes some of the history that is past its limits. Returns how many tasks.
    pub fn prune_some(&self, now: Timestamp) -> Result<usize, StoreError> {
        let files = &mut *self.files.lock();
        let Some(history) = self.existing_history(files)? else { return Ok(0) };
        let pruned = history.prune_some(time::before(now, self.limits.age), self.limits.max_bytes);
        if pruned.is_err() {
            files.history = None;
        }
        pruned
    }

    fn try_write(&self, files: &mut Files, batch: &Batch) -> Result<(), StoreError> {
        let mut stripped;
        let mut batch = batch;
        if files.strips_labels {
            stripped = batch.clone();
            stripped.tasks.values_mut().flatten().chain(&mut stripped.expired).for_each(room::strip_large_labels);
            batch = &stripped;
        }
        // The history comes first, so that a crash in between leaves a task in both files and not in neither.
        if !self.limits.age.is_zero() {
            let removed = batch.tasks.iter().filter(|(_, row)| row.is_none()).map(|(uid, _)| &**uid);
            let mut expired = Vec::from_iter(self.data(files)?.get_many(removed)?.into_iter().map(row::of));
            expired.extend(batch.expired.iter().filter(|(snapshot, _)| snapshot.kind == Kind::Task).cloned());
            if !expired.is_empty() {
                self.history(files)?.add(&expired)?;
            }
        }
        self.data(files)?.write(batch)
    }

    /// Gives up whatever is missed least, and says what that was. `None` if nothing is left to give up.
    fn make_room(&self, files: &mut Files, batch: &Batch) -> Result<Option<&'static str>, StoreError> {
        let tasks = self.data(files)?.contents()?.tasks;

        let large = tasks.iter().filter(|(task, _)| room::has_large_labels(task));
        let mut large = Vec::from_iter(large.cloned().map(row::of));
        let writes_large = !files.strips_labels && batch.rows().any(|(task, _)| room::has_large_labels(task));
        if writes_large || !large.is_empty() {
            files.strips_labels = true;
            large.iter_mut().for_each(room::strip_large_labels);
            self.shrink(files, large.into_iter().map(|row| (row.0.uid.clone(), Some(row))).collect())?;
            return Ok(Some("tasks with very large labels are stored without them"));
        }

        if !files.has_discarded_tails && self.tails.discard() {
            files.has_discarded_tails = true;
            return Ok(Some("the kept logs are dropped"));
        }

        if self.halve_history(files)? {
            return Ok(Some("the history is cut"));
        }

        let dropped = room::half_of_retained(&tasks);
        if dropped.is_empty() {
            return Ok(None);
        }
        self.shrink(files, dropped.into_iter().map(|uid| (uid, None)).collect())?;
        Ok(Some("the oldest retained tasks of the largest namespaces are dropped"))
    }

    /// Makes changes that free space. Where there is no room even for those, the file is replaced by a smaller one.
    ///
    /// That removes the file first, so it is done only where the file itself has filled the disk. Under a limit on
    /// file size, or beside another file that grows, there might be no room for the new one.
    fn shrink(&self, files: &mut Files, changes: Vec<(Uid, Option<Row>)>) -> Result<(), StoreError> {
        match write_in_steps(self.data(files)?, &changes) {
            Err(error) if error.is_out_of_space() && takes_most_of_its_disk(&self.path) => files.data = None,
            result => return result,
        }
        tracing::warn!(file = ?self.path, "the disk has no room for any change; writing the data file anew");
        let identity = Store::identity_of(&self.path);
        let Contents { tasks, positions, job_positions } = Store::read(&self.path, None)?;
        let rows = tasks.into_iter().map(|task| (task.0.uid.clone(), Some(row::of(task))));
        let mut whole = Batch { tasks: rows.collect(), positions, job_positions, ..Batch::default() };
        whole.tasks.extend(changes);

        // A crash from here to the commit loses the file. The next start is then a cold one, which invents nothing.
        remove(&self.path)?;
        let (data, _) = Store::open(&self.path, identity.as_deref())?;
        files.data.insert(data).write(&whole)
    }

    /// Returns whether there was any history. Where there is no room even to remove half, all of it goes.
    fn halve_history(&self, files: &mut Files) -> Result<bool, StoreError> {
        let mut halve = || {
            let Some(history) = self.existing_history(files)? else { return Ok(false) };
            let bytes = history.bytes()?;
            while history.prune_some(Timestamp::MIN, bytes / 2)? > 0 {}
            history.compact()?;
            Ok::<_, StoreError>(bytes > 0)
        };
        match halve() {
            Err(error) if error.is_out_of_space() => {
                files.history = None;
                remove(&History::path_beside(&self.path))?;
                Ok(true)
            }
            result => result,
        }
    }

    fn data<'f>(&self, files: &'f mut Files) -> Result<&'f mut Store, StoreError> {
        let data = match files.data.take() {
            Some(data) => data,
            None => Store::reopen(&self.path)?,
        };
        Ok(files.data.insert(data))
    }

    fn history<'f>(&self, files: &'f mut Files) -> Result<&'f mut History, StoreError> {
        let history = match files.history.take() {
            Some(history) => history,
            None => History::open(&History::path_beside(&self.path))?,
        };
        Ok(files.history.insert(history))
    }

    fn existing_history<'f>(&self, files: &'f mut Files) -> Result<Option<&'f mut History>, StoreError> {
        if self.limits.age.is_zero() || !History::path_beside(&self.path).exists() {
            return Ok(None);
        }
        self.history(files).map(Some)
    }
}

impl DataFile {
    /// Where the file is absent: the one that the same cluster has under a name that is no longer configured.
    pub(super) fn under_earlier_name(&self, owner: &Owner) -> Option<PathBuf> {
        if self.path.exists() {
            return None;
        }
        let paths = fs::read_dir(self.path.parent()?).ok()?.filter_map(|entry| Some(entry.ok()?.path()));
        let unused =
            paths.filter(|path| path.extension().is_some_and(|it| it == "redb") && !self.in_use.contains(path));
        let (mut same_cluster, others): (Vec<_>, Vec<_>) =
            unused.partition(|path| owner.identity.is_some() && Store::identity_of(path) == owner.identity);
        if same_cluster.len() == 1 {
            return same_cluster.pop();
        }
        for unused in same_cluster.iter().chain(&others) {
            tracing::warn!(
                cluster = owner.name,
                file = ?self.path,
                ?unused,
                "this cluster has no data file yet, and another is unused; if the cluster was renamed, rename that file"
            );
        }
        None
    }
}

/// Writes one row, then two, and so on, since a transaction needs the room that those before it have freed.
fn write_in_steps(data: &Store, changes: &[(Uid, Option<Row>)]) -> Result<(), StoreError> {
    let mut changes = changes.iter().cloned();
    let mut step = 1;
    loop {
        let batch = Batch { tasks: changes.by_ref().take(step).collect(), ..Batch::default() };
        if batch.tasks.is_empty() {
            return Ok(());
        }
        data.write(&batch)?;
        step = MAX_ROWS_PER_STEP.min(step * 2);
    }
}

fn remove(path: &Path) -> Result<(), StoreError> {
    fs::remove_file(path).map_err(|error| StoreError::unwritable(path, error.into()))
}

/// Renames a file, if it exists.
fn rename(from: &Path, to: &Path) -> Result<(), StoreError> {
    match fs::rename(from, to) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(StoreError::unwritable(from, error.into())),
        _ => Ok(()),
    }
}
