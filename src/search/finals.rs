//! Which work failed for good.
//!
//! A `Sieve` is given a period's failed Jobs, and then its failed tasks. What it can't count at once, it holds. Its
//! `Doubts` are then settled by what else the memory and the store have: a Job speaks for its pods, and a try that
//! another has followed is not the last. Of what is left, each run counts once.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashSet};

use super::{Criteria, Dimension, Facts, Summary, Tally, TimeSpent, TooMuch};
use crate::{
    api::{Fault, TaskState},
    model::{Pairs, Text},
    work::{Kind, Lineage, Snapshot, Standing},
};

/// Where a run's name can be reused, a successor that is created later than this after a failure is another run.
const RETRY_WINDOW_MS: i64 = 30 * 60 * 1000;
const MAX_HELD_BYTES: usize = 64 << 20;

/// Orders the tries in a slot: their creation, their end, and whether they succeeded. Times have whole seconds.
pub type Rank = (i64, i64, bool);

pub fn rank(facts: &Facts<'_>, lineage: &Lineage) -> Rank {
    let ended = if facts.state.is_terminal() { facts.time } else { i64::MAX };
    (lineage.created, ended, facts.state == TaskState::Succeeded)
}

/// What is not yet known of the held failures. To settle a doubt is to remove it.
#[derive(Default)]
pub struct Doubts {
    /// The UIDs of Jobs that podherd may have.
    pub jobs: HashSet<Text>,
    pub retries: Vec<PossibleRetry>,
}

/// Asks whether the slot has a try that ranks after `after`, and was created by `created_by`.
pub struct PossibleRetry {
    pub slot: i64,
    pub after: Rank,
    pub created_by: i64,
    /// The failure's place among those that are held.
    place: usize,
}

impl Doubts {
    pub fn settle_by(&mut self, in_memory: &[Arc<Snapshot>]) {
        let mut tries: HashMap<i64, Vec<Rank>> = self.retries.iter().map(|it| (it.slot, Vec::new())).collect();
        for work in in_memory {
            self.jobs.remove(&*work.uid);
            if tries.is_empty() {
                continue;
            }
            let lineage = Lineage::of(work);
            if let Some(ranks) = lineage.slot.and_then(|slot| tries.get_mut(&slot)) {
                ranks.push(rank(&Facts::of(work), &lineage));
            }
        }
        tries.values_mut().for_each(|ranks| ranks.sort_unstable());
        self.retries.retain(|retry| {
            let ranks = &tries[&retry.slot];
            let next = ranks.get(ranks.partition_point(|rank| *rank <= retry.after));
            next.is_none_or(|(created, ..)| *created > retry.created_by)
        });
    }
}

pub struct Sieve {
    /// They apply to a run's final failure, and so only once that is known.
    criteria: Criteria,
    tally: Tally,
    held: Vec<HeldFailure>,
    held_bytes: usize,
    /// The places of the held Jobs, by UID.
    jobs: HashMap<Text, usize>,
}

struct HeldFailure {
    kind: Kind,
    lineage: Lineage,
    ended: i64,
    state: TaskState,
    fault: Fault,
    reason: Text,
    condition_reason: Text,
    namespace: Text,
    workload: Text,
    is_of_cron_job: bool,
    /// A Job has these from its failed tasks, and its place from the one that decided.
    profile: Text,
    key: Text,
    node: Text,
    zone: Text,
    labels: Pairs,
    /// A Job has that of its failed tasks.
    spent: TimeSpent,
}

impl Sieve {
    pub fn new(criteria: Criteria, dimensions: Vec<Dimension>) -> Self {
        Self { criteria, tally: Tally::new(dimensions), held: Vec::new(), held_bytes: 0, jobs: HashMap::default() }
    }

    /// What it has to be given of this kind.
    pub fn input(criteria: &Criteria, kind: Kind) -> Criteria {
        Criteria {
            kind,
            namespaces: criteria.namespaces.clone(),
            ended: criteria.ended.clone(),
            states: TaskState::UNSUCCESSFUL.into(),
            faults: Fault::OF_FAILURES.into(),
            ..Criteria::default()
        }
    }

    pub fn reads_labels_or_names(&self) -> bool {
        self.criteria.reads_labels_or_names() || self.tally.reads_labels()
    }

    pub fn add(&mut self, kind: Kind, failure: &Facts<'_>, lineage: Lineage) {
        let no_labels = Pairs::default();
        let labels = if self.reads_labels_or_names() { &*failure.labels } else { &no_labels };
        let job = self.jobs.get(&lineage.related).and_then(|place| self.held.get_mut(*place));
        if let Some(job) = job.filter(|job| kind == Kind::Task && job.namespace == failure.namespace) {
            return job.add_task(failure, labels);
        }
        if kind == Kind::Task && lineage.run.is_none() {
            if lineage.standing != Standing::NeverFinal && self.criteria.matches(failure) {
                self.tally.add(failure);
            }
            return;
        }
        self.held_bytes += size_of::<HeldFailure>() + failure.key.len() + labels.encoded().len();
        if self.held_bytes > MAX_HELD_BYTES {
            return;
        }
        if kind == Kind::Job {
            self.jobs.insert(failure.uid.into(), self.held.len());
        }
        self.held.push(HeldFailure::new(kind, failure, labels, lineage));
    }

