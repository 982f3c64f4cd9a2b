//! The metrics of drains.

use std::sync::LazyLock;

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use crate::{metrics, model::Obstacle};

type Labels<const N: usize> = [(&'static str, String); N];

static DRIVEN: LazyLock<Family<Labels<1>, Gauge>> =
    LazyLock::new(|| metrics::register("drains_driven", "Drains whose lease this replica holds", Family::default()));
static EVENTS: LazyLock<Family<Labels<2>, Counter>> =
    LazyLock::new(|| metrics::register("drain_events", "Drains that started, changed or ended", Family::default()));
static EVICTIONS: LazyLock<Family<Labels<2>, Counter>> =
    LazyLock::new(|| metrics::register("drain_evictions", "Evictions asked for, by answer", Family::default()));
static FORCED: LazyLock<Family<Labels<1>, Counter>> =
    LazyLock::new(|| metrics::register("drain_forced_deletions", "Pods deleted past a budget", Family::default()));

fn label(cluster: &str) -> (&'static str, String) {
    ("cluster", cluster.into())
}

/// Registers the metrics, and shows the series that alerts read from the start, at zero.
pub fn declare(cluster: &str) {
    LazyLock::force(&EVENTS);
    LazyLock::force(&EVICTIONS);
    DRIVEN.get_or_create(&[label(cluster)]).get();
    FORCED.get_or_create(&[label(cluster)]).get();
}

pub fn count_event(cluster: &str, event: &'static str) {
    EVENTS.get_or_create(&[label(cluster), ("event", event.into())]).inc();
}

pub fn count_eviction(cluster: &str, obstacle: Option<Obstacle>) {
    let answer = obstacle.map_or("Accepted".into(), |obstacle| format!("{obstacle:?}"));
    EVICTIONS.get_or_create(&[label(cluster), ("answer", answer)]).inc();
}

pub fn count_forced(cluster: &str) {
    FORCED.get_or_create(&[label(cluster)]).inc();
}

/// Counts as one drain that this replica leads, for as long as it lives.
pub struct Leading(Gauge);

impl Leading {
    pub fn begin(cluster: &str) -> Self {
        let gauge = DRIVEN.get_or_create(&[label(cluster)]).clone();
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Leading {
    fn drop(&mut self) {
        self.0.dec();
    }
}
