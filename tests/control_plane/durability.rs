//! Verdicts survive a restart, and a data directory that can't be used is left as it is.

use std::{fs, path::PathBuf};

use podherd::api::{
    GetTaskRequest, Task,
    TaskState::{Failed, Killed, Lost, Running, Succeeded},
};
use serde_json::json;
use tempfile::TempDir;
use tonic::Code;

use crate::{
    support::{pods::*, *},
    watch::{finish, start_task},
};

/// A namespace, and the data directory of the podherds that watch it in turn.
struct Site {
    cluster: Cluster,
    namespace: String,
    data: TempDir,
}

impl Site {
    async fn on(cluster: Cluster) -> Self {
        Self { namespace: cluster.new_namespace().await, cluster, data: TempDir::new().unwrap() }
    }

    fn args(&self) -> [&str; 4] {
        ["-n", &self.namespace, "--data-dir", self.data.path().to_str().unwrap()]
    }

    fn file(&self) -> PathBuf {
        self.data.path().join("default.redb")
    }

    async fn start(&self, config: &str) -> (Podherd, Watcher) {
        let server = Podherd::spawn(&self.cluster.kubeconfig, config, &self.args()).await;
        let watcher = Watcher::synced(&server, in_namespace(&self.namespace)).await;
        (server, watcher)
    }

    async fn run_task(&self, name: &str) -> serde_json::Value {
        start_task(&self.cluster, &self.namespace, name).await
    }

    /// Runs a task to its end, deletes its pod, and returns its last version once that is stored.
    async fn run_to_end(&self, watcher: &mut Watcher, name: &str, code: i32) -> Task {
        let pod = self.run_task(name).await;
        finish(&self.cluster, &pod, code).await;
        self.cluster.delete(&pod, None).await;
        let task = watcher.task(name, |task| task.pod_deleted).await;
        // A verdict takes everything before it to the disk.
        let marker = unique("marker");
        finish(&self.cluster, &self.run_task(&marker).await, 0).await;
        watcher.verdict(&marker).await;
        task
    }

    /// Asserts that podherd, on `cluster`, exits with one error, and leaves the file as it was.
    async fn assert_refused(&self, cluster: &Cluster, complaint: &str) {
        let before = fs::read(self.file()).unwrap();
        assert_one_error(&mut Podherd::launch(&cluster.kubeconfig, "", &self.args()), complaint).await;
        assert!(fs::read(self.file()).unwrap() == before, "the file was changed");
    }
}

async fn assert_one_error(server: &mut Podherd, complaint: &str) {
    assert_eq!(server.exit_status().await.code(), Some(1));
    let log = server.log();
    let errors = Vec::from_iter(log.lines().filter(|line| !line.starts_with('{') || line.contains("\"ERROR\"")));
    assert!(matches!(errors[..], [line] if line.contains("default.redb: ") && line.contains(complaint)), "{log}");
}

/// The task as the snapshot had it.
fn shown<'a>(watcher: &'a Watcher, name: &str) -> &'a Task {
    watcher.tasks().find(|task| task.pod_name == name).unwrap_or_else(|| panic!("the snapshot lacks {name}"))
}

#[tokio::test]
async fn pods_that_end_and_go_while_podherd_is_down_get_their_true_verdicts() {
    let site = Site::on(Cluster::shared().await).await;
    let cluster = &site.cluster;
    let (succeeds, evicted) = (site.run_task("succeeds").await, site.run_task("evicted").await);
    site.run_task("runs-on").await;
    // Killed as early as a subscriber can have seen anything.
    site.start("").await.0.kill().await;

    finish(cluster, &succeeds, 0).await;
    let evicted = {
        cluster.evict(&evicted).await;
        let mut stopped = status("Succeeded", &[("worker", exited(0))]);
        stopped["conditions"] = cluster.current(&evicted).await.unwrap()["status"]["conditions"].take();
        cluster.set_status(&evicted, stopped).await
    };
    let unseen = site.run_task("unseen").await;
    finish(cluster, &unseen, 3).await;
    for pod in [&succeeds, &evicted, &unseen] {
        cluster.delete(pod, Some(0)).await;
    }
    let (_server, watcher) = site.start("").await;

    assert_eq!(
        ["succeeds", "evicted", "unseen", "runs-on"].map(|name| outcome(shown(&watcher, name))),
        [(Succeeded, "Completed"), (Killed, "Evicted"), (Failed, "Error"), (Running, "")]
    );
    assert_eq!((shown(&watcher, "evicted").exit_code, shown(&watcher, "unseen").exit_code), (Some(0), Some(3)));
}

