//! Brings one task up to date with one look at its pod.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    cause::{self, Mark},
    deadline,
    evidence::{Gate, TaskEvidence, runs_undisturbed},
    judge::{self, Judge},
    notice,
    observation::{Observation, describe},
    owner,
    profile::CleanedPods,
    restart,
    seen_exit::failed_probes,
    stuck, tail,
    verdict::{Reason, Verdict},
};
use crate::{
    api::{ContainerRole, Fault, Task, TaskState},
    model::{Container, Event, Phase, State, time},
    node_health,
    work::{
        Reads, Timers,
        transitions::{self, ReachedState},
    },
};

/// How long a verdict waits for the terminal phase, which can bring the cause with it.
const PHASE_WAIT: Duration = Duration::from_secs(10);
/// How long a success waits for the Event that alone would show a storage eviction.
const EVICTION_EVENT_WAIT: Duration = Duration::from_secs(2);
/// How long the verdict of a container with a probe or a hook waits for the Event that would show a stop.
const STOP_EVENT_WAIT: Duration = Duration::from_secs(3);
/// The same, where its probe is known to have failed, so that a stop is likely.
const LIKELY_STOP_EVENT_WAIT: Duration = Duration::from_secs(10);
/// How long a failure waits for a container's rule to restart the whole pod.
const RESTART_WAIT: Duration = Duration::from_secs(60);
/// How long the failure of work on a GPU waits for the node to report that the GPU failed first.
const DEVICE_WAIT: Duration = Duration::from_secs(10);

/// A deletion that the task's profile asks podherd for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DueDeletion {
    FailStart(Mark),
    CleanUp,
}

/// Brings the task up to date. Returns the deletion that is due, if one is.
///
/// The task of a pod that is gone ends now, unless its verdict still waits for an Event or for its owner. Until it has
/// ended it does not show as deleted.
pub fn advance(
    task: &mut Task,
    evidence: &mut TaskEvidence,
    seen: &Observation<'_>,
    timers: &mut Timers,
) -> Option<DueDeletion> {
    describe(task, seen);
    notice::update(task, seen, timers);
    if !task.state().is_terminal() {
        let give_up = advance_unfinished(task, evidence, seen, timers);
        if !task.state().is_terminal() {
            return give_up.map(DueDeletion::FailStart);
        }
    }
    if is_stop_confirmed(task, seen) {
        task.stop_confirmed = true;
    }
    task.pod_deleted = seen.is_gone;
    if seen.is_gone {
        evidence.gone_at.get_or_insert(seen.now);
        return None;
    }
    evidence.gone_at = None;

    let cleanup_at = cleanup_time(task, evidence, seen)?;
    timers.has_passed(cleanup_at).then_some(DueDeletion::CleanUp)
}

/// Ends a task whose pod was deleted unseen.
pub fn vanish(task: &mut Task, evidence: &mut TaskEvidence, events: &[Event], now: Timestamp) {
    if !task.state().is_terminal() {
        let mut verdict = evidence.provisional.take().map_or_else(Verdict::lost, |verdict| *verdict);
        if verdict.is_success() {
            // The Event that says otherwise may have come while podherd was down.
            evidence.note_stops(None, events);
            verdict = evidence.exits.iter().find_map(judge::stopped_by_kubelet).unwrap_or(verdict);
        }
        task.stop_confirmed = verdict.is_success();
        conclude(task, evidence, verdict, Vec::new(), now);
        evidence.is_guess = true;
    }
    task.pod_deleted = true;
    evidence.gone_at.get_or_insert(now);
}

