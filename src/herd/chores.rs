//! Carrying out what profiles ask for: failing stuck starts and cleaning up finished pods.

use std::{collections::HashMap, time::Duration};

use futures::StreamExt;
use tokio::time::Instant;

use super::{Herd, Standing};
use crate::{cluster::ApiError, model::Uid, task::Chore};

/// Chores are minutes in coming, so the tracker's list is looked at by the clock.
const ROUND: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(30);
const CONCURRENCY: usize = 8;

impl Herd {
    pub(super) async fn do_chores(&self) {
        let mut failed: HashMap<Uid, Instant> = HashMap::new();
        loop {
            tokio::time::sleep(ROUND).await;
            self.until_live().await;
            failed.retain(|_, at| at.elapsed() < RETRY_AFTER);
            let mut due = self.engine.lock().tracker.chores().clone();
            due.retain(|uid, _| !failed.contains_key(uid));
            let attempt = |uid: Uid| async move { (self.do_chore(&uid).await, uid) };
            let mut attempts = futures::stream::iter(due.into_keys().map(attempt)).buffer_unordered(CONCURRENCY);
            while let Some((result, uid)) = attempts.next().await {
                // 404 and 409 mean that the pod has moved on, which the tracker is about to see.
                if let Some(error) = result.err().filter(|error| !matches!(error.code(), Some(404 | 409))) {
                    tracing::warn!(
                        cluster = self.name(),
                        uid = &*uid,
                        error = error.to_string(),
                        "cannot delete a pod that its profile wants deleted"
                    );
                    failed.insert(uid, Instant::now());
                }
            }
        }
    }

    /// Acts only on the version of the pod that the chore was decided on.
    async fn do_chore(&self, uid: &Uid) -> Result<(), ApiError> {
        let decided = {
            let engine = self.engine.lock();
            engine.tracker.chores().get(uid).cloned().zip(self.cache().pods.get(uid).cloned())
        };
        let Some((chore, pod)) = decided else { return Ok(()) };
        let action = match chore {
            // Its verdict is not on disk yet.
            Chore::CleanUp if self.standing(&pod) != Standing::Finished => return Ok(()),
            Chore::CleanUp => self.api.delete_unchanged_pod(&pod.meta).await.map(|()| "cleanup")?,
            Chore::FailStart(mark) => {
                let marked = self.api.annotate_pod(&pod.meta, &mark.annotations()).await?;
                if let Err(error) = self.api.delete_unchanged_pod(&marked.meta).await {
                    self.erase_mark(&pod.meta).await;
                    return Err(error);
                }
                "fail_stuck_start"
            }
        };
        let (namespace, pod) = (&*pod.meta.namespace, &*pod.meta.name);
        tracing::info!(target: "audit", action, cluster = self.name(), namespace, pod, uid = &**uid, "deleted a pod");
        Ok(())
    }
}
