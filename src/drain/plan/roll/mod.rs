//! A roll's decisions: whose turn it is, what holds the roll, and how it ends.
//!
//! `membership` and `settings` are the roll as its nodes store it. `order` ranks the nodes that wait, and
//! `replacements` follows the pods that left. `diff` turns plans into the steps that callers see.

pub mod diff;
pub mod membership;
pub mod order;
pub mod replacements;
pub mod settings;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use self::{
    membership::{Ending, Group, Membership, Outcome, Stage},
    order::Cost,
    replacements::PodsByOwner,
};
use super::{
    readiness,
    record::{Record, State},
    wait::{Wait, WaitReason},
};
use crate::model::{Node, Pod, Text};

/// A roll's nodes and the pods that bear on it, at one moment.
pub struct PoolView {
    /// By name.
    pub members: Vec<Member>,
    /// Members that were deleted in their turn, and whose pods' replacements are still awaited.
    pub deleted: Vec<Member>,
    /// The `unresumed` nodes that were noted on a member that has gone, and on no other yet.
    pub unnoted: BTreeMap<Text, Group>,
    pub pods: PodsByOwner,
    pub max_heartbeat_age: Duration,
    pub now: Timestamp,
}

#[derive(Clone)]
pub struct Member {
    pub node: Arc<Node>,
    pub membership: Membership,
    /// When its kubelet's Lease was last renewed. It is only read for a node that is returning.
    pub lease_renewed: Option<Timestamp>,
    /// When this replica first saw it drained or deleted.
    pub empty_since: Option<Timestamp>,
    pub is_deleted: bool,
}

/// How far a member has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
pub struct Hold {
    /// Empty for the roll as a whole.
    pub node: Text,
    pub pod: Option<Arc<Pod>>,
    pub wait: Wait,
}

pub struct RollPlan<'a> {
    pub holds: Vec<Hold>,
    pub action: Option<Action<'a>>,
}

pub enum Action<'a> {
    End(Ending),
    /// Store that these members have got to a later stage.
    Advance(Vec<(&'a Member, Stage)>),
    /// Store the view's `unnoted` nodes on another member.
    NoteUnresumed,
    /// Cordon and drain these.
    BeginTurns(Vec<&'a Member>),
}

impl NodeState {
    pub const ALL: [Self; 5] = [Self::Waiting, Self::Draining, Self::Drained, Self::Returning, Self::Done];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Draining => "draining",
            Self::Drained => "drained",
            Self::Returning => "returning",
            Self::Done => "done",
        }
    }
}

impl Hold {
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
        Self { node, membership, lease_renewed: None, empty_since: None, is_deleted: false }
    }

    pub fn state(&self, now: Timestamp) -> NodeState {
        let is_drained = |drain: Option<Record>| drain.is_some_and(|drain| drain.state == State::Drained);
        match self.membership.stage {
            Stage::Claimed | Stage::Waiting => NodeState::Waiting,
            // A podherd that knows no rolls can have led the drain, and leaves the stage as it was.
            Stage::Draining if is_drained(self.membership.drain(&self.node, now)) => NodeState::Drained,
            Stage::Draining => NodeState::Draining,
            Stage::Drained if is_drained(Record::in_force(&self.node, now)) => NodeState::Drained,
            Stage::Drained => NodeState::Returning,
            Stage::Done => NodeState::Done,
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.membership.stage, Stage::Claimed | Stage::Waiting)
    }

    pub fn has_turn(&self) -> bool {
        matches!(self.membership.stage, Stage::Draining | Stage::Drained)
    }

    /// Whether it counts against `max_unavailable`.
    pub fn is_unavailable(&self) -> bool {
        self.has_turn() || is_down(&self.node)
    }

    fn is_out_of_service_and_empty(&self) -> bool {
        self.is_deleted || self.empty_since.is_some() && self.node.unschedulable
    }

    /// How the member's drain has ended, if that stops the roll.
    fn failure(&self, now: Timestamp) -> Option<Outcome> {
        if self.membership.stage != Stage::Draining {
            return None;
        }
        match self.membership.drain(&self.node, now).map(|drain| drain.state) {
            Some(State::Draining | State::Drained) => None,
            Some(State::TimedOut) => Some(Outcome::TimedOut),
            Some(State::Cancelled) | None => Some(Outcome::Cancelled),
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

/// `cost_of` is only asked when a node's turn has come.
pub fn plan<'a>(view: &'a PoolView, cost_of: &dyn Fn(&Node) -> Cost) -> RollPlan<'a> {
    if let Some(ending) = ending(view) {
        return RollPlan { holds: Vec::new(), action: Some(Action::End(ending)) };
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
            (Stage::Claimed, _) => advances.push((member, Stage::Waiting)),
            (Stage::Draining, NodeState::Drained) => advances.push((member, Stage::Drained)),
            (Stage::Drained, state) => match hold_on_return(member, state, view) {
                Some(hold) => holds.push(hold),
                None if is_replaced => advances.push((member, Stage::Done)),
                None => {}
            },
            _ => {}
        }
    }
    replacements::deduplicate(&mut holds);
    holds.extend(unresumed(view).into_keys().map(|name| {
        let message = "it was deleted or uncordoned, but its turn lasts until it is resumed";
        Hold { node: name.clone(), ..Hold::on_roll(WaitReason::AwaitingResume, message) }
    }));

    if !view.unnoted.is_empty() {
        return RollPlan { holds, action: Some(Action::NoteUnresumed) };
    }
    if !advances.is_empty() {
        return RollPlan { holds, action: Some(Action::Advance(advances)) };
    }
    if awaits_replacements {
        return RollPlan { holds, action: None };
    }
    let turns = next_turns(view, cost_of);
    if turns.is_empty() {
        holds.extend(holds_on_nodes_that_are_down(view));
        return RollPlan { holds, action: None };
    }
    RollPlan { holds, action: Some(Action::BeginTurns(turns)) }
}

