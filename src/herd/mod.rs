//! One cluster, running: its informers, clock and store around one [`Engine`](crate::engine::Engine).
//!
//! Features get small handles from it: a [`View`] to read, a [`Leader`] for work that one replica does, and the
//! [`PodWriter`] to end pods.

mod audit;
mod changes;
mod commit;
mod health;
mod leader;
mod pod_writer;
mod resume;
mod runner;
mod startup;
mod stats;
mod view;

use std::{sync::Arc, time::Duration};

use self::runner::Runner;
#[doc(hidden)]
pub use self::view::TaskStatus as Standing;
pub use self::{
    changes::{Changed, Changes},
    leader::Leader,
    pod_writer::{EndError, PodWriter},
    stats::Stats,
    view::{TaskStatus, View},
};
pub use crate::engine::Health;
use crate::{
    clock::Clock,
    cluster::{Api, Leases},
    lifecycle::Lifecycle,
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
    pub store: Option<store::Options>,
    pub upstream_timeout: Duration,
    pub log_bytes: usize,
    /// Nothing in the cluster may be changed.
    pub read_only: bool,
    pub clock: Clock,
}

impl Options {
    fn watches(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|watched| watched == namespace)
    }
}

pub struct Herd {
    view: View,
    leader: Leader,
    pod_writer: PodWriter,
}

impl Herd {
    /// Starts watching in the background.
    pub fn start(options: Options, api: Api, leases: Leases, rules: Arc<Rules>, lifecycle: Lifecycle) -> Self {
        let leader = Leader::new(&options, leases, lifecycle.clone());
        let pod_writer = PodWriter::new(&options.name, api.clone(), lifecycle.clone());
        let runner = Arc::new(Runner::new(options, rules));
        lifecycle.spawn(startup::start(runner.clone(), api, lifecycle.clone()));
        Self { view: View::new(runner), leader, pod_writer }
    }

    pub fn view(&self) -> View {
        self.view.clone()
    }

    pub fn leader(&self) -> Leader {
        self.leader.clone()
    }

    pub fn pod_writer(&self) -> PodWriter {
        self.pod_writer.clone()
    }
}
