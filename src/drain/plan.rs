//! The planner: for each pod an action or a named wait, and when to look again. It is pure.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;

use super::{
    config::Config,
    force,
    hold::{Hold, some_of},
    memory::{Basis, Memory, Refusal, Request, Tried},
    rules,
    scene::{Resident, Scene, Work},
};
use crate::{
    cluster::Obstacle,
    model::{Budget, Phase, Pod, time},
};

/// `system-cluster-critical` and above.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
/// An owner's pods are evicted this many times over before the drain stops chasing them.
const MAX_GENERATIONS: u32 = 3;
/// What a sidecar's shutdown is given even when `wait_for_tasks` has run out.
const SIDECAR_PATIENCE: Duration = Duration::from_secs(5);
/// What the kubelet is given to end a Job's finished pod. Evicted before that, it counts as failed.
const PHASE_PATIENCE: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(50);

pub struct Plan<'a> {
    /// Lowest priority first.
    pub decisions: Vec<Decision<'a>>,
    pub look_again: Option<Timestamp>,
}

/// With neither a hold nor an action, the pod's eviction is under way.
pub struct Decision<'a> {
    pub resident: &'a Resident,
    /// The pod does not hold the drain, and `hold` says why not.
    pub stays: bool,
    pub hold: Option<Hold>,
    pub action: Option<Action>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Evict,
    /// Evict, and if a budget refuses, delete.
    Force,
    StopSidecars,
}

impl Plan<'_> {
    pub fn remaining(&self) -> usize {
        self.decisions.iter().filter(|decision| !decision.stays).count()
    }
}

impl Decision<'_> {
    /// It is going, and nothing suggests that it won't be gone soon.
    fn is_leaving(&self) -> bool {
        self.hold.as_ref().is_none_or(|hold| hold.reason == Hold::TERMINATING)
    }
}

pub fn plan<'a>(scene: &'a Scene, memory: &Memory, config: &Config) -> Plan<'a> {
    let mut planner = Planner { scene, config, spent: HashMap::new(), forceable: None, alarm: None };
    let untried = Tried::default();
    let tried = |resident: &Resident| memory.of(&resident.pod).unwrap_or(&untried);
    for resident in scene.residents.iter().filter(|it| it.pod.deletion.is_none()) {
        if tried(resident).request != Request::None {
            planner.spend(resident);
        }
    }

    let mut decisions: Vec<Decision<'a>> = Vec::with_capacity(scene.residents.len());
    let mut has_ordinary = false;
    for resident in &scene.residents {
        let (pod, is_critical) = (&*resident.pod, resident.pod.priority >= CRITICAL_PRIORITY);
        let exemption = rules::exemption(pod, scene.record.started, config);
        let stays = exemption.is_some();
        let (hold, action) = match (exemption, pod.deletion) {
            (Some(exemption), _) => (Some(exemption), None),
            (None, Some(deletion)) => (Some(rules::termination(pod, deletion, scene, config)), None),
            (None, None) => planner.decide(resident, tried(resident), is_critical && has_ordinary),
        };
        planner.wake_at(hold.as_ref().and_then(|hold| hold.until));
        let decision = Decision { resident, stays, hold, action };
        // A pod that is stuck terminating has no more use for the critical ones.
        has_ordinary |= !stays && !is_critical && (pod.deletion.is_none() || decision.is_leaving());
        decisions.push(decision);
    }

    // One at a time, and only once the budgets' pods are at rest: a replacement is a young sibling.
    let is_restless = memory.is_forcing()
        || !planner.spent.is_empty()
        || decisions.iter().any(|it| it.is_leaving() && !it.resident.budgets.is_empty());
    if let Some(uid) = planner.forceable.filter(|_| !is_restless)
        && planner.has_come(memory.siblings_by)
        && let Some(decision) = decisions.iter_mut().find(|it| &*it.resident.pod.meta.uid == uid)
    {
        decision.action = Some(Action::Force);
    }
    Plan { decisions, look_again: planner.alarm }
}

struct Planner<'a> {
    scene: &'a Scene,
    config: &'a Config,
    /// For each budget, the disruptions that its cached status may not count yet.
    spent: HashMap<&'a str, i32>,
    /// The first pod that meets every condition for a forced deletion.
    forceable: Option<&'a str>,
    alarm: Option<Timestamp>,
}

