//! One drain on one replica: it follows the drain for its callers, and drives it while it has the lease.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::sync::Notify;

use super::{
    Drains,
    driver::Driver,
    hold::Hold,
    lookout::Lookout,
    memory::Memory,
    narrator::{Ending, Narrator},
    plan::{Plan, plan},
    roster::Key,
    scene::Scene,
    story::Story,
};
use crate::model::time;

/// How long the driver is given to act before callers hear that it has not.
const DRIVER_PATIENCE: Duration = Duration::from_secs(2);
const LEASE_RETRY: Duration = Duration::from_secs(5);

pub struct Session {
    pub drains: Arc<Drains>,
    pub key: Key,
    pub lookout: Lookout,
    pub narrator: Narrator,
}

impl Session {
    pub fn new(drains: Arc<Drains>, key: Key, story: Arc<Story>) -> Self {
        let (lookout, narrator) = (Lookout::new(drains.clone(), key.clone()), Narrator::new(story, key.node.clone()));
        Self { drains, key, lookout, narrator }
    }

    pub async fn run(mut self) {
        let (herd, lease) = (self.drains.herd.clone(), self.key.lease());
        let (cluster, node) = (herd.name(), self.key.node.to_string());
        let mut lease_problem = None;
        loop {
            let (has_failed, needs_driver) = (lease_problem.is_some(), Notify::new());
            let acquiring = async {
                needs_driver.notified().await;
                if has_failed {
                    tokio::time::sleep(LEASE_RETRY).await;
                }
                herd.leases.acquire(&lease).await
            };
            let acquired = tokio::select! {
                biased;
                () = herd.lifecycle.stopping() => return,
                () = self.follow(&needs_driver, lease_problem.as_deref()) => return,
                acquired = acquiring => acquired,
            };
            match acquired {
                Ok(tenure) => {
                    lease_problem = None;
                    tracing::info!(cluster, node, lease, "driving a drain");
                    if tenure.hold(Driver::new(&mut self).run()).await.is_some() {
                        return;
                    }
                    tracing::warn!(cluster, node, lease, "lost the lease");
                }
                Err(error) => {
                    let error = error.to_string();
                    if !has_failed {
                        tracing::error!(cluster, node, lease, error, "cannot take the lease, so the drain waits");
                    }
                    lease_problem = Some(error);
                }
            }
        }
    }

    /// Tells what the cache and the driver's notes show, until the drain ends.
    async fn follow(&mut self, needs_driver: &Notify, lease_problem: Option<&str>) {
        let (mut overdue, mut last_forced_pod) = (None, None);
        loop {
            let scene = self.lookout.look();
            last_forced_pod = scene.as_ref().map_or(last_forced_pod, |scene| scene.record.last_forced_pod.clone());
            for pod in std::mem::take(&mut self.lookout.departures) {
                let was_evicted = pod.disruption.as_ref().is_some_and(|it| it.reason == "EvictionByEvictionAPI");
                if was_evicted || last_forced_pod.as_ref() == Some(&pod.meta.uid) {
                    self.narrator.ended(&pod, !was_evicted);
                }
            }
            let scene = match scene {
                Ok(scene) => scene,
                Err(ending) => return self.narrator.end(ending),
            };
            let mut plan = plan(&scene, &Memory::default(), &self.drains.config);
            apply_notes(&mut plan, &scene);

            let standstill = self.lookout.standstill(&scene).or_else(|| scene.record.notes.get("").cloned());
            // A long queue would otherwise spend all the requests that leases have.
            let is_idle = standstill.as_ref().is_some_and(|hold| hold.reason == Hold::QUEUED)
                && plan.remaining() > 0
                && scene.record.is_open(scene.now);
            if !is_idle && !self.drains.herd.options.read_only {
                needs_driver.notify_one();
            }
            let is_drivers_move = plan.remaining() == 0 || plan.decisions.iter().any(|it| it.action.is_some());
            let patience = overdue.unwrap_or(time::after(scene.now, DRIVER_PATIENCE));
            overdue = (is_drivers_move && standstill.is_none()).then_some(patience);
            let unattended = overdue.filter(|overdue| *overdue <= scene.now).map(|_| self.unattended(lease_problem));
            self.narrator.tell(scene.record.options, &plan, standstill.or(unattended), |_| false);

            let alarms = [plan.look_again, overdue, scene.record.deadline(), self.keep_deadline(&scene)];
            self.lookout.news(alarms.into_iter().flatten().filter(|alarm| scene.now < *alarm).min()).await;
            self.lookout.rest().await;
        }
    }

    /// Ends the callers' wait where nobody could record the timeout. Until then, says when that would be.
    pub fn keep_deadline(&mut self, scene: &Scene) -> Option<Timestamp> {
        let overdue = time::after(scene.record.deadline()?, DRIVER_PATIENCE);
        if overdue <= scene.now {
            self.narrator.end(Ending::TimedOut);
        }
        Some(overdue)
    }

    fn unattended(&self, lease_problem: Option<&str>) -> Hold {
        let lease = self.key.lease();
        let message = match lease_problem {
            Some(problem) => format!("this podherd cannot take the lease {lease}: {problem}"),
            None => {
                format!("the next step is up to the podherd with the lease {lease}; if it died, another takes over")
            }
        };
        Hold::new("Lease", message)
    }
}

fn apply_notes(plan: &mut Plan<'_>, scene: &Scene) {
    for decision in plan.decisions.iter_mut().filter(|it| !it.stays && it.resident.pod.deletion.is_none()) {
        if let Some(note) = scene.record.notes.get(&decision.resident.pod.meta.uid) {
            (decision.hold, decision.action) = (Some(note.clone()), None);
        }
    }
}
