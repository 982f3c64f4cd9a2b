//! The registry behind `/metrics`. Each module declares its own metrics, with labels from closed sets.

use std::sync::LazyLock;

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    registry::{Metric, Registry},
};

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| Mutex::new(Registry::with_prefix("podherd")));

pub fn register<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    REGISTRY.lock().register(name, help, metric.clone());
    metric
}

/// For values that are read when scraped.
pub fn register_collector(collector: impl Collector) {
    REGISTRY.lock().register_collector(Box::new(collector));
}

/// Everything, in OpenMetrics text.
pub fn render() -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &REGISTRY.lock()).map(|()| text)
}
