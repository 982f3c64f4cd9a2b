//! Jobs: a state and a verdict for each batch Job, from its conditions and its tasks. No I/O, and time is an argument.
//!
//! - `ending` notes what ends the Job, and says what that means for the pods that it deletes.
//! - `tally` counts its tasks that ended, with their `indexes`, and `findings` keeps those that did not succeed.
//! - `waits` says when the verdict is due, `decide` gives it, and `holdup` says what holds up a Job that has none yet.
//! - `gang` finds the first of the pods that failed together, and `deadline` what held up a Job that ran out of time.
//! - `queue` reads Kueue's part, `job_set` a JobSet's, and `idle` what is wrong with a Job that does nothing,
//!   such as a pod that `finalizers` hold.
//! - `activity` turns all that into the next `Job`, and `JobTracker` does so for a whole cluster.

mod activity;
mod deadline;
mod decide;
mod ending;
mod finalizers;
mod findings;
mod gang;
mod holdup;
mod idle;
mod indexes;
mod job_set;
mod queue;
mod tally;
mod waits;

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use jiff::{SignedDuration, Timestamp};

pub use self::findings::JobEvidence;
use self::{
    activity::Activity,
    findings::Findings,
    holdup::{JobObservation, PodPosition},
    tally::TaskResult,
};
use crate::{
    api::{self, Task},
    cache::{Cache, Delta},
    model::{Event, Job, Pairs, Pod, Text, Uid, Version, time},
    task::{OwnerEnding, Rules, TaskTracker},
    work::{Change, CurrentWatches, Entries, JobWatch, Snapshot, Timers, Vantage},
};

/// The tasks of a Job that a working watch has not shown for this long are no longer counted for it.
const EARLY_TASKS_AGE: Duration = Duration::from_secs(600);

/// What the Jobs are read from, at one moment.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub cache: &'a Cache,
    pub tasks: &'a TaskTracker,
    pub now: Timestamp,
}

pub struct JobTracker {
    rules: Arc<Rules>,
    vantage: Vantage,
    has_pods: bool,
    /// Unlike `current.pods`, which timers go by, this is true from the first list on, before that is stored.
    pods_are_current: bool,
    /// By namespace, or for "" where one watch covers all.
    pod_positions: HashMap<Text, PodPosition>,
    /// Likewise: where this podherd or an earlier one on its store has listed Jobs.
    watched: HashSet<Text>,
    guess_wait: Option<Duration>,
    entries: Entries<JobEvidence>,
    activities: HashMap<Uid, Activity>,
    /// By the Job's namespace and UID.
    early_tasks: HashMap<(Text, Text), EarlyTasks>,
    last_sweep: Timestamp,
    pod_endings: Vec<(Arc<Snapshot>, Option<OwnerEnding>)>,
}

/// The tasks that ended before the watch on Jobs showed their Job. Their retention may be over by the time it does.
#[derive(Default)]
struct EarlyTasks {
    findings: Findings,
    activity: Activity,
    /// None has been added since the last sweep, so the next one drops them.
    is_stale: bool,
}

