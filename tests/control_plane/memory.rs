//! Memory under steady churn. It takes minutes, so it runs only when asked: see docs/testing.md.

use std::time::Duration;

use futures::StreamExt;
use podherd::api::watch_task_states_response::Event;
use serde_json::{Value, json};

use crate::support::{pods::*, *};

/// Both limits are reached within the first quarter of the run.
const CONFIG: &str = "{tasks: {max_retained: 300}, limits: {log_bytes: 1048576}}";
const SAMPLES: usize = 12;
/// Each version of a task is over 2 KiB, so keeping even one of each would be four times this.
const MAX_BYTES_PER_POD: usize = 512;
const MAX_RESIDENT_BYTES: usize = 512 << 20;
const MAX_DURATION: Duration = Duration::from_secs(20 * 60);

/// Without the binary's own pages, which the kernel can take back and so hide a leak.
fn resident_bytes(server: &Podherd) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

async fn live_and_go(cluster: &Cluster, namespace: &str, name: String) {
    let labels: Value = (0..32).map(|index| (format!("label-{index}"), format!("{name:x<60}x"))).collect();
    let pod = merged(task_on("nowhere", namespace, &name), json!({"metadata": {"labels": labels}}));
    let pod = cluster.create(&pod).await;
    cluster.set_status(&pod, status("Succeeded", &[("worker", exited(0))])).await;
    cluster.delete(&pod, Some(0)).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn memory_levels_off_beside_a_subscriber_that_never_reads() {
    let pods_per_sample = number_from_env("PODHERD_CHURN_PODS", 6000) / SAMPLES;
    let cluster = Cluster::shared().await;
    let (namespace, data) = (cluster.new_namespace().await, tempfile::tempdir().unwrap());
    let args = ["-n", &namespace, "--data-dir", data.path().to_str().unwrap()];
    let server = Podherd::spawn(&cluster.kubeconfig, CONFIG, &args).await.ready().await;
    let mut sleeper = Watcher::synced(&server, in_namespace(&namespace)).await;

    let (mut samples, deadline) = (Vec::new(), tokio::time::Instant::now() + MAX_DURATION);
    for pods in (1..=SAMPLES).map(|sample| sample * pods_per_sample) {
        let lives = (pods - pods_per_sample..pods).map(|index| live_and_go(&cluster, &namespace, format!("p{index}")));
        let churn = futures::stream::iter(lives).buffer_unordered(8).count();
        tokio::time::timeout_at(deadline, churn).await.expect("the churn should end in time");
        eventually("the verdicts", async || (server.metric("podherd_verdicts").await == pods as f64).then_some(()))
            .await;
        let resident = *samples.push_mut(resident_bytes(&server));
        println!("{pods:>7} pods: {:.1} MiB", resident as f64 / f64::from(1 << 20));
        assert!(resident < MAX_RESIDENT_BYTES);
    }

    let peaks = Vec::from_iter(samples.chunks(SAMPLES / 4).map(|quarter| *quarter.iter().max().unwrap()));
    let bytes_per_pod = peaks[3].saturating_sub(peaks[1]) / (pods_per_sample * SAMPLES / 2);
    println!("growth over the second half: {bytes_per_pod} bytes a pod");
    assert!(bytes_per_pod < MAX_BYTES_PER_POD, "memory keeps growing");
    // So it was connected, and stalled, all along.
    let reset = sleeper.until("a reset", |event| if let Event::Reset(it) = event { Some(it) } else { None }).await;
    assert_eq!(reset.reason, "the subscriber fell too far behind");
}
