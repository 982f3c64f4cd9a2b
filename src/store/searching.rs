//! Searches over the tasks in memory and, with a time filter, over the store.

use std::sync::Arc;

use foldhash::HashSet;
use tokio_util::sync::CancellationToken;

use super::{Backend, Error, Kind, blocking};
use crate::{
    model::Uid,
    search::{Criteria, Dimension, Facts, Page, Summary, Tally, TooManyGroups},
    work::Snapshot,
};

/// How often a search looks whether it has been abandoned.
pub(super) const ROWS_BETWEEN_CHECKS: usize = 1024;

/// Where the tasks of one search are. It runs away from the threads that serve.
pub struct Search {
    pub criteria: Criteria,
    /// The published tasks. Every other that the search should find is in `store` by now.
    pub in_memory: Vec<Arc<Snapshot>>,
    /// `None` to search only the memory.
    pub store: Option<Arc<Backend>>,
    /// Once this is cancelled, the search ends early, with a result that is of no use.
    pub abandoned: CancellationToken,
}

impl Search {
    /// The page's tasks, in order. One with fewer than `page.limit` is the last, unless it is over `page.max_bytes`.
    pub async fn page(self, page: Page) -> Result<Vec<Arc<Snapshot>>, Error> {
        let embedded = match self.store.as_ref().map(|store| &store.0) {
            // A shared store has every verdict that any replica has shown, so each gives the same answer.
            Some(Kind::Postgres(postgres)) => return postgres.page(&self.criteria, &page, &self.abandoned).await,
            Some(Kind::Embedded(embedded)) => Some(embedded.clone()),
            None => None,
        };
        blocking(move || {
            let mut found = Vec::new();
            for (task, facts) in self.matches_in_memory().filter(|(_, facts)| page.may_hold(facts)) {
                found.push((facts.time, task.clone()));
            }
            if let Some(embedded) = embedded {
                found.extend(embedded.search(|history| history.candidates(&self, &page))?.unwrap_or_default());
            }
            Ok(page.select(found))
        })
        .await
    }

    pub async fn summarize(self, dimensions: Vec<Dimension>) -> Result<Result<Summary, TooManyGroups>, Error> {
        let embedded = match self.store.as_ref().map(|store| &store.0) {
            Some(Kind::Postgres(postgres)) => {
                return postgres.summarize(&self.criteria, &dimensions, &self.abandoned).await.map(Ok);
            }
            Some(Kind::Embedded(embedded)) => Some(embedded.clone()),
            None => None,
        };
        blocking(move || {
            let mut tally = Tally::new(dimensions);
            // A task can move into the history while this runs.
            let mut counted: HashSet<Uid> = HashSet::default();
            for (task, facts) in self.matches_in_memory() {
                tally.add(&facts);
                counted.insert(task.uid.clone());
            }
            if let Some(embedded) = embedded {
                embedded.search(|history| history.count(&self, &counted, &mut tally))?;
            }
            Ok(tally.finish())
        })
        .await
    }

    fn matches_in_memory(&self) -> impl Iterator<Item = (&Arc<Snapshot>, Facts<'_>)> {
        let pieces = self.in_memory.chunks(ROWS_BETWEEN_CHECKS).take_while(|_| !self.abandoned.is_cancelled());
        let candidates = pieces.flatten().filter(|task| self.criteria.allows_state(task.state));
        candidates.map(|task| (task, Facts::of(task))).filter(|(_, facts)| self.criteria.matches(facts))
    }
}
