//! A roll's decisions: whose turn it is, what holds the roll, and how it ends.
//!
//! `membership` is the roll as its nodes store it, and `memory` what a replica keeps of those that have gone.
//! `turn_order` ranks the nodes that wait, and `replacements` follows the pods that left. `roll_steps` turns plans
//! into the steps that callers see.

pub mod membership;
pub mod memory;
pub mod replacements;
pub mod roll_steps;
pub mod turn_order;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use strum::{AsRefStr, EnumIter};

use self::{
    membership::{Group, MemberStage, Membership, RollEnding, RollOutcome},
    replacements::{PodsByOwner, Workload},
    turn_order::Cost,
};
use super::{
    readiness,
    record::{DrainRecord, RecordState},
    wait_reason::{Wait, WaitReason},
};
use crate::model::{Node, Pod, Text, Uid};

/// A roll's nodes and the pods that bear on it, at one moment.
pub struct PoolView {
    /// By name.
    pub members: Vec<Member>,
    /// Members that were deleted in their turn, and whose pods' replacements are still awaited.
    pub deleted: Vec<Member>,
    /// The names of all the members that were deleted.
    pub deleted_names: BTreeSet<Text>,
    /// Open turns whose note was on a member that has gone. They have to be noted on another.
    pub unnoted: BTreeMap<Text, Group>,
    pub pods: PodsByOwner,
    /// Why the cache may be out of date, if it may.
    pub staleness: Option<String>,
    pub max_heartbeat_age: Duration,
    /// For the age of a heartbeat. It differs from `now` after the clock has jumped.
    pub time_of_day: Timestamp,
    pub now: Timestamp,
}

impl PoolView {
    /// The workloads that had pods on the nodes whose turn it is.
    pub fn awaited_workloads(&self) -> impl Iterator<Item = &Workload> {
        let with_turn = self.members.iter().filter(|member| member.has_turn()).chain(&self.deleted);
        with_turn.flat_map(|member| &member.membership.turn).flat_map(|turn| &turn.workloads)
    }
}

/// What a roll asks the cache only when it needs to, since that takes too long to do for every node in every pass.
pub trait PoolLookups {
    fn has_node(&self, uid: &Uid) -> bool;
    fn cost_of(&self, node: &Node) -> Cost;
    /// The controllers of the node's pods, with their pods counted as they are now.
    fn workloads_on(&self, node: &Node) -> Vec<Workload>;
    fn pods_of(&self, workloads: &[&Workload]) -> PodsByOwner;
}

/// When a kubelet last renewed its Lease, or why that could not be read.
pub type Heartbeat = Result<Option<Timestamp>, Wait>;

#[derive(Clone)]
pub struct Member {
    pub node: Arc<Node>,
    pub membership: Membership,
    /// It is only read for a node that is returning.
    pub heartbeat: Heartbeat,
    /// When this replica first saw it drained or deleted.
    pub empty_since: Option<Timestamp>,
    pub is_deleted: bool,
}

/// How far a member has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, AsRefStr, EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum NodeState {
    Waiting,
    Draining,
    /// Empty and cordoned: the caller's to work on.
    Drained,
    /// Resumed, but not yet healthy, or its pods' replacements are not ready.
    Returning,
    Done,
}

/// Something that the roll waits for, other than a node's drain.
#[derive(Clone, Debug)]
pub struct RollWait {
    /// Empty for the roll as a whole.
    pub node: Text,
    pub pod: Option<Arc<Pod>>,
    pub wait: Wait,
}

pub struct RollPlan<'a> {
    pub holds: Vec<RollWait>,
    pub action: Option<RollAction<'a>>,
}

