//! Which of a Job's pods a finalizer holds. It is updated one pod at a time, since a Job can have a hundred thousand.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::{
    cache::Cache,
    model::{Pod, Uid},
};

pub const TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

/// Oldest first.
type PodSet = BTreeSet<(Option<Timestamp>, Uid)>;

#[derive(Default)]
pub struct HeldPods {
    /// They have ended, and the Job's controller has yet to let them go.
    uncounted: PodSet,
    /// They are being deleted.
    undeletable: PodSet,
}

impl HeldPods {
    /// Takes the latest version of one of the Job's pods.
    pub fn note(&mut self, pod: &Pod, is_gone: bool) {
        let is_uncounted = pod.phase.is_terminal() && pod.finalizers.iter().any(|it| it == TRACKING_FINALIZER);
        let is_undeletable = pod.deletion.is_some() && !pod.finalizers.is_empty();
        for (pods, belongs) in [(&mut self.uncounted, is_uncounted), (&mut self.undeletable, is_undeletable)] {
            let key = (pod.meta.created, pod.meta.uid.clone());
            if belongs && !is_gone {
                pods.insert(key);
            } else {
                pods.remove(&key);
            }
        }
    }

    pub fn oldest_uncounted<'a>(&self, cache: &'a Cache) -> Option<&'a Pod> {
        oldest(&self.uncounted, cache)
    }

    pub fn oldest_undeletable<'a>(&self, cache: &'a Cache) -> Option<&'a Pod> {
        oldest(&self.undeletable, cache)
    }
}

fn oldest<'a>(pods: &PodSet, cache: &'a Cache) -> Option<&'a Pod> {
    pods.iter().find_map(|(_, uid)| cache.pods.get(uid)).map(|pod| &**pod)
}
