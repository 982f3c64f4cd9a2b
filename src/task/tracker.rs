//! All tasks of one cluster: follows the cache's deltas and the clock, and says what changed.

use std::{borrow::Cow, sync::Arc};

use foldhash::{HashMap, HashMapExt};
use jiff::{SignedDuration, Timestamp};

use super::{
    advance::{self, DueDeletion},
    by_owner::{ByOwner, application_of_executor},
    evidence::{TailTiming, TaskEvidence},
    kubeflow, memory,
    observation::{Observation, OwnerEnding, OwnerView},
    profile::Profile,
    rules::Rules,
    tail::{TailRequest, has_crashed_before},
    template::Sources,
};
use crate::{
    api::{Task, TaskState},
    cache::{Cache, Delta},
    model::{Event, Job, Node, Pairs, Pod, Service, Text, Uid},
    work::{Change, CurrentWatches, Entries, JobWatch, Snapshot, Timers, Vantage, transitions, workload},
};

pub struct TaskTracker {
    cluster: String,
    rules: Arc<Rules>,
    vantage: Vantage,
    entries: Entries<TaskEvidence>,
    by_owner: ByOwner,
    /// The last versions of pods that are gone, while their verdict waits for an Event or for their owner.
    gone_pods: HashMap<Uid, Arc<Pod>>,
    /// By the Job's namespace and UID.
    owner_endings: HashMap<(Text, Text), OwnerEnding>,
    due_deletions: HashMap<Uid, DueDeletion>,
    tail_requests: Vec<TailRequest>,
}

impl TaskTracker {
    pub fn new(cluster: &str, rules: Arc<Rules>) -> Self {
        Self {
            cluster: cluster.into(),
            vantage: Vantage::new(CurrentWatches::NONE),
            entries: Entries::new(rules.retention),
            by_owner: ByOwner::default(),
            gone_pods: HashMap::new(),
            owner_endings: HashMap::new(),
            due_deletions: HashMap::new(),
            tail_requests: Vec::new(),
            rules,
        }
    }

    /// Says which watches are current. A timer that reads one that is not waits for it.
    pub fn set_current_watches(&mut self, current: CurrentWatches) {
        if current != self.vantage.current {
            self.vantage.current = current;
            self.entries.watches_changed();
        }
    }

    /// Gives the verdicts that waited for more recorded input.
    pub fn finish(&mut self, cache: &Cache, now: Timestamp) {
        self.vantage.current = CurrentWatches::ALL;
        self.vantage.input_has_ended = true;
        for uid in Vec::from_iter(self.tasks().map(|task| task.uid.clone())) {
            self.observe_again(cache, &uid, now);
        }
    }

    pub fn cluster(&self) -> &str {
        &self.cluster
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn entries(&self) -> &Entries<TaskEvidence> {
        &self.entries
    }

    pub fn get(&self, uid: &str) -> Option<&Arc<Snapshot>> {
        self.entries.get(uid)
    }

    pub fn evidence(&self, uid: &str) -> Option<Cow<'_, TaskEvidence>> {
        self.entries.evidence(uid)
    }

    pub fn tasks(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.entries.iter()
    }

