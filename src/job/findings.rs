//! What a Job and its tasks have shown so far. Stored with the Job, as JSON, and so kept past the tasks' retention.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    ending::{EndingKind, JobEnding},
    gang,
    indexes::Indexes,
    queue::Queued,
    tally::{self, Successes, TaskTally},
};
use crate::{
    api::{self, Fault, Task, TaskState},
    model::{Text, Uid, shorten, time},
    task::{CLOCK_MARGIN, FinalState, Outcome, Reason, TaskEvidence},
    work::{EndTimes, KeptEvidence, transitions},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobEvidence {
    /// Dropped with the verdict.
    #[serde(rename = "job", skip_serializing_if = "Option::is_none")]
    pub(super) findings: Option<Box<Findings>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decided_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gone_at: Option<Timestamp>,
    /// The verdict was given without seeing all that it rests on, so another replica may know better.
    #[serde(skip)]
    pub is_guess: bool,
}

impl KeptEvidence for JobEvidence {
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
        let mut times = vec![self.decided_at.as_mut(), self.gone_at.as_mut()];
        if let Some(findings) = &mut self.findings {
            times.push(findings.in_doubt_since.as_mut());
            if let Some(ending) = &mut findings.ending {
                times.extend([Some(&mut ending.seen_at), ending.over_since.as_mut()]);
            }
        }
        times.into_iter().flatten()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// It has all that the verdict needs from the Job, which may be gone by then.
    pub ending: Option<JobEnding>,
    /// Some of its tasks that did not succeed, in the order of their verdicts. They can outlast the tasks' retention.
    pub failed_tries: Vec<FailedTry>,
    /// The last pod that it seemed to release, and may have counted as a success all the same.
    pub released: Option<FailedTry>,
    /// The latest pods that their node failed while they ran, or that the infrastructure kept from starting, whatever their verdict.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cut_off: Vec<FailedTry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queued: Option<Queued>,
    #[serde(flatten)]
    pub successes: Successes,
    pub is_gone: bool,
    /// Since when its verdict would be a guess, with no more of its tasks turning up.
    #[serde(skip)]
    pub in_doubt_since: Option<Timestamp>,
}

impl Findings {
    /// Whether podherd has seen the end of as many pods as Kubernetes has counted.
    pub fn account_for(&self, ending: &JobEnding, tally: &TaskTally) -> bool {
        let count = |pods: i32| usize::try_from(pods).unwrap_or_default();
        let may_pass = self.failed_tries.iter().filter(|it| it.counted == Counted::PossiblyAsSuccess).count();
        let has_successes = self.successes.count() + may_pass >= count(ending.succeeded_pods);
        let ended = self.successes.count() + self.failures(tally);
        has_successes && ended >= count(ending.succeeded_pods) + count(ending.failed_pods)
    }

    /// Whether podherd has seen at least `count` tasks fail, or more than it keeps.
    pub fn has_failures(&self, count: i32, tally: &TaskTally) -> bool {
        self.failed_tries.len() >= MAX_TRIES || self.failures(tally) >= usize::try_from(count).unwrap_or_default()
    }

    /// After a restart, the tally lacks the failures that are past their retention.
    pub fn failures(&self, tally: &TaskTally) -> usize {
        let kept = self.failed_tries.iter().filter(|it| it.outcome.state != FinalState::Lost).count();
        kept.max(tally.failures())
    }
}

/// The evidence is stored anew at each change, so it has to stay small.
const MAX_TRIES: usize = 16;
const MAX_MESSAGE_BYTES: usize = 1024;
/// A Job's controller writes its condition within this time of the failure that it is for.
const CONDITION_LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedTry {
    pub uid: Uid,
    pub pod_name: Text,
    pub index: Option<i32>,
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    /// When its end began, which is when the Job's controller counts it.
    pub time: Option<Timestamp>,
    /// When its pod was created, and when its work began and stopped. Version 0.2 stored none of these.
    pub created: Option<Timestamp>,
    pub started: Option<Timestamp>,
    pub stopped: Option<Timestamp>,
    pub counted: Counted,
    /// Its outcome is about one of its own containers.
    pub names_container: bool,
    #[serde(skip)]
    pub is_guess: bool,
}

impl FailedTry {
    pub fn new(uid: &Uid, task: &Task, outcome: Outcome, counted: Counted) -> Self {
        let entered = |state| transitions::entered(&task.history, state);
        let last_exit = task.containers.iter().filter_map(|it| api::from_timestamp(it.finish_time?)).max();
        let stopped = match task.pod_phase.as_str() {
            _ if task.state().is_terminal() => entered(task.state()),
            "Succeeded" | "Failed" => last_exit,
            _ => None,
        };
        Self {
            uid: uid.clone(),
            pod_name: task.pod_name.as_str().into(),
            index: task.job_index,
            outcome,
            exit_code: task.exit_code,
            time: transitions::end_began(&task.history),
            created: entered(TaskState::Pending),
            started: entered(TaskState::Running),
            stopped,
            counted,
            names_container: !task.reason_container.is_empty(),
            is_guess: false,
        }
    }

    /// Whether it was over too long before the Job's condition to be what that is for.
    pub fn is_long_before(&self, ending: &JobEnding) -> bool {
        let lag = self.time.max(self.stopped).zip(ending.since).map(|(ended, since)| time::between(ended, since));
        lag.is_some_and(|lag| lag > CONDITION_LAG)
    }

    /// Pods that the Job's end takes with it, and that are alike in this, have nothing different to tell.
    fn likeness(&self) -> impl PartialEq {
        let crash = self.names_container.then_some(self.exit_code);
        let remarks = self.outcome.message.matches("; ").count();
        (&self.outcome.reason, self.outcome.fault, crash, self.started.is_some(), remarks)
    }
}

/// What the Job's controller can have made of a pod, which goes by its phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Counted {
    AsFailure,
    /// Its phase is Succeeded, or may yet be.
    PossiblyAsSuccess,
    /// It went without showing a final phase.
    Unknown,
}

