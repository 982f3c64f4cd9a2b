//! Start-up time and memory with a million stored verdicts, as a ratio to those with 50,000.
//!
//! `benches/run history` runs it, and docs/performance.md has the figures.

#![allow(clippy::unwrap_used)]

#[path = "../tests/support/mod.rs"]
mod support;

use std::{
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use podherd::{
    api::{GetTaskRequest, Task},
    engine::Row,
    store::{Batch, History, Store},
    task::Snapshot,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{pods::*, *};

const CONFIG: &str = "tasks: {retention: 24h, max_retained: 50000, history: 720h, max_history_bytes: 8000000000}";
const RETAINED: usize = 50_000;
const STORED: usize = 1_000_000;
const ROWS_PER_WRITE: usize = 50_000;
const NAMESPACES: usize = 20;
const REPEATS: usize = 5;
const TARGET: f64 = 1.2;

/// The same verdicts in a data directory and in a database.
struct Stores {
    verdicts: usize,
    directory: TempDir,
    database: Postgres,
}

struct Start {
    seconds: f64,
    peak_mebibytes: f64,
}

#[tokio::main]
async fn main() {
    let cluster = Cluster::shared().await;
    let template = real_verdict(&cluster).await;
    let small = Stores::fill(&cluster, &template, RETAINED).await;
    let large = Stores::fill(&cluster, &template, STORED).await;

    for (back_end, flag) in [("a data directory", "--data-dir"), ("PostgreSQL", "--store")] {
        let (mut of_small, mut of_large) = (Vec::new(), Vec::new());
        for _ in 0..REPEATS {
            of_small.push(small.measure_start(&cluster, flag).await);
            of_large.push(large.measure_start(&cluster, flag).await);
        }
        let print_row = |measure: &str, unit: &str, figure: fn(&Start) -> f64| {
            let (small, large) = (median(&of_small, figure), median(&of_large, figure));
            let ratio = large / small;
            let result = if ratio <= TARGET { "met" } else { "**missed**" };
            println!(
                "| {measure} with a million verdicts in {back_end} | {large:.2} {unit} \
                 | {small:.2} {unit}, 50,000 verdicts | {ratio:.2} | ≤ {TARGET} | {result} |"
            );
        };
        print_row("time to ready", "s", |start| start.seconds);
        print_row("peak memory", "MiB", |start| start.peak_mebibytes);
    }
}

impl Stores {
    /// Writes the files, and has podherd import them into the database.
    async fn fill(cluster: &Cluster, template: &Task, verdicts: usize) -> Self {
        eprintln!("storing {verdicts} verdicts");
        // Not in /tmp, which may be memory.
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        write_files(&directory.path().join("default.redb"), template, verdicts);

        let this = Self { verdicts, directory, database: Postgres::start().await };
        let args = ["--data-dir", &this.address("--data-dir"), "--store", &this.address("--store")];
        let server = Podherd::spawn(&cluster.kubeconfig, CONFIG, &args).await;
        let began = Instant::now();
        while server.http("/ready").await.0 != 200 {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        eprintln!("imported them in {:.0?}, with a peak of {:.0} MiB", began.elapsed(), peak_mebibytes(&server));
        this
    }

    fn address(&self, flag: &str) -> String {
        if flag == "--store" { self.database.url() } else { self.directory.path().to_str().unwrap().into() }
    }

    /// Each start but the first follows a `kill -9`.
    async fn measure_start(&self, cluster: &Cluster, flag: &str) -> Start {
        let began = Instant::now();
        let mut server = Podherd::spawn(&cluster.kubeconfig, CONFIG, &[flag, &self.address(flag)]).await.ready().await;
        let seconds = began.elapsed().as_secs_f64();

        let mut client = server.client().await;
        for number in (0..self.verdicts).step_by(self.verdicts / 1000) {
            client.get_task(GetTaskRequest { uid: uid_of(number), ..Default::default() }).await.unwrap();
        }
        let start = Start { seconds, peak_mebibytes: peak_mebibytes(&server) };
        eprintln!("{flag}, {} verdicts: {seconds:.2} s, {:.1} MiB", self.verdicts, start.peak_mebibytes);
        server.kill().await;
        start
    }
}

/// The task of a pod with ten labels that failed and was deleted.
async fn real_verdict(cluster: &Cluster) -> Task {
    let server = Podherd::start(cluster, "").await;
    let mut watcher = Watcher::synced(&server, in_namespace("default")).await;
    let labels: Value = (0..10).map(|number| (format!("label-{number}"), "x".repeat(24))).collect();
    let pod = merged(task_on("nowhere", "default", "template"), json!({"metadata": {"labels": labels}}));
    let pod = cluster.create(&pod).await;
    cluster.set_status(&pod, status("Failed", &[("worker", exited(3))])).await;
    cluster.delete(&pod, Some(0)).await;
    watcher.task("template", |task| task.pod_deleted).await
}

/// The newest verdicts are retained, and the others are history.
fn write_files(data_file: &Path, template: &Task, verdicts: usize) {
    let now = Timestamp::now();
    let row = |number: usize| -> Row {
        let name = format!("job-{number}");
        let namespace = format!("team-{}", number % NAMESPACES);
        let task = Task { uid: uid_of(number), key: name.clone(), pod_name: name, namespace, ..template.clone() };
        let ended = now - Duration::from_secs(number as u64);
        let evidence = serde_json::from_value(json!({"decided_at": ended, "gone_at": ended})).unwrap();
        (Arc::new(Snapshot::from_task(task)), Some(evidence))
    };

    let tasks = (0..RETAINED).map(row).map(|row| (row.0.uid.clone(), Some(row))).collect();
    Store::open(data_file, None).unwrap().0.write(&Batch { tasks, ..Batch::default() }).unwrap();
    let history = History::open(&History::path_beside(data_file)).unwrap();
    for first in (RETAINED..verdicts).step_by(ROWS_PER_WRITE) {
        history.add(&Vec::from_iter((first..first + ROWS_PER_WRITE).map(row))).unwrap();
    }
}

/// As long and as scattered as a pod's UID.
fn uid_of(number: usize) -> String {
    format!("{:036x}", fastrand::Rng::with_seed(number as u64).u128(..))
}

fn peak_mebibytes(server: &Podherd) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

fn median(starts: &[Start], figure: fn(&Start) -> f64) -> f64 {
    let mut figures = Vec::from_iter(starts.iter().map(figure));
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
