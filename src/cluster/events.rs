//! Kubernetes Events about what podherd does, for `kubectl describe`.

use jiff::Timestamp;
use serde_json::json;

use super::{
    Api,
    api::{collection, create},
};
use crate::model::{Event, Meta, shorten};

pub(super) const PER_SECOND: u32 = 25;

/// What an Event is about.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Pod(&'a Meta),
    Node(&'a Meta),
}

#[derive(Clone, Copy, serde::Serialize)]
pub enum Severity {
    Normal,
    Warning,
}

impl Api {
    /// Records an Event in the background. One that fails, or is over the rate limit, is dropped.
    pub fn record_event(&self, subject: Subject<'_>, severity: Severity, reason: &'static str, message: &str) {
        let (kind, meta, namespace) = match subject {
            Subject::Pod(meta) => ("Pod", meta, meta.namespace.as_str()),
            Subject::Node(meta) => ("Node", meta, "default"),
        };
        let now = Timestamp::now();
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            // The subject's own name may leave no room for a suffix.
            "metadata": {"name": format!("podherd.{:x}.{:08x}", now.as_nanosecond(), fastrand::u32(..))},
            "involvedObject": {
                "apiVersion": "v1", "kind": kind, "namespace": meta.namespace, "name": meta.name, "uid": meta.uid,
            },
            "type": severity,
            "reason": reason,
            "message": shorten(message, 1000),
            "source": {"component": "podherd"},
            "reportingComponent": "podherd",
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let request = create(&collection::<Event>(namespace), &event);
        let mut api = self.clone();
        api.rate = api.event_rate.clone();
        tokio::spawn(async move {
            if let Err(error) = api.execute(request).await {
                tracing::debug!(reason, error = error.to_string(), "cannot record an Event");
            }
        });
    }
}
