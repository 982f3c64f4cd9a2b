//! `KillTask`.

mod cleanup;
mod jobs;

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

pub use self::{
    cleanup::Cleanup,
    jobs::{JobQuery, Jobs},
};
use crate::{
    api::TaskState,
    cluster::{Api, ApiError, Requester},
    error::{Error, Result},
    feed::Query,
    lookup::Lookup,
    model::Pod,
    runner::{CACHE_LAG, EndError, PodWriter, View},
    task::{Kind, Mark, Snapshot},
};

/// How often the mark is tried. Its write loses against any other, such as a kubelet's status update.
pub(super) const MARK_ATTEMPTS: usize = 8;

#[derive(Clone)]
pub struct Killer {
    view: View,
    api: Api,
    writer: PodWriter,
    lookup: Lookup,
}

impl Killer {
    pub fn new(view: View, api: Api, writer: PodWriter) -> Self {
        Self { lookup: Lookup::new(view.clone(), api.clone()), view, api, writer }
    }

    /// Deletes the pod of the named task, unless that has ended. Returns the task once it shows the deletion.
    pub async fn kill(&self, query: Query, grace_period: Option<Duration>, note: String) -> Result<Arc<Snapshot>> {
        let task = self.find_target(&query).await?;
        let task = self.with_waiting_verdict(task).await?;
        if task.state.is_terminal() {
            return Ok(task);
        }

        // On a task of its own, so that a caller who hangs up leaves no mark without a deletion.
        let killer = self.clone();
        let target = task.clone();
        let mark = Mark::Kill { note: note.into() };
        let deletion =
            tokio::spawn(Requester::inherit(async move { killer.delete(&target, grace_period, &mark).await }));
        deletion.await.map_err(|_| Error::shutting_down())??;

        let is_ending = |task: &Arc<Snapshot>| TaskState::Running.comes_before(task.state);
        let shown = self.view.wait_for(|| self.view.task(&task.uid).filter(is_ending));
        match timeout(CACHE_LAG, shown).await {
            Ok(shown) => Ok(shown),
            Err(_) => self.with_waiting_verdict(task).await,
        }
    }

    async fn find_target(&self, query: &Query) -> Result<Arc<Snapshot>> {
        let mut found = self.lookup.find(query).await?;
        // An ended task must not hide a successor that the cache has yet to show.
        if query.uid.is_empty()
            && found.iter().all(|task| task.state.is_terminal())
            && let Some(uid) = self.lookup.upstream_uid(query).await?
        {
            found = self.lookup.find(&Query { uid: uid.to_string(), ..query.clone() }).await?;
        }
        choose_target(query, found)
    }

    /// The task's latest version. One whose verdict waits for the store looks unfinished, so this waits for that too.
    async fn with_waiting_verdict(&self, task: Arc<Snapshot>) -> Result<Arc<Snapshot>> {
        let is_waiting = || self.view.has_unpublished(Kind::Task, |other| other.uid == task.uid);
        if is_waiting() {
            self.view.health().borrow().require_store()?;
            let published = self.view.wait_for(|| (!is_waiting()).then_some(()));
            let message = "the task has ended, and its verdict is not stored yet";
            timeout(CACHE_LAG, published).await.map_err(|_| Error::unavailable("STORE_UNAVAILABLE", message))?;
        }
        Ok(self.view.task(&task.uid).unwrap_or(task))
    }

    async fn delete(&self, task: &Snapshot, grace_period: Option<Duration>, mark: &Mark) -> Result<(), ApiError> {
        let mut attempts = 0;
        let deletion = loop {
            let Some(pod) = self.api.get::<Pod>(&task.namespace, &task.name).await? else { return Ok(()) };
            if pod.meta.uid != task.uid || pod.phase.is_terminal() {
                return Ok(());
            }
            // Something else is ending it and keeps the credit. A shorter grace period still applies.
            if pod.deletion.is_some() {
                break self.api.delete_pod(&pod.meta, grace_period).await;
            }
            attempts += 1;
            let delete = |marked| async move { self.api.delete_pod(&marked, grace_period).await };
            match self.writer.mark_and_end(&pod.meta, mark, delete).await {
                Ok(()) => return Ok(()),
                Err(EndError::Mark(error)) if has_moved_on(&error) && attempts < MARK_ATTEMPTS => {}
                Err(EndError::Mark(error)) => return Err(error),
                Err(EndError::Ending(error)) => break Err(error),
            }
        };
        match deletion {
            Err(error) if !has_moved_on(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Of the tasks that `query` names, oldest first: the only unfinished one, or else the newest.
fn choose_target(query: &Query, found: Vec<Arc<Snapshot>>) -> Result<Arc<Snapshot>> {
    let (mut ended, unfinished): (Vec<_>, Vec<_>) = found.into_iter().partition(|task| task.state.is_terminal());
    match unfinished.as_slice() {
        [] => ended.pop().ok_or_else(|| Error::not_found("TASK_NOT_FOUND", format!("there is no task with {query}"))),
        [only] => Ok(only.clone()),
        [.., other, newest] => {
            let message = format!(
                "several unfinished pods have {query}, among them {} and {}; kill each by its uid",
                other.name, newest.name
            );
            Err(Error::precondition("SEVERAL_UNFINISHED_PODS", message))
        }
    }
}

/// Whether the request failed because the pod is gone or has changed.
pub(super) fn has_moved_on(error: &ApiError) -> bool {
    error.is_gone_or_changed()
}
