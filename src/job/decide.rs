//! A Job's verdict: the table in docs/jobs.md.

use std::sync::Arc;

use super::{
    deadline,
    ending::{self, EndingKind, JobEnding},
    findings::{self, Counted, FailedTry, Findings},
    gang,
    holdup::{JobObservation, TaskProgress},
    tally::TaskTally,
};
use crate::{
    api::{self, Fault, TaskState},
    model::counted,
    task::{FinalState, Outcome, Reason},
    work::Snapshot,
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
    pub findings: &'a Findings,
    pub tally: &'a TaskTally,
    pub pods: &'a TaskProgress,
    pub job: &'a api::Job,
    pub seen: &'a JobObservation<'a>,
}

impl SeenTasks<'_> {
    /// Those that podherd still has, oldest first.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Arc<Snapshot>> {
        self.seen.tasks.tasks_of_job(&self.job.namespace, &self.job.uid)
    }

    /// Whether Kubernetes has counted pods of which podherd saw nothing.
    pub fn lacks_any(&self, ending: &JobEnding) -> bool {
        let counted = usize::try_from(ending.failed_pods.saturating_add(ending.succeeded_pods)).unwrap_or_default();
        !self.findings.account_for(ending, self.tally) && self.all().count() < counted
    }

    fn successes(&self) -> impl DoubleEndedIterator<Item = &Arc<Snapshot>> {
        self.all().filter(|task| task.state == TaskState::Succeeded)
    }

    fn last_success(&self) -> Option<DecidingTask> {
        let task = self.successes().next_back()?.task_without_labels();
        Some(DecidingTask { uid: task.uid, pod_name: task.pod_name, exit_code: task.exit_code })
    }

    fn has_guessed_success(&self) -> bool {
        self.successes().any(|task| self.seen.tasks.evidence(&task.uid).is_some_and(|it| it.is_guess))
    }

    fn deciding(&self, ending: &JobEnding) -> Option<&FailedTry> {
        findings::deciding(&self.tries, ending, &self.findings.successes.indexes)
    }
}

pub fn verdict(ending: &JobEnding, tasks: SeenTasks<'_>) -> JobVerdict {
    match ending.kind {
        EndingKind::Complete if tasks.findings.successes.meet(&ending.goal) => success(ending, tasks),
        EndingKind::Complete => match miscounted_try(ending, &tasks) {
            Some(failed) => unless_pods_are_missing(false_completion(failed), ending, &tasks),
            None if ending.is_managed_elsewhere => success(ending, tasks),
            None => unverified(ending, &tasks),
        },
        EndingKind::Failed => unless_pods_are_missing(of_failure(ending, &tasks), ending, &tasks),
        EndingKind::Cancelled | EndingKind::Deleted | EndingKind::Replaced => {
            let mut outcome = ending::outcome_of_deletion(ending, "the Job");
            if let Some(stop) = tasks.findings.queued.as_ref().and_then(|queued| queued.stop.as_ref()) {
                outcome.message += &format!("; before that, {}", stop.outcome("it").message);
            }
            JobVerdict { outcome, decided_by: None, is_guess: false }
        }
        EndingKind::Lost => {
            let what = "the Job disappeared while podherd could not watch, so its outcome is unknown";
            let outcome = Outcome::new(FinalState::Lost, Reason::JobNotFound, Fault::Unknown, what, "");
            JobVerdict { outcome, decided_by: None, is_guess: true }
        }
    }
}

/// Makes the verdict a guess if Kubernetes has counted pods that podherd did not see.
fn unless_pods_are_missing(mut verdict: JobVerdict, ending: &JobEnding, tasks: &SeenTasks<'_>) -> JobVerdict {
    verdict.is_guess |= !ending.is_managed_elsewhere && !tasks.findings.account_for(ending, tasks.tally);
    verdict
}

/// A try that did not succeed, and that Kubernetes has counted as a success. It counts any pod in the phase Succeeded,
/// also one that was interrupted and exited 0.
fn miscounted_try<'a>(ending: &JobEnding, tasks: &'a SeenTasks<'_>) -> Option<&'a FailedTry> {
    // Otherwise Kubernetes may have counted each as a failure, and a pod that podherd missed as the success.
    let exceeds_counted_failures =
        ending.failed_pods == 0 || tasks.findings.has_failures(ending.failed_pods.saturating_add(1), tasks.tally);
    if !exceeds_counted_failures && !tasks.findings.account_for(ending, tasks.tally) {
        return None;
    }
    let may_have_counted = |it: &&FailedTry| match it.counted {
        _ if it.outcome.state == FinalState::Lost => false,
        Counted::AsFailure => false,
        Counted::PossiblyAsSuccess => true,
        Counted::Unknown => ending.failed_pods == 0,
    };
    let rank = |it: &&FailedTry| (findings::is_open(it, &tasks.findings.successes.indexes), it.time);
    tasks.tries.iter().chain(&tasks.findings.released).filter(may_have_counted).max_by_key(rank)
}

