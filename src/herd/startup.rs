//! Starting a cluster's informers in the order that verdicts need.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};
use tokio::signal::unix::{SignalKind, signal};

use super::{Health, Herd, engine::Watched};
use crate::{
    cluster::{ApiError, Informer, Update},
    feed::Store,
    log,
    model::{Budget, Event, Node, Pod, Service, Version},
};

const RETRY: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_secs(1)).without_max_times();
const SIGXFSZ: SignalKind = SignalKind::from_raw(25);

impl Herd {
    pub(super) async fn start_up(self: Arc<Self>) {
        self.inform::<Event>(|_| None);
        self.inform::<Node>(|_| None);
        self.inform::<Budget>(|_| None);
        self.inform::<Service>(|_| None);
        let _ = self.health().wait_for(Health::is_ready_for_pods).await;

        let mut positions = None;
        if let Some(path) = &self.options.data_file {
            match self.restore(path).await {
                Ok(restored) => positions = restored,
                Err(error) => return self.lifecycle.fail(error.to_string()),
            }
        }
        self.inform::<Pod>(|namespace| Some(position_of(namespace, positions.as_ref()?)));
        self.lifecycle.spawn(self.clone().run_alarms());
        if self.rules.has_chores() && !self.options.read_only {
            let herd = self.clone();
            self.lifecycle.spawn_graceful(async move { herd.on_duty("chores", || herd.do_chores()).await });
        }
        if let Ok(version) = (|| self.api.server_version()).retry(RETRY).when(is_passing).await {
            self.health.send_modify(|health| health.kubernetes_version = version);
        }
    }

    fn inform<K: Watched>(self: &Arc<Self>, resume_from: impl Fn(&str) -> Option<Version>) {
        let scopes = self.health.borrow().scopes::<K>();
        for namespace in scopes {
            let resume_from = resume_from(namespace.as_deref().unwrap_or_default());
            let informer = Informer::<K>::new(self.api.clone(), namespace.clone(), self.options.upstream_timeout);
            let (herd, source) = (self.clone(), (K::PLURAL, namespace));
            self.lifecycle.spawn(informer.run(resume_from, move |updates| match updates.first() {
                // Each of a list's pods has a line in the audit log.
                Some(Update::Listed(_)) => log::in_bulk(|| herd.ingest(&source, updates)),
                _ => herd.ingest(&source, updates),
            }));
        }
    }

    /// Takes up the stored tasks. Returns where each watch left off, or `None` for a new store.
    async fn restore(self: &Arc<Self>, path: &Path) -> anyhow::Result<Option<BTreeMap<String, Version>>> {
        let identity = (|| self.api.identity()).retry(RETRY).when(is_passing).await;
        let identity = identity
            .inspect_err(|error| {
                tracing::warn!(
                    cluster = self.name(),
                    error = error.to_string(),
                    "cannot check that the stored tasks are this cluster's"
                )
            })
            .ok();
        // Past a limit on file size, a write then fails with an error instead of killing podherd.
        drop(signal(SIGXFSZ)?);
        let path = path.to_owned();
        let (store, contents) = tokio::task::spawn_blocking(move || Store::open(&path, identity.as_deref())).await??;

        let mut engine = self.engine.lock();
        // Tasks of namespaces that are no longer watched stay in the file, unserved.
        for (snapshot, evidence) in
            contents.tasks.into_iter().filter(|(task, _)| self.require_namespace(&task.namespace).is_ok())
        {
            self.feed.publish(snapshot.clone());
            engine.tracker.restore(snapshot, evidence);
        }
        drop(engine);
        self.start_journal(store);
        Ok((!contents.positions.is_empty()).then_some(contents.positions))
    }
}

/// A watch on all namespaces covered this one too, and may have been the last to.
fn position_of(namespace: &str, positions: &BTreeMap<String, Version>) -> Version {
    let candidates = [namespace, ""].into_iter().filter_map(|scope| positions.get(scope));
    candidates.reduce(|own, all| if all.is_at_least(own) { all } else { own }).cloned().unwrap_or_default()
}

fn is_passing(error: &ApiError) -> bool {
    !matches!(error.code(), Some(403 | 404))
}
