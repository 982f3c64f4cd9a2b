//! Which expected keys have no pod.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::Herd;
use crate::{
    cluster::{ApiError, Freshness},
    feed::{Filter, Query},
    model::{Pod, Version},
};

/// A list is dear, so all subscribers that wait for one share the next.
const SCAN_SPACING: Duration = Duration::from_secs(5);
/// A watch that is up and brings nothing for this long has no backlog.
const STILLNESS: Duration = Duration::from_secs(1);

/// The tasks that the API server had and the feed did not.
pub struct Scan {
    began: Instant,
    unseen: Vec<Unseen>,
}

struct Unseen {
    namespace: String,
    profile: String,
    key: String,
}

impl Herd {
    /// Those of `keys` that no task in the filter's namespaces and profiles has, here or on the API server.
    pub async fn missing(&self, filter: &Filter, mut keys: BTreeSet<String>) -> BTreeSet<String> {
        let asked = Instant::now();
        loop {
            self.until_live().await;
            self.drop_known(filter, &mut keys);
            if keys.is_empty() {
                return keys;
            }
            let mut last_scan = self.last_scan.lock().await;
            if let Some(scan) = last_scan.as_ref().filter(|scan| scan.began >= asked) {
                for task in scan.unseen.iter().filter(|task| filter.covers(&task.namespace, &task.profile)) {
                    keys.remove(&task.key);
                }
                // The scan left out what had reached the feed by then.
                self.drop_known(filter, &mut keys);
                return keys;
            }
            if let Some(last) = &*last_scan {
                tokio::time::sleep_until(last.began + SCAN_SPACING).await;
            }
            match self.scan().await {
                Ok(scan) => *last_scan = Some(scan),
                Err(error) => {
                    tracing::warn!(
                        cluster = self.name(),
                        error = error.to_string(),
                        "cannot check expected keys; retrying"
                    );
                    tokio::time::sleep(SCAN_SPACING).await;
                }
            }
        }
    }

    fn drop_known(&self, filter: &Filter, keys: &mut BTreeSet<String>) {
        keys.retain(|key| {
            let is_it = |task: &crate::task::Snapshot| task.key == key && filter.covers(&task.namespace, &task.profile);
            !self.is_held(is_it)
                && !self.feed.find(&Query { key: key.clone(), ..Query::default() }).iter().any(|task| is_it(task))
        });
    }

    async fn scan(&self) -> Result<Scan, ApiError> {
        let mut scan = Scan { began: Instant::now(), unseen: Vec::new() };
        let scopes = self.health.borrow().scopes::<Pod>();
        for namespace in scopes {
            let is_unseen = |pod: &Pod| self.feed.get(&pod.meta.uid).is_none() && self.rules.profile_for(pod).is_some();
            let listing = self.api.list(namespace.as_deref(), None, Freshness::Current, is_unseen).await?;
            scan.unseen.extend(listing.objects.iter().filter_map(|pod| {
                let profile = self.rules.profile_for(pod)?;
                Some(Unseen {
                    namespace: pod.meta.namespace.to_string(),
                    profile: profile.name.clone(),
                    key: profile.key(self.name(), pod),
                })
            }));
            // A pod that came and went before the list is only in the watch.
            self.until_caught_up(&namespace, &listing.version).await;
        }
        Ok(scan)
    }

    /// A list's version counts every kind's changes, so the watch may never reach it.
    async fn until_caught_up(&self, scope: &Option<String>, version: &Version) {
        let position = || self.health.borrow().reached(scope).cloned().unwrap_or_default();
        loop {
            self.until_live().await;
            let before = position();
            if before.is_at_least(version) {
                return;
            }
            tokio::time::sleep(STILLNESS).await;
            if position() == before && self.health.borrow().is_live() {
                return;
            }
        }
    }
}
