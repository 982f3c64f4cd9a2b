//! One cluster, running: its informers feed the cache, the tracker and the feed, and everything
//! that acts on the cluster goes through this handle.

mod audit;
mod chores;
mod engine;
mod health;
mod journal;
mod kill;
mod lookup;
mod missing;
mod startup;
mod stats;

use std::{path::PathBuf, sync::Arc, time::Duration};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::{Notify, broadcast, watch};

use self::engine::Engine;
pub use self::{health::Health, lookup::CACHE_LAG, stats::Stats};
use crate::{
    cache::Cache,
    cluster::{Api, Leases},
    error::{Error, Result},
    feed::Feed,
    lifecycle::Lifecycle,
    model::{Budget, Node, Pod},
    task::{Roles, Rules, Snapshot, Tracker},
};

pub struct Options {
    pub name: String,
    /// Empty means all.
    pub namespaces: Vec<String>,
    pub data_file: Option<PathBuf>,
    pub upstream_timeout: Duration,
    pub log_bytes: usize,
    /// Nothing in the cluster may be changed.
    pub read_only: bool,
}

pub struct Herd {
    pub options: Options,
    pub api: Api,
    pub leases: Leases,
    pub rules: Arc<Rules>,
    pub feed: Arc<Feed>,
    pub lifecycle: Lifecycle,
    /// Locks are taken in this order: `engine`, `cache`, the feed's.
    engine: Mutex<Engine>,
    cache: RwLock<Cache>,
    health: watch::Sender<Health>,
    changes: broadcast::Sender<Changed>,
    node_changes: broadcast::Sender<Changed>,
    alarm_moved: Notify,
    last_scan: tokio::sync::Mutex<Option<missing::Scan>>,
}

/// A hint that the cache or the feed is worth another look. Read the truth there.
#[derive(Clone, Debug)]
pub enum Changed {
    /// Added, changed or gone.
    Pod(Arc<Pod>),
    Node(Arc<Node>),
    Budget(Arc<Budget>),
    /// Published in the feed. A verdict follows its pod's change once it is on disk.
    Task(Arc<Snapshot>),
    /// Hints were dropped, so anything may have changed.
    Anything,
}

pub struct Changes(broadcast::Receiver<Changed>);

impl Changes {
    pub async fn next(&mut self) -> Changed {
        match self.0.recv().await {
            Ok(changed) => changed,
            Err(broadcast::error::RecvError::Lagged(_)) => {
                self.0 = self.0.resubscribe();
                Changed::Anything
            }
            Err(broadcast::error::RecvError::Closed) => std::future::pending().await,
        }
    }
}

/// Where a pod's task stands, as far as subscribers have been told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    NotATask,
    Unfinished,
    Finished,
}

impl Herd {
    /// Starts watching in the background.
    pub fn start(options: Options, api: Api, leases: Leases, rules: Arc<Rules>, lifecycle: Lifecycle) -> Arc<Self> {
        let herd = Arc::new(Self {
            engine: Mutex::new(Engine::new(Tracker::new(&options.name, rules.clone()))),
            feed: Arc::new(Feed::new(options.log_bytes)),
            cache: RwLock::default(),
            health: watch::Sender::new(Health::new(&options.namespaces)),
            changes: broadcast::Sender::new(1024),
            node_changes: broadcast::Sender::new(1024),
            alarm_moved: Notify::new(),
            last_scan: tokio::sync::Mutex::default(),
            options,
            api,
            leases,
            rules,
            lifecycle,
        });
        herd.lifecycle.spawn(herd.clone().start_up());
        herd
    }

    pub fn name(&self) -> &str {
        &self.options.name
    }

    /// Holds up the informers while it lives, so keep it short.
    pub fn cache(&self) -> RwLockReadGuard<'_, Cache> {
        self.cache.read()
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Take this before reading the cache, so that no change falls in between.
    pub fn changes(&self) -> Changes {
        Changes(self.changes.subscribe())
    }

    /// As `changes`, for one who need not be woken by every pod.
    pub fn node_changes(&self) -> Changes {
        Changes(self.node_changes.subscribe())
    }

    /// Nobody may be listening.
    fn hint(&self, changed: Changed) {
        if let Changed::Node(_) = changed {
            let _ = self.node_changes.send(changed.clone());
        }
        let _ = self.changes.send(changed);
    }

    /// Waits until `check` gives something, trying it now and after each change.
    pub async fn wait_for<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let mut changes = self.changes();
        loop {
            if let Some(found) = check() {
                return found;
            }
            changes.next().await;
        }
    }

    /// Waits until the tasks are complete and the watch on pods is up.
    pub async fn until_live(&self) {
        // The sender lives in `self`, so this can't fail.
        let _ = self.health().wait_for(Health::is_live).await;
    }

    pub fn require_namespace(&self, namespace: &str) -> Result<()> {
        let watched = &self.options.namespaces;
        if watched.is_empty() || watched.iter().any(|watched| watched == namespace) {
            return Ok(());
        }
        let message =
            format!("this podherd does not watch the namespace {namespace}; it is confined to {}", watched.join(", "));
        Err(Error::precondition("NAMESPACE_NOT_WATCHED", message))
    }

    pub fn standing(&self, pod: &Pod) -> Standing {
        match self.feed.get(&pod.meta.uid) {
            Some(task) if task.state.is_terminal() => Standing::Finished,
            None if self.rules.profile_for(pod).is_none() => Standing::NotATask,
            _ => Standing::Unfinished,
        }
    }

    /// The roles of the pod's containers, by the profile that its task has.
    pub fn roles<'a>(&self, pod: &'a Pod) -> Roles<'a> {
        let profile = match self.feed.get(&pod.meta.uid) {
            Some(task) => self.rules.profile_named(&task.profile),
            None => self.rules.profile_for(pod),
        };
        self.rules.roles(pod, profile)
    }

    /// Runs `work` for as long as podherd does, whenever this replica holds the lease for `duty`.
    /// Replicas that watch other namespaces have leases of their own.
    pub async fn on_duty<F: Future<Output = ()>>(&self, duty: &str, work: impl Fn() -> F) {
        let mut name = format!("podherd-{duty}");
        if !self.options.namespaces.is_empty() {
            let digest = ring::digest::digest(&ring::digest::SHA256, self.options.namespaces.join(",").as_bytes());
            name.push('-');
            name.extend(digest.as_ref().iter().take(5).map(|byte| format!("{byte:02x}")));
        }
        while let Some(acquired) = self.lifecycle.unless_stopping(self.leases.acquire(&name)).await {
            match acquired {
                Ok(tenure) => {
                    tracing::info!(cluster = self.name(), lease = name, "took the lease");
                    if tenure.hold(self.lifecycle.unless_stopping(work())).await.is_some() {
                        return;
                    }
                    tracing::warn!(cluster = self.name(), lease = name, "lost the lease");
                }
                Err(error) => {
                    tracing::error!(
                        cluster = self.name(),
                        lease = name,
                        error = error.to_string(),
                        "cannot take the lease, so its work waits"
                    );
                    self.lifecycle.unless_stopping(tokio::time::sleep(Duration::from_secs(30))).await;
                }
            }
        }
    }
}