/// Why a Job is looked at.
#[derive(Clone, Copy)]
enum Occasion<'a> {
    Version { object: &'a Job, is_gone: bool },
    Vanishing,
    Task { task: &'a Task, may_be_stored: bool },
    Other,
}

impl JobTracker {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self {
            vantage: Vantage::new(CurrentWatches::NONE),
            has_pods: false,
            pods_are_current: false,
            pod_positions: HashMap::default(),
            watched: HashSet::default(),
            guess_wait: None,
            entries: Entries::new(rules.retention),
            activities: HashMap::default(),
            early_tasks: HashMap::default(),
            last_sweep: Timestamp::MIN,
            pod_endings: Vec::new(),
            rules,
        }
    }

    pub fn entries(&self) -> &Entries<JobEvidence> {
        &self.entries
    }

    pub fn set_current_watches(&mut self, current: CurrentWatches, pods_are_current: bool) {
        self.pods_are_current = pods_are_current;
        if current != self.vantage.current {
            self.vantage.current = current;
            self.entries.watches_changed();
        }
    }

    /// The changes since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.entries.take_changes()
    }

    /// The Jobs whose reason for deleting pods has changed since the last call, each with that reason.
    pub fn take_pod_endings(&mut self) -> Vec<(Arc<Snapshot>, Option<OwnerEnding>)> {
        std::mem::take(&mut self.pod_endings)
    }

    /// Takes up a stored Job. That is no change.
    pub fn restore(&mut self, snapshot: Arc<Snapshot>, evidence: JobEvidence) {
        self.entries.restore(snapshot, evidence);
    }

    /// Says that all stored tasks and Jobs have been taken up. Their tasks are counted now, before any can expire.
    pub fn on_restored(&mut self, guess_wait: Option<Duration>, around: Surroundings<'_>) {
        self.guess_wait = guess_wait;
        for job in Vec::from_iter(self.entries.iter().cloned()) {
            let Some(evidence) = self.entries.evidence_to_amend(&job.uid) else { continue };
            let findings = evidence.findings.get_or_insert_default();
            let mut activity = Activity::resume(findings);
            activity.gather(&job.namespace, &job.uid, findings, around);
            self.activities.insert(job.uid.clone(), activity);
        }
    }

    /// Notes that the Jobs of a namespace, or of all for "", have been listed before.
    pub fn note_watched(&mut self, scope: &str) {
        self.watched.insert(scope.into());
    }

    /// Gives a Job the verdict that another replica has committed, in place of any of its own.
    pub fn adopt(&mut self, theirs: &Snapshot, their_evidence: &JobEvidence, around: Surroundings<'_>) {
        let uid = &theirs.uid;
        let exists = around.cache.jobs.get(uid).is_some();
        if !self.entries.is_news(theirs, their_evidence, exists, around.now) {
            return;
        }
        let mut evidence = JobEvidence { decided_at: their_evidence.decided_at, ..JobEvidence::default() };
        let base = self.entries.get(uid).filter(|_| exists).map_or(theirs, Arc::as_ref);
        if !exists {
            let ours = self.entries.evidence(uid);
            let ours = ours.as_deref();
            let seen_going = ours.and_then(|it| it.findings.as_ref()).filter(|it| it.is_gone).map(|_| around.now);
            evidence.gone_at = ours.and_then(|it| it.gone_at).or(seen_going).or(their_evidence.gone_at);
        }
        let mut job = base.job_with_verdict_of(theirs);
        job.cluster = around.tasks.cluster().into();
        job.job_deleted = evidence.gone_at.is_some();
        self.entries.record(Snapshot::of_job(&job, base.labels().into_owned()).into(), evidence);
        self.observe(uid, Occasion::Other, around);
    }

    pub fn on_job(&mut self, delta: &Delta<Job>, around: Surroundings<'_>) {
        let object = delta.object();
        let occasion = match delta {
            Delta::Vanished(_) => Occasion::Vanishing,
            _ => Occasion::Version { object, is_gone: delta.is_gone() },
        };
        self.observe(&object.meta.uid, occasion, around);
        // Recorded input can have a JobSet's Jobs in any order.
        if object.has_finished() && !self.has_pods {
            for sibling in job_set::siblings(object, around.cache).filter(|it| it.deleted_at.is_some()) {
                self.observe(&sibling.meta.uid, Occasion::Other, around);
            }
        }
    }

    pub fn on_event(&mut self, delta: &Delta<Event>, around: Surroundings<'_>) {
        let event = delta.object();
        if !event.owner_uid.is_empty() {
            self.observe(&event.owner_uid, Occasion::Other, around);
            for job in around.cache.jobs_of(&event.meta.namespace, &event.owner_uid) {
                self.observe(&job.meta.uid, Occasion::Other, around);
            }
        } else if let Some(pod) = around.cache.pods.get(&event.pod_uid) {
            self.on_pod(&Delta::Changed(pod.clone()), around);
        }
    }

    /// Takes the change of a pod, for what no task shows: its finalizers, or all of it if it matches no profile.
    pub fn on_pod(&mut self, delta: &Delta<Pod>, around: Surroundings<'_>) {
        let pod = delta.object();
        let Some(job) = pod.job() else { return };
        if around.tasks.get(&pod.meta.uid).is_some() {
            let is_its_job = self.entries.get(&job.uid).is_some_and(|job| job.namespace == pod.meta.namespace);
            if let Some(activity) = self.activities.get_mut(job.uid.as_str()).filter(|_| is_its_job) {
                activity.pods.held.note(pod, delta.is_gone());
            }
            return;
        }
        let task = around.tasks.judge_once(around.cache, delta, around.now);
        let activity = self.activities.get(job.uid.as_str());
        let is_overtaken = match activity.and_then(|activity| activity.tally.result_of(&task.uid)) {
            None => false,
            // An Event can still show that it was stopped. But once it is being deleted, it no longer shows the order.
            Some(TaskResult::Success) => pod.deletion.is_some() || delta.is_gone(),
            // The Events that showed why it did not succeed expire.
            Some(_) => !task.state().is_unsuccessful(),
        };
        if !is_overtaken {
            self.note_task(&task, !self.has_pods, around);
        }
    }

    /// Takes the changes of tasks, in order.
    pub fn on_tasks(&mut self, changes: &[Change], around: Surroundings<'_>) {
        for change in changes {
            if let Change::Updated { snapshot, .. } = change {
                self.on_task(snapshot, around);
            }
        }
    }

    pub fn on_task(&mut self, task: &Snapshot, around: Surroundings<'_>) {
        if !task.owner.is_empty() {
            self.note_task(&task.task_without_labels(), false, around);
        }
    }

    /// Says how far the watch on the pods of `namespace`, or on all, has come.
    pub fn on_pods_reached(&mut self, namespace: Option<&str>, version: &Version, now: Timestamp) {
        let scope = namespace.unwrap_or_default();
        if self.pod_positions.get(scope).is_none_or(|position| position.version != *version) {
            self.pod_positions.insert(scope.into(), PodPosition { version: version.clone(), since: now });
        }
    }

    /// Says that the first list of pods is complete, which gives the verdicts that waited for it.
    pub fn on_pods_listed(&mut self, around: Surroundings<'_>) {
        if self.has_pods {
            return;
        }
        self.has_pods = true;
        let unfinished = self.entries.iter().filter(|job| !job.state.is_terminal());
        for uid in Vec::from_iter(unfinished.map(|job| job.uid.clone())) {
            self.observe(&uid, Occasion::Other, around);
            if self.note_unseen_pods(&uid, around).is_some() {
                self.observe(&uid, Occasion::Other, around);
            }
        }
    }

    /// Takes a Job to have run if Kubernetes has counted pods whose end is unknown here. The process before this one
    /// may have shown them running, without having stored that, and a state must not go backward.
    fn note_unseen_pods(&mut self, uid: &Uid, around: Surroundings<'_>) -> Option<()> {
        let object = around.cache.jobs.get(uid)?;
        let evidence = self.entries.evidence(uid);
        let findings = evidence.as_ref().and_then(|evidence| evidence.findings.as_deref());
        let activity = self.activities.get_mut(uid)?;
        let seen = findings.map_or(0, |it| it.successes.count() + it.failures(&activity.tally));
        let counted = usize::try_from(object.succeeded.saturating_add(object.failed)).ok()?;
        (counted > seen).then(|| activity.pods.note_unseen_run(object.start_time.unwrap_or(around.now)))
    }

    /// Gives the verdicts that waited for more recorded input.
    pub fn finish(&mut self, around: Surroundings<'_>) {
        self.vantage.input_has_ended = true;
        self.on_pods_listed(around);
    }

    /// After a list of `namespace`, or of all, ends the restored Jobs that it lacked.
    pub fn on_listed(&mut self, namespace: Option<&str>, unreadable: &[Uid], around: Surroundings<'_>) {
        self.note_watched(namespace.unwrap_or_default());
        let is_unlisted = |job: &&Arc<Snapshot>| {
            let is_in_scope = !job.is_deleted && namespace.is_none_or(|namespace| job.namespace == namespace);
            is_in_scope && around.cache.jobs.get(&job.uid).is_none() && !unreadable.contains(&job.uid)
        };
        for uid in Vec::from_iter(self.entries.iter().filter(is_unlisted).map(|job| job.uid.clone())) {
            self.observe(&uid, Occasion::Vanishing, around);
        }
    }

    /// Keeps every wait as long as it was, after the clock has jumped by `step`.
    pub fn follow_clock(&mut self, step: SignedDuration) {
        self.vantage.clock_steps += step;
        self.entries.follow_clock(step);
        self.last_sweep = time::shifted(self.last_sweep, step);
        for position in self.pod_positions.values_mut() {
            position.since = time::shifted(position.since, step);
        }
    }

    /// Lets time pass. Call it only while the watch on pods is current.
    pub fn tick(&mut self, around: Surroundings<'_>) {
        for uid in self.entries.take_due(around.now) {
            self.observe(&uid, Occasion::Other, around);
        }
        self.expire(around.now);
        self.sweep_early_tasks(around.now);
    }

    /// Forgets the Jobs whose retention is over.
    pub fn expire(&mut self, now: Timestamp) {
        for job in self.entries.expire(now) {
            if self.activities.remove(&job.uid).is_some() {
                self.pod_endings.push((job, None));
            }
        }
    }

    fn sweep_early_tasks(&mut self, now: Timestamp) {
        if self.vantage.current.jobs == JobWatch::Behind || now < time::after(self.last_sweep, EARLY_TASKS_AGE) {
            return;
        }
        self.last_sweep = now;
        self.early_tasks.retain(|_, early| !early.is_stale);
        self.early_tasks.values_mut().for_each(|early| early.is_stale = true);
    }

    fn note_task(&mut self, task: &Task, may_be_stored: bool, around: Surroundings<'_>) {
        match self.entries.get(&task.job_uid) {
            // Any pod can name any owner, so one counts only in its Job's namespace.
            Some(job) if job.namespace == task.namespace && self.activities.contains_key(&job.uid) => {
                self.observe(&job.uid.clone(), Occasion::Task { task, may_be_stored }, around);
            }
            None if task.state().is_terminal() => {
                let key = (task.namespace.as_str().into(), task.job_uid.as_str().into());
                let EarlyTasks { findings, activity, is_stale } = self.early_tasks.entry(key).or_default();
                activity.note_task(task, may_be_stored, findings, around);
                forget_if_due(task, findings, activity, around);
                *is_stale = false;
            }
            _ => {}
        }
    }

    /// Begins to follow a Job that is seen for the first time.
    fn begin(&mut self, job: &api::Job, findings: &mut Findings, around: Surroundings<'_>) -> Activity {
        let key = (job.namespace.as_str().into(), job.uid.as_str().into());
        let mut early = self.early_tasks.remove(&key).unwrap_or_default();
        *findings = early.findings;
        early.activity.gather(&job.namespace, &job.uid, findings, around);
        early.activity
    }

    fn observe(&mut self, uid: &Uid, occasion: Occasion<'_>, around: Surroundings<'_>) {
        let (object, is_gone) = match occasion {
            Occasion::Version { object, is_gone } => (Some(object), is_gone),
            Occasion::Vanishing => (None, true),
            Occasion::Task { .. } | Occasion::Other => (around.cache.jobs.get(uid).map(Arc::as_ref), false),
        };
        let Some((mut job, labels)) = self.latest_version(uid, object, around) else { return };
        let mut evidence = self.entries.evidence_or_default(uid);
        let was_gone = job.job_deleted || evidence.findings.as_ref().is_some_and(|known| known.is_gone);
        // A Job can come back, after a restore of etcd.
        let is_gone = is_gone || was_gone && object.is_none();

        let mut activity = self.activities.remove(uid);
        let told_pods = activity.as_ref().and_then(|activity| activity.for_pods.clone());
        let mut timers = Timers::new(around.now, self.vantage);
        if !job.state().is_terminal() {
            let known = evidence.findings.get_or_insert_default();
            let activity = activity.get_or_insert_with(|| self.begin(&job, known, around));
            known.is_gone = is_gone;
            match (occasion, object) {
                (Occasion::Vanishing, _) => {
                    known.ending = Some(ending::note_vanishing(known.ending.take(), around.now))
                }
                (_, Some(object)) => activity::note(known, activity, object, is_gone, around.now),
                (_, None) => {}
            }
            if let Occasion::Task { task, may_be_stored } = occasion {
                activity.note_task(task, may_be_stored, known, around);
                forget_if_due(task, known, activity, around);
            }
            let seen = JobObservation {
                job: object,
                cache: around.cache,
                tasks: around.tasks,
                rules: &self.rules,
                has_pods: self.has_pods,
                pods_are_current: self.pods_are_current,
                pod_position: self.pod_positions.get(job.namespace.as_str()).or(self.pod_positions.get("")),
                predates_podherd: job.predates_podherd,
                guess_wait: self.guess_wait,
                now: around.now,
            };
            activity::advance(&mut job, &mut evidence, activity, &seen, &mut timers);
        } else if let (Occasion::Task { task, .. }, Some(activity)) = (occasion, &mut activity) {
            activity.pods.note(&task.uid.as_str().into(), task);
        }
        if job.state().is_terminal() {
            job.job_deleted = is_gone;
            evidence.gone_at = is_gone.then(|| evidence.gone_at.unwrap_or(around.now));
            // Its last pods still need its reason.
            activity = activity.filter(|activity| !activity.pods.unfinished.is_empty());
        }

        let snapshot = Arc::new(Snapshot::of_job(&job, labels));
        let for_pods = activity.as_ref().and_then(|activity| activity.for_pods.clone());
        if for_pods != told_pods {
            self.pod_endings.push((snapshot.clone(), for_pods));
        }
        self.activities.extend(activity.map(|activity| (uid.clone(), activity)));
        self.entries.record(snapshot, evidence);
        self.entries.schedule(uid, timers.finish());
    }

    fn has_watched(&self, namespace: &str) -> bool {
        self.watched.contains(namespace) || self.watched.contains("")
    }

    /// The Job as it was last recorded, with what `object` says about it, and its labels.
    fn latest_version(&self, uid: &Uid, object: Option<&Job>, around: Surroundings<'_>) -> Option<(api::Job, Pairs)> {
        let known = self.entries.get(uid);
        let Some(object) = object else {
            return known.map(|job| (job.job_without_labels(), job.labels().into_owned()));
        };
        let mut job = match known {
            Some(job) => job.job_without_labels(),
            None => api::Job {
                uid: uid.to_string(),
                cluster: around.tasks.cluster().into(),
                namespace: object.meta.namespace.to_string(),
                name: object.meta.name.to_string(),
                predates_podherd: object.has_finished() && !self.has_watched(&object.meta.namespace),
                ..api::Job::default()
            },
        };
        activity::describe(&mut job, object);
        Some((job, object.meta.labels.clone()))
    }
}

/// Bounds the tally of `task`'s Job by the tasks and pods that podherd still has.
fn forget_if_due(task: &Task, findings: &Findings, activity: &mut Activity, around: Surroundings<'_>) {
    if !activity.tally.should_forget() {
        return;
    }
    let tasks = around.tasks.tasks_of_job(&task.namespace, &task.job_uid).map(|task| &*task.uid);
    let is_sibling = |pod: &&Arc<Pod>| pod.job().is_some_and(|job| job.uid == task.job_uid);
    let pods = around.cache.pods.in_namespace(&task.namespace).filter(is_sibling).map(|pod| &*pod.meta.uid);
    activity.tally.forget_all_but(&findings.successes, tasks.chain(pods));
}
