//! Draining many nodes, a few at a time.
//!
//! A roll is a membership on each of its nodes, which `start` writes and `calls` read or end. Each replica's
//! `supervisor` notices it and runs a `reconciler`, which plans whenever its `watch` shows a change, and reports
//! `progress`. The replica with the roll's Lease also makes the `writes` that begin each node's ordinary drain.

mod calls;
mod preview;
mod progress;
mod reconciler;
mod start;
mod supervisor;
mod unresumed;
mod watch;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use self::{
    calls::{RollNode, RollStatus},
    supervisor::supervise,
};
use super::{
    Drains, PARALLEL_REQUESTS, Result,
    plan::roll::{
        Member,
        membership::{self, Ending},
    },
};
use crate::{
    cluster::Freshness,
    model::{Node, Selector, Text},
};

/// The nodes that a call is about. Names and ids must have been validated.
#[derive(Clone, Debug)]
pub enum Pool {
    Nodes(BTreeSet<String>),
    Selector(Selector),
    Roll(String),
}

/// Each roll's members in the order of their names, by the roll's id.
pub(super) type Rolls = BTreeMap<Text, Vec<Member>>;

fn by_roll<'a>(nodes: impl Iterator<Item = &'a Arc<Node>>) -> Rolls {
    let mut members = Vec::from_iter(nodes.filter_map(Member::of));
    members.sort_unstable_by(|a, b| a.node.meta.name.cmp(&b.node.meta.name));
    let mut rolls = Rolls::new();
    for member in members {
        rolls.entry(member.membership.id.clone()).or_default().push(member);
    }
    rolls
}

/// The earliest ending that any member has.
pub(super) fn ending_of(members: &[Member]) -> Option<&Ending> {
    members.iter().filter_map(|member| member.membership.ending.as_ref()).min_by_key(|ending| ending.time)
}

fn count_of_nodes(count: usize) -> String {
    if count == 1 { "1 node".into() } else { format!("{count} nodes") }
}

fn lease_name(id: &str) -> String {
    format!("podherd-roll-{id}")
}

impl Drains {
    /// The rolls in the cache, also those that have ended.
    pub(super) fn cached_rolls(&self) -> Rolls {
        by_roll(self.nodes_with_traces().iter())
    }

    fn nodes_with_traces(&self) -> Vec<Arc<Node>> {
        self.view.cache().nodes.iter().filter(|node| membership::has_traces(node)).cloned().collect()
    }

    /// The members that have no ending, as the API server has them now.
    async fn read_rolls(&self) -> Result<Rolls> {
        let filter = Some(("labelSelector", membership::KEY));
        Ok(by_roll(self.api.list::<Node>(None, filter, Freshness::Current, |_| true).await?.objects.iter()))
    }
}
