//! Decides whether a pod's sidecars may be stopped now, and how. No I/O, and time is an argument.
//!
//! `methods` finds how one sidecar can be told to quit, `quitting` picks what to try next and reads what became of it,
//! and `shutdown_steps` words all that for callers.

pub mod endpoint;
mod istio;
pub mod methods;
pub mod quitting;
pub mod shutdown_steps;

use std::time::Duration;

use self::methods::Method;
use super::config::Catalog;
use crate::{
    api::ContainerRole,
    model::{Container, ContainerKind, Exit, Manifest, Pod, State, Text},
    task::Roles,
};

/// Each sidecar's name and what to do with it, in the order of stopping.
pub type ShutdownPlan = Vec<(Text, SidecarDecision)>;

pub enum SidecarDecision {
    Stop(Box<SidecarTarget>),
    /// It has ended for good, with this exit code.
    Ended(i32),
    /// It is left alone, for this reason.
    Skip(&'static str),
}

/// A sidecar to stop.
pub struct SidecarTarget {
    pub container: Container,
    /// Its catalog entry's name.
    pub kind: String,
    /// At least one, in the order in which to try them.
    pub methods: Vec<Method>,
    pub stops_last: bool,
    pub exit_timeout: Option<Duration>,
    /// Zero where it holds none of the task's data.
    pub flush_time: Duration,
    /// Its probes pass, or it has none.
    pub is_ready: bool,
}

/// What a plan is made from: one version of a pod.
pub struct Input<'a> {
    pub pod: &'a Pod,
    pub manifest: &'a Manifest,
    pub roles: Roles<'a>,
    pub catalog: &'a Catalog,
}

