//! Finding the task that a caller names.

use std::{sync::Arc, time::Duration};

use super::Herd;
use crate::{
    error::{Error, Result},
    feed::Query,
    model::{Pod, Uid},
    task::Snapshot,
};

/// How long a call waits for the watch to show what the API server already has.
pub const CACHE_LAG: Duration = Duration::from_secs(10);

impl Herd {
    /// The tasks that `query` names, oldest first: at least one, all of one namespace and profile.
    pub async fn find(&self, query: &Query) -> Result<Vec<Arc<Snapshot>>> {
        self.health.borrow().require_synced()?;
        let look = || Some(self.feed.find(query)).filter(|found| !found.is_empty());
        // In this order, a task on its way from the journal to the feed is seen in one of them.
        let is_held = self.is_held(|task| query.matches(task));
        let found = match look() {
            Some(found) => found,
            None if is_held || self.upstream_uid(query).await?.is_some() => {
                let arrived = tokio::time::timeout(CACHE_LAG, self.wait_for(look)).await;
                arrived.map_err(|_| {
                    Error::unavailable(
                        "CACHE_STALE",
                        format!("the pod with {query} exists, but podherd's watch has not shown it yet"),
                    )
                })?
            }
            None => return Err(Error::not_found("TASK_NOT_FOUND", format!("there is no task with {query}"))),
        };
        if found.iter().any(|task| task.namespace != found[0].namespace) {
            return Err(Error::invalid("namespace", format!("several namespaces have a task with {query}; name one")));
        }
        if !query.key.is_empty() && found.iter().any(|task| task.profile != found[0].profile) {
            return Err(Error::invalid("profile", format!("several profiles have a task with {query}; name one")));
        }
        Ok(found)
    }

    /// Whether such a task's verdict is waiting for the disk.
    pub(super) fn is_held(&self, is_it: impl Fn(&Snapshot) -> bool) -> bool {
        self.engine.lock().journal.as_ref().is_some_and(|journal| journal.held_tasks().any(|task| is_it(task)))
    }

    /// The UID of the named task's pod as of now.
    /// Fails where an absence can't be trusted. Only a named pod can be checked with the API server.
    pub(super) async fn upstream_uid(&self, query: &Query) -> Result<Option<Uid>> {
        self.health.borrow().require::<Pod>()?;
        if query.namespace.is_empty() || query.pod_name.is_empty() {
            return Ok(None);
        }
        let Some(pod) = self.api.get::<Pod>(&query.namespace, &query.pod_name).await? else { return Ok(None) };
        let fits = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
        let is_it = self.rules.profile_for(&pod).is_some_and(|profile| {
            fits(&query.uid, &pod.meta.uid)
                && fits(&query.profile, &profile.name)
                && fits(&query.key, &profile.key(self.name(), &pod))
        });
        Ok(is_it.then_some(pod.meta.uid))
    }
}
