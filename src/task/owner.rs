//! A pod that its owner ends gets the owner's reason, in place of a plain `Deleted`.
//!
//! Nothing on a pod says who deleted it, and the owner's side of it comes on another watch or a moment later. So such
//! a verdict waits briefly.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    cause::{self, CLOCK_MARGIN},
    evidence::{Inquiry, TaskEvidence},
    fault::EndingFacts,
    judge,
    observation::{Observation, OwnerEnding, OwnerView},
    verdict::{Outcome, Reason, Verdict},
};
use crate::{
    api::{ContainerRole, Fault},
    model::{Container, Exit, time},
    work::{Reads, Timers},
};

/// How long a deleted pod waits for its Job to show why. The controller deletes first, and then writes its condition.
const JOB_WAIT: Duration = Duration::from_secs(3);
/// A driver that still needs a deleted executor has asked for another by then.
const REPLACEMENT_WAIT: Duration = Duration::from_secs(10);
/// How long an executor's failure waits for the news that its driver had ended before it.
const DRIVER_WAIT: Duration = Duration::from_secs(3);
/// How often an executor that waits looks at its application, whose changes don't wake it.
const APPLICATION_POLL: Duration = Duration::from_millis(500);

/// Gives `verdict` the owner's reason, if the owner ended the pod. Returns false while that may yet turn out so.
pub fn explain(
    verdict: &mut Verdict,
    evidence: &mut TaskEvidence,
    seen: &Observation<'_>,
    timers: &mut Timers,
) -> bool {
    let is_deletion = verdict.outcome.reason == Reason::Deleted;
    let is_in_question = match seen.owner {
        OwnerView::None => false,
        OwnerView::Job(_) => is_deletion,
        OwnerView::Application { .. } => is_deletion || verdict.outcome.reason == Reason::Error,
    };
    if !is_in_question {
        return true;
    }
    let inquiry = evidence.inquiry.get_or_insert_with(|| {
        let began = if is_deletion { cause::latest_deletion_time(seen.pod()) } else { verdict.time };
        Box::new(Inquiry { began: began.unwrap_or(seen.now), asked_at: seen.now, answer: None })
    });
    if inquiry.answer.is_none() {
        let reply = match seen.owner {
            OwnerView::Job(ending) => ask_job(ending, inquiry, seen, timers),
            OwnerView::Application { driver_ended, newest_executor } if is_deletion => {
                ask_about_deleted_executor(driver_ended, newest_executor, inquiry, seen, timers)
            }
            OwnerView::Application { driver_ended, .. } => {
                ask_about_failed_executor(driver_ended, inquiry, seen, timers)
            }
            OwnerView::None => OwnerReply::No,
        };
        match reply {
            OwnerReply::Yes(answer) => inquiry.answer = Some(*answer),
            OwnerReply::No => return true,
            OwnerReply::NotYet => return false,
        }
    }
    if let Some(answer) = inquiry.answer.clone() {
        let exit_code = answer.exit_code.or(verdict.exit_code);
        *verdict = Verdict { exit_code, time: verdict.time, was_interrupted: verdict.was_interrupted, ..answer };
    }
    true
}

/// Whether the owner ended the pod.
enum OwnerReply {
    Yes(Box<Verdict>),
    No,
    NotYet,
}

fn ask_job(ending: Option<&OwnerEnding>, inquiry: &Inquiry, seen: &Observation<'_>, timers: &mut Timers) -> OwnerReply {
    let crash = last_crash(seen, inquiry.began);
    let fits = |ending: &&OwnerEnding| {
        (ending.since..=ending.until).contains(&inquiry.began) && (crash.is_some() || !ending.needs_crash)
    };
    let Some(ending) = ending.filter(fits) else {
        let is_over = timers.wait_for_input(time::after(inquiry.asked_at, JOB_WAIT), Reads::Jobs);
        return if is_over { OwnerReply::No } else { OwnerReply::NotYet };
    };

    let mut verdict = Verdict::new(ending.outcome.clone());
    if verdict.outcome.fault == Fault::None {
        return OwnerReply::Yes(verdict.into());
    }
    let mut facts = EndingFacts { time: Some(inquiry.began), ..EndingFacts::default() };
    if let Some((container, exit)) = crash {
        verdict.outcome.message += &format!("; {}", judge::describe_crash_loop(container, exit));
        verdict.container = container.name.clone();
        verdict.exit_code = Some(exit.code);
        facts = EndingFacts { container: &container.name, exit: Some(exit), is_crash_loop: true, ..facts };
    }
    OwnerReply::Yes(seen.classify(verdict, facts).into())
}

/// A main or init container that had crashed before the deletion and was being tried again, and its crash.
fn last_crash<'a>(seen: &Observation<'a>, deleted: Timestamp) -> Option<(&'a Container, &'a Exit)> {
    let mut workers = seen.roles.having(ContainerRole::Init).chain(seen.roles.mains());
    workers.find_map(|container| {
        let before_deletion = container.exit().filter(|exit| exit.finished.is_some_and(|finished| finished <= deleted));
        let exit = before_deletion.or(container.last_exit.as_deref())?;
        (exit.code != 0 && !exit.is_lost() && container.restarts_after(exit)).then_some((container, exit))
    })
}

/// A driver deletes the executors that it no longer needs, and replaces one that it still needed.
fn ask_about_deleted_executor(
    driver_ended: Option<Timestamp>,
    newest_executor: Option<Timestamp>,
    inquiry: &Inquiry,
    seen: &Observation<'_>,
    timers: &mut Timers,
) -> OwnerReply {
    let was_replaced =
        newest_executor.is_some_and(|created| inquiry.began <= created && seen.pod().meta.created < Some(created));
    let deadline = time::after(inquiry.asked_at, REPLACEMENT_WAIT);
    if was_replaced {
        OwnerReply::No
    } else if driver_ended.is_some() {
        released("its Spark application has ended")
    } else if timers.input_has_ended() {
        // A recording may simply lack the other pods.
        OwnerReply::No
    } else if timers.wait_until(deadline, Reads::OnlyPods) {
        released("the executor was deleted, and its driver asked for no other")
    } else {
        timers.wake_at(time::after(seen.now, APPLICATION_POLL));
        OwnerReply::NotYet
    }
}

/// An executor exits with an error when it loses its driver.
fn ask_about_failed_executor(
    driver_ended: Option<Timestamp>,
    inquiry: &Inquiry,
    seen: &Observation<'_>,
    timers: &mut Timers,
) -> OwnerReply {
    if let Some(ended) = driver_ended {
        return if ended <= inquiry.began {
            released("its Spark application had ended before it")
        } else {
            OwnerReply::No
        };
    }
    let is_old = time::after(inquiry.began, DRIVER_WAIT + CLOCK_MARGIN) < inquiry.asked_at;
    if is_old || timers.wait_for_input(time::after(inquiry.asked_at, DRIVER_WAIT), Reads::OnlyPods) {
        return OwnerReply::No;
    }
    timers.wake_at(time::after(seen.now, APPLICATION_POLL));
    OwnerReply::NotYet
}

fn released(why: &str) -> OwnerReply {
    OwnerReply::Yes(Verdict::new(Outcome::released(why)).into())
}
