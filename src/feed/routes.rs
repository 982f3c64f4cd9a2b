//! Subscribers, indexed so that a change visits only those that it may concern.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use tokio::sync::Notify;

use super::{contents::LoggedChange, filter::Filter};
use crate::model::Text;

/// A filter with more keys or namespaces is not routed by them, since each route takes memory and time to add.
const MAX_ROUTES: usize = 1024;

#[derive(Default)]
pub struct Subscribers {
    slots: HashMap<u64, Slot>,
    /// By the hash of a `Topic`. A collision only costs a filter check.
    by_route: HashMap<u64, BTreeSet<u64>>,
    /// How many subscribers are routed by each label key.
    routed_labels: HashMap<String, usize>,
    hasher: RandomState,
    next_id: u64,
}

pub struct Slot {
    filter: Arc<Filter>,
    wake: Arc<Notify>,
    /// The stretch of the log that holds all that the subscriber has yet to read.
    pub unread: Option<Unread>,
}

#[derive(Clone, Copy)]
pub struct Unread {
    pub after: u64,
    pub through: u64,
}

/// Something that every entry which a filter matches must have.
#[derive(Hash)]
enum Topic<'a> {
    Key(&'a str),
    Label(&'a str, &'a str),
    Namespace(&'a str),
    Any,
}

/// The filter's most selective requirement: an entry that it matches has one of these routes.
fn routes(filter: &Filter) -> Vec<Topic<'_>> {
    let are_few = |items: &BTreeSet<Text>| (1..=MAX_ROUTES).contains(&items.len());
    if are_few(&filter.keys) {
        filter.keys.iter().map(|key| Topic::Key(key)).collect()
    } else if let Some((key, values)) = filter.selector.fixed_label() {
        values.iter().map(|value| Topic::Label(key, value)).collect()
    } else if are_few(&filter.namespaces) {
        filter.namespaces.iter().map(|name| Topic::Namespace(name)).collect()
    } else {
        vec![Topic::Any]
    }
}

impl Subscribers {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn add(&mut self, filter: Arc<Filter>, wake: Arc<Notify>, unread: Option<Unread>) -> u64 {
        self.next_id += 1;
        for route in routes(&filter) {
            if let Topic::Label(key, _) = route {
                *self.routed_labels.entry(key.into()).or_default() += 1;
            }
            self.by_route.entry(self.hasher.hash_one(route)).or_default().insert(self.next_id);
        }
        self.slots.insert(self.next_id, Slot { filter, wake, unread });
        self.next_id
    }

    pub fn remove(&mut self, id: u64) {
        let Some(slot) = self.slots.remove(&id) else { return };
        for route in routes(&slot.filter) {
            if let Topic::Label(key, _) = route
                && let Some(count) = self.routed_labels.get_mut(key)
            {
                *count -= 1;
                if *count == 0 {
                    self.routed_labels.remove(key);
                }
            }
            let hash = self.hasher.hash_one(route);
            if self.by_route.get_mut(&hash).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.by_route.remove(&hash);
            }
        }
    }

    pub fn slot(&mut self, id: u64) -> Option<&mut Slot> {
        self.slots.get_mut(&id)
    }

    /// Wakes every subscriber, as if the change numbered `change` concerned it.
    pub fn notify_all(&mut self, change: u64) {
        for slot in self.slots.values_mut() {
            slot.unread = Some(Unread { after: change - 1, through: change });
            slot.wake.notify_one();
        }
    }

    /// Wakes the subscribers that the change numbered `change` may concern.
    /// Each tries its own selector, so that no caller's selectors slow the informer down.
    pub fn notify(&mut self, change: u64, record: &LoggedChange) {
        let entry = &record.snapshot;
        // Reading labels takes time, which is wasted where no subscriber is routed by one.
        let present_labels = (!self.routed_labels.is_empty()).then(|| entry.labels());
        let label_sets = present_labels.as_deref().into_iter().chain(&record.labels_before);
        let labels =
            label_sets.flat_map(|labels| labels.iter()).filter(|(key, _)| self.routed_labels.contains_key(*key));
        let routes = [Topic::Any, Topic::Namespace(&entry.namespace), Topic::Key(&entry.key)]
            .into_iter()
            .chain(labels.map(|(key, value)| Topic::Label(key, value)));
        for id in routes.filter_map(|route| self.by_route.get(&self.hasher.hash_one(route))).flatten() {
            let Some(slot) = self.slots.get_mut(id) else { continue };
            if let Some(unread) = &mut slot.unread {
                // It has been woken already, and reads on until nothing is unread.
                unread.through = change;
            } else if slot.filter.matches_but_for_labels(entry) {
                slot.unread = Some(Unread { after: change - 1, through: change });
                slot.wake.notify_one();
            }
        }
    }
}
