//! The cluster's Events, by what they are about.
//!
//! A busy cluster has hundreds of thousands, and few are ever read. So each is kept packed and compressed,
//! and is unpacked for a reader.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Delta;
use crate::model::{Compressed, Compressor, Event, Listing, Meta, Uid, Update};

/// How many Events are kept about one pod or one Job. A kubelet folds a pod's into a dozen or two.
pub const MAX_EVENTS: usize = 200;

/// Stands for a UID, in a fraction of its size. The hash has a secret key, so nobody can make two of them collide.
type Digest = u64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// Of the Event's namespace, and the UID of what it is about.
    subject: Digest,
    event: Digest,
}

#[derive(Default)]
pub struct Events {
    packed: BTreeMap<Place, Compressed>,
    compressor: Compressor,
    subjects: HashMap<Digest, Digest>,
    digests: RandomState,
}

impl Events {
    pub fn iter(&self) -> impl Iterator<Item = Event> {
        self.packed.values().map(unpack)
    }

    pub(super) fn about(&self, namespace: &str, uid: &str) -> impl Iterator<Item = Event> + use<'_> {
        let places = places_of(self.digests.hash_one((namespace, uid)));
        self.packed.range(places).map(|(_, packed)| unpack(packed))
    }

    /// Applies an update from the informer of `namespace`, or of all namespaces.
    pub fn apply(&mut self, namespace: Option<&str>, update: Update<Event>) -> Vec<Delta<Event>> {
        match update {
            Update::Listed(listing) => self.replace(namespace, listing),
            Update::Applied(event) => Vec::from_iter(self.insert(event)),
            Update::Deleted(event) => {
                self.remove(self.digest_of(&event.meta.uid));
                vec![Delta::Deleted(Arc::new(event))]
            }
            Update::Vanished(uid) => Vec::from_iter(self.vanish(self.digest_of(&uid))),
            Update::Reached(_) | Update::Failed(_) | Update::Interrupted | Update::CaughtUp | Update::Missed => {
                Vec::new()
            }
        }
    }

    fn digest_of(&self, uid: &str) -> Digest {
        self.digests.hash_one(uid)
    }

    fn replace(&mut self, namespace: Option<&str>, listing: Listing<Event>) -> Vec<Delta<Event>> {
        let listed = HashSet::from_iter(listing.uids().map(|uid| self.digest_of(uid)));
        let unlisted = self.packed.iter().filter(|(place, _)| !listed.contains(&place.event));
        let in_scope = unlisted.filter(|(_, packed)| namespace.is_none_or(|it| unpack(packed).meta.namespace == it));
        let missing = Vec::from_iter(in_scope.map(|(place, _)| place.event));

        let mut deltas = Vec::from_iter(missing.into_iter().filter_map(|event| self.vanish(event)));
        deltas.extend(listing.objects.into_iter().filter_map(|event| self.insert(Arc::unwrap_or_clone(event))));
        deltas
    }

    /// `None` if nothing that is kept has changed.
    fn insert(&mut self, mut event: Event) -> Option<Delta<Event>> {
        let subject = self.digests.hash_one((&*event.meta.namespace, &**event.subject()));
        let place = Place { subject, event: self.digest_of(&event.meta.uid) };
        let earlier = self.remove(place.event).as_ref().map(unpack);
        if let Some(earlier) = &earlier {
            event.keep_earlier_counts(earlier);
        }
        // Writing strings and numbers to memory can't fail.
        let bytes = postcard::to_allocvec(&Packed::of(&event)).unwrap_or_default();
        let packed = self.compressor.compress([&event.meta.namespace, &event.reason], &bytes, &[]);
        let delta = match earlier {
            None => Some(Delta::Added(Arc::new(event))),
            Some(earlier) => (Packed::of(&earlier) != Packed::of(&event)).then(|| Delta::Changed(Arc::new(event))),
        };
        self.subjects.insert(place.event, subject);
        self.packed.insert(place, packed);
        if let Some(surplus) = self.surplus(subject) {
            self.remove(surplus);
        }
        delta
    }

    /// The Event to forget, where a subject has too many. That is the oldest of those with the commonest reason, so
    /// that a flood of one kind does not push out an eviction.
    fn surplus(&self, subject: Digest) -> Option<Digest> {
        let members = self.packed.range(places_of(subject));
        members.clone().nth(MAX_EVENTS)?;
        let members = Vec::from_iter(members.map(|(place, packed)| (place.event, unpack(packed))));
        let mut counts = HashMap::<&str, usize>::default();
        for (_, event) in &members {
            *counts.entry(&event.reason).or_default() += 1;
        }
        let oldest = members.iter().min_by_key(|(_, it)| (Reverse(counts[&*it.reason]), it.last_time, &it.meta.name));
        oldest.map(|(digest, _)| *digest)
    }

    fn vanish(&mut self, event: Digest) -> Option<Delta<Event>> {
        let packed = self.remove(event)?;
        Some(Delta::Vanished(Arc::new(unpack(&packed))))
    }

    fn remove(&mut self, event: Digest) -> Option<Compressed> {
        let subject = self.subjects.remove(&event)?;
        self.packed.remove(&Place { subject, event })
    }
}

