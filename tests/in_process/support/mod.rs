//! What the tests import.

mod objects;
mod replica;
mod streams;

use std::time::Duration;

pub use podherd::api::*;
pub use serde_json::json;
pub use tempfile::TempDir;

pub use self::{objects::*, replica::Replica, streams::Progress};
pub use crate::api_server::{ApiServer, Fault, Kind, Link, Verb};

/// How much simulated time a wait may take before its test fails.
const PATIENCE: Duration = Duration::from_secs(600);

/// Lets simulated time pass.
pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

/// Waits for `work`, and fails the test if it takes too long.
pub async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("waited {PATIENCE:?} for {what}"))
}

/// Waits until `check` holds, trying it every 100 ms.
pub async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !check().await {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    in_time(what, polling).await;
}
