//! `GetTask`, `ListTasks` and `KillTask`, their commands, and what profiles do to pods.

use podherd::api::{
    TaskState::{Failed, Killed, Running, Succeeded, Terminating},
    *,
};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tonic::Code;

use crate::{
    support::{pods::*, *},
    watch::{finish, start_task},
};

async fn stage(config: &str) -> (Cluster, String, Podherd, Watcher) {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, config).await;
    let watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    (cluster, namespace, server, watcher)
}

fn titus(namespace: &str, name: &str, key: &str) -> Value {
    merged(
        task_on("nowhere", namespace, name),
        json!({"metadata": {"labels": {"v3.job.titus.netflix.com/task-id": key}}}),
    )
}

#[tokio::test]
async fn get_finds_a_task_by_name_uid_or_key_with_its_events_also_after_its_pod_is_gone() {
    let (cluster, namespace, server, mut watcher) = stage("").await;
    let mut client = server.client().await;
    let first = cluster.create(&titus(&namespace, "first", "job-1")).await;
    // Straight after the write, before the watch has to have shown it.
    let by_name = GetTaskRequest { namespace: namespace.clone(), pod_name: "first".into(), ..Default::default() };
    assert_eq!(client.get_task(by_name.clone()).await.unwrap().into_inner().task.unwrap().uid, uid(&first));

    for (name, kind) in [("bad", "Warning"), ("fine", "Normal")] {
        let about = json!({"kind": "Pod", "namespace": namespace, "name": "first", "uid": uid(&first)});
        let metadata = json!({"namespace": namespace, "name": name});
        cluster.create(&json!({"apiVersion": "v1", "kind": "Event", "metadata": metadata, "involvedObject": about, "type": kind, "reason": "FailedMount", "message": name})).await;
    }
    watcher.task("first", |task| task.reason == "FailedMount").await;
    cluster.delete(&first, Some(0)).await;
    let second = cluster.create(&titus(&namespace, "second", "job-1")).await;
    watcher.task("second", |_| true).await;
    watcher.verdict("first").await;

    let gone =
        client.get_task(GetTaskRequest { uid: uid(&first).into(), ..Default::default() }).await.unwrap().into_inner();
    assert_eq!(
        (gone.task.unwrap().state(), Vec::from_iter(gone.events.iter().map(|event| &*event.message))),
        (Killed, vec!["bad"])
    );
    let newest =
        client.get_task(GetTaskRequest { key: "job-1".into(), ..Default::default() }).await.unwrap().into_inner();
    assert_eq!(newest.task.unwrap().uid, uid(&second));

    assert_fails(
        client.get_task(GetTaskRequest { pod_name: "third".into(), ..by_name.clone() }).await,
        Code::NotFound,
        "pod name \"third\"",
    );
    assert_fails(
        client.get_task(GetTaskRequest { pod_name: "a/b".into(), ..by_name }).await,
        Code::InvalidArgument,
        "pod_name",
    );
    assert_fails(client.get_task(GetTaskRequest::default()).await, Code::InvalidArgument, "uid, key or pod_name");
    cluster.create(&task(&namespace, "job-1", "")).await;
    watcher.task("job-1", |_| true).await;
    assert_fails(
        client.get_task(GetTaskRequest { key: "job-1".into(), ..Default::default() }).await,
        Code::InvalidArgument,
        "several profiles",
    );
}

