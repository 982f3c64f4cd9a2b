//! The writes that take a roll further, and that end it.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::{PARALLEL_REQUESTS, watch};
use crate::{
    cluster::Severity,
    drain::{
        DrainError, Drains, Key, Result, Step,
        nodes::{Edit, stored_record},
        plan::{
            record::{Record, State},
            roll::{
                Member, PoolView,
                membership::{self, Ending, Membership, Outcome, Stage, Turn},
            },
        },
        stats,
    },
    model::{Node, Text},
    progress::Reader,
};

/// An ending as of now, that no node is the cause of.
pub fn ending(drains: &Drains, outcome: Outcome) -> Ending {
    Ending { outcome, node: Text::default(), time: drains.view.now() }
}

/// Logs and counts a change to a roll that this replica has just stored.
pub fn announce(drains: &Drains, id: &str, event: &'static str, detail: &str) {
    let cluster = drains.view.name();
    tracing::info!(target: "audit", action = "roll", cluster, roll = id, event, detail, "changed a roll");
    stats::count_event(cluster, event);
}

/// Stores each member's new stage, on the very version of its node that the plan saw.
pub async fn advance(drains: &Drains, advances: Vec<(&Member, Stage)>) -> Result<()> {
    let patches = advances.into_iter().map(|(member, stage)| {
        let turn = if stage == Stage::Done { None } else { member.membership.turn.clone() };
        let patch = Membership { stage, turn, ..member.membership.clone() }.patch(&member.node, None);
        (member.node.meta.name.clone(), patch)
    });
    let write = |(name, patch): (Text, _)| async move {
        let written: Node = drains.api.patch("", &name, &patch).await?;
        drains.until_cached(&written).await
    };
    let results = stream::iter(Vec::from_iter(patches)).map(write).buffer_unordered(PARALLEL_REQUESTS);
    results.collect::<Vec<_>>().await.into_iter().collect()
}

/// Whether the API server has the roll's nodes as the view does. A watch can be behind without knowing.
pub async fn is_current(drains: &Drains, id: &str, view: &PoolView) -> Result<bool> {
    let current = drains.read_rolls().await?.remove(id).unwrap_or_default();
    let is_same = |(a, b): (&Member, &Member)| a.membership == b.membership && a.is_unavailable() == b.is_unavailable();
    Ok(current.len() == view.members.len() && current.iter().zip(&view.members).all(is_same))
}

/// Cordons the node and begins its drain, in the write that notes its turn. Returns the drain's steps.
pub async fn begin_turn(drains: &Arc<Drains>, member: &Member) -> Result<(Key, Reader<Step, DrainError>)> {
    let (node, now) = (&*member.node, drains.view.now());
    let label = drains.config.label.as_ref();
    let (drain, is_adopted) = match stored_record(node, now)? {
        Some(drain) if node.unschedulable && drain.is_open(now) => (drain, true),
        earlier => {
            let mut drain = Record::begin(node, earlier, label, now);
            drain.options = member.membership.settings.options.clone();
            (drain, false)
        }
    };
    let turn = Turn { drain_id: drain.id.clone(), is_adopted, workloads: watch::workloads_on(drains, node) };
    let membership = Membership { stage: Stage::Draining, turn: Some(turn), ..member.membership.clone() };
    let mut patch = drain.patch(node, label);
    membership.add_to(&mut patch, node);

    let key = Key::of(node, &drain);
    // Subscribes before the write, which is what sets the drain off.
    let reader = drains.logs.read(&key);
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
pub async fn end(drains: &Drains, id: &str, ending: &Ending) -> Result<Vec<Member>> {
    let mut members = drains.read_rolls().await?.remove(id).unwrap_or_default();
    // A mere claim is erased, so it can't carry the ending. Drains under way are the most urgent.
    members
        .sort_by_key(|member| (member.membership.stage == Stage::Claimed, member.membership.stage != Stage::Draining));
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
async fn end_member(drains: &Drains, member: Member, ending: &Ending) -> Result<Option<Member>> {
    let edit = |node: &Node| {
        let Some(mut membership) = Membership::of(node).filter(|it| it.id == member.membership.id) else {
            return Ok(Edit { patch: None, outcome: (None, false) });
        };
        if membership.ending.is_some() {
            return Ok(Edit { patch: None, outcome: (Some(membership), false) });
        }
        let mut drain = membership.own_ongoing_drain(node, drains.view.now());
        if let Some(drain) = &mut drain {
            drain.state = State::Cancelled;
            drain.notes.clear();
        }
        membership.ending = Some(ending.clone());
        if let Some(turn) = &mut membership.turn {
            turn.workloads.clear();
        }
        let patch = match membership.stage {
            Stage::Claimed => membership::erasure(node),
            _ => membership.patch(node, drain.as_ref()),
        };
        Ok(Edit { patch: Some(patch), outcome: (Some(membership), drain.is_some()) })
    };
    let (node, (membership, was_draining)) = match drains.edit_node((*member.node).clone(), edit).await {
        Err(error) if error.is_node_missing() => return Ok(None),
        edited => edited?,
    };
    if was_draining {
        drains.announce(&node, Severity::Normal, "DrainCancelled", "its roll has stopped; the node stays cordoned");
    }
    Ok(membership.map(|membership| Member::new(node.into(), membership)))
}
