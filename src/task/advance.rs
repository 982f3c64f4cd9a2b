//! (previous task, observation, time) → task.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    Evidence, Mark, Profile, Roles, Rules, cause,
    evidence::runs_undisturbed,
    history::{self, Milestone},
    holdup::{self, Holdup},
    placement,
    profile::CleanedPods,
    template::Sources,
    verdict::{Case, Verdict},
};
use crate::{
    api::{ContainerRole, Fault, Task, TaskState},
    model::{Container, Event, Phase, Pod, State, time},
};

/// How long a verdict waits for the terminal phase, which can bring the cause with it.
const PHASE_WAIT: Duration = Duration::from_secs(10);
/// How long a success waits for the Event that alone would show a storage eviction.
const EVENT_WAIT: Duration = Duration::from_secs(2);
/// After the grace period, the kubelet still has to kill the containers and report it.
const KILL_SLACK: Duration = Duration::from_secs(5);

/// A pod and its surroundings at one moment.
pub struct Observation<'a> {
    pub sources: Sources<'a>,
    pub events: Vec<&'a Arc<Event>>,
    /// This is the pod's last version.
    pub is_gone: bool,
    pub now: Timestamp,
    pub waits: Waits,
}

/// How the waits before a verdict end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waits {
    ByClock,
    /// More recorded input follows, or the pod may have changed unseen.
    Never,
    /// The recorded input has ended.
    Now,
}

/// Something that a profile asks podherd to do to a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Chore {
    FailStart(Mark),
    CleanUp,
}

#[derive(Debug, Default)]
pub struct FollowUp {
    /// When the passing of time alone would change something.
    pub alarm: Option<Timestamp>,
    pub chore: Option<Chore>,
}

pub fn advance(
    task: &mut Task,
    evidence: &mut Evidence,
    seen: &Observation<'_>,
    profile: &Profile,
    rules: &Rules,
) -> FollowUp {
    let pod = seen.sources.pod;
    let roles = rules.roles(pod, Some(profile));
    placement::describe(task, seen.sources, &roles, profile);
    let mut step = Step { task, evidence, seen, pod, roles: &roles, profile, follow_up: FollowUp::default() };
    if !step.task.state().is_terminal() {
        step.weigh(rules.node_lost_after);
    }
    if step.task.state().is_terminal() {
        step.task.stop_confirmed |= step.is_stop_confirmed();
        step.plan_cleanup();
    }
    let follow_up = step.follow_up;
    task.pod_deleted = seen.is_gone;
    evidence.gone_at = seen.is_gone.then(|| evidence.gone_at.unwrap_or(seen.now));
    follow_up
}

/// Ends a task whose pod was deleted unseen.
pub fn vanish(task: &mut Task, evidence: &mut Evidence, now: Timestamp) {
    if !task.state().is_terminal() {
        let verdict = evidence.provisional.take().map_or_else(Verdict::lost, |verdict| *verdict);
        task.stop_confirmed = verdict.outcome.is_success();
        conclude(task, evidence, verdict, Vec::new(), now);
    }
    task.pod_deleted = true;
    evidence.gone_at.get_or_insert(now);
}

fn conclude(
    task: &mut Task,
    evidence: &mut Evidence,
    verdict: Verdict,
    mut milestones: Vec<Milestone>,
    now: Timestamp,
) {
    let Verdict { outcome, container, exit_code, time, .. } = verdict;
    milestones.push((outcome.state.try_into().unwrap_or(TaskState::Lost), time));
    history::enter(task, &milestones, now);
    (task.reason, task.message, task.reason_container) = (outcome.reason.into(), outcome.message, container.into());
    (task.fault, task.retryable) = (outcome.fault, outcome.fault == Fault::Infrastructure as i32);
    (task.exit_code, task.stuck) = (exit_code, false);
    *evidence = Evidence { decided_at: Some(now), ..Evidence::default() };
}

struct Step<'a> {
    task: &'a mut Task,
    evidence: &'a mut Evidence,
    seen: &'a Observation<'a>,
    pod: &'a Pod,
    roles: &'a Roles<'a>,
    profile: &'a Profile,
    follow_up: FollowUp,
}

