//! The metrics of the watched clusters.

use std::{fmt, sync::LazyLock, time::Duration};

use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{
        MetricType,
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
};

use super::View;
use crate::{metrics, model::Text, task::Snapshot};

static VERDICTS: LazyLock<Family<[(&str, String); 3], Counter>> =
    LazyLock::new(|| metrics::register("verdicts", "Verdicts given", Family::default()));
static COMMITS: LazyLock<Histogram> = LazyLock::new(|| {
    metrics::register(
        "store_commit_seconds",
        "How long a write to the store takes",
        Histogram::new(exponential_buckets(0.0005, 2.0, 14)),
    )
});

pub(super) fn count_verdict(cluster: &str, task: &Snapshot) {
    let labels = [("cluster", cluster), ("profile", &task.profile), ("state", task.state.label())];
    VERDICTS.get_or_create(&labels.map(|(name, value)| (name, value.into()))).inc();
}

pub(super) fn time_commit(took: Duration) {
    COMMITS.observe(took.as_secs_f64());
}

/// Gauges that are read from each cluster when scraped.
pub struct Stats(pub Vec<View>);

/// A gauge's values for one cluster, each with the value of its one other label.
type Samples = Vec<(Text, usize)>;

impl Stats {
    /// Registers the metrics that are not read from a cluster.
    pub fn declare() {
        LazyLock::force(&VERDICTS);
        LazyLock::force(&COMMITS);
    }

    fn gauge(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        name: &str,
        help: &str,
        label: Option<&str>,
        read: impl Fn(&View) -> Samples,
    ) -> fmt::Result {
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for view in &self.0 {
            for (value, sample) in read(view) {
                let labels: Vec<_> =
                    [("cluster", view.name())].into_iter().chain(label.map(|label| (label, &*value))).collect();
                family.encode_family(&labels)?.encode_gauge(&i64::try_from(sample).unwrap_or(i64::MAX))?;
            }
        }
        Ok(())
    }
}

impl Collector for Stats {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let encoder = &mut encoder;
        let one = |sample: usize| vec![(Text::default(), sample)];
        self.gauge(encoder, "synced", "1 once the first lists are complete", None, |view| {
            one(view.health().borrow().is_synced().into())
        })?;
        self.gauge(encoder, "upstream_up", "1 while the watch on this kind works", Some("kind"), |view| {
            view.health().borrow().kinds().into_iter().map(|(kind, is_up)| (kind.into(), is_up.into())).collect()
        })?;
        self.gauge(encoder, "store_up", "0 while the store is down, so that verdicts wait", None, |view| {
            one(view.health().borrow().store_outage().is_none().into())
        })?;
        self.gauge(encoder, "cached_pods", "Pods in the cache", None, |view| one(view.cache().pods.iter().len()))?;
        self.gauge(encoder, "tasks", "Tasks, retained ones included", Some("state"), |view| {
            view.feed().count_by_state().into_iter().map(|(state, count)| (state.label().into(), count)).collect()
        })?;
        self.gauge(encoder, "subscribers", "Open task watches", None, |view| one(view.feed().subscriber_count()))
    }
}

impl fmt::Debug for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(View::name)).finish()
    }
}
