//! How one cluster's recurring work is doing: its CronJobs with their runs, and the Jobs that have just failed.
//! Every replica keeps this up by itself.

mod recall;
mod stats;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;

use self::stats::Series;
pub use self::stats::WorkloadGauges;
use crate::{
    api,
    cron::{Assessment, Runs, Situation, Trouble},
    error::Result,
    feed::Filter,
    lifecycle::Lifecycle,
    lookup::Searcher,
    model::{CronJob, Event, Text, Uid, shorten, time},
    runner::View,
    task::Reason,
    work::{Kind, Snapshot, transitions},
};

/// Runs are minutes apart, so polling will do. A call does not wait for it.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long a failed Job counts in the metrics.
const FAILURE_WINDOW: Duration = Duration::from_secs(3600);

pub struct Workloads {
    view: View,
    searcher: Searcher,
    /// Take this before the cache's lock.
    memory: Mutex<Memory>,
    /// Held while runs are looked for in the history.
    recalling: tokio::sync::Mutex<()>,
    /// With the time of each one's end.
    failed_jobs: Mutex<BTreeMap<Uid, (Series, Timestamp)>>,
    troubled: Mutex<Arc<[Troubled]>>,
}

/// A CronJob with which something was wrong at some time.
pub struct Troubled {
    pub cron_job: Arc<CronJob>,
    pub found: Assessment,
    pub at: Timestamp,
}

/// Whether the Job's end is news to someone. One that a person cancelled or deleted is not.
pub fn has_failed_for_good(job: &api::Job) -> bool {
    let is_deletion = matches!(job.reason.as_str().into(), Reason::Cancelled | Reason::Deleted);
    let was_unwanted = is_deletion && job.deciding_task_uid.is_empty();
    job.state().is_failure(job.fault()) && !was_unwanted && !job.predates_podherd
}

#[derive(Default)]
struct Memory {
    /// By namespace and name.
    cron_jobs: BTreeMap<(Text, Text), Followed>,
    /// How far the Jobs' changes have been read.
    position: u64,
}

/// A CronJob, with what the cluster forgets about it.
#[derive(Clone)]
pub struct Followed {
    pub cron_job: Arc<CronJob>,
    runs: Runs,
    /// It outlasts the Event, which Kubernetes keeps for an hour.
    refusal: Option<Arc<Event>>,
    /// When it was last found to miss runs, and the words for that. Its next run erases all trace in the cluster.
    last_miss: Option<(Timestamp, String)>,
    /// The runs that had ended when this replica first saw the CronJob have been looked for.
    is_recalled: bool,
}

impl Workloads {
    /// Also starts following the cluster in the background.
    pub fn spawn(view: View, lifecycle: &Lifecycle) -> Arc<Self> {
        let this = Arc::new(Self {
            searcher: Searcher::new(view.clone()),
            view,
            memory: Mutex::default(),
            recalling: Default::default(),
            failed_jobs: Mutex::default(),
            troubled: Mutex::default(),
        });
        lifecycle.spawn(this.clone().poll());
        this
    }