type Verdict = (Option<Hold>, Option<Action>);

impl<'a> Planner<'a> {
    fn decide(&mut self, resident: &'a Resident, tried: &Tried, awaits_ordinary: bool) -> Verdict {
        if tried.request == Request::Accepted {
            return (None, None);
        }
        if resident.work == Work::Sidecars {
            if let Some(verdict) = self.stop_sidecars(resident, tried) {
                return verdict;
            }
        } else if let Some(wait) = rules::task_wait(resident, self.scene) {
            return (Some(wait), None);
        } else if resident.pod.is_controlled_by("Job")
            && tried.done_since.is_some_and(|since| !self.has_come(time::after(since, PHASE_PATIENCE)))
        {
            return (
                Some(Hold::new("Finishing", "its task has finished, and the kubelet has yet to end the pod")),
                None,
            );
        }
        let hold = rules::protection(resident, &self.scene.record.options, self.scene.now)
            .or_else(|| (tried.generation >= MAX_GENERATIONS).then(|| keeps_returning(&resident.pod)))
            .or_else(|| awaits_ordinary.then(|| Hold::new("SystemCritical", "it is system-critical, and goes last")));
        match hold {
            Some(hold) => (Some(hold), None),
            None => self.evict(resident, tried),
        }
    }

    /// Evicting would do as well, but a Job would count the pod as failed and run it again.
    fn stop_sidecars(&mut self, resident: &Resident, tried: &Tried) -> Option<Verdict> {
        let wait = rules::task_wait(resident, self.scene);
        let overtime = || Hold::new("StoppingSidecars", "its task has finished, and its sidecars are being stopped");
        let Some(stop) = &tried.sidecars else {
            return Some((wait.or_else(|| Some(overtime())), Some(Action::StopSidecars)));
        };
        let Some((failed, problem)) = &stop.failure else {
            let is_patient = !self.has_come(time::after(stop.began, SIDECAR_PATIENCE));
            return Some((Some(wait.or_else(|| is_patient.then(overtime))?), None));
        };
        let what = format!("its task has finished, but its sidecars could not be stopped: {problem}");
        let hold = rules::bounded_by_wait_for_tasks("SidecarNotStopped", &what, self.scene)?.private();
        let is_due =
            !stop.is_running && !stop.is_futile && self.has_come(time::after(*failed, self.config.retry_interval.0));
        Some((Some(hold), is_due.then_some(Action::StopSidecars)))
    }

    fn evict(&mut self, resident: &'a Resident, tried: &Tried) -> Verdict {
        let is_idle = tried.request == Request::None;
        let is_due = tried.since.filter(|_| is_idle).is_some_and(|since| {
            self.has_come(time::after(since, backoff(tried.refusal.as_ref(), self.config.retry_interval.0)))
        });
        // A budget's refusal is forgotten as soon as anything that it rested on changes.
        let refusal = tried.refusal.as_ref().filter(|it| !it.obstacle.is_budget() || it.basis == Basis::of(resident));
        let is_blocked = self.is_blocked(resident, is_idle);
        let hold = match refusal {
            Some(refusal) if !refusal.obstacle.is_budget() => refused(refusal),
            None if !is_blocked => None,
            _ => Some(self.blocked(resident)),
        };
        let is_wanted = is_due || is_idle && refusal.is_none() && !is_blocked;
        if is_wanted && !is_blocked {
            self.spend(resident);
        }
        (hold, is_wanted.then_some(Action::Evict))
    }

    /// What the Eviction API would say, by the cache.
    fn is_blocked(&self, resident: &Resident, is_idle: bool) -> bool {
        match resident.budgets.as_slice() {
            _ if resident.pod.phase == Phase::Pending => false,
            [] => false,
            [budget] if !needs_disruption(&resident.pod, budget) => false,
            [budget] => {
                let spent = self.spent.get(&*budget.meta.uid).copied().unwrap_or_default();
                // A request of its own has been counted already, but so have its siblings'.
                let by_others = if is_idle { spent } else { 0 };
                budget.observed_generation < budget.meta.generation || budget.disruptions_allowed <= by_others
            }
            _ => true,
        }
    }

