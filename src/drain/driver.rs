//! The loop that carries a plan out, on the replica that holds the drain's lease.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::task::JoinSet;

use super::{
    act::{self, Removal},
    emptiness::Emptiness,
    hold::Hold,
    memory::{Memory, Request, SidecarStop},
    plan::{Action, Plan, plan},
    record::{Record, State},
    scene::{Resident, Scene},
    session::Session,
    stats,
};
use crate::{
    cluster::{ApiError, Severity, Subject},
    error::Error,
    model::{Pod, Uid, time},
    sidecar,
    task::Mark,
};

/// Every watcher of nodes hears each note, so there are few, and seldom.
const MAX_NOTES: usize = 32;
const NOTE_INTERVAL: Duration = Duration::from_secs(1);
/// A drain that lasts says why in an Event, and again before that one expires.
const FIRST_REMINDER: Duration = Duration::from_secs(60);
const REMINDER_INTERVAL: Duration = Duration::from_secs(1800);
const SOON: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);

pub struct Driver<'a> {
    session: &'a mut Session,
    memory: Memory,
    /// Dropping these stops them, as losing the lease must.
    removals: JoinSet<(Resident, Result<Removal, ApiError>)>,
    sidecar_stops: JoinSet<(Arc<Pod>, Option<Error>)>,
    emptiness: Emptiness,
    /// What kept the last look from ending the drain, other than a pod.
    hindrance: Option<Hold>,
    next_attempt: Timestamp,
    next_note: Timestamp,
    next_reminder: Timestamp,
}

impl<'a> Driver<'a> {
    pub fn new(session: &'a mut Session) -> Self {
        Self {
            session,
            memory: Memory::default(),
            removals: JoinSet::new(),
            sidecar_stops: JoinSet::new(),
            emptiness: Emptiness::default(),
            hindrance: None,
            next_attempt: Timestamp::MIN,
            next_note: time::after(Timestamp::now(), NOTE_INTERVAL),
            next_reminder: time::after(Timestamp::now(), FIRST_REMINDER),
        }
    }

    /// Returns when the drain has ended, or podherd is shutting down.
    pub async fn run(mut self) {
        let (herd, _driving) = (self.session.drains.herd.clone(), stats::Driving::begin(&self.session.drains.herd));
        // An earlier driver may have died between a mark and its eviction.
        let marked = Vec::from_iter(herd.cache().pods_on(&self.session.key.node).filter(|pod| is_marked(pod)).cloned());
        futures::future::join_all(marked.iter().map(|pod| herd.erase_mark(&pod.meta))).await;

        let ending = herd.lifecycle.unless_stopping(async {
            loop {
                while let Some(answer) = self.removals.try_join_next() {
                    self.on_removal(answer);
                }
                let scene = match self.session.lookout.look() {
                    Ok(scene) => scene,
                    Err(ending) => return ending,
                };
                self.session.lookout.departures.clear();
                let alarm = self.step(&scene).await;
                tokio::select! {
                    Some(answer) = self.removals.join_next() => self.on_removal(answer),
                    Some(Ok((pod, problem))) = self.sidecar_stops.join_next() => self.on_sidecar_stop(&pod, problem),
                    () = self.session.lookout.news(alarm) => {}
                }
                self.session.lookout.rest().await;
            }
        });
        let ending = ending.await;
        // Cutting a request short could leave a mark on a pod that was not evicted.
        while let Some(answer) = self.removals.join_next().await {
            self.on_removal(answer);
        }
        if let Some(ending) = ending {
            self.session.narrator.end(ending);
        }
    }

    /// Does what `scene` calls for, and says when to look again.
    async fn step(&mut self, scene: &Scene) -> Option<Timestamp> {
        self.memory.observe(scene);
        let plan = plan(scene, &self.memory, &self.session.drains.config);
        let standstill = self.session.lookout.standstill(scene);
        let is_stale = standstill.as_ref().is_some_and(|hold| hold.reason == Hold::CACHE_STALE);
        let is_late = scene.record.deadline().is_some_and(|deadline| deadline <= scene.now);
        let looks_empty = plan.remaining() == 0 && self.removals.is_empty();
        if !looks_empty && !is_late && scene.record.damaged.is_empty() {
            self.hindrance = None;
        }
        if standstill.is_none() && !is_late {
            self.dispatch(&plan, scene);
        }
        let node_hold = standstill.filter(|_| is_stale || !looks_empty).or_else(|| self.hindrance.clone());
        self.session.narrator.tell(scene.record.options, &plan, node_hold, |uid| self.memory.awaits_answer(uid));

        if self.next_reminder <= scene.now {
            let (api, message) =
                (&self.session.drains.herd.api, format!("held by {}", self.session.narrator.summary()));
            api.record_event(Subject::Node(&scene.node.meta), Severity::Normal, "DrainWaiting", &message);
            self.next_reminder = time::after(scene.now, REMINDER_INTERVAL);
        }

        let overdue = self.session.keep_deadline(scene);
        let has_settled = self.memory.returns_by <= scene.now || is_late;
        if !is_stale && self.next_attempt <= scene.now {
            match self.update_record(scene, looks_empty && has_settled, is_late).await {
                Ok(None) => {}
                Ok(Some(pause)) => self.next_attempt = time::after(Timestamp::now(), pause),
                Err(error) if error.code() == Some(409) => self.next_attempt = time::after(Timestamp::now(), SOON),
                Err(error) => {
                    self.hindrance = Some(Hold::new("ApiServer", format!("a request failed, and is retried: {error}")));
                    self.next_attempt = time::after(Timestamp::now(), RETRY);
                }
            }
        }
        let own = [self.next_attempt, self.next_note, self.next_reminder, self.memory.returns_by].map(Some);
        let alarms = [plan.look_again, scene.record.deadline(), overdue].into_iter().chain(own);
        alarms.flatten().filter(|alarm| scene.now < *alarm).min()
    }

