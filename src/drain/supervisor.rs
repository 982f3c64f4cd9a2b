//! Notices drains in the node cache, whoever began them. It runs a reconciler for each, and cleans up after them.

use std::sync::Arc;

use backon::{ExponentialBuilder, Retryable};

use super::{
    DrainError, Drains, Key,
    nodes::Edit,
    plan::record::{Record, State},
    reconciler::Reconciler,
};
use crate::{
    cluster::Severity,
    model::{Node, Text},
    runner::Changed,
};

pub async fn run(drains: Arc<Drains>) {
    drains.view.until_live().await;
    let mut changes = drains.view.node_changes();
    let names = nodes_with_drains(&drains);
    review(&drains, &names);
    delete_leases_of_ended_drains(&drains, &names);
    loop {
        match changes.next().await {
            Changed::Node(node) => review(&drains, std::slice::from_ref(&node.meta.name)),
            Changed::Anything => review(&drains, &nodes_with_drains(&drains)),
            _ => {}
        }
    }
}

/// The nodes that have a record in the cache, or a place in the queue.
fn nodes_with_drains(drains: &Drains) -> Vec<Text> {
    let mut names = Vec::from_iter(drains.queue.borrow().nodes().cloned());
    let cache = drains.view.cache();
    names.extend(cache.nodes.iter().filter(|node| Record::is_on(node)).map(|node| node.meta.name.clone()));
    names.sort_unstable();
    names.dedup();
    names
}

fn cached_node(drains: &Drains, name: &str) -> Option<Arc<Node>> {
    drains.view.cache().node(name).cloned()
}

fn review(drains: &Arc<Drains>, names: &[Text]) {
    // Fills the whole queue first, so that no drain asks for its place in a part of it.
    for name in names {
        update_queue(drains, name);
    }
    for node in names.iter().filter_map(|name| cached_node(drains, name)) {
        review_node(drains, &node);
    }
}

fn review_node(drains: &Arc<Drains>, node: &Node) {
    let record = match Record::read(node, drains.view.now()) {
        Ok(Some(record)) => record,
        Ok(None) => return,
        Err(error) => {
            let error = error.to_string();
            tracing::warn!(cluster = drains.view.name(), node = &*node.meta.name, error, "ignoring a node's drain");
            return;
        }
    };
    let key = Key::of(node, &record);
    if node.unschedulable && record.state == State::Draining {
        ensure_reconciler(drains, key);
    } else if !node.unschedulable && !drains.leader.is_read_only() {
        drains.lifecycle.spawn(clear_after_uncordon(drains.clone(), key));
    }
}

/// The node's record, if the cache shows a drain under way there.
pub(super) fn draining(drains: &Drains, name: &str) -> Option<(Key, Record)> {
    let node = cached_node(drains, name)?;
    let record = Record::in_force(&node, drains.view.now()).filter(|record| record.state == State::Draining)?;
    Some((Key::of(&node, &record), record))
}

/// Brings the node's place in the queue up to date with the cache.
pub fn update_queue(drains: &Drains, name: &str) {
    // Holds the cache still, so that an older reading never overwrites a newer one.
    let _cache = drains.view.cache();
    drains.queue.send_if_modified(|queue| queue.set(name, draining(drains, name).map(|(_, record)| record.started)));
}

/// Starts the drain's reconciler, unless this replica has one.
pub(super) fn ensure_reconciler(drains: &Arc<Drains>, key: Key) {
    let Some(log) = drains.logs.claim(&key) else { return };
    let reconciler = Reconciler::new(drains.clone(), key.clone(), log.clone());
    let supervised = drains.clone();
    drains.lifecycle.spawn_graceful(async move {
        let Some(ending) = reconciler.run().await else { return };
        supervised.logs.remove(&key);
        log.end(ending);
        delete_lease(&supervised, key.lease());
        // A node that was cordoned again while the reconciler was ending has its drain back.
        if let Some((key, _)) = draining(&supervised, &key.node) {
            ensure_reconciler(&supervised, key);
        }
    });
}

/// Cleans up after the drains that ended while this replica was not running.
fn delete_leases_of_ended_drains(drains: &Drains, names: &[Text]) {
    for node in names.iter().filter_map(|name| cached_node(drains, name)) {
        if let Ok(Some(record)) = Record::read(&node, drains.view.now())
            && (record.state != State::Draining || !node.unschedulable)
        {
            delete_lease(drains, Key::of(&node, &record).lease());
        }
    }
}

/// Deletes an ended drain's or roll's Lease in the background. Its leader does that too, unless it has died.
pub(super) fn delete_lease(drains: &Drains, lease: String) {
    if drains.leader.is_read_only() {
        return;
    }
    let leases = drains.leader.leases().clone();
    let cluster = drains.view.name().to_owned();
    drains.lifecycle.spawn(async move {
        if let Err(error) = leases.delete_once_expired(&lease).await {
            tracing::warn!(cluster, lease, error = error.to_string(), "cannot delete an ended drain's lease");
        }
    });
}

/// Takes the drain off an uncordoned node. Left there, it would come back with the node's next cordon.
async fn clear_after_uncordon(drains: Arc<Drains>, key: Key) {
    let edit = |node: &Node| {
        let record = Record::read(node, drains.view.now()).ok().flatten().filter(|record| record.id == key.id);
        let was_draining = record.as_ref().is_some_and(|record| record.state == State::Draining);
        Ok(Edit { patch: record.map(|record| Record::erasure(node, Some(&record))), outcome: was_draining })
    };
    let clear = || async { drains.edit_node(drains.read_node(&key.node).await?, edit).await };
    let may_pass = |error: &DrainError| !error.is_node_missing();
    match clear.retry(ExponentialBuilder::new().with_max_times(8)).when(may_pass).await {
        Ok((node, true)) => drains.announce(&node, Severity::Normal, "DrainCancelled", "the node was uncordoned"),
        Err(error) if may_pass(&error) => {
            let error = error.to_string();
            tracing::warn!(
                cluster = drains.view.name(),
                node = &*key.node,
                error,
                "cannot clear an uncordoned node's drain"
            );
        }
        _ => {}
    }
}