#[tokio::test]
async fn list_pages_through_every_matching_task_once() {
    let (cluster, namespace, server, mut watcher) = stage("").await;
    for index in 0..7 {
        cluster
            .create(&merged(
                task(&namespace, &format!("p{index}"), ""),
                json!({"metadata": {"labels": {"index": index.to_string()}}}),
            ))
            .await;
    }
    watcher.task("p6", |_| true).await;
    let mut request = ListTasksRequest { label_selector: "index>0".into(), page_size: 3, ..Default::default() };
    let mut pages = Vec::new();
    while pages.is_empty() || !request.page_token.is_empty() {
        let page = server.client().await.list_tasks(request.clone()).await.unwrap().into_inner();
        request.page_token = page.next_page_token;
        pages.push(Vec::from_iter(page.tasks.into_iter().map(|task| task.pod_name)));
    }
    let mut names = pages.concat();
    names.sort();
    assert_eq!((pages.len(), names.join(" ")), (2, "p1 p2 p3 p4 p5 p6".into()));
    request.page_token = "7".into();
    assert_fails(server.client().await.list_tasks(request).await, Code::InvalidArgument, "page_token");
}

#[tokio::test]
async fn kill_is_idempotent_audited_and_leaves_a_verdict_and_a_successor_alone() {
    let (cluster, namespace, mut server, mut watcher) = stage("").await;
    let client = server.client().await;
    let kill = async |pod: &Value| {
        let request = KillTaskRequest { uid: uid(pod).into(), reason: "superseded".into(), ..Default::default() };
        client.clone().kill_task(request).await.unwrap().into_inner().task.unwrap()
    };
    let (runs, done) = (start_task(&cluster, &namespace, "runs").await, start_task(&cluster, &namespace, "done").await);
    finish(&cluster, &done, 0).await;
    watcher.verdict("done").await;

    assert_eq!(outcome(&kill(&runs).await), (Terminating, "Cancelled"));
    assert_eq!(outcome(&kill(&runs).await), (Terminating, "Cancelled"));
    finish(&cluster, &runs, 0).await;
    cluster.delete(&runs, Some(0)).await;
    let killed = watcher.verdict("runs").await;
    assert_eq!(
        (outcome(&killed), killed.fault(), &*killed.message),
        ((Killed, "Cancelled"), Fault::User, "the task was cancelled: superseded")
    );

    let successor = start_task(&cluster, &namespace, "runs").await;
    assert_eq!((kill(&runs).await.state(), kill(&done).await.state()), (Killed, Succeeded));
    for untouched in [&successor, &done] {
        let metadata = cluster.current(untouched).await.unwrap()["metadata"].take();
        assert!(metadata["deletionTimestamp"].is_null() && metadata["annotations"].is_null());
    }
    server
        .logged(|line| {
            line["target"] == "audit" && line["call"] == "KillTask" && line.to_string().contains("superseded")
        })
        .await;
    let line = server.logged(|line| line["target"] == "audit" && line["event"] == "delete").await;
    let fields =
        ["cluster", "pod", "key", "phase", "containers", "state", "error"].map(|field| line[field].as_str().unwrap());
    assert_eq!(
        fields,
        [
            "default",
            "runs",
            "runs",
            "Succeeded",
            "worker=terminated(0)",
            "KILLED",
            "Cancelled: the task was cancelled: superseded"
        ]
    );
}

#[tokio::test]
async fn a_kill_by_name_is_not_answered_with_a_predecessor() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let proxy = Proxy::to(cluster.address()).await;
    let kubeconfig = cluster.kubeconfig_with(Some(&proxy.address), None);
    let server = Podherd::spawn(kubeconfig.path(), "", &["-n", &namespace]).await.ready().await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    cluster.delete(&start_task(&cluster, &namespace, "job").await, Some(0)).await;
    watcher.verdict("job").await;
    proxy.set(Link::Cut);
    let successor = start_task(&cluster, &namespace, "job").await;

    let request = KillTaskRequest { namespace, pod_name: "job".into(), ..Default::default() };
    let kill = async || server.client().await.kill_task(request.clone()).await;
    assert_fails(kill().await, Code::Unavailable, "API server");
    proxy.set(Link::Open);
    let killed = eventually("the kill", async || kill().await.ok()).await;
    assert_eq!(killed.into_inner().task.unwrap().uid, uid(&successor));
}

