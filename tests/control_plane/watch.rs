//! The watch promises.

use podherd::api::{
    TaskState::{Killed, Lost, Running, Scheduled, Succeeded, Terminating},
    WatchTaskStatesRequest,
    watch_task_states_response::Event,
};
use serde_json::{Value, json};
use tonic::Code;

use crate::support::{pods::*, *};

const QUICK: &str = "watch: {heartbeat_interval: 200ms, upstream_timeout: 1s, missing_after: 300ms}";

pub async fn start_task(cluster: &Cluster, namespace: &str, name: &str) -> Value {
    let pod = cluster.create(&task_on("nowhere", namespace, name)).await;
    cluster.set_status(&pod, status("Running", &[("worker", running())])).await
}

pub async fn finish(cluster: &Cluster, pod: &Value, code: i32) {
    cluster.set_status(pod, status(if code == 0 { "Succeeded" } else { "Failed" }, &[("worker", exited(code))])).await;
}

async fn until_heartbeat(watcher: &mut Watcher, live: bool) -> podherd::api::Heartbeat {
    let pick = |event| match event {
        Event::Heartbeat(beat) if beat.live == live => Some(beat),
        _ => None,
    };
    watcher.until("a heartbeat", pick).await
}

#[tokio::test]
async fn a_stream_sends_every_task_then_synced_then_each_change() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let early = start_task(&cluster, &namespace, "early").await;
    cluster.create(&merged(task(&namespace, "web", ""), json!({"spec": {"restartPolicy": "Always"}}))).await;
    let server = Podherd::start(&cluster, "").await;

    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    assert_eq!(Vec::from_iter(watcher.tasks().map(|task| (&*task.uid, task.state()))), [(uid(&early), Running)]);

    let late = start_task(&cluster, &namespace, "late").await;
    finish(&cluster, &late, 0).await;
    watcher.verdict("late").await;
    assert_eq!(Vec::from_iter(watcher.tasks().skip(1).map(|task| task.state())), [Scheduled, Running, Succeeded]);
}

#[tokio::test]
async fn a_task_that_leaves_the_selector_is_removed_and_one_that_enters_is_sent() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, "").await;
    let request = WatchTaskStatesRequest { label_selector: "owner in (a),!done".into(), ..Default::default() };
    let mut watcher = Watcher::synced(&server, request).await;

    let pod = start_task(&cluster, &namespace, "adopted").await;
    cluster.patch(&pod, json!({"metadata": {"labels": {"owner": "a"}}})).await;
    cluster.patch(&pod, json!({"metadata": {"labels": {"owner": "b"}}})).await;

    let removed = watcher.until("removed", |event| if let Event::Removed(it) = event { Some(it) } else { None }).await;
    assert_eq!(removed.uid, uid(&pod));
    assert_eq!(Vec::from_iter(watcher.tasks().map(|task| &*task.labels["owner"])), ["a"]);
}

#[tokio::test]
async fn a_subscriber_that_reconnects_misses_nothing_and_repeats_nothing() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, "").await;
    start_task(&cluster, &namespace, "before").await;
    let mut witness = Watcher::synced(&server, in_namespace(&namespace)).await;
    witness.in_state("before", Running).await;
    let resume_token = Watcher::synced(&server, in_namespace(&namespace)).await.token;
    witness.events.clear();

    let pod = start_task(&cluster, &namespace, "meanwhile").await;
    finish(&cluster, &pod, 3).await;
    cluster.delete(&pod, None).await;
    witness.task("meanwhile", |task| task.pod_deleted).await;

    let request = WatchTaskStatesRequest { resume_token, ..in_namespace(&namespace) };
    let resumed = Watcher::synced(&server, request.clone()).await;
    assert_eq!(Vec::from_iter(resumed.tasks()), Vec::from_iter(witness.tasks()));
    assert!(!resumed.events.iter().any(|event| matches!(event, Event::Reset(_))));

    let other_replica = Podherd::confined(&cluster, &namespace, "").await;
    let moved = Watcher::synced(&other_replica, request).await;
    assert!(
        matches!(&moved.events[..], [Event::Reset(_), Event::Task(task), Event::Synced(_)] if task.pod_name == "before")
    );
}

#[tokio::test]
async fn pods_deleted_past_a_410_still_end_on_the_open_stream() {
    let cluster = Cluster::own(&[]).await;
    let namespace = cluster.new_namespace().await;
    let proxy = Proxy::to(cluster.address()).await;
    let kubeconfig = cluster.kubeconfig_with(Some(&proxy.address), None);
    let mut pods = Vec::new();
    for name in ["vanishes", "reused", "terminating", "survives"] {
        pods.push(start_task(&cluster, &namespace, name).await);
    }
    let mut server = Podherd::spawn(kubeconfig.path(), QUICK, &[]).await.ready().await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    cluster.delete(&pods[2], Some(300)).await;
    watcher.in_state("terminating", Terminating).await;

    proxy.set(Link::Cut);
    assert!(until_heartbeat(&mut watcher, false).await.stale_since.is_some());
    for pod in &pods[..3] {
        cluster.delete(pod, Some(0)).await;
    }
    let successor = start_task(&cluster, &namespace, "reused").await;
    for command in ["stop-apiserver", "compact", "start-apiserver"] {
        cluster.control(command).await;
    }
    assert!(watcher.tasks().all(|task| !task.state().is_terminal()), "nothing is declared from a stale cache");
    proxy.set(Link::Open);

    let lost = watcher.verdict("vanishes").await;
    assert_eq!((outcome(&lost), lost.stop_confirmed), ((Lost, "PodNotFound"), false));
    assert_eq!(watcher.verdict("reused").await.uid, uid(&pods[1]));
    assert_eq!(watcher.task("reused", |task| task.uid == uid(&successor)).await.state(), Running);
    assert_eq!(outcome(&watcher.verdict("terminating").await), (Killed, "Deleted"));
    server.logged(|line| line["kind"] == "pods" && line["message"] == "the watch has expired; listing again").await;
    assert_eq!(until_heartbeat(&mut watcher, true).await.stale_since, None);
    finish(&cluster, &pods[3], 0).await;
    assert_eq!(watcher.verdict("survives").await.state(), Succeeded);
}

