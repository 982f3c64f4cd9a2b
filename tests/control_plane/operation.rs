//! Starting up, health, and several clusters.

use podherd::api::{TaskState::Running, watch_task_states_response::Event, *};
use serde_json::json;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::{
    support::*,
    watch::{finish, start_task},
};

async fn grpc_health(server: &Podherd) -> ServingStatus {
    HealthClient::new(server.channel().await).check(HealthCheckRequest::default()).await.unwrap().into_inner().status()
}

#[tokio::test]
async fn podherd_is_healthy_only_once_it_has_synced_and_says_once_what_it_can_not_reach() {
    let cluster = Cluster::shared().await;
    let proxy = Proxy::to(cluster.address()).await;
    proxy.set(Link::Cut);
    let kubeconfig = cluster.kubeconfig_with(Some(&proxy.address), None);
    let mut server = Podherd::spawn(kubeconfig.path(), "", &["-n", "default"]).await;
    let complaint = server.logged(|line| line["level"] == "ERROR").await;
    assert!(
        complaint["error"]
            .as_str()
            .unwrap()
            .starts_with(&format!("cannot reach the API server at https://{}", proxy.address))
    );

    let mut watcher = Watcher::open(&server, in_namespace("default")).await;
    assert!(matches!(watcher.next().await.unwrap(), Event::Heartbeat(beat) if !beat.live));
    assert_eq!(
        (server.http("/live").await.0, server.http("/ready").await.0, grpc_health(&server).await),
        (200, 503, ServingStatus::NotServing)
    );
    assert_fails(
        server.client().await.list_tasks(ListTasksRequest::default()).await,
        Code::Unavailable,
        "has not synced",
    );

    proxy.set(Link::Open);
    watcher.until_synced().await;
    eventually("gRPC health", async || (grpc_health(&server).await == ServingStatus::Serving).then_some(())).await;
    assert_eq!((server.http("/ready").await.0, server.metric("podherd_synced").await), (200, 1.0));
    let lines = json_lines(&server.stop_and_read_log().await);
    assert_eq!(lines.iter().filter(|line| line["level"] == "ERROR").count(), 1);
}

#[tokio::test]
async fn a_missing_permission_is_named() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let rules = json!([{"apiGroups": [""], "resources": ["events"], "verbs": ["list", "watch"]}]);
    let kubeconfig = cluster.kubeconfig_with(None, Some(&cluster.token_with(&namespace, false, rules).await));
    let mut server = Podherd::spawn(kubeconfig.path(), "", &["-n", &namespace]).await;

    let wanted = "cannot list resource \"pods\"";
    server.logged(|line| line["level"] == "ERROR" && line["error"].as_str().unwrap().contains(wanted)).await;
    assert!(server.http("/ready").await.1.contains(wanted));
}

#[tokio::test]
async fn no_kubeconfig_is_one_clear_line() {
    let home = tempfile::tempdir().unwrap();
    let serve = async |args: &[&str]| {
        let mut command = tokio::process::Command::new(BINARY);
        let output = command
            .args(["serve", "--listen", "127.0.0.1:0"])
            .args(args)
            .env_clear()
            .env("HOME", home.path())
            .output()
            .await
            .unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && stderr.lines().count() == 1, "{stderr}");
        stderr
    };
    assert!(serve(&[]).await.starts_with("podherd: no kubeconfig and not in a cluster"));
    assert!(serve(&["--kubeconfig", "absent.yaml"]).await.contains("absent.yaml"));
    let kubeconfig = Cluster::shared().await.kubeconfig;
    assert!(serve(&["--kubeconfig", kubeconfig.to_str().unwrap(), "--context", "mars"]).await.contains("mars"));
}

#[tokio::test]
async fn a_cluster_that_is_down_does_not_hold_up_another() {
    let (east, west) = (Cluster::shared().await, Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await);
    let namespace = east.new_namespace().await;
    start_task(&west, "default", "in-west").await;
    west.control("stop-apiserver").await;
    let config = json!({"clusters": [{"name": "west", "kubeconfig": west.kubeconfig}, {"name": "east", "namespaces": [namespace]}]});
    let server = Podherd::start(&east, &config.to_string()).await;

    let mut in_east =
        Watcher::synced(&server, WatchTaskStatesRequest { cluster: "east".into(), ..Default::default() }).await;
    let mut in_default = Watcher::open(&server, WatchTaskStatesRequest::default()).await;
    start_task(&east, &namespace, "in-east").await;
    assert_eq!(in_east.in_state("in-east", Running).await.cluster, "east");
    let info = server.client().await.get_server_info(GetServerInfoRequest::default()).await.unwrap().into_inner();
    let summary = info
        .clusters
        .iter()
        .map(|cluster| (&*cluster.name, cluster.is_default, cluster.live, cluster.problems.is_empty()));
    assert_eq!(Vec::from_iter(summary), [("west", true, false, false), ("east", false, true, true)]);

    west.control("start-apiserver").await;
    in_default.until_synced().await;
    assert_eq!(Vec::from_iter(in_default.tasks().map(|task| (&*task.cluster, &*task.pod_name))), [("west", "in-west")]);
}

#[tokio::test]
async fn the_default_data_directory_keeps_verdicts_and_says_what_to_do_where_it_cannot() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let home = tempfile::tempdir().unwrap();
    let launch =
        |home: &std::path::Path| Podherd::launch_at_home(&cluster.kubeconfig, "", &["-n", &namespace], Some(home));

    let mut first = launch(home.path()).listening().await.ready().await;
    let mut watcher = Watcher::synced(&first, in_namespace(&namespace)).await;
    let pod = start_task(&cluster, &namespace, "kept").await;
    finish(&cluster, &pod, 0).await;
    let uid = watcher.verdict("kept").await.uid;
    cluster.delete(&pod, Some(0)).await;

    std::fs::write(home.path().join("file"), "").unwrap();
    for (home, problem) in [(home.path(), "another process has it open"), (&home.path().join("file"), "cannot create")]
    {
        let mut refused = launch(home);
        assert_eq!(refused.exit_status().await.code(), Some(1));
        assert!(refused.log().contains(problem) && refused.log().contains("--no-store"), "{}", refused.log());
    }
    first.kill().await;

    let second = launch(home.path()).listening().await.ready().await;
    let found = second.client().await.get_task(podherd::api::GetTaskRequest { uid, ..Default::default() }).await;
    assert_eq!(found.unwrap().into_inner().task.unwrap().state(), podherd::api::TaskState::Succeeded);
}
