//! What a replica remembers of a roll from one read to the next, and the decisions about a roll's end that rest on it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::{
    Heartbeat, Member, NodeState, PoolLookups, PoolView, ending_of, has_begun,
    membership::{self, Group, Membership, RollEnding, RollOutcome},
    replacements::{self, PodsByOwner},
};
use crate::{
    model::{Node, Text, Uid, time},
    reconciler::Alarm,
};

/// How long a call may take to claim all its nodes. Claims that are much older are taken for a crash's leftovers.
pub const CLAIM_TIMEOUT: Duration = Duration::from_secs(60);

/// All that the cache forgets: the nodes that have gone, and what their annotations said.
#[derive(Default)]
pub struct RollMemory {
    id: Text,
    /// A roll that has just been stored has until then to reach the cache.
    expected_by: Timestamp,
    /// The members as last read.
    members: HashMap<Uid, Member>,
    /// These three are as in [`PoolView`].
    deleted: Vec<Member>,
    deleted_names: BTreeSet<Text>,
    unnoted: BTreeMap<Text, Group>,
    /// Whether the members that left last were all deleted. `None` before any has left.
    were_last_deleted: Option<bool>,
    /// A recorded ending that passed by, which the cache may no longer show.
    ending: Option<RollEnding>,
}

impl RollMemory {
    pub fn new(id: Text, expected_by: Timestamp) -> Self {
        Self { id, expected_by, ..Self::default() }
    }

    pub fn has_member(&self, uid: &Uid) -> bool {
        self.members.contains_key(uid)
    }

    /// Notes a version of a node that the next read may be too late to see.
    pub fn note_passing_node(&mut self, node: &Node) {
        if self.ending.is_none() {
            self.ending = Membership::of(node).filter(|it| it.id == self.id).and_then(|it| it.ending);
        }
    }

    pub fn note_heartbeat(&mut self, uid: &Uid, heartbeat: Heartbeat) {
        if let Some(member) = self.members.get_mut(uid) {
            member.heartbeat = heartbeat;
        }
    }

    /// Joins the `members` that the cache has now with what is remembered.
    pub fn observe(
        &mut self,
        mut members: Vec<Member>,
        around: &impl PoolLookups,
        max_heartbeat_age: Duration,
        now: Timestamp,
    ) -> PoolView {
        for member in &mut members {
            if let Some(earlier) = self.members.remove(&member.node.meta.uid) {
                member.heartbeat = earlier.heartbeat;
                member.empty_since = earlier.empty_since;
            }
            if member.state(now) >= NodeState::Drained {
                member.empty_since.get_or_insert(now);
            }
        }
        let by_uid = members.iter().map(|member| (member.node.meta.uid.clone(), member.clone())).collect();
        let gone = std::mem::replace(&mut self.members, by_uid);
        if !gone.is_empty() {
            self.note_gone(gone.into_values(), around, now);
        }
        let is_noted = |name: &Text| members.iter().any(|member| member.membership.unresumed.contains_key(name));
        self.unnoted.retain(|name, _| members.iter().any(Member::is_waiting) && !is_noted(name));

        let mut view = PoolView {
            members,
            deleted: self.deleted.clone(),
            deleted_names: self.deleted_names.clone(),
            unnoted: self.unnoted.clone(),
            pods: PodsByOwner::default(),
            staleness: None,
            max_heartbeat_age,
            time_of_day: now,
            now,
        };
        view.pods = around.pods_of(&Vec::from_iter(view.awaited_workloads()));
        self.deleted.retain(|member| !replacements::holds(member, &view).is_empty());
        view.deleted.clone_from(&self.deleted);
        view
    }

    /// How the roll has ended, if it has. One with no node left is done if the last were deleted, and else cancelled.
    pub fn ending(&self, view: &PoolView, alarm: &mut Alarm) -> Option<RollEnding> {
        if let Some(recorded) = self.ending.as_ref().or_else(|| ending_of(&view.members)) {
            return Some(recorded.clone());
        }
        if !view.members.is_empty() {
            return None;
        }
        match self.were_last_deleted {
            Some(true) => Some(RollEnding::new(RollOutcome::Done, view.now)),
            None if view.now < self.expected_by => {
                alarm.add(self.expected_by);
                None
            }
            _ => Some(RollEnding::new(RollOutcome::Cancelled, view.now)),
        }
    }

    fn note_gone(&mut self, gone: impl Iterator<Item = Member>, around: &impl PoolLookups, now: Timestamp) {
        let mut were_all_deleted = true;
        for mut member in gone {
            self.unnoted.append(&mut member.membership.unresumed);
            if around.has_node(&member.node.meta.uid) {
                were_all_deleted = false;
                continue;
            }
            self.deleted_names.insert(member.node.meta.name.clone());
            if member.has_turn() {
                member.is_deleted = true;
                member.empty_since.get_or_insert(now);
                self.deleted.push(member);
            }
        }
        self.were_last_deleted = Some(were_all_deleted);
    }
}

/// The ending to store on a roll that only some nodes know to be over, or that a crash kept from beginning.
pub fn ending_to_spread(members: &[Member], now: Timestamp, alarm: &mut Alarm) -> Option<RollEnding> {
    if let Some(ending) = ending_of(members) {
        return members.iter().any(|member| member.membership.ending.is_none()).then(|| ending.clone());
    }
    if has_begun(members) {
        return None;
    }
    let abandoned = time::after(members.first()?.membership.started, CLAIM_TIMEOUT * 3);
    alarm.add(abandoned);
    (abandoned <= now).then(|| RollEnding::new(RollOutcome::Cancelled, now))
}

/// Those of the `nodes` whose traces belong to no roll, or to one that ended `retention` ago.
pub fn leftovers<'a>(nodes: &'a [Arc<Node>], retention: Duration, now: Timestamp, alarm: &mut Alarm) -> Vec<&'a Node> {
    // An ending stays while another member lacks it, or that one would go on.
    let going_on = HashSet::<&str>::from_iter(nodes.iter().filter_map(|node| node.meta.labels.get(membership::KEY)));
    let is_leftover = |node: &&Node| match Membership::of(node) {
        Some(Membership { id, ending: Some(ending), .. }) => {
            let forgotten = time::after(ending.time, retention);
            alarm.add(forgotten);
            forgotten <= now && !going_on.contains(id.as_str())
        }
        Some(_) => false,
        None => membership::newer_format(node).is_none(),
    };
    nodes.iter().map(Arc::as_ref).filter(is_leftover).collect()
}
