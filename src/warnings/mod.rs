//! Warning Events on failed and stuck Jobs, on CronJobs that miss runs, and on pods whose phase misleads.
//!
//! # Once for each
//!
//! The leader works from the present state of things, so a new one finds whatever its predecessor had yet to write.
//! Two things keep it from writing one again:
//!
//! - An Event's name follows from what it is about, so the API server refuses a second one.
//! - Kubernetes drops an Event after an hour. So the leader also keeps a `Record` of what it has written, on a Lease
//!   that nobody holds. The record may lag by some seconds, which the names cover.

mod outbox;
mod warning;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures::future::join_all;
use jiff::Timestamp;
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::time::{Instant, sleep, timeout};

use self::{
    outbox::{Outbox, Record},
    warning::{Finding, Warning},
};
use crate::{
    cluster::{Api, ApiError},
    lifecycle::Lifecycle,
    metrics,
    model::{Job, Obstacle, Uid},
    runner::{Leader, View},
    search::GapCause,
    work::{Kind, Snapshot},
    workloads::Workloads,
};

/// The names of the two Leases. Old and new replicas must agree on them during an upgrade.
const LEASE: &str = "events";
const RECORD: &str = "events-written";
/// The annotation that holds the record.
const NOTE: &str = "podherd.dev/note";

/// The outbox hands out a second's worth at a time.
const ROUND: Duration = Duration::from_secs(1);
/// In every so many rounds, all that can change with time alone is looked at, and the record is saved.
const ROUNDS_PER_REVIEW: u64 = 3;
/// A slow webhook of one namespace holds up the others this long, once for each retry.
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);
/// After an outage, verdicts for old endings can take this long to come.
const SETTLING_TIME: Duration = Duration::from_secs(15 * 60);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10 * 60);

static EVENTS: LazyLock<Family<[(&str, &str); 1], Counter>> = LazyLock::new(|| {
    metrics::register("warning_events", "Warning Events about Jobs, CronJobs and pods", Family::default())
});

fn count(outcome: &'static str, events: usize) {
    EVENTS.get_or_create(&[("outcome", outcome)]).inc_by(events as u64);
}

pub struct Warner {
    pub view: View,
    pub api: Api,
    pub leader: Leader,
    pub workloads: Arc<Workloads>,
}

impl Warner {
    /// Writes Events whenever this replica is the leader, until podherd stops.
    pub async fn run(self, lifecycle: Lifecycle) {
        ["Written", "Failed", "Dropped"].into_iter().for_each(|outcome| count(outcome, 0));
        // A replica that has not synced must not keep the Lease from one that has.
        if lifecycle.unless_stopping(self.view.until_live()).await.is_some() {
            self.leader.run_as_leader(LEASE, || self.lead()).await;
        }
    }

    async fn lead(&self) {
        let mut term = Term::begin(self).await;
        for round in 0.. {
            let is_review = round % ROUNDS_PER_REVIEW == 0;
            if self.view.health().borrow().is_live() {
                term.find_changed().await;
                if is_review {
                    term.review().await;
                }
                term.write_events().await;
            }
            term.age();
            if is_review {
                term.save_record().await;
            }
            sleep(ROUND).await;
        }
    }
}

/// One replica's time as the leader.
struct Term<'a> {
    warner: &'a Warner,
    outbox: Outbox,
    saved: Record,
    /// How far the changes of each kind have been read.
    positions: BTreeMap<Kind, u64>,
    /// The tasks and Jobs that have to be looked at again, even if they don't change.
    unsettled: BTreeSet<(Kind, Uid)>,
    /// When podherd's record of the pods begins.
    first_watched: Timestamp,
    current_since: Instant,
    last_complaint: Option<Instant>,
}

impl<'a> Term<'a> {
    async fn begin(warner: &'a Warner) -> Self {
        let Warner { view, leader, .. } = warner;
        let lease = loop {
            // It takes the same permission as the Lease that was just won.
            match leader.leases().read_data(&leader.lease_name(RECORD)).await {
                Ok(lease) => break lease,
                Err(_) => sleep(ROUND).await,
            }
        };
        let saved = Record::read(lease.annotations.get(NOTE).map_or("", String::as_str));
        let gaps = view.gaps(Kind::Task, &BTreeSet::new(), Some(i64::MIN..i64::MAX));
        let starts = gaps.iter().filter(|gap| gap.cause == GapCause::BeforeStart).map(|gap| gap.time.end / 1000);
        Self {
            warner,
            outbox: Outbox::new(saved.clone(), view.time_of_day()),
            saved,
            positions: BTreeMap::new(),
            unsettled: BTreeSet::new(),
            first_watched: starts.min().and_then(|start| Timestamp::from_second(start).ok()).unwrap_or_default(),
            current_since: Instant::now(),
            last_complaint: None,
        }
    }

