//! One cluster, running: its informers, clock and store around one [`Engine`](crate::engine::Engine).
//!
//! Features get small handles from it: a [`View`] to read, a [`Leader`] for work that one replica does, the
//! [`PodWriter`] to end pods and Jobs, and the [`TailRequests`] for logs to keep.

mod audit;
mod changes;
mod commit;
mod gaps;
mod leader;
mod pod_writer;
mod requirements;
mod resume;
mod startup;
mod stats;
mod step;
mod tail_requests;
mod turns;
mod view;

use std::{sync::Arc, time::Duration};

use self::step::Runner;
pub use self::{
    changes::{Changed, Changes},
    leader::{Candidate, Election, Leader, Role},
    pod_writer::{EndError, Markable, PodWriter},
    stats::Stats,
    tail_requests::{TailReceipt, TailRequests},
    turns::Turns,
    view::{TaskStatus, View},
};
pub use crate::engine::Health;
use crate::{
    clock::Clock,
    cluster::{Api, Leases},
    engine::Sharing,
    lifecycle::Lifecycle,
    model::Features,
    store,
    task::Rules,
};

/// How long a call waits for the watch to show what the API server already has.
pub const CACHE_LAG: Duration = Duration::from_secs(10);

pub struct Options {
    pub name: String,
    /// Empty means all.
    pub namespaces: Vec<String>,
    /// `None` keeps tasks only in memory.
    pub store: Option<store::StoreSettings>,
    pub tails: store::TailLimits,
    pub upstream_timeout: Duration,
    pub log_bytes: usize,
    /// Nothing in the cluster may be changed.
    pub read_only: bool,
    pub features: Features,
    pub clock: Clock,
}

impl Options {
    fn has_shared_store(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.place.sharing() != Sharing::Private)
    }

    fn watches(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|watched| watched == namespace)
    }
}

/// Where a cluster's informers, timers and store run.
///
/// A connection is served by the thread that opened it. With a thread of their own they therefore need their own
/// `Api`, or other requests would wait while they take in a list.
pub struct Ingestion {
    pub api: Api,
    pub lifecycle: Lifecycle,
}

pub struct Handles {
    view: View,
    leader: Leader,
    pod_writer: PodWriter,
    tail_requests: Option<TailRequests>,
}

impl Handles {
    /// Starts watching in the background.
    pub fn start(
        options: Options,
        ingestion: Ingestion,
        api: Api,
        leases: Leases,
        rules: Arc<Rules>,
        lifecycle: Lifecycle,
    ) -> Self {
        let leader = Leader::new(&options, leases, lifecycle.clone());
        let pod_writer = PodWriter::new(&options.name, api, lifecycle);
        stats::start_at_zero(&options.name, &rules);
        let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
        let runner = Arc::new(Runner::new(options, rules, sender));
        let tail_requests = Some(TailRequests::new(runner.clone(), receiver));
        ingestion.lifecycle.spawn(startup::start(runner.clone(), ingestion.api, ingestion.lifecycle.clone()));
        Self { view: View::new(runner), leader, pod_writer, tail_requests }
    }

    pub fn view(&self) -> View {
        self.view.clone()
    }

    /// There is only one, so a second call gives `None`.
    pub fn take_tail_requests(&mut self) -> Option<TailRequests> {
        self.tail_requests.take()
    }

    pub fn leader(&self) -> Leader {
        self.leader.clone()
    }

    pub fn pod_writer(&self) -> PodWriter {
        self.pod_writer.clone()
    }
}