impl Input<'_> {
    /// The sidecars that a plan would stop, or why it would fail, with the work taken as done.
    pub fn outlook(&self) -> Result<Vec<SidecarTarget>, ShutdownFailure> {
        let to_stop = sidecars_to_stop(self.pod, &self.roles, self.catalog);
        to_stop.iter().try_for_each(|sidecar| require_staying_down(sidecar))?;
        self.require_all_known()?;
        self.require_configured(&to_stop)?;
        to_stop.into_iter().map(|sidecar| self.target(sidecar)).collect()
    }

    /// Plans for the `wanted` sidecars, or for all if there are none. Fails unless each of them can go now.
    pub fn plan(&self, wanted: &[String]) -> Result<ShutdownPlan, ShutdownFailure> {
        for name in wanted {
            self.require_sidecar(name)?;
        }
        let is_wanted = |it: &Container| wanted.is_empty() || wanted.iter().any(|name| it.name == name);
        let mut to_stop = sidecars_to_stop(self.pod, &self.roles, self.catalog);
        to_stop.retain(|sidecar| is_wanted(sidecar));
        // Checks for restarts before unfinished work, since no wait would help with those.
        for sidecar in &to_stop {
            require_staying_down(sidecar)?;
        }
        require_work_done(self.pod, &self.roles)?;
        self.require_all_known()?;
        self.require_configured(&to_stop)?;

        let mut plan = ShutdownPlan::new();
        for (container, role) in self.roles.iter() {
            let decision = match (role, self.pod.final_exit(container)) {
                (ContainerRole::NativeSidecar, _) => {
                    SidecarDecision::Skip("it is a native sidecar, which the kubelet stops")
                }
                (ContainerRole::Sidecar, _) if !is_wanted(container) => {
                    SidecarDecision::Skip("the request does not name it")
                }
                (ContainerRole::Sidecar, Some(exit)) => SidecarDecision::Ended(exit.code),
                (ContainerRole::Sidecar, None) if self.pod.phase.is_terminal() => {
                    SidecarDecision::Skip("the pod has ended")
                }
                (ContainerRole::Sidecar, None) if exits_by_itself(container, self.catalog) => {
                    SidecarDecision::Skip("it exits by itself once the pod's other containers have ended")
                }
                (ContainerRole::Sidecar, None) => SidecarDecision::Stop(Box::new(self.target(container)?)),
                _ => continue,
            };
            plan.push((container.name.clone(), decision));
        }
        plan.sort_by_key(|(_, decision)| decision.target().map(|target| target.stops_last));
        Ok(plan)
    }

    fn target(&self, container: &Container) -> Result<SidecarTarget, ShutdownFailure> {
        let entry = self.catalog.entry_for(container);
        Ok(SidecarTarget {
            methods: methods::find(self.pod, self.manifest, container, entry)?,
            container: container.clone(),
            kind: entry.map_or("annotated", |entry| &entry.name).into(),
            stops_last: entry.is_some_and(|entry| entry.stops_last()),
            exit_timeout: entry.and_then(|entry| entry.exit_timeout).map(|period| period.0),
            flush_time: self.catalog.flush_time(container),
            is_ready: self.manifest.is_ready(&container.name),
        })
    }

    fn require_sidecar(&self, name: &str) -> Result<(), ShutdownFailure> {
        match self.roles.iter().find(|(container, _)| container.name == name) {
            None => {
                Err(ShutdownFailure::new(ShutdownReason::NoSuchContainer, format!("the pod has no container {name}")))
            }
            Some((_, ContainerRole::Sidecar | ContainerRole::NativeSidecar)) => Ok(()),
            Some((_, role)) => {
                let message = format!("the {} {name} is not a sidecar, and is never stopped", describe(role));
                Err(ShutdownFailure::new(ShutdownReason::NotASidecar, message))
            }
        }
    }

    /// Fails while an unknown container is live. It may still be at work, and need the other sidecars.
    fn require_all_known(&self) -> Result<(), ShutdownFailure> {
        for sidecar in live_sidecars(self.pod, &self.roles) {
            if self.catalog.entry_for(sidecar).is_none() && !methods::is_annotated(self.pod, sidecar) {
                return Err(methods::unknown(sidecar));
            }
        }
        Ok(())
    }

    /// Fails if one of the sidecars is in the catalog without a method. The message covers all of them, so
    /// that one round of configuration is enough.
    fn require_configured(&self, sidecars: &[&Container]) -> Result<(), ShutdownFailure> {
        let lacks_method = |sidecar: &&Container| {
            self.catalog.entry_for(sidecar).is_some_and(|entry| methods::is_unconfigured(self.pod, sidecar, entry))
        };
        if !sidecars.iter().any(lacks_method) {
            return Ok(());
        }
        let mut problems = Vec::new();
        let mut stoppable = Vec::new();
        for sidecar in sidecars {
            match self.target(sidecar) {
                Ok(_) => stoppable.push(sidecar.name.as_str()),
                Err(failure) => problems.push(failure.message),
            }
        }
        if !stoppable.is_empty() {
            problems.push(format!("podherd can stop {}, but stops none until it can stop all", stoppable.join(", ")));
        }
        Err(ShutdownFailure::new(ShutdownReason::NoWayToStop, problems.join(". ")))
    }
}

impl SidecarDecision {
    pub fn target(&self) -> Option<&SidecarTarget> {
        match self {
            Self::Stop(target) => Some(target),
            Self::Ended(_) | Self::Skip(_) => None,
        }
    }
}

/// The sidecars that keep the pod from ending until they are told to quit.
pub fn sidecars_to_stop<'a>(pod: &'a Pod, roles: &Roles<'a>, catalog: &Catalog) -> Vec<&'a Container> {
    live_sidecars(pod, roles).filter(|sidecar| !exits_by_itself(sidecar, catalog)).collect()
}

/// How long the slowest of these sidecars may take to flush.
pub fn flush_time(sidecars: &[&Container], catalog: &Catalog) -> Duration {
    sidecars.iter().map(|sidecar| catalog.flush_time(sidecar)).max().unwrap_or_default()
}

