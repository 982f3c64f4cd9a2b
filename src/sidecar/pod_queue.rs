//! Which pods automatic mode frees next, and when it returns to one that resisted.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use super::{error::ShutdownError, plan::failure::ShutdownReason};
use crate::model::Uid;

/// A backoff doubles this many times at most.
const MAX_DOUBLINGS: u32 = 6;

/// The sidecars that alone keep a finished pod alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiveSidecars {
    pub count: usize,
    /// All of them are running. Until they are, the pod is not due and takes up no slot.
    pub all_run: bool,
}

pub struct PodQueue {
    backoff: Duration,
    pods: HashMap<Uid, QueuedPod>,
    by_due_time: BTreeSet<(Instant, Uid)>,
    resisting: usize,
}

struct QueuedPod {
    sidecars: LiveSidecars,
    /// `None` while it is being worked on, and once it is given up.
    due: Option<Instant>,
    failures: u32,
    resists: bool,
}

impl PodQueue {
    pub fn new(backoff: Duration) -> Self {
        Self { backoff, pods: HashMap::new(), by_due_time: BTreeSet::new(), resisting: 0 }
    }

    /// Notes which sidecars keep a pod alive now. With `None`, the pod leaves the queue.
    pub fn observe(&mut self, uid: &Uid, sidecars: Option<LiveSidecars>, now: Instant) {
        let known = self.take(uid);
        let Some(sidecars) = sidecars else { return };
        let mut item = known.unwrap_or(QueuedPod { sidecars, due: Some(now), failures: 0, resists: false });
        if sidecars.count < item.sidecars.count {
            // Cuts the backoff short, since the sidecar that has ended may have been the obstacle.
            item.due = item.due.map(|due| due.min(now));
        }
        self.put(uid, QueuedPod { sidecars, ..item });
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.by_due_time.first().map(|(due, _)| *due)
    }

    /// Takes a pod that is due, to work on. Say how it went with `finish`.
    pub fn begin(&mut self, now: Instant) -> Option<Uid> {
        let (_, uid) = self.by_due_time.first().filter(|(due, _)| *due <= now)?.clone();
        let item = self.take(&uid)?;
        self.put(&uid, QueuedPod { due: None, ..item });
        Some(uid)
    }

    /// Notes how the work on a pod went. Returns whether the pod resists, and so is worth a warning.
    pub fn finish(&mut self, uid: &Uid, error: Option<&ShutdownError>, now: Instant) -> bool {
        let Some(item) = self.take(uid) else { return false };
        let Some(error) = error else { return false };
        let due = match error.reason() {
            // Gives the pod up, since each further restart would count against a Job's backoffLimit.
            Some(ShutdownReason::SidecarRestarts) => None,
            _ => Some(now + self.backoff * 2_u32.pow(item.failures.min(MAX_DOUBLINGS))),
        };
        // These are excused once: an unknown container may be about to end, and the rest mean a lagging cache.
        let is_excusable = matches!(
            error.reason(),
            Some(
                ShutdownReason::SidecarUnknown
                    | ShutdownReason::WorkNotDone
                    | ShutdownReason::PodNotFound
                    | ShutdownReason::CacheStale
            )
        );
        let resists = item.failures > 0 || !is_excusable;
        self.put(uid, QueuedPod { due, failures: item.failures.saturating_add(1), resists, ..item });
        resists
    }

    pub fn uids(&self) -> impl Iterator<Item = &Uid> {
        self.pods.keys()
    }

    pub fn resisting(&self) -> usize {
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
        Some(LiveSidecars { count, all_run: true })
    }

    fn failure(reason: ShutdownReason) -> ShutdownError {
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
        queue.observe(&uid, Some(LiveSidecars { count: 2, all_run: false }), now);
        queue.observe(&uid, running(2), now);
        assert_eq!((queue.next_due(), queue.resisting()), (None, 1));
    }

    #[test]
    fn a_pod_is_not_due_before_its_sidecars_run() {
        let (mut queue, uid, now) = (PodQueue::new(BACKOFF), Uid::from("a"), Instant::now());
        queue.observe(&uid, Some(LiveSidecars { count: 1, all_run: false }), now);
        assert_eq!(queue.begin(now), None);
        queue.observe(&uid, running(1), now);
        assert_eq!(queue.begin(now), Some(uid));
    }
}
