//! A container's exit, and whether the kubelet brought it about: for a probe, a hook, a dead sandbox, or a reason that
//! it does not give.
//!
//! A container that exits 0 on SIGTERM leaves the same status as one that finished. Only Events tell them apart,
//! and for a dead sandbox also a condition that shows while the container still runs.

use std::{cmp::Ordering, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    cause::{CLOCK_MARGIN, Cause, CauseOrigin},
    verdict::{Outcome, Reason},
};
use crate::{
    api::Fault,
    model::{Container, Event, Exit, Pod, Probe, Text, time},
};

const KILLING: &str = "Killing";
const UNHEALTHY: &str = "Unhealthy";
const FAILED_HOOK: &str = "FailedPostStartHook";
const FAILED_PRE_STOP: &str = "FailedPreStopHook";
const SANDBOX_CHANGED: &str = "SandboxChanged";
const LIVENESS_FAILED: &str = "Liveness probe failed";
const STARTUP_FAILED: &str = "Startup probe failed";

/// The kubelet acts on a failed probe or a dead sandbox at once, so an Event that is older explains no stop.
const REACTION_TIME: Duration = Duration::from_secs(15);

/// The kubelet drops a pod's warnings after 25, of which a few may be about other things.
const NEARLY_SPAM: i64 = 20;
/// How long a container may take to stop, by Kubernetes' default grace period.
const STOP_SECONDS: i64 = 30;

/// A container's final exit, with what was known when it was first seen.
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
    pub seen_after: Vec<CauseOrigin>,
    /// Those that were first seen together with it.
    pub seen_with: Vec<CauseOrigin>,
    /// The kubelet stops all of a pod's containers before it reports any, so it did not cause this exit.
    pub beside_running: bool,
    pub with_terminal_phase: bool,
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
    pub fn is_independent_of(&self, cause: &Cause) -> bool {
        match &self.stop {
            None => self.precedes(cause),
            // Someone had the kubelet stop it. Only a deletion can be shown to have come later than that.
            Some(stop) if stop.kind == StopKind::Unexplained => {
                cause.origin == CauseOrigin::Deletion && self.precedes(cause)
            }
            Some(stop) => self.precedes(cause) || is_well_before(stop.time, cause),
        }
    }

    fn precedes(&self, cause: &Cause) -> bool {
        // An OOM kill is no answer to SIGTERM, so here the clocks need no margin.
        if self.exit.is_oom_kill() && self.exit.finished.zip(cause.began).is_some_and(|(killed, began)| killed < began)
        {
            return true;
        }
        let by_clocks = is_well_before(self.exit.finished, cause);
        if self.seen_after.contains(&cause.origin) {
            // Events have a watch of their own, which can be ahead of the pod's.
            return cause.origin == CauseOrigin::Event && by_clocks;
        }
        if self.seen_with.contains(&cause.origin) {
            return by_clocks;
        }
        match cause.origin {
            CauseOrigin::Deletion | CauseOrigin::NodeGone => true,
            CauseOrigin::Status | CauseOrigin::Event => self.beside_running || by_clocks,
        }
    }

    /// False once the container has been restarted after all, or a lost one has been found.
    pub fn still_holds(&self, container: &Container, pod: &Pod) -> bool {
        let was_found = self.exit.is_lost() && container.exit().is_some_and(|exit| !exit.is_lost());
        let is_restarting = pod.restarting_all || container.awaits_restart_in_place() && !pod.phase.is_terminal();
        !container.is_running() && container.restart_count <= self.restart_count && !is_restarting && !was_found
    }
}

