//! What a drain waits for, warns of and refuses, by the kind of work and the server's features.

use std::time::Duration;

use serde_json::Value;
use tonic::Code;

use crate::{drains::node_with, support::*};

fn labelled(name: &str, labels: Value) -> Value {
    task_pod(name).with(json!({"metadata": {"labels": labels}}))
}

fn policy(selector: &str, profile: &str, seconds: Option<u64>) -> WorkPolicy {
    let wait_at_most = seconds.map(|seconds| duration(Duration::from_secs(seconds)));
    WorkPolicy { label_selector: selector.into(), profile: profile.into(), wait_at_most }
}

/// The steps that a drain sends in its first seconds, each as `pod reason: message`.
async fn first_steps(replica: &Replica, request: DrainNodeRequest) -> String {
    let mut steps = replica.drain(request).await.0;
    let mut text = String::new();
    while let Ok(Ok(Some(step))) = tokio::time::timeout(Duration::from_secs(3), steps.message()).await {
        text += &format!("{} {}: {}\n", step.pod_name, step.reason, step.message);
    }
    text
}

async fn dry_run(replica: &Replica, request: DrainNodeRequest) -> String {
    first_steps(replica, DrainNodeRequest { dry_run: true, ..request }).await
}

fn stored_format(server: &ApiServer) -> Value {
    let node = server.get(Kind::Node, NODE).unwrap();
    serde_json::from_str::<Value>(node["metadata"]["annotations"]["podherd.dev/drain"].as_str().unwrap()).unwrap()["version"].take()
}

#[tokio::test(start_paused = true)]
async fn one_call_evicts_executors_lets_drivers_finish_and_gives_engines_an_hour() {
    let spark = |role: &str| json!({"spark-role": role, "spark-app-selector": "app"});
    let engine = spark("driver").with(json!({"kyuubi-unique-tag": "tag"}));
    let pods =
        [labelled("executor", spark("executor")), labelled("driver", spark("driver")), labelled("engine", engine)];
    let server = node_with(pods.into_iter().chain([task_pod("other")]));
    let replica = Replica::start(&server).await;
    let policies = vec![
        policy("spark-role=executor", "", Some(0)),
        policy("", "kyuubi", Some(3600)),
        policy("spark-role", "", None),
    ];
    let wait_for_tasks = Some(duration(Duration::from_secs(60)));
    replica.drain(DrainNodeRequest { policies, wait_for_tasks, ..Default::default() }).await;
    for (seconds, left) in [(10, "driver engine other"), (3500, "driver engine"), (200, "driver")] {
        pass(seconds).await;
        assert_eq!(server.names(Kind::Pod).join(" "), left);
    }
    // A podherd that knows no policies would evict the driver, so it must not take this drain over.
    assert_eq!(stored_format(&server), 2);
}

#[tokio::test(start_paused = true)]
async fn a_profiles_policy_holds_unless_the_request_has_its_own() {
    let server =
        node_with([labelled("now", json!({"team": "a", "quick": "yes"})), labelled("later", json!({"team": "a"}))]);
    let config =
        "profiles: [{name: team, selectors: [team=a], drain: [{selector: quick, policy: evict}, {policy: 10m}]}]";
    let replica = Replica::start_with(&server, server.link(), config).await;
    let patient = DrainNodeRequest { wait_for_tasks: Some(duration(Duration::from_secs(5))), ..Default::default() };
    assert!(dry_run(&replica, patient).await.contains("now RunningTask"));
    replica.drain(DrainNodeRequest::default()).await;
    for (seconds, left) in [(590, "later"), (20, "")] {
        pass(seconds).await;
        assert_eq!(server.names(Kind::Pod).join(" "), left);
    }
    assert_eq!(stored_format(&server), 1);
}