/// Whether the work has succeeded, and the task's result now depends on a native helper alone.
///
/// The kubelet ends such a helper only after the regular sidecars, so their stop can't wait for the verdict.
pub fn only_native_helper_remains(pod: &Pod, roles: &Roles<'_>) -> bool {
    let has_succeeded = |container: &Container| pod.final_exit(container).is_some_and(Exit::is_clean);
    let (native, regular): (Vec<_>, Vec<_>) = roles.awaited().partition(|it| it.kind == ContainerKind::NativeSidecar);
    !pod.phase.is_terminal() && !native.is_empty() && roles.mains().chain(regular).all(has_succeeded)
}

fn exits_by_itself(sidecar: &Container, catalog: &Catalog) -> bool {
    catalog.entry_for(sidecar).is_some_and(|entry| entry.exits_by_itself())
}

fn live_sidecars<'a>(pod: &'a Pod, roles: &Roles<'a>) -> impl Iterator<Item = &'a Container> {
    roles.having(ContainerRole::Sidecar).filter(|sidecar| is_live(pod, sidecar))
}

/// Fails while a main container or a helper waits, runs or will restart.
pub fn require_work_done(pod: &Pod, roles: &Roles<'_>) -> Result<(), ShutdownFailure> {
    let mut workers = roles.iter().filter(|(_, role)| matches!(role, ContainerRole::Main | ContainerRole::Helper));
    let Some((worker, role)) = workers.find(|(worker, _)| is_live(pod, worker)) else { return Ok(()) };
    let doing = match &worker.state {
        State::Running { .. } => "still runs",
        _ if worker.exit().is_some() || worker.last_exit.is_some() => "will be restarted",
        _ => "has not started",
    };
    let message = format!("the {} {} {doing}; call again once it has ended", describe(role), worker.name);
    Err(ShutdownFailure::new(ShutdownReason::WorkNotDone, message))
}

fn is_live(pod: &Pod, container: &Container) -> bool {
    !pod.phase.is_terminal() && pod.final_exit(container).is_none()
}

/// Fails if the kubelet would restart the sidecar, or the whole pod, after its exit.
fn require_staying_down(sidecar: &Container) -> Result<(), ShutdownFailure> {
    // Any rule that restarts all containers counts, since the sidecar's exit code can't be known beforehand.
    let why = if sidecar.restart_rules.iter().any(|rule| rule.restarts_all) {
        "a rule in its restartPolicyRules could restart the whole pod"
    } else if sidecar.restarts_after(&Exit::default()) {
        "under restartPolicy Always, or its restartPolicyRules, it would come back; use Never or OnFailure"
    } else {
        return Ok(());
    };
    Err(ShutdownFailure::new(ShutdownReason::SidecarRestarts, format!("{} can't be stopped: {why}", sidecar.name)))
}

fn describe(role: ContainerRole) -> &'static str {
    match role {
        ContainerRole::Main => "main container",
        ContainerRole::Init => "init container",
        _ => "helper container",
    }
}

/// Why a pod's sidecars may not be stopped, or did not stop.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ShutdownFailure {
    pub reason: ShutdownReason,
    pub message: String,
}

impl ShutdownFailure {
    pub fn new(reason: ShutdownReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

/// As text, this is the `ErrorInfo.reason`, which is part of the contract. docs/reference.md explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE", const_into_str)]
pub enum ShutdownReason {
    ApiServerForbade,
    CacheStale,
    CallerForbidden,
    #[strum(serialize = "INVALID_FIELD")]
    NoSuchContainer,
    NoWayToStop,
    NotASidecar,
    PodNotFound,
    QuitEndpointOff,
    QuitFailed,
    QuitTimedOut,
    SidecarNotStarted,
    SidecarRestarts,
    SidecarStillRunning,
    SidecarTooOld,
    SidecarUnknown,
    WorkNotDone,
}
