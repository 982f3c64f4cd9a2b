//! What is wrong with a CronJob: the table in docs/jobs.md.
//!
//! The messages go into Events, so they quote nothing that a container can have written.

use std::time::Duration;

use jiff::Timestamp;

use super::{Runs, Schedule};
use crate::{
    api::{self, TaskState},
    model::{CronJob, Event, shorten, time},
    task::Reason,
    work::transitions,
};

/// A run counts as missed once it is this late and something says why.
const GRACE: Duration = Duration::from_secs(10);
/// The same where nothing does. A controller with many CronJobs can be this late on the hour.
const UNEXPLAINED_GRACE: Duration = Duration::from_secs(120);
const MAX_COUNTED: usize = 100;
/// A run is slow past this many times the usual time, and this much more than that.
const SLOW_FACTOR: u32 = 3;
const SLOW_MARGIN: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// A CronJob and its surroundings at one moment.
pub struct Situation<'a> {
    pub cron_job: &'a CronJob,
    pub runs: &'a Runs,
    /// The runs that have not ended, oldest first.
    pub active: &'a [api::Job],
    /// The last time that its controller said why it could not start a run.
    pub refusal: Option<&'a Event>,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Trouble {
    Suspended,
    Skipped,
    Missed,
    Unscheduled,
    Stuck,
    Slow,
    LastRunFailed,
}

#[derive(Debug, Default)]
pub struct Assessment {
    pub trouble: Option<Trouble>,
    pub message: String,
    pub missed: Option<MissedRuns>,
    pub next_run: Option<Timestamp>,
}

/// The runs that were due since the last one that started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MissedRuns {
    pub count: usize,
    pub first: Timestamp,
    /// Counting whole hours from `first`, the first run of the latest hour that has one. Each such run gets an Event.
    pub first_of_last_hour: Timestamp,
}

