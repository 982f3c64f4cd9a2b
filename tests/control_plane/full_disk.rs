//! A data directory on a small file system that really fills.

use std::{fs, path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use podherd::{
    api::{GetTaskRequest, Task, TaskState},
    engine::{Batch, Evidence},
    search::Claim,
    store::{self, DataFile, DataPath, HistoryLimits, Place, Scope, StoreSettings},
    work::{Kind, Retention, Snapshot},
};
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use crate::support::{pods::*, *};

/// As many labels as make 650 KiB.
const HUGE: usize = 9500;

/// A tmpfs. It is mounted in a namespace of its own, which takes no root and goes with its process.
struct SmallDisk {
    path: PathBuf,
    _holder: Child,
    _mount_point: TempDir,
}

impl SmallDisk {
    async fn new(mebibytes: u32) -> Self {
        let mount_point = TempDir::new().unwrap();
        let mut holder = Command::new("unshare")
            .args([
                "--map-root-user",
                "--mount",
                "sh",
                "-c",
                r#"mount -t tmpfs -o "$0" tmpfs "$1" && echo && exec cat"#,
            ])
            .arg(format!("size={mebibytes}m"))
            .arg(mount_point.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        holder.stdout.as_mut().unwrap().read_u8().await.expect("this test needs user namespaces");
        let path = format!("/proc/{}/root{}", holder.id().unwrap(), mount_point.path().display()).into();
        Self { path, _holder: holder, _mount_point: mount_point }
    }

    async fn serve(&self, cluster: &Cluster, namespaces: [&str; 2], config: &str) -> (Podherd, Watcher) {
        let args = ["--data-dir", self.path.to_str().unwrap(), "-n", namespaces[0], "-n", namespaces[1]];
        let server = Podherd::spawn(&cluster.kubeconfig, config, &args).await;
        let watcher = Watcher::synced(&server, Default::default()).await;
        (server, watcher)
    }

    /// Stores ended tasks until the disk refuses one, as the first release did. Returns how many it took.
    fn fill_with_tasks(&self, namespace: &str, label_count: usize) -> usize {
        let (store, _) = DataFile::open(&self.path.join("default.redb"), None).unwrap();
        let is_stored = |number: &usize| {
            let task = Task {
                uid: number.to_string(),
                namespace: namespace.into(),
                state: TaskState::Failed.into(),
                pod_deleted: true,
                labels: labels(label_count).collect(),
                ..Task::default()
            };
            let evidence =
                Box::new(Evidence::Task(serde_json::from_value(json!({"gone_at": jiff::Timestamp::now()})).unwrap()));
            let row = (Arc::new(Snapshot::from_task(task)), Some(evidence));
            store.write(&Batch { changed: [(row.0.uid.clone(), Some(row))].into(), ..Batch::default() }).is_ok()
        };
        (0..).take_while(is_stored).count()
    }
}

fn labels(count: usize) -> impl Iterator<Item = (String, String)> {
    (0..count).map(|number| (format!("l{number}"), "x".repeat(60)))
}

async fn end_a_task(cluster: &Cluster, watcher: &mut Watcher, namespace: &str, label_count: usize) -> String {
    let name = unique("job");
    let labels = serde_json::Map::from_iter(labels(label_count).map(|(key, value)| (key, value.into())));
    let pod = merged(task_on("nowhere", namespace, &name), json!({"metadata": {"labels": labels}}));
    cluster.delete(&cluster.create(&pod).await, Some(0)).await;
    let task = watcher.verdict(&name).await;
    watcher.events.clear();
    task.uid
}

async fn has(server: &Podherd, uid: &str) -> bool {
    server.client().await.get_task(GetTaskRequest { uid: uid.into(), ..Default::default() }).await.is_ok()
}

#[tokio::test]
async fn pods_with_large_labels_fill_the_disk_at_their_own_namespaces_cost() {
    let cluster = Cluster::shared().await;
    let (quiet, loud) = (cluster.new_namespace().await, cluster.new_namespace().await);
    let disk = SmallDisk::new(6).await;
    let (mut server, mut watcher) = disk.serve(&cluster, [&quiet, &loud], "").await;
    let of_quiet = end_a_task(&cluster, &mut watcher, &quiet, 1).await;

    // The first size is stored without its labels. The second is stored whole, so older tasks have to go.
    let mut of_loud = Vec::new();
    for (count, label_count) in [(8, HUGE), (400, 200)] {
        for _ in 0..count {
            of_loud.push(end_a_task(&cluster, &mut watcher, &loud, label_count).await);
        }
    }
    server.until_logged("stored without them").await;
    server.until_logged("are dropped").await;
    server.kill().await;

    let (server, _) = disk.serve(&cluster, [&quiet, &loud], "").await;
    assert!(has(&server, &of_quiet).await && has(&server, &of_loud[400]).await && !has(&server, &of_loud[0]).await);
}

#[tokio::test]
async fn podherd_starts_on_a_disk_that_its_data_file_has_filled() {
    let cluster = Cluster::shared().await;
    let (quiet, loud) = (cluster.new_namespace().await, cluster.new_namespace().await);
    let short = "tasks: {retention: 1s}";
    for (mebibytes, label_count, config) in
        [(16, HUGE, ""), (13, HUGE, short), (3, 200, ""), (2, 20, ""), (1, 3, short)]
    {
        let disk = SmallDisk::new(mebibytes).await;
        let stored = disk.fill_with_tasks(&loud, label_count);
        println!("{stored} tasks with {label_count} labels on {mebibytes} MiB, with {config:?}");
        let (mut server, mut watcher) = disk.serve(&cluster, [&quiet, &loud], config).await;
        let mut newest = String::new();
        for _ in 0..5 {
            newest = end_a_task(&cluster, &mut watcher, &quiet, 200).await;
        }
        server.kill().await;

        let (server, _) = disk.serve(&cluster, [&quiet, &loud], config).await;
        assert!(config == short || has(&server, &newest).await && has(&server, &(stored - 1).to_string()).await);
    }
}

#[tokio::test]
async fn podherd_goes_on_when_another_file_fills_the_disk() {
    let cluster = Cluster::shared().await;
    let (quiet, loud) = (cluster.new_namespace().await, cluster.new_namespace().await);
    let disk = SmallDisk::new(8).await;
    let (server, mut watcher) = disk.serve(&cluster, [&quiet, &loud], "").await;
    for _ in 0..10 {
        end_a_task(&cluster, &mut watcher, &loud, 200).await;
    }
    assert!(fs::write(disk.path.join("other"), vec![1; 8 << 20]).is_err());
    for _ in 0..30 {
        end_a_task(&cluster, &mut watcher, &loud, 200).await;
    }
    server.until_logged("making room").await;
}

#[tokio::test]
async fn the_history_leaves_much_of_its_disk_free_and_keeps_the_newest() {
    let disk = SmallDisk::new(16).await;
    let age = Duration::from_secs(3600);
    let settings = StoreSettings {
        place: Place::Directory(DataPath { path: disk.path.join("default.redb"), in_use: Vec::new() }),
        retention: Retention { age, max_count: 1, max_bytes: 1 },
        history: HistoryLimits { age, max_bytes: u64::MAX },
    };
    let scope = Scope { cluster: "default".into(), identity: None, namespaces: Vec::new() };
    let (store, _) = store::open(&settings, &scope, jiff::Timestamp::now()).await.unwrap();
    let row = |number: usize| {
        let uid = format!("{number:05}");
        let task = Task { uid, state: TaskState::Failed.into(), labels: labels(25).collect(), ..Task::default() };
        (Arc::new(Snapshot::from_task(task)), None)
    };

    for first in (0..6000).step_by(40) {
        let expired = (first..first + 40).map(row).collect();
        store.write(Batch { expired, ..Batch::default() }.into()).await.unwrap();
        let space = rustix::fs::statvfs(&disk.path).unwrap();
        assert!(space.f_bavail * space.f_frsize > 3 << 20, "after {first} tasks");
    }

    assert!(store.find_in_history(Kind::Task, "05500").await.unwrap().is_some());
    assert!(store.coverage().await.unwrap().iter().any(|(key, _)| key.claim == Claim::Dropped));
}
