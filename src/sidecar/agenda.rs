//! Which pods automatic mode frees next, and when it returns to one that resisted.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use super::reason::*;
use crate::{error::Error, model::Uid};

/// A backoff doubles this many times at most.
const MAX_DOUBLINGS: u32 = 6;

/// The sidecars that alone keep a finished pod alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hold {
    pub sidecars: usize,
    /// Until they do, the pod waits here and takes up no slot.
    pub all_run: bool,
}

pub struct Agenda {
    backoff: Duration,
    pods: HashMap<Uid, Item>,
    queue: BTreeSet<(Instant, Uid)>,
    resisting: usize,
}

struct Item {
    hold: Hold,
    /// `None` while it is being worked on, and once it is given up.
    due: Option<Instant>,
    failures: u32,
    resists: bool,
}

impl Agenda {
    pub fn new(backoff: Duration) -> Self {
        Self { backoff, pods: HashMap::new(), queue: BTreeSet::new(), resisting: 0 }
    }

    /// Notes what holds a pod now, if anything does.
    pub fn observe(&mut self, uid: &Uid, hold: Option<Hold>, now: Instant) {
        let known = self.take(uid);
        let Some(hold) = hold else { return };
        let mut item = known.unwrap_or(Item { hold, due: Some(now), failures: 0, resists: false });
        if hold.sidecars < item.hold.sidecars {
            // The one that has ended may have been the obstacle.
            item.due = item.due.map(|due| due.min(now));
        }
        self.put(uid, Item { hold, ..item });
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.queue.first().map(|(due, _)| *due)
    }

    /// A pod to work on. Say how it went with `finish`.
    pub fn begin(&mut self, now: Instant) -> Option<Uid> {
        let (_, uid) = self.queue.first().filter(|(due, _)| *due <= now)?.clone();
        let item = self.take(&uid)?;
        self.put(&uid, Item { due: None, ..item });
        Some(uid)
    }

    /// Returns whether the pod resists, and so is worth a warning.
    pub fn finish(&mut self, uid: &Uid, error: Option<&Error>, now: Instant) -> bool {
        let (Some(item), Some(error)) = (self.take(uid), error) else { return false };
        let wait = self.backoff * 2_u32.pow(item.failures.min(MAX_DOUBLINGS));
        // Each further restart would count against a Job's backoffLimit.
        let due = (error.reason != SIDECAR_RESTARTS).then(|| now + wait);
        // An unknown container may just be finishing, and the rest mean that the cache is behind.
        let may_pass = matches!(error.reason, SIDECAR_UNKNOWN | WORK_NOT_DONE | POD_NOT_FOUND | CACHE_STALE);
        let resists = item.failures > 0 || !may_pass;
        self.put(uid, Item { due, failures: item.failures.saturating_add(1), resists, ..item });
        resists
    }

    pub fn uids(&self) -> impl Iterator<Item = &Uid> {
        self.pods.keys()
    }

    pub fn resisting(&self) -> usize {
        self.resisting
    }

    fn take(&mut self, uid: &Uid) -> Option<Item> {
        let item = self.pods.remove(uid)?;
        if let Some(due) = item.due {
            self.queue.remove(&(due, uid.clone()));
        }
        self.resisting -= usize::from(item.resists);
        Some(item)
    }

    fn put(&mut self, uid: &Uid, item: Item) {
        self.queue.extend(item.due.filter(|_| item.hold.all_run).map(|due| (due, uid.clone())));
        self.resisting += usize::from(item.resists);
        self.pods.insert(uid.clone(), item);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Duration = Duration::from_secs(10);

    fn running(sidecars: usize) -> Option<Hold> {
        Some(Hold { sidecars, all_run: true })
    }

    /// An agenda whose one pod is being worked on.
    fn begun() -> (Agenda, Uid, Instant) {
        let (mut agenda, uid, now) = (Agenda::new(BACKOFF), Uid::from("a"), Instant::now());
        agenda.observe(&uid, running(2), now);
        assert_eq!(agenda.begin(now), Some(uid.clone()));
        (agenda, uid, now)
    }

    #[test]
    fn a_pod_that_resists_backs_off_whatever_else_changes_on_it() {
        let (mut agenda, uid, mut now) = begun();
        for seconds in [10, 20, 40, 80, 160, 320, 640, 640] {
            agenda.observe(&uid, running(2), now);
            assert_eq!(agenda.begin(now), None, "it is being worked on");
            assert!(agenda.finish(&uid, Some(&Error::unavailable(QUIT_FAILED, "")), now));
            agenda.observe(&uid, running(2), now);
            now += Duration::from_secs(seconds);
            assert_eq!((agenda.next_due(), agenda.resisting()), (Some(now), 1));
            assert_eq!(agenda.begin(now - Duration::from_secs(1)), None);
            assert!(agenda.begin(now).is_some());
        }
        agenda.observe(&uid, None, now);
        assert_eq!((agenda.uids().count(), agenda.resisting()), (0, 0));
    }

    #[test]
    fn an_unknown_container_that_ends_soon_raises_no_alarm_and_causes_no_delay() {
        let (mut agenda, uid, now) = begun();
        assert!(!agenda.finish(&uid, Some(&Error::precondition(SIDECAR_UNKNOWN, "")), now));
        agenda.observe(&uid, running(1), now);
        assert_eq!((agenda.begin(now), agenda.resisting()), (Some(uid), 0));
    }

    #[test]
    fn a_sidecar_that_comes_back_is_not_stopped_again() {
        let (mut agenda, uid, now) = begun();
        assert!(agenda.finish(&uid, Some(&Error::precondition(SIDECAR_RESTARTS, "")), now));
        agenda.observe(&uid, Some(Hold { sidecars: 2, all_run: false }), now);
        agenda.observe(&uid, running(2), now);
        assert_eq!((agenda.next_due(), agenda.resisting()), (None, 1));
    }

    #[test]
    fn a_pod_is_not_due_before_its_sidecars_run() {
        let (mut agenda, uid, now) = (Agenda::new(BACKOFF), Uid::from("a"), Instant::now());
        agenda.observe(&uid, Some(Hold { sidecars: 1, all_run: false }), now);
        assert_eq!(agenda.begin(now), None);
        agenda.observe(&uid, running(1), now);
        assert_eq!(agenda.begin(now), Some(uid));
    }
}