#[tokio::test(start_paused = true)]
async fn work_that_never_ends_is_named_as_such() {
    let endless = [
        ("flink", json!({"type": "flink-native-kubernetes"})),
        ("ray", json!({"ray.io/cluster": "c"})),
        ("stream", json!({"spark-role": "driver", "spark-app-name": "clicks-streaming"})),
        ("own", json!({"podherd.dev/never-ends": "true"})),
    ];
    let server =
        node_with(endless.clone().map(|(name, labels)| labelled(name, labels)).into_iter().chain([task_pod("batch")]));
    let steps = first_steps(&Replica::start(&server).await, DrainNodeRequest::default()).await;
    let named =
        steps.lines().filter(|line| line.contains("never ends by itself")).map(|line| line.split(' ').next().unwrap());
    let mut named = Vec::from_iter(named);
    named.sort_unstable();
    assert_eq!(named, ["flink", "own", "ray", "stream"], "{steps}");
}

#[tokio::test(start_paused = true)]
async fn a_stuck_task_is_evicted_only_if_it_never_ran() {
    let waiting = |name: &str| json!({"name": name, "state": {"waiting": {"reason": "ImagePullBackOff"}}});
    let never_ran =
        task_pod("never-ran").with(json!({"status": {"phase": "Pending", "containerStatuses": [waiting("main")]}}));
    let mut half = task_pod("half").with(json!({"spec": {"containers": [{"name": "main"}, {"name": "second"}]}}));
    half["status"]["containerStatuses"].as_array_mut().unwrap().push(waiting("second"));
    let server = node_with([never_ran, half.with(json!({"status": {"phase": "Pending"}}))]);
    let replica = Replica::start(&server).await;
    replica.drain(DrainNodeRequest::default()).await;
    pass(3600).await;
    assert_eq!(server.names(Kind::Pod), ["half"]);
}

#[tokio::test(start_paused = true)]
async fn a_real_drain_warns_of_local_data_and_keeps_it_on_request() {
    let with_data = |name| service_pod(name).with(json!({"spec": {"volumes": [{"name": "cache", "emptyDir": {}}]}}));
    let server = node_with([with_data("cache"), service_pod("web")]);
    let replica = Replica::start(&server).await;
    let keep = |keep| DrainNodeRequest { keep_local_data: Some(keep), ..Default::default() };
    assert!(first_steps(&replica, keep(true)).await.contains("cache LocalData"));
    assert_eq!(server.names(Kind::Pod), ["cache"]);
    assert!(first_steps(&replica, keep(false)).await.contains("cache EmptyDir"));
    assert_eq!(server.names(Kind::Pod), [""; 0]);

    server.put(with_data("late"));
    server.put(node(NODE));
    assert!(first_steps(&replica, DrainNodeRequest::default()).await.contains("late EmptyDir"));
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_warns_where_an_eviction_takes_a_jobs_last_try() {
    let server = node_with([]);
    let ignore =
        json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]});
    let jobs = [("last", 1, 1, Value::Null), ("spare", 2, 1, Value::Null), ("ignores", 0, 0, ignore)];
    for (name, backoff_limit, failed, failure_policy) in jobs {
        server.put(json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": NAMESPACE, "name": name, "uid": name},
            "spec": {"backoffLimit": backoff_limit, "podFailurePolicy": failure_policy}, "status": {"active": 1, "failed": failed},
        }));
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": true});
        server.put(task_pod(name).with(json!({"metadata": {"ownerReferences": [owner]}})));
    }
    let replica = Replica::start(&server).await;
    assert!(!dry_run(&replica, DrainNodeRequest::default()).await.contains("LastTry"));
    let steps =
        dry_run(&replica, DrainNodeRequest { wait_for_tasks: Some(duration(Duration::ZERO)), ..Default::default() })
            .await;
    assert!(steps.contains("last LastTry") && steps.matches("LastTry").count() == 1, "{steps}");
}