impl Situation<'_> {
    pub fn assess(&self) -> Assessment {
        let schedule = Schedule::of(self.cron_job);
        let next_run = schedule.as_ref().ok().and_then(|schedule| schedule.next(self.now));
        if self.cron_job.is_suspended {
            let missed = schedule.ok().and_then(|it| self.missed_since(&it, self.last_start(), GRACE));
            let message = match missed {
                Some(missed) => format!("the CronJob is suspended, so {}", missed.describe()),
                None => "the CronJob is suspended".into(),
            };
            return Assessment { trouble: Some(Trouble::Suspended), message, missed, next_run: None };
        }
        let unscheduled = |message| Assessment::of(Trouble::Unscheduled, message);
        let found = match &schedule {
            _ if self.cron_job.is_being_deleted => None,
            Err(problem) => Some(unscheduled(format!("podherd cannot tell when its runs are due: {problem}"))),
            Ok(_) if next_run.is_none() => Some(unscheduled("its schedule names a day that never comes".into())),
            Ok(schedule) => self.missed_runs(schedule),
        };
        let found = found.or_else(|| self.stuck_run()).or_else(|| self.slow_run()).or_else(|| self.failed_run());
        Assessment { next_run, ..found.unwrap_or_default() }
    }

    /// The time from which the controller looks for runs that are due.
    fn last_start(&self) -> Timestamp {
        self.cron_job.last_schedule.or(self.cron_job.meta.created).unwrap_or(self.now)
    }

    fn missed_runs(&self, schedule: &Schedule) -> Option<Assessment> {
        let due = schedule.next(self.last_start())?;
        let overlap = self.overlap_at(due).map(|cause| (Trouble::Skipped, cause));
        let refusal = || self.refusal_since(due).map(|cause| (Trouble::Missed, cause));
        let deadline = self.cron_job.starting_deadline;

        let (missed, trouble, cause) = if let Some((trouble, cause)) = overlap.or_else(refusal) {
            (self.missed_since(schedule, self.last_start(), GRACE)?, trouble, cause)
        } else {
            // Until its last edit, it may have had another schedule or been suspended.
            let since = self.last_start().max(self.cron_job.edited.unwrap_or_default());
            let grace = deadline.map_or(UNEXPLAINED_GRACE, |it| it.saturating_add(GRACE).min(UNEXPLAINED_GRACE));
            let cause = "nothing on record says why; was the CronJob controller running?".into();
            (self.missed_since(schedule, since, grace)?, Trouble::Missed, cause)
        };
        let mut message = missed.describe();
        if let Some(deadline) = deadline.filter(|deadline| time::after(missed.first, *deadline) < self.now) {
            message += &format!(" within the starting deadline of {}", time::friendly(deadline));
        }
        Some(Assessment { missed: Some(missed), ..Assessment::of(trouble, format!("{message}: {cause}")) })
    }

    fn missed_since(&self, schedule: &Schedule, since: Timestamp, grace: Duration) -> Option<MissedRuns> {
        let grace = if schedule.is_zone_guessed { grace + HOUR } else { grace };
        let until = time::before(self.now, grace);
        let first = schedule.next(since).filter(|first| *first <= until)?;
        let due = std::iter::successors(Some(first), |run| schedule.next(*run)).take_while(|run| *run <= until);

        // A binary search, since a CronJob can have been stopped for years.
        let first_of_hour = |hour: u32| schedule.first_from(time::after(first, HOUR * hour)).filter(|it| *it <= until);
        let mut first_of_last_hour = first;
        let mut hour = 0;
        for step in (0..20).rev().map(|power| 1 << power) {
            if time::after(first, HOUR * (hour + step)) <= until
                && let Some(run) = first_of_hour(hour + step)
            {
                hour += step;
                first_of_last_hour = run;
            }
        }
        Some(MissedRuns { count: due.take(MAX_COUNTED).count(), first, first_of_last_hour })
    }

    /// Which run is or was in the way of the one that was due then.
    fn overlap_at(&self, due: Timestamp) -> Option<String> {
        if !self.cron_job.forbids_overlap {
            return None;
        }
        if let Some(name) = self.cron_job.active.first() {
            let holdup = self.active.iter().find(|run| run.name == *name).and_then(holdup_of);
            let holdup = holdup.map(|holdup| format!(" ({holdup})")).unwrap_or_default();
            return Some(format!("concurrencyPolicy is Forbid, and the run {name} is still active{holdup}"));
        }
        // Past a starting deadline, a skipped run is not made up for.
        let run = self.runs.newest.as_ref().filter(|run| run.created < due && run.state.is_terminal())?;
        let ended = transitions::entered(&run.job_without_labels().history, run.state)?;
        let is_too_late = time::after(due, self.cron_job.starting_deadline?) < ended;
        is_too_late.then(|| format!("concurrencyPolicy is Forbid, and the run {} lasted until {ended:.0}", run.name))
    }

    fn refusal_since(&self, due: Timestamp) -> Option<String> {
        let event = self.refusal.filter(|event| event.last_time >= Some(due))?;
        Some(format!("{}: {}", event.reason, shorten(event.message.trim_start_matches("Error creating job: "), 700)))
    }

    /// A quota or a webhook that stops a run's pods shows at once, as one that stops the run itself does.
    fn stuck_run(&self) -> Option<Assessment> {
        let has_no_pod = |run: &api::Job| run.pods.unwrap_or_default().active == 0;
        let is_refused = |run: &api::Job| run.reason == Reason::FailedCreate.as_str() && has_no_pod(run);
        let run = self.active.iter().find(|run| run.stuck || is_refused(run))?;
        let message = format!("the run {} is stuck: {}", run.name, holdup_of(run).unwrap_or_default());
        Some(Assessment::of(Trouble::Stuck, message))
    }

    fn slow_run(&self) -> Option<Assessment> {
        let usual = self.runs.usual_run_time()?;
        let limit = usual.saturating_mul(SLOW_FACTOR).max(usual + SLOW_MARGIN);
        self.active.iter().find_map(|run| {
            let ran = time::between(transitions::entered(&run.history, TaskState::Running)?, self.now);
            let [so_far, usual] = [ran, usual].map(|it| time::friendly(Duration::from_secs(it.as_secs())));
            let message = format!("the run {} has taken {so_far} so far, where {usual} is usual", run.name);
            (ran > limit).then(|| Assessment::of(Trouble::Slow, message))
        })
    }

    fn failed_run(&self) -> Option<Assessment> {
        let run = self.runs.standing_failure()?.job_without_labels();
        let message = format!("the run {} ended {} ({})", run.name, run.state().label(), run.reason);
        Some(Assessment::of(Trouble::LastRunFailed, message))
    }
}

impl Assessment {
    fn of(trouble: Trouble, message: String) -> Self {
        Self { trouble: Some(trouble), message, ..Self::default() }
    }
}

impl MissedRuns {
    fn describe(&self) -> String {
        let first = self.first;
        match self.count {
            1 => format!("the run of {first:.0} did not start"),
            MAX_COUNTED => format!("{MAX_COUNTED} or more runs since {first:.0} did not start"),
            count => format!("{count} runs since {first:.0} did not start"),
        }
    }
}

/// What holds up an unfinished Job. Only for these reasons is its message sure to quote no container's output or args.
pub fn holdup_of(job: &api::Job) -> Option<String> {
    const QUOTED: [&str; 8] = [
        "FailedCreate",
        "NoProgress",
        "WaitingForSidecars",
        "Unschedulable",
        "ImagePullBackOff",
        "ErrImagePull",
        "CreateContainerConfigError",
        "FailedMount",
    ];
    match job.reason.as_str() {
        "" => None,
        reason if QUOTED.contains(&reason) => Some(format!("{reason}: {}", shorten(&job.message, 600))),
        reason => Some(shorten(reason, 64).into()),
    }
}
