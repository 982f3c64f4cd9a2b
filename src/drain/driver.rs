//! What a drain's leader does: it sends the plan's requests, and writes the drain's record.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use tokio::task::{JoinError, JoinSet};

use super::{
    Drains, WaitReason,
    narrator::DrainNarrator,
    plan::{
        Attempts, DrainPlan, DrainRecord, NodeView, Pause, PodAction, PodDecision, PodOnNode, PodStatus, RecordState,
        Removal, Request, Standing, Wait, ongoing, plan, roll::marks,
    },
    removal::{self, Emptiness, Force},
    stats,
};
use crate::{
    cluster::{ApiError, Requester, Severity, Subject},
    error::Result,
    model::{Node, Pod, time},
    reconciler::Alarm,
    sidecar::ShutdownReason,
    task::Mark,
};

/// Any replica can lead a drain, and does not know who began it. So all drains together get one caller's share of
/// the requests, and leave the rest to calls.
const REQUESTER: &str = "podherd's drains";

/// Notes are few and seldom, since every watcher of nodes receives each one.
const MAX_NOTES: usize = 32;
const NOTE_INTERVAL: Duration = Duration::from_secs(1);
/// A drain that lasts says why in an Event, and again before that one expires.
const FIRST_REMINDER: Duration = Duration::from_secs(60);
const REMINDER_INTERVAL: Duration = Duration::from_secs(1800);
const RETRY_AFTER_CONFLICT: Duration = Duration::from_millis(100);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// How often the API server is asked again about what the cache lacks.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(500);

type RemovalAnswer = (PodOnNode, Result<Removal, ApiError>);
type SidecarAnswer = (Arc<Pod>, Result<()>);

/// Dropping it stops its requests, as losing the Lease must.
pub struct DrainDriver {
    drains: Arc<Drains>,
    attempts: Attempts,
    removals: JoinSet<RemovalAnswer>,
    sidecar_stops: JoinSet<SidecarAnswer>,
    emptiness: Emptiness,
    /// What kept the last write from ending the drain, other than a pod.
    node_wait: Option<Wait>,
    next_write: Timestamp,
    next_note: Timestamp,
    next_reminder: Timestamp,
    _counted: stats::Leading,
}

impl DrainDriver {
    /// Erases the marks on the node's live pods first, since an earlier leader may have died before their eviction.
    pub async fn take_over(drains: Arc<Drains>, node: &str) -> Self {
        let counted = stats::Leading::begin(drains.view.name());
        let is_marked = |pod: &&Arc<Pod>| pod.deletion.is_none() && Mark::on(&pod.meta) == Some(Mark::Drain);
        let marked = Vec::from_iter(drains.view.cache().pods_on(node).filter(is_marked).cloned());
        join_all(marked.iter().map(|pod| drains.pod_writer.erase_mark(&pod.meta, &Mark::Drain))).await;

        let now = drains.view.now();
        Self {
            drains,
            attempts: Attempts::default(),
            removals: JoinSet::new(),
            sidecar_stops: JoinSet::new(),
            emptiness: Emptiness::default(),
            node_wait: None,
            next_write: Timestamp::MIN,
            next_note: time::after(now, NOTE_INTERVAL),
            next_reminder: time::after(now, FIRST_REMINDER),
            _counted: counted,
        }
    }