#[tokio::test]
async fn where_history_is_gone_shown_verdicts_stand_and_unfinished_tasks_are_lost() {
    let site = Site::on(Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await).await;
    let cluster = &site.cluster;
    let (mut server, mut watcher) = site.start("").await;
    let mut pods = Vec::new();
    for name in ["decided", "vanishes", "evicted", "stays"] {
        pods.push(site.run_task(name).await);
    }
    cluster.evict(&pods[2]).await;
    finish(cluster, &pods[0], 3).await;
    let verdict = watcher.verdict("decided").await;
    server.kill().await;

    finish(cluster, &pods[1], 0).await;
    finish(cluster, &pods[3], 0).await;
    for pod in &pods[..3] {
        cluster.delete(pod, Some(0)).await;
    }
    for command in ["stop-apiserver", "compact", "start-apiserver"] {
        cluster.control(command).await;
    }
    let (mut server, watcher) = site.start("").await;

    assert_eq!(*shown(&watcher, "decided"), Task { pod_deleted: true, ..verdict });
    assert_eq!(
        ["vanishes", "evicted", "stays"].map(|name| outcome(shown(&watcher, name))),
        [(Lost, "PodNotFound"), (Killed, "Evicted"), (Succeeded, "Completed")]
    );
    server.logged(|line| line["message"].as_str().unwrap().starts_with("cannot catch up")).await;

    // Even the recovery after a crash waits until the cluster is known to be the right one.
    server.kill().await;
    site.assert_refused(&Cluster::shared().await, "it belongs to another cluster").await;
}

#[tokio::test]
async fn retention_goes_on_across_restarts() {
    let site = Site::on(Cluster::shared().await).await;
    let get = async |server: &Podherd, task: &Task| {
        let request = GetTaskRequest { uid: task.uid.clone(), ..Default::default() };
        server.client().await.get_task(request).await.map(|found| found.into_inner().task.unwrap())
    };
    let (mut server, mut watcher) = site.start("tasks: {history: 0s}").await;
    let (older, newer) =
        (site.run_to_end(&mut watcher, "older", 0).await, site.run_to_end(&mut watcher, "newer", 3).await);
    server.kill().await;

    let (mut server, _) = site.start("tasks: {max_retained: 1, history: 0s}").await;
    eventually("the older to expire", async || get(&server, &older).await.err()).await;
    assert_eq!(get(&server, &newer).await.unwrap(), newer);
    server.signal("TERM").await;
    assert!(server.exit_status().await.success());

    let (mut server, _) = site.start("tasks: {history: 0s}").await;
    assert_fails(get(&server, &older).await, Code::NotFound, "there is no task");
    assert_eq!(get(&server, &newer).await.unwrap(), newer);
    server.kill().await;

    let (server, _) = site.start("tasks: {retention: 1s, history: 0s}").await;
    eventually("the newer to expire", async || get(&server, &newer).await.err()).await;
}

#[tokio::test]
async fn a_podherd_that_is_newly_confined_catches_up_from_its_watch_on_all_namespaces() {
    let site = Site::on(Cluster::shared().await).await;
    let pod = site.run_task("job").await;
    Podherd::spawn(&site.cluster.kubeconfig, "", &site.args()[2..]).await.ready().await.kill().await;
    finish(&site.cluster, &pod, 0).await;
    site.cluster.delete(&pod, None).await;

    assert_eq!(shown(&site.start("").await.1, "job").state(), Succeeded);
}

#[tokio::test]
async fn a_podherd_that_is_widened_to_all_namespaces_catches_up_from_its_narrow_watch() {
    let site = Site::on(Cluster::shared().await).await;
    let pod = site.run_task("job").await;
    site.start("").await.0.kill().await;
    finish(&site.cluster, &pod, 0).await;
    site.cluster.delete(&pod, None).await;

    let server = Podherd::spawn(&site.cluster.kubeconfig, "", &site.args()[2..]).await;
    assert_eq!(shown(&Watcher::synced(&server, in_namespace(&site.namespace)).await, "job").state(), Succeeded);
}

