//! What a roll puts on its nodes: a label, an annotation, the taint of those that are next, and a cordon ahead of a turn.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::record::{Stage, VERSION};
use crate::{
    drain::plan::record::{DrainRecord, patch_of},
    model::{Node, Text},
};

/// The key of the label with the roll's id, of the annotation, and of the taint.
pub const KEY: &str = "podherd.dev/roll";

/// The annotation. It has what must be stored in the same write as another change to the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Marks {
    pub version: u64,
    /// Where the roll's record is.
    pub namespace: Text,
    /// The roll has cordoned the node ahead of its turn.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    cordoned: bool,
    /// The id of the drain that last emptied the node. It tells an uncordon after that from one in mid-drain.
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub drained: Text,
}

impl Marks {
    /// Blank where the annotation is absent or damaged.
    pub fn of(node: &Node) -> Self {
        node.meta.annotations.get(KEY).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn new(namespace: &str) -> Self {
        Self { version: VERSION, namespace: namespace.into(), ..Self::default() }
    }

    pub fn add_to(&self, patch: &mut Value) {
        patch["metadata"]["annotations"][KEY] = json!(self).to_string().into();
    }
}

/// The id of the roll that the node is labelled for.
pub fn roll_id(node: &Node) -> Option<&str> {
    node.meta.labels.get(KEY)
}

/// Whether the node has anything of a roll, sound or not.
pub fn has_any(node: &Node) -> bool {
    node.meta.annotations.get(KEY).is_some() || roll_id(node).is_some() || node.has_taint(KEY)
}

/// Whether its roll is stored in another namespace or by a newer podherd. Such a node is left alone.
pub fn are_foreign(node: &Node, namespace: &str) -> bool {
    let marks = Marks::of(node);
    marks.version > VERSION || marks.version == VERSION && marks.namespace != namespace && roll_id(node).is_some()
}

pub fn is_cordoned_ahead(node: &Node) -> bool {
    node.unschedulable && !DrainRecord::is_on(node) && Marks::of(node).cordoned
}

/// The patch that gives this version of `node` the marks of a member at this stage. `None` if it has them.
pub fn patch_for(node: &Node, id: &str, namespace: &str, stage: Stage) -> Option<Value> {
    let present = Marks::of(node);
    let mut wanted = Marks::new(namespace);
    // A cordon would bring an earlier drain's record back into force, so that has to be cleared first.
    let is_free = !node.unschedulable && !DrainRecord::is_on(node);
    wanted.cordoned = stage == Stage::Ahead && (is_free || is_cordoned_ahead(node));
    if stage >= Stage::Cordoning {
        wanted.drained.clone_from(&present.drained);
    }
    let is_right = present == wanted
        && roll_id(node) == Some(id)
        && node.has_taint(KEY) == (stage == Stage::Next)
        && is_cordoned_ahead(node) == wanted.cordoned;
    if is_right {
        return None;
    }
    let mut patch = erasure(node);
    wanted.add_to(&mut patch);
    patch["metadata"]["labels"][KEY] = id.into();
    if wanted.cordoned {
        patch["spec"]["unschedulable"] = true.into();
    }
    if stage == Stage::Next {
        patch["spec"]["taints"] = json!(node.taints_with(KEY, Some("PreferNoSchedule")));
    }
    Some(patch)
}

/// The patch that takes every trace of a roll off this version of `node`.
pub fn erasure(node: &Node) -> Value {
    let mut patch = patch_of(node, json!({}));
    add_erasure(&mut patch, node);
    patch
}

pub fn add_erasure(patch: &mut Value, node: &Node) {
    patch["metadata"]["annotations"][KEY] = Value::Null;
    patch["metadata"]["labels"][KEY] = Value::Null;
    remove_taint(patch, node);
    if is_cordoned_ahead(node) {
        patch["spec"]["unschedulable"] = Value::Null;
    }
}

/// Adds to `patch` that the drain has emptied the node, if that is in a roll.
pub fn note_drained(node: &Node, drain_id: &str, patch: &mut Value) {
    let marks = Marks::of(node);
    if marks.version == VERSION {
        Marks { drained: drain_id.into(), ..marks }.add_to(patch);
    }
}

/// Writes the whole list, which is safe since the patch names the node's version.
pub fn remove_taint(patch: &mut Value, node: &Node) {
    if node.has_taint(KEY) {
        patch["spec"]["taints"] = json!(node.taints_with(KEY, None));
    }
}
