//! Finding the task that a caller names.

mod missing;
mod searcher;

use std::sync::Arc;

pub use self::{missing::MissingKeys, searcher::Searcher};
use crate::{
    cluster::Api,
    error::{Error, Result},
    feed::Query,
    model::{Pod, Uid},
    runner::{CACHE_LAG, View},
    task::{Kind, Snapshot},
};

#[derive(Clone)]
pub struct Lookup {
    view: View,
    api: Api,
}

impl Lookup {
    pub fn new(view: View, api: Api) -> Self {
        Self { view, api }
    }

    /// The tasks that `query` names, oldest first: at least one, all of one namespace and profile.
    pub async fn find(&self, query: &Query) -> Result<Vec<Arc<Snapshot>>> {
        self.view.health().borrow().require_synced()?;
        let mut found = self.view.find(Kind::Task, query);
        if found.is_empty() {
            found = self.find_elsewhere(query).await?;
        }
        if found.iter().any(|task| task.namespace != found[0].namespace) {
            return Err(Error::invalid("namespace", format!("several namespaces have a task with {query}; name one")));
        }
        if !query.key.is_empty() && found.iter().any(|task| task.profile != found[0].profile) {
            return Err(Error::invalid("profile", format!("several profiles have a task with {query}; name one")));
        }
        Ok(found)
    }

    /// Looks for a task that is not published here: it may be on its way, another replica's, or history.
    async fn find_elsewhere(&self, query: &Query) -> Result<Vec<Arc<Snapshot>>> {
        let is_unpublished = || self.view.has_unpublished(Kind::Task, |task| query.matches(task));
        let exists = if is_unpublished() { Ok(true) } else { self.upstream_uid(query).await.map(|uid| uid.is_some()) };
        if exists == Ok(true) {
            return self.wait_for_task(query).await;
        }
        self.view.catch_up_with_store().await?;
        if !query.uid.is_empty()
            && let Some(task) = self.view.task_in_history(&query.uid).await?
            && query.matches(&task)
        {
            return Ok(vec![self.view.task(&task.uid).unwrap_or(task)]);
        }
        // In this order, a task that is published meanwhile is seen in one of the two.
        if is_unpublished() || !self.view.find(Kind::Task, query).is_empty() {
            return self.wait_for_task(query).await;
        }
        // Without the API server's word, an absence can't be trusted.
        exists?;
        Err(Error::not_found("TASK_NOT_FOUND", format!("there is no task with {query}")))
    }

    async fn wait_for_task(&self, query: &Query) -> Result<Vec<Arc<Snapshot>>> {
        let arrival = self.view.wait_for(|| Some(self.view.find(Kind::Task, query)).filter(|found| !found.is_empty()));
        if let Ok(found) = tokio::time::timeout(CACHE_LAG, arrival).await {
            return Ok(found);
        }
        self.view.health().borrow().require_store()?;
        let message = format!("the pod with {query} exists, but podherd's watch has not shown it yet");
        Err(Error::unavailable("CACHE_STALE", message))
    }

    /// The UID of the named task's pod as of now.
    /// Fails where an absence can't be trusted. Only a named pod can be checked with the API server.
    pub async fn upstream_uid(&self, query: &Query) -> Result<Option<Uid>> {
        self.view.health().borrow().require::<Pod>()?;
        if query.namespace.is_empty() || query.pod_name.is_empty() {
            return Ok(None);
        }
        let Some(pod) = self.api.get::<Pod>(&query.namespace, &query.pod_name).await? else { return Ok(None) };
        let Some(profile) = self.view.rules().profile_for(&pod) else { return Ok(None) };
        let fits = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
        let is_it = fits(&query.uid, &pod.meta.uid)
            && fits(&query.profile, &profile.name)
            && fits(&query.key, &profile.key(self.view.name(), &pod));
        Ok(is_it.then_some(pod.meta.uid))
    }
}