fn is_well_before(moment: Option<Timestamp>, cause: &Cause) -> bool {
    match (moment, cause.began) {
        (_, Some(began)) if began == Timestamp::MAX => true,
        (Some(moment), Some(began)) => time::after(moment, CLOCK_MARGIN) < began,
        _ => false,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub kind: StopKind,
    pub time: Option<Timestamp>,
    /// The kubelet's own words.
    pub detail: Text,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopKind {
    Probe,
    PostStartHook,
    SandboxLost,
    /// The kubelet says only that it stops the container, as it does for any deletion or eviction too.
    Unexplained,
}

/// Whether the Event is one of those that show a stop or its reason.
pub fn is_about_a_stop(event: &Event) -> bool {
    matches!(event.reason.as_str(), KILLING | UNHEALTHY | FAILED_HOOK | FAILED_PRE_STOP | SANDBOX_CHANGED)
}

/// The stop that the Events show for the run that ended in `seen`.
pub fn stop_from_events(seen: &SeenExit, events: &[Event]) -> Option<Stop> {
    let of_this_run =
        |reason: &'static str| events.iter().filter(move |event| event.reason == reason && is_about_run(event, seen));
    let stop = |kind, event: &Event| Stop { kind, time: event.last_time, detail: event.message.clone() };

    // The kubelet always stops a container whose hook has failed.
    let hook_failure =
        of_this_run(FAILED_HOOK).chain(of_this_run(KILLING).filter(|it| it.message.contains(FAILED_HOOK)));
    if let Some(event) = hook_failure.into_iter().next() {
        return Some(stop(StopKind::PostStartHook, event));
    }

    // A preStop hook runs only in a stop. Its failure is a warning, which the kubelet's spam filter counts apart.
    let killing = of_this_run(KILLING).max_by_key(|event| (names_a_probe(event), event.last_time));
    let killing = killing.or_else(|| of_this_run(FAILED_PRE_STOP).max_by_key(|event| event.last_time))?;
    let led_to_it = |event: &&Event| match (event.last_time, killing.last_time) {
        (Some(reported), Some(killed)) => time::between(reported, killed) <= REACTION_TIME,
        _ => true,
    };
    let failed_probe = failed_probes(seen, events).filter(led_to_it).max_by_key(|event| event.last_time);
    if names_a_probe(killing) {
        return Some(Stop { time: killing.last_time, ..stop(StopKind::Probe, failed_probe.unwrap_or(killing)) });
    }

    // For a pod's only container the Event says just "Stopping container", so the reason has to come from another.
    let mut sandbox_changes = events.iter().filter(|event| event.reason == SANDBOX_CHANGED);
    let found = match (sandbox_changes.find(led_to_it), failed_probe) {
        (Some(change), _) => stop(StopKind::SandboxLost, change),
        (None, Some(probe)) => stop(StopKind::Probe, probe),
        (None, None) => stop(StopKind::Unexplained, killing),
    };
    Some(Stop { time: killing.last_time, ..found })
}

/// The stop that a probe's own failures show, for where the `Killing` Event was dropped. The kubelet stops a container
/// once its probe has failed `failureThreshold` times in a row.
pub fn stop_from_probes(seen: &SeenExit, container: &Container, events: &[Event]) -> Option<Stop> {
    let stop_for = |name: &str, probe: Option<&Probe>| {
        let failures = Vec::from_iter(failed_probes(seen, events).filter(|event| event.message.contains(name)));
        let last = failures.iter().max_by_key(|event| event.last_time)?;
        let has_stopped = reached_threshold(probe?, name == STARTUP_FAILED, &failures, last, seen);
        has_stopped.then(|| Stop { kind: StopKind::Probe, time: last.last_time, detail: last.message.clone() })
    };
    stop_for(LIVENESS_FAILED, container.liveness_probe.as_deref())
        .or_else(|| stop_for(STARTUP_FAILED, container.startup_probe.as_deref()))
}

/// Whether the `failures` of one probe end in enough in a row. `last` is the latest of them.
fn reached_threshold(probe: &Probe, is_startup: bool, failures: &[&Event], last: &Event, seen: &SeenExit) -> bool {
    let Some(last_time) = last.last_time else { return false };
    let threshold = i64::from(probe.failure_threshold);
    let hangs =
        |event: &Event| ["timeout", "timed out", "deadline exceeded"].iter().any(|it| event.message.contains(it));
    // A probe that hangs puts off the next one, and is reported later than one that fails at once.
    let interval =
        i64::from(if hangs(last) { probe.period_seconds.max(probe.timeout_seconds) } else { probe.period_seconds });
    let lateness = if hangs(last) && !failures.iter().all(|it| hangs(it)) { probe.timeout_seconds } else { 0 };
    let seconds_since = |start: Timestamp| last_time.duration_since(start).as_secs();
    // Between a liveness probe's failures there must be no room for a success. Times have whole seconds.
    let are_in_a_row = |count: i64, start: Timestamp| {
        seconds_since(start) - i64::from(lateness) <= (count - 1).saturating_mul(interval) + (interval - 1).max(1)
    };

    let is_enough_from = |start: Timestamp| {
        let count: i64 = failures.iter().map(|event| count_since(start, event)).sum();
        if !is_startup {
            return count >= threshold && are_in_a_row(count, start);
        }
        // A startup probe ends at its first success. Its last failures may have been dropped as spam.
        let stop_was_due = (threshold - 1).saturating_mul(interval) - 1;
        let ran_for = seen.exit.finished.map(|exit| exit.duration_since(start).as_secs());
        let exited_then = ran_for.is_some_and(|it| (0..=interval.max(STOP_SECONDS)).contains(&(it - stop_was_due)));
        count >= threshold || count >= NEARLY_SPAM && exited_then
    };
    // An Event's count can include the failures of earlier runs.
    let is_of_this_run = |time: &Timestamp| seen.restart_count == 0 || seen.exit.started.is_some_and(|it| it < *time);
    let known_times = failures.iter().flat_map(|event| known_failures(event)).map(|(_, time)| time);
    if known_times.filter(is_of_this_run).any(is_enough_from) {
        return true;
    }

    // Where podherd did not see each of the last failures, an exit before the next probe is in doubt, and so no success.
    let first_of_streak = i64::from(last.count) - threshold + 1;
    let could_be_in_streak = |(number, time): (i32, Timestamp)| match i64::from(number).cmp(&first_of_streak) {
        Ordering::Less => true,
        Ordering::Equal => false,
        Ordering::Greater => are_in_a_row(i64::from(last.count) - i64::from(number) + 1, time),
    };
    let exited_at_once = seen.exit.finished.is_some_and(|exit| -seconds_since(exit) < interval.max(2));
    first_of_streak > 1 && known_failures(last).all(could_be_in_streak) && exited_at_once
}

/// The number and the time of each failure whose time is known, oldest first.
fn known_failures(event: &Event) -> impl Iterator<Item = (i32, Timestamp)> {
    let first = event.first_time.map(|time| (1, time));
    let last = event.last_time.map(|time| (event.count, time));
    first.into_iter().chain(event.earlier_counts.iter().copied()).chain(last)
}

/// How many of the Event's failures are known to have come at `start` or later.
fn count_since(start: Timestamp, event: &Event) -> i64 {
    let first = known_failures(event).find(|(_, time)| start <= *time);
    first.map_or(0, |(number, _)| i64::from(event.count) - i64::from(number) + 1)
}

/// The failures of a liveness or startup probe during the run that ended in `seen`.
pub fn failed_probes<'a>(seen: &'a SeenExit, events: &'a [Event]) -> impl Iterator<Item = &'a Event> {
    events.iter().filter(|event| {
        let can_kill = [LIVENESS_FAILED, STARTUP_FAILED].iter().any(|it| event.message.contains(it));
        event.reason == UNHEALTHY && can_kill && is_about_run(event, seen)
    })
}

fn names_a_probe(killing: &Event) -> bool {
    killing.message.contains("failed liveness probe") || killing.message.contains("failed startup probe")
}

/// Whether the Event is about this container, and about its last run. All the times are the node's.
fn is_about_run(event: &Event, seen: &SeenExit) -> bool {
    let names_container = if event.container.is_empty() {
        event.message.split_whitespace().any(|word| word == seen.container)
    } else {
        event.container == seen.container
    };
    let came_after_exit = match (event.first_time, seen.exit.finished) {
        (Some(reported), Some(finished)) => time::after(finished, CLOCK_MARGIN) < reported,
        _ => false,
    };
    names_container && !came_after_exit && !is_about_earlier_run(event, seen)
}

fn is_about_earlier_run(event: &Event, seen: &SeenExit) -> bool {
    let (Some(reported), Some(started)) = (event.last_time, seen.exit.started) else { return false };
    if seen.restart_count == 0 || started < reported {
        return false;
    }
    // Times have whole seconds, and a stop and the restart after it can share one. The Event is then the earlier
    // run's, unless that had already ended or there are more such Events than earlier runs.
    let earlier_run_had_ended = seen.previous_finish.is_some_and(|finished| finished < reported);
    reported < started || !earlier_run_had_ended && event.count <= seen.restart_count
}

impl Stop {
    /// `who` is such as "container worker".
    pub fn outcome(&self, who: &str) -> Outcome {
        let what = |why: &str| format!("the kubelet stopped {who}{why}");
        let detail = self.detail.trim_end_matches(':');
        match self.kind {
            StopKind::Probe => Outcome::failed(Reason::ProbeFailed, Fault::User, &what(" for a failed probe"), detail),
            StopKind::PostStartHook => {
                let what = what(", since its postStart hook failed");
                Outcome::failed(Reason::PostStartHookFailed, Fault::User, &what, detail)
            }
            StopKind::SandboxLost => {
                let what = what(", since the pod's sandbox had died");
                Outcome::killed(Reason::SandboxLost, Fault::Infrastructure, &what, detail)
            }
            StopKind::Unexplained => {
                let what = what(", and nothing on record says why");
                Outcome::killed(Reason::StoppedByKubelet, Fault::Unknown, &what, detail)
            }
        }
    }
}
