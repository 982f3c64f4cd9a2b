//! What the leader has tried on each pod. Losing it costs a few repeated requests, and nothing else.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::Timestamp;

use super::node_view::{NodeView, PodOnNode, Work};
use crate::model::{Obstacle, Pod, Text, Uid, Version, time};

/// How long a controller is given to replace a pod that has left.
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Attempts {
    pods: HashMap<Uid, Tried>,
    /// For each owner, how many generations of its pods have been evicted.
    generations: HashMap<[Text; 3], u32>,
    /// Until then, a pod that tolerates the cordon may yet come back.
    pub returns_by: Timestamp,
    /// Until then, the youngest sibling under a budget may not exist yet.
    pub siblings_by: Timestamp,
}

#[derive(Clone, Default)]
pub struct Tried {
    /// When the pod was first seen or last answered for. `None` on a follower.
    pub since: Option<Timestamp>,
    /// How many times a pod of the same owner was evicted and came back before this one.
    pub generation: u32,
    pub request: Request,
    pub rejections: Option<Rejections>,
    pub sidecars: Option<SidecarStop>,
    /// When its last container was first seen to have exited.
    pub done_since: Option<Timestamp>,
    may_return: bool,
    has_budget: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Request {
    #[default]
    None,
    InFlight,
    Forcing,
    Accepted,
}

impl Request {
    fn awaits_answer(self) -> bool {
        matches!(self, Self::InFlight | Self::Forcing)
    }
}

/// Why one request did not remove its pod.
#[derive(Clone)]
pub struct Rejection {
    pub obstacle: Obstacle,
    pub message: String,
    pub retry_after: Duration,
}

/// A pod's latest rejections in a row, all for the same obstacle.
#[derive(Clone)]
pub struct Rejections {
    pub last: Rejection,
    pub count: u32,
    pub basis: Basis,
}

/// What a budget's answer depends on, as the cache had it when the request was sent.
#[derive(Clone, PartialEq)]
pub struct Basis {
    budgets: Vec<Version>,
    is_ready: bool,
}

impl Basis {
    pub fn of(subject: &PodOnNode) -> Self {
        let budgets = subject.budgets.iter().map(|budget| budget.meta.version.clone()).collect();
        Self { budgets, is_ready: subject.pod.ready }
    }
}

#[derive(Clone)]
pub struct SidecarStop {
    pub began: Timestamp,
    pub is_running: bool,
    /// When the last attempt ended with the sidecars still there, and why.
    pub failure: Option<(Timestamp, String)>,
    /// The sidecar comes back, and each restart counts against a Job's `backoffLimit`.
    pub is_futile: bool,
}

/// The namespace, kind and name of the pod's controller. A pod without one is its own owner.
fn owner(pod: &Pod) -> [Text; 3] {
    let namespace = pod.meta.namespace.clone();
    match &pod.controller {
        Some(owner) => [namespace, owner.kind.clone(), owner.name.clone()],
        None => [namespace, Text::default(), pod.meta.name.clone()],
    }
}

impl Attempts {
    pub fn of(&self, pod: &Pod) -> Option<&Tried> {
        self.pods.get(&pod.meta.uid)
    }

    pub fn entry(&mut self, pod: &Pod) -> &mut Tried {
        self.pods.entry(pod.meta.uid.clone()).or_default()
    }

    pub fn awaits_answer(&self, uid: &str) -> bool {
        self.pods.get(uid).is_some_and(|tried| tried.request.awaits_answer())
    }

    pub fn awaits_any_answer(&self) -> bool {
        self.pods.values().any(|tried| tried.request.awaits_answer())
    }

    pub fn is_forcing(&self) -> bool {
        self.pods.values().any(|tried| tried.request == Request::Forcing)
    }

    /// Takes note of the pods that have come and gone.
    pub fn observe(&mut self, view: &NodeView) {
        let present: HashSet<&Uid> = view.pods.iter().map(|it| &it.pod.meta.uid).collect();
        let settled = time::after(view.now, SETTLE);
        for (_, gone) in self.pods.extract_if(|uid, tried| !present.contains(uid) && !tried.request.awaits_answer()) {
            if gone.may_return && gone.request == Request::Accepted {
                self.returns_by = settled;
            }
            if gone.has_budget {
                self.siblings_by = settled;
            }
        }
        for PodOnNode { pod, budgets, work, .. } in &view.pods {
            let tried = self.pods.entry(pod.meta.uid.clone()).or_insert_with(|| Tried {
                since: Some(view.now),
                generation: self.generations.get(&owner(pod)).copied().unwrap_or_default(),
                ..Tried::default()
            });
            tried.has_budget = !budgets.is_empty();
            if *work != Work::Done {
                tried.done_since = None;
            } else if tried.done_since.is_none() {
                tried.done_since = Some(view.now);
            }
            // A StatefulSet recreates a pod only once it is gone, and its template may name the node.
            let could_land = pod.tolerates_cordon || tried.generation > 0 || pod.is_controlled_by("StatefulSet");
            tried.may_return = pod.controller.is_some() && could_land;
        }
    }

    /// Notes a request as it is sent, since the pod's replacement can be seen before the answer.
    pub fn sent(&mut self, pod: &Pod, request: Request) {
        let tried = self.entry(pod);
        tried.request = request;
        let next = tried.generation + 1;
        let generation = self.generations.entry(owner(pod)).or_default();
        *generation = next.max(*generation);
    }

    pub fn answered(&mut self, subject: &PodOnNode, answer: Result<(), Rejection>, now: Timestamp) {
        let tried = self.entry(&subject.pod);
        tried.since = Some(now);
        let Err(last) = answer else {
            tried.request = Request::Accepted;
            tried.rejections = None;
            return;
        };
        let count = match &tried.rejections {
            Some(earlier) if earlier.last.obstacle == last.obstacle => earlier.count.saturating_add(1),
            _ => 1,
        };
        tried.request = Request::None;
        tried.rejections = Some(Rejections { last, count, basis: Basis::of(subject) });
    }

    pub fn sidecar_stop_began(&mut self, pod: &Pod, now: Timestamp) {
        let first = SidecarStop { began: now, is_running: true, failure: None, is_futile: false };
        self.entry(pod).sidecars.get_or_insert(first).is_running = true;
    }

    /// Notes the end of an attempt on the pod's sidecars. `problem` is reported if they are still there.
    pub fn sidecar_stop_ended(&mut self, pod: &Pod, problem: String, is_futile: bool, now: Timestamp) {
        if let Some(stop) = &mut self.entry(pod).sidecars {
            stop.is_running = false;
            stop.failure = Some((now, problem));
            stop.is_futile = is_futile;
        }
    }
}
