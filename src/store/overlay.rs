//! A redb back end that keeps its writes in memory, so that recovery can be tried without touching the file.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

#[derive(Debug)]
pub struct Overlay {
    file: File,
    changes: Mutex<Changes>,
}

#[derive(Debug)]
struct Changes {
    length: u64,
    /// Each one's offset and bytes, oldest first. Recovery makes only a few.
    writes: Vec<(u64, Vec<u8>)>,
}

impl Overlay {
    pub fn on(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let changes = Changes { length: file.metadata()?.len(), writes: Vec::new() };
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
