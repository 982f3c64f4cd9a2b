//! What one caller or one pod can send within all limits, and what a bystander gets meanwhile.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::body::Body;
use serde_json::Value;
use tonic::{Code, Request, Status, transport::server::TcpConnectInfo};
use tower::ServiceExt;

use crate::{drains::node_with, support::*};

const GREEDY: u8 = 2;
const ALSO_GREEDY: u8 = 3;
const BYSTANDER: u8 = 4;

/// The request, as from the caller at 127.0.0.`host`.
fn from<T>(host: u8, message: T) -> Request<T> {
    let mut request = Request::new(message);
    let remote_addr = Some(SocketAddr::from(([127, 0, 0, host], 40_000)));
    request.extensions_mut().insert(TcpConnectInfo { local_addr: None, remote_addr });
    request
}

#[track_caller]
fn assert_over_limit(refusal: &Status, limit: &str) {
    assert!(refusal.code() == Code::ResourceExhausted && refusal.message().contains(limit), "{refusal:?}");
}

#[tokio::test(start_paused = true)]
async fn a_list_with_a_long_selector_is_right_and_lets_others_run() {
    let labelled = |number: usize| json!({"metadata": {"labels": {"n": number.to_string()}}});
    let server = node_with((0..1500).map(|number| task_pod(&format!("p{number}")).with(labelled(number))));
    let replica = Replica::start(&server).await;
    let repeated = "!a,".repeat(2700);
    let distinct = String::from_iter((0..1400).map(|number| format!("!a{number:x},")));
    for selector in [repeated, distinct] {
        let request = ListTasksRequest { label_selector: selector + "n>1498", ..Default::default() };
        let mut client = replica.client();
        let list = tokio::spawn(async move { client.list_tasks(from(GREEDY, request)).await });
        let mut probes = 0;
        while !list.is_finished() {
            assert_eq!(replica.http("/live").await.0, 200);
            probes += 1;
            tokio::task::yield_now().await;
        }
        assert!(probes >= 5, "the list ran in {probes} pieces");
        assert_eq!(
            Vec::from_iter(list.await.unwrap().unwrap().into_inner().tasks.into_iter().map(|it| it.pod_name)),
            ["p1499"]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn of_40_000_labels_a_bounded_number_are_kept_and_all_that_podherd_reads() {
    let mut labels = Value::from_iter((0..40_000).map(|number| (format!("a{number}"), "x")));
    labels = labels
        .with(json!({"kyuubi-unique-tag": "batch-7", "spark-app-selector": "app", "cluster.x-k8s.io/drain": "skip"}));
    let server = node_with([task_pod("heavy").with(json!({"metadata": {"labels": labels}}))]);
    let replica = Replica::start(&server).await;
    let task = replica.get_task("heavy").await.unwrap().task.unwrap();
    assert_eq!((task.profile.as_str(), task.key.as_str(), task.labels.len()), ("kyuubi", "batch-7", 503));
    let steps = replica.drain(DrainNodeRequest::default()).await.finish().await.unwrap();
    assert!(steps.contains(&(DrainStep::Skipped, "heavy".into())), "{steps:?}");
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_events_on_one_pod_is_bounded_and_does_not_push_out_the_one_that_matters() {
    let server = node_with([]);
    let pod = server.put(task_pod("noisy"));
    server.put(
        event(&pod, "Warning", "Evicted", server.now())
            .with(json!({"message": "The node was low on resource: memory."})),
    );
    for number in 0..1000 {
        let later = server.now() + Duration::from_secs(1);
        server.put(
            event(&pod, "Warning", "BackOff", later).with(json!({"metadata": {"name": format!("noise-{number}")}})),
        );
    }
    let replica = Replica::start(&server).await;
    let events = replica.get_task("noisy").await.unwrap().events;
    assert_eq!((events.len(), events[0].reason.as_str()), (200, "Evicted"));
    pass(2).await;
    server.patch(Kind::Pod, "noisy", succeeded(server.now()));
    pass(30).await;
    assert!(replica.status("noisy").await.starts_with("KILLED"));
}

#[tokio::test(start_paused = true)]
async fn shutdowns_that_never_end_leave_room_for_a_kill_and_a_drain_and_nothing_blocks_a_cancel() {
    let never_starts = json!({
        "spec": {"containers": [{"name": "main"}, {"name": "istio-proxy"}]},
        "status": {"containerStatuses": [
            {"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": crate::api_server::START}}},
            {"name": "istio-proxy", "state": {"waiting": {"reason": "ContainerCreating"}}},
        ]},
    });
    let server = node_with([task_pod("own").with(never_starts), task_pod("other")]);
    let replica = Replica::start(&server).await;
    let flood = async |host| {
        let (mut open, mut refusals) = (Vec::new(), Vec::new());
        for _ in 0..512 {
            let request =
                ShutdownSidecarRequest { namespace: NAMESPACE.into(), pod_name: "own".into(), ..Default::default() };
            match replica.client().shutdown_sidecar(from(host, request)).await {
                Ok(steps) => open.push(steps),
                Err(refusal) => refusals.push(refusal),
            }
        }
        assert_eq!(open.len(), 256);
        assert_over_limit(&refusals[0], "limits.concurrent_mutations_per_caller");
        open
    };
    let _open = flood(GREEDY).await;
    let mut client = replica.client();
    let kill = KillTaskRequest { namespace: NAMESPACE.into(), pod_name: "other".into(), ..Default::default() };
    client.kill_task(from(BYSTANDER, kill.clone())).await.unwrap();
    client.drain_node(from(BYSTANDER, DrainNodeRequest { node: NODE.into(), ..Default::default() })).await.unwrap();

    let _also_open = flood(ALSO_GREEDY).await;
    assert_over_limit(&client.kill_task(from(BYSTANDER, kill)).await.unwrap_err(), "(limits.concurrent_mutations)");
    let cancelled =
        client.cancel_drain(from(GREEDY, CancelDrainRequest { node: NODE.into(), ..Default::default() })).await;
    assert_eq!(cancelled.unwrap().into_inner().drain.unwrap().state(), DrainState::Cancelled);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_lookups_leaves_the_others_their_requests_to_the_api_server() {
    let server = node_with([task_pod("task")]);
    let replica = Replica::start_with(&server, server.link(), "limits: {api_requests_per_second: 20}").await;
    let absent = GetTaskRequest { namespace: NAMESPACE.into(), pod_name: "absent".into(), ..Default::default() };
    let lookup = async |host| replica.client().get_task(from(host, absent.clone())).await.unwrap_err().code();
    let flood = futures::future::join_all((0..200).map(|_| lookup(GREEDY)));
    let (flood, bystander) = tokio::join!(flood, async {
        tokio::time::sleep(Duration::from_millis(1)).await;
        lookup(BYSTANDER).await
    });
    assert!(flood.contains(&Code::ResourceExhausted));
    assert_eq!(bystander, Code::NotFound);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_kills_leaves_room_for_anothers() {
    let server = ApiServer::new();
    for name in (0..100).map(|number| format!("own-{number}")).chain(["other".into()]) {
        server.put(task_pod(&name));
    }
    let replica = Replica::start_with(&server, server.link(), "limits: {api_requests_per_second: 20}").await;
    let kill = async |host, pod_name: String| {
        let request = KillTaskRequest { namespace: NAMESPACE.into(), pod_name, ..Default::default() };
        replica.client().kill_task(from(host, request)).await
    };
    let flood = futures::future::join_all((0..100).map(|number| kill(GREEDY, format!("own-{number}"))));
    let (flood, bystander) = tokio::join!(flood, async {
        tokio::time::sleep(Duration::from_millis(1)).await;
        kill(BYSTANDER, "other".into()).await
    });
    assert_over_limit(flood.iter().find_map(|it| it.as_ref().err()).unwrap(), "limits.api_requests_per_second");
    bystander.unwrap();
}

#[tokio::test(start_paused = true)]
async fn streams_with_many_long_keys_stay_within_their_callers_memory() {
    let server = node_with([task_pod("task")]);
    let replica = Replica::start(&server).await;
    let keys = Vec::from_iter((0..50_000).map(|number| format!("{number:0>150}")));
    let request = WatchTaskStatesRequest { keys, ..Default::default() };
    let watch = async |host| replica.client().watch_task_states(from(host, request.clone())).await;
    let mut open = vec![watch(GREEDY).await.unwrap(), watch(GREEDY).await.unwrap(), watch(GREEDY).await.unwrap()];
    assert_over_limit(&watch(GREEDY).await.unwrap_err(), "limits.call_bytes_per_caller");
    watch(BYSTANDER).await.unwrap();
    open.pop();
    watch(GREEDY).await.unwrap();

    // Decoded, these 4 MB would take twelve times as much.
    let tiny_items = ListTasksRequest { keys: vec![String::new(); 2_000_000], ..Default::default() };
    let refusal = replica.client().list_tasks(from(BYSTANDER, tiny_items)).await.unwrap_err();
    assert_over_limit(&refusal, "limits.call_bytes_per_caller");
}

#[tokio::test(start_paused = true)]
async fn answers_that_are_never_read_count_against_their_callers_memory() {
    let server = node_with((0..100).map(|number| task_pod(&format!("p{number}"))));
    let config = "limits: {request_bytes: 1000, call_bytes_per_caller: 100000}";
    let replica = Replica::start_with(&server, server.link(), config).await;
    let mut unread = Vec::new();
    for _ in 0..10 {
        unread.push(raw_list(&replica, Body::from(vec![0; 5])).await);
    }
    let is_refused =
        |response: &http::Response<_>| response.headers().get("grpc-status").is_some_and(|code| code == "8");
    assert!(!is_refused(&unread[0]) && is_refused(&unread[9]));
    unread.clear();
    assert_eq!(replica.pod_names().await.len(), 100);
}

async fn raw_list(replica: &Replica, body: Body) -> http::Response<tonic::body::Body> {
    let request =
        http::Request::post("/podherd.v1.PodLifecycleService/ListTasks").header("content-type", "application/grpc");
    replica.routes().oneshot(request.body(body).unwrap()).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_request_with_no_token_is_refused_unread() {
    let server = node_with([]);
    let replica = Replica::start_with(&server, server.link(), "auth: {enabled: true}").await;
    let was_read = Arc::new(AtomicBool::new(false));
    let flag = was_read.clone();
    let body = futures::stream::once(async move {
        flag.store(true, Ordering::Relaxed);
        Ok::<_, Status>(vec![0; 8 << 20])
    });
    let response = raw_list(&replica, Body::from_stream(body)).await;
    assert_eq!(Status::from_header_map(response.headers()).unwrap().code(), Code::Unauthenticated);
    assert!(!was_read.load(Ordering::Relaxed));
}
