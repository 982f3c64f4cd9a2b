//! The metrics of the watched clusters.

use std::{collections::BTreeSet, fmt, sync::LazyLock, time::Duration};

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
use strum::IntoEnumIterator;

use super::View;
use crate::{
    api::{Fault, TaskState},
    metrics,
    model::Text,
    search::GapCause,
    task::{Reason, Rules},
    work::{Kind, Snapshot},
};

const FINAL_STATES: [TaskState; 4] = [TaskState::Succeeded, TaskState::Failed, TaskState::Killed, TaskState::Lost];
const FAULTS: [Fault; 4] = [Fault::User, Fault::Infrastructure, Fault::Unknown, Fault::None];
/// The label for a reason that a pod's status or annotations chose, since there is no end to those.
const OTHER_REASON: &str = "Other";

type Counters<const LABELS: usize> = Family<[(&'static str, String); LABELS], Counter>;

static VERDICTS: LazyLock<Counters<3>> =
    LazyLock::new(|| metrics::register("verdicts", "Verdicts given", Family::default()));
static BY_FAULT: LazyLock<Counters<2>> = LazyLock::new(|| {
    metrics::register("verdicts_by_fault", "Tasks that did not succeed, by whose fault it is", Family::default())
});
static BY_REASON: LazyLock<Counters<2>> =
    LazyLock::new(|| metrics::register("verdicts_by_reason", "Verdicts given, by reason", Family::default()));
static JOB_VERDICTS: LazyLock<Counters<2>> =
    LazyLock::new(|| metrics::register("job_verdicts", "Verdicts given to Jobs", Family::default()));
static COMMITS: LazyLock<Histogram> = LazyLock::new(|| {
    metrics::register(
        "store_commit_seconds",
        "How long a write to the store takes",
        Histogram::new(exponential_buckets(0.0005, 2.0, 14)),
    )
});

pub(super) fn count_verdict(cluster: &str, snapshot: &Snapshot, rules: &Rules) {
    let (cluster, state) = (("cluster", cluster), ("state", snapshot.state.label()));
    if snapshot.kind == Kind::Job {
        return add(&JOB_VERDICTS, [cluster, state], 1);
    }
    add(&VERDICTS, [cluster, ("profile", &snapshot.profile), state], 1);
    let task = snapshot.task_without_labels();
    if task.fault() != Fault::Unspecified {
        add(&BY_FAULT, [cluster, ("fault", task.fault().label())], 1);
    }
    let reason = counted_reasons(rules).find(|reason| *reason == task.reason).unwrap_or(OTHER_REASON);
    add(&BY_REASON, [cluster, ("reason", reason)], 1);
}

/// Creates every series of the verdicts. `increase` sees nothing of the step with which a series appears.
pub(super) fn start_at_zero(cluster: &str, rules: &Rules) {
    let cluster = ("cluster", cluster);
    for state in FINAL_STATES.map(|state| ("state", state.label())) {
        add(&JOB_VERDICTS, [cluster, state], 0);
        for profile in &rules.profiles {
            add(&VERDICTS, [cluster, ("profile", &profile.name), state], 0);
        }
    }
    for fault in FAULTS {
        add(&BY_FAULT, [cluster, ("fault", fault.label())], 0);
    }
    for reason in counted_reasons(rules).chain([OTHER_REASON]) {
        add(&BY_REASON, [cluster, ("reason", reason)], 0);
    }
}

/// podherd's own reasons for a verdict, and those of the fault rules.
fn counted_reasons(rules: &Rules) -> impl Iterator<Item = &str> {
    Reason::of_task_verdicts().chain(rules.reasons_of_fault_rules().map(Reason::as_str))
}

fn add<const N: usize>(counters: &Counters<N>, labels: [(&'static str, &str); N], count: u64) {
    counters.get_or_create(&labels.map(|(name, value)| (name, value.into()))).inc_by(count);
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
        self.gauge(
            encoder,
            "last_gap_end_seconds",
            "When the latest gap of this cause ended, or 0",
            Some("cause"),
            |view| {
                let gaps = view.gaps(Kind::Task, &BTreeSet::new(), Some(i64::MIN..i64::MAX));
                let last_end =
                    |cause| gaps.iter().filter(|gap| gap.cause == cause).map(|gap| gap.time.end / 1000).max();
                let sample = |cause| {
                    (<&str>::from(cause).into(), last_end(cause).and_then(|end| end.try_into().ok()).unwrap_or(0))
                };
                GapCause::iter().map(sample).collect()
            },
        )?;
        self.gauge(encoder, "cached_pods", "Pods in the cache", None, |view| one(view.cache().pods.iter().len()))?;
        self.gauge(encoder, "tasks", "Tasks, retained ones included", Some("state"), |view| {
            view.feed(Kind::Task)
                .count_by_state()
                .into_iter()
                .map(|(state, count)| (state.label().into(), count))
                .collect()
        })?;
        self.gauge(encoder, "stuck_tasks", "Tasks that are stuck", None, |view| {
            one(view.feed(Kind::Task).count_stuck())
        })?;
        self.gauge(encoder, "jobs", "Jobs, retained ones included", Some("state"), |view| {
            view.feed(Kind::Job)
                .count_by_state()
                .into_iter()
                .map(|(state, count)| (state.label().into(), count))
                .collect()
        })?;
        self.gauge(encoder, "stuck_jobs", "Jobs that are stuck", None, |view| one(view.feed(Kind::Job).count_stuck()))?;
        self.gauge(encoder, "job_subscribers", "Open Job watches", None, |view| {
            one(view.feed(Kind::Job).subscriber_count())
        })?;
        self.gauge(encoder, "subscribers", "Open task watches", None, |view| {
            one(view.feed(Kind::Task).subscriber_count())
        })
    }
}

impl fmt::Debug for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(View::name)).finish()
    }
}
