//! What a task's pod has shown so far, and in which order. Stored with the task, as JSON.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    JobEvidence, Outcome, Roles, Snapshot,
    cause::{Cause, Origin},
    owner::Inquiry,
    stop::{self, Stop, StopKind},
    tail::Tail,
    verdict::Verdict,
};
use crate::{
    api::ContainerRole,
    model::{Container, ContainerKind, Event, Exit, Pod, Text, time},
};

/// Timestamps have whole seconds and come from two clocks.
pub const CLOCK_MARGIN: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    /// In the order in which they were seen.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) causes: Vec<Cause>,
    /// The final exits of main containers, of awaited helpers, and of init containers that failed, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) exits: Vec<SeenExit>,
    /// The containers that still ran after the pod's sandbox had died.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    runs_without_sandbox: Vec<RunWithoutSandbox>,
    /// The verdict that the evidence so far would give if the pod vanished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) provisional: Option<Box<Verdict>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) node_gone_since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) gate: Option<Gate>,
    /// Set once the pod's owner may have ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) inquiry: Option<Box<Inquiry>>,
    #[serde(skip)]
    pub(super) tail: Option<Box<Tail>>,
    /// Only in the evidence of a Job, which has none of the above.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<Box<JobEvidence>>,
    /// When the work was first seen to be over, from which the waits before its verdict count.
    #[serde(skip)]
    pub(super) over_since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decided_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gone_at: Option<Timestamp>,
    /// The verdict was given without seeing how the task ended, so another replica may know better.
    #[serde(skip)]
    pub is_guess: bool,
}

