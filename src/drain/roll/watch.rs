//! Reads one roll's part of the cache, and waits for the changes that bear on it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use super::{PARALLEL_REQUESTS, ending_of, writes};
use crate::{
    drain::{
        Drains, NodeState, Unfit,
        plan::{
            readiness,
            roll::{
                Hold, Member, PoolView,
                membership::{self, Ending, Group, Membership, Outcome},
                order::Cost,
                replacements::{self, PodsByOwner, Workload},
            },
            rules,
        },
    },
    model::{Node, Pod, Text, Uid},
    runner::{CACHE_LAG, Changed, Changes, TaskStatus},
};

/// How often a returning node's Lease is read.
const HEARTBEAT_POLL: Duration = Duration::from_secs(2);

pub struct Watch {
    drains: Arc<Drains>,
    id: Text,
    changes: Changes,
    began: Instant,
    /// The members as last read, by their UIDs.
    members: HashMap<Uid, Member>,
    deleted: Vec<Member>,
    unnoted: BTreeMap<Text, Group>,
    /// The names of the members that were deleted.
    deleted_names: BTreeSet<Text>,
    /// Where the awaited replacements are.
    namespaces: BTreeSet<Text>,
    /// A recorded ending that passed by, which the cache may no longer show.
    ending: Option<Ending>,
    next_heartbeats: Instant,
}

impl Watch {
    pub fn new(drains: Arc<Drains>, id: Text) -> Self {
        Self {
            changes: drains.view.changes(),
            drains,
            id,
            began: Instant::now(),
            members: HashMap::new(),
            deleted: Vec::new(),
            unnoted: BTreeMap::new(),
            deleted_names: BTreeSet::new(),
            namespaces: BTreeSet::new(),
            ending: None,
            next_heartbeats: Instant::now(),
        }
    }

    /// The roll as the cache has it now, and its ending if it has one.
    pub fn read(&mut self) -> (PoolView, Option<Ending>) {
        self.catch_up();
        let now = self.drains.view.now();
        let mut members = self.drains.cached_rolls().remove(&self.id).unwrap_or_default();
        for member in &mut members {
            if let Some(earlier) = self.members.remove(&member.node.meta.uid) {
                member.lease_renewed = earlier.lease_renewed;
                member.empty_since = earlier.empty_since;
            }
            if member.state(now) >= NodeState::Drained {
                member.empty_since.get_or_insert(now);
            }
        }
        let by_uid = members.iter().map(|member| (member.node.meta.uid.clone(), member.clone())).collect();
        let gone = std::mem::replace(&mut self.members, by_uid);
        let were_all_deleted = self.note_gone(gone.into_values().collect());
        let is_noted = |name: &Text| members.iter().any(|member| member.membership.unresumed.contains_key(name));
        self.unnoted.retain(|name, _| members.iter().any(Member::is_waiting) && !is_noted(name));

        let with_turn = members.iter().filter(|member| member.has_turn()).chain(&self.deleted);
        let workloads =
            Vec::from_iter(with_turn.flat_map(|member| &member.membership.turn).flat_map(|it| &it.workloads));
        self.namespaces = workloads.iter().map(|workload| workload.namespace.clone()).collect();
        let pods = pods_of(&self.drains, &workloads);
        let max_heartbeat_age = self.drains.config.max_heartbeat_age.0;
        let mut view =
            PoolView { members, deleted: Vec::new(), unnoted: self.unnoted.clone(), pods, max_heartbeat_age, now };
        self.deleted.retain(|member| !replacements::holds(member, &view).is_empty());
        view.deleted.clone_from(&self.deleted);

        self.catch_up();
        let mut ending = self.ending.clone().or_else(|| ending_of(&view.members).cloned());
        if ending.is_none() && view.members.is_empty() {
            ending = match were_all_deleted {
                Some(true) => Some(writes::ending(&self.drains, Outcome::Done)),
                // A roll that has just been stored may have yet to reach the cache.
                None if self.began.elapsed() < CACHE_LAG => None,
                _ => Some(writes::ending(&self.drains, Outcome::Cancelled)),
            };
        }
        self.ending.clone_from(&ending);
        (view, ending)
    }

    pub fn was_deleted(&self, name: &str) -> bool {
        self.deleted_names.contains(name)
    }

    /// Completes when something has changed that the next read could see. Safe to cancel.
    pub async fn changed(&mut self) {
        loop {
            let changed = self.changes.next().await;
            if self.note(&changed) {
                return;
            }
        }
    }

