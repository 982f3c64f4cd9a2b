//! The progress log of each drain on this replica: one reconciler writes it, and any number of callers read it.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::{DrainError, Key, Step};
use crate::progress::{ProgressLog, Reader};

pub type Log = ProgressLog<Step, DrainError>;

#[derive(Default)]
pub struct Logs(Mutex<HashMap<Key, Entry>>);

/// It is kept while it has a writer or a reader. A caller can come before the reconciler.
#[derive(Default)]
struct Entry {
    log: Log,
    has_writer: bool,
}

impl Logs {
    /// Reads where the drain stands, and then every later step.
    pub(super) fn read(&self, key: &Key) -> Reader<Step, DrainError> {
        let mut entries = self.0.lock();
        if !entries.contains_key(key) {
            entries.retain(|_, entry| entry.has_writer || entry.log.has_readers());
        }
        entries.entry(key.clone()).or_default().log.read_from_now()
    }

    /// Hands the log to its writer. `None` if it has one already.
    pub(super) fn claim(&self, key: &Key) -> Option<Log> {
        let mut entries = self.0.lock();
        let entry = entries.entry(key.clone()).or_default();
        if entry.has_writer {
            return None;
        }
        entry.has_writer = true;
        Some(entry.log.clone())
    }

    /// Forgets the log. Its present readers keep it, and a later caller gets a new one.
    pub(super) fn remove(&self, key: &Key) {
        self.0.lock().remove(key);
    }
}