/// Gives the verdict if it is due, and otherwise says how the task is doing. Returns the mark for a start to give up.
fn advance_unfinished(
    task: &mut Task,
    evidence: &mut TaskEvidence,
    seen: &Observation<'_>,
    timers: &mut Timers,
) -> Option<Mark> {
    let node_lost_since = check_node(evidence, seen, timers);
    let causes = cause::find(seen, evidence.node_gone_since.is_some(), node_lost_since);
    evidence.note(seen.pod(), &seen.roles, causes, &seen.events);
    note_gate(evidence, seen);
    restart::note_restart_in_place(evidence, seen);
    deadline::remember_holdup(evidence, task);
    if has_started(seen) {
        task.started = true;
    }

    let is_over = Judge { seen, evidence }.is_over();
    if is_over {
        evidence.over_since.get_or_insert(seen.now);
    } else {
        evidence.over_since = None;
    }

    let mut verdict = Judge { seen, evidence }.verdict();
    let mut is_due = false;
    if let Some(verdict) = &mut verdict {
        let has_owners_reason = owner::explain(verdict, evidence, seen, timers);
        deadline::explain(verdict, evidence, seen);
        if let Some(notice) = &task.notice {
            notice::explain(verdict, notice);
        }
        let has_waited = node_lost_since.is_some() || wait_before_verdict(verdict, &Judge { seen, evidence }, timers);
        let has_tail = tail::request(verdict, has_waited, evidence, seen, timers);
        is_due = has_owners_reason && has_waited && has_tail;
    }

    let judge = Judge { seen, evidence };
    let is_being_stopped = evidence.cause().is_some() && !is_over;
    let was_interrupted =
        verdict.as_ref().is_some_and(|verdict| verdict.was_interrupted) && (is_over || is_being_stopped);
    let milestones = milestones(task, &judge, is_being_stopped || was_interrupted);

    if let Some(verdict) = &verdict
        && is_due
    {
        conclude(task, evidence, verdict.clone(), milestones, seen.now);
        node_health::reblame(task, seen.node());
        return None;
    }

    enter(task, &milestones, seen.now);
    let assessment = stuck::assess(task.state(), &judge, verdict.as_ref(), timers);
    task.stuck = assessment.is_stuck;
    task.reason.clear();
    task.message.clear();
    task.reason_container.clear();
    if let Some(waiting) = assessment.waiting {
        task.reason = waiting.reason.to_string();
        task.message = waiting.message;
        task.reason_container = waiting.container.into();
    }
    if verdict.is_none() {
        transitions::note_wait(&mut task.history, &task.reason);
    }
    evidence.provisional = verdict.map(Box::new);
    assessment.give_up
}

/// Since when the pod's node has been gone, once that has lasted long enough to end the task.
///
/// A kubelet can register its node anew and keep its pods, so a deleted node is given some time.
fn check_node(evidence: &mut TaskEvidence, seen: &Observation<'_>, timers: &mut Timers) -> Option<Timestamp> {
    if seen.node().is_some() {
        evidence.node_gone_since = None;
    }
    let since = evidence.node_gone_since?;
    let is_lost = timers.wait_until(time::after(since, seen.rules.node_lost_after), Reads::Nodes);
    is_lost.then_some(since)
}

fn note_gate(evidence: &mut TaskEvidence, seen: &Observation<'_>) {
    let pod = seen.pod();
    let is_gated = pod.unscheduled.as_ref().is_some_and(|it| Reason::from(&*it.reason) == Reason::SchedulingGated);
    if !pod.node.is_empty() && pod.scheduled_at.is_some() {
        evidence.gate = None;
    } else if is_gated {
        evidence.gate = Some(Gate::Closed);
    } else if evidence.gate == Some(Gate::Closed) {
        evidence.gate = Some(Gate::OpenedAt(seen.now));
    }
}

fn has_started(seen: &Observation<'_>) -> bool {
    let pod = seen.pod();
    // Some virtual kubelets report a phase and no containers.
    let by_phase = matches!(pod.phase, Phase::Running | Phase::Succeeded)
        && pod.containers.iter().all(|container| container.state == State::Unreported);
    by_phase || seen.roles.mains().any(Container::has_run)
}