#[tokio::test]
async fn a_connection_that_goes_silent_is_noticed_and_replaced() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let proxy = Proxy::to(cluster.address()).await;
    let kubeconfig = cluster.kubeconfig_with(Some(&proxy.address), None);
    let pod = start_task(&cluster, &namespace, "job").await;
    let server = Podherd::spawn(kubeconfig.path(), QUICK, &["-n", &namespace]).await.ready().await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;

    proxy.set(Link::Stalled);
    finish(&cluster, &pod, 0).await;
    cluster.delete(&pod, None).await;
    until_heartbeat(&mut watcher, false).await;
    let unknown = podherd::api::GetTaskRequest { uid: "unknown".into(), ..Default::default() };
    assert_fails(server.client().await.get_task(unknown).await, Code::Unavailable, "watch on pods is down");
    proxy.set(Link::Open);

    assert_eq!(watcher.verdict("job").await.state(), Succeeded);
}

#[tokio::test]
async fn a_hundred_subscribers_cause_no_more_watches_than_one() {
    let cluster = Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await;
    let watches = async || {
        let metrics = cluster.get("/metrics").await.unwrap();
        let is_ours = |line: &&str| {
            line.starts_with("apiserver_longrunning_requests{")
                && line.contains("verb=\"WATCH\"")
                && ["pods", "nodes", "events", "poddisruptionbudgets", "jobs"]
                    .iter()
                    .any(|kind| line.contains(&format!("resource=\"{kind}\"")))
        };
        metrics
            .as_str()
            .unwrap()
            .lines()
            .filter(is_ours)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
            .sum::<u32>()
    };
    let without_podherd = watches().await;
    let server = Podherd::start(&cluster, "watch: {upstream_timeout: 10m}").await;
    let mut watchers = vec![Watcher::synced(&server, in_namespace("default")).await];
    let with_one = eventually("a watch for each kind", async || {
        Some(watches().await).filter(|count| *count >= without_podherd + 5)
    })
    .await;

    for index in 1..100 {
        let request = WatchTaskStatesRequest { label_selector: format!("shard!={index}"), ..Default::default() };
        watchers.push(Watcher::synced(&server, request).await);
    }
    start_task(&cluster, "default", "seen-by-all").await;
    for watcher in &mut watchers {
        watcher.in_state("seen-by-all", Running).await;
    }

    assert_eq!(server.metric("podherd_subscribers").await, 100.0);
    assert_eq!((with_one, watches().await), (without_podherd + 5, without_podherd + 5));
}

#[tokio::test]
async fn only_a_key_with_no_pod_and_no_verdict_is_missing_and_may_still_arrive() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, QUICK).await;
    start_task(&cluster, &namespace, "runs").await;
    let remembered = start_task(&cluster, &namespace, "remembered").await;
    cluster.delete(&remembered, Some(0)).await;

    let expected_keys = ["runs", "remembered", "absent"].map(String::from).into();
    let mut watcher =
        Watcher::open(&server, WatchTaskStatesRequest { expected_keys, ..in_namespace(&namespace) }).await;
    watcher.until("missing", |event| matches!(event, Event::Missing(_)).then_some(())).await;
    start_task(&cluster, &namespace, "absent").await;
    watcher.in_state("absent", Running).await;

    let missing =
        watcher.events.iter().filter_map(|event| if let Event::Missing(it) = event { Some(&*it.key) } else { None });
    assert_eq!(Vec::from_iter(missing), ["absent"]);
}

#[tokio::test]
async fn sigterm_ends_streams_with_unavailable_and_exits() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let mut server = Podherd::confined(&cluster, &namespace, "watch: {heartbeat_interval: 10m}").await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    // One that podherd can't end politely.
    let mut idle = tokio::net::TcpStream::connect(&server.grpc).await.unwrap();
    within("podherd's HTTP/2 settings", tokio::io::AsyncReadExt::read_u8(&mut idle)).await.unwrap();

    server.signal("TERM").await;

    assert_fails(watcher.next().await, Code::Unavailable, "shutting down");
    assert!(server.exit_status().await.success());
}

#[tokio::test]
async fn a_bad_watch_request_says_what_is_wrong() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, "").await;
    let plain = WatchTaskStatesRequest::default;
    for (request, code, complaint) in [
        (
            WatchTaskStatesRequest { label_selector: "a in b".into(), ..plain() },
            Code::InvalidArgument,
            "label_selector: expected '('",
        ),
        (
            WatchTaskStatesRequest { resume_token: "12".into(), ..plain() },
            Code::InvalidArgument,
            "resume_token: this is not a token",
        ),
        (
            WatchTaskStatesRequest { profiles: vec!["airflow".into()], ..plain() },
            Code::InvalidArgument,
            "there are airflow-executor",
        ),
        (
            WatchTaskStatesRequest { cluster: "mars".into(), ..plain() },
            Code::InvalidArgument,
            "there is no cluster \"mars\"",
        ),
        (in_namespace("../nodes"), Code::InvalidArgument, "namespaces: \"../nodes\" is not valid"),
        (in_namespace("kube-system"), Code::FailedPrecondition, "does not watch the namespace kube-system"),
    ] {
        assert_fails(server.client().await.watch_task_states(request).await, code, complaint);
    }
}
