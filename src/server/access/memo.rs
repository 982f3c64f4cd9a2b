use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::OnceCell, time::Instant};

use crate::cluster::ApiError;

const MAX_ENTRIES: usize = 10_000;

/// Remembers answers for a while, but not errors. Callers that ask at once share one request.
pub struct Memo<K, V> {
    lifetime: Duration,
    entries: Mutex<HashMap<K, Entry<V>>>,
}

struct Entry<V> {
    asked: Instant,
    answer: Arc<OnceCell<Result<V, ApiError>>>,
}

impl<K: Hash + Eq, V: Clone> Memo<K, V> {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, entries: Mutex::default() }
    }

    pub async fn get(&self, key: K, ask: impl Future<Output = Result<V, ApiError>>) -> Result<V, ApiError> {
        let answer = {
            let mut entries = self.entries.lock();
            if entries.len() >= MAX_ENTRIES {
                entries.clear();
            }
            let fresh = || Entry { asked: Instant::now(), answer: Arc::default() };
            let entry = entries.entry(key).or_insert_with(fresh);
            if entry.asked.elapsed() >= self.lifetime || entry.answer.get().is_some_and(Result::is_err) {
                *entry = fresh();
            }
            entry.answer.clone()
        };
        answer.get_or_init(|| ask).await.clone()
    }
}
