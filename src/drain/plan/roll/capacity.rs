//! Which of a roll's nodes take no pods, and which new nodes have taken the place of those that were deleted.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;

use super::{
    marks,
    record::{Group, Member, RollRecord, Stage},
};
use crate::{
    drain::plan::{readiness, record::DrainRecord, wait_reason::some_of},
    model::{Node, Selector, Text},
    node_health,
};

/// The labels that name a node's pool. The first that a node has counts.
const POOL_LABELS: [&str; 9] = [
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "kops.k8s.io/instancegroup",
    "node.kubernetes.io/pool",
    "nodepool",
    "pool",
];

impl Member {
    pub fn new(node: &Node, group: Group) -> Self {
        let pool = POOL_LABELS.iter().find_map(|key| Some(((*key).into(), node.meta.labels.get(key)?.into())));
        let taints = barring_taints(node).cloned().collect();
        Self { name: node.meta.name.clone(), uid: node.meta.uid.clone(), group, pool, taints, ..Self::default() }
    }

    fn shares_pool_with(&self, node: &Node) -> bool {
        self.pool.as_ref().is_some_and(|(key, value)| node.meta.labels.get(key) == Some(value))
    }

    /// Whether the node could take this member's place. With neither a pool nor a selector, any could.
    fn accepts(&self, node: &Node, selector: Option<&Selector>) -> bool {
        self.shares_pool_with(node) || selector.map_or(self.pool.is_none(), |it| it.matches(&node.meta.labels))
    }

    /// What keeps a new node from taking this member's pods. Network and GPU agents taint a node until they are ready.
    fn why_not_replaced_by(&self, node: &Node) -> Option<String> {
        let taint = || barring_taints(node).find(|key| !self.taints.contains(key));
        why_down(node).or_else(|| Some(format!("it has the taint {}, which {} had not", taint()?, self.name)))
    }
}

/// The keys of the taints that keep pods away, except those that only mirror a condition or a cordon.
fn barring_taints(node: &Node) -> impl Iterator<Item = &Text> {
    let barring = node.taints.iter().filter(|taint| taint.bars_pods());
    barring.map(|taint| &taint.key).filter(|key| !key.starts_with("node.kubernetes.io/"))
}

pub fn is_down(node: &Node) -> bool {
    why_down(node).is_some()
}

/// What keeps the node from taking pods, other than a cordon ahead of its turn.
pub fn why_down(node: &Node) -> Option<String> {
    if node.is_being_deleted {
        Some("it is being deleted".into())
    } else if node.unschedulable && !marks::is_cordoned_ahead(node) {
        Some("it is cordoned".into())
    } else if node_health::is_quarantined(node) {
        Some("it is in quarantine".into())
    } else {
        readiness::check_conditions(node).err().map(readiness::Unfit::message)
    }
}

/// Whether the node has a cordon that podherd did not set.
pub fn has_others_cordon(node: &Node, now: Timestamp) -> bool {
    let is_ours = || marks::is_cordoned_ahead(node) || DrainRecord::in_force(node, now).is_some_and(|it| it.cordoned);
    node.unschedulable && !is_ours()
}

pub fn newest_of<'a>(nodes: impl Iterator<Item = &'a Arc<Node>>) -> Option<Timestamp> {
    nodes.filter_map(|node| node.meta.created).max()
}

fn selector_of(record: &RollRecord) -> Option<Selector> {
    record.selector.parse().ok().filter(|selector: &Selector| !selector.0.is_empty())
}

/// Those of the nodes that have joined since the roll began and could replace a member, oldest first.
pub fn newcomers<'a>(record: &RollRecord, nodes: impl Iterator<Item = &'a Arc<Node>>) -> Vec<Arc<Node>> {
    let selector = selector_of(record);
    let members = HashSet::<&str>::from_iter(record.members.iter().map(|member| &*member.uid));
    let is_new = |node: &&Arc<Node>| node.meta.created > record.newest_outsider && !members.contains(&*node.meta.uid);
    let is_wanted = |node: &&Arc<Node>| record.members.iter().any(|member| member.accepts(node, selector.as_ref()));
    let mut newcomers = Vec::from_iter(nodes.filter(is_new).filter(is_wanted).cloned());
    newcomers.sort_by_key(|node| (node.meta.created, node.meta.name.clone()));
    newcomers
}

/// The names of the deleted members whose place no healthy newcomer has taken.
///
/// This is worked out anew each time, so a replacement that fails later makes its member unavailable again.
pub fn vacancies(record: &RollRecord, newcomers: &[Arc<Node>]) -> HashSet<Text> {
    if record.settings.allow_shrink {
        return HashSet::new();
    }
    let selector = selector_of(record);
    let mut deleted = Vec::from_iter(record.members.iter().filter(|member| member.is_deleted && !member.is_spare));
    // Those that were replaced before keep their replacements.
    deleted.sort_by_key(|member| (member.stage != Stage::Done, member.drained));
    let mut free = Vec::from_iter(newcomers);
    deleted.retain(|member| {
        let is_fit = |node: &Node| member.why_not_replaced_by(node).is_none();
        let of_same_pool = free.iter().position(|node| member.shares_pool_with(node) && is_fit(node));
        let found = of_same_pool
            .or_else(|| free.iter().position(|node| member.accepts(node, selector.as_ref()) && is_fit(node)));
        found.map(|index| free.remove(index)).is_none()
    });
    deleted.into_iter().map(|member| member.name.clone()).collect()
}

/// What a vacancy waits for.
pub fn describe_vacancy(member: &Member, record: &RollRecord, newcomers: &[Arc<Node>]) -> String {
    let mut wanted = Vec::from_iter(member.pool.iter().map(|(key, value)| format!("{key}={value}")));
    if !record.selector.is_empty() && !wanted.contains(&record.selector) {
        wanted.push(record.selector.clone());
    }
    let with = if wanted.is_empty() { String::new() } else { format!(" with {}", wanted.join(" or ")) };
    let mut message = format!("it was deleted, and counts as unavailable until a new node{with} is Ready");
    let unfit = some_of(
        newcomers.iter().filter_map(|node| Some(format!("{}: {}", node.meta.name, member.why_not_replaced_by(node)?))),
    );
    if !unfit.is_empty() {
        message += &format!(" ({unfit})");
    }
    message + "; the option allow_shrink would go on without one"
}
