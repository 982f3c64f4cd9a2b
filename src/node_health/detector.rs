//! Keeps each node's log up to date, in bounded time and memory.

use std::{cmp::Reverse, hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, HashSet, quality::RandomState};
use jiff::Timestamp;

use super::{
    marks::has_marks,
    node_log::{Course, MEMORY, NodeLog, Trial},
    origin::{GroupId, Origin, tenant_of},
};
use crate::{
    api::{Task, TaskState},
    cache::Cache,
    model::{Meta, Node, Pairs, Taint, Text, time},
    work::{Snapshot, transitions},
};

/// A pod can name any node. With this many logs, only a node that is known to exist gets one.
const MAX_LOGS: usize = 10_000;
/// How many unmarked nodes are weighed at a time. More look bad only where the fault is not theirs.
const MAX_SUSPECTS: usize = 64;
/// Taints that come and go with a node's state, and so don't tell who may use it.
const PASSING_TAINTS: [&str; 2] = ["node.kubernetes.io/", "podherd.dev/"];

#[derive(Default)]
pub struct Detector {
    /// A survey shares them, so that they are weighed without the engine's lock.
    logs: HashMap<Text, Arc<NodeLog>>,
    digests: RandomState,
    last_sweep: Timestamp,
}

/// What a plan is made from.
pub struct NodeSurvey {
    pub(super) cases: Vec<Case>,
    /// The logs of all nodes, unless there is no case.
    pub(super) logs: Vec<Arc<NodeLog>>,
    pub(super) node_count: usize,
    pub(super) now: Timestamp,
}

/// A node that looks bad, or has podherd's marks.
pub(super) struct Case {
    pub node: Arc<Node>,
    pub log: Arc<NodeLog>,
    /// The tenants that have any pod on it, other than those that every node has.
    pub residents: HashSet<GroupId>,
}

impl NodeSurvey {
    pub fn case_count(&self) -> usize {
        self.cases.len()
    }
}

impl Detector {
    /// Takes up the tasks that there are at the start, in any order.
    pub fn note_all<'a>(&mut self, tasks: impl Iterator<Item = &'a Arc<Snapshot>>, cache: &Cache, now: Timestamp) {
        for task in tasks.filter(|task| task.gone_at.is_none_or(|gone_at| time::between(gone_at, now) < MEMORY)) {
            self.note(&task.task_without_labels(), &task.labels(), cache, now);
        }
    }

    /// Takes a new version of a task. Returns its node, if that has become worth another look.
    pub fn note(&mut self, task: &Task, labels: &Pairs, cache: &Cache, now: Timestamp) -> Option<Arc<Node>> {
        let name = task.node.as_ref()?.name.as_str();
        let node = cache.node(name);
        self.sweep(now);
        if node.is_none() && self.logs.len() >= MAX_LOGS && !self.logs.contains_key(name) {
            return None;
        }
        let log = Arc::make_mut(self.logs.entry(name.into()).or_insert_with(|| Arc::new(NodeLog::new(name))));
        if let Some(node) = node {
            log.pool = pool_of(node, &self.digests);
        }

        let id = self.digests.hash_one(&task.uid);
        let earlier = log.get(id);
        let Some(course) = Course::of(task, earlier, now) else {
            log.forget(id);
            return None;
        };
        let entered = |state| transitions::entered(&task.history, state).map(|time| time.min(now));
        let origin = earlier.map(|earlier| earlier.origin).unwrap_or_else(|| {
            let controller = cache.pods.get(&task.uid).and_then(|pod| pod.controller.as_deref());
            Origin::of(task, labels, controller, &self.digests)
        });
        let placed = earlier.map(|earlier| earlier.placed).or(entered(TaskState::Scheduled)).unwrap_or(now);
        let went_wrong = matches!(course, Course::WentWrong(_));
        log.record(Trial { id, origin, placed, started: entered(TaskState::Running), course }, now);
        if went_wrong && log.is_suspect(now) { node_named(name, cache) } else { None }
    }

    /// Whether the node's own tasks look bad enough to compare them with those of other nodes.
    pub fn suspects(&self, node: &str, now: Timestamp) -> bool {
        self.logs.get(node).is_some_and(|log| log.is_suspect(now))
    }

    pub fn survey(&self, cache: &Cache, now: Timestamp) -> NodeSurvey {
        let suspects = self.logs.values().filter(|log| log.is_suspect(now));
        let suspects = suspects.filter_map(|log| Some((node_named(&log.name, cache)?, log.clone())));
        let mut cases = Vec::from_iter(suspects.filter(|(node, _)| !has_marks(node)));
        cases.sort_by_key(|(_, log)| Reverse(log.concern));
        cases.truncate(MAX_SUSPECTS);
        for node in cache.nodes.iter().filter(|node| has_marks(node)) {
            cases.push((node.clone(), self.logs.get(&node.meta.name).cloned().unwrap_or_default()));
        }
        let cases = Vec::from_iter(cases.into_iter().map(|(node, log)| self.case(node, log, cache)));
        let logs = if cases.is_empty() { Vec::new() } else { self.logs.values().cloned().collect() };
        NodeSurvey { cases, logs, node_count: cache.nodes.iter().len(), now }
    }

    fn case(&self, node: Arc<Node>, log: Arc<NodeLog>, cache: &Cache) -> Case {
        let pods = cache.pods_on(&node.meta.name).filter(|pod| !pod.phase.is_terminal());
        let pods = pods.filter(|pod| !pod.is_controlled_by("DaemonSet") && !pod.is_controlled_by("Node"));
        let residents = pods.map(|pod| tenant_of(&pod.meta.namespace, &self.digests)).collect();
        Case { node, log, residents }
    }

    /// Now and then drops the logs that hold no evidence any more, such as those of deleted nodes.
    fn sweep(&mut self, now: Timestamp) {
        if now.duration_since(self.last_sweep).unsigned_abs() >= MEMORY / 4 {
            self.last_sweep = now;
            self.logs.retain(|_, log| log.trials(now).next().is_some());
        }
    }
}

/// `None` for a node that is gone. A podherd that may not watch nodes knows only their names.
fn node_named(name: &str, cache: &Cache) -> Option<Arc<Node>> {
    if cache.nodes.iter().len() > 0 {
        return cache.node(name).cloned();
    }
    Some(Arc::new(Node { meta: Meta { name: name.into(), ..Meta::default() }, ..Node::default() }))
}

fn pool_of(node: &Node, digests: &RandomState) -> u64 {
    let reserves =
        |taint: &&Taint| taint.bars_pods() && !PASSING_TAINTS.iter().any(|prefix| taint.key.starts_with(prefix));
    let each = node.taints.iter().filter(reserves).map(|taint| digests.hash_one((&taint.key, &taint.value)));
    each.fold(0, u64::wrapping_add)
}
