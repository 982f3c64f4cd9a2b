//! Reads rolls out of the cache, and waits for the changes that bear on one.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;

use crate::{
    drain::{
        Drains, NodeState, PARALLEL_REQUESTS, Result, Unfit, WaitReason,
        plan::{
            Cost, Heartbeat, Member, PodsByOwner, PoolLookups, PoolView, RollMemory, RollWait, Wait, Workload,
            pod_rules, roll::membership,
        },
    },
    model::{Node, Pod, Text, Uid, time},
    reconciler::Alarm,
    runner::{CACHE_LAG, Changed, Changes, TaskStatus},
};

/// How often a returning node's Lease is read.
const HEARTBEAT_POLL: Duration = Duration::from_secs(2);

/// Each roll's members in the order of their names, by the roll's id.
pub type Rolls = BTreeMap<Text, Vec<Member>>;

pub fn by_roll<'a>(nodes: impl Iterator<Item = &'a Arc<Node>>) -> Rolls {
    let mut members = Vec::from_iter(nodes.filter_map(Member::of));
    members.sort_unstable_by(|a, b| a.node.meta.name.cmp(&b.node.meta.name));
    let mut rolls = Rolls::new();
    for member in members {
        rolls.entry(member.membership.id.clone()).or_default().push(member);
    }
    rolls
}

/// The rolls in the cache, also those that have ended.
pub fn cached_rolls(drains: &Drains) -> Rolls {
    by_roll(nodes_with_traces(drains).iter())
}

pub fn nodes_with_traces(drains: &Drains) -> Vec<Arc<Node>> {
    drains.view.cache().nodes.iter().filter(|node| membership::has_traces(node)).cloned().collect()
}

/// The members that have no ending, as the API server has them now.
pub async fn read_rolls(drains: &Drains) -> Result<Rolls> {
    Ok(by_roll(drains.read_nodes(membership::KEY).await?.iter()))
}

pub struct PoolReader {
    drains: Arc<Drains>,
    id: Text,
    changes: Changes,
    pub memory: RollMemory,
    /// The namespaces in which a change to a pod matters.
    namespaces: BTreeSet<Text>,
    /// Something has changed since the last read began.
    is_outdated: bool,
    next_heartbeats: Timestamp,
}

impl PoolReader {
    pub fn new(drains: Arc<Drains>, id: Text) -> Self {
        Self {
            changes: drains.view.changes(),
            memory: RollMemory::new(id.clone(), time::after(drains.view.now(), CACHE_LAG)),
            drains,
            id,
            namespaces: BTreeSet::new(),
            is_outdated: false,
            next_heartbeats: Timestamp::MIN,
        }
    }

    /// The roll as the cache has it now.
    pub fn read(&mut self) -> PoolView {
        self.catch_up();
        self.is_outdated = false;
        let drains = &*self.drains;
        let (mut view, staleness) = drains.read_with_staleness(|| {
            let members = cached_rolls(drains).remove(&self.id).unwrap_or_default();
            self.memory.observe(members, drains, drains.config.max_heartbeat_age.0, drains.view.now())
        });
        view.staleness = staleness;
        view.time_of_day = drains.view.time_of_day();
        self.namespaces = view.awaited_workloads().map(|workload| workload.namespace.clone()).collect();
        self.catch_up();
        view
    }

    /// Makes `changed` also complete for the pods that these waits name, until the next read.
    pub fn watch_pods_of(&mut self, holds: &[RollWait]) {
        self.namespaces.extend(holds.iter().filter_map(|hold| Some(hold.pod.as_ref()?.meta.namespace.clone())));
    }

    /// Completes when something has changed that the next read could see. Safe to cancel.
    pub async fn changed(&mut self) {
        while !self.is_outdated {
            let changed = self.changes.next().await;
            self.note(&changed);
        }
    }

