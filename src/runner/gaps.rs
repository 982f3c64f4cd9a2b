//! What this replica knows of the times that podherd has watched, and the gaps of an answer.

use std::{collections::BTreeSet, ops::Range};

use parking_lot::Mutex;

use super::View;
use crate::{
    error::Result,
    model::{Text, time},
    search::{Coverage, Extent, SpanKey, TimeGap},
    work::{Kind, Snapshot},
};

/// The spans that have ended or were read from the store. Those that still grow are in the engine's health.
#[derive(Default)]
pub(super) struct KnownSpans {
    all: Mutex<Coverage>,
    /// Those that the next batch has to write.
    unstored: Mutex<Coverage>,
}

impl KnownSpans {
    pub fn add(&self, key: SpanKey, end: i64) {
        self.all.lock().add(key.clone(), end);
        self.unstored.lock().add(key, end);
    }

    /// Takes in spans that the store has, or is about to get.
    pub fn merge(&self, stored: &Coverage) {
        self.all.lock().merge(stored);
    }

    pub fn take_unstored(&self) -> Coverage {
        std::mem::take(&mut self.unstored.lock())
    }

    /// For a store that has lost commits. It gets back what is in memory, but not what had left.
    pub fn store_again(&self) {
        let mut known = self.all.lock().clone();
        known.merge(&known.losses_without_history());
        self.merge(&known);
        self.unstored.lock().merge(&known);
    }

    pub fn bound(&self) {
        let mut all = self.all.lock();
        let excess = all.take_excess();
        all.merge(&excess.losses_for_all_namespaces());
    }
}

impl View {
    /// Learns what the store has dropped by now, and what other replicas have watched.
    pub async fn read_stored_spans(&self) -> Result<()> {
        if let Some(store) = self.0.store.get() {
            self.0.read_spans(&**store).await?;
        }
        Ok(())
    }

    /// Whether a newer namesake of `known` may have left the memory.
    pub fn may_lack_successor_of(&self, known: &Snapshot) -> bool {
        self.0.spans.all.lock().may_lack_successor_of(known)
    }

    /// The gaps of an answer about these namespaces, or about all that are watched. With no `period`, it is an answer
    /// from memory, which is about the time of the retention. The store is not asked.
    pub fn gaps(&self, kind: Kind, namespaces: &BTreeSet<Text>, period: Option<Range<i64>>) -> Vec<TimeGap> {
        let now = self.time_of_day();
        let retained = time::before(now, self.rules().retention.age).as_millisecond()..i64::MAX;
        let is_from_memory = period.is_none() || self.0.options.store.is_none();
        let period = period.unwrap_or(retained);
        let watched = BTreeSet::from_iter(self.namespaces().iter().map(Text::new));
        let extent = Extent {
            kind,
            namespaces: if namespaces.is_empty() { &watched } else { namespaces },
            time: period.start..period.end.min(now.as_millisecond()),
            is_from_memory,
        };
        let mut coverage = self.health().borrow().coverage_from_now_on();
        coverage.merge(&self.0.spans.all.lock());
        coverage.gaps(&extent)
    }
}
