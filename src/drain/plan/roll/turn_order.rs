//! Which node goes first.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{Member, PoolLookups, is_down, membership::Group};
use crate::model::{Node, Phase, Pod, Text, time};

const LEASE_OWNERS: usize = 16;

/// What draining a node would cost. The fields are compared in their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// How long its unfinished tasks have run, added up.
    pub work: Duration,
    pub tasks: usize,
    /// All that would have to leave.
    pub pods: usize,
}

impl Cost {
    pub fn add(&mut self, pod: &Pod, is_unfinished_task: bool, now: Timestamp) {
        self.pods += 1;
        if !is_unfinished_task {
            return;
        }
        self.tasks += 1;
        if let Some(start) = pod.start_time.filter(|_| pod.phase != Phase::Pending) {
            self.work = self.work.saturating_add(time::between(start, now));
        }
    }
}

/// Sorts by group, then puts the nodes that are down anyway first, and then the cheapest.
pub fn sort(members: &mut [&Member], around: &impl PoolLookups) {
    members.sort_by_cached_key(|Member { node, membership, .. }| {
        let holds_unresumed = !membership.unresumed.is_empty();
        (membership.group.clone(), !is_down(node), holds_unresumed, around.cost_of(node), node.meta.name.clone())
    });
}

/// The node that would go last of those that wait, besides `others`.
pub fn last_waiting<'a>(members: &'a [Member], others: &[&Member], around: &impl PoolLookups) -> Option<&'a Member> {
    let is_other = |member: &Member| others.iter().any(|other| other.node.meta.uid == member.node.meta.uid);
    let mut waiting = Vec::from_iter(members.iter().filter(|member| member.is_waiting() && !is_other(member)));
    sort(&mut waiting, around);
    waiting.pop()
}

/// A few of the nodes that are least likely to be deleted soon. They own the roll's Lease, which must outlast the roll.
pub fn last_to_leave(members: &[Member]) -> impl Iterator<Item = &Node> {
    let mut members = Vec::from_iter(members);
    members.sort_by_key(|member| (!member.has_turn(), &member.membership.group));
    members.into_iter().rev().take(LEASE_OWNERS).map(|member| &*member.node)
}

/// Each node's group, or the name of a node that lacks the label.
///
/// Groups go in the order of their values, but those with a node that is down go first: it counts against
/// `max_unavailable` until its turn is over.
pub fn groups(nodes: &[Arc<Node>], by_label: &str) -> Result<Vec<Group>, Text> {
    if by_label.is_empty() {
        return Ok(vec![Group::default(); nodes.len()]);
    }
    let mut values = Vec::new();
    let mut is_healthy = BTreeMap::new();
    for node in nodes {
        let value = node.meta.labels.get(by_label).ok_or_else(|| node.meta.name.clone())?;
        *is_healthy.entry(value).or_insert(true) &= !is_down(node);
        values.push(value);
    }
    Ok(values.into_iter().map(|value| Group { rank: is_healthy[value].into(), value: value.into() }).collect())
}
