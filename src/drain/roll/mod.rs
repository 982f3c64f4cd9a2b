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
    Drains, NodeState, Result, RollOutcome,
    plan::{Member, Membership, RollEnding, drain_steps, ending_of, has_begun},
};
use crate::{
    api::{self, DrainHold, DrainNodesRequest, Roll, RollNode, RollNodeState, RollState},
    error::Error,
    model::Text,
    runner::CACHE_LAG,
};

/// Every roll, oldest first.
pub async fn roll_statuses(drains: &Drains) -> Result<Vec<Roll>> {
    drains.require_watches()?;
    let rolls = cached_rolls(drains);
    let going_on = rolls.iter().filter(|(_, members)| has_begun(members) && ending_of(members).is_none());
    // Waits a moment for the first plans, since the supervisor may only be about to start the reconcilers.
    let first_plans = join_all(going_on.map(|(id, _)| drains.roll_supervisor.follow(id).summary()).collect::<Vec<_>>());
    let _ = tokio::time::timeout(CACHE_LAG / 10, first_plans).await;
    let mut rolls = Vec::from_iter(rolls.values());
    rolls.sort_by_key(|members| members.first().map(|member| member.membership.started));
    Ok(rolls.into_iter().filter_map(|members| describe_roll(drains, members)).collect())
}

/// The id of the roll that the node is part of, unless that has ended.
pub async fn roll_of(drains: &Drains, node: &str) -> Result<Option<Text>> {
    drains.require_whole_cluster()?;
    let membership = Membership::of(&drains.read_node(node).await?);
    Ok(membership.filter(|membership| membership.ending.is_none()).map(|membership| membership.id))
}

/// Ends the roll and its drains. Cordoned nodes stay so. A roll that has ended stays as it is.
pub async fn cancel_roll(drains: &Drains, id: &str) -> Result<Roll> {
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
    describe_roll(drains, &members).ok_or_else(|| no_roll(id))
}

/// `None` without members.
fn describe_roll(drains: &Drains, members: &[Member]) -> Option<Roll> {
    let Membership { id, started, size, selector, settings, .. } = members.first()?.membership.clone();
    let state = match ending_of(members).map(|ending| ending.outcome) {
        None => RollState::Rolling,
        Some(RollOutcome::Done) => RollState::Done,
        Some(RollOutcome::TimedOut) => RollState::TimedOut,
        Some(RollOutcome::Cancelled) => RollState::Cancelled,
    };
    let request = DrainNodesRequest {
        label_selector: selector,
        max_unavailable: settings.max_unavailable.to_string(),
        by_label: settings.by_label.into(),
        wait_for_resume: settings.wait_for_resume.then_some(true),
        require_resume: settings.require_resume.then_some(true),
        ..DrainNodesRequest::with_drain_options(settings.options.to_request(drains.cluster(), ""))
    };
    let now = drains.view.now();
    Some(Roll {
        id: id.to_string(),
        state: state.into(),
        start_time: Some(api::timestamp(started)),
        request: Some(request),
        nodes: members.iter().map(|member| describe_member(member, now)).collect(),
        total_nodes: api::count(size),
        holds: if state == RollState::Rolling { holds_of(drains, &id) } else { Vec::new() },
    })
}

fn describe_member(member: &Member, now: Timestamp) -> RollNode {
    let state = match member.state(now) {
        NodeState::Waiting => RollNodeState::Waiting,
        NodeState::Draining => RollNodeState::Draining,
        NodeState::Drained => RollNodeState::Drained,
        NodeState::Returning => RollNodeState::Returning,
        NodeState::Done => RollNodeState::Done,
    };
    let group = member.membership.group.value.to_string();
    RollNode { node: member.node.meta.name.to_string(), state: state.into(), group }
}

/// The roll's waits that apply now, without those of its nodes' drains.
pub(super) fn holds_of(drains: &Drains, id: &Text) -> Vec<DrainHold> {
    let own = drains.roll_supervisor.summary(id).into_iter().filter(|step| !step.is_of_drain);
    own.filter_map(|it| drain_steps::hold(it.step, &it.node)).collect()
}

fn no_roll(id: &str) -> Error {
    let why = "one that has ended is forgotten after drain.roll_retention, or with its last node";
    Error::not_found("ROLL_NOT_FOUND", format!("there is no roll {id}; {why}"))
}
