//! The registry behind `/metrics`. Each module declares its own metrics at start, with labels from closed sets.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::text::{encode_eof, encode_registry},
    registry::{Metric, Registry},
};

/// One registry for each metric or collector, so that a scrape can copy the list and let go of this lock.
/// Collectors take other locks, whose holders may be waiting for this one.
static REGISTRIES: Mutex<Vec<Arc<Registry>>> = Mutex::new(Vec::new());

pub fn register<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    add(|registry| registry.register(name, help, metric.clone()));
    metric
}

/// For values that are read when scraped.
pub fn register_collector(collector: impl Collector) {
    add(|registry| registry.register_collector(Box::new(collector)));
}

fn add(fill: impl FnOnce(&mut Registry)) {
    let mut registry = Registry::with_prefix("podherd");
    fill(&mut registry);
    REGISTRIES.lock().push(Arc::new(registry));
}

/// Everything, in OpenMetrics text.
pub fn render() -> Result<String, std::fmt::Error> {
    let registries = REGISTRIES.lock().clone();
    let mut text = String::new();
    for registry in registries {
        encode_registry(&mut text, &registry)?;
    }
    encode_eof(&mut text)?;
    Ok(text)
}
