//! When sidecars are asked to quit. The scripted API server refuses every port-forward, so the tests write the exits.

use serde_json::Value;
use tonic::Streaming;

use crate::{drains::node_with, support::*};

const UPLOADER: &str = "flyte-copilot-uploader";
const GCSFUSE: &str = "gke-gcsfuse-sidecar";
/// Goes on asking until the test has played the kubelet.
const TIRELESS: &str = "sidecars: {tries: 10000}";
/// Gives up at once, with a `SidecarShutdownFailed` Event that shows the attempt.
const AUTOMATIC: &str = "sidecars: {tries: 1, auto: {enabled: true}}";

fn running() -> Value {
    json!({"running": {"startedAt": crate::api_server::START}})
}

fn ended() -> Value {
    json!({"terminated": {"exitCode": 0, "finishedAt": crate::api_server::START}})
}

/// A patch: `main` has exited 0, and the sidecar is in this state.
fn beside_main(sidecar: &str, state: Value) -> Value {
    json!({
        "spec": {"containers": [{"name": "main"}, {"name": sidecar}]},
        "status": {"containerStatuses": [{"name": "main", "state": ended()}, {"name": sidecar, "state": state}]},
    })
}

/// A patch: the native uploader is in this state.
fn uploader(state: Value) -> Value {
    json!({
        "spec": {"initContainers": [{"name": UPLOADER, "restartPolicy": "Always"}]},
        "status": {"initContainerStatuses": [{"name": UPLOADER, "state": state}]},
    })
}

/// A Flyte task whose work has ended. The kubelet lets its uploader finish only after `envoy`.
fn uploading_pod() -> Value {
    let flyte = json!({"metadata": {"labels": {"flyte.org/managed": "true"}}});
    task_pod("task").with(flyte).with(uploader(running())).with(beside_main("envoy", running()))
}

fn finish_upload(server: &ApiServer) {
    server.patch(Kind::Pod, "task", uploader(ended()).with(json!({"status": {"phase": "Succeeded"}})));
}

async fn shut_down(replica: &Replica) -> Streaming<ShutdownSidecarResponse> {
    let request = ShutdownSidecarRequest { namespace: NAMESPACE.into(), pod_name: "task".into(), ..Default::default() };
    replica.client().shutdown_sidecar(request).await.unwrap().into_inner()
}

/// Reads up to the first step of this kind. Returns each step with its container.
async fn read_until(steps: &mut Streaming<ShutdownSidecarResponse>, last: SidecarStep) -> Vec<(SidecarStep, String)> {
    let mut read = Vec::new();
    while read.last().is_none_or(|(kind, _)| *kind != last) {
        let step = in_time("a step", steps.message()).await.unwrap().expect("the shutdown goes on");
        read.push((step.step(), step.container));
    }
    read
}