#[tokio::test]
async fn kill_refuses_a_key_with_two_unfinished_pods() {
    let (cluster, namespace, server, mut watcher) = stage("").await;
    cluster.create(&titus(&namespace, "old", "job-1")).await;
    let new = cluster.create(&titus(&namespace, "new", "job-1")).await;
    watcher.task("new", |_| true).await;
    let request = KillTaskRequest { key: "job-1".into(), ..Default::default() };
    assert_fails(
        server.client().await.kill_task(request.clone()).await,
        Code::FailedPrecondition,
        "several unfinished pods",
    );

    finish(&cluster, &new, 1).await;
    watcher.verdict("new").await;
    assert_eq!(server.client().await.kill_task(request).await.unwrap().into_inner().task.unwrap().pod_name, "old");
}

#[tokio::test]
async fn a_kill_that_may_not_delete_names_the_permission_and_leaves_no_mark() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let rules =
        json!([{"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["get", "list", "watch", "patch"]}]);
    let kubeconfig = cluster.kubeconfig_with(None, Some(&cluster.token_with(&namespace, false, rules).await));
    let pod = start_task(&cluster, &namespace, "job").await;
    let server = Podherd::spawn(kubeconfig.path(), "", &["-n", &namespace]).await.ready().await;

    let request = KillTaskRequest { namespace, pod_name: "job".into(), ..Default::default() };
    assert_fails(
        server.client().await.kill_task(request).await,
        Code::PermissionDenied,
        "cannot delete resource \"pods\"",
    );
    assert!(cluster.current(&pod).await.unwrap()["metadata"]["annotations"].is_null());
}

#[tokio::test]
async fn a_profile_can_have_stuck_starts_failed_and_finished_pods_cleaned_up() {
    let config = "profiles: [{name: generic, fail_stuck_start: true, stuck_after: 1s, cleanup: {pods: completed, after: 100ms}}]";
    let (cluster, namespace, _server, mut watcher) = stage(config).await;
    let (failed, succeeded) =
        (start_task(&cluster, &namespace, "failed").await, start_task(&cluster, &namespace, "succeeded").await);
    finish(&cluster, &failed, 1).await;
    finish(&cluster, &succeeded, 0).await;
    let stuck = cluster.create(&task(&namespace, "stuck", "")).await;
    cluster
        .set_status(
            &stuck,
            json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}),
        )
        .await;

    assert_eq!(outcome(&watcher.verdict("stuck").await), (Failed, "Unschedulable"));
    assert!(cluster.current(&stuck).await.is_none(), "the pod goes before the verdict comes");
    assert_eq!(watcher.task("succeeded", |task| task.pod_deleted).await.state(), Succeeded);
    assert!(cluster.current(&failed).await.is_some());
}

#[tokio::test]
async fn an_event_from_another_namespace_changes_no_task_and_gets_no_pod_deleted() {
    let cluster = Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await;
    let (victim, tenant) = (cluster.new_namespace().await, cluster.new_namespace().await);
    let server = Podherd::start(&cluster, "profiles: [{name: generic, cleanup: {pods: all, after: 100ms}}]").await;
    let mut watcher = Watcher::synced(&server, WatchTaskStatesRequest::default()).await;
    let event = |namespace: &str, pod: &Value, reason: &str, message: &str| {
        json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"namespace": namespace, "name": unique("event")},
            "involvedObject": {"kind": "Pod", "namespace": namespace, "name": name(pod), "uid": uid(pod)},
            "type": "Warning", "reason": reason, "message": message, "firstTimestamp": now(), "lastTimestamp": now(),
        })
    };
    let target = start_task(&cluster, &victim, "target").await;
    let control = start_task(&cluster, &tenant, "control").await;
    watcher.in_state("control", Running).await;

    // The same Events, in this order, about another namespace's pod and about the tenant's own.
    for pod in [&target, &control] {
        cluster.create(&event(&tenant, pod, "Killing", "Stopping container worker")).await;
        cluster.create(&event(&tenant, pod, "Evicted", "The node was low on resource: memory.")).await;
    }
    watcher.task("control", |task| task.state() != Running).await;

    let request = GetTaskRequest { uid: uid(&target).into(), ..Default::default() };
    let found = server.client().await.get_task(request).await.unwrap().into_inner();
    assert_eq!((outcome(&found.task.unwrap()), found.events.len()), ((Running, ""), 0));
    assert!(cluster.current(&target).await.unwrap()["metadata"]["deletionTimestamp"].is_null());
    finish(&cluster, &target, 0).await;
    assert_eq!(outcome(&watcher.verdict("target").await), (Succeeded, "Completed"));
}

