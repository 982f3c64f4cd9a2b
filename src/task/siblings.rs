//! Which tasks belong together: the pods of one Job, and the executors of one Spark application.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::Snapshot;
use crate::model::{Pairs, SPARK_APP_LABEL, Text, Uid};

/// The namespace comes first, since any pod can name any owner. Then the owner, the task's creation, and its UID.
type Key = (Text, Text, Timestamp, Uid);

#[derive(Default)]
pub struct Siblings(BTreeSet<Key>);

/// The ID of the Spark application, if these are an executor's labels.
pub fn application_of_executor(labels: &Pairs) -> Option<&str> {
    if labels.get("spark-role")? == "executor" { labels.get(SPARK_APP_LABEL) } else { None }
}

impl Siblings {
    /// Notes that `new` has taken the place of `old`.
    pub fn replace(&mut self, old: Option<&Snapshot>, new: &Snapshot) {
        if let Some(old) = old {
            if old.owner == new.owner && old.created == new.created && old.labels == new.labels {
                return;
            }
            self.remove(old);
        }
        self.0.extend(key(new));
    }

    pub fn remove(&mut self, task: &Snapshot) {
        if let Some(key) = key(task) {
            self.0.remove(&key);
        }
    }

    /// The creation times and UIDs of the tasks of a Job's UID or an application's ID, oldest first.
    pub fn of(&self, namespace: &str, owner: &str) -> impl DoubleEndedIterator<Item = (Timestamp, &Uid)> + use<'_> {
        let bound = |time| (namespace.into(), owner.into(), time, Uid::default());
        self.0.range(bound(Timestamp::MIN)..bound(Timestamp::MAX)).map(|(_, _, created, uid)| (*created, uid))
    }
}

fn key(task: &Snapshot) -> Option<Key> {
    let owner = if task.owner.is_empty() { application_of_executor(&task.labels)? } else { &task.owner };
    Some((task.namespace.clone(), owner.into(), task.created, task.uid.clone()))
}
