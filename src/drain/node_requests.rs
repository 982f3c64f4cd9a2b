//! Reading and writing nodes on the API server.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::{
    Drains, Result,
    plan::{DrainRecord, Unreadable},
    stats,
};
use crate::{
    cluster::{ApiError, Freshness, Severity, Subject},
    error::Error,
    model::{Listing, Node, Pod},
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

/// The node's record, if it has one. A damaged one counts as none, and a newer podherd's is left alone.
pub fn stored_record(node: &Node, now: Timestamp) -> Result<Option<DrainRecord>> {
    match DrainRecord::read(node, now) {
        Ok(record) => Ok(record),
        Err(Unreadable::Damaged(_)) => Ok(None),
        Err(problem @ Unreadable::Newer(_)) => Err(left_alone(node, problem)),
    }
}

/// The error for a node that has something in a newer podherd's format.
pub fn left_alone(node: &Node, problem: impl std::fmt::Display) -> Error {
    Error::precondition("NEWER_FORMAT", format!("the node {} is left alone: {problem}", node.meta.name))
}

impl Drains {
    pub(super) async fn read_node(&self, name: &str) -> Result<Node> {
        let node = self.api.get("", name).await?;
        node.ok_or_else(|| Error::not_found("NODE_NOT_FOUND", format!("there is no node {name}")))
    }

    pub(super) async fn read_nodes(&self, label_selector: &str) -> Result<Vec<Arc<Node>>> {
        Ok(self.api.list(None, Some(("labelSelector", label_selector)), Freshness::Current, |_| true).await?.objects)
    }

    pub(super) async fn read_pods_on(&self, node: &Node) -> Result<Listing<Pod>, ApiError> {
        self.api.list_where(&format!("spec.nodeName={}", node.meta.name)).await
    }

    /// Fails where podherd could not take a Lease, so that a node that nobody could drain is not cordoned.
    pub(super) async fn check_lease_access(&self) -> Result<()> {
        let Err(cause) = self.leader.leases().check_access().await else { return Ok(()) };
        let cause = Error::from(cause);
        let message = format!("a drain needs a Lease (leases.namespace), but {cause}");
        if cause.is_not_found() {
            return Err(Error::precondition("LEASE_NAMESPACE_MISSING", message));
        }
        Err(Error::new(cause.code, cause.reason, message))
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
        let message = format!("podherd's watch has yet to show the node {} as it is; call again", node.meta.name);
        Err(Error::unavailable("CACHE_STALE", message))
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
