//! `KillTask`.

use std::{sync::Arc, time::Duration};

use super::{Herd, lookup::CACHE_LAG};
use crate::{
    api::TaskState,
    cluster::ApiError,
    error::{Error, Result},
    feed::Query,
    model::{Meta, Pod},
    task::{Mark, Snapshot},
};

/// The mark's write loses against any other, such as a kubelet's status update.
const MARK_ATTEMPTS: usize = 8;

impl Herd {
    pub async fn kill(
        self: Arc<Self>,
        query: Query,
        grace_period: Option<Duration>,
        note: String,
    ) -> Result<Arc<Snapshot>> {
        let mut found = self.find(&query).await?;
        // An ended task must not hide a successor that the cache has yet to show.
        if query.uid.is_empty()
            && found.iter().all(|task| task.state.is_terminal())
            && let Some(uid) = self.upstream_uid(&query).await?
        {
            found = self.find(&Query { uid: uid.to_string(), ..query.clone() }).await?;
        }
        found.sort_by_key(|task| !task.state.is_terminal());
        let task = match found.as_slice() {
            [.., other, newest] if !other.state.is_terminal() => {
                let message = format!(
                    "several unfinished pods have {query}, among them {} and {}; kill each by its uid",
                    other.pod_name, newest.pod_name
                );
                return Err(Error::precondition("SEVERAL_UNFINISHED_PODS", message));
            }
            [.., task] if task.state.is_terminal() => return Ok(task.clone()),
            [.., task] => task.clone(),
            [] => return Err(Error::not_found("TASK_NOT_FOUND", format!("there is no task with {query}"))),
        };

        // On a task of its own, so that a caller who hangs up leaves no mark without a deletion.
        let (herd, target) = (self.clone(), task.clone());
        let deletion =
            tokio::spawn(async move { herd.cancel(&target, grace_period, Mark::Kill { note: note.into() }).await });
        deletion.await.map_err(|_| Error::shutting_down())??;

        let shown = self.wait_for(|| self.feed.get(&task.uid).filter(|task| task.state >= TaskState::Terminating));
        let shown = tokio::time::timeout(CACHE_LAG, shown).await;
        Ok(shown.ok().or_else(|| self.feed.get(&task.uid)).unwrap_or(task))
    }

    async fn cancel(&self, task: &Snapshot, grace_period: Option<Duration>, mark: Mark) -> Result<(), ApiError> {
        let mut attempts = 0;
        let (pod, is_marked) = loop {
            let current = self.api.get::<Pod>(&task.namespace, &task.pod_name).await?;
            let pod = match current.filter(|pod| pod.meta.uid == task.uid && !pod.phase.is_terminal()) {
                None => return Ok(()),
                // Something else is ending it and keeps the credit. A shorter grace period still applies.
                Some(pod) if pod.deletion.is_some() => break (pod, false),
                Some(pod) => pod,
            };
            attempts += 1;
            match self.api.annotate_pod(&pod.meta, &mark.annotations()).await {
                Err(error) if matches!(error.code(), Some(404 | 409)) && attempts < MARK_ATTEMPTS => {}
                marked => break (marked?, true),
            }
        };
        match self.api.delete_pod(&pod.meta, grace_period).await {
            Err(error) if !matches!(error.code(), Some(404 | 409)) => {
                if is_marked {
                    self.erase_mark(&pod.meta).await;
                }
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Takes the mark off a pod whose deletion did not begin, so that it can't claim a later one.
    pub async fn erase_mark(&self, pod: &Meta) {
        for _ in 0..MARK_ATTEMPTS {
            let current = self.api.get::<Pod>(&pod.namespace, &pod.name).await;
            let erased =
                match current.map(|current| current.filter(|it| it.meta.uid == pod.uid && it.deletion.is_none())) {
                    Ok(None) => return,
                    Ok(Some(current)) => self.api.annotate_pod(&current.meta, &Mark::ERASE).await,
                    Err(error) => Err(error),
                };
            match erased {
                Ok(_) => return,
                Err(error) if error.code() == Some(409) => {}
                Err(_) => break,
            }
        }
        tracing::warn!(
            cluster = self.name(),
            namespace = &*pod.namespace,
            pod = &*pod.name,
            "cannot remove podherd.dev/ended-by from a pod that was not deleted"
        );
    }
}
