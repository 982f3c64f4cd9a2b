//! Draining the real node, through plain grpcurl with reflection and no proto files.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, ChildStdout, Command},
};

use crate::{
    sidecar_stand_ins::istio,
    support::{pods::merged, *},
};

struct Grpcurl {
    child: Child,
    output: BufReader<ChildStdout>,
    messages: Vec<Value>,
}

impl Grpcurl {
    fn call(server: &Podherd, method: &str, request: &Value) -> Self {
        let method = format!("podherd.v1.PodLifecycleService/{method}");
        let mut command = Command::new("grpcurl");
        command.args(["-plaintext", "-d", &request.to_string(), &server.grpc, &method]);
        let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().expect("grpcurl should be on PATH");
        Self { output: BufReader::new(child.stdout.take().unwrap()), child, messages: Vec::new() }
    }

    /// The first message that `is_it` accepts, whether already read or not.
    async fn until(&mut self, is_it: impl Fn(&Value) -> bool) -> Value {
        let mut text = String::new();
        let reading = async {
            while !self.messages.iter().any(&is_it) && self.output.read_line(&mut text).await.unwrap() > 0 {
                if let Ok(message) = serde_json::from_str(&text) {
                    self.messages.push(message);
                    text.clear();
                }
            }
        };
        let _ = tokio::time::timeout(PATIENCE, reading).await;
        self.messages.iter().find(|it| is_it(it)).unwrap_or_else(|| panic!("not among {:#?}", self.messages)).clone()
    }

    async fn task(&mut self, pod: &str, state: &str) -> Value {
        let state = format!("TASK_STATE_{state}");
        self.until(|it| it["task"]["podName"] == pod && it["task"]["state"] == *state).await["task"].clone()
    }

    async fn step(&mut self, pod: &str, step: &str) -> Value {
        let step = format!("DRAIN_STEP_{step}");
        self.until(|it| it["podName"].as_str().unwrap_or_default() == pod && it["step"] == *step).await
    }

    async fn succeeds(&mut self) {
        assert!(within("grpcurl to exit", self.child.wait()).await.unwrap().success());
    }
}

#[tokio::test]
async fn a_short_task_succeeds_and_a_long_one_is_killed() {
    let _node = own_node().await;
    let (cluster, node) = (Cluster::shared().await, required_env("PODHERD_TEST_NODE"));
    // Other tests leave their pods behind, in any state.
    let leftovers = cluster.get("/api/v1/pods").await.unwrap();
    for pod in leftovers["items"].as_array().unwrap() {
        let path = path(&merged(pod.clone(), json!({"apiVersion": "v1", "kind": "Pod"})));
        let _ = cluster
            .try_request("PATCH", &path, &json!({"metadata": {"labels": {"cluster.x-k8s.io/drain": "skip"}}}))
            .await;
    }
    let (server, namespace) = (Podherd::start(&cluster, "").await, cluster.new_namespace().await);
    let mut watch = Grpcurl::call(&server, "WatchTaskStates", &json!({"namespaces": [namespace]}));
    watch.until(|message| message.get("synced").is_some()).await;

    // The short task ends when the test says so, and leaves a stand-in for istio-proxy behind.
    let until_told = "until grep -q go /signal/labels; do sleep 0.2; done";
    let labels = json!({"name": "signal", "downwardAPI": {"items": [{"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}}]}});
    let extra = json!({"spec": {"volumes": [labels], "containers": [istio()]}});
    let mut short = merged(pods::task(&namespace, "short", until_told), extra);
    short["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "signal", "mountPath": "/signal"}]);
    cluster.create(&short).await;
    let long = cluster.create(&pods::task(&namespace, "long", pods::UNTIL_TERM)).await;
    for task in ["short", "long"] {
        watch.task(task, "RUNNING").await;
    }

    let mut drain = Grpcurl::call(&server, "DrainNode", &json!({"node": node, "wait_for_tasks": "3600s"}));
    for task in ["short", "long"] {
        assert_eq!(drain.step(task, "WAITING").await["reason"], "RunningTask");
    }
    cluster.patch(&short, json!({"metadata": {"labels": {"signal": "go"}}})).await;
    watch.task("short", "SUCCEEDED").await;
    assert_eq!(drain.step("short", "GONE").await["reason"], "Finished");
    assert_eq!(cluster.current(&short).await.unwrap()["status"]["phase"], "Succeeded");

    let mut hurry = Grpcurl::call(&server, "DrainNode", &json!({"node": node, "wait_for_tasks": "1s"}));
    let killed = watch.task("long", "KILLED").await;
    assert_eq!((&killed["reason"], &killed["retryable"]), (&json!("NodeDrained"), &json!(true)));
    drain.step("long", "EVICTED").await;
    for caller in [&mut drain, &mut hurry] {
        caller.step("", "DONE").await;
        caller.succeeds().await;
    }
    assert_eq!(cluster.current(&long).await, None);

    Grpcurl::call(&server, "ResumeNodes", &json!({"nodes": [node]})).succeeds().await;
    assert_eq!(cluster.get(&format!("/api/v1/nodes/{node}")).await.unwrap()["spec"]["unschedulable"], Value::Null);
}
