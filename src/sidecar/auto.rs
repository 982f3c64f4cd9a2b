//! Automatic mode: finds finished pods that only sidecars keep alive, and stops those unasked.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::{
    Exec, Selection, Sidecars,
    plan::{self, ShutdownReason, shutdown_steps::ShutdownStep},
    stats::Resisting,
};
use crate::{
    cluster::{Severity, Subject},
    error::{Error, Result},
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
        Some(LiveSidecars {
            count: sidecars.len(),
            all_run: sidecars.iter().all(|sidecar| sidecar.is_running()),
            flush_time: plan::flush_time(&sidecars, &self.sidecars.catalog),
        })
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
    async fn free(&self, uid: &Uid) -> Result<()> {
        let Some(cached) = self.cached(uid) else { return Ok(()) };
        // The pod has had its time to flush in the queue, where it took up no slot.
        let selection = Selection { let_flush: false, ..Selection::all_of(&cached) };
        let (pod, plan) = self.sidecars.plan(&selection).await?;
        if self.sidecars_to_stop(&pod).is_none() {
            return Ok(());
        }
        let outcome: Result<Vec<ShutdownStep>, _> =
            self.sidecars.run(pod, plan, selection, Exec::Allowed).try_collect().await;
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

    fn warn(&self, uid: &Uid, error: &Error) {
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

/// A backoff doubles this many times at most.
const MAX_DOUBLINGS: u32 = 6;
/// An unknown container may be about to end, and the rest mean a lagging cache.
const EXCUSED_ONCE: [ShutdownReason; 4] = [
    ShutdownReason::SidecarUnknown,
    ShutdownReason::WorkNotDone,
    ShutdownReason::PodNotFound,
    ShutdownReason::CacheStale,
];

/// The sidecars that alone keep a finished pod alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct LiveSidecars {
    count: usize,
    /// All of them are running. Until they are, the pod is not due and takes up no slot.
    all_run: bool,
    /// How long they may take to end by themselves, from when the pod is first seen to be finished.
    flush_time: Duration,
}

/// Which pods are freed next, and when to return to one that resisted.
struct PodQueue {
    backoff: Duration,
    pods: HashMap<Uid, QueuedPod>,
    by_due_time: BTreeSet<(Instant, Uid)>,
    resisting: usize,
}

struct QueuedPod {
    sidecars: LiveSidecars,
    since: Instant,
    /// `None` while it is being worked on, and once it is given up.
    due: Option<Instant>,
    failures: u32,
    resists: bool,
}

impl PodQueue {
    fn new(backoff: Duration) -> Self {
        Self { backoff, pods: HashMap::new(), by_due_time: BTreeSet::new(), resisting: 0 }
    }

    /// Notes which sidecars keep a pod alive now. With `None`, the pod leaves the queue.
    fn observe(&mut self, uid: &Uid, sidecars: Option<LiveSidecars>, now: Instant) {
        let known = self.take(uid);
        let Some(sidecars) = sidecars else { return };
        let since = known.as_ref().map_or(now, |item| item.since);
        let flushed = since.checked_add(sidecars.flush_time).unwrap_or(now).max(now);
        let mut item = known.unwrap_or(QueuedPod { sidecars, since, due: Some(flushed), failures: 0, resists: false });
        if sidecars.count < item.sidecars.count {
            // Cuts the wait short, since the sidecar that has ended may have been the obstacle.
            item.due = item.due.map(|due| due.min(flushed));
        }
        self.put(uid, QueuedPod { sidecars, ..item });
    }

    fn next_due(&self) -> Option<Instant> {
        self.by_due_time.first().map(|(due, _)| *due)
    }

    /// Takes a pod that is due, to work on. Say how it went with `finish`.
    fn begin(&mut self, now: Instant) -> Option<Uid> {
        let (_, uid) = self.by_due_time.first().filter(|(due, _)| *due <= now)?.clone();
        let item = self.take(&uid)?;
        self.put(&uid, QueuedPod { due: None, ..item });
        Some(uid)
    }

    /// Notes how the work on a pod went. Returns whether the pod resists, and so is worth a warning.
    fn finish(&mut self, uid: &Uid, error: Option<&Error>, now: Instant) -> bool {
        let Some(item) = self.take(uid) else { return false };
        let Some(error) = error else { return false };
        let due = if ShutdownReason::SidecarRestarts.is_of(error) {
            // Gives the pod up, since each further restart would count against a Job's backoffLimit.
            None
        } else {
            Some(now + self.backoff * 2_u32.pow(item.failures.min(MAX_DOUBLINGS)))
        };
        let resists = item.failures > 0 || !EXCUSED_ONCE.iter().any(|reason| reason.is_of(error));
        self.put(uid, QueuedPod { due, failures: item.failures.saturating_add(1), resists, ..item });
        resists
    }

    fn uids(&self) -> impl Iterator<Item = &Uid> {
        self.pods.keys()
    }

    fn resisting(&self) -> usize {
        self.resisting
    }

    fn take(&mut self, uid: &Uid) -> Option<QueuedPod> {
        let item = self.pods.remove(uid)?;
        if let Some(due) = item.due {
            self.by_due_time.remove(&(due, uid.clone()));
        }
        self.resisting -= usize::from(item.resists);
        Some(item)
    }

    fn put(&mut self, uid: &Uid, item: QueuedPod) {
        if item.sidecars.all_run
            && let Some(due) = item.due
        {
            self.by_due_time.insert((due, uid.clone()));
        }
        self.resisting += usize::from(item.resists);
        self.pods.insert(uid.clone(), item);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sidecar::ShutdownFailure;

    const BACKOFF: Duration = Duration::from_secs(10);

    fn running(count: usize) -> Option<LiveSidecars> {
        Some(LiveSidecars { count, all_run: true, flush_time: Duration::ZERO })
    }

    fn failure(reason: ShutdownReason) -> Error {
        ShutdownFailure::new(reason, "").into()
    }

    /// A queue whose one pod is being worked on.
    fn begun() -> (PodQueue, Uid, Instant) {
        let (mut queue, uid, now) = (PodQueue::new(BACKOFF), Uid::from("a"), Instant::now());
        queue.observe(&uid, running(2), now);
        assert_eq!(queue.begin(now), Some(uid.clone()));
        (queue, uid, now)
    }

    #[test]
    fn a_pod_that_resists_backs_off_whatever_else_changes_on_it() {
        let (mut queue, uid, mut now) = begun();
        for seconds in [10, 20, 40, 80, 160, 320, 640, 640] {
            queue.observe(&uid, running(2), now);
            assert_eq!(queue.begin(now), None, "it is being worked on");
            assert!(queue.finish(&uid, Some(&failure(ShutdownReason::QuitFailed)), now));
            queue.observe(&uid, running(2), now);
            now += Duration::from_secs(seconds);
            assert_eq!((queue.next_due(), queue.resisting()), (Some(now), 1));
            assert_eq!(queue.begin(now - Duration::from_secs(1)), None);
            assert!(queue.begin(now).is_some());
        }
        queue.observe(&uid, None, now);
        assert_eq!((queue.uids().count(), queue.resisting()), (0, 0));
    }

    #[test]
    fn an_unknown_container_that_ends_soon_raises_no_alarm_and_causes_no_delay() {
        let (mut queue, uid, now) = begun();
        assert!(!queue.finish(&uid, Some(&failure(ShutdownReason::SidecarUnknown)), now));
        queue.observe(&uid, running(1), now);
        assert_eq!((queue.begin(now), queue.resisting()), (Some(uid), 0));
    }

    #[test]
    fn a_sidecar_that_comes_back_is_not_stopped_again() {
        let (mut queue, uid, now) = begun();
        assert!(queue.finish(&uid, Some(&failure(ShutdownReason::SidecarRestarts)), now));
        queue.observe(&uid, Some(LiveSidecars { count: 2, all_run: false, flush_time: Duration::ZERO }), now);
        queue.observe(&uid, running(2), now);
        assert_eq!((queue.next_due(), queue.resisting()), (None, 1));
    }

    #[test]
    fn a_pod_is_not_due_before_its_sidecars_run() {
        let (mut queue, uid, now) = (PodQueue::new(BACKOFF), Uid::from("a"), Instant::now());
        queue.observe(&uid, Some(LiveSidecars { count: 1, all_run: false, flush_time: Duration::ZERO }), now);
        assert_eq!(queue.begin(now), None);
        queue.observe(&uid, running(1), now);
        assert_eq!(queue.begin(now), Some(uid));
    }
}