pub enum RollAction<'a> {
    End(RollEnding),
    /// Store that these members have got to a later stage.
    Advance(Vec<(&'a Member, MemberStage)>),
    /// Store the view's `unnoted` nodes on another member.
    NoteUnresumed,
    /// Cordon and drain these.
    BeginTurns(Vec<&'a Member>),
}

impl RollWait {
    pub fn on(member: &Member, reason: WaitReason, message: impl Into<String>) -> Self {
        Self { node: member.node.meta.name.clone(), pod: None, wait: Wait::new(reason, message) }
    }

    pub fn on_roll(reason: WaitReason, message: impl Into<String>) -> Self {
        Self { node: Text::default(), pod: None, wait: Wait::new(reason, message) }
    }
}

impl Member {
    /// `None` for a node that is in no roll.
    pub fn of(node: &Arc<Node>) -> Option<Self> {
        Some(Self::new(node.clone(), Membership::of(node)?))
    }

    pub fn new(node: Arc<Node>, membership: Membership) -> Self {
        Self { node, membership, heartbeat: Ok(None), empty_since: None, is_deleted: false }
    }

    pub fn state(&self, now: Timestamp) -> NodeState {
        let is_drained = |drain: Option<DrainRecord>| drain.is_some_and(|drain| drain.state == RecordState::Drained);
        match self.membership.stage {
            MemberStage::Claimed | MemberStage::Waiting => NodeState::Waiting,
            // A podherd that knows no rolls can have led the drain, and leaves the stage as it was.
            MemberStage::Draining if is_drained(self.membership.drain(&self.node, now)) => NodeState::Drained,
            MemberStage::Draining => NodeState::Draining,
            MemberStage::Drained if self.membership.awaits_resume(&self.node, now) => NodeState::Drained,
            MemberStage::Drained => NodeState::Returning,
            MemberStage::Done => NodeState::Done,
        }
    }

    pub fn check_fitness(&self, view: &PoolView) -> Result<(), readiness::Unfit> {
        readiness::check(
            &self.node,
            self.heartbeat.clone().unwrap_or_default(),
            view.max_heartbeat_age,
            view.time_of_day,
        )
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.membership.stage, MemberStage::Claimed | MemberStage::Waiting)
    }

    pub fn has_turn(&self) -> bool {
        matches!(self.membership.stage, MemberStage::Draining | MemberStage::Drained)
    }

    /// Whether it counts against `max_unavailable`.
    pub fn is_unavailable(&self) -> bool {
        self.has_turn() || is_down(&self.node)
    }

    fn is_out_of_service_and_empty(&self) -> bool {
        self.is_deleted || self.empty_since.is_some() && self.node.unschedulable
    }

    /// How the member's drain has ended, if that stops the roll.
    fn failure(&self, now: Timestamp) -> Option<RollOutcome> {
        if self.membership.stage != MemberStage::Draining {
            return None;
        }
        match self.membership.drain(&self.node, now).map(|drain| drain.state) {
            Some(RecordState::Draining | RecordState::Drained) => None,
            Some(RecordState::TimedOut) => Some(RollOutcome::TimedOut),
            Some(RecordState::Cancelled) | None => Some(RollOutcome::Cancelled),
        }
    }
}

fn is_down(node: &Node) -> bool {
    why_down(node).is_some()
}

/// What keeps the node from taking pods, if anything does.
pub fn why_down(node: &Node) -> Option<String> {
    if node.is_being_deleted {
        Some("it is being deleted".into())
    } else if node.unschedulable {
        Some("it is cordoned".into())
    } else {
        readiness::check_conditions(node).err().map(readiness::Unfit::message)
    }
}

/// Whether any node is more than claimed. Until then, the call that stores the roll may have more nodes to claim.
pub fn has_begun(members: &[Member]) -> bool {
    members.iter().any(|member| member.membership.stage != MemberStage::Claimed)
}

/// The earliest ending that any member has.
pub fn ending_of(members: &[Member]) -> Option<&RollEnding> {
    members.iter().filter_map(|member| member.membership.ending.as_ref()).min_by_key(|ending| ending.time)
}

pub fn plan<'a>(view: &'a PoolView, around: &impl PoolLookups) -> RollPlan<'a> {
    if !has_begun(&view.members) {
        return RollPlan { holds: Vec::new(), action: None };
    }
    if let Some(why) = &view.staleness {
        let hold = RollWait::on_roll(WaitReason::CacheStale, format!("nothing is done for now: {why}"));
        return RollPlan { holds: vec![hold], action: None };
    }
    if let Some(ending) = ending(view) {
        return RollPlan { holds: Vec::new(), action: Some(RollAction::End(ending)) };
    }
    let mut holds = Vec::from_iter(view.deleted.iter().flat_map(|member| replacements::holds(member, view)));
    let mut awaits_replacements = !holds.is_empty();
    let mut advances = Vec::new();
    for member in &view.members {
        let missing = if member.has_turn() { replacements::holds(member, view) } else { Vec::new() };
        let is_replaced = missing.is_empty();
        awaits_replacements |= !is_replaced;
        holds.extend(missing);
        match (member.membership.stage, member.state(view.now)) {
            (MemberStage::Claimed, _) => advances.push((member, MemberStage::Waiting)),
            (MemberStage::Draining, NodeState::Drained) => advances.push((member, MemberStage::Drained)),
            (MemberStage::Drained, state) => match hold_on_return(member, state, view) {
                Some(hold) => holds.push(hold),
                None if is_replaced => advances.push((member, MemberStage::Done)),
                None => {}
            },
            _ => {}
        }
    }
    replacements::deduplicate(&mut holds);
    holds.extend(unresumed(view).into_keys().map(|name| {
        let message = "it was deleted or uncordoned, but its turn lasts until it is resumed";
        RollWait { node: name.clone(), ..RollWait::on_roll(WaitReason::AwaitingResume, message) }
    }));

    if !view.unnoted.is_empty() {
        return RollPlan { holds, action: Some(RollAction::NoteUnresumed) };
    }
    if !advances.is_empty() {
        return RollPlan { holds, action: Some(RollAction::Advance(advances)) };
    }
    if awaits_replacements {
        return RollPlan { holds, action: None };
    }
    let turns = next_turns(view, around);
    if turns.is_empty() {
        holds.extend(holds_on_nodes_that_are_down(view));
        return RollPlan { holds, action: None };
    }
    let mut unplaced = Vec::from_iter(turns.iter().flat_map(|member| replacements::holds_before_turn(member, around)));
    replacements::deduplicate(&mut unplaced);
    let action = unplaced.is_empty().then_some(RollAction::BeginTurns(turns));
    holds.extend(unplaced);
    RollPlan { holds, action }
}

