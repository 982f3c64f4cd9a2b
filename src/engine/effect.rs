//! What the engine asks of the code that runs it.

use std::sync::Arc;

use super::Source;
use crate::{
    cache::Delta,
    model::{ApiError, Budget, Node, Pod},
    task::{Change, Snapshot, TailRequest},
};

/// Carry them out in order.
#[derive(Debug)]
pub enum Effect {
    /// Show this change to callers. A change of evidence alone is never published.
    Publish(Change),
    /// Something waits for the store: take a batch, and write it.
    StoreNow,
    /// The published tasks are complete for the first time.
    Synced,
    /// `Engine::health` reads differently.
    HealthChanged,
    /// A watch has a problem that none had so far.
    WatchFailed {
        source: Source,
        error: ApiError,
    },
    WatchRecovered(Source),
    /// The store has stopped answering, with this problem.
    StoreFailed(String),
    /// If verdicts were dropped meanwhile, subscribers have tasks that will never end, and need a reset.
    StoreRecovered {
        dropped_verdicts: usize,
    },
    /// A pod was added, changed or removed. `task` is its task as of that change, published or not.
    PodChanged {
        delta: Delta<Pod>,
        task: Option<Arc<Snapshot>>,
    },
    /// Read this log and keep its last lines. Then call `tail_done`, for which a verdict may wait.
    KeepTail(TailRequest),
    NodeChanged(Arc<Node>),
    BudgetChanged(Arc<Budget>),
}

impl Effect {
    /// The change that it publishes, if it does.
    pub fn into_published(self) -> Option<Change> {
        match self {
            Self::Publish(change) => Some(change),
            _ => None,
        }
    }
}
