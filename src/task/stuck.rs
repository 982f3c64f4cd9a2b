//! What an unfinished task says about itself: its reason, and whether it is stuck.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    cause::Mark,
    evidence::Gate,
    judge::Judge,
    observation::Observation,
    restart,
    roles::{MAIN_CONTAINERS, SIDECARS},
    verdict::{Reason, Verdict},
    waiting::{self, Waiting, names},
};
use crate::{
    api::{ContainerRole, TaskState},
    model::{Container, ContainerKind, State, time},
    work::{Reads, Timers},
};

/// After the grace period, the kubelet still has to kill the containers and report it.
const KILL_SLACK: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Assessment {
    pub waiting: Option<Waiting>,
    pub is_stuck: bool,
    /// Set once the profile wants the pod of a stuck start deleted.
    pub give_up: Option<Mark>,
}

/// `verdict` is the one that the task is heading for, if any.
pub fn assess(state: TaskState, judge: &Judge<'_>, verdict: Option<&Verdict>, timers: &mut Timers) -> Assessment {
    let seen = judge.seen;
    let heading_for = verdict.filter(|verdict| !verdict.is_success()).map(|verdict| {
        Waiting::new(verdict.outcome.reason.clone(), &verdict.outcome.message).about(&verdict.container)
    });
    let dead_node = waiting::for_node(seen, judge.evidence.node_gone_since.is_some());
    let is_node_dead = dead_node.is_some();
    let overdue = if verdict.is_none() && !is_node_dead { restart::overdue(seen, timers) } else { None };
    if state == TaskState::Running && overdue.is_some() {
        return Assessment { waiting: overdue, is_stuck: true, give_up: None };
    }
    let waiting = both(heading_for, dead_node).or(overdue).or_else(|| waiting::for_pod(seen, seen.now));

    match state {
        // It has stopped, and only podherd's own waits remain. After an outage its grace period is long over by then.
        TaskState::Terminating if seen.is_gone || seen.pod().phase.is_terminal() => {
            Assessment { waiting, ..Assessment::default() }
        }
        TaskState::Terminating => {
            let overdue = kill_deadline(judge).map(|deadline| time::after(deadline, KILL_SLACK));
            // No kubelet is there to end it, however long its grace period.
            let is_stuck = is_node_dead || overdue.is_some_and(|deadline| timers.has_passed(deadline));
            Assessment { waiting, is_stuck, give_up: None }
        }
        TaskState::Running => match main_that_cannot_start(judge) {
            Some(main) if verdict.is_none() => of_partial_start(judge, main, waiting, timers),
            _ => of_running_task(judge, waiting, timers),
        },
        _ if verdict.is_none() => of_start(judge, waiting, timers),
        _ => Assessment { waiting, ..Assessment::default() },
    }
}

/// The first one's reason, with the messages of both.
fn both(first: Option<Waiting>, second: Option<Waiting>) -> Option<Waiting> {
    match (first, second) {
        (Some(first), Some(second)) if first.reason != second.reason => {
            Some(Waiting { message: format!("{}; {}", first.message, second.message), ..first })
        }
        (first, second) => first.or(second),
    }
}

/// When the containers of a task that is being stopped should be dead.
pub fn kill_deadline(judge: &Judge<'_>) -> Option<Timestamp> {
    let cause = judge.evidence.cause()?;
    let pod = judge.seen.pod();
    match pod.deletion {
        Some(deletion) => Some(deletion.deadline),
        None => Some(time::after(cause.began?, pod.grace_period)),
    }
}

fn of_start(judge: &Judge<'_>, waiting: Option<Waiting>, timers: &mut Timers) -> Assessment {
    let seen = judge.seen;
    // A gate is someone's decision to wait, and an init container that runs is at work, however long it takes.
    let is_gated = waiting.as_ref().is_some_and(|waiting| waiting.reason == Reason::SchedulingGated);
    let is_at_work = waiting.is_none() && seen.roles.having(ContainerRole::Init).any(Container::is_running);
    let Some(since) = last_progress(judge) else { return Assessment { waiting, ..Assessment::default() } };
    if is_gated || is_at_work {
        return Assessment { waiting, ..Assessment::default() };
    }
    of_wait_since(seen, since, waiting, seen.profile.fail_stuck_start, timers)
}

/// A main container that waits for its first start or for a restart. One in a crash loop does start.
fn main_that_cannot_start<'a>(judge: &Judge<'a>) -> Option<&'a Container> {
    let is_held_up =
        |main: &&Container| matches!(&main.state, State::Waiting { reason, .. } if reason != "CrashLoopBackOff");
    judge.seen.roles.mains().find(is_held_up)
}

/// A task that has started, but whose container `main` does not.
fn of_partial_start(judge: &Judge<'_>, main: &Container, waiting: Option<Waiting>, timers: &mut Timers) -> Assessment {
    let seen = judge.seen;
    let last_exit = main.last_exit.as_ref().and_then(|exit| exit.finished);
    let restarted = judge.evidence.restarting_since.as_deref().copied();
    // After a restart in place, the init containers do their work again.
    let is_at_work = restarted.is_some() && seen.roles.having(ContainerRole::Init).any(Container::is_running);
    let Some(since) = last_progress(judge).max(last_exit).max(restarted).filter(|_| !is_at_work) else {
        return Assessment { waiting, ..Assessment::default() };
    };
    // Where the main containers are a guess, this one may be a sidecar, and the one that runs the work.
    let may_give_up = seen.profile.fail_stuck_start && seen.roles.mains_are_named() && !main.has_run();
    of_wait_since(seen, since, waiting, may_give_up, timers)
}