fn ending(view: &PoolView) -> Option<RollEnding> {
    let time = view.now;
    for member in &view.members {
        if let Some(outcome) = member.failure(time) {
            return Some(RollEnding { outcome, node: member.node.meta.name.clone(), time });
        }
    }
    let waits_for_resume = view.members.iter().any(|member| member.membership.settings.wait_for_resume);
    let last_state = if waits_for_resume { NodeState::Done } else { NodeState::Drained };
    let is_complete = view.members.iter().all(|member| member.state(time) >= last_state)
        && (!waits_for_resume || view.deleted.is_empty());
    is_complete.then(|| RollEnding::new(RollOutcome::Done, time))
}

/// What keeps a node that was drained from being back in service.
fn hold_on_return(member: &Member, state: NodeState, view: &PoolView) -> Option<RollWait> {
    let node = &member.node;
    if state == NodeState::Drained {
        let message = "it counts as unavailable until it is resumed and healthy, or deleted";
        return Some(RollWait::on(member, WaitReason::AwaitingResume, message));
    }
    if DrainRecord::in_force(node, view.now).is_some() {
        let message = "it was resumed, and has had another drain since; resume it again";
        return Some(RollWait::on(member, WaitReason::AwaitingResume, message));
    }
    if node.unschedulable {
        let message =
            "it has a cordon that podherd did not set; uncordon it, or resume it with the option lift_other_cordons";
        return Some(RollWait::on(member, WaitReason::AwaitingResume, message));
    }
    let unfit = member.check_fitness(view).err();
    if let (Some(readiness::Unfit::StaleHeartbeat(_)), Err(unread)) = (unfit, &member.heartbeat) {
        return Some(RollWait::on(member, unread.reason.clone(), &unread.message));
    }
    let problem = why_down(node).or_else(|| unfit.map(readiness::Unfit::message))?;
    Some(RollWait::on(member, WaitReason::NodeUnhealthy, format!("it was resumed, but {problem}")))
}

/// Where the members' copies differ, as while a change is being stored, the strictest holds.
fn max_unavailable(view: &PoolView) -> usize {
    view.members.iter().map(|member| member.membership.settings.max_unavailable.get()).min().unwrap_or_default()
}

/// The nodes that have their turn only because `require_resume` holds it open, with their groups.
fn unresumed(view: &PoolView) -> BTreeMap<&Text, &Group> {
    let holders = view.members.iter().filter(|member| member.membership.settings.require_resume);
    let mut nodes = BTreeMap::from_iter(holders.flat_map(|member| &member.membership.unresumed));
    for member in view.members.iter().filter(|member| member.membership.stage != MemberStage::Done) {
        nodes.remove(&member.node.meta.name);
    }
    nodes
}

/// What is left of `max_unavailable` after the members that pass `test`, and the turns that `require_resume` holds open.
fn room_among(view: &PoolView, test: fn(&Member) -> bool) -> usize {
    let count = view.members.iter().filter(|member| test(member)).count() + unresumed(view).len();
    max_unavailable(view).saturating_sub(count)
}

/// The waiting nodes of the first group that is not done, if fewer nodes than allowed have their turn.
fn candidates(view: &PoolView) -> Vec<&Member> {
    if room_among(view, Member::has_turn) == 0 {
        return Vec::new();
    }
    let unfinished = view.members.iter().filter(|member| member.membership.stage != MemberStage::Done);
    let group = unfinished.clone().map(|member| &member.membership.group).chain(unresumed(view).into_values()).min();
    unfinished.filter(|member| !member.has_turn() && Some(&member.membership.group) == group).collect()
}

/// A node that is down already makes nothing worse by taking its turn, so it needs no room under the limit.
fn next_turns<'a>(view: &'a PoolView, around: &impl PoolLookups) -> Vec<&'a Member> {
    let mut room = room_among(view, Member::is_unavailable);
    let mut candidates = candidates(view);
    candidates.retain(|member| room > 0 || member.is_unavailable());
    turn_order::sort(&mut candidates, around);

    let mut turns = Vec::new();
    for member in candidates.into_iter().take(room_among(view, Member::has_turn)) {
        if !member.is_unavailable() {
            let Some(rest) = room.checked_sub(1) else { break };
            room = rest;
        }
        turns.push(member);
    }
    turns
}

/// Names the nodes that are down outside their turn, where they keep another from beginning its own.
fn holds_on_nodes_that_are_down(view: &PoolView) -> Vec<RollWait> {
    if candidates(view).is_empty() {
        return Vec::new();
    }
    let hold = |member: &Member| {
        let problem = why_down(&member.node)?;
        let message = format!("{problem}, and so counts against max_unavailable={}", max_unavailable(view));
        Some(RollWait::on(member, WaitReason::MaxUnavailable, message))
    };
    view.members.iter().filter(|member| !member.has_turn()).filter_map(hold).collect()
}
