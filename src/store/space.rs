//! Space that is kept for a full disk, since even removing a row from a redb file takes some.

use std::{fs::File, io, os::unix::fs::MetadataExt, path::Path};

use rustix::fs::{FallocateFlags, fallocate, fstatvfs, statvfs};

const MAX_RESERVE_BYTES: u64 = 4 << 20;

/// Space that is set aside. Dropping it frees the space. Its file has no name, so a crash does that too.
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

/// Whether the file's blocks are over half of its file system's.
pub fn takes_most_of_its_disk(file: &Path) -> bool {
    let (Ok(metadata), Ok(space)) = (file.metadata(), statvfs(file)) else { return false };
    metadata.blocks().saturating_mul(512) > space.f_blocks.saturating_mul(space.f_frsize) / 2
}