impl Step<'_> {
    fn weigh(&mut self, node_lost_after: Duration) {
        let (pod, now) = (self.pod, self.seen.now);
        if self.seen.sources.node.is_some() {
            self.evidence.node_gone_since = None;
        }
        // A kubelet can register its node anew and keep its pods, so a deleted node gets a moment.
        let node_gone_since = self.evidence.node_gone_since;
        let node_lost = node_gone_since.filter(|since| self.is_wait_over(time::after(*since, node_lost_after)));
        let mut causes = [
            cause::from_status(pod),
            cause::from_events(&self.seen.events),
            cause::from_deletion(pod, self.seen.is_gone, node_gone_since.is_some()),
            node_lost.map(|since| cause::node_gone(pod, since)),
        ];
        if let [Some(status), _, Some(deletion), _] = &causes
            && deletion.began < status.began
            && cause::exact_deletion_time(pod).is_some()
        {
            // Both show at once, and the deletion's time is no estimate.
            causes.swap(0, 2);
        }
        self.evidence.note(pod, self.roles, causes.into_iter().flatten());
        self.task.started |= self.has_started();

        let case = Case { pod, roles: self.roles, profile: self.profile, evidence: self.evidence };
        let (verdict, is_over) = (case.verdict(), case.is_over());
        let is_interrupted =
            self.evidence.cause().is_some() && !is_over || verdict.as_ref().is_some_and(|it| it.was_interrupted);
        let milestones = self.milestones(is_interrupted);
        match verdict {
            Some(verdict) if self.seen.is_gone || node_lost.is_some() || self.is_due(&verdict, is_over) => {
                conclude(self.task, self.evidence, verdict, milestones, now);
            }
            verdict => {
                history::enter(self.task, &milestones, now);
                self.report_progress(verdict.as_ref());
                self.evidence.provisional = verdict.map(Box::new);
            }
        }
    }

    /// Whether `deadline` has passed. If not, the task is looked at again then.
    fn has_come(&mut self, deadline: Timestamp) -> bool {
        self.alarm_unless(deadline <= self.seen.now, deadline)
    }

    /// As `has_come`, for a deadline that would end the task.
    fn is_wait_over(&mut self, deadline: Timestamp) -> bool {
        self.alarm_unless(deadline <= self.seen.now && self.seen.waits != Waits::Never, deadline)
    }

    fn alarm_unless(&mut self, is_time: bool, alarm: Timestamp) -> bool {
        if !is_time {
            self.follow_up.alarm = self.follow_up.alarm.into_iter().chain([alarm]).min();
        }
        is_time
    }

    fn has_started(&self) -> bool {
        // Some virtual kubelets report a phase and no containers.
        let by_phase = matches!(self.pod.phase, Phase::Running | Phase::Succeeded);
        self.roles.mains().any(Container::has_run)
            || by_phase && self.pod.containers.iter().all(|it| it.state == State::Unreported)
    }

    fn milestones(&self, is_interrupted: bool) -> Vec<Milestone> {
        let (pod, started) = (self.pod, self.task.started);
        let was_taken_up =
            started || pod.start_time.is_some() || pod.containers.iter().any(|it| it.state != State::Unreported);
        let first_start = self.roles.mains().filter(|main| main.has_run()).filter_map(Container::started_at).min();
        let interrupted_at =
            self.evidence.cause().and_then(|cause| cause.began).filter(|began| *began != Timestamp::MAX);
        [
            (true, TaskState::Pending, pod.meta.created),
            (was_taken_up || !pod.node.is_empty(), TaskState::Scheduled, pod.scheduled_at.or(pod.meta.created)),
            (was_taken_up, TaskState::Starting, pod.start_time),
            (started, TaskState::Running, first_start),
            (is_interrupted, TaskState::Terminating, interrupted_at),
        ]
        .into_iter()
        .filter_map(|(reached, state, time)| reached.then_some((state, time)))
        .collect()
    }

    fn is_due(&mut self, verdict: &Verdict, is_over: bool) -> bool {
        if !is_over {
            self.evidence.settling_since = None;
            let give_up_at = self.kill_deadline().zip(self.profile.give_up_terminating_after);
            return give_up_at.is_some_and(|(deadline, patience)| self.is_wait_over(time::after(deadline, patience)));
        }
        let wait = match self.pod.phase.is_terminal() {
            false if runs_undisturbed(self.pod) => return true,
            false => PHASE_WAIT,
            true if self.may_be_storage_eviction(verdict) => EVENT_WAIT,
            true => return true,
        };
        let since = *self.evidence.settling_since.get_or_insert(self.seen.now);
        self.seen.waits == Waits::Now || self.is_wait_over(time::after(since, wait))
    }

    /// A container that exits by itself shows that before the phase does. An evicted one shows both at once.
    fn may_be_storage_eviction(&self, verdict: &Verdict) -> bool {
        let is_recent = verdict.time.is_some_and(|exit| time::between(exit, self.seen.now) < Duration::from_secs(30));
        self.pod.has_storage_limit
            && verdict.outcome.is_success()
            && is_recent
            && self.evidence.exits.iter().any(|seen| seen.with_terminal_phase)
    }

    /// When the containers of a task that is being stopped should be dead.
    fn kill_deadline(&self) -> Option<Timestamp> {
        let began = self.evidence.cause()?.began;
        self.pod.deletion.map(|deletion| deletion.deadline).or_else(|| Some(time::after(began?, self.pod.grace_period)))
    }

    /// Says what an unfinished task is heading for or waiting on.
    fn report_progress(&mut self, verdict: Option<&Verdict>) {
        let heading_for = verdict.filter(|verdict| !verdict.outcome.is_success()).map(|verdict| Holdup {
            reason: verdict.outcome.reason.clone(),
            message: verdict.outcome.message.clone(),
            container: verdict.container.clone(),
            ..Holdup::default()
        });
        let holdup = heading_for
            .or_else(|| holdup::of_node(self.pod, self.seen.sources.node, self.evidence.node_gone_since.is_some()))
            .or_else(|| holdup::of_pod(self.pod, self.roles, &self.seen.events, self.seen.now));
        self.task.stuck = match (self.task.state(), &holdup) {
            (TaskState::Terminating, _) => {
                self.kill_deadline().is_some_and(|deadline| self.has_come(time::after(deadline, KILL_SLACK)))
            }
            (state, Some(holdup)) if state < TaskState::Running && verdict.is_none() => self.is_start_stuck(holdup),
            _ => false,
        };
        let Holdup { reason, message, container, .. } = holdup.unwrap_or_default();
        (self.task.reason, self.task.message, self.task.reason_container) = (reason.into(), message, container.into());
    }

    fn is_start_stuck(&mut self, holdup: &Holdup) -> bool {
        let has_expired = holdup.expires().is_some_and(|expires| self.has_come(expires));
        let deadline =
            holdup::last_progress(self.pod, self.roles).map(|since| time::after(since, self.profile.stuck_after));
        let is_stuck =
            !has_expired && !holdup.is_deliberate() && deadline.is_some_and(|deadline| self.has_come(deadline));
        if is_stuck && self.profile.fail_stuck_start && deadline.is_some_and(|deadline| holdup.is_certain_at(deadline))
        {
            let mark = Mark::StuckStart { reason: holdup.reason.clone(), note: holdup.message.as_str().into() };
            self.follow_up.chore = Some(Chore::FailStart(mark));
        }
        is_stuck
    }

    fn is_stop_confirmed(&self) -> bool {
        let pod = self.pod;
        // The control plane fails the pods of a dead node without hearing from its kubelet.
        let by_control_plane =
            pod.reason == "NodeLost" || pod.disruption.as_ref().is_some_and(|it| it.reason == "DeletionByPodGC");
        let kubelet_is_done = pod.phase.is_terminal() && !by_control_plane;
        let has_stopped = |main: &Container| match &main.state {
            State::Running { .. } => pod.phase == Phase::Succeeded,
            State::Terminated(exit) if exit.is_lost() => kubelet_is_done && !self.task.started,
            State::Terminated(_) => kubelet_is_done || pod.final_exit(main).is_some(),
            State::Waiting { .. } | State::Unreported => kubelet_is_done || pod.node.is_empty(),
        };
        self.roles.mains().all(has_stopped)
    }

    fn plan_cleanup(&mut self) {
        let cleanup = self.profile.cleanup;
        let is_wanted = match cleanup.pods {
            CleanedPods::None => false,
            CleanedPods::Completed => self.task.state() == TaskState::Succeeded,
            CleanedPods::All => true,
        };
        // A Job counts its pods, and a helper may still hold the task's output.
        let is_needed = || {
            let helper_runs =
                self.roles.having(ContainerRole::Helper).any(|helper| self.pod.final_exit(helper).is_none());
            self.pod.is_controlled_by("Job") || helper_runs && !self.pod.phase.is_terminal()
        };
        if is_wanted && !self.seen.is_gone && self.pod.deletion.is_none() && !is_needed() {
            let due = time::after(self.evidence.decided_at.unwrap_or(self.seen.now), cleanup.after.0);
            self.follow_up.chore = self.has_come(due).then_some(Chore::CleanUp);
        }
    }
}
