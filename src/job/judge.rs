//! A Job's verdict: the table in docs/jobs.md.

use std::collections::BTreeSet;

use super::{ending, tries};
use crate::{
    api::{Fault, Task},
    model::{Goal, SuccessRule},
    task::{Counted, EndingKind, FailedTry, FinalState, JobEnding, Outcome, Reason},
};

pub struct Verdict {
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

/// The tasks of a Job that podherd saw succeed.
#[derive(Default)]
pub struct Successes {
    count: usize,
    pub indexes: BTreeSet<i32>,
    last: Option<DecidingTask>,
}

impl FromIterator<Task> for Successes {
    /// Takes them oldest first.
    fn from_iter<I: IntoIterator<Item = Task>>(tasks: I) -> Self {
        let mut successes = Self::default();
        for task in tasks {
            successes.count += 1;
            successes.indexes.extend(task.job_index);
            successes.last = Some(DecidingTask { uid: task.uid, pod_name: task.pod_name, exit_code: task.exit_code });
        }
        successes
    }
}

impl Successes {
    fn meet(&self, goal: &Goal) -> bool {
        let needed = usize::try_from(goal.completions.unwrap_or(1)).unwrap_or_default();
        if !goal.is_indexed {
            return self.count >= needed;
        }
        self.indexes.range(..goal.completions.unwrap_or(1)).count() >= needed
            || goal.rules.iter().any(|rule| self.meet_rule(rule))
    }

    fn meet_rule(&self, rule: &SuccessRule) -> bool {
        let counts = |index: &&i32| {
            rule.ranges.is_empty() || rule.ranges.iter().any(|(first, last)| (first..=last).contains(index))
        };
        let all = || rule.ranges.iter().map(|(first, last)| i64::from(*last) - i64::from(*first) + 1).sum();
        let needed: i64 = rule.count.map_or_else(all, i64::from);
        needed > 0 && self.indexes.iter().filter(counts).count() as i64 >= needed
    }
}

pub fn verdict(ending: &JobEnding, tries: &[FailedTry], successes: Successes) -> Verdict {
    match ending.kind {
        EndingKind::Complete => of_completion(ending, tries, successes),
        EndingKind::Failed => of_failure(ending, tries, &successes),
        EndingKind::Cancelled | EndingKind::Deleted | EndingKind::Replaced => {
            Verdict { outcome: ending::outcome_of_deletion(ending, "the Job"), decided_by: None, is_guess: false }
        }
        EndingKind::Lost => {
            let what = "the Job disappeared while podherd could not watch, so its outcome is unknown";
            let outcome = Outcome::new(FinalState::Lost, Reason::JobNotFound, Fault::Unknown, what, "");
            Verdict { outcome, decided_by: None, is_guess: true }
        }
    }
}

/// Kubernetes counts any pod in the phase Succeeded, also one that was interrupted and exited 0. Where there was such
/// a pod, the Job is a success only if those that really succeeded are enough.
fn of_completion(ending: &JobEnding, tries: &[FailedTry], successes: Successes) -> Verdict {
    let may_have_counted = |it: &&FailedTry| match it.counted {
        Counted::AsFailure => false,
        Counted::PossiblyAsSuccess => true,
        Counted::Unknown => it.outcome.state != FinalState::Lost && ending.failed_pods == 0,
    };
    let is_open = |it: &FailedTry| it.index.is_none_or(|index| !successes.indexes.contains(&index));
    let doubtful = tries.iter().filter(may_have_counted).max_by_key(|it| (is_open(it), it.time));
    if let Some(failed) = doubtful.filter(|_| !successes.meet(&ending.goal)) {
        let what =
            format!("Kubernetes calls the Job complete, but it counted pod {}, which did not succeed", failed.pod_name);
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
    Verdict { outcome: Outcome::succeeded(&what, ""), decided_by: successes.last, is_guess: false }
}

fn of_failure(ending: &JobEnding, tries: &[FailedTry], successes: &Successes) -> Verdict {
    let reason = ending::failure_reason(ending);
    let mut what = if ending.message.is_empty() { "the Job failed".into() } else { ending.message.to_string() };
    let own_tries = Vec::from_iter(tries.iter().filter(|it| !tries::follows(it, ending)));
    let lost_tries = own_tries.iter().filter(|it| it.outcome.fault == Fault::Infrastructure).count();
    if lost_tries > 0 && own_tries.len() > 1 {
        what += &format!("; {lost_tries} of its last {} failed tries were lost to the infrastructure", own_tries.len());
    }

    if reason == Reason::DeadlineExceeded {
        let outcome = Outcome::failed(reason, fault_of_failure(ending, tries, successes), &what, "");
        return match tries.iter().max_by_key(|it| it.time) {
            Some(last) => decided_by(last, outcome),
            None => Verdict { outcome, decided_by: None, is_guess: false },
        };
    }
    let Some(failed) = tries::deciding(tries, ending, &successes.indexes) else {
        // Evicted pods leave no trace, so their absence does not point at the user.
        let outcome = Outcome::failed(reason, Fault::Unknown, &what, "podherd saw none of its tasks fail");
        return Verdict { outcome, decided_by: None, is_guess: true };
    };
    let Outcome { reason, fault, message, .. } = failed.outcome.clone();
    decided_by(failed, Outcome::failed(reason, fault, &format!("{what}; pod {}", failed.pod_name), &message))
}

/// Whose fault it is that the Job ran out of tries or of time: the user's, unless the infrastructure took them.
pub fn fault_of_failure(ending: &JobEnding, tries: &[FailedTry], successes: &Successes) -> Fault {
    let is_lost = |it: &FailedTry| it.outcome.fault == Fault::Infrastructure;
    let were_lost = if ending::failure_reason(ending) == Reason::DeadlineExceeded {
        let mut own_tries = tries.iter().filter(|it| !tries::follows(it, ending)).peekable();
        own_tries.peek().is_some() && own_tries.all(is_lost)
    } else {
        tries::deciding(tries, ending, &successes.indexes).is_some_and(is_lost)
    };
    if were_lost { Fault::Infrastructure } else { Fault::User }
}

fn decided_by(failed: &FailedTry, outcome: Outcome) -> Verdict {
    let task = DecidingTask {
        uid: failed.uid.to_string(),
        pod_name: failed.pod_name.to_string(),
        exit_code: failed.exit_code,
    };
    Verdict { outcome, decided_by: Some(task), is_guess: failed.is_guess }
}
