//! The gauges of the drains and rolls under way, which are read when scraped. Every replica has them all.

use std::{collections::BTreeMap, fmt, sync::Arc};

use jiff::Timestamp;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};

use super::{Drains, NodeState, Step, StepKind, supervisor};
use crate::model::time;

pub struct Gauges(pub Vec<Arc<Drains>>);

/// One gauge's values, by their labels.
#[derive(Default)]
struct Samples(BTreeMap<Vec<(&'static str, String)>, i64>);

#[derive(Default)]
struct AllSamples {
    drain_age: Samples,
    drain_holds: Samples,
    roll_age: Samples,
    roll_nodes: Samples,
    roll_holds: Samples,
}

impl Samples {
    fn add(&mut self, labels: &[(&'static str, &str)], value: impl TryInto<i64>) {
        let labels = labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
        *self.0.entry(labels).or_default() += value.try_into().unwrap_or_default();
    }

    fn encode(&self, encoder: &mut DescriptorEncoder<'_>, name: &str, help: &str) -> fmt::Result {
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        self.0.iter().try_for_each(|(labels, value)| family.encode_family(labels)?.encode_gauge(value))
    }
}

/// The reason of a wait. A word from a node's annotation is not passed on, since anything can be written there.
fn wait_reason(step: &Step) -> Option<&str> {
    match &step.kind {
        StepKind::Waiting { reason: super::WaitReason::Other(_), .. } => Some("Other"),
        StepKind::Waiting { reason, .. } => Some(reason.as_str()),
        _ => None,
    }
}

impl AllSamples {
    fn add_cluster(&mut self, drains: &Drains) {
        let cluster = ("cluster", drains.cluster());
        let age = |started: Timestamp| time::between(started, drains.view.now()).as_secs();
        let names = Vec::from_iter(drains.queue.borrow().nodes().cloned());
        for (key, record) in names.iter().filter_map(|name| supervisor::draining(drains, name)) {
            let node = ("node", key.node.as_str());
            self.drain_age.add(&[cluster, node], age(record.started));
            for reason in drains.logs.summary(&key).iter().filter_map(wait_reason) {
                self.drain_holds.add(&[cluster, node, ("reason", reason)], 1);
            }
        }
        let rolls = drains.cached_rolls();
        let statuses = rolls.values().filter_map(|members| drains.describe_roll(members));
        for status in statuses.filter(|status| status.outcome.is_none()) {
            let roll = ("roll", status.id.as_str());
            self.roll_age.add(&[cluster, roll], age(status.started));
            // Deleted nodes are done.
            self.roll_nodes.add(&[cluster, roll, ("state", "done")], status.size.saturating_sub(status.nodes.len()));
            for state in NodeState::ALL {
                let count = status.nodes.iter().filter(|node| node.state == state).count();
                self.roll_nodes.add(&[cluster, roll, ("state", state.as_str())], count);
            }
            for reason in status.waits.iter().filter_map(|wait| wait_reason(&wait.step)) {
                self.roll_holds.add(&[cluster, roll, ("reason", reason)], 1);
            }
        }
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut samples = AllSamples::default();
        for drains in self.0.iter().filter(|drains| drains.is_enabled()) {
            samples.add_cluster(drains);
        }
        samples.drain_age.encode(&mut encoder, "drain_age_seconds", "How long each unfinished drain has lasted")?;
        samples.drain_holds.encode(&mut encoder, "drain_holds", "The waits that hold each drain")?;
        samples.roll_age.encode(&mut encoder, "roll_age_seconds", "How long each unfinished roll has lasted")?;
        samples.roll_nodes.encode(&mut encoder, "roll_nodes", "The nodes of each roll, by how far they have come")?;
        samples.roll_holds.encode(&mut encoder, "roll_holds", "The waits that hold each roll, besides its drains")
    }
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|drains| drains.cluster())).finish()
    }
}
