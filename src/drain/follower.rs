//! The reconciler's role without the Lease: it reports what the cache and the leader's notes show, and contends.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use jiff::Timestamp;

use super::{
    Drains, Key,
    plan::{
        alarm::Alarm,
        attempts::Attempts,
        diff::Removal,
        input::NodeView,
        plan,
        status::{self, LEADER_PATIENCE, Pause},
        wait::{Wait, WaitReason},
    },
    progress::Progress,
};
use crate::{
    cluster::{ApiError, LeaseGuard},
    model::{Pod, Uid, time},
};

/// How long to wait after the API server has refused the Lease.
const LEASE_RETRY: Duration = Duration::from_secs(5);

pub struct FollowerState {
    drains: Arc<Drains>,
    key: Key,
    /// The attempt to take the Lease, once the drain needs a leader.
    acquiring: Option<BoxFuture<'static, Result<LeaseGuard, ApiError>>>,
    /// Why the last attempt failed.
    lease_problem: Option<String>,
    /// Since when the next step has been up to the leader.
    leader_due_since: Option<Timestamp>,
    /// Kept here, since an ended drain has no view to read it from.
    last_forced_pod: Option<Uid>,
}

impl FollowerState {
    pub(super) fn new(drains: Arc<Drains>, key: Key) -> Self {
        Self { drains, key, acquiring: None, lease_problem: None, leader_due_since: None, last_forced_pod: None }
    }

    /// Notes which of the `deleted` pods the leader has evicted or forced.
    pub fn note_removals(&mut self, view: Option<&NodeView>, deleted: &[Arc<Pod>], progress: &mut Progress) {
        if let Some(view) = view {
            self.last_forced_pod.clone_from(&view.record.last_forced_pod);
        }
        let now = self.drains.view.now();
        for pod in deleted {
            if pod.disruption.as_ref().is_some_and(|it| it.reason == "EvictionByEvictionAPI") {
                progress.reported.note_removal(pod, Removal::Evicted, now);
            } else if self.last_forced_pod.as_ref() == Some(&pod.meta.uid) {
                progress.reported.note_removal(pod, Removal::Forced, now);
            }
        }
    }

    /// Reports the plan for `view`, and begins to contend for the Lease if the drain needs a leader.
    pub fn step(&mut self, view: &NodeView, pause: Option<Pause>, progress: &mut Progress, alarm: &mut Alarm) {
        let attempts = Attempts::default();
        let mut plan = plan(view, &attempts, &self.drains.config);
        plan.apply_notes(&view.record);
        alarm.add(plan.plan_again);
        if status::needs_leader(view, &plan, pause.as_ref()) {
            self.contend();
        }

        let mut node_wait = pause.as_ref().map(Pause::wait).or_else(|| view.record.node_note().cloned());
        if node_wait.is_none() && plan.has_work_for_leader() {
            let since = *self.leader_due_since.get_or_insert(view.now);
            let overdue = time::after(since, LEADER_PATIENCE);
            alarm.add(overdue);
            if overdue <= view.now {
                node_wait = Some(self.wait_for_leader());
            }
        } else {
            self.leader_due_since = None;
        }
        progress.reported.note_plan(view, &plan, node_wait, &attempts);
        progress.publish(view);
    }

    /// Completes when the attempt to take the Lease does, with `None` if it was refused. Safe to cancel.
    pub async fn acquire(&mut self) -> Option<LeaseGuard> {
        let Some(acquiring) = &mut self.acquiring else { return std::future::pending().await };
        let acquired = acquiring.await;
        self.acquiring = None;
        let error = match acquired {
            Ok(guard) => return Some(guard),
            Err(error) => error.to_string(),
        };
        if self.lease_problem.is_none() {
            tracing::error!(
                cluster = self.drains.view.name(),
                node = &*self.key.node,
                lease = self.key.lease(),
                error,
                "cannot take the lease, so the drain waits"
            );
        }
        self.lease_problem = Some(error);
        None
    }

    fn contend(&mut self) {
        if self.acquiring.is_some() || self.drains.leader.is_read_only() {
            return;
        }
        let leases = self.drains.leader.leases().clone();
        let key = self.key.clone();
        let was_refused = self.lease_problem.is_some();
        let acquiring = async move {
            if was_refused {
                tokio::time::sleep(LEASE_RETRY).await;
            }
            leases.acquire_for_node(&key.lease(), &key.node, &key.node_uid).await
        };
        self.acquiring = Some(acquiring.boxed());
    }

    fn wait_for_leader(&self) -> Wait {
        let lease = self.key.lease();
        let message = match &self.lease_problem {
            Some(problem) => format!("this podherd cannot take the lease {lease}: {problem}"),
            None => {
                format!("the next step is up to the podherd with the lease {lease}; if it died, another takes over")
            }
        };
        Wait::new(WaitReason::Lease, message)
    }
}
