//! What a task's pod has shown so far, and in which order. Stored in the data directory as JSON.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Roles,
    cause::{Cause, Origin},
    verdict::Verdict,
};
use crate::{
    api::ContainerRole,
    model::{Container, Exit, Pod, Text, time},
};

/// Timestamps have whole seconds and come from two clocks.
const CLOCK_MARGIN: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    /// In the order in which they were seen.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) causes: Vec<Cause>,
    /// The final exits of main containers and of init containers that failed, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) exits: Vec<SeenExit>,
    /// The verdict that the evidence so far would give if the pod vanished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) provisional: Option<Box<Verdict>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) node_gone_since: Option<Timestamp>,
    #[serde(skip)]
    pub(super) settling_since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) decided_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) gone_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeenExit {
    pub container: Text,
    pub is_init: bool,
    pub exit: Exit,
    pub restart_count: i32,
    /// The origins of the causes that were seen before this exit.
    pub seen_after: Vec<Origin>,
    /// Those that were first seen together with it.
    pub seen_with: Vec<Origin>,
    /// The kubelet stops all of a pod's containers before it reports any, so it did not cause this exit.
    pub beside_running: bool,
    pub with_terminal_phase: bool,
}

impl Evidence {
    /// Notes what one version of the pod shows.
    pub(super) fn note(&mut self, pod: &Pod, roles: &Roles<'_>, causes: impl Iterator<Item = Cause>) {
        let origins = |causes: &[Cause]| causes.iter().map(|cause| cause.origin).collect::<Vec<_>>();
        let known = self.causes.len();
        for cause in causes {
            match self.causes.iter_mut().find(|known| known.origin == cause.origin) {
                // A later version's time is a rewrite or an estimate, unless the Event's turns out earlier.
                Some(known) if cause.origin == Origin::Event => known.began = known.began.min(cause.began),
                Some(_) => {}
                None => self.causes.push(cause),
            }
        }
        let (seen_after, seen_with) = self.causes.split_at(known);

        self.exits.retain(|seen| pod.container(&seen.container).is_some_and(|now| seen.still_holds(now, pod)));
        let known = self.exits.len();
        for (container, role) in roles.iter() {
            let Some(exit) = pod.final_exit(container) else { continue };
            let is_init = role == ContainerRole::Init;
            // The kubelet can lose an init container long after it has done its work.
            let init_failed = || {
                if exit.is_lost() {
                    !roles.mains().any(Container::has_run)
                } else {
                    exit.code != 0 || exit.is_oom_kill()
                }
            };
            let counts = role == ContainerRole::Main || is_init && init_failed();
            if counts && self.exits.iter().all(|seen| seen.container != container.name) {
                self.exits.push(SeenExit {
                    container: container.name.clone(),
                    is_init,
                    exit: exit.clone(),
                    restart_count: container.restart_count,
                    seen_after: origins(seen_after),
                    seen_with: origins(seen_with),
                    beside_running: runs_undisturbed(pod),
                    with_terminal_phase: pod.phase.is_terminal(),
                });
            }
        }
        self.exits[known..].sort_by_key(|seen| (!seen.is_init, seen.exit.finished.unwrap_or(Timestamp::MAX)));
    }

    /// The cause that names the task's end.
    pub(super) fn cause(&self) -> Option<&Cause> {
        let first = self.causes.first()?;
        // The status says more than the Event that announced it.
        let fuller = self.causes.iter().find(|cause| first.origin == Origin::Event && cause.origin == Origin::Status);
        fuller.or(Some(first))
    }

    /// Whether the exit came before every outside cause. In doubt it did not.
    pub(super) fn came_first(&self, seen: &SeenExit) -> bool {
        !seen.exit.is_lost() && self.causes.iter().all(|cause| seen.precedes(cause))
    }
}

/// Some container runs, and nothing shows that the kubelet is stopping the pod.
pub(super) fn runs_undisturbed(pod: &Pod) -> bool {
    let kubelet_stops_it = pod.disruption.as_ref().is_some_and(|it| it.reason == "TerminationByKubelet");
    !pod.phase.is_terminal() && !kubelet_stops_it && pod.containers.iter().any(Container::is_running)
}

impl SeenExit {
    fn precedes(&self, cause: &Cause) -> bool {
        let by_clocks = || {
            let times = self.exit.finished.zip(cause.began);
            cause.began == Some(Timestamp::MAX)
                || times.is_some_and(|(exit, began)| time::after(exit, CLOCK_MARGIN) < began)
        };
        let (seen_after, seen_with) = (self.seen_after.contains(&cause.origin), self.seen_with.contains(&cause.origin));
        match cause.origin {
            // Events have a watch of their own, which can be ahead of the pod's.
            Origin::Event if seen_after => by_clocks(),
            _ if seen_after => false,
            _ if seen_with => by_clocks(),
            Origin::Deletion | Origin::NodeGone => true,
            Origin::Status | Origin::Event => self.beside_running || by_clocks(),
        }
    }

    /// False once the container has been restarted after all, or a lost one has been found.
    fn still_holds(&self, container: &Container, pod: &Pod) -> bool {
        let found = self.exit.is_lost() && container.exit().is_some_and(|exit| !exit.is_lost());
        !container.is_running() && container.restart_count <= self.restart_count && !pod.restarting_all && !found
    }
}