    /// Without `reads_jobs`, a Job's pods are judged as any other tries.
    pub fn doubts(&self, reads_jobs: bool) -> Doubts {
        let mut doubts = Doubts::default();
        for (place, failure) in self.held.iter().enumerate() {
            doubts.jobs.extend(failure.job().filter(|_| reads_jobs).cloned());
            let after = (failure.lineage.created, failure.ended, false);
            let created_by = failure.last_moment_for_retry();
            doubts.retries.extend(failure.lineage.slot.map(|slot| PossibleRetry { slot, after, created_by, place }));
        }
        doubts
    }

    /// Takes the doubts that nothing has settled.
    pub fn finish(mut self, left: &Doubts, reads_jobs: bool) -> Result<Summary, TooMuch> {
        if self.held_bytes > MAX_HELD_BYTES {
            return Err(TooMuch::Failures);
        }
        let not_retried = HashSet::from_iter(left.retries.iter().map(|retry| retry.place));
        let mut runs: BTreeMap<_, Vec<(&HeldFailure, bool)>> = BTreeMap::new();
        for (place, failure) in self.held.iter().enumerate() {
            if reads_jobs && failure.job().is_some_and(|job| !left.jobs.contains(job)) {
                continue;
            }
            let is_last = failure.lineage.slot.is_none() || not_retried.contains(&place);
            let is_final = is_last && failure.lineage.standing != Standing::NeverFinal;
            runs.entry(failure.lineage.run.ok_or(place)).or_default().push((failure, is_final));
        }
        for namesakes in runs.values_mut() {
            namesakes.sort_by_key(|(failure, _)| failure.lineage.created);
            let mut open_until = i64::MIN;
            let is_same_run = |(earlier, _): &(&HeldFailure, bool), (later, _): &(&HeldFailure, bool)| {
                open_until = open_until.max(earlier.last_moment_for_retry());
                later.lineage.created <= open_until
            };
            for facts in namesakes.chunk_by(is_same_run).filter_map(final_failure) {
                if self.criteria.matches(&facts) {
                    self.tally.add(&facts);
                }
            }
        }
        self.tally.finish()
    }
}

/// The first of a run's final failures, with the time that all its failures took.
fn final_failure<'a>(run: &[(&'a HeldFailure, bool)]) -> Option<Facts<'a>> {
    let finals = run.iter().filter(|(_, is_final)| *is_final).map(|(failure, _)| *failure);
    // The rest of the order only makes the choice the same in every store.
    let first =
        finals.min_by_key(|it| (it.ended, &it.reason, &it.node, &it.workload, &it.profile, it.fault, it.state))?;
    let mut spent = TimeSpent::default();
    run.iter().for_each(|(failure, _)| spent += failure.spent);
    Some(Facts {
        uid: "",
        namespace: &first.namespace,
        pod_name: "",
        profile: &first.profile,
        key: &first.key,
        node: &first.node,
        zone: first.zone.as_str().into(),
        workload: first.workload.as_str().into(),
        cron_job: "",
        condition_reason: first.condition_reason.as_str().into(),
        labels: Cow::Borrowed(&first.labels),
        state: first.state,
        reason: first.reason.as_str().into(),
        fault: first.fault,
        is_stuck: false,
        time: first.ended,
        run_time: spent.run,
        cpu_time: spent.cpu,
        gpu_time: spent.gpu,
    })
}

impl HeldFailure {
    fn new(kind: Kind, failure: &Facts<'_>, labels: &Pairs, lineage: Lineage) -> Self {
        let is_job = kind == Kind::Job;
        Self {
            kind,
            lineage,
            ended: failure.time,
            state: failure.state,
            fault: failure.fault,
            reason: Text::new(&failure.reason),
            condition_reason: Text::new(&failure.condition_reason),
            namespace: failure.namespace.into(),
            workload: Text::new(&failure.workload),
            is_of_cron_job: !failure.cron_job.is_empty(),
            profile: if is_job { "job" } else { failure.profile }.into(),
            key: if is_job { failure.uid } else { failure.key }.into(),
            node: failure.node.into(),
            zone: Text::new(&failure.zone),
            labels: labels.clone(),
            spent: if is_job { TimeSpent::default() } else { TimeSpent::of(failure) },
        }
    }

    /// Tells a Job of one of its failed tasks.
    fn add_task(&mut self, task: &Facts<'_>, labels: &Pairs) {
        self.spent += TimeSpent::of(task);
        if self.lineage.related == task.uid {
            self.node = task.node.into();
            self.zone = Text::new(&task.zone);
            self.key = task.key.into();
        }
        // All of a Job's tasks agree on these.
        self.profile = task.profile.into();
        if !self.is_of_cron_job {
            self.workload = Text::new(&task.workload);
        }
        if !labels.is_empty() {
            let of_job_alone = self.labels.iter().filter(|(key, _)| labels.get(key).is_none());
            self.labels = of_job_alone.chain(labels.iter()).collect();
        }
    }

    /// The UID of a task's Job.
    fn job(&self) -> Option<&Text> {
        Some(&self.lineage.related).filter(|job| self.kind == Kind::Task && !job.is_empty())
    }

    fn last_moment_for_retry(&self) -> i64 {
        match self.lineage.standing {
            Standing::UniqueRun => i64::MAX,
            _ => self.ended.max(self.lineage.created).saturating_add(RETRY_WINDOW_MS),
        }
    }
}
