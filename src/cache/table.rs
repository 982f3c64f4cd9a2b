//! The objects of one kind, with their indexes.

use std::{
    borrow::Borrow,
    hash::{Hash, Hasher},
    mem,
    sync::Arc,
};

use foldhash::{HashMap, HashSet};

use crate::model::{Listing, Meta, Object, Text, Uid, Update};

/// A kind's one extra index, such as a pod's node.
pub trait Grouped: Object {
    /// The namespace to which the group is confined, or "" for the whole cluster, and the group's name.
    /// An empty name means no group.
    fn group(&self) -> (&str, &str) {
        ("", "")
    }

    /// Takes over from the version before it what later versions no longer say.
    fn inherit(&mut self, _earlier: &Self) {}
}

#[derive(Debug, PartialEq)]
pub enum Delta<K> {
    Added(Arc<K>),
    Changed(Arc<K>),
    /// The object's last version.
    Deleted(Arc<K>),
    /// Deleted unseen: this is only the last version that was seen.
    Vanished(Arc<K>),
}

impl<K> Delta<K> {
    pub fn object(&self) -> &Arc<K> {
        let (Self::Added(object) | Self::Changed(object) | Self::Deleted(object) | Self::Vanished(object)) = self;
        object
    }

    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Deleted(_) | Self::Vanished(_))
    }
}

/// The objects of one kind.
#[derive(Default)]
pub struct Table<K> {
    by_uid: HashMap<Uid, Arc<K>>,
    by_name: HashMap<Text, HashSet<ByName<K>>>,
    by_group: HashMap<Text, HashMap<Text, HashSet<Uid>>>,
}

/// An object that a set finds by its name, which so needs no second copy.
struct ByName<K>(Arc<K>);

impl<K: Object> Borrow<str> for ByName<K> {
    fn borrow(&self) -> &str {
        &self.0.meta().name
    }
}

impl<K: Object> Hash for ByName<K> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.meta().name.as_str().hash(state);
    }
}

impl<K: Object> PartialEq for ByName<K> {
    fn eq(&self, other: &Self) -> bool {
        self.0.meta().name == other.0.meta().name
    }
}

impl<K: Object> Eq for ByName<K> {}

impl<K: Grouped> Table<K> {
    pub fn get(&self, uid: &str) -> Option<&Arc<K>> {
        self.by_uid.get(uid)
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<&Arc<K>> {
        self.by_name.get(namespace)?.get(name).map(|named| &named.0)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<K>> {
        self.by_uid.values()
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = &Arc<K>> + use<'_, K> {
        self.by_name.get(namespace).into_iter().flatten().map(|named| &named.0)
    }

    pub(super) fn group(&self, namespace: &str, name: &str) -> impl Iterator<Item = &Arc<K>> + use<'_, K> {
        let members = self.by_group.get(namespace).and_then(|groups| groups.get(name));
        members.into_iter().flatten().filter_map(|uid| self.by_uid.get(uid))
    }

    /// Applies an update from the informer of `namespace`, or of all namespaces.
    pub fn apply(&mut self, namespace: Option<&str>, update: Update<K>) -> Vec<Delta<K>> {
        let mut deltas = Vec::new();
        match update {
            Update::Listed(listing) => self.replace(namespace, listing, &mut deltas),
            Update::Applied(object) => self.insert(Arc::new(object), &mut deltas),
            Update::Deleted(mut object) => {
                if let Some(old) = self.remove(&object.meta().uid) {
                    share_unchanged(old.meta(), object.meta_mut());
                    object.inherit(&old);
                }
                deltas.push(Delta::Deleted(Arc::new(object)));
            }
            Update::Vanished(uid) => deltas.extend(self.remove(&uid).map(Delta::Vanished)),
            Update::Reached(_) | Update::Failed(_) | Update::Interrupted | Update::CaughtUp | Update::Missed => {}
        }
        deltas
    }

    fn replace(&mut self, namespace: Option<&str>, listing: Listing<K>, deltas: &mut Vec<Delta<K>>) {
        let in_scope = |object: &&Arc<K>| namespace.is_none_or(|namespace| object.meta().namespace == namespace);
        let mut missing: HashSet<Uid> = self.iter().filter(in_scope).map(|object| object.meta().uid.clone()).collect();
        for uid in listing.uids() {
            missing.remove(uid);
        }
        deltas.extend(missing.iter().filter_map(|uid| self.remove(uid)).map(Delta::Vanished));
        self.by_uid.reserve(listing.objects.len().saturating_sub(self.by_uid.len()));
        for object in listing.objects {
            self.insert(object, deltas);
        }
    }

    fn insert(&mut self, mut object: Arc<K>, deltas: &mut Vec<Delta<K>>) {
        let Some(old) = self.by_uid.get_mut(&object.meta().uid) else {
            self.index(object.clone(), deltas);
            return deltas.push(Delta::Added(object));
        };
        share_unchanged(old.meta(), Arc::make_mut(&mut object).meta_mut());
        Arc::make_mut(&mut object).inherit(old);
        let has_changed = !same_but_for_version(&**old, Arc::make_mut(&mut object));
        let meta = object.meta();
        let stays =
            old.meta().namespace == meta.namespace && old.meta().name == meta.name && old.group() == object.group();
        match self.by_name.get_mut(&meta.namespace) {
            // Nearly every new version belongs where the old one is.
            Some(names) if stays => {
                names.replace(ByName(object.clone()));
                *old = object.clone();
            }
            _ => {
                self.remove(&meta.uid);
                self.index(object.clone(), deltas);
            }
        }
        if has_changed {
            deltas.push(Delta::Changed(object));
        }
    }

    /// Adds an object to every index, in place of any other that has its name.
    fn index(&mut self, object: Arc<K>, deltas: &mut Vec<Delta<K>>) {
        let meta = object.meta();
        if let Some(predecessor) = self.named(&meta.namespace, &meta.name).map(|old| old.meta().uid.clone()) {
            deltas.extend(self.remove(&predecessor).map(Delta::Vanished));
        }
        self.by_uid.insert(meta.uid.clone(), object.clone());
        self.by_name.entry(meta.namespace.clone()).or_default().insert(ByName(object.clone()));
        let (namespace, group) = object.group();
        if !group.is_empty() {
            let groups = self.by_group.entry(namespace.into()).or_default();
            groups.entry(group.into()).or_default().insert(meta.uid.clone());
        }
    }

    fn remove(&mut self, uid: &str) -> Option<Arc<K>> {
        let object = self.by_uid.remove(uid)?;
        let meta = object.meta();
        if let Some(names) = self.by_name.get_mut(&meta.namespace) {
            names.remove(meta.name.as_str());
            if names.is_empty() {
                self.by_name.remove(&meta.namespace);
            }
        }
        let (namespace, group) = object.group();
        if let Some(groups) = self.by_group.get_mut(namespace)
            && let Some(members) = groups.get_mut(group)
        {
            members.remove(uid);
            if members.is_empty() {
                groups.remove(group);
            }
            if groups.is_empty() {
                self.by_group.remove(namespace);
            }
        }
        Some(object)
    }
}

/// Tasks and their logged versions hold on to these, and so all hold the same copy.
fn share_unchanged(old: &Meta, new: &mut Meta) {
    new.uid = old.uid.clone();
    if new.labels == old.labels {
        new.labels = old.labels.clone();
    }
}

fn same_but_for_version<K: Object>(old: &K, new: &mut K) -> bool {
    let version = mem::replace(&mut new.meta_mut().version, old.meta().version.clone());
    let same = old == new;
    new.meta_mut().version = version;
    same
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Pod, Version};