fn false_completion(failed: &FailedTry) -> JobVerdict {
    let what =
        format!("Kubernetes calls the Job complete, but it counted pod {}, which did not succeed", failed.pod_name);
    // A Job does not count the pods that it releases, so somebody else deleted this one.
    if failed.outcome.fault == Fault::None {
        let outcome = Outcome::killed(Reason::Deleted, Fault::Unknown, &what, "it was deleted while it ran");
        return decided_by(failed, outcome);
    }
    let Outcome { state, reason, fault, message } = failed.outcome.clone();
    decided_by(failed, Outcome::new(state, reason, fault, &what, &message))
}

fn unverified(ending: &JobEnding, tasks: &SeenTasks<'_>) -> JobVerdict {
    let what = format!(
        "Kubernetes calls the Job complete and counts {} as succeeded, but podherd saw {} succeed",
        counted(ending.succeeded_pods, "pod"),
        tasks.findings.successes.count(),
    );
    let why = "Kubernetes also counts a pod that was interrupted and exited 0, so the Job's outcome is unknown";
    let outcome = Outcome::new(FinalState::Lost, Reason::Unverified, Fault::Unknown, &format!("{what}; {why}"), "");
    JobVerdict { outcome, decided_by: None, is_guess: true }
}

fn success(ending: &JobEnding, tasks: SeenTasks<'_>) -> JobVerdict {
    let mut what = match ending.reason.as_str() {
        "SuccessPolicy" => "the Job met its success policy".into(),
        _ => format!("{} succeeded", counted(ending.succeeded_pods, "pod")),
    };
    if ending.failed_pods > 0 {
        what += &format!(", and {} had failed", counted(ending.failed_pods, "pod"));
    }
    JobVerdict {
        outcome: Outcome::succeeded(&what, ""),
        decided_by: tasks.last_success(),
        is_guess: tasks.has_guessed_success(),
    }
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
        return deadline::verdict(ending, &what, tasks);
    }
    let Some(failed) = tasks.deciding(ending).filter(|it| was_seen_to_decide(it, ending, tasks)) else {
        // Evicted pods leave no trace, so their absence does not point at the user.
        let mut detail = String::from(match tasks.tally.failures() {
            _ if ending.is_managed_elsewhere => "its pods ran elsewhere",
            0 => "podherd saw none of its tasks fail",
            _ => "podherd did not see its last try fail",
        });
        if tasks.tries.is_empty()
            && let Some(task) = tasks.last_success()
        {
            detail += &format!("; if pod {} is the one that failed, one of its sidecars did", task.pod_name);
        }
        let outcome = Outcome::failed(reason, Fault::Unknown, &what, &detail);
        return JobVerdict { outcome, decided_by: None, is_guess: !ending.is_managed_elsewhere };
    };
    let first = gang::first_cause(failed, ending, tasks);
    let Outcome { reason, fault, message, .. } = first.outcome.clone();
    if first.uid != failed.uid {
        let what =
            format!("{what}; pod {} failed together with pod {}, which went first", failed.pod_name, first.pod_name);
        return decided_by(first, Outcome::failed(reason, fault, &what, &message));
    }
    // A pod that the Job ended already quotes the Job's message.
    let is_quoted = !ending.message.is_empty() && message.contains(&what);
    let what = if is_quoted { format!("pod {}", failed.pod_name) } else { format!("{what}; pod {}", failed.pod_name) };
    decided_by(failed, Outcome::failed(reason, fault, &what, &message))
}

/// False where the try that made the Job fail ended unseen, so that `failed` is only the last that podherd knows of.
fn was_seen_to_decide(failed: &FailedTry, ending: &JobEnding, tasks: &SeenTasks<'_>) -> bool {
    if failed.outcome.state == FinalState::Lost {
        return false;
    }
    // A failed index decides, however long the others run after it.
    if findings::is_named(failed, ending) || ending.reason.contains("FailedIndexes") {
        return true;
    }
    !failed.is_long_before(ending) || tasks.findings.has_failures(ending.failed_pods, tasks.tally)
}

/// Whose fault it is that the Job ran out of tries or of time: the user's, unless the infrastructure took them.
pub fn fault_of_failure(ending: &JobEnding, tasks: &SeenTasks<'_>) -> Fault {
    let is_lost = |it: &FailedTry| it.outcome.fault == Fault::Infrastructure;
    let were_lost = if ending::failure_reason(ending) == Reason::DeadlineExceeded {
        let own_tries = || tasks.tries.iter().filter(|it| !findings::follows(it, ending));
        let last_loss = own_tries().map(|it| it.time).max();
        last_loss.is_some_and(|until| deadline::is_large_share(ending.started, until, ending))
            && own_tries().all(is_lost)
    } else {
        // The watch on pods may have yet to show the failure that the condition is for.
        let last = tasks.deciding(ending).filter(|it| !it.is_long_before(ending));
        last.is_some_and(|last| is_lost(gang::first_cause(last, ending, tasks)))
    };
    if were_lost { Fault::Infrastructure } else { Fault::User }
}

pub fn decided_by(failed: &FailedTry, outcome: Outcome) -> JobVerdict {
    let task = DecidingTask {
        uid: failed.uid.to_string(),
        pod_name: failed.pod_name.to_string(),
        exit_code: failed.exit_code,
    };
    JobVerdict { outcome, decided_by: Some(task), is_guess: failed.is_guess }
}