    pub fn plan<'a>(&mut self, view: &'a NodeView) -> DrainPlan<'a> {
        self.attempts.observe(view);
        plan(view, &self.attempts, &self.drains.config)
    }

    /// Carries the plan out, and adds to `alarm` when there is more to do.
    pub async fn act(
        &mut self,
        view: &NodeView,
        plan: &DrainPlan<'_>,
        mut pause: Option<Pause>,
        narrator: &mut DrainNarrator,
        alarm: &mut Alarm,
    ) {
        if pause.is_none() && plan.decisions.iter().any(|decision| decision.action.is_some()) {
            pause = self.check_record(view, alarm).await;
        }
        let status = Standing::of(view, plan, &self.attempts, pause);
        if status.may_act_on_pods() {
            self.dispatch(plan, view);
        }
        if !status.is_due_to_end() && view.record.damaged.is_empty() {
            self.node_wait = None;
        }
        let node_wait = status.pause_to_report().or_else(|| self.node_wait.clone());
        narrator.reported.note_plan(view, plan, node_wait, &self.attempts);
        narrator.publish(view);

        if self.next_reminder <= view.now {
            let message = format!("held by {}", narrator.reported.describe_remaining());
            self.drains.api.record_event(Subject::Node(&view.node.meta), Severity::Normal, "DrainWaiting", &message);
            self.next_reminder = time::after(view.now, REMINDER_INTERVAL);
        }
        if status.may_write_record()
            && self.next_write <= view.now
            && let Err(error) = self.update_record(view, &status, narrator).await
        {
            self.note_failed_write(&error);
        }

        for time in [self.next_write, self.next_note, self.next_reminder, self.attempts.returns_by] {
            alarm.add(time);
        }
    }

    /// Takes in the answers to evictions that have come.
    pub fn note_answers(&mut self, narrator: &mut DrainNarrator) {
        while let Some(answer) = self.removals.try_join_next() {
            self.note_removal(answer, narrator);
        }
    }

    /// Waits for an eviction or a sidecar shutdown to end, and takes that in. Safe to cancel.
    pub async fn next_answer(&mut self, narrator: &mut DrainNarrator) {
        tokio::select! {
            Some(answer) = self.removals.join_next() => self.note_removal(answer, narrator),
            Some(Ok(answer)) = self.sidecar_stops.join_next() => self.note_sidecar_stop(answer),
            else => std::future::pending().await,
        }
    }

    /// Waits for the evictions under way. Cutting one short could leave a mark on a pod that was not evicted.
    pub async fn finish_requests(&mut self, narrator: &mut DrainNarrator) {
        while let Some(answer) = self.removals.join_next().await {
            self.note_removal(answer, narrator);
        }
    }

    /// Asks the API server whether the drain still stands as the cache has it. A watch can be behind without knowing,
    /// as after a pause of the process, and no pod may be evicted once a cancellation has been answered.
    async fn check_record(&self, view: &NodeView, alarm: &mut Alarm) -> Option<Pause> {
        let is_unchanged = |node: &Node| {
            ongoing(node, &view.record.id, view.now).is_ok_and(|record| record.options == view.record.options)
        };
        let why = match self.drains.api.get::<Node>("", &view.node.meta.name).await {
            Ok(Some(node)) if is_unchanged(&node) => return None,
            Ok(_) => "the drain has changed, and podherd's watch has not shown that yet".into(),
            Err(error) => format!("cannot read the node: {error}"),
        };
        alarm.add(time::after(self.drains.view.now(), CONFIRM_INTERVAL));
        Some(Pause::CacheStale(why))
    }

    /// Starts the plan's actions. No pod is asked to go before those of lower priority have had their answer.
    fn dispatch(&mut self, plan: &DrainPlan<'_>, view: &NodeView) {
        let mut busy_priority = None;
        for PodDecision { subject, status, action } in &plan.decisions {
            let pod = &subject.pod;
            let has_turn = busy_priority.is_none_or(|busy| pod.priority <= busy)
                && self.removals.len() < self.drains.config.parallel_evictions.get();
            match action {
                Some(PodAction::StopSidecars) => self.stop_sidecars(pod.clone(), view.now),
                Some(PodAction::Evict) if has_turn => self.remove(subject, None),
                Some(PodAction::Force) if has_turn => {
                    self.remove(subject, Some(Force { node: view.node.clone(), record: view.record.clone() }));
                }
                _ => {}
            }
            // Counts only first tries, so that a pod that is being tried again holds nobody up.
            if *status == PodStatus::Evicting && self.attempts.awaits_answer(&pod.meta.uid) {
                busy_priority.get_or_insert(pod.priority);
            }
        }
    }

    fn remove(&mut self, subject: &PodOnNode, force: Option<Force>) {
        let was_rejected = self.attempts.of(&subject.pod).is_some_and(|tried| tried.rejections.is_some());
        self.attempts.sent(&subject.pod, if force.is_some() { Request::Forcing } else { Request::InFlight });
        let drains = self.drains.clone();
        let subject = subject.clone();
        self.removals.spawn(async move {
            let answer = Requester::named(REQUESTER).run(removal::remove(&drains, &subject, was_rejected, force)).await;
            (subject, answer)
        });
    }

    fn stop_sidecars(&mut self, pod: Arc<Pod>, now: Timestamp) {
        self.attempts.sidecar_stop_began(&pod, now);
        let drains = self.drains.clone();
        self.sidecar_stops.spawn(async move {
            let answer = Requester::named(REQUESTER).run(removal::stop_sidecars(&drains, &pod)).await;
            (pod, answer)
        });
    }

    fn note_removal(&mut self, answer: Result<RemovalAnswer, JoinError>, narrator: &mut DrainNarrator) {
        let now = self.drains.view.now();
        match answer {
            Ok((subject, Ok(removal))) => {
                self.attempts.answered(&subject, Ok(()), now);
                narrator.reported.note_removal(&subject.pod, removal, now);
            }
            Ok((subject, Err(error))) => self.attempts.answered(&subject, Err(removal::rejection(&error)), now),
            Err(error) => self.drains.lifecycle.fail(format!("an eviction failed: {error}")),
        }
    }

    fn note_sidecar_stop(&mut self, (pod, answer): SidecarAnswer) {
        let is_futile = answer.as_ref().is_err_and(|error| ShutdownReason::SidecarRestarts.is_of(error));
        let problem = match answer {
            // This is only reported if the pod's sidecars run again.
            Ok(()) => "they were stopped, but have not ended for good".into(),
            Err(error) => error.to_string(),
        };
        self.attempts.sidecar_stop_ended(&pod, problem, is_futile, self.drains.view.now());
    }

    /// Writes an ending, a repaired timestamp or new notes to the node, if there is any.
    async fn update_record(
        &mut self,
        view: &NodeView,
        status: &Standing,
        narrator: &DrainNarrator,
    ) -> Result<(), ApiError> {
        let is_confirmed_empty = status.needs_confirmation() && self.confirm_empty(view).await?;
        let mut record = view.record.clone();
        record.state = status.next_state(is_confirmed_empty);
        if record.state != RecordState::Draining {
            record.notes.clear();
        } else if self.next_note <= view.now {
            let waits = narrator.reported.leader_only_waits().take(MAX_NOTES);
            record.notes = waits.map(|(uid, wait)| (uid, Wait { is_leader_only: false, ..wait.clone() })).collect();
        }
        if record != view.record || !record.damaged.is_empty() {
            self.store(view, &record, narrator).await?;
        }
        Ok(())
    }

    /// Asks the API server whether the node is empty. If not, notes why, and when to ask again.
    async fn confirm_empty(&mut self, view: &NodeView) -> Result<bool, ApiError> {
        let wait = self.emptiness.confirm(&self.drains, view).await?;
        if wait != self.node_wait {
            // Makes the next pass follow at once, so that callers hear of the change.
            self.delay_write(Duration::from_millis(1));
        } else if wait.as_ref().is_some_and(|wait| wait.reason == WaitReason::Unconfirmed) {
            // Polls for pods only. Volumes are read from the cache, which wakes the reconciler by itself.
            self.delay_write(CONFIRM_INTERVAL);
        }
        self.node_wait = wait;
        Ok(self.node_wait.is_none())
    }

    async fn store(&mut self, view: &NodeView, record: &DrainRecord, narrator: &DrainNarrator) -> Result<(), ApiError> {
        let drains = &self.drains;
        let node = &view.node;
        let mut patch = record.patch(node, None);
        if record.state == RecordState::Drained {
            // With two writes, an uncordon between them would look to the roll like one in mid-drain, and cancel it.
            marks::note_drained(node, &record.id, &mut patch);
        }
        let written = drains.api.patch("", &node.meta.name, &patch).await?;
        self.next_note = time::after(drains.view.now(), NOTE_INTERVAL);
        for annotation in &record.damaged {
            tracing::warn!(
                cluster = drains.view.name(),
                node = &*node.meta.name,
                annotation,
                "a drain's timestamp was damaged, and now counts from the present"
            );
        }
        match record.state {
            RecordState::Drained => drains.announce(node, Severity::Normal, "Drained", "the node is drained"),
            RecordState::TimedOut => {
                let message = format!("held by {}", narrator.reported.describe_remaining());
                drains.announce(node, Severity::Warning, "DrainTimedOut", &message);
            }
            RecordState::Draining | RecordState::Cancelled => {}
        }
        // Ignores a cache that is late: the next write is then refused, and tried again.
        let _ = drains.until_cached(&written).await;
        Ok(())
    }

    fn note_failed_write(&mut self, error: &ApiError) {
        if error.is_conflict() {
            self.delay_write(RETRY_AFTER_CONFLICT);
        } else {
            self.node_wait =
                Some(Wait::new(WaitReason::ApiServer, format!("a request failed, and is retried: {error}")));
            self.delay_write(RETRY_AFTER_FAILURE);
        }
    }

    fn delay_write(&mut self, delay: Duration) {
        self.next_write = time::after(self.drains.view.now(), delay);
    }
}