#[tokio::test]
async fn a_renamed_cluster_keeps_its_verdicts_and_its_history() {
    let site = Site::on(Cluster::shared().await).await;
    let tasks = "tasks: {max_retained: 1, history: 7d}";
    let (mut server, mut watcher) = site.start(tasks).await;
    let past = site.run_to_end(&mut watcher, "past", 0).await;
    let retained = site.run_to_end(&mut watcher, "retained", 3).await;
    server.kill().await;

    let (server, watcher) = site.start(&format!("{tasks}\nclusters: [{{name: east}}]")).await;
    assert_eq!(*shown(&watcher, "retained"), Task { cluster: "east".into(), ..retained });
    assert!(!site.file().exists() && !watcher.tasks().any(|task| task.pod_name == "past"));
    let request = GetTaskRequest { uid: past.uid.clone(), ..Default::default() };
    let found = server.client().await.get_task(request).await.unwrap().into_inner().task;
    assert_eq!(found, Some(Task { cluster: "east".into(), ..past }));
}

/// A limit on file size stands in for a disk on which no room can be made.
#[tokio::test]
async fn on_a_full_disk_podherd_exits_and_shows_no_verdict_that_it_did_not_store() {
    let site = Site::on(Cluster::shared().await).await;
    let (mut server, mut watcher) = site.start("").await;
    let stored = site.run_to_end(&mut watcher, "stored", 0).await;
    let pod = site.run_task("unstored").await;
    watcher.in_state("unstored", Running).await;

    server.logged(|line| line["pod"] == "unstored" && line["state"] == "RUNNING").await;
    // Enough for the log, and for no page of the data file.
    let limit = format!("--fsize={}", server.log_so_far().len() + 2048);
    let limited = tokio::process::Command::new("prlimit").arg(format!("--pid={}", server.pid())).arg(limit).status();
    assert!(limited.await.unwrap().success());
    finish(&site.cluster, &pod, 3).await;
    site.cluster.patch(&pod, json!({"metadata": {"labels": {"later": "change"}}})).await;
    site.cluster.delete(&pod, None).await;

    while within("the stream's end", watcher.next()).await.is_ok() {}
    assert!(!watcher.tasks().any(|task| task.pod_name == "unstored" && task.state().is_terminal()));
    assert_one_error(&mut server, "cannot write to it: ").await;
    let (_server, watcher) = site.start("").await;
    assert_eq!((shown(&watcher, "stored"), outcome(shown(&watcher, "unstored"))), (&stored, (Failed, "Error")));
}

#[tokio::test]
async fn a_file_that_is_in_use_damaged_or_newer_is_refused_and_left_alone() {
    let site = Site::on(Cluster::shared().await).await;
    let cluster = &site.cluster;
    let (mut server, mut watcher) = site.start("").await;
    assert_one_error(&mut Podherd::launch(&cluster.kubeconfig, "", &site.args()), "another process has it open").await;
    let task = site.run_to_end(&mut watcher, "job", 3).await;
    server.kill().await;

    let intact = fs::read(site.file()).unwrap();
    let mut flipped = intact.clone();
    for at in (0..intact.len()).filter(|at| intact[*at..].starts_with(task.message.as_bytes())) {
        flipped[at] ^= 1;
    }
    for damaged in [&b"not a database\n".repeat(1000)[..], &intact[..5000], &[], &flipped] {
        fs::write(site.file(), damaged).unwrap();
        site.assert_refused(cluster, "it is damaged or not podherd's").await;
    }

    fs::write(site.file(), &intact).unwrap();
    let database = redb::Database::open(site.file()).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(redb::TableDefinition::<&str, &str>::new("meta")).unwrap().insert("format", "2").unwrap();
    transaction.commit().unwrap();
    drop(database);
    site.assert_refused(cluster, "it has format version 2, and this podherd reads 1").await;

    fs::write(site.file(), &intact).unwrap();
    assert_eq!(*shown(&site.start("").await.1, "job"), task);
}