fn ending(view: &PoolView) -> Option<Ending> {
    let time = view.now;
    for member in &view.members {
        if let Some(outcome) = member.failure(time) {
            return Some(Ending { outcome, node: member.node.meta.name.clone(), time });
        }
    }
    let waits_for_resume = view.members.iter().any(|member| member.membership.settings.wait_for_resume);
    let last_state = if waits_for_resume { NodeState::Done } else { NodeState::Drained };
    let is_complete = view.members.iter().all(|member| member.state(time) >= last_state)
        && (!waits_for_resume || view.deleted.is_empty());
    is_complete.then(|| Ending { outcome: Outcome::Done, node: Text::default(), time })
}

/// What keeps a node that was drained from being back in service.
fn hold_on_return(member: &Member, state: NodeState, view: &PoolView) -> Option<Hold> {
    let node = &member.node;
    if state == NodeState::Drained {
        let message = "it counts as unavailable until it is resumed and healthy, or deleted";
        return Some(Hold::on(member, WaitReason::AwaitingResume, message));
    }
    if node.unschedulable {
        let message = "it has a cordon that podherd did not set; uncordon it, or resume it with lift_other_cordons";
        return Some(Hold::on(member, WaitReason::AwaitingResume, message));
    }
    let unfit = readiness::check(node, member.lease_renewed, view.max_heartbeat_age, view.now).err();
    let problem = why_down(node).or_else(|| unfit.map(readiness::Unfit::message))?;
    Some(Hold::on(member, WaitReason::NodeUnhealthy, format!("it was resumed, but {problem}")))
}

/// Where the members' copies differ, as while a change is being stored, the strictest holds.
fn max_unavailable(view: &PoolView) -> usize {
    view.members.iter().map(|member| member.membership.settings.max_unavailable.get()).min().unwrap_or_default()
}

/// The nodes that have their turn only because `require_resume` holds it open, with their groups.
fn unresumed(view: &PoolView) -> BTreeMap<&Text, &Group> {
    let holders = view.members.iter().filter(|member| member.membership.settings.require_resume);
    let mut nodes = BTreeMap::from_iter(holders.flat_map(|member| &member.membership.unresumed));
    for member in view.members.iter().filter(|member| member.membership.stage != Stage::Done) {
        nodes.remove(&member.node.meta.name);
    }
    nodes
}

/// How many more nodes could be like those that pass `test`.
fn room_among(view: &PoolView, test: fn(&Member) -> bool) -> usize {
    let count = view.members.iter().filter(|member| test(member)).count() + unresumed(view).len();
    max_unavailable(view).saturating_sub(count)
}

/// The waiting nodes of the first group that is not done, if fewer nodes than allowed have their turn.
fn candidates(view: &PoolView) -> Vec<&Member> {
    if room_among(view, Member::has_turn) == 0 {
        return Vec::new();
    }
    let unfinished = view.members.iter().filter(|member| member.membership.stage != Stage::Done);
    let group = unfinished.clone().map(|member| &member.membership.group).chain(unresumed(view).into_values()).min();
    unfinished.filter(|member| !member.has_turn() && Some(&member.membership.group) == group).collect()
}

/// A node that is down already makes nothing worse by taking its turn, so it needs no room under the limit.
fn next_turns<'a>(view: &'a PoolView, cost_of: &dyn Fn(&Node) -> Cost) -> Vec<&'a Member> {
    let mut room = room_among(view, Member::is_unavailable);
    let mut candidates = candidates(view);
    candidates.retain(|member| room > 0 || member.is_unavailable());
    order::sort(&mut candidates, cost_of);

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
fn holds_on_nodes_that_are_down(view: &PoolView) -> Vec<Hold> {
    if candidates(view).is_empty() {
        return Vec::new();
    }
    let hold = |member: &Member| {
        let problem = why_down(&member.node)?;
        let message = format!("{problem}, and so counts against max_unavailable={}", max_unavailable(view));
        Some(Hold::on(member, WaitReason::MaxUnavailable, message))
    };
    view.members.iter().filter(|member| !member.has_turn()).filter_map(hold).collect()
}
