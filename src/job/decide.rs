//! A Job's verdict: the table in docs/jobs.md.

use std::ops::RangeInclusive;

use super::{
    ending::{self, EndingKind, JobEnding},
    findings::{self, Counted, FailedTry, Findings},
};
use crate::{
    api::Fault,
    model::{Goal, SuccessRule},
    task::{FinalState, Outcome, Reason},
};

pub struct JobVerdict {
    pub outcome: Outcome,
    pub decided_by: Option<DecidingTask>,
    /// It rests on something that another replica may have seen better.
    pub is_guess: bool,
}

pub struct DecidingTask {
    pub uid: String,
    pub pod_name: String,
    pub exit_code: Option<i32>,
}

/// What podherd saw of a Job's tasks.
pub struct SeenTasks<'a> {
    /// Those that failed, and those that are about to.
    pub tries: Vec<FailedTry>,
    pub last_success: Option<DecidingTask>,
    pub evidence: &'a Findings,
}

impl SeenTasks<'_> {
    fn meet(&self, goal: &Goal) -> bool {
        let needed = goal.completions.unwrap_or(1);
        if !goal.is_indexed {
            return self.evidence.successes >= usize::try_from(needed).unwrap_or_default();
        }
        self.successes_within(0, needed.saturating_sub(1)) >= needed.into()
            || goal.rules.iter().any(|rule| self.meet_rule(rule))
    }

    fn meet_rule(&self, rule: &SuccessRule) -> bool {
        let all = || rule.ranges.iter().map(|(first, last)| i64::from(*last) - i64::from(*first) + 1).sum();
        let needed: i64 = rule.count.map_or_else(all, i64::from);
        let ranges = if rule.ranges.is_empty() { &[(0, i32::MAX)][..] } else { &rule.ranges };
        needed > 0 && ranges.iter().map(|(first, last)| self.successes_within(*first, *last)).sum::<i64>() >= needed
    }

    fn successes_within(&self, first: i32, last: i32) -> i64 {
        let overlap =
            |range: &RangeInclusive<i32>| i64::from(last.min(*range.end())) - i64::from(first.max(*range.start()));
        self.evidence.succeeded_indexes.iter().map(|range| (overlap(range) + 1).max(0)).sum()
    }

    fn deciding(&self, ending: &JobEnding) -> Option<&FailedTry> {
        findings::deciding(&self.tries, ending, &self.evidence.succeeded_indexes)
    }
}

pub fn verdict(ending: &JobEnding, tasks: SeenTasks<'_>) -> JobVerdict {
    match ending.kind {
        EndingKind::Complete => of_completion(ending, tasks),
        EndingKind::Failed => of_failure(ending, &tasks),
        EndingKind::Cancelled | EndingKind::Deleted | EndingKind::Replaced => {
            JobVerdict { outcome: ending::outcome_of_deletion(ending, "the Job"), decided_by: None, is_guess: false }
        }
        EndingKind::Lost => {
            let what = "the Job disappeared while podherd could not watch, so its outcome is unknown";
            let outcome = Outcome::new(FinalState::Lost, Reason::JobNotFound, Fault::Unknown, what, "");
            JobVerdict { outcome, decided_by: None, is_guess: true }
        }
    }
}

