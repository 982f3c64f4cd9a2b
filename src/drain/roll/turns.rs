//! The writes that take a roll further, and that end it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, stream};

use super::pool_reader::{cached_rolls, read_rolls};
use crate::{
    cluster::Severity,
    drain::{
        Drains, PARALLEL_REQUESTS, Result, Step, finish_all,
        node_requests::{Edit, stored_record},
        plan::{
            DrainKey, DrainRecord, Group, Member, MemberStage, Membership, PoolLookups, PoolView, RecordState,
            RollEnding, Turn,
            roll::{membership, turn_order},
        },
        stats,
    },
    model::{Node, Text},
    reconciler::ProgressReader,
};

/// Logs and counts a change to a roll that this replica has just stored.
pub fn announce(drains: &Drains, id: &str, event: &'static str, detail: &str) {
    let cluster = drains.view.name();
    tracing::info!(target: "audit", action = "roll", cluster, roll = id, event, detail, "changed a roll");
    stats::count_event(cluster, event);
}

/// Stores each member's new stage, on the very version of its node that the plan saw.
pub async fn advance(drains: &Drains, advances: Vec<(&Member, MemberStage)>) -> Result<()> {
    let patches = advances.into_iter().map(|(member, stage)| {
        let turn = if stage == MemberStage::Done { None } else { member.membership.turn.clone() };
        let patch = Membership { stage, turn, ..member.membership.clone() }.patch(&member.node, None);
        (member.node.meta.name.clone(), patch)
    });
    let write = |(name, patch): (Text, _)| async move {
        let written: Node = drains.api.patch("", &name, &patch).await?;
        drains.until_cached(&written).await
    };
    finish_all(patches.map(write).collect()).await
}

/// Whether the API server has the roll's nodes as the view does. A watch can be behind without knowing.
pub async fn is_current(drains: &Drains, id: &str, view: &PoolView) -> Result<bool> {
    let current = read_rolls(drains).await?.remove(id).unwrap_or_default();
    let is_same = |(a, b): (&Member, &Member)| a.membership == b.membership && a.is_unavailable() == b.is_unavailable();
    Ok(current.len() == view.members.len() && current.iter().zip(&view.members).all(is_same))
}

/// Cordons the node and begins its drain, in the write that notes its turn. Returns the drain's steps.
pub async fn begin_turn(drains: &Arc<Drains>, member: &Member) -> Result<(DrainKey, ProgressReader<Step>)> {
    let (node, now) = (&*member.node, drains.view.now());
    let label = drains.config.label.as_ref();
    let (drain, is_adopted) = match stored_record(node, now)? {
        Some(drain) if node.unschedulable && drain.is_open(now) => (drain, true),
        earlier => {
            let mut drain = DrainRecord::begin(node, earlier, label, now);
            drain.options = member.membership.settings.options.clone();
            (drain, false)
        }
    };
    let turn = Turn { drain_id: drain.id.clone(), is_adopted, workloads: drains.workloads_on(node) };
    let membership = Membership { stage: MemberStage::Draining, turn: Some(turn), ..member.membership.clone() };
    let mut patch = drain.patch(node, label);
    membership.add_to(&mut patch, node);

    let key = DrainKey::of(node, &drain);
    // Subscribes before the write, which is what sets the drain off.
    let reader = drains.drain_supervisor.follow(&key);
    let written: Node = drains.api.patch("", &node.meta.name, &patch).await?;
    if !is_adopted {
        let message = format!("as its turn in the roll {}, with {}", membership.id, drain.options.describe());
        drains.announce(&written, Severity::Normal, "DrainStarted", &message);
    }
    drains.until_cached(&written).await?;
    Ok((key, reader))
}

/// Puts the ending on every member, takes their taints off and cancels the roll's drains. Safe to repeat.
///
/// Returns the members as they are then. The first write ends the roll, and any replica would make the rest.
pub async fn end(drains: &Drains, id: &str, ending: &RollEnding) -> Result<Vec<Member>> {
    let mut members = read_rolls(drains).await?.remove(id).unwrap_or_default();
    // A mere claim is erased, so it can't carry the ending. Drains under way are the most urgent.
    members.sort_by_key(|member| {
        (member.membership.stage == MemberStage::Claimed, member.membership.stage != MemberStage::Draining)
    });
    let mut members = members.into_iter();
    let mut ended = Vec::new();
    if let Some(first) = members.next() {
        ended.extend(end_member(drains, first, ending).await?);
    }
    let rest = stream::iter(members).map(|member| end_member(drains, member, ending));
    let rest: Vec<_> = rest.buffer_unordered(PARALLEL_REQUESTS).try_collect().await?;
    ended.extend(rest.into_iter().flatten());
    ended.sort_unstable_by(|a, b| a.node.meta.name.cmp(&b.node.meta.name));
    Ok(ended)
}