/// The unfinished states that the pod shows the task to have reached.
fn milestones(task: &Task, judge: &Judge<'_>, is_interrupted: bool) -> Vec<ReachedState> {
    let pod = judge.seen.pod();
    let was_taken_up =
        task.started || pod.start_time.is_some() || pod.containers.iter().any(|it| it.state != State::Unreported);

    let mut milestones = vec![(TaskState::Pending, pod.meta.created)];
    if was_taken_up || !pod.node.is_empty() {
        milestones.push((TaskState::Scheduled, pod.scheduled_at.or(pod.meta.created)));
    }
    if was_taken_up {
        milestones.push((TaskState::Starting, pod.start_time));
    }
    if task.started {
        let first_start =
            judge.seen.roles.mains().filter(|main| main.has_run()).filter_map(Container::started_at).min();
        milestones.push((TaskState::Running, first_start));
    }
    if is_interrupted {
        let stop_time = judge.evidence.exits.iter().find_map(|seen| seen.stop.as_ref()?.time);
        let began = judge.evidence.cause().map_or(stop_time, |cause| cause.known_beginning());
        milestones.push((TaskState::Terminating, began));
    }
    milestones
}

fn enter(task: &mut Task, milestones: &[ReachedState], now: Timestamp) {
    let state = transitions::extend(task.state(), &mut task.history, milestones, now);
    task.set_state(state);
    task.start_time = transitions::start_time(&task.history);
    task.end_time = transitions::end_time(&task.history);
}

/// Waits for whatever could still change the verdict. Returns whether the wait is over.
fn wait_before_verdict(verdict: &Verdict, judge: &Judge<'_>, timers: &mut Timers) -> bool {
    let seen = judge.seen;
    let Some(over_since) = judge.evidence.over_since else {
        if seen.is_gone {
            return true;
        }
        let Some(patience) = seen.profile.give_up_terminating_after else { return false };
        let Some(deadline) = stuck::kill_deadline(judge) else { return false };
        return timers.wait_until(time::after(deadline, patience), Reads::OnlyPods);
    };

    let needs_phase = !seen.is_gone && !seen.pod().phase.is_terminal() && !runs_undisturbed(seen.pod());
    if needs_phase && !timers.wait_for_input(time::after(over_since, PHASE_WAIT), Reads::OnlyPods) {
        return false;
    }
    if let Some(wait) = failure_wait(verdict, judge, timers)
        && !timers.wait_for_input(time::after(over_since, wait), Reads::OnlyPods)
    {
        return false;
    }
    let Some(wait) = event_wait(verdict, judge) else { return true };
    if !timers.is_recent(verdict.time) && timers.events_are_current() {
        return true;
    }
    timers.wait_for_input(time::after(over_since, wait), Reads::Events)
}

/// How long the work's own failure waits for a restart that would undo it, or for news that would move its blame.
fn failure_wait(verdict: &Verdict, judge: &Judge<'_>, timers: &Timers) -> Option<Duration> {
    let seen = judge.seen;
    if verdict.is_success() || seen.is_gone || judge.evidence.cause().is_some() {
        return None;
    }
    if seen.pod().may_restart_all() {
        return Some(RESTART_WAIT);
    }
    let could_be_a_device = verdict.rule.is_empty()
        && matches!(verdict.outcome.reason, Reason::Error | Reason::Signaled)
        && timers.is_recent(verdict.time)
        && seen.rules.faults.reads_devices_of(seen.pod(), &verdict.container);
    could_be_a_device.then_some(DEVICE_WAIT)
}

