//! Writing to a disk that is full, by giving up what is missed least. docs/store.md lists the steps.

use std::{collections::BTreeSet, fs, path::Path};

use jiff::Timestamp;

use super::{
    DataDirectory, DataFile, HistoryFile, OpenFiles,
    redb_file::FileError,
    room::{self, Reserve},
};
use crate::{
    engine::{Batch, Row},
    model::Uid,
    search::{Claim, Coverage},
    store::{interface::Contents, row},
};

const MAX_ROWS_PER_STEP: usize = 1024;

/// What the current write has given up to make room.
#[derive(Default)]
pub(super) struct GivenUp {
    /// New tails may arrive at any time, so they are discarded only once.
    tails: bool,
    /// The history's size before it was last cut. Each try adds the batch's expired rows to it again.
    history_cut_at: Option<u64>,
    /// The batch's expired rows don't go into the history.
    pub expired_rows: bool,
}

impl DataDirectory {
    /// Writes the batch. On a full disk it makes room first, for as long as anything can give way.
    pub(super) fn write_or_make_room(&self, batch: &Batch) -> Result<(), FileError> {
        let files = &mut *self.files.lock();
        files.given_up = GivenUp::default();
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

    /// Gives up whatever is missed least, and says what that was. `None` if nothing is left to give up.
    fn make_room(&self, files: &mut OpenFiles, batch: &Batch) -> Result<Option<&'static str>, FileError> {
        let tasks = self.data(files)?.contents()?.tasks;

        let large = tasks.iter().filter(|(task, _)| room::has_large_labels(task));
        let mut large = Vec::from_iter(large.cloned().map(row::of));
        let writes_large = !files.strips_labels && batch.rows().any(|(task, _)| room::has_large_labels(task));
        if writes_large || !large.is_empty() {
            files.strips_labels = true;
            large.iter_mut().for_each(room::strip_large_labels);
            let changes = large.into_iter().map(|row| (row.0.uid.clone(), Some(row))).collect();
            self.shrink(files, changes, Coverage::default())?;
            return Ok(Some("tasks with very large labels are stored without them"));
        }

        if !files.given_up.tails && self.tails.discard() {
            files.given_up.tails = true;
            return Ok(Some("the kept logs are dropped"));
        }

        if self.halve_history(files)? {
            return Ok(Some("the history is cut"));
        }

        if !self.limits.age.is_zero() && !files.given_up.expired_rows {
            files.given_up.expired_rows = true;
            self.remove_history(files)?;
            return Ok(Some("the history is dropped"));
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
    fn shrink(
        &self,
        files: &mut OpenFiles,
        changes: Vec<(Uid, Option<Row>)>,
        losses: Coverage,
    ) -> Result<(), FileError> {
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

    /// Returns whether that has made room. Where there is no room even to remove half, all of it goes.
    fn halve_history(&self, files: &mut OpenFiles) -> Result<bool, FileError> {
        let mut halve = || {
            let bytes = self.change_history(files, HistoryFile::bytes)?;
            if bytes == 0 || files.given_up.history_cut_at.replace(bytes).is_some_and(|before| bytes >= before) {
                return Ok(false);
            }
            let history = self.history(files)?;
            while history.prune_some(Timestamp::MIN, bytes / 2)? > 0 {}
            history.compact()?;
            Ok::<_, FileError>(true)
        };
        match halve() {
            Err(error) if error.is_out_of_space() => self.remove_history(files).map(|()| true),
            result => result,
        }
    }

    /// With no file, all that has left the memory counts as dropped.
    fn remove_history(&self, files: &mut OpenFiles) -> Result<(), FileError> {
        files.history = None;
        let path = HistoryFile::path_beside(&self.path);
        if path.exists() { remove(&path) } else { Ok(()) }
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
