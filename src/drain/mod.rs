//! Emptying a node within its disruption budgets, and putting it back into service.
//!
//! A drain is a `record` on its node. Each replica's `roster` notices it and runs a `session`, whose
//! `lookout` copies a `scene` from the cache whenever that changes. From it come a pure `plan`, the
//! `narrator`'s steps for callers and, on the replica that holds the lease, the `driver`'s requests.

mod act;
mod calls;
mod config;
mod driver;
mod emptiness;
mod force;
mod hold;
mod lookout;
mod memory;
mod narrator;
mod options;
mod plan;
mod preview;
mod record;
mod resume;
mod roster;
mod rules;
mod scene;
mod session;
mod stats;
mod story;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::Value;

pub use self::{config::Config, rules::POD_ANNOTATIONS};
use crate::{
    cluster::{ApiError, Listing, Severity, Subject},
    error::{Error, Result},
    herd::{CACHE_LAG, Health, Herd},
    model::{Budget, Node, Pod},
    sidecar::Sidecars,
};

/// A write to a node loses against any other, such as a kubelet's status update.
const EDIT_ATTEMPTS: usize = 8;

pub struct Drains {
    herd: Arc<Herd>,
    sidecars: Arc<Sidecars>,
    config: Config,
    roster: roster::Roster,
}

fn require_current(health: &Health) -> Result<()> {
    health.require::<Pod>().and(health.require::<Node>()).and(health.require::<Budget>())
}

impl Drains {
    pub fn start(herd: Arc<Herd>, sidecars: Arc<Sidecars>, config: &Config) -> Arc<Self> {
        let drains = Arc::new(Self { herd, sidecars, config: config.clone(), roster: roster::Roster::default() });
        if drains.require_whole_cluster().is_ok() {
            stats::declare(&drains.herd);
            drains.herd.lifecycle.spawn(drains.clone().supervise());
        }
        drains
    }

    fn require_whole_cluster(&self) -> Result<()> {
        match self.herd.options.namespaces.as_slice() {
            [] => Ok(()),
            some => Err(Error::precondition(
                "CONFINED",
                format!(
                    "drains need a podherd that watches all namespaces; this one is confined to {}",
                    some.join(", ")
                ),
            )),
        }
    }

    async fn current_node(&self, name: &str) -> Result<Node> {
        let node = self.herd.api.get("", name).await?;
        node.ok_or_else(|| Error::not_found("NODE_NOT_FOUND", format!("there is no node {name}")))
    }

    async fn pods_on(&self, node: &Node) -> Result<Listing<Pod>, ApiError> {
        self.herd.api.list_where(&format!("spec.nodeName={}", node.meta.name)).await
    }

    /// Applies the patch, if any, that `edit` gives for the node as it is now. Returns the node as it is then.
    async fn edit_node<T>(
        &self,
        name: &str,
        edit: impl FnMut(&Node) -> Result<(Option<Value>, T)>,
    ) -> Result<(Node, T)> {
        self.edit_known_node(self.current_node(name).await?, edit).await
    }

    async fn edit_known_node<T>(
        &self,
        mut node: Node,
        mut edit: impl FnMut(&Node) -> Result<(Option<Value>, T)>,
    ) -> Result<(Node, T)> {
        let mut attempts = 0;
        loop {
            let (patch, outcome) = edit(&node)?;
            let Some(patch) = patch else { return Ok((node, outcome)) };
            attempts += 1;
            match self.herd.api.patch("", &node.meta.name, &patch).await {
                Err(error) if matches!(error.code(), Some(404 | 409)) && attempts < EDIT_ATTEMPTS => {
                    node = self.current_node(&node.meta.name).await?;
                }
                written => return Ok((written?, outcome)),
            }
        }
    }

    /// Waits until the cache shows this version of the node's drain, or a later one.
    async fn until_cached(&self, node: &Node) -> Result<()> {
        // A version that changes nothing that the cache keeps wakes nobody, so the content counts too.
        let is_current = |cached: &Arc<Node>| {
            cached.meta.version.is_at_least(&node.meta.version)
                || (&cached.meta.annotations, cached.unschedulable) == (&node.meta.annotations, node.unschedulable)
        };
        let shown =
            self.herd.wait_for(|| self.herd.cache().nodes.get(&node.meta.uid).is_some_and(is_current).then_some(()));
        if tokio::time::timeout(CACHE_LAG, shown).await.is_ok() {
            return Ok(());
        }
        self.current_node(&node.meta.name).await?;
        let message = format!("podherd's watch has yet to show the node {} as it is; call again", node.meta.name);
        Err(Error::unavailable("CACHE_STALE", message))
    }

    /// Logs, counts and records as an Event a turn in a drain's life that this replica has just stored.
    fn announce(&self, node: &Node, severity: Severity, event: &'static str, message: &str) {
        let (cluster, name) = (self.herd.name(), &*node.meta.name);
        tracing::info!(target: "audit", action = "drain", cluster, node = name, event, detail = message, "changed a node");
        stats::count_event(&self.herd, event);
        self.herd.api.record_event(Subject::Node(&node.meta), severity, event, message);
    }
}
