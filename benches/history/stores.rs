//! The same made-up verdicts in a data directory and in a database.

use std::{
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use podherd::{
    api::{self, Fault, Node, Task, TaskState},
    engine::{Batch, Evidence, Row},
    store::{DataFile, HistoryFile},
    work::Snapshot,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{pods::*, *};

pub const CONFIG: &str = "tasks: {retention: 24h, max_retained: 50000, history: 720h, max_history_bytes: 8000000000}";
pub const RETAINED: usize = 50_000;
/// One task in this many fails.
pub const FAILS_ONE_IN: usize = 10;
const ROWS_PER_WRITE: usize = 50_000;
const NAMESPACES: usize = 20;
const NODES: usize = 200;
const TEAMS: usize = 30;
/// A million tasks then end within 11 hours.
const BETWEEN_ENDS: Duration = Duration::from_millis(39);

pub struct Stores {
    pub verdicts: usize,
    directory: TempDir,
    database: Postgres,
}

impl Stores {
    /// Writes the files, and has podherd import them into the database.
    pub async fn fill(cluster: &Cluster, template: &Task, verdicts: usize) -> Self {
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
        // The first pruning folds the counts that the import has left.
        while this.database.sql("SELECT count(*) FROM podherd_counts WHERE NOT is_folded").await != "0" {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        // As autovacuum would have done by the time that a database has this many rows.
        this.database.sql("VACUUM ANALYZE").await;
        this
    }

    /// Has the kernel forget a data directory's files, as on a new node. A database outlives podherd, and so does its cache.
    pub fn evict_files(&self, flag: &str) {
        for entry in fs::read_dir(self.directory.path()).unwrap().filter(|_| flag == "--data-dir") {
            let file = fs::File::open(entry.unwrap().path()).unwrap();
            file.sync_all().unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
    }

    pub fn address(&self, flag: &str) -> String {
        if flag == "--store" { self.database.url() } else { self.directory.path().to_str().unwrap().into() }
    }
}

/// The task of a pod with ten labels that failed and was deleted.
pub async fn real_verdict(cluster: &Cluster) -> Task {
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
        let ended = now - BETWEEN_ENDS * number as u32;
        let task = vary(template.clone(), number, ended);
        let evidence =
            Box::new(Evidence::Task(serde_json::from_value(json!({"decided_at": ended, "gone_at": ended})).unwrap()));
        (Arc::new(Snapshot::from_task(task)), Some(evidence))
    };

    let tasks = (0..RETAINED).map(row).map(|row| (row.0.uid.clone(), Some(row))).collect();
    DataFile::open(data_file, None).unwrap().0.write(&Batch { changed: tasks, ..Batch::default() }).unwrap();
    let history = HistoryFile::open(&HistoryFile::path_beside(data_file)).unwrap();
    for first in (RETAINED..verdicts).step_by(ROWS_PER_WRITE) {
        history.add(&Vec::from_iter((first..first + ROWS_PER_WRITE).map(row))).unwrap();
    }
    // As a podherd does each minute while the history grows.
    while history.pack_some().unwrap() {}
}

fn vary(mut task: Task, number: usize, ended: Timestamp) -> Task {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let failures = [
        (TaskState::Failed, "Error", Fault::User),
        (TaskState::Failed, "OOMKilled", Fault::User),
        (TaskState::Killed, "Evicted", Fault::Infrastructure),
        (TaskState::Killed, "Preempted", Fault::Infrastructure),
        (TaskState::Killed, "Deleted", Fault::Unknown),
    ];
    let success = (TaskState::Succeeded, "Completed", Fault::Unspecified);
    let (state, reason, fault) =
        if number.is_multiple_of(FAILS_ONE_IN) { random.choice(failures).unwrap() } else { success };
    for step in &mut task.history {
        step.time = Some(api::timestamp(ended - Duration::from_secs(60)));
    }
    *task.history.last_mut().unwrap() =
        api::Transition { state: state.into(), time: Some(api::timestamp(ended)), ..Default::default() };
    task.labels.insert("team".into(), format!("team-{}", random.usize(..TEAMS)));
    Task {
        uid: uid_of(number),
        key: format!("job-{number}"),
        pod_name: format!("job-{number}"),
        namespace: format!("namespace-{}", random.usize(..NAMESPACES)),
        node: Some(Node { name: format!("node-{}", random.usize(..NODES)), ..Node::default() }),
        state: state.into(),
        reason: reason.into(),
        fault: fault.into(),
        ..task
    }
}

/// As long and as scattered as a pod's UID.
pub fn uid_of(number: usize) -> String {
    format!("{:036x}", fastrand::Rng::with_seed(number as u64).u128(..))
}

pub fn peak_mebibytes(server: &Podherd) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}