/// `None` where the node is gone, or a member no more.
async fn end_member(drains: &Drains, member: Member, ending: &RollEnding) -> Result<Option<Member>> {
    let edit = |node: &Node| {
        let Some(mut membership) = Membership::of(node).filter(|it| it.id == member.membership.id) else {
            return Ok(Edit { patch: None, outcome: (None, false) });
        };
        if membership.ending.is_some() {
            return Ok(Edit { patch: None, outcome: (Some(membership), false) });
        }
        let mut drain = membership.own_ongoing_drain(node, drains.view.now());
        if let Some(drain) = &mut drain {
            drain.state = RecordState::Cancelled;
            drain.notes.clear();
        }
        membership.ending = Some(ending.clone());
        if let Some(turn) = &mut membership.turn {
            turn.workloads.clear();
        }
        let patch = match membership.stage {
            MemberStage::Claimed => membership::erasure(node),
            _ => membership.patch(node, drain.as_ref()),
        };
        Ok(Edit { patch: Some(patch), outcome: (Some(membership), drain.is_some()) })
    };
    let (node, (membership, was_draining)) = match drains.edit_node((*member.node).clone(), edit).await {
        Err(error) if error.is_not_found() => return Ok(None),
        edited => edited?,
    };
    if was_draining {
        drains.announce(&node, Severity::Normal, "DrainCancelled", "its roll has stopped; the node stays cordoned");
    }
    Ok(membership.map(|membership| Member::new(node.into(), membership)))
}

/// Takes every trace of a roll off this version of the node.
pub async fn erase(drains: &Drains, node: &Node) -> Result<()> {
    match drains.api.patch::<Node>("", &node.meta.name, &membership::erasure(node)).await {
        // A node that has changed is looked at again.
        Err(error) if !error.is_gone_or_changed() => Err(error.into()),
        _ => Ok(()),
    }
}

/// For `require_resume`: notes on the node that will go last which turns are open, so that deleting their nodes does not
/// end them. Those are the `turns`, the ones noted on their nodes, and `more`. With no node left waiting, nothing is noted.
pub async fn note_unresumed(
    drains: &Drains,
    members: &[Member],
    turns: &[&Member],
    more: &BTreeMap<Text, Group>,
) -> Result<()> {
    let Some(holder) = turn_order::last_waiting(members, turns, drains) else { return Ok(()) };
    let mut entries = more.clone();
    for Member { node, membership, .. } in turns {
        entries.extend(membership.unresumed.clone());
        entries.insert(node.meta.name.clone(), membership.group.clone());
    }
    edit_membership(drains, holder, |membership| membership.unresumed.extend(entries.clone())).await
}

/// Those of the nodes whose turn a roll keeps open until they are resumed.
pub fn unresumed_among(drains: &Drains, names: &BTreeSet<String>) -> BTreeSet<Text> {
    let members = cached_rolls(drains).into_values().flatten();
    members.flat_map(|member| member.membership.unresumed.into_keys()).filter(|name| names.contains(&**name)).collect()
}

/// Lets the nodes' turns end.
pub async fn note_resumed(drains: &Drains, names: &BTreeSet<Text>) -> Result<()> {
    let has_any = |member: &Member| member.membership.unresumed.keys().any(|name| names.contains(name));
    for holder in Vec::from_iter(cached_rolls(drains).into_values().flatten().filter(has_any)) {
        let forget = |membership: &mut Membership| membership.unresumed.retain(|name, _| !names.contains(name));
        match edit_membership(drains, &holder, forget).await {
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

async fn edit_membership(drains: &Drains, holder: &Member, change: impl Fn(&mut Membership)) -> Result<()> {
    let edit = |node: &Node| {
        let mut stored = Membership::of(node).filter(|stored| stored.id == holder.membership.id);
        if let Some(membership) = &mut stored {
            change(membership);
        }
        Ok(Edit { patch: stored.map(|membership| membership.patch(node, None)), outcome: () })
    };
    let (node, ()) = drains.edit_node((*holder.node).clone(), edit).await?;
    drains.until_cached(&node).await
}
