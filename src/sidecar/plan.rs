//! Whether a pod's sidecars may be stopped now, and how.

use std::time::Duration;

use super::{
    Catalog,
    reason::*,
    ways::{self, Way},
};
use crate::{
    api::ContainerRole,
    cluster::Manifest,
    error::{Error, Result},
    model::{Container, Exit, Pod, State, Text},
    task::Roles,
};

/// What becomes of each sidecar, in the order of stopping.
pub type Plan = Vec<(Text, Fate)>;

pub enum Fate {
    Stop(Box<Target>),
    /// It has ended for good, with this code.
    Ended(i32),
    Skip(&'static str),
}

pub struct Target {
    pub container: Container,
    /// Its catalog entry's name.
    pub kind: String,
    pub ways: Vec<Way>,
    pub stops_last: bool,
    pub exit_timeout: Option<Duration>,
    /// Its probes pass, or it has none.
    pub is_ready: bool,
}

/// One version of a pod.
pub struct Subject<'a> {
    pub pod: &'a Pod,
    pub manifest: &'a Manifest,
    pub roles: Roles<'a>,
    pub catalog: &'a Catalog,
}

impl Subject<'_> {
    /// Plans for the `wanted` sidecars, or for all if there are none. Fails unless each of them can go now.
    pub fn plan(&self, wanted: &[String]) -> Result<Plan> {
        wanted.iter().try_for_each(|name| self.require_sidecar(name))?;
        let is_wanted = |it: &Container| wanted.is_empty() || wanted.iter().any(|name| it.name == name);
        // Before the work is looked at, since no wait would help.
        live_sidecars(self.pod, &self.roles).filter(|it| is_wanted(it)).try_for_each(require_staying_down)?;
        require_work_done(self.pod, &self.roles)?;
        // For all we know, such a container is still at work and needs the others.
        let is_unknown = |it: &&Container| !ways::is_known(self.pod, it, self.catalog.entry_for(it));
        if let Some(unknown) = live_sidecars(self.pod, &self.roles).find(is_unknown) {
            return Err(ways::unknown(unknown));
        }

        let mut plan = Plan::new();
        for (container, role) in self.roles.iter() {
            let fate = match (role, self.pod.final_exit(container)) {
                (ContainerRole::NativeSidecar, _) => Fate::Skip("it is a native sidecar, which the kubelet stops"),
                (ContainerRole::Sidecar, _) if !is_wanted(container) => Fate::Skip("the request does not name it"),
                (ContainerRole::Sidecar, Some(exit)) => Fate::Ended(exit.code),
                (ContainerRole::Sidecar, None) if self.pod.phase.is_terminal() => Fate::Skip("the pod has ended"),
                (ContainerRole::Sidecar, None) => Fate::Stop(Box::new(self.target(container)?)),
                _ => continue,
            };
            plan.push((container.name.clone(), fate));
        }
        plan.sort_by_key(|(_, fate)| fate.target().map(|target| target.stops_last));
        Ok(plan)
    }

    fn target(&self, container: &Container) -> Result<Target> {
        let entry = self.catalog.entry_for(container);
        Ok(Target {
            ways: ways::find(self.pod, self.manifest, container, entry)?,
            container: container.clone(),
            kind: entry.map_or("annotated", |entry| &entry.name).into(),
            stops_last: entry.is_some_and(|entry| entry.stops_last()),
            exit_timeout: entry.and_then(|entry| entry.exit_timeout).map(|period| period.0),
            is_ready: self.manifest.is_ready(&container.name),
        })
    }

    fn require_sidecar(&self, name: &str) -> Result<()> {
        let what = match self.roles.iter().find(|(container, _)| container.name == name) {
            None => return Err(Error::invalid("containers", format!("the pod has no container {name}"))),
            Some((_, ContainerRole::Sidecar | ContainerRole::NativeSidecar)) => return Ok(()),
            Some((_, role)) => describe(role),
        };
        Err(Error::precondition(NOT_A_SIDECAR, format!("the {what} {name} is not a sidecar, and is never stopped")))
    }
}

impl Fate {
    pub fn target(&self) -> Option<&Target> {
        match self {
            Self::Stop(target) => Some(target),
            _ => None,
        }
    }
}

/// The sidecars that keep the pod from ending.
pub fn live_sidecars<'a>(pod: &'a Pod, roles: &Roles<'a>) -> impl Iterator<Item = &'a Container> {
    roles.having(ContainerRole::Sidecar).filter(|sidecar| is_live(pod, sidecar))
}

/// Fails while a main container or a helper waits, runs or will restart.
pub fn require_work_done(pod: &Pod, roles: &Roles<'_>) -> Result<()> {
    let mut workers = roles.iter().filter(|(_, role)| matches!(role, ContainerRole::Main | ContainerRole::Helper));
    let Some((worker, role)) = workers.find(|(worker, _)| is_live(pod, worker)) else { return Ok(()) };
    let doing = match &worker.state {
        State::Running { .. } => "still runs",
        _ if worker.exit().is_some() || worker.last_exit.is_some() => "will be restarted",
        _ => "has not started",
    };
    let message = format!("the {} {} {doing}; call again once it has ended", describe(role), worker.name);
    Err(Error::precondition(WORK_NOT_DONE, message))
}

fn is_live(pod: &Pod, container: &Container) -> bool {
    !pod.phase.is_terminal() && pod.final_exit(container).is_none()
}

fn require_staying_down(sidecar: &Container) -> Result<()> {
    // Its exit code can't be known beforehand, so any such rule might run the task again.
    let why = if sidecar.restart_rules.iter().any(|rule| rule.restarts_all) {
        "a rule in its restartPolicyRules could restart the whole pod"
    } else if sidecar.restarts_after(&Exit::default()) {
        "under restartPolicy Always, or its restartPolicyRules, it would come back; use Never or OnFailure"
    } else {
        return Ok(());
    };
    Err(Error::precondition(SIDECAR_RESTARTS, format!("{} can't be stopped: {why}", sidecar.name)))
}

fn describe(role: ContainerRole) -> &'static str {
    match role {
        ContainerRole::Main => "main container",
        ContainerRole::Init => "init container",
        _ => "helper container",
    }
}
