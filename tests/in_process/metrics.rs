//! Scrapes, beside the rest of podherd on another thread.

use std::{fmt, sync::mpsc, thread, time::Duration};

use parking_lot::Mutex;
use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::counter::Counter};

use crate::support::*;

/// At its first scrape it waits for another thread to register a metric, and reports whether that came through.
///
/// podherd's own collector waits like this for the cache's lock, whose holder may be counting its first verdict.
#[derive(Debug)]
struct WaitsForARegistration(Mutex<Option<mpsc::Sender<bool>>>);

impl Collector for WaitsForARegistration {
    fn encode(&self, _: DescriptorEncoder<'_>) -> fmt::Result {
        let Some(report) = self.0.lock().take() else { return Ok(()) };
        let (registered, registration) = mpsc::channel();
        thread::spawn(move || {
            podherd::metrics::register("latecomer", "Registered during a scrape", Counter::<u64>::default());
            let _ = registered.send(());
        });
        report.send(registration.recv_timeout(Duration::from_secs(10)).is_ok()).unwrap();
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_scrape_that_waits_for_a_lock_does_not_block_that_locks_holder() {
    let replica = Replica::start(&ApiServer::new()).await;
    let (report, outcome) = mpsc::channel();
    podherd::metrics::register_collector(WaitsForARegistration(Mutex::new(Some(report))));
    assert_eq!(replica.http("/metrics").await.0, 200);
    assert!(outcome.recv().unwrap(), "the scrape and the registration waited for each other");
    assert!(replica.http("/metrics").await.1.contains("podherd_latecomer_total 0"));
}