    async fn find_changed(&mut self) {
        for kind in [Kind::Job, Kind::Task] {
            for snapshot in self.warner.view.changed_since(kind, self.positions.entry(kind).or_default()) {
                self.look_at(&snapshot).await;
            }
        }
    }

    async fn review(&mut self) {
        let Warner { view, workloads, .. } = self.warner;
        for (kind, uid) in std::mem::take(&mut self.unsettled) {
            if let Some(snapshot) = view.get(kind, &uid) {
                self.look_at(&snapshot).await;
            }
        }
        for troubled in workloads.troubled().iter() {
            if let Some(warning) = warning::for_cron_job(troubled, view.rules().watch_timeout) {
                self.outbox.add(warning);
            }
        }
    }

    async fn look_at(&mut self, snapshot: &Snapshot) {
        tokio::task::consume_budget().await;
        let now = self.warner.view.time_of_day();
        let Finding { warning, is_unsettled } = match snapshot.kind {
            Kind::Job => warning::for_job(snapshot, now),
            Kind::Task => warning::for_task(snapshot, self.first_watched, now),
        };
        if is_unsettled {
            self.unsettled.insert((snapshot.kind, snapshot.uid.clone()));
        }
        if let Some(warning) = warning {
            self.outbox.add(warning);
        }
    }

    async fn write_events(&mut self) {
        let Warner { view, api, .. } = self.warner;
        let write = async |warning: Warning| {
            let writing = api.create_warning(&warning.name, warning.subject(), warning.reason, &warning.message);
            let result = timeout(WRITE_TIMEOUT, writing).await;
            (warning, result)
        };
        let due = self.outbox.take_round(view.time_of_day());
        for (warning, result) in join_all(due.into_iter().map(write)).await {
            let problem = match result {
                Ok(Ok(())) => {
                    count("Written", 1);
                    None
                }
                Ok(Err(error)) if is_written_or_moot(&error) => None,
                Ok(Err(error)) => Some(error.to_string()),
                Err(_) => Some("the API server has not answered".into()),
            };
            match problem {
                None => self.outbox.done(&warning),
                Some(problem) => {
                    count("Failed", 1);
                    self.complain(&format!("cannot write an Event in {}", warning.about.namespace), &problem);
                    self.outbox.retry_later(warning, view.time_of_day());
                }
            }
        }
    }

    /// Lets the outbox forget, unless verdicts for old endings may yet come.
    fn age(&mut self) {
        let view = &self.warner.view;
        let health = view.health();
        let health = health.borrow();
        let has_jobs = health.is_up::<Job>() || health.refusal_of_jobs().is_some();
        if health.out_of_date_since().is_some() || !has_jobs {
            self.current_since = Instant::now();
        }
        self.outbox.age(view.time_of_day(), self.current_since.elapsed() >= SETTLING_TIME);
        count("Dropped", std::mem::take(&mut self.outbox.dropped));
    }

    async fn save_record(&mut self) {
        let record = self.outbox.record();
        if record == self.saved {
            return;
        }
        let leader = &self.warner.leader;
        let name = leader.lease_name(RECORD);
        let write = async {
            let mut lease = leader.leases().read_data(&name).await?;
            lease.annotations.insert(NOTE.into(), record.write());
            leader.leases().write_data(&name, lease).await
        };
        match write.await {
            Ok(_) => self.saved = record,
            Err(error) => self.complain("cannot note which Events are written", &error.to_string()),
        }
    }

    fn complain(&mut self, what: &str, error: &str) {
        if self.last_complaint.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            self.last_complaint = Some(Instant::now());
            tracing::warn!(cluster = self.warner.view.name(), error, "{what}; retrying");
        }
    }
}

/// The Event exists, or its namespace is going away.
fn is_written_or_moot(error: &ApiError) -> bool {
    error.is_gone_or_changed() || Obstacle::of(error) == Obstacle::NamespaceTerminating
}