/// Kubernetes counts any pod in the phase Succeeded, also one that was interrupted and exited 0. Where there was such
/// a pod, the Job is a success only if those that really succeeded are enough.
fn of_completion(ending: &JobEnding, tasks: SeenTasks<'_>) -> JobVerdict {
    let may_have_counted = |it: &&FailedTry| match it.counted {
        Counted::AsFailure => false,
        Counted::PossiblyAsSuccess => true,
        Counted::Unknown => it.outcome.state != FinalState::Lost && ending.failed_pods == 0,
    };
    let rank = |it: &&FailedTry| (findings::is_open(it, &tasks.evidence.succeeded_indexes), it.time);
    let doubtful = tasks.tries.iter().chain(&tasks.evidence.released).filter(may_have_counted).max_by_key(rank);
    if let Some(failed) = doubtful.filter(|_| !tasks.meet(&ending.goal)) {
        let what =
            format!("Kubernetes calls the Job complete, but it counted pod {}, which did not succeed", failed.pod_name);
        // A Job does not count the pods that it releases, so somebody else deleted this one.
        if findings::is_released(failed) {
            let outcome = Outcome::killed(Reason::Deleted, Fault::Unknown, &what, "it was deleted while it ran");
            return decided_by(failed, outcome);
        }
        let Outcome { state, reason, fault, message } = failed.outcome.clone();
        return decided_by(failed, Outcome::new(state, reason, fault, &what, &message));
    }

    let pods = |count: i32| if count == 1 { "1 pod".into() } else { format!("{count} pods") };
    let mut what = match ending.reason.as_str() {
        "SuccessPolicy" => "the Job met its success policy".into(),
        _ => format!("{} succeeded", pods(ending.succeeded_pods)),
    };
    if ending.failed_pods > 0 {
        what += &format!(", and {} had failed", pods(ending.failed_pods));
    }
    JobVerdict { outcome: Outcome::succeeded(&what, ""), decided_by: tasks.last_success, is_guess: false }
}

fn of_failure(ending: &JobEnding, tasks: &SeenTasks<'_>) -> JobVerdict {
    let reason = ending::failure_reason(ending);
    let mut what = if ending.message.is_empty() { "the Job failed".into() } else { ending.message.to_string() };
    let own_tries = Vec::from_iter(tasks.tries.iter().filter(|it| !findings::follows(it, ending)));
    let lost_tries = own_tries.iter().filter(|it| it.outcome.fault == Fault::Infrastructure).count();
    if lost_tries > 0 && own_tries.len() > 1 {
        what += &format!("; {lost_tries} of its last {} failed tries were lost to the infrastructure", own_tries.len());
    }

    if reason == Reason::DeadlineExceeded {
        let outcome = Outcome::failed(reason, fault_of_failure(ending, tasks), &what, "");
        return match tasks.tries.iter().max_by_key(|it| it.time) {
            Some(last) => decided_by(last, outcome),
            None => JobVerdict { outcome, decided_by: None, is_guess: false },
        };
    }
    let Some(failed) = tasks.deciding(ending) else {
        // Evicted pods leave no trace, so their absence does not point at the user.
        let mut detail = String::from("podherd saw none of its tasks fail");
        if let Some(task) = tasks.last_success.as_ref().filter(|_| tasks.tries.is_empty()) {
            detail += &format!("; if pod {} is the one that failed, one of its sidecars did", task.pod_name);
        }
        let outcome = Outcome::failed(reason, Fault::Unknown, &what, &detail);
        return JobVerdict { outcome, decided_by: None, is_guess: true };
    };
    let Outcome { reason, fault, message, .. } = failed.outcome.clone();
    // A pod that the Job ended already quotes the Job's message.
    let is_quoted = !ending.message.is_empty() && message.contains(&what);
    let what = if is_quoted { format!("pod {}", failed.pod_name) } else { format!("{what}; pod {}", failed.pod_name) };
    decided_by(failed, Outcome::failed(reason, fault, &what, &message))
}

/// Whose fault it is that the Job ran out of tries or of time: the user's, unless the infrastructure took them.
pub fn fault_of_failure(ending: &JobEnding, tasks: &SeenTasks<'_>) -> Fault {
    let is_lost = |it: &FailedTry| it.outcome.fault == Fault::Infrastructure;
    let were_lost = if ending::failure_reason(ending) == Reason::DeadlineExceeded {
        let mut own_tries = tasks.tries.iter().filter(|it| !findings::follows(it, ending)).peekable();
        own_tries.peek().is_some() && own_tries.all(is_lost)
    } else {
        tasks.deciding(ending).is_some_and(is_lost)
    };
    if were_lost { Fault::Infrastructure } else { Fault::User }
}

fn decided_by(failed: &FailedTry, outcome: Outcome) -> JobVerdict {
    let task = DecidingTask {
        uid: failed.uid.to_string(),
        pod_name: failed.pod_name.to_string(),
        exit_code: failed.exit_code,
    };
    JobVerdict { outcome, decided_by: Some(task), is_guess: failed.is_guess }
}
