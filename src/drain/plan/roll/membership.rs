//! A roll as its nodes hold it. Each has a copy of the settings and its own stage, so any of them can be deleted.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{replacements::Workload, settings::Settings};
use crate::{
    drain::plan::record::{Record, State, patch_of},
    model::{Node, Taint, Text, Uid, check_dns_label},
};

/// The key of the annotation with the membership, of the label with the roll's id, and of the taint.
pub const KEY: &str = "podherd.dev/roll";
const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub id: Text,
    /// A replacement that was given a copy of this annotation is no member.
    pub node_uid: Uid,
    pub started: Timestamp,
    /// How many nodes the roll began with.
    pub size: usize,
    /// The label selector that chose them. Empty where they were named.
    pub selector: String,
    pub settings: Settings,
    pub group: Group,
    pub stage: Stage,
    /// From the node's turn on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
    /// With `require_resume`: other nodes whose turn has begun and that have not been resumed, with their groups.
    /// They can be deleted, so this is kept on a node that still waits, and that then goes last.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unresumed: BTreeMap<Text, Group>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
}

/// The nodes that share a value of `by_label`. Groups go in this type's order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    pub rank: usize,
    pub value: Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// No other roll can take the node. A roll has begun once any of its nodes is past this.
    #[default]
    Claimed,
    Waiting,
    Draining,
    Drained,
    Done,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    pub drain_id: Text,
    /// Someone else had begun the drain, so the roll neither changes nor cancels it.
    pub is_adopted: bool,
    pub workloads: Vec<Workload>,
}

/// On any one node, it ends the whole roll.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub outcome: Outcome,
    /// The node whose drain stopped the roll, if one did.
    pub node: Text,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done,
    TimedOut,
    Cancelled,
}

impl Membership {
    /// `None` also where it is damaged, or someone has taken the node out of its roll by removing the label.
    pub fn of(node: &Node) -> Option<Self> {
        let json = annotation(node).filter(|json| json["version"] == VERSION)?;
        let membership: Self = serde_json::from_value(json).ok()?;
        let is_labelled = node.meta.labels.get(KEY) == Some(&membership.id);
        let is_sound = membership.node_uid == node.meta.uid && check_dns_label(&membership.id).is_ok();
        (is_sound && (is_labelled || membership.ending.is_some())).then_some(membership)
    }

    /// The drain that the node's turn began or adopted, while the node still has it.
    pub fn drain(&self, node: &Node, now: Timestamp) -> Option<Record> {
        let turn = self.turn.as_ref()?;
        Record::in_force(node, now).filter(|drain| drain.id == turn.drain_id)
    }

    /// The drain that the roll has begun on the node, while that goes on.
    pub fn own_ongoing_drain(&self, node: &Node, now: Timestamp) -> Option<Record> {
        let is_own = self.turn.as_ref().is_some_and(|turn| !turn.is_adopted);
        self.drain(node, now).filter(|drain| is_own && drain.state == State::Draining)
    }

    /// The patch that stores this on this version of `node`, and in the same write the node's `drain`, if given.
    pub fn patch(&self, node: &Node, drain: Option<&Record>) -> Value {
        let mut patch = drain.map_or_else(|| patch_of(node, json!({})), |drain| drain.patch(node, None));
        self.add_to(&mut patch, node);
        patch
    }

    /// Adds this to a patch for `node`, along with the label and the taint that go with it.
    pub fn add_to(&self, patch: &mut Value, node: &Node) {
        let mut json = json!(self);
        json["version"] = VERSION.into();
        let goes_on = self.ending.is_none();
        patch["metadata"]["annotations"][KEY] = json.to_string().into();
        patch["metadata"]["labels"][KEY] = json!(goes_on.then_some(&self.id));
        set_taint(patch, node, goes_on && self.stage == Stage::Waiting);
    }
}

fn annotation(node: &Node) -> Option<Value> {
    serde_json::from_str(node.meta.annotations.get(KEY)?).ok()
}

/// Whether the node has anything of a roll, sound or not.
pub fn has_traces(node: &Node) -> bool {
    node.meta.annotations.get(KEY).is_some() || node.meta.labels.get(KEY).is_some() || has_taint(node)
}

/// The format of the node's annotation, where a newer podherd has written it. Such a node is left alone.
pub fn newer_format(node: &Node) -> Option<u64> {
    annotation(node)?["version"].as_u64().filter(|version| *version > VERSION)
}

/// The patch that takes every trace of a roll off this version of `node`.
pub fn erasure(node: &Node) -> Value {
    let mut patch = patch_of(node, json!({KEY: null}));
    patch["metadata"]["labels"][KEY] = Value::Null;
    set_taint(&mut patch, node, false);
    patch
}

/// Adds to `patch` that the drain has emptied the node, if it is a roll's.
pub fn note_drained(node: &Node, drain_id: &str, patch: &mut Value) {
    let Some(mut membership) = Membership::of(node) else { return };
    if membership.stage == Stage::Draining && membership.turn.as_ref().is_some_and(|turn| turn.drain_id == drain_id) {
        membership.stage = Stage::Drained;
        membership.add_to(patch, node);
    }
}

fn has_taint(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.key == KEY)
}

/// Writes the whole list, which is safe since the patch names the node's version.
fn set_taint(patch: &mut Value, node: &Node, is_wanted: bool) {
    if has_taint(node) == is_wanted {
        return;
    }
    let mut taints = Vec::from_iter(node.taints.iter().filter(|taint| taint.key != KEY).cloned());
    if is_wanted {
        taints.push(Taint { key: KEY.into(), effect: "PreferNoSchedule".into(), ..Taint::default() });
    }
    patch["spec"]["taints"] = json!(taints);
}
