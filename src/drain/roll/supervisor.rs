//! Notices rolls in the node cache, whoever began them. It runs a reconciler for each, and cleans up after them.
//!
//! Cleaning up needs no Lease: every replica does it, so that no crash leaves a taint behind.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{PARALLEL_REQUESTS, by_roll, ending_of, lease_name, reconciler::Reconciler, start::CLAIM_TIMEOUT, writes};
use crate::{
    drain::{
        Drains, Result,
        plan::roll::{
            Member,
            membership::{self, Membership, Outcome, Stage},
        },
        supervisor::delete_lease,
    },
    model::{Node, Text, time},
    runner::{Changed, Changes},
};

/// How often nodes with a roll are looked at, for the things that run out.
const TICK: Duration = Duration::from_secs(2);
const MIN_SPACING: Duration = Duration::from_millis(200);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(10);

pub async fn supervise(drains: Arc<Drains>) {
    drains.view.until_live().await;
    let mut changes = drains.view.node_changes();
    let mut ended = HashSet::new();
    loop {
        let nodes = drains.nodes_with_traces();
        let rolls = by_roll(nodes.iter());
        ended.retain(|id| rolls.contains_key(id));
        for (id, members) in &rolls {
            if ending_of(members).is_none() && has_begun(members) {
                ensure_reconciler(&drains, id);
            } else if ending_of(members).is_some() && ended.insert(id.clone()) {
                delete_lease(&drains, lease_name(id));
            }
        }
        if !drains.leader.is_read_only() && drains.view.health().borrow().is_up::<Node>() {
            let mut result = erase_leftovers(&drains, &nodes).await;
            for (id, members) in &rolls {
                result = result.and(spread_ending(&drains, id, members).await);
            }
            if let Err(error) = result {
                tracing::warn!(cluster = drains.view.name(), error = error.to_string(), "cannot clean up after a roll");
                sleep(RETRY_AFTER_FAILURE).await;
            }
        }
        if nodes.is_empty() {
            next_trace(&mut changes).await;
        } else {
            sleep(MIN_SPACING).await;
            let _ = timeout(TICK, next_trace(&mut changes)).await;
        }
        // What has been missed so far is in the cache, which is read next.
        changes = drains.view.node_changes();
    }
}

/// A roll whose nodes are only claimed may still lack some.
pub fn has_begun(members: &[Member]) -> bool {
    members.iter().any(|member| member.membership.stage != Stage::Claimed)
}

/// Starts the roll's reconciler, unless this replica has one.
pub fn ensure_reconciler(drains: &Arc<Drains>, id: &Text) {
    let Some(log) = drains.roll_logs.claim(id) else { return };
    let reconciler = Reconciler::new(drains.clone(), id.clone(), log.clone());
    let (supervised, id) = (drains.clone(), id.clone());
    drains.lifecycle.spawn_graceful(async move {
        let Some(ending) = reconciler.run().await else { return };
        supervised.roll_logs.remove(&id);
        log.end(ending);
        delete_lease(&supervised, lease_name(&id));
    });
}

async fn next_trace(changes: &mut Changes) {
    loop {
        match changes.next().await {
            Changed::Node(node) if !membership::has_traces(&node) => {}
            _ => return,
        }
    }
}

/// Finishes ending a roll that only some nodes know to be over, or that a crash kept from beginning.
async fn spread_ending(drains: &Drains, id: &str, members: &[Member]) -> Result<()> {
    let now = drains.view.now();
    let is_abandoned = |member: &Member| time::after(member.membership.started, CLAIM_TIMEOUT * 3) <= now;
    let ending = match ending_of(members) {
        Some(ending) if members.iter().any(|member| member.membership.ending.is_none()) => ending.clone(),
        None if !has_begun(members) && members.iter().all(is_abandoned) => writes::ending(drains, Outcome::Cancelled),
        _ => return Ok(()),
    };
    writes::end(drains, id, &ending).await.map(drop)
}

/// Takes off what belongs to no roll, or to one that ended long ago.
async fn erase_leftovers(drains: &Drains, nodes: &[Arc<Node>]) -> Result<()> {
    let now = drains.view.now();
    // An ending stays while another member lacks it, or that one would go on.
    let going_on = HashSet::<&str>::from_iter(nodes.iter().filter_map(|node| node.meta.labels.get(membership::KEY)));
    let is_leftover = |node: &&Arc<Node>| match Membership::of(node) {
        Some(Membership { id, ending: Some(ending), .. }) => {
            time::after(ending.time, drains.config.roll_retention.0) <= now && !going_on.contains(id.as_str())
        }
        Some(_) => false,
        None => membership::newer_format(node).is_none(),
    };
    let erase = |node: Arc<Node>| async move {
        match drains.api.patch::<Node>("", &node.meta.name, &membership::erasure(&node)).await {
            // The node has changed or gone, and is looked at again if need be.
            Err(error) if !error.is_gone_or_changed() => Err(error.into()),
            _ => Ok(()),
        }
    };
    let leftovers = Vec::from_iter(nodes.iter().filter(is_leftover).cloned());
    let results = stream::iter(leftovers).map(erase).buffer_unordered(PARALLEL_REQUESTS);
    results.collect::<Vec<_>>().await.into_iter().collect()
}
