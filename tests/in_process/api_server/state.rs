//! The objects and their history. As in etcd, one counter numbers the changes of all kinds.

use std::collections::BTreeMap;

use jiff::Timestamp;
use podherd::clock::Clock;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::Kind;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    /// Empty for a kind that has none.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn of(object: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Self {
            kind: Kind::from_name(&text(&object["kind"])).expect("an object needs a kind that the server knows"),
            namespace: text(&object["metadata"]["namespace"]),
            name: text(&object["metadata"]["name"]),
        }
    }
}

pub struct Change {
    pub version: u64,
    pub kind: Kind,
    pub before: Option<Value>,
    pub after: Option<Value>,
}

pub struct State {
    clock: Clock,
    objects: BTreeMap<Key, Value>,
    history: Vec<Change>,
    version: watch::Sender<u64>,
    /// The oldest version that a watch can start from.
    pub oldest: u64,
    /// The version and remaining items of each paged list. A `continue` token is an index.
    pub continuations: Vec<(u64, Vec<Value>)>,
}

impl State {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            objects: BTreeMap::new(),
            history: Vec::new(),
            version: watch::Sender::new(100),
            oldest: 0,
            continuations: Vec::new(),
        }
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_second(self.clock.now().as_second()).unwrap()
    }

    pub fn version(&self) -> u64 {
        *self.version.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.version.subscribe()
    }

    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.objects.get(key)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |(key, _)| key.kind == kind).map(|(_, object)| object)
    }

    pub fn changes_after(&self, version: u64) -> &[Change] {
        &self.history[self.history.partition_point(|change| change.version <= version)..]
    }

    /// Stores the object, with the fields that the server owns. A write that changes nothing makes no new version.
    pub fn put(&mut self, key: Key, mut object: Value) -> Value {
        let version = self.version() + 1;
        let before = self.objects.get(&key).cloned();
        let owned = match &before {
            Some(before) => before["metadata"].clone(),
            None => json!({"uid": format!("uid-{version}"), "creationTimestamp": self.now()}),
        };
        object["kind"] = key.kind.name().into();
        let metadata = &mut object["metadata"];
        if !key.namespace.is_empty() {
            metadata["namespace"] = key.namespace.clone().into();
        }
        for field in ["uid", "creationTimestamp"] {
            if metadata[field].is_null() {
                metadata[field] = owned[field].clone();
            }
        }
        metadata["resourceVersion"] = owned["resourceVersion"].clone();
        if before.as_ref() == Some(&object) {
            return object;
        }
        object["metadata"]["resourceVersion"] = version.to_string().into();
        self.record(key.kind, before, Some(object.clone()));
        self.objects.insert(key, object.clone());
        object
    }

    /// Removes the object and, as the garbage collector would, those that it owns.
    pub fn remove(&mut self, key: &Key) {
        let Some(object) = self.objects.remove(key) else { return };
        let uid = object["metadata"]["uid"].clone();
        self.record(key.kind, Some(object), None);
        let is_dependent = |other: &&Value| {
            let mut owners = other["metadata"]["ownerReferences"].as_array().into_iter().flatten();
            owners.any(|owner| owner["uid"] == uid)
        };
        let dependents: Vec<Key> = self.objects.values().filter(is_dependent).map(Key::of).collect();
        for dependent in dependents {
            self.remove(&dependent);
        }
    }

    pub fn compact(&mut self) {
        self.oldest = self.version();
    }

    /// Undoes every change after `version`, and forgets the history.
    pub fn restore(&mut self, version: u64) {
        while let Some(change) = self.history.pop_if(|change| change.version > version) {
            match (change.before, change.after) {
                (Some(before), _) => self.objects.insert(Key::of(&before), before),
                (None, after) => self.objects.remove(&Key::of(&after.unwrap())),
            };
        }
        self.version.send_replace(version);
        self.compact();
    }

    fn record(&mut self, kind: Kind, before: Option<Value>, after: Option<Value>) {
        let version = self.version() + 1;
        self.history.push(Change { version, kind, before, after });
        self.version.send_replace(version);
    }
}