/// The pod's scheduling gates, if it had any. Nothing on a pod says when they were lifted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    Closed,
    OpenedAt(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct RunWithoutSandbox {
    container: Text,
    restart_count: i32,
    since: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeenExit {
    pub container: Text,
    pub is_init: bool,
    #[serde(default)]
    pub is_helper: bool,
    /// The kubelet stops a native sidecar at the end of every pod, so that stop says nothing.
    #[serde(default)]
    pub is_native_sidecar: bool,
    pub exit: Exit,
    pub restart_count: i32,
    /// When the container's run before this one ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous_finish: Option<Timestamp>,
    /// Set if the kubelet ended this run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop: Option<Stop>,
    /// The origins of the causes that were seen before this exit.
    pub seen_after: Vec<Origin>,
    /// Those that were first seen together with it.
    pub seen_with: Vec<Origin>,
    /// The kubelet stops all of a pod's containers before it reports any, so it did not cause this exit.
    pub beside_running: bool,
    pub with_terminal_phase: bool,
}

impl Evidence {
    /// The unfinished task from which a restart would come to the same guess, where the pod is gone and can't show it.
    pub fn before_guess(&self, guessed: &Snapshot) -> Option<(Snapshot, Self)> {
        let provisional = self.provisional.clone().filter(|_| guessed.is_deleted)?;
        Some((guessed.before_verdict(), Self { provisional: Some(provisional), ..Self::default() }))
    }

    /// The outcome that an unfinished task is heading for, if any.
    pub fn likely_outcome(&self) -> Option<&Outcome> {
        self.provisional.as_ref().map(|verdict| &verdict.outcome)
    }

    /// Notes what one version of the pod shows, together with its Events.
    pub(super) fn note(&mut self, pod: &Pod, roles: &Roles<'_>, causes: Vec<Cause>, events: &[&Arc<Event>]) {
        let earlier_causes = self.causes.len();
        for cause in causes {
            self.note_cause(cause);
        }
        self.note_sandbox(pod);
        self.note_exits(pod, roles, earlier_causes);
        self.note_stops(events);
    }

    fn note_cause(&mut self, cause: Cause) {
        match self.causes.iter_mut().find(|known| known.origin == cause.origin) {
            None => self.causes.push(cause),
            // Another Event can turn out to be earlier. Any other later time is a rewrite or an estimate.
            Some(known) if cause.origin == Origin::Event => known.began = known.began.min(cause.began),
            Some(_) => {}
        }
    }

    fn note_sandbox(&mut self, pod: &Pod) {
        let dead_since = pod.no_sandbox.as_ref().and_then(|condition| condition.since);
        for container in &pod.containers {
            let ran_on = dead_since.zip(container.exit()).is_some_and(|(since, exit)| ran_through(exit, since));
            if !container.is_running() && !ran_on {
                continue;
            }
            self.runs_without_sandbox.retain(|run| run.container != container.name);
            if pod.no_sandbox.is_some() {
                self.runs_without_sandbox.push(RunWithoutSandbox {
                    container: container.name.clone(),
                    restart_count: container.restart_count,
                    since: dead_since,
                });
            }
        }
    }

    /// The first `earlier_causes` of the causes were known before this version of the pod.
    fn note_exits(&mut self, pod: &Pod, roles: &Roles<'_>, earlier_causes: usize) {
        let origins = |causes: &[Cause]| causes.iter().map(|cause| cause.origin).collect();
        let (seen_after, seen_with) = self.causes.split_at(earlier_causes);

        self.exits.retain(|seen| pod.container(&seen.container).is_some_and(|now| seen.still_holds(now, pod)));
        let earlier_exits = self.exits.len();
        for (container, role) in roles.iter() {
            if self.exits.iter().any(|seen| seen.container == container.name) {
                continue;
            }
            let Some(exit) = exit_that_counts(pod, roles, container, role) else { continue };
            self.exits.push(SeenExit {
                container: container.name.clone(),
                is_init: role == ContainerRole::Init,
                is_helper: roles.is_awaited(container),
                is_native_sidecar: container.kind == ContainerKind::NativeSidecar,
                exit: exit.clone(),
                restart_count: container.restart_count,
                previous_finish: container.last_exit.as_ref().and_then(|exit| exit.finished),
                stop: None,
                seen_after: origins(seen_after),
                seen_with: origins(seen_with),
                beside_running: runs_undisturbed(pod),
                with_terminal_phase: pod.phase.is_terminal(),
            });
        }
        self.exits[earlier_exits..].sort_by_key(|seen| (!seen.is_init, seen.exit.finished.unwrap_or(Timestamp::MAX)));
    }

    /// Marks the exits that the kubelet brought about. A mark stays after its Events have expired.
    pub(super) fn note_stops(&mut self, events: &[&Arc<Event>]) {
        for seen in &mut self.exits {
            let is_this_run =
                |run: &&RunWithoutSandbox| run.container == seen.container && run.restart_count == seen.restart_count;
            // A dead sandbox fails probes too, so it comes first.
            if let Some(run) = self.runs_without_sandbox.iter().find(is_this_run) {
                seen.stop = Some(Stop { kind: StopKind::SandboxLost, time: run.since, detail: Text::default() });
                continue;
            }
            let Some(stop) = stop::from_events(seen, events) else { continue };
            let says_nothing_new =
                stop.kind == StopKind::Unexplained && (seen.stop.is_some() || seen.is_native_sidecar);
            if !says_nothing_new {
                seen.stop = Some(stop);
            }
        }
    }

    /// Whether an exit counts as the deletion's doing only because the two were first seen together.
    pub(super) fn has_doubt_about_order(&self) -> bool {
        self.exits.iter().any(|seen| seen.seen_with.contains(&Origin::Deletion) && !self.came_first(seen))
    }

    /// The cause that names the task's end.
    pub(super) fn cause(&self) -> Option<&Cause> {
        let first = self.causes.first()?;
        if first.origin == Origin::Event {
            // The status says more than the Event that announced it.
            return self.causes.iter().find(|cause| cause.origin == Origin::Status).or(Some(first));
        }
        Some(first)
    }

    pub(super) fn exit_of(&self, container: &Container) -> Option<&SeenExit> {
        self.exits.iter().find(|seen| seen.container == container.name)
    }

    /// Whether the exit, or the stop that led to it, came before every outside cause. In doubt it did not.
    pub(super) fn came_first(&self, seen: &SeenExit) -> bool {
        !seen.exit.is_lost() && self.causes.iter().all(|cause| seen.is_independent_of(cause))
    }
}

/// The container's exit, if it is final and bears on the verdict.
fn exit_that_counts<'a>(
    pod: &Pod,
    roles: &Roles<'_>,
    container: &'a Container,
    role: ContainerRole,
) -> Option<&'a Exit> {
    match role {
        ContainerRole::Main => pod.final_exit(container),
        ContainerRole::Init => pod.final_exit(container).filter(|exit| {
            // The kubelet can lose an init container long after it has done its work.
            if exit.is_lost() { !roles.mains().any(Container::has_run) } else { !exit.is_clean() }
        }),
        ContainerRole::Helper if roles.is_awaited(container) => pod.final_exit(container),
        // The kubelet restarts a native sidecar until the pod is over.
        ContainerRole::NativeSidecar if roles.is_awaited(container) && pod.phase.is_terminal() => {
            pod.latest_exit(container)
        }
        _ => None,
    }
}