/// A start that has got no further after `since`.
fn of_wait_since(
    seen: &Observation<'_>,
    since: Timestamp,
    waiting: Option<Waiting>,
    may_give_up: bool,
    timers: &mut Timers,
) -> Assessment {
    if let Some(expires) = waiting.as_ref().and_then(Waiting::expires) {
        timers.wake_at(expires);
    }
    let deadline = time::after(since, seen.profile.stuck_after);
    if !timers.has_passed(deadline) {
        return Assessment { waiting, ..Assessment::default() };
    }

    let waiting = waiting.unwrap_or_else(|| no_progress(seen, since));
    let mut give_up = None;
    if may_give_up && waiting.is_certain_at(deadline) {
        let has_seen_all = timers.wait_until(deadline, Reads::EventsAndNodes);
        let mark = Mark::StuckStart { reason: waiting.reason.as_str().into(), note: waiting.message.as_str().into() };
        give_up = has_seen_all.then_some(mark);
    }
    Assessment { waiting: Some(waiting), is_stuck: true, give_up }
}

/// When the pod last got a step further, from which a stuck start is timed.
fn last_progress(judge: &Judge<'_>) -> Option<Timestamp> {
    let pod = judge.seen.pod();
    let gate_opened = match judge.evidence.gate {
        Some(Gate::OpenedAt(time)) => Some(time),
        _ => None,
    };
    let inits = judge.seen.roles.having(ContainerRole::Init);
    let inits_done = inits.filter_map(|init| init.exit().filter(|exit| exit.code == 0)?.finished);
    let first_starts =
        pod.containers.iter().filter(|it| it.is_running() && it.restart_count == 0).filter_map(Container::started_at);
    let steps = [pod.meta.created, gate_opened, pod.scheduled_at, pod.start_time].into_iter().flatten();
    steps.chain(inits_done).chain(first_starts).max()
}

/// For a start that nothing explains, the step at which it stands.
fn no_progress(seen: &Observation<'_>, since: Timestamp) -> Waiting {
    let pod = seen.pod();
    let not_started = pod.containers.iter().find(|container| matches!(container.state, State::Waiting { .. }));
    let step = match not_started {
        _ if pod.node.is_empty() => "no scheduler has taken the pod up".into(),
        Some(container) => format!("container {} has not started", container.name),
        None => format!("the node {} has not reported on its containers", pod.node),
    };
    let waiting = Waiting::new(Reason::NoProgress, format!("nothing has happened since {since:.0}: {step}"));
    match not_started {
        Some(container) => waiting.about(&container.name),
        None => waiting,
    }
}

/// A running task is held up once part of its work has ended and the rest has not.
fn of_running_task(judge: &Judge<'_>, waiting: Option<Waiting>, timers: &mut Timers) -> Assessment {
    let seen = judge.seen;
    let rest = if judge.is_over() { None } else { remaining_mains(judge).or_else(|| remaining_helpers(judge)) };
    let Some(rest) = rest else { return Assessment { waiting, ..Assessment::default() } };

    let last_exit = judge.evidence.exits.iter().filter_map(|seen| seen.exit.finished).max();
    let deadline = last_exit.map(|since| time::after(since, seen.profile.stuck_after));
    Assessment {
        waiting: both(waiting, Some(rest)),
        is_stuck: deadline.is_some_and(|deadline| timers.has_passed(deadline)),
        give_up: None,
    }
}

/// The main containers that run on after others have ended, where one of them could be an unknown sidecar.
fn remaining_mains(judge: &Judge<'_>) -> Option<Waiting> {
    let roles = &judge.seen.roles;
    if roles.mains_are_named() {
        return None;
    }
    let (ended, remaining): (Vec<&Container>, Vec<&Container>) = roles.mains().partition(|main| judge.has_ended(main));
    if ended.is_empty() {
        return None;
    }
    let first = remaining.first()?;
    let (ended, remaining) = (names(&ended), names(&remaining));
    let message = format!(
        "the work of {ended} has ended, but the task still waits for {remaining}; if that is not part of the work, \
         annotate the pod with {MAIN_CONTAINERS}={ended} or {SIDECARS}={remaining}"
    );
    Some(Waiting::new(Reason::WaitingForContainers, message).about(&first.name))
}

fn remaining_helpers(judge: &Judge<'_>) -> Option<Waiting> {
    let roles = &judge.seen.roles;
    if !roles.mains().all(|main| judge.has_ended(main)) {
        return None;
    }
    let remaining = Vec::from_iter(roles.awaited().filter(|helper| !judge.has_ended(helper)));
    let first = remaining.first()?;
    let mut message = format!("the main containers have ended, but the result waits for {}", names(&remaining));
    let sidecars = Vec::from_iter(roles.having(ContainerRole::Sidecar).filter(|sidecar| sidecar.is_running()));
    if first.kind == ContainerKind::NativeSidecar && !sidecars.is_empty() {
        message += &format!(", which the kubelet lets finish only after {}", names(&sidecars));
    }
    Some(Waiting::new(Reason::WaitingForHelper, message).about(&first.name))
}
