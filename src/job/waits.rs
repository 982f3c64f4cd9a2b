//! What the verdict of a Job waits for, once Kubernetes is done with it.
//!
//! Jobs and pods come on watches of their own, so the Job's end can arrive before the pod's that explains it.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    ending::{EndingKind, JobEnding},
    findings::Findings,
    holdup::{JobObservation, TaskProgress},
    tally::TaskTally,
};
use crate::{
    model::{Uid, time},
    task::FinalState,
    work::{Reads, Timers},
};

/// How long the verdict waits for tasks that have none yet. After that their likely outcome counts.
const TASK_WAIT: Duration = Duration::from_secs(30);
/// How long it waits at least for pods that Kubernetes has counted and the watch on pods has not shown.
const POD_WAIT: Duration = Duration::from_secs(2);
/// A watch that is still open this long after its timeout has been found dead.
const TIMEOUT_SLACK: Duration = Duration::from_secs(5);
/// Where pods and Jobs are in different etcd clusters, the pods' version may never reach the Job's.
const MAX_CATCH_UP: Duration = Duration::from_secs(600);
/// How often a Job that waits looks at the position of the watch on pods, whose changes don't wake it.
const POSITION_POLL: Duration = Duration::from_millis(500);

/// Waits for the tasks that the verdict rests on. Returns whether the wait is over.
pub fn for_tasks(
    ending: &JobEnding,
    findings: &Findings,
    pods: &TaskProgress,
    tally: &TaskTally,
    seen: &JobObservation<'_>,
    timers: &mut Timers,
) -> bool {
    let Some(over_since) = ending.over_since.filter(|_| seen.has_pods) else { return false };
    if timers.input_has_ended() {
        return true;
    }
    if !pods.unfinished.is_empty() && !timers.wait_until(time::after(over_since, TASK_WAIT), Reads::OnlyPods) {
        return false;
    }

    if ending.kind == EndingKind::Complete {
        if findings.successes.meet(&ending.goal) {
            return true;
        }
        // Such a task waits only for the watch on Events, and the Job is looked at again when it has its verdict.
        let likely_state = |uid: &Uid| Some(seen.tasks.evidence(uid)?.likely_outcome()?.state);
        if pods.unfinished.iter().filter_map(likely_state).any(|state| state == FinalState::Succeeded) {
            return false;
        }
    }
    if ending.is_managed_elsewhere || findings.account_for(ending, tally) {
        return true;
    }

    let is_old = !timers.is_recent(ending.finished) && seen.pods_are_current;
    if !is_old && !timers.wait_until(time::after(over_since, POD_WAIT), Reads::OnlyPods) {
        return false;
    }
    // The pods were listed after such a Job, and long after its end.
    let has_seen_all_there_is = is_old && seen.predates_podherd;
    !ending.rests_on_pods() || has_seen_all_there_is || for_pod_watch(ending, over_since, pods, seen, timers)
}

/// Waits until the watch on pods has shown all that happened before the Job's end.
fn for_pod_watch(
    ending: &JobEnding,
    over_since: Timestamp,
    pods: &TaskProgress,
    seen: &JobObservation<'_>,
    timers: &mut Timers,
) -> bool {
    // An ending that was stored has no version, and the pods have been listed since.
    let Some(position) = seen.pod_position.filter(|it| ending.version.is_after(&it.version)) else { return true };

    // Where no pod changes, the position stands still. Such a watch is known to work once it has run to its timeout.
    // But if a task has yet to end, its change is still to come.
    let mut deadline = time::after(over_since, MAX_CATCH_UP);
    if pods.unfinished.is_empty() {
        let quiet_since = over_since.max(position.since);
        deadline = deadline.min(time::after(quiet_since, seen.rules.watch_timeout + TIMEOUT_SLACK));
    }
    timers.wake_at(time::after(seen.now, POSITION_POLL));
    timers.wait_until(deadline, Reads::OnlyPods)
}

/// Waits for other replicas to commit tasks that this one did not see. Returns whether the wait is over.
///
/// The journal holds a guess back too, but only for a verdict on the Job itself: what it holds no longer changes.
pub fn for_witness(since: &mut Option<Timestamp>, seen: &JobObservation<'_>, timers: &mut Timers) -> bool {
    let Some(guess_wait) = seen.guess_wait.filter(|_| !seen.predates_podherd) else { return true };
    timers.wait_until(time::after(*since.get_or_insert(seen.now), guess_wait), Reads::Store)
}