    /// Starts the plan's actions. No pod is asked to go before those of lower priority have had their answer.
    fn dispatch(&mut self, plan: &Plan<'_>, scene: &Scene) {
        let drains = self.session.drains.clone();
        let mut busy_priority = None;
        for decision in &plan.decisions {
            let (resident, pod) = (decision.resident.clone(), &decision.resident.pod);
            let has_turn = busy_priority.is_none_or(|busy| pod.priority <= busy)
                && self.removals.len() < drains.config.parallel_evictions.get();
            match decision.action {
                Some(Action::StopSidecars) => {
                    let first = SidecarStop { began: scene.now, is_running: true, failure: None, is_futile: false };
                    self.memory.entry(pod).sidecars.get_or_insert(first).is_running = true;
                    let drains = drains.clone();
                    self.sidecar_stops.spawn(async move {
                        let problem = act::stop_sidecars(&drains, &resident.pod).await.err();
                        (resident.pod, problem)
                    });
                }
                Some(action) if has_turn => {
                    let was_refused = self.memory.of(pod).is_some_and(|tried| tried.refusal.is_some());
                    let force = (action == Action::Force).then(|| (scene.node.clone(), scene.record.clone()));
                    self.memory.sent(pod, if force.is_some() { Request::Forcing } else { Request::InFlight });
                    let drains = drains.clone();
                    self.removals.spawn(async move {
                        let answer = act::remove(&drains, &resident, was_refused, force).await;
                        (resident, answer)
                    });
                }
                _ => {}
            }
            // A pod that is only being tried again holds nobody up.
            if decision.hold.is_none() && self.memory.awaits_answer(&pod.meta.uid) {
                busy_priority.get_or_insert(pod.priority);
            }
        }
    }

    fn on_removal(&mut self, answer: Result<(Resident, Result<Removal, ApiError>), tokio::task::JoinError>) {
        let (resident, answer) = match answer {
            Ok(answered) => answered,
            Err(error) => return self.session.drains.herd.lifecycle.fail(format!("an eviction failed: {error}")),
        };
        self.memory.answered(&resident, answer.as_ref().map(drop), Timestamp::now());
        if let Ok(removal) = answer {
            self.session.narrator.ended(&resident.pod, removal == Removal::Forced);
        }
    }

    fn on_sidecar_stop(&mut self, pod: &Pod, problem: Option<Error>) {
        let is_futile = problem.as_ref().is_some_and(|error| error.reason == sidecar::SIDECAR_RESTARTS);
        // After a success this is only read if the pod's sidecars run again.
        let problem =
            problem.map_or_else(|| "they were stopped, but have not ended for good".into(), |error| error.message);
        if let Some(stop) = &mut self.memory.entry(pod).sidecars {
            (stop.is_running, stop.failure) = (false, Some((Timestamp::now(), problem)));
            stop.is_futile = is_futile;
        }
    }

    /// Records an ending, a repair or new notes. Gives how long to pause, if the node is not as empty as it looks.
    async fn update_record(
        &mut self,
        scene: &Scene,
        looks_empty: bool,
        is_late: bool,
    ) -> Result<Option<Duration>, ApiError> {
        let (mut record, mut pause) = (scene.record.clone(), None);
        if looks_empty {
            let hindrance = self.emptiness.confirm(&self.session.drains, scene).await?;
            record.state = if hindrance.is_none() { State::Drained } else { State::Draining };
            // A new hindrance is told at once. Volumes are read from the cache, which wakes the loop itself.
            pause = match &hindrance {
                _ if hindrance != self.hindrance => Some(Duration::ZERO),
                Some(hold) if hold.reason != Emptiness::VOLUMES => Some(RETRY / 4),
                _ => None,
            };
            self.hindrance = hindrance;
        }
        if is_late && record.state == State::Draining {
            record.state = State::TimedOut;
        }
        if record.state != State::Draining {
            record.notes.clear();
        } else if self.next_note <= scene.now {
            record.notes = self.notes();
        }
        if record != scene.record || !record.damaged.is_empty() {
            self.store(scene, &record).await?;
        }
        Ok(pause)
    }

    fn notes(&self) -> BTreeMap<Uid, Hold> {
        let holds = self.session.narrator.private_holds().take(MAX_NOTES);
        holds.map(|(uid, hold)| (uid, Hold { is_private: false, ..hold.clone() })).collect()
    }

    async fn store(&mut self, scene: &Scene, record: &Record) -> Result<(), ApiError> {
        let (drains, node) = (&self.session.drains, &scene.node);
        let written = drains.herd.api.patch("", &node.meta.name, &record.patch(node, None)).await?;
        self.next_note = time::after(Timestamp::now(), NOTE_INTERVAL);
        for annotation in &record.damaged {
            let (cluster, node) = (drains.herd.name(), &*node.meta.name);
            tracing::warn!(
                cluster,
                node,
                annotation,
                "a drain's timestamp was damaged, and now counts from the present"
            );
        }
        let summary = self.session.narrator.summary();
        match record.state {
            State::Drained => drains.announce(node, Severity::Normal, "Drained", "the node is drained"),
            State::TimedOut => drains.announce(node, Severity::Warning, "DrainTimedOut", &format!("held by {summary}")),
            State::Draining | State::Cancelled => {}
        }
        // If it is late, the next write is refused and tried again.
        let _ = drains.until_cached(&written).await;
        Ok(())
    }
}

fn is_marked(pod: &Pod) -> bool {
    pod.deletion.is_none() && Mark::on(pod) == Some(Mark::Drain)
}