/// How long to wait for an Event that would change the verdict. `None` where the pod gives no reason to expect one.
fn event_wait(verdict: &Verdict, judge: &Judge<'_>) -> Option<Duration> {
    let seen = judge.seen;
    let exits = &judge.evidence.exits;
    let could_be_a_stop =
        verdict.is_success() || matches!(verdict.outcome.reason, Reason::Signaled | Reason::StoppedByKubelet);
    let mut probed = seen.roles.mains().chain(seen.roles.awaited()).filter(|it| it.has_probe_or_hook);
    if could_be_a_stop && probed.any(|container| judge.evidence.exit_of(container).is_some()) {
        let has_failed_probe = exits.iter().any(|exit| failed_probes(exit, &seen.events).next().is_some());
        return Some(if has_failed_probe { LIKELY_STOP_EVENT_WAIT } else { STOP_EVENT_WAIT });
    }
    // A container that exits by itself shows that before the phase does. An evicted one shows both at once.
    let could_be_an_eviction =
        verdict.is_success() && seen.pod().has_storage_limit && exits.iter().any(|exit| exit.with_terminal_phase);
    could_be_an_eviction.then_some(EVICTION_EVENT_WAIT)
}

fn conclude(
    task: &mut Task,
    evidence: &mut TaskEvidence,
    verdict: Verdict,
    mut milestones: Vec<ReachedState>,
    now: Timestamp,
) {
    let state: TaskState = verdict.outcome.state.into();
    let is_guess = state == TaskState::Killed && evidence.has_doubt_about_order();
    let provisional = is_guess.then(|| Box::new(verdict.clone()));
    let outcome = verdict.outcome;
    milestones.push((state, verdict.time));
    enter(task, &milestones, now);
    task.reason = outcome.reason.to_string();
    task.message = outcome.message;
    task.reason_container = verdict.container.into();
    task.set_fault(outcome.fault);
    task.fault_rule = verdict.rule.into();
    task.retryable = outcome.fault == Fault::Infrastructure;
    task.exit_code = verdict.exit_code;
    task.stuck = false;
    let tail = evidence.tail.take();
    *evidence = TaskEvidence::default();
    evidence.tail = tail;
    evidence.provisional = provisional;
    evidence.is_guess = is_guess;
    evidence.decided_at = Some(now);
}

fn is_stop_confirmed(task: &Task, seen: &Observation<'_>) -> bool {
    let pod = seen.pod();
    // The control plane fails the pods of a dead node without hearing from its kubelet.
    let by_control_plane =
        pod.reason == "NodeLost" || pod.disruption.as_ref().is_some_and(|it| it.reason == "DeletionByPodGC");
    // A restarted kubelet that refuses a running pod fails it first, and kills its containers later.
    let was_refused_while_running = task.started && cause::was_rejected(pod);
    let kubelet_is_done = pod.phase.is_terminal() && !by_control_plane && !was_refused_while_running;
    seen.roles.mains().all(|main| match &main.state {
        State::Running { .. } => pod.phase == Phase::Succeeded,
        State::Terminated(exit) if exit.is_lost() => kubelet_is_done && !task.started,
        State::Terminated(_) => kubelet_is_done || pod.final_exit(main).is_some(),
        State::Waiting { .. } | State::Unreported => kubelet_is_done || pod.node.is_empty(),
    })
}

/// When the profile wants the finished task's pod deleted, if it does.
fn cleanup_time(task: &Task, evidence: &TaskEvidence, seen: &Observation<'_>) -> Option<Timestamp> {
    let pod = seen.pod();
    let cleanup = seen.profile.cleanup;
    let is_wanted = match cleanup.pods {
        CleanedPods::None => false,
        CleanedPods::Completed => task.state() == TaskState::Succeeded,
        CleanedPods::All => true,
    };
    if !is_wanted || pod.deletion.is_some() {
        return None;
    }
    // A Job counts its pods, and a helper may still hold the task's output.
    let mut helpers = seen.roles.having(ContainerRole::Helper).chain(seen.roles.awaited());
    let helper_runs = !pod.phase.is_terminal() && helpers.any(|helper| pod.final_exit(helper).is_none());
    if pod.is_controlled_by("Job") || helper_runs {
        return None;
    }
    Some(time::after(evidence.decided_at.unwrap_or(seen.now), cleanup.after.0))
}
