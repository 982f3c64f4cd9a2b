//! What a task's pod has shown so far, and in which order. Stored with the task, as JSON.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    cause::{Cause, CauseOrigin},
    roles::Roles,
    seen_exit::{SeenExit, Stop, StopKind, stop_from_events, stop_from_probes},
    verdict::{Outcome, Verdict},
    waiting::Waiting,
};
use crate::{
    api::ContainerRole,
    model::{Container, ContainerKind, Event, Exit, Pod, Text},
    work::{EndTimes, KeptEvidence, Snapshot},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskEvidence {
    /// In the order in which they were seen.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) causes: Vec<Cause>,
    /// The final exits of main containers, of awaited helpers, and of init containers that failed, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) exits: Vec<SeenExit>,
    /// The containers that still ran after the pod's sandbox had died.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) runs_without_sandbox: Vec<RunWithoutSandbox>,
    /// What a container was waiting for when the first cause showed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) holdup: Option<Box<Waiting>>,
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
    /// When the restart of all containers that is under way was first seen.
    #[serde(skip)]
    pub(super) restarting_since: Option<Box<Timestamp>>,
    #[serde(skip)]
    pub(super) tail: Option<Box<AskedTail>>,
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
pub struct RunWithoutSandbox {
    container: Text,
    restart_count: i32,
    since: Option<Timestamp>,
}

/// What has been found out about the owner's part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inquiry {
    /// The latest that the pod's deletion or failure can have begun.
    pub began: Timestamp,
    /// When podherd first saw it, from which the waits count.
    pub asked_at: Timestamp,
    pub answer: Option<Verdict>,
    /// Its Job was suspended at the time. That is the answer unless Kueue gives a cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Outcome>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TailTiming {
    /// The container is being stopped, and its pod will go with it. Read until it has exited.
    Follow,
    /// The container has just exited, and the verdict waits.
    Now,
    /// It exited a while ago, as in a first list.
    Later,
}

/// The latest request for a task's log. It is not stored.
#[derive(Clone, Debug, PartialEq)]
pub struct AskedTail {
    pub container: Text,
    pub timing: TailTiming,
    pub asked_at: Timestamp,
    pub is_done: bool,
}

impl KeptEvidence for TaskEvidence {
    fn of_times(times: EndTimes) -> Self {
        Self { decided_at: Some(times.decided_at), gone_at: Some(times.gone_at), ..Self::default() }
    }

    fn decided_at(&self) -> Option<Timestamp> {
        self.decided_at
    }

    fn gone_at(&self) -> Option<Timestamp> {
        self.gone_at
    }

    fn own_times(&mut self) -> impl Iterator<Item = &mut Timestamp> {
        let gate_opened = match &mut self.gate {
            Some(Gate::OpenedAt(time)) => Some(time),
            _ => None,
        };
        let times = [
            self.node_gone_since.as_mut(),
            gate_opened,
            self.restarting_since.as_deref_mut(),
            self.inquiry.as_mut().map(|inquiry| &mut inquiry.asked_at),
            self.tail.as_mut().map(|tail| &mut tail.asked_at),
            self.over_since.as_mut(),
            self.decided_at.as_mut(),
            self.gone_at.as_mut(),
        ];
        times.into_iter().flatten()
    }
}

impl TaskEvidence {
    /// The unfinished task from which a restart would come to the same guess, where the pod is gone and can't show it.
    pub fn before_guess(&self, guessed: &Snapshot) -> Option<(Snapshot, Self)> {
        let provisional = self.provisional.clone().filter(|_| guessed.is_deleted)?;
        Some((guessed.before_verdict(), Self { provisional: Some(provisional), ..Self::default() }))
    }

    /// When the node of an unfinished task was seen to be deleted.
    pub fn node_gone_since(&self) -> Option<Timestamp> {
        self.node_gone_since
    }

    /// The outcome that an unfinished task is heading for, if any.
    pub fn likely_outcome(&self) -> Option<&Outcome> {
        self.provisional.as_ref().map(|verdict| &verdict.outcome)
    }

    /// Notes what one version of the pod shows, together with its Events.
    pub(super) fn note(&mut self, pod: &Pod, roles: &Roles<'_>, causes: Vec<Cause>, events: &[Event]) {
        let earlier_causes = self.causes.len();
        for cause in causes {
            self.note_cause(cause);
        }
        self.note_sandbox(pod);
        self.note_exits(pod, roles, earlier_causes);
        self.note_stops(Some(pod), events);
    }

    fn note_cause(&mut self, cause: Cause) {
        match self.causes.iter_mut().find(|known| known.origin == cause.origin) {
            None => self.causes.push(cause),
            // Another Event can turn out to be earlier. Any other later time is a rewrite or an estimate.
            Some(known) if cause.origin == CauseOrigin::Event => known.began = known.began.min(cause.began),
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
    pub(super) fn note_stops(&mut self, pod: Option<&Pod>, events: &[Event]) {
        for seen in &mut self.exits {
            let is_this_run =
                |run: &&RunWithoutSandbox| run.container == seen.container && run.restart_count == seen.restart_count;
            // A dead sandbox fails probes too, so it comes first.
            if let Some(run) = self.runs_without_sandbox.iter().find(is_this_run) {
                seen.stop = Some(Stop { kind: StopKind::SandboxLost, time: run.since, detail: Text::default() });
                continue;
            }
            let from_probes = || stop_from_probes(seen, pod?.container(&seen.container)?, events);
            let Some(stop) = stop_from_events(seen, events).or_else(from_probes) else { continue };
            let says_nothing_new =
                stop.kind == StopKind::Unexplained && (seen.stop.is_some() || seen.is_native_sidecar);
            if !says_nothing_new {
                seen.stop = Some(stop);
            }
        }
    }

    /// Whether an exit counts as the deletion's doing only because the two were first seen together.
    pub(super) fn has_doubt_about_order(&self) -> bool {
        self.exits.iter().any(|seen| seen.seen_with.contains(&CauseOrigin::Deletion) && !self.came_first(seen))
    }

    /// The cause that names the task's end.
    pub(super) fn cause(&self) -> Option<&Cause> {
        let first = self.causes.first()?;
        if first.origin == CauseOrigin::Event {
            // The status says more than the Event that announced it.
            return self.causes.iter().find(|cause| cause.origin == CauseOrigin::Status).or(Some(first));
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
        ContainerRole::Helper if roles.is_needed(container) => pod.final_exit(container).filter(|exit| {
            let had_ended = |main: &Container| pod.final_exit(main).is_some_and(|it| it.finished < exit.finished);
            !exit.is_clean() && !roles.mains().all(had_ended)
        }),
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

/// Whether the run began before `moment` and ended after it. The kubelet ends a sandbox only after its containers.
fn ran_through(exit: &Exit, moment: Timestamp) -> bool {
    exit.started.is_some_and(|started| started < moment) && exit.finished.is_some_and(|finished| moment < finished)
}
