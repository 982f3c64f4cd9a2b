//! `require_resume`: the note that keeps a node's turn open until it is resumed, even if it is deleted.

use std::collections::{BTreeMap, BTreeSet};

use super::watch;
use crate::{
    drain::{
        Drains, Result,
        nodes::Edit,
        plan::roll::{
            Member,
            membership::{Group, Membership},
            order,
        },
    },
    model::{Node, Text},
};

/// Notes the `turns`, the notes that their nodes hold, and `more`, on the node that will go last.
/// Where no other node waits, there is nothing to hold back.
pub async fn note(drains: &Drains, members: &[Member], turns: &[&Member], more: &BTreeMap<Text, Group>) -> Result<()> {
    let Some(holder) = order::last_waiting(members, turns, &|node| watch::cost_of(drains, node)) else { return Ok(()) };
    let mut entries = more.clone();
    for Member { node, membership, .. } in turns {
        entries.extend(membership.unresumed.clone());
        entries.insert(node.meta.name.clone(), membership.group.clone());
    }
    edit(drains, holder, |membership| membership.unresumed.extend(entries.clone())).await
}

impl Drains {
    /// Those of the nodes whose turn a roll keeps open until they are resumed.
    pub(in crate::drain) fn unresumed_among(&self, names: &BTreeSet<String>) -> BTreeSet<Text> {
        let members = self.cached_rolls().into_values().flatten();
        members
            .flat_map(|member| member.membership.unresumed.into_keys())
            .filter(|name| names.contains(&**name))
            .collect()
    }

    /// Lets the nodes' turns end.
    pub(in crate::drain) async fn note_resumed(&self, names: &BTreeSet<Text>) -> Result<()> {
        let has_any = |member: &Member| member.membership.unresumed.keys().any(|name| names.contains(name));
        for holder in Vec::from_iter(self.cached_rolls().into_values().flatten().filter(has_any)) {
            match edit(self, &holder, |membership| membership.unresumed.retain(|name, _| !names.contains(name))).await {
                Err(error) if !error.is_node_missing() => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

async fn edit(drains: &Drains, holder: &Member, change: impl Fn(&mut Membership)) -> Result<()> {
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