    /// The tasks of a Job, oldest first.
    pub fn tasks_of_job(
        &self,
        namespace: &str,
        job_uid: &str,
    ) -> impl DoubleEndedIterator<Item = &Arc<Snapshot>> + use<'_> {
        self.tasks_of(namespace, job_uid).filter(|task| !task.owner.is_empty())
    }

    pub(super) fn tasks_of(
        &self,
        namespace: &str,
        owner: &str,
    ) -> impl DoubleEndedIterator<Item = &Arc<Snapshot>> + use<'_> {
        self.by_owner.of(namespace, owner).filter_map(|(_, uid)| self.get(uid))
    }

    /// The deletions that profiles ask for, and that have not happened yet.
    pub fn due_deletions(&self) -> &HashMap<Uid, DueDeletion> {
        &self.due_deletions
    }

    /// The changes since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.entries.take_changes()
    }

    /// The logs that have become worth reading since the last call.
    pub fn take_tail_requests(&mut self) -> Vec<TailRequest> {
        std::mem::take(&mut self.tail_requests)
    }

    /// Takes up a stored task. That is no change.
    pub fn restore(&mut self, snapshot: Arc<Snapshot>, evidence: TaskEvidence) {
        let snapshot = self.rules.in_current_profile(snapshot);
        self.by_owner.replace(None, &snapshot);
        self.entries.restore(snapshot, evidence);
    }

    /// Gives a task the verdict that another replica has committed, in place of any of its own.
    pub fn adopt(&mut self, cache: &Cache, theirs: &Snapshot, their_evidence: &TaskEvidence, now: Timestamp) {
        let uid = &theirs.uid;
        let has_pod = cache.pods.get(uid).is_some();
        if !self.entries.is_news(theirs, their_evidence, has_pod, now) {
            return;
        }

        let mut evidence = TaskEvidence { decided_at: their_evidence.decided_at, ..TaskEvidence::default() };
        let mut base = theirs;
        if has_pod && let Some(ours) = self.get(uid) {
            base = ours;
        } else if self.gone_pods.contains_key(uid) {
            evidence.gone_at = Some(now);
        } else {
            evidence.gone_at = self.evidence(uid).and_then(|ours| ours.gone_at).or(their_evidence.gone_at);
        }
        let mut task = base.task_with_verdict_of(theirs);
        task.cluster = self.cluster.clone();
        task.pod_deleted = evidence.gone_at.is_some();
        self.record(uid, &task, base.labels().into_owned(), evidence);
        self.observe_again(cache, uid, now);
    }

    pub fn on_pod(&mut self, cache: &Cache, delta: &Delta<Pod>, now: Timestamp) {
        let pod = delta.object();
        let is_over = self.evidence(&pod.meta.uid).is_some_and(|evidence| evidence.over_since.is_some());
        match delta {
            Delta::Vanished(_) if !is_over => self.vanish(cache, &pod.meta.uid, now),
            // Where the work was seen to be over, a pod that vanishes can have hidden nothing that matters.
            _ => self.observe(cache, pod, delta.is_gone(), now),
        }
    }

    pub fn on_node(&mut self, cache: &Cache, delta: &Delta<Node>, now: Timestamp) {
        if !self.rules.reads_nodes {
            return;
        }
        for pod in cache.pods_on(&delta.object().meta.name) {
            if delta.is_gone()
                && let Some(evidence) = self.entries.evidence_to_amend(&pod.meta.uid)
            {
                evidence.node_gone_since = Some(now);
            }
            self.observe(cache, pod, false, now);
        }
    }

    pub fn on_event(&mut self, cache: &Cache, delta: &Delta<Event>, now: Timestamp) {
        let event = delta.object();
        // No Event changes a task that has its verdict.
        let concerns = |task: &Arc<Snapshot>| task.namespace == event.meta.namespace && !task.state.is_terminal();
        if self.get(&event.pod_uid).is_some_and(concerns) {
            self.observe_again(cache, &event.pod_uid, now);
        }
    }

    pub fn on_service(&mut self, cache: &Cache, delta: &Delta<Service>, now: Timestamp) {
        let service = delta.object();
        if !delta.is_gone() {
            for pod in cache.pods.in_namespace(&service.meta.namespace).filter(|pod| service.selects(pod)) {
                self.observe(cache, pod, false, now);
            }
        }
    }

    /// Gives the tasks that were seen before their Job its workload.
    pub fn on_job(&mut self, cache: &Cache, delta: &Delta<Job>, now: Timestamp) {
        let Delta::Added(job) = delta else { return };
        let tasks = self.tasks_of_job(&job.meta.namespace, &job.meta.uid).map(|task| task.uid.clone());
        for uid in Vec::from_iter(tasks) {
            self.observe_again(cache, &uid, now);
        }
    }

    /// Says why a Job deletes its pods, or that it has none left to delete.
    pub fn on_owner_ending(&mut self, cache: &Cache, job: &Snapshot, ending: Option<OwnerEnding>, now: Timestamp) {
        let key = (job.namespace.clone(), Text::new(&job.uid));
        let Some(ending) = ending else {
            self.owner_endings.remove(&key);
            return;
        };
        self.owner_endings.insert(key, ending);
        let waits = |task: &&Arc<Snapshot>| self.evidence(&task.uid).is_some_and(|it| it.inquiry.is_some());
        let waiting = self.tasks_of_job(&job.namespace, &job.uid).filter(waits).map(|task| task.uid.clone());
        for uid in Vec::from_iter(waiting) {
            self.observe_again(cache, &uid, now);
        }
    }

    /// Says that a log has been read, or can't be, so that the verdict need not wait any longer.
    pub fn on_tail_done(&mut self, cache: &Cache, request: &TailRequest, now: Timestamp) {
        let tail = self.entries.evidence_to_amend(&request.uid).and_then(|evidence| evidence.tail.as_mut());
        if let Some(tail) = tail.filter(|tail| tail.container == request.container)
            && request.timing == TailTiming::Now
        {
            tail.is_done = true;
            self.observe_again(cache, &request.uid, now);
        }
    }

    /// After a list of `namespace`, or of all, ends the restored tasks whose pods it lacked.
    pub fn vanish_unlisted(&mut self, cache: &Cache, namespace: Option<&str>, unreadable: &[Uid], now: Timestamp) {
        let is_unlisted = |task: &&Arc<Snapshot>| {
            let is_in_scope = !task.is_deleted && namespace.is_none_or(|namespace| task.namespace == namespace);
            let is_accounted_for = cache.pods.get(&task.uid).is_some()
                || self.gone_pods.contains_key(&task.uid)
                || unreadable.contains(&task.uid);
            is_in_scope && !is_accounted_for
        };
        for uid in Vec::from_iter(self.tasks().filter(is_unlisted).map(|task| task.uid.clone())) {
            self.vanish(cache, &uid, now);
        }
    }

    /// Keeps every wait as long as it was, after the clock has jumped by `step`.
    pub fn follow_clock(&mut self, step: SignedDuration) {
        self.vantage.clock_steps += step;
        self.entries.follow_clock(step);
    }

    /// When `tick` next has something to do.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.entries.next_alarm()
    }

    /// Lets time pass. Call it only while the watch on pods is current.
    pub fn tick(&mut self, cache: &Cache, now: Timestamp) {
        for uid in self.entries.take_due(now) {
            self.observe_again(cache, &uid, now);
        }
        self.expire(now);
    }

    /// Forgets the tasks whose retention is over.
    pub fn expire(&mut self, now: Timestamp) {
        for task in self.entries.expire(now) {
            self.by_owner.remove(&task);
        }
    }

    fn vanish(&mut self, cache: &Cache, uid: &Uid, now: Timestamp) {
        let Some(snapshot) = self.get(uid) else { return };
        let mut task = snapshot.task_without_labels();
        let mut evidence = self.entries.evidence_or_default(uid);
        let events = Vec::from_iter(cache.events_of(&snapshot.namespace, uid));
        advance::vanish(&mut task, &mut evidence, &events, now);
        self.record(uid, &task, snapshot.labels().into_owned(), evidence);
    }

    /// Looks at the last known version of the task's pod, since something around it has changed.
    fn observe_again(&mut self, cache: &Cache, uid: &Uid, now: Timestamp) {
        if let Some(pod) = cache.pods.get(uid) {
            self.observe(cache, pod, false, now);
        } else if let Some(pod) = self.gone_pods.get(uid).cloned() {
            self.observe(cache, &pod, true, now);
        }
    }

    fn observe(&mut self, cache: &Cache, pod: &Arc<Pod>, is_gone: bool, now: Timestamp) {
        let uid = &pod.meta.uid;
        let rules = self.rules.clone();
        let (mut task, profile) = match self.get(uid) {
            // A task keeps the key that it was first seen with, and its profile for as long as that is configured.
            Some(snapshot) => {
                let mut task = snapshot.task_without_labels();
                let profile = rules.profile_of_task(&task.profile, pod);
                if let Some(profile) = profile {
                    task.profile.clone_from(&profile.name);
                }
                (task, rules.or_plain(profile))
            }
            None => {
                let Some(profile) = rules.profile_for(pod) else { return };
                (self.new_task(pod, profile), profile)
            }
        };
        let mut evidence = self.entries.evidence_or_default(uid);
        let seen = self.observation(cache, pod, profile, is_gone, now);
        let mut timers = Timers::new(now, self.vantage);
        let deletion = advance::advance(&mut task, &mut evidence, &seen, &mut timers);

        let job = pod.job().and_then(|owner| cache.jobs.get(&owner.uid));
        workload::name_task(
            &mut task,
            pod,
            job.filter(|job| job.meta.namespace == pod.meta.namespace).map(Arc::as_ref),
        );

        self.pass_on_tail_request(pod, &evidence);
        self.record(uid, &task, pod.meta.labels.clone(), evidence);
        if !task.pod_deleted {
            self.entries.schedule(uid, timers.finish());
            self.due_deletions.extend(deletion.map(|deletion| (uid.clone(), deletion)));
            if is_gone {
                self.gone_pods.insert(uid.clone(), pod.clone());
            }
        }
    }

    /// The task that a pod would be if a profile matched it. Nothing is kept, so it waits for nothing.
    pub fn judge_once(&self, cache: &Cache, delta: &Delta<Pod>, now: Timestamp) -> Task {
        let pod = delta.object();
        let profile = self.rules.or_plain(None);
        let has_vanished = matches!(delta, Delta::Vanished(_));
        let seen = self.observation(cache, pod, profile, delta.is_gone() && !has_vanished, now);
        let mut task = self.new_task(pod, profile);
        let mut evidence = TaskEvidence::default();
        let mut timers = Timers::new(now, Vantage { input_has_ended: true, ..self.vantage });
        advance::advance(&mut task, &mut evidence, &seen, &mut timers);
        if has_vanished {
            advance::vanish(&mut task, &mut evidence, &seen.events, now);
        }
        task
    }

    /// The verdict that the task will have if its pod goes from `stored` to `proposed`. Nothing is kept.
    ///
    /// `None` where that is in doubt: the cache may lack versions before `stored`, and they can show an exit before a
    /// deletion.
    pub fn foresee(&self, cache: &Cache, stored: &Pod, proposed: &Pod, now: Timestamp) -> Option<Task> {
        let uid = &stored.meta.uid;
        let cached = cache.pods.get(uid).filter(|cached| stored.meta.version.is_at_least(&cached.meta.version))?;
        let mut task = self.get(uid)?.task_without_labels();
        let mut evidence = self.entries.evidence_or_default(uid);
        let profile = self.rules.or_plain(self.rules.profile_of_task(&task.profile, cached));
        for (pod, input_has_ended) in [(stored, false), (proposed, true)] {
            let seen = self.observation(cache, pod, profile, false, now);
            let mut timers = Timers::new(now, Vantage { input_has_ended, ..self.vantage });
            advance::advance(&mut task, &mut evidence, &seen, &mut timers);
        }
        (task.state().is_terminal() && !evidence.is_guess).then_some(task)
    }

    fn observation<'a>(
        &'a self,
        cache: &'a Cache,
        pod: &'a Pod,
        profile: &'a Profile,
        is_gone: bool,
        now: Timestamp,
    ) -> Observation<'a> {
        let node = if self.rules.reads_nodes { cache.node(&pod.node).map(Arc::as_ref) } else { None };
        let service = cache.service_of(pod).map(Arc::as_ref);
        let job = pod
            .job()
            .and_then(|job| cache.jobs.named(&pod.meta.namespace, &job.name).filter(|it| *it.meta.uid == *job.uid));
        Observation {
            job_labels: job.map(|job| &job.meta.labels),
            sources: Sources { cluster: &self.cluster, pod, node, service },
            events: cache.events_of(&pod.meta.namespace, &pod.meta.uid).collect(),
            owner: self.owner_of(cache, pod),
            is_gone,
            is_protected: cache.is_protected(pod),
            node_oom_times: memory::node_oom_times(pod, cache),
            now,
            rules: &self.rules,
            profile,
            roles: self.rules.roles(pod, Some(profile)),
        }
    }

    fn owner_of<'a>(&'a self, cache: &'a Cache, pod: &Pod) -> OwnerView<'a> {
        let namespace = &pod.meta.namespace;
        if let Some(job) = pod.job() {
            if self.vantage.current.jobs == JobWatch::Absent {
                return OwnerView::None;
            }
            return OwnerView::Job { ending: self.owner_endings.get(&(namespace.clone(), job.uid.clone())), cache };
        }
        if kubeflow::job_key(&pod.meta.labels).is_some() {
            return OwnerView::Kubeflow { tasks: self, cache };
        }
        let Some(application) = application_of_executor(&pod.meta.labels) else { return OwnerView::None };
        let driver = pod.controller.as_ref().and_then(|owner| self.get(&owner.uid));
        let driver =
            driver.filter(|driver| driver.namespace == *namespace && TaskState::Running.comes_before(driver.state));
        OwnerView::Application {
            driver_ended: driver.and_then(|driver| transitions::end_began(&driver.task_without_labels().history)),
            newest_executor: self.by_owner.of(namespace, application).next_back().map(|(created, _)| created),
        }
    }

    /// Passes on the request in `evidence`, unless the task's evidence so far has it.
    fn pass_on_tail_request(&mut self, pod: &Pod, evidence: &TaskEvidence) {
        let Some(tail) = &evidence.tail else { return };
        if self.evidence(&pod.meta.uid).is_none_or(|earlier| earlier.tail.as_ref() != Some(tail)) {
            self.tail_requests.push(TailRequest {
                uid: pod.meta.uid.clone(),
                namespace: pod.meta.namespace.clone(),
                pod_name: pod.meta.name.clone(),
                container: tail.container.clone(),
                timing: tail.timing,
                with_previous: pod.container(&tail.container).is_some_and(has_crashed_before),
            });
        }
    }

    fn new_task(&self, pod: &Pod, profile: &Profile) -> Task {
        Task {
            uid: pod.meta.uid.to_string(),
            cluster: self.cluster.clone(),
            namespace: pod.meta.namespace.to_string(),
            pod_name: pod.meta.name.to_string(),
            key: profile.key(&self.cluster, pod),
            profile: profile.name.clone(),
            ..Task::default()
        }
    }

    /// Replaces the task's entry. Whatever was scheduled for it is dropped.
    fn record(&mut self, uid: &Uid, task: &Task, labels: Pairs, evidence: TaskEvidence) {
        let snapshot = self.rules.in_current_profile(Arc::new(Snapshot::of_task(uid.clone(), task, labels)));
        let old = self.entries.record(snapshot.clone(), evidence);
        self.by_owner.replace(old.as_deref(), &snapshot);
        self.due_deletions.remove(uid);
        self.gone_pods.remove(uid);
    }
}
