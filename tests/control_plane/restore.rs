//! etcd goes back to a snapshot, and podherd follows.

use std::time::Duration;

use podherd::api::TaskState::{Failed, Lost, Running, Succeeded};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    support::*,
    watch::{finish, start_task},
};

/// A break counts as long after three of these timeouts.
const CONFIG: &str = "watch: {upstream_timeout: 2s}";
const LONG_BREAK: Duration = Duration::from_secs(6);
/// How many versions a restore takes back. The control plane by itself writes far fewer during a test.
const VERSIONS_LOST: usize = 300;

/// Three tasks around a snapshot, and a podherd that has seen all of it.
struct Rig {
    cluster: Cluster,
    upstream: Proxy,
    kubeconfig: tempfile::NamedTempFile,
    data: TempDir,
    survivor: Value,
}

impl Rig {
    /// The snapshot has `survivor` and `decided` running. After it, `decided` fails and `undone` starts.
    async fn start(config: &str) -> (Self, Podherd, Watcher) {
        let cluster = Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await;
        let upstream = Proxy::to(cluster.address()).await;
        let kubeconfig = cluster.kubeconfig_with(Some(&upstream.address), None);
        let survivor = start_task(&cluster, "default", "survivor").await;
        let decided = start_task(&cluster, "default", "decided").await;
        let this = Self { cluster, upstream, kubeconfig, data: TempDir::new().unwrap(), survivor };
        let (server, mut watcher) = this.serve(config).await;

        this.cluster.control("snapshot").await;
        this.write_other_objects(VERSIONS_LOST).await;
        start_task(&this.cluster, "default", "undone").await;
        finish(&this.cluster, &decided, 3).await;
        watcher.verdict("decided").await;
        (this, server, watcher)
    }

    async fn serve(&self, config: &str) -> (Podherd, Watcher) {
        let args = ["--data-dir", self.data.path().to_str().unwrap()];
        let server = Podherd::spawn(self.kubeconfig.path(), config, &args).await;
        let watcher = Watcher::synced(&server, in_namespace("default")).await;
        (server, watcher)
    }

    async fn write_other_objects(&self, count: usize) {
        for _ in 0..count {
            let metadata = json!({"namespace": "default", "name": unique("filler")});
            self.cluster.create(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await;
        }
    }

    /// Restores etcd as Kubernetes' documentation says to, and lets `survivor` succeed.
    async fn restore(&self) {
        for command in ["stop-apiserver", "restore", "start-apiserver"] {
            self.cluster.control(command).await;
        }
        finish(&self.cluster, &self.survivor, 0).await;
    }

    async fn assert_followed(&self, watcher: &mut Watcher) {
        assert_eq!(outcome(&watcher.verdict("survivor").await), (Succeeded, "Completed"));
        assert_eq!(outcome(&watcher.verdict("undone").await), (Lost, "PodNotFound"));
        start_task(&self.cluster, "default", "later").await;
        watcher.in_state("later", Running).await;

        // Its pod runs again, and its verdict stands.
        let decided = watcher.tasks().filter(|task| task.pod_name == "decided").last().unwrap();
        assert_eq!(outcome(decided), (Failed, "Error"));
    }
}

fn notices_the_restore(line: &Value) -> bool {
    line["kind"] == "pods" && line["message"].as_str().unwrap().contains("gone backward")
}

#[tokio::test]
async fn a_version_that_went_backward_is_noticed_after_the_break() {
    // With this timeout no break is long, and no watch ends by itself.
    let (rig, mut server, mut watcher) = Rig::start("watch: {upstream_timeout: 5m}").await;
    rig.restore().await;
    rig.assert_followed(&mut watcher).await;
    server.logged(notices_the_restore).await;
}

#[tokio::test]
async fn a_stored_position_in_the_future_is_dropped() {
    let (rig, mut server, _) = Rig::start("").await;
    server.kill().await;
    rig.restore().await;
    let (mut server, mut watcher) = rig.serve("").await;
    rig.assert_followed(&mut watcher).await;
    server.logged(notices_the_restore).await;

    // The store has the lower position now, so the next start replays again.
    server.kill().await;
    let brief = start_task(&rig.cluster, "default", "brief").await;
    finish(&rig.cluster, &brief, 0).await;
    rig.cluster.delete(&brief, Some(0)).await;
    assert_eq!(rig.serve("").await.1.verdict("brief").await.state(), Succeeded);
}

#[tokio::test]
async fn versions_that_have_passed_the_old_position_hide_no_restore() {
    let (rig, server, mut watcher) = Rig::start(CONFIG).await;
    rig.upstream.set(Link::Cut);
    tokio::join!(rig.restore(), tokio::time::sleep(LONG_BREAK));
    rig.write_other_objects(2 * VERSIONS_LOST).await;
    rig.upstream.set(Link::Open);
    rig.assert_followed(&mut watcher).await;
    let lines = json_lines(&server.stop_and_read_log().await);
    assert!(!lines.iter().any(notices_the_restore), "the version should not have looked wrong");
}

/// The API server's own watch cache goes blind too, so each of these changes takes podherd another list.
#[tokio::test]
async fn a_restore_beneath_a_running_api_server_is_noticed() {
    let (rig, mut server, mut watcher) = Rig::start(CONFIG).await;
    rig.cluster.control("restore").await;
    eventually("etcd to be back", async || {
        rig.cluster.try_request("GET", &path(&rig.survivor), &Value::Null).await.ok()
    })
    .await;
    finish(&rig.cluster, &rig.survivor, 0).await;
    rig.assert_followed(&mut watcher).await;
    server.logged(notices_the_restore).await;
}