fn places_of(subject: Digest) -> RangeInclusive<Place> {
    Place { subject, event: Digest::MIN }..=Place { subject, event: Digest::MAX }
}

/// These bytes were written here, so they can be read.
fn unpack(packed: &Compressed) -> Event {
    postcard::from_bytes::<Packed<'_>>(&packed.decompress(&[])).unwrap_or_default().to_event()
}

/// What is kept of an `Event`. Of its metadata, that is only the namespace and the name.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Packed<'a> {
    namespace: &'a str,
    name: &'a str,
    pod_uid: &'a str,
    owner_uid: &'a str,
    container: &'a str,
    is_warning: bool,
    reason: &'a str,
    message: &'a str,
    count: i32,
    first_time: Option<PackedTime>,
    last_time: Option<PackedTime>,
    earlier_counts: Vec<(i32, PackedTime)>,
}

/// Seconds and nanoseconds.
type PackedTime = (i64, i32);

impl<'a> Packed<'a> {
    fn of(event: &'a Event) -> Self {
        let pack = |time: Timestamp| (time.as_second(), time.subsec_nanosecond());
        Self {
            namespace: &event.meta.namespace,
            name: &event.meta.name,
            pod_uid: &event.pod_uid,
            owner_uid: &event.owner_uid,
            container: &event.container,
            is_warning: event.is_warning,
            reason: &event.reason,
            message: &event.message,
            count: event.count,
            first_time: event.first_time.map(pack),
            last_time: event.last_time.map(pack),
            earlier_counts: event.earlier_counts.iter().map(|(count, time)| (*count, pack(*time))).collect(),
        }
    }

    fn to_event(&self) -> Event {
        let time_of = |(second, nanosecond): PackedTime| Timestamp::new(second, nanosecond).unwrap_or_default();
        Event {
            meta: Meta { namespace: self.namespace.into(), name: self.name.into(), ..Meta::default() },
            pod_uid: Uid::from(self.pod_uid),
            owner_uid: Uid::from(self.owner_uid),
            container: self.container.into(),
            is_warning: self.is_warning,
            reason: self.reason.into(),
            message: self.message.into(),
            count: self.count,
            first_time: self.first_time.map(time_of),
            last_time: self.last_time.map(time_of),
            earlier_counts: self.earlier_counts.iter().map(|(count, time)| (*count, time_of(*time))).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(namespace: &str, uid: &str, pod_uid: &str) -> Event {
        let meta = Meta { uid: uid.into(), namespace: namespace.into(), name: uid.into(), ..Meta::default() };
        Event { meta, pod_uid: pod_uid.into(), ..Event::default() }
    }

    fn names(events: impl Iterator<Item = Event>) -> Vec<String> {
        let mut names = Vec::from_iter(events.map(|event| event.meta.name.to_string()));
        names.sort();
        names
    }

    #[test]
    fn an_event_reads_back_whole_and_the_same_again_is_no_change() {
        let time = Timestamp::new(1_800_000_000, 7).unwrap();
        let mut whole = Event {
            container: "main".into(),
            is_warning: true,
            reason: "Unhealthy".into(),
            message: "Liveness probe failed: é".into(),
            count: 3,
            first_time: Some(Timestamp::MIN),
            last_time: Some(time),
            ..event("a", "1", "pod")
        };
        let mut events = Events::default();
        events.apply(None, Update::Applied(whole.clone()));
        assert_eq!(events.apply(None, Update::Applied(whole.clone())), []);
        whole.count = 4;
        assert!(matches!(events.apply(None, Update::Applied(whole.clone()))[..], [Delta::Changed(_)]));

        whole.meta.uid = Uid::default();
        whole.earlier_counts = [(3, time)].into();
        assert_eq!(Vec::from_iter(events.about("a", "pod")), [whole]);
        assert_eq!(events.about("b", "pod").count(), 0);
    }

    #[test]
    fn an_event_that_is_rewritten_for_another_pod_leaves_nothing_behind() {
        let mut events = Events::default();
        events.apply(None, Update::Applied(event("a", "1", "first")));
        events.apply(None, Update::Applied(event("a", "1", "second")));
        assert_eq!((events.about("a", "first").count(), events.about("a", "second").count()), (0, 1));

        events.apply(None, Update::Vanished("1".into()));
        assert!(events.packed.is_empty() && events.subjects.is_empty());
    }

    #[test]
    fn a_relist_forgets_only_what_its_namespace_no_longer_has() {
        let mut events = Events::default();
        for (namespace, uid) in [("a", "gone"), ("a", "passed-on"), ("a", "unreadable"), ("b", "elsewhere")] {
            events.apply(None, Update::Applied(event(namespace, uid, "pod")));
        }
        let listing = Listing {
            objects: vec![event("a", "new", "pod").into()],
            unreadable: vec!["unreadable".into()],
            passed_on: vec!["passed-on".into()],
            ..Listing::default()
        };
        let deltas = events.apply(Some("a"), Update::Listed(listing));

        assert!(matches!(&deltas[..], [Delta::Vanished(gone), Delta::Added(_)] if gone.meta.name == "gone"));
        assert_eq!(names(events.iter()), ["elsewhere", "new", "passed-on", "unreadable"]);
    }
}
