//! Limits and read-only mode.

use podherd::api::*;
use tonic::Code;

use crate::{support::*, watch::start_task};

#[tokio::test]
async fn past_a_limit_the_refusal_names_it() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let config = "limits: {request_bytes: 2000, selector_bytes: 10, list_items: 2, streams_per_caller: 2}";
    let server = Podherd::confined(&cluster, &namespace, config).await;
    let watch = async |request| server.client().await.watch_task_states(request).await;
    let plain = WatchTaskStatesRequest::default;

    assert_fails(
        watch(WatchTaskStatesRequest { keys: vec!["k".repeat(3000)], ..plain() }).await,
        Code::OutOfRange,
        "2000 bytes",
    );
    assert_fails(
        watch(WatchTaskStatesRequest { label_selector: "a".repeat(11), ..plain() }).await,
        Code::InvalidArgument,
        "limits.selector_bytes",
    );
    assert_fails(
        watch(WatchTaskStatesRequest { expected_keys: vec!["k".into(); 3], ..plain() }).await,
        Code::InvalidArgument,
        "limits.list_items",
    );
    let (first, _second) = (watch(plain()).await.unwrap(), watch(plain()).await.unwrap());
    assert_fails(watch(plain()).await, Code::ResourceExhausted, "limits.streams_per_caller");
    drop(first);
    eventually("the closed stream to make room", async || watch(plain()).await.ok()).await;

    let server = Podherd::confined(&cluster, &namespace, "limits: {streams: 1}").await;
    let _only = Watcher::open(&server, plain()).await;
    assert_fails(server.client().await.watch_task_states(plain()).await, Code::ResourceExhausted, "(limits.streams)");
}

#[tokio::test]
async fn changes_are_limited_in_number_and_requests_in_rate() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    start_task(&cluster, &namespace, "job").await;
    let proxy = Proxy::to(cluster.address()).await;
    let kubeconfig = cluster.kubeconfig_with(Some(&proxy.address), None);
    let config = "limits: {concurrent_mutations: 1, api_requests_per_second: 1}";
    let server = Podherd::spawn(kubeconfig.path(), config, &["-n", &namespace]).await.ready().await;
    let client = server.client().await;
    // Every request hangs from here on, so the first call of each race to end is one that was refused.
    proxy.set(Link::Stalled);

    let kill = || {
        Box::pin(async { client.clone().kill_task(KillTaskRequest { key: "job".into(), ..Default::default() }).await })
    };
    assert_fails(
        futures::future::select_all([kill(), kill()]).await.0,
        Code::ResourceExhausted,
        "limits.concurrent_mutations",
    );
    let absent = GetTaskRequest { namespace: namespace.clone(), pod_name: "absent".into(), ..Default::default() };
    let gets = (0..20).map(|_| Box::pin(async { client.clone().get_task(absent.clone()).await }));
    assert_fails(futures::future::select_all(gets).await.0, Code::ResourceExhausted, "limits.api_requests_per_second");
}

#[tokio::test]
async fn a_read_only_podherd_changes_nothing() {
    let cluster = Cluster::shared().await;
    let (namespace, node) = (cluster.new_namespace().await, name(&cluster.new_node().await).to_owned());
    let pod = start_task(&cluster, &namespace, "job").await;
    let server = Podherd::start(&cluster, "read_only: true").await;
    let (mut client, pod_name) = (server.client().await, "job".to_owned());

    let refusals = [
        client.kill_task(KillTaskRequest { uid: uid(&pod).into(), ..Default::default() }).await.map(drop),
        client.shutdown_sidecar(ShutdownSidecarRequest { namespace, pod_name, ..Default::default() }).await.map(drop),
        client.drain_node(DrainNodeRequest { node: node.clone(), ..Default::default() }).await.map(drop),
        client.cancel_drain(CancelDrainRequest { node: node.clone(), ..Default::default() }).await.map(drop),
        client.resume_nodes(ResumeNodesRequest { nodes: vec![node.clone()], ..Default::default() }).await.map(drop),
    ];
    for refusal in refusals {
        assert_fails(refusal, Code::FailedPrecondition, "read-only");
    }
    client.drain_node(DrainNodeRequest { node, dry_run: true, ..Default::default() }).await.unwrap();
}