#[tokio::test(start_paused = true)]
async fn the_first_rule_that_matches_an_eviction_decides_whether_it_takes_the_last_try() {
    let on_codes = |action: &str, operator: &str, values: &[i32]| json!({"action": action, "onExitCodes": {"operator": operator, "values": values}});
    let ignore_disruption = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
    let of_init = on_codes("Ignore", "NotIn", &[1]).with(json!({"onExitCodes": {"containerName": "fetch"}}));
    let cases = [
        (json!([on_codes("Ignore", "In", &[137, 143])]), None),
        (json!([ignore_disruption, on_codes("FailJob", "NotIn", &[42])]), None),
        (json!([on_codes("FailJob", "In", &[42]), ignore_disruption]), None),
        (json!([on_codes("FailJob", "NotIn", &[42]), ignore_disruption]), Some("which then fails")),
        (json!([on_codes("Ignore", "In", &[143])]), Some("(exit code 137)")),
        (json!([on_codes("Count", "In", &[143]), ignore_disruption]), Some("(exit code 143)")),
        (json!([of_init]), Some("which then fails")),
    ];
    for (rules, ending) in cases {
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": true});
        let server = node_with([task_pod("p").with(json!({"metadata": {"ownerReferences": [owner]}}))]);
        server.put(json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": NAMESPACE, "name": "j", "uid": "j"},
            "spec": {"backoffLimit": 0, "podFailurePolicy": {"rules": rules}}, "status": {"active": 1},
        }));
        let replica = Replica::start(&server).await;
        let at_once = DrainNodeRequest { wait_for_tasks: Some(duration(Duration::ZERO)), ..Default::default() };
        let steps = dry_run(&replica, at_once).await;
        let warning = steps.lines().find(|line| line.contains("LastTry"));
        assert_eq!(warning.is_some(), ending.is_some(), "{rules}: {steps}");
        assert!(warning.zip(ending).is_none_or(|(warning, ending)| warning.ends_with(ending)), "{rules}: {steps}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_serves_a_mount_leaves_after_the_others() {
    let mount = json!({"name": "jfs", "mountPath": "/jfs", "mountPropagation": "Bidirectional"});
    let juicefs = service_pod("a-juicefs").with(json!({"spec": {
        "volumes": [{"name": "jfs", "hostPath": {"path": "/var/lib/juicefs"}}],
        "containers": [{"name": "main", "volumeMounts": [mount]}],
    }}));
    let labels = json!({"s3.csi.aws.com/mountpoint-version": "1.18.0"});
    let server = node_with([juicefs, service_pod("a-s3").with(json!({"metadata": {"labels": labels}})), task_pod("p")]);
    let replica = Replica::start(&server).await;
    let steps = first_steps(&replica, DrainNodeRequest::default()).await;
    assert!(steps.contains("a-juicefs ServesMounts") && steps.contains("a-s3 ServesMounts"), "{steps}");
    assert_eq!(server.names(Kind::Pod), ["a-juicefs", "a-s3", "p"]);

    server.patch(Kind::Pod, "p", succeeded(server.now()));
    eventually("the mount pods to go", async || server.names(Kind::Pod) == ["p"]).await;
}

#[tokio::test(start_paused = true)]
async fn waits_that_cannot_end_by_themselves_say_so_at_once() {
    let deletion = json!({"deletionTimestamp": "2040-01-01T00:00:00Z", "deletionGracePeriodSeconds": 21600});
    let server = ApiServer::new();
    server.put(node(NODE).with(json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})));
    server.put(service_pod("web"));
    server.put(task_pod("slow").with(json!({"metadata": deletion})));
    let message = "jobs.batch does not implement the scale subresource";
    let failed = json!({"type": "DisruptionAllowed", "status": "False", "reason": "SyncFailed", "message": message});
    server.put(budget(0).with(json!({"status": {"conditions": [failed]}})));
    let steps = dry_run(&Replica::start(&server).await, DrainNodeRequest::default()).await;
    assert!(steps.contains("slow NodeUnreachable"), "{steps}");
    assert!(steps.contains("never mends by itself") && steps.contains(message), "{steps}");
}

#[tokio::test(start_paused = true)]
async fn a_budgets_wait_gives_its_counts_and_its_cause() {
    let server = node_with([service_pod("web")]);
    server.put(budget(0));
    let replica = Replica::start(&server).await;
    let steps = first_steps(&replica, DrainNodeRequest::default()).await;
    assert!(steps.contains("with 1 healthy and 1 desired: the wait ends when more"), "{steps}");

    let condition =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/1 nodes. More."});
    let unplaced = json!({"spec": {"nodeName": null}, "status": {"phase": "Pending", "conditions": [condition], "containerStatuses": null}});
    server.put(service_pod("spare").with(unplaced));
    pass(1).await;
    let steps = first_steps(&replica, DrainNodeRequest::default()).await;
    assert!(steps.contains("spare can't be scheduled (0/1 nodes), so add capacity"), "{steps}");

    server.remove(Kind::Pod, "spare");
    server.patch(Kind::Node, NODE, json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}));
    pass(1).await;
    assert!(first_steps(&replica, DrainNodeRequest::default()).await.contains("the node is unreachable"));
}

