//! Containers that the kubelet stops and that exit 0, beside those that really succeed.

use std::collections::{BTreeMap, BTreeSet};

use podherd::api::{
    TaskState::{Failed, Killed, Running, Succeeded},
    watch_task_states_response::Event,
    *,
};
use serde_json::{Value, json};

use crate::{
    support::{pods::*, *},
    verdicts::stage,
};

/// A task whose container has `fields` too.
fn task_with(namespace: &str, name: &str, script: &str, fields: Value) -> Value {
    let mut pod = task(namespace, name, script);
    pod["spec"]["containers"][0] = merged(container("worker", script), fields);
    pod
}

fn probe(command: &str) -> Value {
    json!({"exec": {"command": [command]}, "initialDelaySeconds": 2, "periodSeconds": 1, "failureThreshold": 1})
}

fn post_start(script: &str) -> Value {
    json!({"lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", script]}}}})
}

/// Runs containerd's own client against the test cluster's containerd.
async fn ctr(args: &[&str]) -> String {
    let socket = format!("{}/containerd.sock", required_env("PODHERD_TEST_CLUSTER_DIR"));
    let mut command = tokio::process::Command::new("ctr");
    let output = command.args(["--address", &socket, "--namespace", "k8s.io"]).args(args).output().await.unwrap();
    assert!(output.status.success(), "ctr {args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn a_container_stopped_for_a_probe_or_a_hook_fails_though_it_exits_0() {
    let _node = share_node().await;
    let (cluster, namespace, _server, mut watcher) = stage().await;
    let cases = [
        ("liveness", json!({"livenessProbe": probe("false")}), "ProbeFailed"),
        ("startup", json!({"startupProbe": probe("false")}), "ProbeFailed"),
        ("hook", post_start("sleep 2; exit 1"), "PostStartHookFailed"),
    ];
    for (name, fields, _) in &cases {
        cluster.create(&task_with(&namespace, name, UNTIL_TERM, fields.clone())).await;
    }

    for (name, _, reason) in cases {
        let task = watcher.verdict(name).await;
        assert_eq!((outcome(&task), task.fault(), task.exit_code), ((Failed, reason), Fault::User, Some(0)), "{name}");
    }
}

#[tokio::test]
async fn a_container_whose_sandbox_dies_is_killed_though_it_exits_0() {
    let _node = share_node().await;
    let (cluster, namespace, _server, mut watcher) = stage().await;
    let pod = cluster.create(&task(&namespace, "orphan", UNTIL_TERM)).await;
    watcher.in_state("orphan", Running).await;

    let filter = format!(r#"labels."io.kubernetes.pod.uid"=={},labels."io.cri-containerd.kind"==sandbox"#, uid(&pod));
    let sandbox = ctr(&["containers", "list", "--quiet", &filter]).await;
    ctr(&["tasks", "kill", "--signal", "KILL", sandbox.trim()]).await;

    let task = watcher.verdict("orphan").await;
    assert_eq!(
        (outcome(&task), task.fault(), task.exit_code),
        ((Killed, "SandboxLost"), Fault::Infrastructure, Some(0))
    );
}

/// One of six shapes of pod that succeeds, by `index`.
fn short_task(namespace: &str, index: usize) -> Value {
    let name = format!("short-{index}");
    let healthy = json!({"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 30});
    let sidecar = container("istio-proxy", UNTIL_TERM);
    match index % 6 {
        0 => task(namespace, &name, "true"),
        1 => task_with(namespace, &name, "sleep 2", json!({"livenessProbe": healthy})),
        2 => task_with(namespace, &name, "sleep 2", json!({"startupProbe": healthy})),
        3 => merged(task(namespace, &name, "true"), json!({"spec": {"containers": [sidecar]}})),
        4 => {
            let native = merged(sidecar, json!({"restartPolicy": "Always"}));
            merged(task(namespace, &name, "true"), json!({"spec": {"initContainers": [native]}}))
        }
        _ => {
            let probed = task_with(namespace, &name, "sleep 1", json!({"livenessProbe": healthy}));
            merged(probed, json!({"spec": {"containers": [sidecar]}}))
        }
    }
}

/// As a scheduler does, it keeps some pods in flight and deletes each when it has the verdict.
#[tokio::test]
async fn short_tasks_with_healthy_probes_and_sidecars_all_succeed() {
    const TASKS: usize = 300;
    const IN_FLIGHT: usize = 24;
    let _node = own_node().await;
    let (cluster, namespace, _server, mut watcher) = stage().await;

    let mut in_flight = BTreeMap::new();
    let mut succeeded = BTreeSet::new();
    while succeeded.len() < TASKS {
        let created = in_flight.len() + succeeded.len();
        if created < TASKS && in_flight.len() < IN_FLIGHT {
            let pod = cluster.create(&short_task(&namespace, created)).await;
            in_flight.insert(uid(&pod).to_owned(), pod);
            continue;
        }
        let new_verdict = |event| match event {
            Event::Task(task) if task.state().is_terminal() && in_flight.contains_key(&task.uid) => Some(task),
            _ => None,
        };
        let task = watcher.until("a verdict", new_verdict).await;
        assert_eq!(task.state(), Succeeded, "{} ended {}: {}", task.pod_name, task.reason, task.message);
        cluster.delete(&in_flight.remove(&task.uid).unwrap(), None).await;
        succeeded.insert(task.pod_name);
    }
}
