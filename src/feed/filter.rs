//! Which tasks or Jobs a caller asks for.

use std::collections::BTreeSet;

use crate::{
    model::{LabelMatcher, Pairs, Text},
    work::{Kind, Snapshot},
};

/// Which tasks or Jobs a watch or a list covers. An empty part passes all.
#[derive(Clone, Debug, Default, Hash)]
pub struct Filter {
    pub namespaces: BTreeSet<Text>,
    pub profiles: BTreeSet<Text>,
    pub keys: BTreeSet<Text>,
    pub selector: LabelMatcher,
    /// For Jobs, the names of their CronJobs.
    pub owners: BTreeSet<Text>,
}

impl Filter {
    pub fn matches(&self, entry: &Snapshot) -> bool {
        self.matches_but_for_labels(entry) && (self.selector.is_empty() || self.selector.matches(&entry.labels()))
    }

    pub(super) fn matches_with(&self, entry: &Snapshot, labels: &Pairs) -> bool {
        self.matches_but_for_labels(entry) && self.selector.matches(labels)
    }

    pub(super) fn matches_but_for_labels(&self, entry: &Snapshot) -> bool {
        self.covers(&entry.namespace, &entry.profile)
            && passes(&self.keys, &entry.key)
            && passes(&self.owners, &entry.owner)
    }

    /// How much work a match takes, in units of an ordinary entry.
    pub(super) fn cost_of(&self, entry: &Snapshot) -> usize {
        if self.selector.is_empty() { 1 } else { 1 + entry.labels_len() / 1024 }
    }

    /// Whether keys of this namespace and profile are in the filter's scope.
    pub fn covers(&self, namespace: &str, profile: &str) -> bool {
        passes(&self.namespaces, namespace) && passes(&self.profiles, profile)
    }
}

fn passes(allowed: &BTreeSet<Text>, value: &str) -> bool {
    allowed.is_empty() || allowed.contains(value)
}

/// Names tasks or Jobs by UID, key or name. Every part that is not empty must match.
#[derive(Clone, Debug, Default)]
pub struct Query {
    pub namespace: String,
    pub profile: String,
    pub uid: String,
    pub key: String,
    pub name: String,
}

impl Query {
    pub fn matches(&self, snapshot: &Snapshot) -> bool {
        let actual = [&*snapshot.namespace, &*snapshot.profile, &*snapshot.uid, &*snapshot.key, &*snapshot.name];
        self.parts().into_iter().zip(actual).all(|(wanted, actual)| wanted.is_empty() || wanted == actual)
    }

    /// Such as `namespace "etl", pod name "export"`.
    pub fn describe(&self, kind: Kind) -> String {
        let name = if kind == Kind::Task { "pod name" } else { "name" };
        let parts = ["namespace", "profile", "uid", "key", name].into_iter().zip(self.parts());
        let set = parts.filter(|(_, value)| !value.is_empty());
        Vec::from_iter(set.map(|(part, value)| format!("{part} {value:?}"))).join(", ")
    }

    fn parts(&self) -> [&str; 5] {
        [&self.namespace, &self.profile, &self.uid, &self.key, &self.name]
    }
}
