//! What gets an Event, and what that says.
//!
//! A verdict's `message` can quote a termination message, which can be the end of a log. So it is used here only
//! for a Job that had no pod.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    api::{Fault, TaskState},
    cluster::Subject,
    cron::{Trouble, holdup_of},
    model::{Event, Meta, shorten, time},
    work::{Snapshot, transitions},
    workloads::{Troubled, has_failed_for_good},
};

/// A pod's phase follows its containers within this time, unless a sidecar keeps it running.
const PHASE_LAG: Duration = Duration::from_secs(60);
/// A watch that has died without a sound is noticed this long after its timeout.
const WATCH_MARGIN: Duration = Duration::from_secs(10);

pub struct Warning {
    /// The Event's, which is the same on every replica.
    pub name: String,
    pub about: Meta,
    pub reason: &'static str,
    pub message: String,
    /// When the work ended. For something that goes on, when it was last seen to.
    pub time: Timestamp,
    subject: fn(&Meta) -> Subject<'_>,
}

impl Warning {
    pub fn subject(&self) -> Subject<'_> {
        (self.subject)(&self.about)
    }
}

#[derive(Default)]
pub struct Finding {
    pub warning: Option<Warning>,
    /// It has to be looked at again, even if it does not change.
    pub is_unsettled: bool,
}

pub fn for_job(snapshot: &Snapshot, now: Timestamp) -> Finding {
    if !snapshot.is_stuck && !snapshot.state.is_unsuccessful() {
        return Finding::default();
    }
    let job = snapshot.job_without_labels();
    let hint = format!("`podherd get -n {} job/{}` says more", job.namespace, job.name);
    let warning = |reason, message, time| about(snapshot, |job| Subject::Job(job), reason, message, time);
    if !job.state().is_terminal() {
        let message = format!("The Job is stuck: {}. {hint}", holdup_of(&job).unwrap_or_default());
        return Finding { warning: Some(warning("JobStuck", message, now)), is_unsettled: true };
    }
    if !has_failed_for_good(&job) {
        return Finding::default();
    }
    let mut message = format!("The Job ended {}.", verdict(job.state(), &job.reason, job.fault()));
    if !job.deciding_pod_name.is_empty() {
        let exit = job.exit_code.map(|code| format!(", with exit code {code}")).unwrap_or_default();
        message += &format!(" Pod {} decided{exit}.", job.deciding_pod_name);
    }
    if job.deciding_pod_name.is_empty() && job.pods.unwrap_or_default() == Default::default() {
        // With no pod, no container can have written any of this.
        message += &format!(" It had no pod: {}.", shorten(&job.message, 600));
    } else if !job.condition_reason.is_empty() {
        message += &format!(" Kubernetes says {}.", shorten(&job.condition_reason, 64));
    }
    let ended = transitions::entered(&job.history, job.state()).unwrap_or(now);
    Finding { warning: Some(warning("JobFailed", format!("{message} {hint}"), ended)), is_unsettled: false }
}

/// A Job's pod gets none, since its Job has the result. Nor does one that ended before `first_watched`.
pub fn for_task(snapshot: &Snapshot, first_watched: Timestamp, now: Timestamp) -> Finding {
    if !snapshot.state.is_terminal() || !snapshot.owner.is_empty() {
        return Finding::default();
    }
    let task = snapshot.task_without_labels();
    let ended = transitions::entered(&task.history, task.state()).unwrap_or(now);
    if ended < first_watched || task.fault() == Fault::None {
        return Finding::default();
    }
    let is_success = task.state() == TaskState::Succeeded;
    let is_kept_running = task.pod_phase == "Running" && task.stop_confirmed && !task.pod_deleted;
    let differs = match task.pod_phase.as_str() {
        "Succeeded" => !is_success,
        "Failed" => is_success,
        _ => is_kept_running && time::after(ended, PHASE_LAG) <= now,
    };
    if !differs {
        return Finding { warning: None, is_unsettled: is_kept_running };
    }
    let message = format!(
        "The pod's phase is {}, but its work ended {}. `podherd get -n {} {}` says more",
        task.pod_phase,
        verdict(task.state(), &task.reason, task.fault()),
        task.namespace,
        task.pod_name,
    );
    let warning = about(snapshot, |pod| Subject::Pod(pod), Event::VERDICT_DIFFERS, message, ended);
    Finding { warning: Some(warning), is_unsettled: false }
}

pub fn for_cron_job(troubled: &Troubled, watch_timeout: Duration) -> Option<Warning> {
    let Troubled { cron_job, found, at } = troubled;
    let reason = match found.trouble? {
        Trouble::Missed => "RunMissed",
        Trouble::Skipped => "RunSkipped",
        _ => return None,
    };
    let run = found.missed?.first_of_last_hour;
    // Until then, it may be the watch that is late.
    if time::between(run, *at) < watch_timeout + WATCH_MARGIN {
        return None;
    }
    Some(Warning {
        name: format!("podherd.{}.{}", cron_job.meta.uid, run.as_second()),
        about: cron_job.meta.clone(),
        reason,
        message: found.message.clone(),
        time: *at,
        subject: |cron_job| Subject::CronJob(cron_job),
    })
}

fn about(
    snapshot: &Snapshot,
    subject: fn(&Meta) -> Subject<'_>,
    reason: &'static str,
    message: String,
    time: Timestamp,
) -> Warning {
    let Snapshot { uid, namespace, name, .. } = snapshot;
    let about = Meta { uid: uid.clone(), namespace: namespace.clone(), name: name.clone(), ..Meta::default() };
    Warning { name: format!("podherd.{uid}.{}", reason.to_lowercase()), about, reason, message, time, subject }
}

/// Such as `FAILED (OOMKilled), fault: user`.
fn verdict(state: TaskState, reason: &str, fault: Fault) -> String {
    let verdict = format!("{} ({})", state.label(), shorten(reason, 64));
    if fault == Fault::Unspecified { verdict } else { format!("{verdict}, fault: {}", fault.label().to_lowercase()) }
}
