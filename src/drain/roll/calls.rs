//! Listing and cancelling rolls.

use futures::future::join_all;
use jiff::Timestamp;

use super::{ending_of, supervisor::has_begun, writes};
use crate::{
    drain::{
        DrainError, Drains, NodeState, Outcome, Result, RollStep, Settings, StepKind,
        plan::roll::{Member, membership::Membership},
    },
    model::Text,
    runner::CACHE_LAG,
};

/// Where a roll stands.
#[derive(Clone, Debug)]
pub struct RollStatus {
    pub id: Text,
    /// `None` while it goes on.
    pub outcome: Option<Outcome>,
    pub started: Timestamp,
    pub size: usize,
    pub selector: String,
    pub settings: Settings,
    pub nodes: Vec<RollNode>,
    /// The waits that apply now, without those of its nodes' drains.
    pub waits: Vec<RollStep>,
}

#[derive(Clone, Debug)]
pub struct RollNode {
    pub name: Text,
    pub state: NodeState,
    pub group: Text,
}

impl Drains {
    /// Every roll, oldest first.
    pub async fn roll_statuses(&self) -> Result<Vec<RollStatus>> {
        self.require_watches()?;
        let rolls = self.cached_rolls();
        let going_on = rolls.iter().filter(|(_, members)| has_begun(members) && ending_of(members).is_none());
        // Waits a moment for the first plans, since the supervisor may only be about to start the reconcilers.
        let first_plans = join_all(going_on.map(|(id, _)| self.roll_logs.read(id).summary()).collect::<Vec<_>>());
        let _ = tokio::time::timeout(CACHE_LAG / 10, first_plans).await;
        let mut statuses = Vec::from_iter(rolls.values().filter_map(|members| self.describe_roll(members)));
        statuses.sort_by_key(|status| status.started);
        Ok(statuses)
    }

    /// The id of the roll that the node is part of, unless that has ended.
    pub async fn roll_of(&self, node: &str) -> Result<Option<Text>> {
        self.require_whole_cluster()?;
        let membership = Membership::of(&self.read_node(node).await?);
        Ok(membership.filter(|membership| membership.ending.is_none()).map(|membership| membership.id))
    }

    /// Ends the roll and its drains. Cordoned nodes stay so. A roll that has ended stays as it is.
    pub async fn cancel_roll(&self, id: &str) -> Result<RollStatus> {
        self.require_whole_cluster()?;
        let cached = self.cached_rolls().remove(id).unwrap_or_default();
        let earlier = ending_of(&cached).cloned();
        let ending = earlier.clone().unwrap_or_else(|| writes::ending(self, Outcome::Cancelled));
        let ended = writes::end(self, id, &ending).await?;
        for member in &ended {
            // Ignores a cache that is late, since the cancellation is stored.
            if self.until_cached(&member.node).await.is_err() {
                break;
            }
        }
        if earlier.is_none() && !ended.is_empty() {
            writes::announce(self, id, "RollCancelled", "on request");
        }
        // Another replica can have helped to end it, so the cache may have more of its members.
        let cached = self.cached_rolls().remove(id).unwrap_or_default();
        let members = if ending_of(&cached).is_some() || ended.is_empty() { cached } else { ended };
        self.describe_roll(&members).ok_or_else(|| DrainError::NoRoll(id.into()))
    }

    /// `None` without members.
    pub(in crate::drain) fn describe_roll(&self, members: &[Member]) -> Option<RollStatus> {
        let Membership { id, started, size, selector, settings, .. } = members.first()?.membership.clone();
        let now = self.view.now();
        let node = |member: &Member| RollNode {
            name: member.node.meta.name.clone(),
            state: member.state(now),
            group: member.membership.group.value.clone(),
        };
        let outcome = ending_of(members).map(|ending| ending.outcome);
        let mut waits = if outcome.is_none() { self.roll_logs.summary(&id) } else { Vec::new() };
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
}
