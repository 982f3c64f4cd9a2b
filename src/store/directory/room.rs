//! Keeping the history from filling the disk, and making room on a full one: what gives way, and the space that is set aside for it.

use std::{fs::File, io, os::unix::fs::MetadataExt, path::Path, sync::Arc};

use rustix::fs::{FallocateFlags, fallocate, fstatvfs, statvfs};

use crate::{
    engine::{Row, StoredRow},
    model::Uid,
    store::{interface::StoredItem, share::oldest_over_share},
    work::Snapshot,
};

/// A pod's labels are seldom a tenth of this.
const LARGE_LABELS: usize = 16 << 10;
const MAX_RESERVE_BYTES: u64 = 4 << 20;

/// Space that is set aside, since even removing a row from a redb file takes some.
/// Dropping it frees the space. Its file has no name, so a crash does that too.
pub struct Reserve {
    _file: File,
}

impl Reserve {
    /// Takes up to half of the free space on the file system of `data_file`.
    pub fn beside(data_file: &Path) -> io::Result<Self> {
        let file = tempfile::tempfile_in(std::path::absolute(data_file)?.with_file_name("."))?;
        let space = fstatvfs(&file)?;
        let bytes = MAX_RESERVE_BYTES.min(space.f_bavail.saturating_mul(space.f_frsize) / 2);
        fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
        Ok(Self { _file: file })
    }
}

/// Stops the history from growing once its file takes more of the disk than is left free.
///
/// A file never shrinks by itself, but it reuses what is removed from it. So the history is held at the size that it
/// had then, and is cut a little only if the file still grows.
#[derive(Default)]
pub struct DiskShare {
    /// The history's bytes and its file's, as of when the limit was last set.
    held_at: Option<(u64, u64)>,
}

impl DiskShare {
    /// The most bytes of tasks and Jobs that the history in `file` may have, given that it has `bytes` now.
    pub fn limit(&mut self, file: &Path, bytes: u64) -> Option<u64> {
        let taken = file.metadata().ok()?.blocks().saturating_mul(512);
        let space = statvfs(file).ok()?;
        self.held_at = match self.held_at {
            _ if taken < space.f_bavail.saturating_mul(space.f_frsize) => None,
            None => Some((bytes, taken)),
            Some((limit, taken_then)) if taken > taken_then + taken_then / 20 => Some((limit - limit / 10, taken)),
            unchanged => unchanged,
        };
        self.held_at.map(|(limit, _)| limit)
    }
}

/// Whether the file's blocks are over half of its file system's.
pub fn takes_most_of_its_disk(file: &Path) -> bool {
    let (Ok(metadata), Ok(space)) = (file.metadata(), statvfs(file)) else { return false };
    metadata.blocks().saturating_mul(512) > space.f_blocks.saturating_mul(space.f_frsize) / 2
}

/// The retained tasks to drop for them to take half the room.
pub fn half_of_retained(tasks: &[StoredRow]) -> Vec<Uid> {
    let retained = Vec::from_iter(tasks.iter().filter_map(|(task, evidence)| {
        let time = evidence.gone_at()?.as_millisecond();
        Some(StoredItem {
            uid: task.uid.clone(),
            namespace: task.namespace.clone(),
            time,
            bytes: task.encoded_len() as u64,
        })
    }));
    let half = retained.iter().map(|item| item.bytes).sum::<u64>() / 2;
    oldest_over_share(retained, half)
}

pub fn has_large_labels(task: &Snapshot) -> bool {
    task.labels_len() > LARGE_LABELS
}

pub fn strip_large_labels((task, _): &mut Row) {
    if has_large_labels(task) {
        *task = Arc::new(task.without_labels());
    }
}
