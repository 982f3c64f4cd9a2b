//! Which tasks belong together: the pods of one Job or one Kubeflow job, and the executors of one Spark application.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, RandomState},
};

use jiff::Timestamp;

use super::kubeflow;
use crate::{
    model::{Pairs, SPARK_APP_LABEL, Uid},
    work::Snapshot,
};

/// The owner's digest, the task's creation, and its UID.
type Member = (u64, Timestamp, Uid);

#[derive(Default)]
pub(super) struct ByOwner {
    members: BTreeSet<Member>,
    /// Its key is secret, so nobody can make two owners' digests collide.
    digests: RandomState,
}

/// The ID of the Spark application, if these are an executor's labels.
pub(super) fn application_of_executor(labels: &Pairs) -> Option<&str> {
    if labels.get("spark-role")? == "executor" { labels.get(SPARK_APP_LABEL) } else { None }
}

impl ByOwner {
    /// Notes that `new` has taken the place of `old`.
    pub fn replace(&mut self, old: Option<&Snapshot>, new: &Snapshot) {
        if let Some(old) = old {
            if old.owner == new.owner && old.created == new.created && old.labels() == new.labels() {
                return;
            }
            self.remove(old);
        }
        self.members.extend(self.memberships(new));
    }

    pub fn remove(&mut self, task: &Snapshot) {
        for member in self.memberships(task) {
            self.members.remove(&member);
        }
    }

    /// The creation times and UIDs of the tasks of a Job's UID or an application's ID, oldest first.
    pub fn of(&self, namespace: &str, owner: &str) -> impl DoubleEndedIterator<Item = (Timestamp, &Uid)> + use<'_> {
        let digest = self.digest(namespace, owner);
        let bound = |time| (digest, time, Uid::default());
        self.members.range(bound(Timestamp::MIN)..bound(Timestamp::MAX)).map(|(_, created, uid)| (*created, uid))
    }

    /// The namespace is part of it, since any pod can name any owner.
    fn digest(&self, namespace: &str, owner: &str) -> u64 {
        self.digests.hash_one((namespace, owner))
    }

    /// An MPI launcher belongs both to its Job and to its Kubeflow job.
    fn memberships(&self, task: &Snapshot) -> Vec<Member> {
        let labels = task.labels();
        let owner = if task.owner.is_empty() { application_of_executor(&labels) } else { Some(&*task.owner) };
        let kubeflow_job = kubeflow::job_key(&labels);
        let owners = owner.into_iter().chain(kubeflow_job.as_deref());
        owners.map(|owner| (self.digest(&task.namespace, owner), task.created, task.uid.clone())).collect()
    }
}
