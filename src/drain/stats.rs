//! The metrics of drains.

use std::sync::LazyLock;

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use crate::{cluster::Obstacle, herd::Herd, metrics};

type Labels<const N: usize> = [(&'static str, String); N];

static DRIVEN: LazyLock<Family<Labels<1>, Gauge>> =
    LazyLock::new(|| metrics::register("drains_driven", "Drains whose lease this replica holds", Family::default()));
static EVENTS: LazyLock<Family<Labels<2>, Counter>> =
    LazyLock::new(|| metrics::register("drain_events", "Drains that started, changed or ended", Family::default()));
static EVICTIONS: LazyLock<Family<Labels<2>, Counter>> =
    LazyLock::new(|| metrics::register("drain_evictions", "Evictions asked for, by answer", Family::default()));
static FORCED: LazyLock<Family<Labels<1>, Counter>> =
    LazyLock::new(|| metrics::register("drain_forced_deletions", "Pods deleted past a budget", Family::default()));

fn cluster(herd: &Herd) -> (&'static str, String) {
    ("cluster", herd.name().into())
}

/// Shows the series that alerts read from the start, at zero.
pub fn declare(herd: &Herd) {
    DRIVEN.get_or_create(&[cluster(herd)]).get();
    FORCED.get_or_create(&[cluster(herd)]).get();
}

pub fn count_event(herd: &Herd, event: &'static str) {
    EVENTS.get_or_create(&[cluster(herd), ("event", event.into())]).inc();
}

pub fn count_eviction(herd: &Herd, obstacle: Option<Obstacle>) {
    let answer = obstacle.map_or("Accepted".into(), |obstacle| format!("{obstacle:?}"));
    EVICTIONS.get_or_create(&[cluster(herd), ("answer", answer)]).inc();
}

pub fn count_forced(herd: &Herd) {
    FORCED.get_or_create(&[cluster(herd)]).inc();
}

/// Counts as one driven drain while it lives.
pub struct Driving(Gauge);

impl Driving {
    pub fn begin(herd: &Herd) -> Self {
        let gauge = DRIVEN.get_or_create(&[cluster(herd)]).clone();
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Driving {
    fn drop(&mut self) {
        self.0.dec();
    }
}
