//! Emptying a node within its PodDisruptionBudgets, and putting it back into service.
//!
//! A drain is a record on its node, which `calls` write. Each replica's `supervisor` notices it and runs a
//! `reconciler`, which makes a pure `plan` whenever its `watch` on the cache shows a change. As a `follower`
//! it only reports the plan to callers. As the `leader`, which holds the drain's Lease, it also carries it out.

mod calls;
mod config;
mod emptiness;
mod error;
mod evict;
mod follower;
mod leader;
mod logs;
mod nodes;
mod plan;
mod progress;
mod queue;
mod reconciler;
mod resume;
mod stats;
mod supervisor;
#[cfg(test)]
mod tests;
mod view;
mod watch;

use std::sync::Arc;

pub use self::{
    calls::{DrainStatus, Phase, Steps},
    config::Config,
    error::DrainError,
    plan::{
        options::{OptionChanges, Options, Thresholds},
        rules::{POD_ANNOTATIONS, Skip},
        steps::{PodName, Step, StepKind},
        wait::WaitReason,
    },
    resume::{Resume, ResumeEvent, ResumeProgress, Unfit},
};
use self::{logs::Logs, plan::record::Record, queue::Queue};
use crate::{
    cluster::Api,
    herd::{Health, Leader, PodWriter, View},
    lifecycle::Lifecycle,
    model::{Budget, Node, Pod, Text, Uid},
    sidecar::Sidecars,
};

type Result<T, E = DrainError> = std::result::Result<T, E>;

/// One cluster's drains. The node names that its methods take must have been validated.
pub struct Drains {
    view: View,
    leader: Leader,
    pod_writer: PodWriter,
    api: Api,
    lifecycle: Lifecycle,
    sidecars: Arc<Sidecars>,
    config: Config,
    queue: tokio::sync::watch::Sender<Queue>,
    logs: Logs,
}

/// Names one drain.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key {
    node: Text,
    node_uid: Uid,
    id: Text,
}

impl Key {
    fn of(node: &Node, record: &Record) -> Self {
        Self { node: node.meta.name.clone(), node_uid: node.meta.uid.clone(), id: record.id.clone() }
    }

    /// The name of the drain's Lease. Each has its own, so that a new drain never waits for the last one's to expire.
    fn lease(&self) -> String {
        format!("podherd-drain-{}-{}", self.node_uid, self.id)
    }
}

impl Drains {
    /// Also starts following the nodes' drains in the background, unless podherd is namespace-scoped.
    pub fn spawn(
        view: View,
        leader: Leader,
        pod_writer: PodWriter,
        api: Api,
        lifecycle: Lifecycle,
        sidecars: Arc<Sidecars>,
        config: &Config,
    ) -> Arc<Self> {
        let drains = Arc::new(Self {
            view,
            leader,
            pod_writer,
            api,
            lifecycle,
            sidecars,
            config: config.clone(),
            queue: Default::default(),
            logs: Logs::default(),
        });
        if drains.require_whole_cluster().is_ok() {
            stats::declare(drains.view.name());
            drains.lifecycle.spawn(supervisor::run(drains.clone()));
        }
        drains
    }

    /// The cluster's name.
    pub fn cluster(&self) -> &str {
        self.view.name()
    }

    fn require_whole_cluster(&self) -> Result<()> {
        match self.view.namespaces() {
            [] => Ok(()),
            some => Err(DrainError::NamespaceScoped(some.to_vec())),
        }
    }
}

/// Fails unless all the watches that a plan reads are current.
fn require_current(health: &Health) -> Result<()> {
    health
        .require::<Pod>()
        .and(health.require::<Node>())
        .and(health.require::<Budget>())
        .map_err(DrainError::NotWatching)
}
