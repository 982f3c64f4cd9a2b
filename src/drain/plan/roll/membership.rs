//! A roll as its nodes hold it. Each has a copy of the settings and its own stage, so any of them can be deleted.

use std::{collections::BTreeMap, num::NonZeroUsize, str::FromStr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::replacements::Workload;
use crate::{
    drain::plan::{
        options::{DrainOptions, OptionChanges},
        record::{DrainRecord, RecordState, patch_of},
    },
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
    pub stage: MemberStage,
    /// From the node's turn on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
    /// With `require_resume`: other nodes whose turn has begun and that have not been resumed, with their groups.
    /// They can be deleted, so this is kept on a node that still waits, and that then goes last.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unresumed: BTreeMap<Text, Group>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ending: Option<RollEnding>,
}

/// The nodes that share a value of `by_label`. Groups go in this type's order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    pub rank: usize,
    pub value: Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberStage {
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
    /// Empty once the node has been resumed and then drained anew.
    pub drain_id: Text,
    /// Someone else had begun the drain, so the roll neither changes nor cancels it.
    pub is_adopted: bool,
    pub workloads: Vec<Workload>,
}

/// On any one node, it ends the whole roll.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RollEnding {
    pub outcome: RollOutcome,
    /// The node whose drain stopped the roll, if one did.
    pub node: Text,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RollOutcome {
    Done,
    TimedOut,
    Cancelled,
}

impl RollEnding {
    /// An ending that no node is the cause of.
    pub fn new(outcome: RollOutcome, time: Timestamp) -> Self {
        Self { outcome, node: Text::default(), time }
    }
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
    pub fn drain(&self, node: &Node, now: Timestamp) -> Option<DrainRecord> {
        let turn = self.turn.as_ref()?;
        DrainRecord::in_force(node, now).filter(|drain| drain.id == turn.drain_id)
    }

    /// For a node that its turn has drained: whether it has had a drain ever since, be that the turn's or a later one.
    pub fn awaits_resume(&self, node: &Node, now: Timestamp) -> bool {
        let was_resumed = self.turn.as_ref().is_some_and(|turn| turn.drain_id.is_empty());
        !was_resumed && DrainRecord::in_force(node, now).is_some()
    }

    /// The drain that the roll has begun on the node, while that goes on.
    pub fn own_ongoing_drain(&self, node: &Node, now: Timestamp) -> Option<DrainRecord> {
        let is_own = self.turn.as_ref().is_some_and(|turn| !turn.is_adopted);
        self.drain(node, now).filter(|drain| is_own && drain.state == RecordState::Draining)
    }

    /// The patch that stores this on this version of `node`, and in the same write the node's `drain`, if given.
    pub fn patch(&self, node: &Node, drain: Option<&DrainRecord>) -> Value {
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
        set_taint(patch, node, goes_on && self.stage == MemberStage::Waiting);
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
    if membership.stage == MemberStage::Draining
        && membership.turn.as_ref().is_some_and(|turn| turn.drain_id == drain_id)
    {
        membership.stage = MemberStage::Drained;
        membership.add_to(patch, node);
    }
}

/// Adds to `patch`, which begins a drain from outside the roll, what keeps the node as far on in its turn as it is.
pub fn note_further_drain(node: &Node, now: Timestamp, patch: &mut Value) {
    let Some(mut membership) = Membership::of(node) else { return };
    let is_drained = membership.drain(node, now).is_some_and(|drain| drain.state == RecordState::Drained);
    if membership.stage == MemberStage::Draining && is_drained {
        membership.stage = MemberStage::Drained;
    } else if membership.stage == MemberStage::Drained && DrainRecord::in_force(node, now).is_none() {
        membership.turn.get_or_insert_default().drain_id.clear();
    } else {
        return;
    }
    membership.add_to(patch, node);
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

/// How a roll goes about its nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub max_unavailable: NonZeroUsize,
    /// Empty where the nodes are one group.
    pub by_label: Text,
    pub wait_for_resume: bool,
    /// A node's turn ends only with a `ResumeNodes` for it.
    #[serde(default)]
    pub require_resume: bool,
    /// For each node's drain.
    pub options: DrainOptions,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_unavailable: NonZeroUsize::MIN,
            by_label: Text::default(),
            wait_for_resume: false,
            require_resume: false,
            options: DrainOptions::default(),
        }
    }
}

/// The settings that one call sets. The others stay as they are.
#[derive(Clone, Debug, Default)]
pub struct SettingChanges {
    pub max_unavailable: Option<MaxUnavailable>,
    pub by_label: Option<Text>,
    pub wait_for_resume: Option<bool>,
    pub require_resume: Option<bool>,
    pub options: OptionChanges,
}

/// Written `2` or `25%`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxUnavailable {
    Count(NonZeroUsize),
    Percent(usize),
}

impl Settings {
    /// `size` is the number of nodes that the roll began with.
    pub fn updated(&self, changes: &SettingChanges, size: usize) -> Self {
        Self {
            max_unavailable: changes.max_unavailable.map_or(self.max_unavailable, |limit| limit.of(size)),
            by_label: changes.by_label.as_ref().unwrap_or(&self.by_label).clone(),
            wait_for_resume: changes.wait_for_resume.unwrap_or(self.wait_for_resume),
            require_resume: changes.require_resume.unwrap_or(self.require_resume),
            options: self.options.updated(&changes.options),
        }
    }

    /// Such as `at most 2 unavailable, each drained with the default options`.
    pub fn describe(&self) -> String {
        let groups =
            if self.by_label.is_empty() { String::new() } else { format!("one {} at a time, ", self.by_label) };
        format!("at most {} unavailable, {groups}each drained with {}", self.max_unavailable, self.options.describe())
    }
}

impl MaxUnavailable {
    /// Rounds a share down, so that it is never passed, but not to zero, with which nothing could be done.
    fn of(self, size: usize) -> NonZeroUsize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => {
                NonZeroUsize::new(size.saturating_mul(percent) / 100).unwrap_or(NonZeroUsize::MIN)
            }
        }
    }
}

impl FromStr for MaxUnavailable {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = match text.strip_suffix('%') {
            Some(number) => number.parse().ok().filter(|percent| (1..=100).contains(percent)).map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        };
        parsed.ok_or("it must be a count of 1 or more, or a share from 1% to 100%")
    }
}
