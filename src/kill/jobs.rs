//! Finding the Job that a caller names, and `KillJob`.

use std::sync::Arc;

use tokio::time::timeout;

use super::{MARK_ATTEMPTS, has_moved_on};
use crate::{
    api::TaskState,
    cluster::{Api, ApiError, Requester},
    error::{Error, Result},
    feed::Query,
    model::{Job, Uid},
    runner::{CACHE_LAG, EndError, PodWriter, View},
    task::{Kind, Mark, Snapshot},
};

/// Names a Job. Every part that is not empty must match.
pub struct JobQuery {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone)]
pub struct Jobs {
    view: View,
    api: Api,
    writer: PodWriter,
}

impl Jobs {
    pub fn new(view: View, api: Api, writer: PodWriter) -> Self {
        Self { view, api, writer }
    }

    /// The newest Job that `query` names.
    pub async fn find(&self, query: &JobQuery) -> Result<Arc<Snapshot>> {
        self.view.health().borrow().require_jobs()?;
        let JobQuery { namespace, name, uid } = query;
        let wanted =
            Query { namespace: namespace.clone(), pod_name: name.clone(), uid: uid.clone(), ..Query::default() };
        let found = self.view.find(Kind::Job, &wanted);
        if found.iter().any(|job| job.namespace != found[0].namespace) {
            return Err(Error::invalid("namespace", format!("several namespaces have a Job with {query}; name one")));
        }
        if let Some(job) = found.last().filter(|_| !uid.is_empty()) {
            return Ok(job.clone());
        }

        // Names are reused, and the verdict of an earlier Job must not pass for that of one that was just created.
        let namespace = found.first().map_or(namespace.as_str(), |job| &job.namespace);
        if let Some(current) = self.upstream_uid(namespace, name).await?.filter(|it| uid.is_empty() || **it == **uid) {
            return self.wait_until_published(&Query { uid: current.to_string(), ..wanted }, query).await;
        }
        // Only the watch shows a Job that has come and gone.
        self.view.health().borrow().require::<Job>()?;
        self.view.catch_up_with_store().await?;
        if self.view.has_unpublished(Kind::Job, |job| wanted.matches(job)) {
            return self.wait_until_published(&wanted, query).await;
        }
        let newest = self.view.find(Kind::Job, &wanted).pop();
        newest.ok_or_else(|| Error::not_found("JOB_NOT_FOUND", format!("there is no Job with {query}")))
    }

    /// Deletes the Job with its pods, unless its result is decided. Returns it once it shows the deletion.
    pub async fn kill(&self, query: &JobQuery, note: String) -> Result<Arc<Snapshot>> {
        let job = self.find(query).await?;
        if job.state.is_terminal() {
            return Ok(job);
        }

        // On a task of its own, so that a caller who hangs up leaves no mark without a deletion.
        let (jobs, target, mark) = (self.clone(), job.clone(), Mark::Kill { note: note.into() });
        let deletion = tokio::spawn(Requester::inherit(async move { jobs.delete(&target, &mark).await }));
        deletion.await.map_err(|_| Error::shutting_down())??;

        let latest = || self.view.get(Kind::Job, &job.uid);
        let shown = self.view.wait_for(|| latest().filter(|job| TaskState::Running.comes_before(job.state)));
        Ok(timeout(CACHE_LAG, shown).await.ok().or_else(latest).unwrap_or(job))
    }

    async fn upstream_uid(&self, namespace: &str, name: &str) -> Result<Option<Uid>> {
        if namespace.is_empty() || name.is_empty() {
            return Ok(None);
        }
        Ok(self.api.get::<Job>(namespace, name).await?.map(|job| job.meta.uid))
    }

    async fn wait_until_published(&self, wanted: &Query, query: &JobQuery) -> Result<Arc<Snapshot>> {
        if let Ok(job) = timeout(CACHE_LAG, self.view.wait_for(|| self.view.find(Kind::Job, wanted).pop())).await {
            return Ok(job);
        }
        self.view.health().borrow().require_store()?;
        let message = format!("the Job with {query} exists, but podherd's watch has not shown it yet");
        Err(Error::unavailable("CACHE_STALE", message))
    }

    async fn delete(&self, target: &Snapshot, mark: &Mark) -> Result<(), ApiError> {
        let mut attempts = 0;
        loop {
            let Some(job) = self.api.get::<Job>(&target.namespace, &target.name).await? else { return Ok(()) };
            // Something else is ending it, and keeps the credit.
            if job.meta.uid != target.uid || job.has_result() || job.deleted_at.is_some() {
                return Ok(());
            }
            attempts += 1;
            match self.writer.mark_and_delete_job(&job.meta, mark).await {
                Err(EndError::Mark(error)) if has_moved_on(&error) && attempts < MARK_ATTEMPTS => {}
                Err(EndError::Ending(error)) if has_moved_on(&error) => return Ok(()),
                result => return Ok(result?),
            }
        }
    }
}

impl std::fmt::Display for JobQuery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [("namespace", &self.namespace), ("name", &self.name), ("uid", &self.uid)];
        let set = parts.into_iter().filter(|(_, value)| !value.is_empty());
        f.write_str(&Vec::from_iter(set.map(|(part, value)| format!("{part} {value:?}"))).join(", "))
    }
}
