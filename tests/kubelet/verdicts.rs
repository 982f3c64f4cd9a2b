//! Verdicts for pods that really run.

use podherd::api::{
    TaskState::{Failed, Killed, Pending, Running, Starting, Succeeded},
    *,
};
use serde_json::json;

use crate::support::{pods::*, *};

pub async fn stage() -> (Cluster, String, Podherd, Watcher) {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, "").await;
    let watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    (cluster, namespace, server, watcher)
}

#[tokio::test]
async fn a_tasks_own_exit_decides_whatever_its_sidecar_does() {
    let _node = share_node().await;
    let (cluster, namespace, _server, mut watcher) = stage().await;
    cluster.create(&task(&namespace, "exits-3", "echo out of coffee >/dev/termination-log; exit 3")).await;
    cluster
        .create(&merged(
            task(&namespace, "held", "true"),
            json!({"spec": {"containers": [container("istio-proxy", UNTIL_TERM)]}}),
        ))
        .await;

    let failed = watcher.verdict("exits-3").await;
    assert_eq!((outcome(&failed), failed.fault(), failed.exit_code), ((Failed, "Error"), Fault::User, Some(3)));
    assert!(
        failed.message.ends_with("out of coffee") && failed.node.unwrap().name == required_env("PODHERD_TEST_NODE")
    );
    let held = watcher.verdict("held").await;
    assert_eq!(
        (held.state(), &*held.pod_phase, held.containers[1].state()),
        (Succeeded, "Running", ContainerState::Running)
    );
}

#[tokio::test]
async fn work_that_is_ended_from_outside_and_exits_0_is_no_success() {
    let _node = share_node().await;
    let (cluster, namespace, server, mut watcher) = stage().await;
    let evicted = cluster.create(&task(&namespace, "evicted", UNTIL_TERM)).await;
    cluster.create(&task(&namespace, "cancelled", UNTIL_TERM)).await;
    cluster.create(&merged(task(&namespace, "late", UNTIL_TERM), json!({"spec": {"activeDeadlineSeconds": 15}}))).await;
    let pending = cluster
        .create(&merged(task(&namespace, "pending", ""), json!({"spec": {"nodeSelector": {"no": "such"}}})))
        .await;

    watcher.task("pending", |task| outcome(task) == (Pending, "Unschedulable")).await;
    cluster.delete(&pending, None).await;
    watcher.in_state("evicted", Running).await;
    cluster.evict(&evicted).await;
    watcher.in_state("cancelled", Running).await;
    server.client().await.kill_task(KillTaskRequest { key: "cancelled".into(), ..Default::default() }).await.unwrap();

    for (name, ending, exit_code, retryable) in [
        ("pending", (Killed, "Deleted"), None, false),
        ("evicted", (Killed, "Evicted"), Some(0), true),
        ("cancelled", (Killed, "Cancelled"), Some(0), false),
    ] {
        let task = watcher.verdict(name).await;
        assert_eq!(
            (outcome(&task), task.exit_code, task.retryable, task.stop_confirmed),
            (ending, exit_code, retryable, true),
            "{name}"
        );
    }
    assert_eq!(outcome(&watcher.verdict("late").await), (Failed, "DeadlineExceeded"));
}

#[tokio::test]
async fn a_preempted_task_that_exits_0_is_killed() {
    let _node = share_node().await;
    let (cluster, namespace, _server, mut watcher) = stage().await;
    let class = cluster.create(&json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": unique("urgent")}, "value": 1000})).await;
    // Both want the node's one slot, so only the first can be the victim.
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": required_env("PODHERD_TEST_NODE")}});
    cluster.set_status(&node, json!({"capacity": {"podherd.test/slot": "1"}})).await;
    let in_slot = |name, script| {
        let mut pod = task(&namespace, name, script);
        pod["spec"]["containers"][0]["resources"] = json!({"limits": {"podherd.test/slot": "1"}});
        pod
    };
    cluster.create(&in_slot("victim", UNTIL_TERM)).await;
    watcher.in_state("victim", Running).await;

    cluster.create(&merged(in_slot("urgent", "true"), json!({"spec": {"priorityClassName": name(&class)}}))).await;

    let victim = watcher.verdict("victim").await;
    assert_eq!((outcome(&victim), &*victim.pod_phase, victim.retryable), ((Killed, "Preempted"), "Succeeded", true));
}

#[tokio::test]
async fn a_task_that_waits_for_a_secret_says_so_and_runs_once_it_arrives() {
    let _node = share_node().await;
    let (cluster, namespace, _server, mut watcher) = stage().await;
    let mut pod = task(&namespace, "waits", "true");
    pod["spec"]["containers"][0]["envFrom"] = json!([{"secretRef": {"name": "late"}}]);
    cluster.create(&pod).await;

    let waiting = watcher.task("waits", |task| !task.reason.is_empty() && task.state() == Starting).await;
    assert!(
        waiting.reason == "CreateContainerConfigError" && waiting.message.contains("secret \"late\" not found"),
        "{waiting:?}"
    );
    cluster
        .create(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": "late"}}))
        .await;

    assert_eq!(watcher.verdict("waits").await.state(), Succeeded);
}
