//! `/live`, `/ready` and `/metrics`, and the readiness that gRPC health shares.

use axum::{Router, response::IntoResponse, routing::get};
use http::{StatusCode, header};

use crate::{lifecycle::Lifecycle, metrics, runner::View};

#[derive(Clone)]
pub struct Readiness {
    pub views: Vec<View>,
    pub lifecycle: Lifecycle,
}

impl Readiness {
    /// Ready once a cluster has synced and every other one has synced or failed.
    ///
    /// A later outage does not make it unready: every replica would be, and subscribers are
    /// better served by heartbeats that say so.
    fn check(&self) -> Result<(), String> {
        if self.lifecycle.is_stopping() {
            return Err("shutting down".into());
        }
        let healths: Vec<_> = self.views.iter().map(|view| (view.name(), view.health().borrow().clone())).collect();
        let any_synced = healths.iter().any(|(_, health)| health.is_synced());
        let mut awaited = healths.iter().filter(|(_, health)| !(any_synced && health.is_failing_to_sync()));
        awaited
            .try_for_each(|(name, health)| health.require_synced().map_err(|error| format!("cluster {name}: {error}")))
    }

    pub async fn until_ready(&self) {
        let mut healths: Vec<_> = self.views.iter().map(|view| view.health()).collect();
        while self.check().is_err() {
            let _ = futures::future::select_all(healths.iter_mut().map(|health| Box::pin(health.changed()))).await;
        }
    }
}

pub fn router(readiness: Readiness) -> Router {
    let ready = async move || match readiness.check() {
        Ok(()) => (StatusCode::OK, "ready\n".into()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    };
    let metrics = async || match metrics::render() {
        Ok(text) => ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
            .into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    };
    Router::new().route("/live", get("live\n")).route("/ready", get(ready)).route("/metrics", get(metrics))
}