#[tokio::test(start_paused = true)]
async fn with_force_off_a_request_is_refused_and_an_annotation_is_ignored() {
    let server = node_with([service_pod("web")]);
    server.put(budget(0));
    let zero = Some(duration(Duration::ZERO));
    let at_once = OverrideBudgets {
        grace_period: zero,
        interval: zero,
        min_pod_age: zero,
        min_ready_sibling_age: zero,
        min_unready_sibling_age: zero,
    };
    let replica = Replica::start_with(&server, server.link(), "features: {drain_past_budgets: false}").await;
    let request = DrainNodeRequest { node: NODE.into(), override_budgets: Some(at_once), ..Default::default() };
    let refusal = replica.client().drain_node(request).await.unwrap_err();
    assert!(refusal.code() == Code::FailedPrecondition && refusal.message().contains("features.drain_past_budgets"));

    let thresholds = r#"{"grace_period":"0s","interval":"0s","min_pod_age":"0s","min_ready_sibling_age":"0s","min_unready_sibling_age":"0s"}"#;
    let record = format!(
        r#"{{"version":1,"id":"a1","state":"draining","cordoned":true,"options":{{"override_budgets":{thresholds}}}}}"#
    );
    let annotations = json!({"podherd.dev/drain": record, "podherd.dev/drain-started": server.now()});
    server.patch(Kind::Node, NODE, json!({"metadata": {"annotations": annotations}, "spec": {"unschedulable": true}}));
    pass(600).await;
    assert!(first_steps(&replica, DrainNodeRequest::default()).await.contains("override_budgets is ignored"));
    assert_eq!(server.names(Kind::Pod), ["web"]);

    // The same annotation does work where nothing is off.
    replica.stop().await;
    let _replica = Replica::start(&server).await;
    pass(60).await;
    assert_eq!(server.names(Kind::Pod), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_feature_that_is_off_refuses_its_calls_and_the_rest_works() {
    let server = node_with([task_pod("task")]);
    let config = "features: {placement: false, spark_ui: false, jobs: false, logs: false, kill: false, sidecars: false, drain: false}";
    let replica = Replica::start_with(&server, server.link(), config).await;
    let mut client = replica.client();
    let (namespace, pod_name) = (NAMESPACE.to_owned(), "task".to_owned());
    let kill = KillTaskRequest { namespace: namespace.clone(), pod_name: pod_name.clone(), ..Default::default() };
    let logs = GetTaskLogsRequest { namespace: namespace.clone(), pod_name: pod_name.clone(), ..Default::default() };
    let sidecar = ShutdownSidecarRequest { namespace, pod_name, ..Default::default() };
    let refusals = [
        ("kill", client.kill_task(kill).await.unwrap_err()),
        ("logs", client.get_task_logs(logs).await.unwrap_err()),
        ("sidecars", client.shutdown_sidecar(sidecar).await.unwrap_err()),
        ("jobs", client.list_jobs(ListJobsRequest::default()).await.unwrap_err()),
        ("drain", client.drain_node(DrainNodeRequest { node: NODE.into(), ..Default::default() }).await.unwrap_err()),
        (
            "drain",
            client.drain_nodes(DrainNodesRequest { nodes: vec![NODE.into()], ..Default::default() }).await.unwrap_err(),
        ),
    ];
    for (feature, refusal) in refusals {
        let message = format!(
            "this podherd has features.{feature} switched off; its config file or its chart's values can switch that on"
        );
        assert_eq!((refusal.code(), refusal.message()), (Code::FailedPrecondition, &*message));
    }
    for kind in [Kind::Node, Kind::Job, Kind::Service, Kind::Budget] {
        assert!(replica.link.sent(Verb::List, kind).is_empty(), "{kind:?}");
    }
    server.patch(Kind::Pod, "task", succeeded(server.now()));
    pass(10).await;
    assert_eq!(replica.status("task").await, "SUCCEEDED (Completed)");
}