    async fn poll(self: Arc<Self>) {
        loop {
            self.view.until_live().await;
            self.follow().await;
            self.find_troubled().await;
            // The store's outage is logged where it is noticed, and the next round tries again.
            let _ = self.recall().await;
            let oldest = time::before(self.view.time_of_day(), FAILURE_WINDOW);
            self.failed_jobs.lock().retain(|_, (_, ended)| *ended >= oldest);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// As of the last time that the watches were current.
    pub fn troubled(&self) -> Arc<[Troubled]> {
        self.troubled.lock().clone()
    }

    async fn find_troubled(&self) {
        let at = self.view.time_of_day();
        if self.view.health().borrow().require_cron_jobs().is_err() {
            return;
        }
        let all = Vec::from_iter(self.memory.lock().cron_jobs.values().cloned());
        let mut troubled = Vec::new();
        for known in all {
            let (found, _) = self.assess(&known, at).await;
            let meta = &known.cron_job.meta;
            if matches!(found.trouble, Some(Trouble::Missed | Trouble::Skipped))
                && let Some(known) = self.memory.lock().cron_jobs.get_mut(&(meta.namespace.clone(), meta.name.clone()))
            {
                known.last_miss = Some((at, found.message.clone()));
            }
            if found.trouble.is_some() {
                troubled.push(Troubled { cron_job: known.cron_job, found, at });
            }
        }
        *self.troubled.lock() = troubled.into();
    }

    /// Takes in the changes of CronJobs, and of the Jobs that are their runs.
    async fn follow(&self) {
        self.view.until_readable().await;
        let mut memory = self.memory.lock();
        let cache = self.view.cache();
        memory.cron_jobs.retain(|_, known| cache.cron_jobs.get(&known.cron_job.meta.uid).is_some());
        for cron_job in cache.cron_jobs.iter() {
            let (namespace, name) = (&cron_job.meta.namespace, &cron_job.meta.name);
            let known = memory.cron_jobs.entry((namespace.clone(), name.clone())).or_insert_with(|| {
                let mut new = Followed {
                    cron_job: cron_job.clone(),
                    runs: Runs::default(),
                    refusal: None,
                    last_miss: None,
                    is_recalled: false,
                };
                let runs = cache.jobs_of(namespace, name).filter_map(|run| self.view.get(Kind::Job, &run.meta.uid));
                runs.for_each(|run| new.note(&run));
                new
            });
            known.cron_job = cron_job.clone();
            known.refusal = cache.refusal_of(cron_job).map(Arc::new).or(known.refusal.take());
        }
        drop(cache);
        for job in self.view.changed_since(Kind::Job, &mut memory.position) {
            memory.note(&job);
            if job.state.is_unsuccessful() {
                self.count_failure(&job);
            }
        }
    }

    fn count_failure(&self, snapshot: &Snapshot) {
        let job = snapshot.job_without_labels();
        let ended = transitions::entered(&job.history, job.state()).unwrap_or_default();
        if has_failed_for_good(&job) && time::between(ended, self.view.time_of_day()) <= FAILURE_WINDOW {
            let workload = shorten(&job.workload, 200);
            let series = Series { namespace: snapshot.namespace.clone(), workload: workload.into(), reason: None };
            self.failed_jobs.lock().insert(snapshot.uid.clone(), (series, ended));
        }
    }

    /// Up to `limit` of the CronJobs that match and come after this namespace and name. The filter's keys are names.
    pub async fn page(&self, filter: &Filter, after: (&str, &str), limit: usize) -> Result<Vec<Followed>> {
        self.follow().await;
        self.recall().await?;
        let is_wanted = |known: &&Followed| {
            let meta = &known.cron_job.meta;
            (&*meta.namespace, &*meta.name) > after
                && filter.covers(&meta.namespace, "")
                && (filter.keys.is_empty() || filter.keys.contains(&meta.name))
                && filter.selector.matches(&meta.labels)
        };
        Ok(self.memory.lock().cron_jobs.values().filter(is_wanted).take(limit).cloned().collect())
    }

    pub async fn describe(&self, known: &Followed) -> api::CronJob {
        let (found, active) = self.assess(known, self.view.time_of_day()).await;
        // A run can have started since `known` was copied.
        let mut runs = known.runs.clone();
        active.iter().for_each(|run| runs.note(run));
        let CronJob { meta, schedule, time_zone, last_schedule, .. } = &*known.cron_job;
        api::CronJob {
            uid: meta.uid.to_string(),
            cluster: self.view.name().into(),
            namespace: meta.namespace.to_string(),
            name: meta.name.to_string(),
            schedule: schedule.to_string(),
            time_zone: time_zone.to_string(),
            reason: found.trouble.map(<&str>::from).unwrap_or_default().into(),
            message: found.message,
            missed_runs: api::count(found.missed.map_or(0, |missed| missed.count)),
            first_missed_time: found.missed.map(|missed| api::timestamp(missed.first)),
            last_schedule_time: last_schedule.map(api::timestamp),
            next_schedule_time: found.next_run.map(api::timestamp),
            active_runs: api::count(active.len()),
            newest_run: runs.newest.as_ref().map(|run| run.job_without_labels()),
            last_success: runs.last_success().map(|run| run.job_without_labels()),
            last_failure: runs.last_failure().map(|run| run.job_without_labels()),
            usual_run_time: runs.usual_run_time().map(api::duration),
            last_miss_message: known.last_miss.as_ref().map(|(_, message)| message.clone()).unwrap_or_default(),
            last_miss_time: known.last_miss.as_ref().map(|(time, _)| api::timestamp(*time)),
            labels: meta.labels.iter().map(|(key, value)| (key.into(), value.into())).collect(),
        }
    }

    /// What is wrong with it, and its runs that have not ended.
    async fn assess(&self, known: &Followed, now: Timestamp) -> (Assessment, Vec<Arc<Snapshot>>) {
        tokio::task::consume_budget().await;
        self.view.until_readable().await;
        let meta = &known.cron_job.meta;
        let runs = Vec::from_iter(self.view.cache().jobs_of(&meta.namespace, &meta.name).cloned());
        let mut runs = Vec::from_iter(runs.iter().filter_map(|run| self.view.get(Kind::Job, &run.meta.uid)));
        runs.retain(|run| !run.state.is_terminal() && known.owns(run));
        runs.sort_by_key(|run| (run.created, run.name.clone()));
        let active = Vec::from_iter(runs.iter().map(|run| run.job_without_labels()));
        let situation = Situation {
            cron_job: &known.cron_job,
            runs: &known.runs,
            active: &active,
            refusal: known.refusal.as_deref(),
            now,
        };
        (situation.assess(), runs)
    }
}

impl Memory {
    fn note(&mut self, job: &Arc<Snapshot>) {
        if let Some(known) = self.cron_jobs.get_mut(&(job.namespace.clone(), job.owner.clone())) {
            known.note(job);
        }
    }
}

impl Followed {
    /// A Job names its CronJob, so one that is older is the run of a predecessor.
    fn owns(&self, run: &Snapshot) -> bool {
        self.cron_job.meta.created <= Some(run.created)
    }

    fn note(&mut self, run: &Arc<Snapshot>) {
        if self.owns(run) {
            self.runs.note(run);
        }
    }
}
