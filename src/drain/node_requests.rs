//! Reading and writing nodes on the API server.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::{
    DrainError, Drains, Result,
    plan::{DrainRecord, Unreadable},
    stats,
};
use crate::{
    cluster::{ApiError, Severity, Subject},
    model::{Node, Pod},
    runner::CACHE_LAG,
};

/// How often a write to a node is tried. It loses against any other, such as a kubelet's status update.
const EDIT_ATTEMPTS: usize = 8;

/// What an edit makes of one version of a node.
pub struct Edit<T> {
    /// `None` where the node needs no change.
    pub patch: Option<Value>,
    pub outcome: T,
}

/// What the API server has on a node.
pub struct PodsOnNode {
    pub pods: Vec<Arc<Pod>>,
    /// The UIDs of those that can't be decoded.
    pub unreadable: Vec<String>,
}

/// The node's record, if it has one. A damaged one counts as none, and a newer podherd's is left alone.
pub fn stored_record(node: &Node, now: Timestamp) -> Result<Option<DrainRecord>> {
    match DrainRecord::read(node, now) {
        Ok(record) => Ok(record),
        Err(Unreadable::Damaged(_)) => Ok(None),
        Err(problem @ Unreadable::Newer(_)) => {
            Err(DrainError::NewerFormat { node: node.meta.name.clone(), problem: problem.to_string() })
        }
    }
}

impl Drains {
    pub(super) async fn read_node(&self, name: &str) -> Result<Node> {
        self.api.get("", name).await?.ok_or_else(|| DrainError::NodeNotFound(name.into()))
    }

    pub(super) async fn read_pods_on(&self, node: &Node) -> Result<PodsOnNode, ApiError> {
        let listing = self.api.list_where::<Pod>(&format!("spec.nodeName={}", node.meta.name)).await?;
        let unreadable = listing.unreadable.iter().map(ToString::to_string).collect();
        Ok(PodsOnNode { pods: listing.objects, unreadable })
    }

    /// Applies `edit` to the node, and again to a fresh read after each conflict. Returns the node as it is then.
    pub(super) async fn edit_node<T>(
        &self,
        mut node: Node,
        mut edit: impl FnMut(&Node) -> Result<Edit<T>>,
    ) -> Result<(Node, T)> {
        let mut attempts = 0;
        loop {
            let Edit { patch, outcome } = edit(&node)?;
            let Some(patch) = patch else { return Ok((node, outcome)) };
            attempts += 1;
            match self.api.patch("", &node.meta.name, &patch).await {
                Err(error) if error.is_gone_or_changed() && attempts < EDIT_ATTEMPTS => {
                    node = self.read_node(&node.meta.name).await?;
                }
                written => return Ok((written?, outcome)),
            }
        }
    }

    /// Waits until the cache shows this version of the node's drain, or a later one.
    pub(super) async fn until_cached(&self, node: &Node) -> Result<()> {
        // Compares the content too, since a version that changes nothing that the cache keeps wakes nobody.
        let is_current = |cached: &Arc<Node>| {
            cached.meta.version.is_at_least(&node.meta.version)
                || cached.meta.annotations == node.meta.annotations && cached.unschedulable == node.unschedulable
        };
        let shown =
            self.view.wait_for(|| self.view.cache().nodes.get(&node.meta.uid).is_some_and(is_current).then_some(()));
        if tokio::time::timeout(CACHE_LAG, shown).await.is_ok() {
            return Ok(());
        }
        self.read_node(&node.meta.name).await?;
        Err(DrainError::CacheBehind(node.meta.name.clone()))
    }

    /// Logs, counts and records as an Event a change to a drain that this replica has just stored.
    pub(super) fn announce(&self, node: &Node, severity: Severity, event: &'static str, message: &str) {
        let cluster = self.view.name();
        let name = &*node.meta.name;
        tracing::info!(target: "audit", action = "drain", cluster, node = name, event, detail = message, "changed a node");
        stats::count_event(cluster, event);
        self.api.record_event(Subject::Node(&node.meta), severity, event, message);
    }
}