    /// Reads the Leases of the returning nodes that lack nothing but a heartbeat. Returns whether it read any.
    pub async fn read_heartbeats(&mut self) -> bool {
        let (drains, now) = (&*self.drains, self.drains.view.now());
        let lacks_heartbeat = |member: &&mut Member| {
            let fitness = readiness::check(&member.node, member.lease_renewed, drains.config.max_heartbeat_age.0, now);
            member.state(now) == NodeState::Returning && matches!(fitness, Err(Unfit::StaleHeartbeat(_)))
        };
        let mut reads = Vec::new();
        for member in self.members.values_mut().filter(lacks_heartbeat) {
            reads.push(async move {
                // A Lease that can't be read counts as absent, until the next try.
                member.lease_renewed = drains.api.node_heartbeat(&member.node.meta.name).await.unwrap_or_default();
            });
        }
        if reads.is_empty() || Instant::now() < self.next_heartbeats {
            return false;
        }
        self.next_heartbeats = Instant::now() + HEARTBEAT_POLL;
        stream::iter(reads).buffer_unordered(PARALLEL_REQUESTS).count().await > 0
    }

    /// Takes note of the nodes that are members no more. Returns whether all were deleted, if there are any.
    fn note_gone(&mut self, gone: Vec<Member>) -> Option<bool> {
        let now = self.drains.view.now();
        let mut were_all_deleted = None;
        for mut member in gone {
            self.unnoted.append(&mut member.membership.unresumed);
            member.is_deleted = self.drains.view.cache().nodes.get(&member.node.meta.uid).is_none();
            *were_all_deleted.get_or_insert(true) &= member.is_deleted;
            if member.is_deleted {
                self.deleted_names.insert(member.node.meta.name.clone());
            }
            if member.is_deleted && member.has_turn() {
                member.empty_since.get_or_insert(now);
                self.deleted.push(member);
            }
        }
        were_all_deleted
    }

    fn catch_up(&mut self) {
        while let Some(changed) = tokio::task::unconstrained(self.changes.next()).now_or_never() {
            self.note(&changed);
        }
    }

    /// Returns whether the change bears on the roll.
    fn note(&mut self, changed: &Changed) -> bool {
        match changed {
            Changed::Node(node) => {
                if self.ending.is_none() {
                    self.ending = Membership::of(node).filter(|it| it.id == self.id).and_then(|it| it.ending);
                }
                self.members.contains_key(&node.meta.uid) || membership::has_traces(node)
            }
            Changed::Pod(pod) => pod.controller.is_some() && self.namespaces.contains(&pod.meta.namespace),
            Changed::Budget(_) | Changed::Task(_) | Changed::Job(_) => false,
            Changed::Anything => true,
        }
    }
}

/// The pods that a drain of the node would have to remove.
fn leaving(drains: &Drains, node: &Node) -> Vec<Arc<Pod>> {
    let now = drains.view.now();
    let must_leave = |pod: &&Arc<Pod>| pod.deletion.is_none() && rules::skip(pod, now, &drains.config).is_none();
    drains.view.cache().pods_on(&node.meta.name).filter(must_leave).cloned().collect()
}

pub fn cost_of(drains: &Drains, node: &Node) -> Cost {
    let mut cost = Cost::default();
    let now = drains.view.now();
    for pod in leaving(drains, node) {
        cost.add(&pod, drains.view.task_status(&pod) == TaskStatus::Unfinished, now);
    }
    cost
}

/// The controllers of the node's pods, with their pods counted as they are now.
pub fn workloads_on(drains: &Drains, node: &Node) -> Vec<Workload> {
    let pods = leaving(drains, node);
    let workloads =
        pods.iter().filter_map(|pod| Workload::of(pod, drains.view.task_status(pod) != TaskStatus::NotATask));
    let mut workloads = Vec::from_iter(BTreeMap::from_iter(workloads.map(|it| (it.key(), it))).into_values());
    let pods = pods_of(drains, &Vec::from_iter(&workloads));
    for workload in &mut workloads {
        workload.count(&pods);
    }
    workloads
}

fn pods_of(drains: &Drains, workloads: &[&Workload]) -> PodsByOwner {
    let namespaces = BTreeSet::from_iter(workloads.iter().map(|workload| &workload.namespace));
    let cache = drains.view.cache();
    let pods = namespaces.into_iter().flat_map(|namespace| cache.pods.in_namespace(namespace));
    PodsByOwner::collect(workloads.iter().copied(), pods)
}

/// What speaks against beginning the members' turns, by the pods that they would evict.
pub fn holds_before_turns(drains: &Drains, members: &[&Member]) -> Vec<Hold> {
    let mut holds = Vec::new();
    for member in members {
        let workloads = workloads_on(drains, &member.node);
        holds.extend(replacements::holds_before_turn(
            member,
            &workloads,
            &pods_of(drains, &Vec::from_iter(&workloads)),
        ));
    }
    replacements::deduplicate(&mut holds);
    holds
}