/// The messages of automatic mode's warnings.
fn warnings(server: &ApiServer) -> Vec<String> {
    let events = server.all(Kind::Event).into_iter().filter(|event| event["reason"] == "SidecarShutdownFailed");
    events.map(|event| event["message"].to_string()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_is_stopped_before_the_verdict_where_a_native_helper_waits_for_it() {
    let server = node_with([uploading_pod()]);
    let replica = Replica::start_with(&server, server.link(), TIRELESS).await;
    let mut steps = shut_down(&replica).await;
    let expected =
        [(SidecarStep::Skipped, UPLOADER), (SidecarStep::Planned, "envoy"), (SidecarStep::Requested, "envoy")];
    assert_eq!(read_until(&mut steps, SidecarStep::Requested).await, expected.map(|(kind, name)| (kind, name.into())));

    server.patch(Kind::Pod, "task", beside_main("envoy", ended()));
    assert!(read_until(&mut steps, SidecarStep::Done).await.iter().all(|(_, container)| container != UPLOADER));
    pass(60).await;
    assert_eq!(replica.status("task").await, "RUNNING (WaitingForHelper)");
    finish_upload(&server);
    pass(15).await;
    assert_eq!(replica.status("task").await, "SUCCEEDED (Completed)");
}

#[tokio::test(start_paused = true)]
async fn a_native_helper_does_not_let_a_stop_overtake_the_watch() {
    let statuses = json!([{"name": "main", "state": running()}, {"name": "envoy", "state": running()}]);
    let server = node_with([uploading_pod().with(json!({"status": {"containerStatuses": statuses}}))]);
    let replica = Replica::start_with(&server, server.link(), TIRELESS).await;
    replica.link.silence_watches(Kind::Pod);
    server.patch(Kind::Pod, "task", beside_main("envoy", running()));

    let mut steps = shut_down(&replica).await;
    read_until(&mut steps, SidecarStep::Planned).await;
    let error = in_time("the error", steps.message()).await.unwrap_err();
    assert!(error.message().contains("has not shown that yet"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn automatic_mode_asks_the_sidecar_that_a_native_helper_waits_for() {
    let server = node_with([uploading_pod()]);
    let _replica = Replica::start_with(&server, server.link(), AUTOMATIC).await;
    eventually("an attempt", async || !warnings(&server).is_empty()).await;
    assert!(warnings(&server)[0].contains("envoy did not stop"), "{:?}", warnings(&server));
}

#[tokio::test(start_paused = true)]
async fn a_drain_stops_the_sidecar_that_a_native_helper_waits_for_and_then_waits_for_the_helper() {
    let server = node_with([uploading_pod()]);
    let replica = Replica::start_with(&server, server.link(), TIRELESS).await;
    let mut drain = replica.drain(DrainNodeRequest::default()).await;
    drain.until_waiting_for("StoppingSidecars").await;
    server.patch(Kind::Pod, "task", beside_main("envoy", ended()));
    drain.until_waiting_for("RunningTask").await;
    finish_upload(&server);
    drain.finish().await.unwrap();
    assert!(replica.link.sent(Verb::Evict, Kind::Pod).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_task_that_is_evicted_before_its_native_helper_has_finished_reads_as_drained() {
    let server = node_with([uploading_pod()]);
    let replica = Replica::start_with(&server, server.link(), TIRELESS).await;
    let hurried = DrainNodeRequest { wait_for_tasks: Some(duration(std::time::Duration::ZERO)), ..Default::default() };
    replica.drain(hurried).await.finish().await.unwrap();
    pass(15).await;
    assert_eq!(replica.status("task").await, "KILLED (NodeDrained)");
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_that_exits_by_itself_is_left_alone_by_calls_automatic_mode_and_drains() {
    let server = node_with([task_pod("task").with(beside_main(GCSFUSE, running()))]);
    let replica = Replica::start_with(&server, server.link(), AUTOMATIC).await;
    pass(120).await;
    assert_eq!(replica.status("task").await, "SUCCEEDED (Completed)");
    assert_eq!(warnings(&server), [""; 0]);
    assert!(replica.link.sent(Verb::Get, Kind::Pod).is_empty(), "automatic mode set to work");

    let steps = read_until(&mut shut_down(&replica).await, SidecarStep::Done).await;
    assert_eq!(steps, [(SidecarStep::Skipped, GCSFUSE.into()), (SidecarStep::Done, String::new())]);

    let mut drain = replica.drain(DrainNodeRequest::default()).await;
    drain.until_waiting_for("Finishing").await;
    server.patch(Kind::Pod, "task", beside_main(GCSFUSE, ended()).with(json!({"status": {"phase": "Succeeded"}})));
    drain.finish().await.unwrap();
    assert!(replica.link.sent(Verb::Evict, Kind::Pod).is_empty());
}

const COLLECTOR: &str = "otc-container";

/// A patch: `main` has exited 0 beside a mesh proxy, and beside a collector in this state.
fn beside_collector(state: Value) -> Value {
    json!({
        "spec": {"containers": [{"name": "main"}, {"name": "envoy"}, {"name": COLLECTOR}]},
        "status": {"containerStatuses": [
            {"name": "main", "state": ended()}, {"name": "envoy", "state": running()}, {"name": COLLECTOR, "state": state},
        ]},
    })
}

#[tokio::test(start_paused = true)]
async fn automatic_mode_lets_a_collector_flush_and_keeps_its_proxy_until_then() {
    for (ends_after, is_asked_after) in [(Some(12), 12), (None, 30)] {
        let server = node_with([task_pod("task")]);
        let replica = Replica::start_with(&server, server.link(), AUTOMATIC).await;
        pass(5).await;
        server.patch(Kind::Pod, "task", beside_collector(running()));
        let finished = server.now();
        if let Some(seconds) = ends_after {
            pass(seconds).await;
            server.patch(Kind::Pod, "task", beside_collector(ended()));
        }
        // Each shutdown begins by reading the pod.
        eventually("the shutdown", async || !replica.link.sent(Verb::Get, Kind::Pod).is_empty()).await;
        let waited = replica.link.sent(Verb::Get, Kind::Pod)[0].at.duration_since(finished).as_secs();
        assert!((is_asked_after..is_asked_after + 4).contains(&waited), "{waited} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_lets_a_collector_flush_only_if_it_asks_to() {
    let server = node_with([task_pod("task").with(beside_collector(running()))]);
    let replica = Replica::start_with(&server, server.link(), "sidecars: {tries: 1}").await;
    for (let_flush, is_asked_after) in [(false, 0), (true, 30)] {
        let request = ShutdownSidecarRequest {
            namespace: NAMESPACE.into(),
            pod_name: "task".into(),
            let_flush,
            ..Default::default()
        };
        let began = server.now();
        let mut steps = replica.client().shutdown_sidecar(request).await.unwrap().into_inner();
        for (container, may_hold_data) in [(COLLECTOR, true), ("envoy", false)] {
            let step = steps.message().await.unwrap().unwrap();
            assert_eq!((&*step.container, step.may_hold_data), (container, may_hold_data));
        }
        read_until(&mut steps, SidecarStep::Requested).await;
        assert_eq!(server.now().duration_since(began).as_secs(), is_asked_after);
        while steps.message().await.is_ok_and(|step| step.is_some()) {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_waits_for_no_task_still_lets_a_collector_flush() {
    let server = node_with([task_pod("task").with(beside_collector(running()))]);
    let replica = Replica::start_with(&server, server.link(), TIRELESS).await;
    let options = DrainNodeRequest { wait_for_tasks: Some(Default::default()), ..Default::default() };
    let _progress = replica.drain(options).await;
    pass(29).await;
    assert!(replica.link.sent(Verb::Evict, Kind::Pod).is_empty());
    eventually("the eviction", async || !replica.link.sent(Verb::Evict, Kind::Pod).is_empty()).await;
}