/// The task as a try that did not succeed, if it is one or is about to be. It may have been released.
pub fn failed_try(uid: &Uid, task: &Task, evidence: Option<&TaskEvidence>) -> Option<FailedTry> {
    let mut outcome = match FinalState::try_from(task.state) {
        Ok(state) => Outcome::new(state, task.reason.as_str().into(), task.fault(), &task.message, ""),
        Err(_) => evidence?.likely_outcome()?.clone(),
    };
    if outcome.state == FinalState::Succeeded {
        return None;
    }
    outcome.message = shorten(&outcome.message, MAX_MESSAGE_BYTES).into();
    let counted = match task.pod_phase.as_str() {
        "Failed" => Counted::AsFailure,
        "Succeeded" => Counted::PossiblyAsSuccess,
        _ if task.pod_deleted => Counted::Unknown,
        _ => Counted::PossiblyAsSuccess,
    };
    let is_guess = evidence.is_some_and(|evidence| evidence.is_guess);
    Some(FailedTry { is_guess, ..FailedTry::new(uid, task, outcome, counted) })
}

/// Takes the latest version of a task that has its verdict. Another replica's can replace an earlier one.
pub fn note(job: &mut Findings, uid: &Uid, mut failed: Option<FailedTry>) {
    if let Some(released) = failed.take_if(|it| is_released(it))
        && released.counted != Counted::AsFailure
    {
        job.released = Some(released);
    }

    let known = job.failed_tries.iter().position(|other| other.uid == *uid);
    let tries = &mut job.failed_tries;
    match (known, failed) {
        (Some(position), Some(failed)) => tries[position] = failed,
        (Some(position), None) => drop(tries.remove(position)),
        // The many pods that a Job's end takes with it must not push out the one that caused it.
        (None, Some(failed)) => {
            let is_effect = job.ending.as_ref().is_some_and(|ending| follows(&failed, ending));
            if !is_effect || !tries.iter().any(|it| it.likeness() == failed.likeness()) {
                tries.push(failed);
            }
        }
        (None, None) => {}
    }
    if tries.len() > MAX_TRIES {
        tries.retain(|it| is_open(it, &job.successes.indexes));
    }
    if tries.len() > MAX_TRIES {
        // The oldest goes, unless it alone can explain a false completion, or it brought the others down.
        tries.sort_by_key(|it| it.time);
        let miscounted = tries.iter().rfind(|it| it.counted == Counted::PossiblyAsSuccess);
        let kept = [miscounted, gang::likely_cause(tries)].map(|it| it.map(|it| &it.uid));
        let oldest = tries.iter().position(|it| !kept.contains(&Some(&it.uid)));
        tries.remove(oldest.unwrap_or_default());
    }
}

pub fn is_released(failed: &FailedTry) -> bool {
    tally::is_let_go(failed.outcome.fault, &failed.outcome.message)
}

/// Whether no later try is known to have made up for it.
pub fn is_open(failed: &FailedTry, succeeded_indexes: &Indexes) -> bool {
    failed.index.is_none_or(|index| !succeeded_indexes.contains(index))
}

/// Whether the try ended because the Job did, or after that.
pub fn follows(failed: &FailedTry, ending: &JobEnding) -> bool {
    match ending.kind {
        EndingKind::Complete | EndingKind::Lost => false,
        EndingKind::Cancelled | EndingKind::Deleted | EndingKind::Replaced => true,
        EndingKind::Failed if failed.outcome.reason.as_str() == ending.reason => true,
        EndingKind::Failed => {
            let Some((ended, since)) = failed.time.zip(ending.since) else { return false };
            // The controller writes its condition after the failure that it is for, and before it deletes any pod.
            if failed.outcome.reason == Reason::Deleted {
                since <= ended
            } else {
                time::after(since, CLOCK_MARGIN) < ended
            }
        }
    }
}

/// Whether the Job's condition names the try's pod, as that of a pod failure policy does.
pub fn is_named(failed: &FailedTry, ending: &JobEnding) -> bool {
    ending.message.contains(&format!("/{} ", failed.pod_name))
}

/// The try that made the Job fail: the one that its condition names, or else the last before it.
pub fn deciding<'a>(tries: &'a [FailedTry], ending: &JobEnding, succeeded_indexes: &Indexes) -> Option<&'a FailedTry> {
    let named = tries.iter().find(|it| is_named(it, ending));
    // Each failed index is enough to fail the Job, so a retry is in vain unless the infrastructure took them all.
    let failed_by_itself = |failed: &FailedTry| {
        let is_last = !tries.iter().any(|other| other.index == failed.index && other.time > failed.time);
        ending.reason.contains("FailedIndexes") && is_last && failed.outcome.fault != Fault::Infrastructure
    };
    // With `restartPolicy: OnFailure` the Job ends all its pods, and only the one that crashed names a container.
    let has_crash = tries.iter().any(|it| it.outcome.reason == Reason::BackoffLimitExceeded && it.names_container);
    let rank = |it: &&FailedTry| {
        if follows(it, ending) || has_crash && it.is_long_before(ending) {
            // Crashes with exit code 1 are often the peers of another.
            let has_crashed = it.names_container && follows(it, ending);
            (false, has_crashed, has_crashed && it.exit_code != Some(1), it.time)
        } else {
            (true, failed_by_itself(it), false, it.time)
        }
    };
    named.or_else(|| tries.iter().filter(|it| is_open(it, succeeded_indexes)).max_by_key(rank))
}