/// Some container runs, and nothing shows that the kubelet is stopping the pod.
pub(super) fn runs_undisturbed(pod: &Pod) -> bool {
    let kubelet_stops_it = pod.disruption.as_ref().is_some_and(|it| it.reason == "TerminationByKubelet");
    !pod.phase.is_terminal() && !kubelet_stops_it && pod.containers.iter().any(Container::is_running)
}

impl SeenExit {
    /// Such as "init container fetch".
    pub fn describe(&self) -> String {
        let kind = match (self.is_init, self.is_helper) {
            (true, _) => "init container",
            (_, true) => "helper container",
            _ => "container",
        };
        format!("{kind} {}", self.container)
    }

    /// Whether `cause` is known not to have brought this exit about.
    fn is_independent_of(&self, cause: &Cause) -> bool {
        match &self.stop {
            None => self.precedes(cause),
            // Someone had the kubelet stop it. Only a deletion can be shown to have come later than that.
            Some(stop) if stop.kind == StopKind::Unexplained => {
                cause.origin == Origin::Deletion && self.precedes(cause)
            }
            Some(stop) => self.precedes(cause) || is_well_before(stop.time, cause),
        }
    }

    fn precedes(&self, cause: &Cause) -> bool {
        let by_clocks = is_well_before(self.exit.finished, cause);
        if self.seen_after.contains(&cause.origin) {
            // Events have a watch of their own, which can be ahead of the pod's.
            return cause.origin == Origin::Event && by_clocks;
        }
        if self.seen_with.contains(&cause.origin) {
            return by_clocks;
        }
        match cause.origin {
            Origin::Deletion | Origin::NodeGone => true,
            Origin::Status | Origin::Event => self.beside_running || by_clocks,
        }
    }

    /// False once the container has been restarted after all, or a lost one has been found.
    fn still_holds(&self, container: &Container, pod: &Pod) -> bool {
        let was_found = self.exit.is_lost() && container.exit().is_some_and(|exit| !exit.is_lost());
        !container.is_running() && container.restart_count <= self.restart_count && !pod.restarting_all && !was_found
    }
}

/// Whether the run began before `moment` and ended after it. The kubelet ends a sandbox only after its containers.
fn ran_through(exit: &Exit, moment: Timestamp) -> bool {
    exit.started.is_some_and(|started| started < moment) && exit.finished.is_some_and(|finished| moment < finished)
}

fn is_well_before(moment: Option<Timestamp>, cause: &Cause) -> bool {
    match (moment, cause.began) {
        (_, Some(began)) if began == Timestamp::MAX => true,
        (Some(moment), Some(began)) => time::after(moment, CLOCK_MARGIN) < began,
        _ => false,
    }
}
