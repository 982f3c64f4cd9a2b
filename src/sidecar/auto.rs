//! Automatic mode: freeing finished pods unasked.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::{
    Sidecars,
    agenda::{Agenda, Hold},
    plan::{live_sidecars, require_work_done},
    stats::Resisting,
};
use crate::{
    cluster::{Severity, Subject},
    error::{Error, Result},
    herd::Changed,
    model::{Container, Pod, Uid},
};

/// Set to `false`, it keeps automatic mode off a pod.
const OPT_OUT: &str = "podherd.dev/auto-shutdown-sidecars";

impl Sidecars {
    pub(super) async fn free_pods(self: &Arc<Self>) {
        let (herd, config) = (&self.herd, &self.config.auto);
        let (mut changes, mut health) = (herd.changes(), herd.health());
        let (mut agenda, resisting) = (Agenda::new(config.backoff.0), Resisting::of(herd.name()));
        let mut freeing = FuturesUnordered::new();
        herd.until_live().await;
        self.sweep(&mut agenda);
        loop {
            resisting.set(agenda.resisting());
            let may_begin = health.borrow_and_update().is_live() && freeing.len() < config.concurrency.get();
            let due = agenda.next_due().filter(|_| may_begin);
            if due.is_some()
                && let Some(uid) = agenda.begin(Instant::now())
            {
                freeing.push(async move { (self.free(&uid).await, uid) });
                continue;
            }
            tokio::select! {
                changed = changes.next() => match changed {
                    Changed::Pod(pod) => self.review(&mut agenda, &pod.meta.uid),
                    Changed::Task(task) => self.review(&mut agenda, &task.uid),
                    Changed::Anything => self.sweep(&mut agenda),
                    _ => {}
                },
                Some((outcome, uid)) = freeing.next() => {
                    let resists = agenda.finish(&uid, outcome.as_ref().err(), Instant::now());
                    if let (Err(error), true) = (outcome, resists) {
                        self.warn(&uid, &error);
                    }
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                Ok(()) = health.changed() => {}
            }
        }
    }

    fn sweep(&self, agenda: &mut Agenda) {
        let mut uids: Vec<Uid> = agenda.uids().cloned().collect();
        uids.extend(self.herd.cache().pods.iter().filter(|pod| may_be_held(pod)).map(|pod| pod.meta.uid.clone()));
        uids.iter().for_each(|uid| self.review(agenda, uid));
    }

    fn review(&self, agenda: &mut Agenda, uid: &Uid) {
        agenda.observe(uid, self.cached(uid).and_then(|pod| self.hold_on(&pod)), Instant::now());
    }

    fn cached(&self, uid: &Uid) -> Option<Arc<Pod>> {
        self.herd.cache().pods.get(uid).cloned()
    }

    /// `None` unless the pod is automatic mode's to free.
    fn hold_on(&self, pod: &Pod) -> Option<Hold> {
        let config = &self.config.auto;
        let is_chosen = may_be_held(pod)
            && (config.namespaces.is_empty() || config.namespaces.iter().any(|it| it.0 == pod.meta.namespace))
            && config.selector.matches(&pod.meta.labels)
            // A misspelt opt-out is still one.
            && pod.meta.annotations.get(OPT_OUT).is_none_or(|value| value == "true");
        let task = is_chosen.then(|| self.herd.feed.get(&pod.meta.uid))??;
        let is_chosen = config.profiles.is_empty() || config.profiles.iter().any(|name| *name == *task.profile);
        let roles = (is_chosen && task.state.is_terminal()).then(|| self.herd.roles(pod))?;
        require_work_done(pod, &roles).ok()?;
        let sidecars = live_sidecars(pod, &roles).count();
        (sidecars > 0).then(|| Hold { sidecars, all_run: live_sidecars(pod, &roles).all(Container::is_running) })
    }

    async fn free(self: &Arc<Self>, uid: &Uid) -> Result<()> {
        let Some(cached) = self.cached(uid) else { return Ok(()) };
        let (namespace, name) = (&*cached.meta.namespace, &*cached.meta.name);
        let (pod, plan) = self.look(namespace, name, uid, &[]).await?;
        if self.hold_on(&pod).is_none() {
            return Ok(());
        }
        let outcome = self.run(pod, plan, Vec::new(), super::Exec::Allowed).try_collect::<Vec<_>>().await;
        tracing::info!(
            target: "audit",
            action = "shutdown_sidecars",
            cluster = self.herd.name(),
            namespace,
            pod = name,
            uid = &**uid,
            result = outcome.as_ref().ok().and_then(|steps| Some(&*steps.last()?.message)),
            error = outcome.as_ref().err().map(ToString::to_string),
            "asked a finished pod's sidecars to quit"
        );
        outcome.map(drop)
    }

    fn warn(&self, uid: &Uid, error: &Error) {
        let Some(pod) = self.cached(uid) else { return };
        let (cluster, namespace, name) = (self.herd.name(), &*pod.meta.namespace, &*pod.meta.name);
        tracing::warn!(
            cluster,
            namespace,
            pod = name,
            error = error.to_string(),
            "a sidecar keeps a finished pod alive"
        );
        self.herd.api.record_event(Subject::Pod(&pod.meta), Severity::Warning, "SidecarShutdownFailed", &error.message);
    }
}

/// A quick test that most pods fail. The kubelet stops the sidecars of a pod that is being deleted.
fn may_be_held(pod: &Pod) -> bool {
    !pod.phase.is_terminal() && pod.deletion.is_none() && pod.regular_containers().any(|it| it.exit().is_some())
}
