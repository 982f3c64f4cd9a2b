//! The metrics of sidecar shutdowns.

use std::sync::LazyLock;

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use crate::{error::Error, metrics};

static STOPS: LazyLock<Family<[(&str, String); 3], Counter>> =
    LazyLock::new(|| metrics::register("sidecar_stops", "Sidecars that podherd set out to stop", Family::default()));
static RESISTING: LazyLock<Family<[(&str, String); 1], Gauge>> = LazyLock::new(|| {
    metrics::register("sidecar_resisting_pods", "Finished pods that automatic mode failed to free", Family::default())
});

/// Registers the metrics, so that no later use has to take the registry's lock.
pub fn declare() {
    LazyLock::force(&STOPS);
    LazyLock::force(&RESISTING);
}

pub fn count_stop(cluster: &str, kind: &str, error: Option<&Error>) {
    let result = error.map_or("STOPPED", |error| error.reason);
    let labels = [("cluster", cluster), ("sidecar", kind), ("result", result)];
    STOPS.get_or_create(&labels.map(|(name, value)| (name, value.into()))).inc();
}

/// A cluster's gauge of resisting pods. It returns to zero when this replica loses the Lease.
pub struct Resisting(Gauge);

impl Resisting {
    pub fn of(cluster: &str) -> Self {
        Self(RESISTING.get_or_create(&[("cluster", cluster.into())]).clone())
    }

    pub fn set(&self, pods: usize) {
        self.0.set(pods.try_into().unwrap_or(i64::MAX));
    }
}

impl Drop for Resisting {
    fn drop(&mut self) {
        self.set(0);
    }
}
