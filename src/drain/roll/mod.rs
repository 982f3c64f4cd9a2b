//! Draining many nodes, a few at a time.
//!
//! A roll has no object of its own. Each of its nodes holds a `Membership` in an annotation, with a copy of the
//! settings and that node's stage, so any node can be deleted and the rest still hold the whole roll.
//!
//! # Flow
//!
//! 1. A call claims every node: the first alone, so that of two equal calls one wins, and then the rest.
//! 2. It moves the first node from `Claimed` to `Waiting`. That one write begins the roll.
//! 3. The replica with the roll's Lease moves the other nodes to `Waiting`, which also taints them.
//! 4. When a node's turn comes, one write cordons it, begins an ordinary drain and moves it to `Draining`.
//! 5. The write that ends that drain also moves the node to `Drained`. It is now the caller's to work on.
//! 6. Once it is resumed and healthy and its pods are replaced, it moves to `Done`. Its deletion does as well.
//! 7. The first ending that is written to any node ends the roll. Every replica copies it to the other nodes, takes
//!    their taints off, and erases the annotations after `drain.roll_retention`.
//!
//! # Guarantees
//!
//! - A node is in one roll at most, since every write names the version of the node that it was decided on.
//! - No healthy node is cordoned while `max_unavailable` nodes are out. The leader checks its cache against the API
//!   server before it begins a turn or ends the roll.
//! - A crash leaves nothing for good. Old claims are erased, and an ending that reached one node reaches all.
//!
//! # Assumptions
//!
//! - Only podherd writes the annotation. Removing the label is the way to take a node out.
//! - A leader stops before its Lease can pass to another replica.
//!
//! # Caveats
//!
//! - A deleted node takes its membership along. Its replacements are awaited only by replicas that saw it go.
//! - For that reason, `require_resume` notes each open turn on the node that will go last. If that one is deleted
//!   too while no replica runs, those turns end.
//! - A roll is forgotten with its last node.

mod beginning;
mod pool_reader;
mod pool_reconciler;
mod roll_narrator;
mod turns;

use futures::future::join_all;
use jiff::Timestamp;

pub use self::beginning::{NodePool, preview_roll, start_roll};
pub(super) use self::{
    pool_reader::cached_rolls,
    pool_reconciler::PoolReconciler,
    turns::{note_resumed, unresumed_among},
};
use super::{
    DrainError, Drains, NodeState, Result, RollOutcome, RollStep, Settings, StepKind,
    plan::{Member, Membership, RollEnding, ending_of, has_begun},
};
use crate::{model::Text, runner::CACHE_LAG};

/// Where a roll stands.
#[derive(Clone, Debug)]
pub struct RollStatus {
    pub id: Text,
    /// `None` while it goes on.
    pub outcome: Option<RollOutcome>,
    pub started: Timestamp,
    pub size: usize,
    pub selector: String,
    pub settings: Settings,
    pub nodes: Vec<MemberStatus>,
    /// The waits that apply now, without those of its nodes' drains.
    pub waits: Vec<RollStep>,
}

#[derive(Clone, Debug)]
pub struct MemberStatus {
    pub name: Text,
    pub state: NodeState,
    pub group: Text,
}

/// Every roll, oldest first.
pub async fn roll_statuses(drains: &Drains) -> Result<Vec<RollStatus>> {
    drains.require_watches()?;
    let rolls = cached_rolls(drains);
    let going_on = rolls.iter().filter(|(_, members)| has_begun(members) && ending_of(members).is_none());
    // Waits a moment for the first plans, since the supervisor may only be about to start the reconcilers.
    let first_plans = join_all(going_on.map(|(id, _)| drains.roll_supervisor.follow(id).summary()).collect::<Vec<_>>());
    let _ = tokio::time::timeout(CACHE_LAG / 10, first_plans).await;
    let mut statuses = Vec::from_iter(rolls.values().filter_map(|members| describe_roll(drains, members)));
    statuses.sort_by_key(|status| status.started);
    Ok(statuses)
}

/// The id of the roll that the node is part of, unless that has ended.
pub async fn roll_of(drains: &Drains, node: &str) -> Result<Option<Text>> {
    drains.require_whole_cluster()?;
    let membership = Membership::of(&drains.read_node(node).await?);
    Ok(membership.filter(|membership| membership.ending.is_none()).map(|membership| membership.id))
}

/// Ends the roll and its drains. Cordoned nodes stay so. A roll that has ended stays as it is.
pub async fn cancel_roll(drains: &Drains, id: &str) -> Result<RollStatus> {
    drains.require_whole_cluster()?;
    let cached = cached_rolls(drains).remove(id).unwrap_or_default();
    let earlier = ending_of(&cached).cloned();
    let ending = earlier.clone().unwrap_or_else(|| RollEnding::new(RollOutcome::Cancelled, drains.view.now()));
    let ended = turns::end(drains, id, &ending).await?;
    for member in &ended {
        // Ignores a cache that is late, since the cancellation is stored.
        if drains.until_cached(&member.node).await.is_err() {
            break;
        }
    }
    if earlier.is_none() && !ended.is_empty() {
        turns::announce(drains, id, "RollCancelled", "on request");
    }
    // Another replica can have helped to end it, so the cache may have more of its members.
    let cached = cached_rolls(drains).remove(id).unwrap_or_default();
    let members = if ending_of(&cached).is_some() || ended.is_empty() { cached } else { ended };
    describe_roll(drains, &members).ok_or_else(|| DrainError::NoRoll(id.into()))
}

/// `None` without members.
pub fn describe_roll(drains: &Drains, members: &[Member]) -> Option<RollStatus> {
    let Membership { id, started, size, selector, settings, .. } = members.first()?.membership.clone();
    let now = drains.view.now();
    let node = |member: &Member| MemberStatus {
        name: member.node.meta.name.clone(),
        state: member.state(now),
        group: member.membership.group.value.clone(),
    };
    let outcome = ending_of(members).map(|ending| ending.outcome);
    let mut waits = if outcome.is_none() { drains.roll_supervisor.summary(&id) } else { Vec::new() };
    waits.retain(|it| !it.is_of_drain && matches!(it.step.kind, StepKind::Waiting { .. }));
    Some(RollStatus {
        id,
        outcome,
        started,
        size,
        selector,
        settings,
        nodes: members.iter().map(node).collect(),
        waits,
    })
}