    fn pod(namespace: &str, name: &str, uid: &str) -> Pod {
        let meta = Meta { uid: uid.into(), namespace: namespace.into(), name: name.into(), ..Meta::default() };
        Pod { meta, node: "n1".into(), ..Pod::default() }
    }

    fn list(pods: &[&Pod], unreadable: &[&str]) -> Update<Pod> {
        Update::Listed(Listing {
            objects: pods.iter().map(|pod| Arc::new((*pod).clone())).collect(),
            unreadable: unreadable.iter().map(|uid| (*uid).into()).collect(),
            ..Listing::default()
        })
    }

    #[test]
    fn a_relist_yields_what_the_watch_missed_in_its_own_namespace() {
        let (kept, old, new) = (pod("a", "kept", "1"), pod("a", "reused", "2"), pod("a", "reused", "3"));
        let mut table = Table::default();
        table.apply(None, list(&[&kept, &old, &pod("a", "garbled", "4"), &pod("b", "elsewhere", "5")], &[]));

        let deltas = table.apply(Some("a"), list(&[&kept, &new], &["4"]));

        assert_eq!(deltas, [Delta::Vanished(old.into()), Delta::Added(new.into())]);
        assert_eq!(table.group("", "n1").count(), 4);
        assert_eq!(&*table.named("a", "reused").unwrap().meta.uid, "3");
    }

    #[test]
    fn every_index_follows_a_change() {
        let mut table = Table::default();
        let mut pod = Pod { node: Text::default(), ..pod("a", "p", "1") };
        table.apply(None, Update::Applied(pod.clone()));
        let changes: [fn(&mut Pod); 3] =
            [|pod| pod.node = "n1".into(), |pod| pod.ready = true, |pod| pod.meta.name = "q".into()];
        for change in changes {
            change(&mut pod);
            assert_eq!(table.apply(None, Update::Applied(pod.clone())), [Delta::Changed(pod.clone().into())]);
            assert!(table.group("", "n1").chain(table.in_namespace("a")).map(Arc::as_ref).eq([&pod, &pod]));
            assert_eq!(**table.named("a", &pod.meta.name).unwrap(), pod);
        }
    }

    #[test]
    fn a_new_version_alone_is_stored_but_is_no_change() {
        let mut table = Table::default();
        let mut pod = pod("a", "p", "1");
        table.apply(None, Update::Applied(pod.clone()));
        pod.meta.version = Version("7".into());

        assert_eq!(table.apply(None, Update::Applied(pod.clone())), []);
        assert_eq!(**table.get("1").unwrap(), pod);

        table.apply(None, Update::Deleted(pod));
        assert!(table.by_name.is_empty() && table.by_group.is_empty());
    }
}
