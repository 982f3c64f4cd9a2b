//! What the driving replica has tried. Losing it costs a few repeated requests, and nothing else.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::Timestamp;

use super::scene::{Resident, Scene, Work};
use crate::{
    cluster::{ApiError, Obstacle},
    model::{Pod, Text, Uid, Version, shorten, time},
};

/// How long a controller is given to replace a pod that has left.
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Memory {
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
    /// When the pod was first seen or last answered for. `None` on a replica that does not drive.
    pub since: Option<Timestamp>,
    /// How many times a pod of the same owner was evicted and came back before this one.
    pub generation: u32,
    pub request: Request,
    pub refusal: Option<Refusal>,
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

#[derive(Clone)]
pub struct Refusal {
    pub obstacle: Obstacle,
    pub message: String,
    pub retry_after: Duration,
    /// How many there have been in a row, for the same obstacle.
    pub count: u32,
    pub basis: Basis,
}

/// What a budget's answer depends on, as the cache had it when the request was sent.
#[derive(Clone, PartialEq)]
pub struct Basis(Vec<Version>, bool);

impl Basis {
    pub fn of(resident: &Resident) -> Self {
        Self(resident.budgets.iter().map(|budget| budget.meta.version.clone()).collect(), resident.pod.ready)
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

fn owner(pod: &Pod) -> [Text; 3] {
    let (kind, name) = pod.controller.as_ref().map_or(("", &pod.meta.name), |owner| (&owner.kind, &owner.name));
    [pod.meta.namespace.clone(), kind.into(), name.clone()]
}

impl Memory {
    pub fn of(&self, pod: &Pod) -> Option<&Tried> {
        self.pods.get(&pod.meta.uid)
    }

    pub fn entry(&mut self, pod: &Pod) -> &mut Tried {
        self.pods.entry(pod.meta.uid.clone()).or_default()
    }

    pub fn awaits_answer(&self, uid: &str) -> bool {
        self.pods.get(uid).is_some_and(|tried| matches!(tried.request, Request::InFlight | Request::Forcing))
    }

    pub fn is_forcing(&self) -> bool {
        self.pods.values().any(|tried| tried.request == Request::Forcing)
    }

    /// Takes note of the pods that have come and gone.
    pub fn observe(&mut self, scene: &Scene) {
        let present: HashSet<&Uid> = scene.residents.iter().map(|resident| &resident.pod.meta.uid).collect();
        let settled = time::after(scene.now, SETTLE);
        for (_, gone) in self.pods.extract_if(|uid, tried| {
            !present.contains(uid) && !matches!(tried.request, Request::InFlight | Request::Forcing)
        }) {
            if gone.may_return && gone.request == Request::Accepted {
                self.returns_by = settled;
            }
            if gone.has_budget {
                self.siblings_by = settled;
            }
        }
        for Resident { pod, budgets, work, .. } in &scene.residents {
            let tried = self.pods.entry(pod.meta.uid.clone()).or_insert_with(|| Tried {
                since: Some(scene.now),
                generation: self.generations.get(&owner(pod)).copied().unwrap_or_default(),
                ..Tried::default()
            });
            tried.has_budget = !budgets.is_empty();
            tried.done_since = (*work == Work::Done).then(|| tried.done_since.unwrap_or(scene.now));
            // A StatefulSet recreates a pod only once it is gone, and its template may name the node.
            let could_land = pod.tolerates_cordon || tried.generation > 0 || pod.is_controlled_by("StatefulSet");
            tried.may_return = pod.controller.is_some() && could_land;
        }
    }

    /// Called as the request is sent, since the pod's replacement can be seen before the answer.
    pub fn sent(&mut self, pod: &Pod, request: Request) {
        let tried = self.entry(pod);
        tried.request = request;
        let next = tried.generation + 1;
        let generation = self.generations.entry(owner(pod)).or_default();
        *generation = next.max(*generation);
    }

    pub fn answered(&mut self, resident: &Resident, answer: Result<(), &ApiError>, now: Timestamp) {
        let tried = self.entry(&resident.pod);
        tried.since = Some(now);
        tried.request = if answer.is_ok() { Request::Accepted } else { Request::None };
        tried.refusal = answer.err().map(|error| {
            let obstacle = Obstacle::of(error);
            let earlier = tried.refusal.as_ref().filter(|earlier| earlier.obstacle == obstacle);
            let retry_after = if let ApiError::Refused(refusal) = error { refusal.retry_after } else { None };
            Refusal {
                obstacle,
                message: shorten(&error.to_string(), 400).into(),
                retry_after: retry_after.unwrap_or_default(),
                count: earlier.map_or(1, |earlier| earlier.count.saturating_add(1)),
                basis: Basis::of(resident),
            }
        });
    }
}
