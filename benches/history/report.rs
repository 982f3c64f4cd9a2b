//! How long `podherd report` takes, and what a subscriber feels of it.

use std::time::Instant;

use podherd::api::TaskState;
use serde_json::Value;

use crate::{
    stores::*,
    support::{pods::*, *},
};

const REPORT: [&str; 5] = ["report", "--since", "12h", "--by", "reason,node,label:team"];
const ENDINGS: usize = 200;

impl Stores {
    /// The seconds that the whole command takes, on a podherd that has just started.
    pub async fn measure_reports(&self, server: &Podherd, repeats: usize) -> Vec<f64> {
        let mut times = Vec::new();
        for _ in 0..repeats {
            let began = Instant::now();
            let output = server.cli(&REPORT).await;
            times.push(began.elapsed().as_secs_f64());
            let expected = format!("{} failures among ", self.verdicts / FAILS_ONE_IN);
            assert!(output.stdout.starts_with(expected.as_bytes()), "{output:?}");
        }
        eprintln!("{} verdicts: reports took {times:.3?} s", self.verdicts);
        times
    }
}

/// The milliseconds from the write of each of some pods' success to its verdict, with or without reports in a row.
pub async fn measure_endings(cluster: &Cluster, server: &Podherd, with_reports: bool) -> Vec<f64> {
    let namespace = cluster.new_namespace().await;
    let mut watcher = Watcher::synced(server, in_namespace(&namespace)).await;
    let mut pods: Vec<Value> = Vec::new();
    for number in 0..ENDINGS {
        pods.push(cluster.create(&task_on("nowhere", &namespace, &format!("pod-{number}"))).await);
    }
    let mut times = Vec::new();
    let ending = async {
        for pod in &pods {
            let began = Instant::now();
            cluster.set_status(pod, status("Succeeded", &[("worker", exited(0))])).await;
            watcher.in_state(name(pod), TaskState::Succeeded).await;
            times.push(began.elapsed().as_secs_f64() * 1000.0);
        }
    };
    let reporting = async {
        loop {
            assert!(server.cli(&REPORT).await.status.success());
        }
    };
    tokio::select! {
        () = ending => {}
        () = reporting, if with_reports => {}
    }
    cluster.request("DELETE", &format!("/api/v1/namespaces/{namespace}/pods"), &Value::Null).await;
    watcher.task(name(&pods[ENDINGS - 1]), |task| task.pod_deleted).await;
    times
}
