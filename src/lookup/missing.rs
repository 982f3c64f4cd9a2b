//! Which expected keys have no pod.
//!
//! That takes a consistent list of all pods. A list is expensive, so one background task makes them, and all
//! subscribers that wait share the next. A subscriber that stops reading holds nothing up.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::{CatchUp, Lookup};
use crate::{
    cluster::{Api, ApiError, Freshness, wire::Encoded},
    feed::{Filter, Query},
    lifecycle::Lifecycle,
    model::{Pod, RestartPolicy},
    runner::View,
    work::{Kind, Snapshot},
};

/// The least time from the start of one list to the next.
const SCAN_SPACING: Duration = Duration::from_secs(5);
const STORE_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct MissingKeys {
    view: View,
    scan_wanted: Arc<Notify>,
    last_scan: watch::Receiver<Option<Scan>>,
}

/// The tasks that the API server had and the feed did not.
struct Scan {
    began: Instant,
    unseen: Vec<UnseenTask>,
}

struct UnseenTask {
    namespace: String,
    profile: String,
    key: String,
}

impl MissingKeys {
    pub fn start(lookup: Lookup, lifecycle: &Lifecycle) -> Self {
        let Lookup { view, api, catch_up } = lookup;
        let scan_wanted = Arc::new(Notify::new());
        let (scans, last_scan) = watch::channel(None);
        lifecycle.spawn(Scanner { view: view.clone(), api, catch_up }.run(scan_wanted.clone(), scans));
        Self { view, scan_wanted, last_scan }
    }

    /// Those of `keys` that no task in the filter's namespaces and profiles has, here or on the API server.
    pub async fn find(&self, filter: &Filter, mut keys: BTreeSet<String>) -> BTreeSet<String> {
        self.view.until_live().await;
        keys = self.without_known(filter, keys).await;
        if keys.is_empty() {
            return keys;
        }

        let asked = Instant::now();
        self.scan_wanted.notify_one();
        let is_new = |scan: &Option<Scan>| scan.as_ref().is_some_and(|scan| scan.began >= asked);
        match self.last_scan.clone().wait_for(is_new).await {
            Ok(scan) => {
                for task in scan.iter().flat_map(|scan| &scan.unseen) {
                    if filter.covers(&task.namespace, &task.profile) {
                        keys.remove(&task.key);
                    }
                }
            }
            // podherd is shutting down, and nothing was checked.
            Err(_) => return BTreeSet::new(),
        }
        // Another replica may have seen a pod that this one missed.
        while self.view.catch_up_with_store().await.is_err() {
            sleep(STORE_RETRY).await;
        }
        // The scan left out what had reached the feed by then.
        self.view.until_live().await;
        self.without_known(filter, keys).await
    }

    async fn without_known(&self, filter: &Filter, mut keys: BTreeSet<String>) -> BTreeSet<String> {
        if keys.is_empty() {
            return keys;
        }
        let is_covered = |task: &Snapshot| filter.covers(&task.namespace, &task.profile);
        // In this order, a task that is published meanwhile is seen in one of the two.
        for task in self.view.unpublished(Kind::Task).iter().filter(|task| is_covered(task)) {
            keys.remove(&*task.key);
        }
        let mut unknown = BTreeSet::new();
        for key in keys {
            let query = Query { key, ..Query::default() };
            if !self.view.find(Kind::Task, &query).iter().any(|task| is_covered(task)) {
                unknown.insert(query.key);
            }
            tokio::task::coop::consume_budget().await;
        }
        unknown
    }
}

struct Scanner {
    view: View,
    api: Api,
    catch_up: CatchUp,
}

impl Scanner {
    async fn run(self, wanted: Arc<Notify>, scans: watch::Sender<Option<Scan>>) {
        loop {
            wanted.notified().await;
            self.view.until_live().await;
            let began = Instant::now();
            match self.scan().await {
                Ok(unseen) => drop(scans.send_replace(Some(Scan { began, unseen }))),
                Err(error) => {
                    let error = error.to_string();
                    tracing::warn!(cluster = self.view.name(), error, "cannot check expected keys; retrying");
                    wanted.notify_one();
                }
            }
            tokio::time::sleep_until(began + SCAN_SPACING).await;
        }
    }

    async fn scan(&self) -> Result<Vec<UnseenTask>, ApiError> {
        let mut unseen = Vec::new();
        let scopes = self.view.health().borrow().scopes::<Pod>();
        for namespace in scopes {
            let namespace = namespace.as_deref();
            let mut illegible = None;
            let note = |encoded: Encoded<'_>| match self.decode(&encoded) {
                Ok(pod) => unseen.extend(self.unseen_task(&pod)),
                Err(error) => illegible = Some(error),
            };
            self.api.list_encoded::<Pod>(namespace, None, Freshness::Current, note).await?;
            // Any of the keys could be that pod's.
            if let Some(error) = illegible {
                return Err(error);
            }
        }
        // A pod that came and went before the list is only in the watch.
        self.catch_up.with_present(Kind::Task, None).await?;
        Ok(unseen)
    }

    /// A pod that can't be decoded still exists. Its names and labels give its key, and it may well be a task.
    fn decode(&self, encoded: &Encoded<'_>) -> Result<Pod, ApiError> {
        let decoder = self.api.decoder();
        if let Ok(pod) = decoder.decode(encoded) {
            return Ok(pod);
        }
        Ok(Pod { meta: decoder.names_and_labels(encoded)?, restart_policy: RestartPolicy::Never, ..Pod::default() })
    }

    fn unseen_task(&self, pod: &Pod) -> Option<UnseenTask> {
        if self.view.task(&pod.meta.uid).is_some() {
            return None;
        }
        let profile = self.view.rules().profile_for(pod)?;
        Some(UnseenTask {
            namespace: pod.meta.namespace.to_string(),
            profile: profile.name.clone(),
            key: profile.key(self.view.name(), pod),
        })
    }
}