#[tokio::test]
async fn the_task_of_a_deleted_node_is_killed_and_keeps_its_placement() {
    let (cluster, namespace, _server, mut watcher) = stage("tasks: {node_lost_after: 200ms}").await;
    let node = cluster.new_node().await;
    let pod = cluster.create(&task_on(name(&node), &namespace, "job")).await;
    cluster.set_status(&pod, status("Running", &[("worker", running())])).await;
    watcher.task("job", |task| task.state() == Running && !task.node.as_ref().unwrap().ip.is_empty()).await;

    cluster.delete(&node, None).await;

    let task = watcher.verdict("job").await;
    assert_eq!((outcome(&task), task.retryable, task.stop_confirmed), ((Killed, "NodeLost"), true, false));
    assert_eq!(task.node.unwrap().ip, "192.0.2.7");
}

#[tokio::test]
async fn the_client_commands_print_for_people_and_for_scripts() {
    let (cluster, namespace, server, mut watcher) = stage("").await;
    start_task(&cluster, &namespace, "job").await;
    watcher.in_state("job", Running).await;
    let stdout = async |args: &[&str]| {
        let output = server.cli(args).await;
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let mut watch = tokio::process::Command::new(BINARY);
    let mut watch = watch
        .args(["watch", "--server", &server.grpc])
        .stdout(std::process::Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next_line = async || within("a line", lines.next_line()).await.unwrap().unwrap();
    assert!(
        next_line().await.ends_with(&format!("RUNNING      {namespace}/job")) && next_line().await.ends_with("synced")
    );

    let listed = stdout(&["get"]).await;
    let mut cells = Vec::from_iter(listed.lines().nth(1).unwrap().split_whitespace());
    assert!(cells.remove(4).ends_with('s'), "the age in {listed}");
    assert_eq!(cells, [&namespace, "job", "RUNNING", "nowhere", "job"]);
    assert_eq!(
        serde_json::from_str::<Value>(&stdout(&["get", "job", "-o", "json"]).await).unwrap()["task"]["state"],
        "TASK_STATE_RUNNING"
    );
    assert!(stdout(&["info"]).await.contains("default (default)"));
    assert!(!stdout(&["info"]).await.contains("LIMIT") && stdout(&["info", "--limits"]).await.contains("LIMIT"));
    assert!(stdout(&["info", "-o", "json"]).await.contains(r#""limits":{""#));
    for unsure in [&["kill", "job"][..], &["kill", "job/j"], &["kill", "--key", "job"], &["kill", "job", "-A"]] {
        assert_eq!(server.cli(unsure).await.status.code(), Some(2), "{unsure:?} names no namespace");
    }
    assert!(
        stdout(&["kill", "-n", &namespace, "job", "--grace-period", "0s", "--reason", "enough"])
            .await
            .contains("cancelled: enough")
    );
    while !next_line().await.contains("KILLED") {}

    let refused = server.cli(&["get", "absent"]).await;
    assert_eq!(
        (refused.status.code(), &*String::from_utf8(refused.stderr).unwrap()),
        (Some(1), "podherd: there is no task with pod name \"absent\" (NotFound)\n")
    );
}