    /// Reads the Leases of the returning nodes that lack nothing but a heartbeat. Returns whether it read any.
    pub async fn read_heartbeats(&mut self, view: &PoolView, alarm: &mut Alarm) -> bool {
        let drains = &*self.drains;
        let mut reads = Vec::new();
        for member in view.members.iter().filter(|member| member.state(view.now) == NodeState::Returning) {
            // A heartbeat grows stale with no change to the node, so a returning one is looked at again.
            alarm.add(time::after(view.now, HEARTBEAT_POLL));
            if matches!(member.check_fitness(view), Err(Unfit::StaleHeartbeat(_))) {
                reads.push(read_heartbeat(drains, member.node.clone()));
            }
        }
        if reads.is_empty() || view.now < self.next_heartbeats {
            return false;
        }
        let heartbeats: Vec<_> = stream::iter(reads).buffer_unordered(PARALLEL_REQUESTS).collect().await;
        for (uid, heartbeat) in heartbeats {
            self.memory.note_heartbeat(&uid, heartbeat);
        }
        self.next_heartbeats = time::after(view.now, HEARTBEAT_POLL);
        true
    }

    fn catch_up(&mut self) {
        while let Some(changed) = tokio::task::unconstrained(self.changes.next()).now_or_never() {
            self.note(&changed);
        }
    }

    fn note(&mut self, changed: &Changed) {
        self.is_outdated |= match changed {
            Changed::Node(node) => {
                self.memory.note_passing_node(node);
                self.memory.has_member(&node.meta.uid) || membership::has_traces(node)
            }
            Changed::Pod(pod) => pod.controller.is_some() && self.namespaces.contains(&pod.meta.namespace),
            Changed::Budget(_) | Changed::Task(_) => false,
            Changed::Anything => true,
        };
    }
}

async fn read_heartbeat(drains: &Drains, node: Arc<Node>) -> (Uid, Heartbeat) {
    let heartbeat = drains.api.node_heartbeat(&node.meta.name).await.map_err(|error| {
        let reason = if error.is_forbidden() { WaitReason::Forbidden } else { WaitReason::ApiServer };
        Wait::new(reason, format!("it was resumed, but podherd cannot get its Lease in kube-node-lease: {error}"))
    });
    (node.meta.uid.clone(), heartbeat)
}

impl PoolLookups for Drains {
    fn has_node(&self, uid: &Uid) -> bool {
        self.view.cache().nodes.get(uid).is_some()
    }

    fn cost_of(&self, node: &Node) -> Cost {
        let mut cost = Cost::default();
        let now = self.view.now();
        for pod in leaving(self, node) {
            cost.add(&pod, self.view.task_status(&pod) == TaskStatus::Unfinished, now);
        }
        cost
    }

    fn workloads_on(&self, node: &Node) -> Vec<Workload> {
        let pods = leaving(self, node);
        let workloads =
            pods.iter().filter_map(|pod| Workload::of(pod, self.view.task_status(pod) != TaskStatus::NotATask));
        let mut workloads = Vec::from_iter(BTreeMap::from_iter(workloads.map(|it| (it.key(), it))).into_values());
        let pods = self.pods_of(&Vec::from_iter(&workloads));
        for workload in &mut workloads {
            workload.count(&pods);
        }
        workloads
    }

    fn pods_of(&self, workloads: &[&Workload]) -> PodsByOwner {
        let namespaces = BTreeSet::from_iter(workloads.iter().map(|workload| &workload.namespace));
        let cache = self.view.cache();
        let pods = namespaces.into_iter().flat_map(|namespace| cache.pods.in_namespace(namespace));
        PodsByOwner::collect(workloads.iter().copied(), pods)
    }
}

/// The pods that a drain of the node would have to remove.
fn leaving(drains: &Drains, node: &Node) -> Vec<Arc<Pod>> {
    let now = drains.view.now();
    let must_leave = |pod: &&Arc<Pod>| pod.deletion.is_none() && pod_rules::skip(pod, now, &drains.config).is_none();
    drains.view.cache().pods_on(&node.meta.name).filter(must_leave).cloned().collect()
}
