//! Emptying a node within its PodDisruptionBudgets, and putting it back into service.
//!
//! A drain is a record on its node, which `calls` write. Each replica's `supervisor` notices it and runs a
//! `reconciler`, which makes a pure `plan` whenever its `watch` on the cache shows a change. As a `follower`
//! it only reports the plan to callers. As the `leader`, which holds the drain's Lease, it also carries it out.
//! A `roll` sits above that, and begins the drains of many nodes in turn.

mod calls;
mod config;
mod emptiness;
mod error;
mod evict;
mod follower;
mod gauges;
mod leader;
mod logs;
mod nodes;
mod plan;
mod progress;
mod queue;
mod reconciler;
mod resume;
mod roll;
mod stats;
mod supervisor;
#[cfg(test)]
mod tests;
mod view;
mod watch;

use std::sync::Arc;

pub use self::{
    calls::{DrainStatus, Following, Forcing, Phase},
    config::Config,
    error::DrainError,
    gauges::Gauges,
    plan::{
        options::{OptionChanges, Options, Thresholds},
        policy::WorkPolicy,
        readiness::Unfit,
        roll::{
            NodeState,
            diff::RollStep,
            membership::Outcome,
            settings::{MaxUnavailable, SettingChanges, Settings},
        },
        rules::{POD_ANNOTATIONS, POD_LABELS, Skip},
        steps::{PodName, Step, StepKind},
        wait::WaitReason,
    },
    resume::{Resume, ResumeEvent, ResumeProgress},
    roll::{Pool, RollNode, RollStatus},
};
use self::{logs::Logs, plan::record::Record, queue::Queue};
use crate::{
    cluster::Api,
    lifecycle::Lifecycle,
    model::{Budget, Node, Pod, Text, Uid},
    runner::{Health, Leader, PodWriter, View},
    sidecar::Sidecars,
};

/// How many nodes a roll or a resume reads or writes at once.
const PARALLEL_REQUESTS: usize = 16;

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
    logs: Logs<Key, Step>,
    /// By the roll's id.
    roll_logs: Logs<Text, RollStep>,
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
    /// Also starts following drains and rolls in the background, unless podherd is namespace-scoped or does not drain.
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
            roll_logs: Logs::default(),
        });
        if drains.is_enabled() {
            stats::declare(drains.view.name());
            drains.lifecycle.spawn(supervisor::run(drains.clone()));
            drains.lifecycle.spawn(roll::supervise(drains.clone()));
        }
        drains
    }

    /// The cluster's name.
    pub fn cluster(&self) -> &str {
        self.view.name()
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    fn is_enabled(&self) -> bool {
        self.require_whole_cluster().is_ok() && self.view.features().drain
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