    fn spend(&mut self, resident: &'a Resident) {
        if let [budget] = resident.budgets.as_slice()
            && needs_disruption(&resident.pod, budget)
        {
            *self.spent.entry(&budget.meta.uid).or_default() += 1;
        }
    }

    /// The wait for a pod that a budget blocks, which it also puts up for force.
    fn blocked(&mut self, resident: &'a Resident) -> Hold {
        let names = some_of(resident.budgets.iter().map(|budget| &budget.meta.name));
        let (reason, what) = match resident.budgets.as_slice() {
            [] => ("DisruptionBudget", "a disruption budget allows no eviction now".into()),
            [_] => ("DisruptionBudget", format!("its disruption budget {names} allows no eviction now")),
            _ => ("SeveralBudgets", format!("Kubernetes evicts no pod under several disruption budgets ({names})")),
        };
        // Without its budgets, the pod's siblings are unknown.
        let thresholds = self.scene.record.options.override_budgets.filter(|_| !resident.budgets.is_empty());
        let Some(thresholds) = thresholds else {
            return Hold::new(reason, format!("{what}; override_budgets would delete it in stages"));
        };
        let unmet = force::unmet_conditions(resident, &thresholds, self.scene);
        if unmet.is_empty() {
            self.forceable.get_or_insert(&resident.pod.meta.uid);
            return Hold::new(reason, format!("{what}; override_budgets deletes such pods one at a time"));
        }
        self.wake_at(unmet.iter().map(|condition| condition.until).min());
        let until = unmet.iter().map(|condition| condition.until).max();
        Hold::new(reason, format!("{what}; override_budgets waits for {}", some_of(&unmet))).until(until)
    }

    /// If not, the plan is made again when it has.
    fn has_come(&mut self, time: Timestamp) -> bool {
        self.wake_at(Some(time));
        time <= self.scene.now
    }

    fn wake_at(&mut self, time: Option<Timestamp>) {
        self.alarm = time.filter(|time| self.scene.now < *time).into_iter().chain(self.alarm).min();
    }
}

fn needs_disruption(pod: &Pod, budget: &Budget) -> bool {
    let is_healthy = budget.current_healthy >= budget.desired_healthy && budget.desired_healthy > 0;
    pod.phase != Phase::Pending && (pod.ready || !(budget.always_allow_unhealthy || is_healthy))
}

/// How long after the last answer a pod is tried again, whatever the cache says.
fn backoff(refusal: Option<&Refusal>, longest: Duration) -> Duration {
    match refusal {
        Some(refusal) if !refusal.obstacle.is_budget() => {
            let is_lasting =
                matches!(refusal.obstacle, Obstacle::Denied | Obstacle::Forbidden | Obstacle::NamespaceTerminating);
            let first = if is_lasting { Duration::from_secs(1) } else { FIRST_BACKOFF };
            (first * (1 << (refusal.count - 1).min(16))).max(refusal.retry_after).min(longest)
        }
        _ => longest,
    }
}

fn refused(refusal: &Refusal) -> Option<Hold> {
    let (reason, what) = match refusal.obstacle {
        // The cache is about to explain these.
        Obstacle::Gone | Obstacle::Replaced | Obstacle::Conflict if refusal.count < 5 => return None,
        Obstacle::Throttled => ("Throttled", "its eviction was throttled, and is tried again"),
        Obstacle::NamespaceTerminating => ("NamespaceTerminating", "its namespace is being deleted, and it with it"),
        Obstacle::Denied => ("AdmissionDenied", "admission control denies its eviction, which no option overrides"),
        Obstacle::Forbidden => ("Forbidden", "podherd may not evict it"),
        _ => ("EvictionFailed", "its eviction failed, and is tried again"),
    };
    Some(Hold::new(reason, format!("{what}: {}", refusal.message)).private())
}

fn keeps_returning(pod: &Pod) -> Hold {
    let owner = pod.controller.as_ref().map_or("something".into(), |it| format!("the {} {}", it.kind, it.name));
    let how = if pod.tolerates_cordon { "tolerates the cordon" } else { "names the node" };
    let message = format!(
        "{owner} keeps putting back a pod that {how}, so it is evicted no more; \
         change that, or label the pod cluster.x-k8s.io/drain=skip"
    );
    Hold::new("KeepsReturning", message).private()
}
