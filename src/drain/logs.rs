//! The progress log of each drain or roll on this replica: one reconciler writes it, and any number of callers read it.

use std::{collections::HashMap, hash::Hash};

use parking_lot::Mutex;

use super::DrainError;
use crate::progress::{ProgressLog, Reader};

pub type Log<T> = ProgressLog<T, DrainError>;

/// Logs of steps `T`, by a key `K`.
pub struct Logs<K, T>(Mutex<HashMap<K, Entry<T>>>);

/// It is kept while it has a writer or a reader. A caller can come before the reconciler.
struct Entry<T> {
    log: Log<T>,
    has_writer: bool,
}

impl<K, T> Default for Logs<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Default for Entry<T> {
    fn default() -> Self {
        Self { log: Log::default(), has_writer: false }
    }
}

impl<K: Clone + Eq + Hash, T: Clone> Logs<K, T> {
    /// Reads where the work stands, and then every later step.
    pub fn read(&self, key: &K) -> Reader<T, DrainError> {
        let mut entries = self.0.lock();
        if !entries.contains_key(key) {
            entries.retain(|_, entry| entry.has_writer || entry.log.has_readers());
        }
        entries.entry(key.clone()).or_default().log.read_from_now()
    }

    /// Where the work stands. Empty before its reconciler has reported.
    pub fn summary(&self, key: &K) -> Vec<T> {
        self.0.lock().get(key).map(|entry| entry.log.summary()).unwrap_or_default()
    }

    /// Hands the log to its writer. `None` if it has one already.
    pub fn claim(&self, key: &K) -> Option<Log<T>> {
        let mut entries = self.0.lock();
        let entry = entries.entry(key.clone()).or_default();
        if entry.has_writer {
            return None;
        }
        entry.has_writer = true;
        Some(entry.log.clone())
    }

    /// Forgets the log. Its present readers keep it, and a later caller gets a new one.
    pub fn remove(&self, key: &K) {
        self.0.lock().remove(key);
    }
}
