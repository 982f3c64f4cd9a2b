//! Automatic mode: finds finished pods that only sidecars keep alive, and stops those unasked.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::{
    Exec, Selection, Sidecars,
    error::ShutdownError,
    plan::{self, shutdown_steps::ShutdownStep},
    pod_queue::{LiveSidecars, PodQueue},
    stats::Resisting,
};
use crate::{
    cluster::{Severity, Subject},
    model::{Pod, Uid},
    runner::{Changed, View},
};

/// Set to `false`, it keeps automatic mode off a pod.
const OPT_OUT: &str = "podherd.dev/auto-shutdown-sidecars";

pub struct AutoShutdown {
    sidecars: Arc<Sidecars>,
    view: View,
}

impl AutoShutdown {
    pub fn new(sidecars: Arc<Sidecars>) -> Self {
        Self { view: sidecars.view.clone(), sidecars }
    }

    /// Frees pods until it is dropped. Only the replica that holds the Lease may run this.
    pub async fn run(&self) {
        let config = &self.sidecars.config.auto;
        let mut changes = self.view.changes();
        let mut health = self.view.health();
        let mut queue = PodQueue::new(config.backoff.0);
        let resisting = Resisting::of(self.view.name());
        let mut freeing = FuturesUnordered::new();
        self.view.until_live().await;
        self.review_all(&mut queue);
        loop {
            resisting.set(queue.resisting());
            let may_begin = health.borrow_and_update().is_live() && freeing.len() < config.concurrency.get();
            if may_begin && let Some(uid) = queue.begin(Instant::now()) {
                freeing.push(async move { (self.free(&uid).await, uid) });
                continue;
            }
            let due = if may_begin { queue.next_due() } else { None };
            tokio::select! {
                changed = changes.next() => match changed {
                    Changed::Pod(pod) => self.review(&mut queue, &pod.meta.uid),
                    Changed::Task(task) => self.review(&mut queue, &task.uid),
                    Changed::Anything => self.review_all(&mut queue),
                    _ => {}
                },
                Some((outcome, uid)) = freeing.next() => {
                    let resists = queue.finish(&uid, outcome.as_ref().err(), Instant::now());
                    if resists && let Err(error) = outcome {
                        self.warn(&uid, &error);
                    }
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                Ok(()) = health.changed() => {}
            }
        }
    }

    fn review_all(&self, queue: &mut PodQueue) {
        let mut uids: Vec<Uid> = queue.uids().cloned().collect();
        uids.extend(self.view.cache().pods.iter().filter(|pod| may_need_freeing(pod)).map(|pod| pod.meta.uid.clone()));
        for uid in &uids {
            self.review(queue, uid);
        }
    }

    /// Brings the pod's place in the queue up to date with the cache.
    fn review(&self, queue: &mut PodQueue, uid: &Uid) {
        let sidecars = self.cached(uid).and_then(|pod| self.sidecars_to_stop(&pod));
        queue.observe(uid, sidecars, Instant::now());
    }

    fn cached(&self, uid: &Uid) -> Option<Arc<Pod>> {
        self.view.cache().pods.get(uid).cloned()
    }

    /// The sidecars that alone keep the pod alive. `None` unless the pod is automatic mode's to free.
    fn sidecars_to_stop(&self, pod: &Pod) -> Option<LiveSidecars> {
        if !may_need_freeing(pod) || !self.is_selected(pod) || !self.has_finished_in_selected_profile(pod) {
            return None;
        }
        let roles = self.view.roles(pod);
        let sidecars = plan::sidecars_to_stop(pod, &roles, &self.sidecars.catalog);
        if sidecars.is_empty() || plan::require_work_done(pod, &roles).is_err() {
            return None;
        }
        Some(LiveSidecars { count: sidecars.len(), all_run: sidecars.iter().all(|sidecar| sidecar.is_running()) })
    }

    fn is_selected(&self, pod: &Pod) -> bool {
        let config = &self.sidecars.config.auto;
        // Any value but `true` opts out, so that a misspelt `false` still does.
        let has_opted_out = pod.meta.annotations.get(OPT_OUT).is_some_and(|value| value != "true");
        let is_in_namespace =
            config.namespaces.is_empty() || config.namespaces.iter().any(|it| it.0 == pod.meta.namespace);
        !has_opted_out && is_in_namespace && config.selector.matches(&pod.meta.labels)
    }

    fn has_finished_in_selected_profile(&self, pod: &Pod) -> bool {
        let profiles = &self.sidecars.config.auto.profiles;
        let Some(task) = self.view.task(&pod.meta.uid) else { return false };
        let has_finished = task.state.is_terminal() || self.sidecars.awaits_native_helper(pod);
        has_finished && (profiles.is_empty() || profiles.iter().any(|name| *name == *task.profile))
    }

    /// Stops the pod's sidecars, if the pod as the API server has it now still calls for that.
    async fn free(&self, uid: &Uid) -> Result<(), ShutdownError> {
        let Some(cached) = self.cached(uid) else { return Ok(()) };
        let (pod, plan) = self.sidecars.plan(&Selection::all_of(&cached)).await?;
        if self.sidecars_to_stop(&pod).is_none() {
            return Ok(());
        }
        let outcome: Result<Vec<ShutdownStep>, _> =
            self.sidecars.run(pod, plan, Vec::new(), Exec::Allowed).try_collect().await;
        tracing::info!(
            target: "audit",
            action = "shutdown_sidecars",
            cluster = self.view.name(),
            namespace = &*cached.meta.namespace,
            pod = &*cached.meta.name,
            uid = &**uid,
            result = outcome.as_ref().ok().and_then(|steps| Some(&*steps.last()?.message)),
            error = outcome.as_ref().err().map(ToString::to_string),
            "asked a finished pod's sidecars to quit"
        );
        outcome.map(drop)
    }

    fn warn(&self, uid: &Uid, error: &ShutdownError) {
        let Some(pod) = self.cached(uid) else { return };
        let error = error.to_string();
        tracing::warn!(
            cluster = self.view.name(),
            namespace = &*pod.meta.namespace,
            pod = &*pod.meta.name,
            error,
            "a sidecar keeps a finished pod alive"
        );
        self.sidecars.api.record_event(Subject::Pod(&pod.meta), Severity::Warning, "SidecarShutdownFailed", &error);
    }
}

/// A quick test that most pods fail. A pod that is being deleted fails it, since the kubelet stops its sidecars.
fn may_need_freeing(pod: &Pod) -> bool {
    !pod.phase.is_terminal() && pod.deletion.is_none() && pod.regular_containers().any(|it| it.exit().is_some())
}
