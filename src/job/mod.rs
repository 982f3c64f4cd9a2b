//! Jobs: a state and a verdict for each batch Job, from its conditions and its tasks. No I/O, and time is an argument.
//!
//! - `ending` notes what ends the Job, and says what that means for the pods that it deletes.
//! - `findings` keeps count of how its tasks ended.
//! - `decide` gives the verdict, and `holdup` says what holds up a Job that has none yet.
//! - `activity` turns all that into the next `Job`, and `JobTracker` does so for a whole cluster.

mod activity;
mod decide;
mod ending;
mod findings;
mod holdup;

use std::sync::Arc;

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};

pub use self::findings::JobEvidence;
use self::{
    activity::Activity,
    findings::{Findings, Successes},
    holdup::JobObservation,
};
use crate::{
    api::{self, TaskState},
    cache::{Cache, Delta},
    model::{Event, Job, Pairs, Uid},
    task::{OwnerEnding, Rules, TaskTracker},
    work::{Change, CurrentWatches, Entries, Snapshot, Timers, Vantage},
};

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
    entries: Entries<JobEvidence>,
    activities: HashMap<Uid, Activity>,
    pod_endings: Vec<(Arc<Snapshot>, Option<OwnerEnding>)>,
}

/// Why a Job is looked at.
#[derive(Clone, Copy)]
enum Occasion<'a> {
    Version { object: &'a Job, is_gone: bool },
    Vanishing,
    Task(&'a Snapshot),
    Other,
}

impl JobTracker {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self {
            vantage: Vantage::new(CurrentWatches::NONE),
            has_pods: false,
            pods_are_current: false,
            entries: Entries::new(rules.retention),
            activities: HashMap::default(),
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
            let seen_going = ours.and_then(|it| it.findings.as_ref()).filter(|it| it.is_gone).map(|_| around.now);
            evidence.gone_at = ours.and_then(|it| it.gone_at).or(seen_going).or(their_evidence.gone_at);
        }
        let mut job = base.job_with_verdict_of(theirs);
        job.cluster = around.tasks.cluster().into();
        job.job_deleted = evidence.gone_at.is_some();
        self.entries.record(Snapshot::of_job(&job, base.labels.clone()).into(), evidence);
        self.observe(uid, Occasion::Other, around);
    }

    pub fn on_job(&mut self, delta: &Delta<Job>, around: Surroundings<'_>) {
        let object = delta.object();
        let occasion = match delta {
            Delta::Vanished(_) => Occasion::Vanishing,
            _ => Occasion::Version { object, is_gone: delta.is_gone() },
        };
        self.observe(&object.meta.uid, occasion, around);
    }

    pub fn on_event(&mut self, delta: &Delta<Event>, around: Surroundings<'_>) {
        let job_uid = &delta.object().job_uid;
        if !job_uid.is_empty() {
            self.observe(job_uid, Occasion::Other, around);
        }
    }

    /// Takes the changes of tasks, in order.
    pub fn on_tasks(&mut self, changes: &[Change], around: Surroundings<'_>) {
        for change in changes {
            let Change::Updated { snapshot: task, .. } = change else { continue };
            // Any pod can name any owner, so one counts only in its Job's namespace.
            let Some(job) = self.entries.get(&task.owner).filter(|job| job.namespace == task.namespace) else {
                continue;
            };
            if !job.state.is_terminal() || self.activities.contains_key(&job.uid) {
                self.observe(&job.uid.clone(), Occasion::Task(task), around);
            }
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
        }
    }

    /// Gives the verdicts that waited for more recorded input.
    pub fn finish(&mut self, around: Surroundings<'_>) {
        self.vantage.input_has_ended = true;
        self.on_pods_listed(around);
    }

    /// After a list of `namespace`, or of all, ends the restored Jobs that it lacked.
    pub fn vanish_unlisted(&mut self, namespace: Option<&str>, unreadable: &[Uid], around: Surroundings<'_>) {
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
    }

    /// Lets time pass. Call it only while the watch on pods is current.
    pub fn tick(&mut self, around: Surroundings<'_>) {
        for uid in self.entries.take_due(around.now) {
            self.observe(&uid, Occasion::Other, around);
        }
        self.expire(around.now);
    }

    /// Forgets the Jobs whose retention is over.
    pub fn expire(&mut self, now: Timestamp) {
        for job in self.entries.expire(now) {
            if self.activities.remove(&job.uid).is_some() {
                self.pod_endings.push((job, None));
            }
        }
    }

    fn observe(&mut self, uid: &Uid, occasion: Occasion<'_>, around: Surroundings<'_>) {
        let (object, is_gone) = match occasion {
            Occasion::Version { object, is_gone } => (Some(object), is_gone),
            Occasion::Vanishing => (None, true),
            Occasion::Task(_) | Occasion::Other => (around.cache.jobs.get(uid).map(Arc::as_ref), false),
        };
        let Some((mut job, labels)) = self.latest_version(uid, object, around) else { return };
        let mut evidence = self.entries.evidence(uid).cloned().unwrap_or_default();
        let was_gone = job.job_deleted || evidence.findings.as_ref().is_some_and(|known| known.is_gone);
        // A Job can come back, after a restore of etcd.
        let is_gone = is_gone || was_gone && object.is_none();

        let mut activity = self.activities.remove(uid);
        let told_pods = activity.as_ref().and_then(|activity| activity.for_pods.clone());
        let mut timers = Timers::new(around.now, self.vantage);
        if !job.state().is_terminal() {
            let known = evidence.findings.get_or_insert_default();
            let activity = activity.get_or_insert_with(|| gather_tasks(&job, known, around));
            known.is_gone = is_gone;
            match (occasion, object) {
                (Occasion::Vanishing, _) => {
                    known.ending = Some(ending::note_vanishing(known.ending.take(), around.now))
                }
                (_, Some(object)) => activity::note(known, activity, object, is_gone, around.now),
                (_, None) => {}
            }
            if let Occasion::Task(task) = occasion {
                note_task(task, known, activity, around);
            }
            let seen = JobObservation {
                job: object,
                cache: around.cache,
                tasks: around.tasks,
                has_pods: self.has_pods,
                pods_are_current: self.pods_are_current,
                stuck_after: self.rules.job_stuck_after(),
                now: around.now,
            };
            activity::advance(&mut job, &mut evidence, activity, &seen, &mut timers);
        } else if let (Occasion::Task(task), Some(activity)) = (occasion, &mut activity) {
            note_task(task, &mut Findings::default(), activity, around);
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

    /// The Job as it was last recorded, with what `object` says about it, and its labels.
    fn latest_version(&self, uid: &Uid, object: Option<&Job>, around: Surroundings<'_>) -> Option<(api::Job, Pairs)> {
        let known = self.entries.get(uid);
        let Some(object) = object else { return known.map(|job| (job.job_without_labels(), job.labels.clone())) };
        let mut job = match known {
            Some(job) => job.job_without_labels(),
            None => api::Job {
                uid: uid.to_string(),
                cluster: around.tasks.cluster().into(),
                namespace: object.meta.namespace.to_string(),
                name: object.meta.name.to_string(),
                ..api::Job::default()
            },
        };
        activity::describe(&mut job, object);
        Some((job, object.meta.labels.clone()))
    }
}

/// Takes stock of the tasks that were seen before their Job, or before a restart.
fn gather_tasks(job: &api::Job, evidence: &mut Findings, around: Surroundings<'_>) -> Activity {
    let tasks = || around.tasks.tasks_of_job(&job.namespace, &job.uid);
    let mut activity = Activity::default();
    activity.successes = Successes::resume(evidence, tasks().filter(|task| task.state == TaskState::Succeeded).count());
    for task in tasks() {
        note_task(task, evidence, &mut activity, around);
    }
    activity
}

fn note_task(snapshot: &Snapshot, evidence: &mut Findings, activity: &mut Activity, around: Surroundings<'_>) {
    let (uid, task) = (&snapshot.uid, snapshot.task_without_labels());
    activity.pods.note(uid, &task);
    if task.state().is_terminal() {
        activity.successes.note(evidence, uid, &task);
        findings::note(evidence, uid, findings::failed_try(uid, &task, around.tasks.evidence(uid)));
    }
}
