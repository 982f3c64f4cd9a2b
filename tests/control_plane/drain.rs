//! Drains by one podherd, against the real Eviction API and controllers.

use std::collections::HashSet;

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{WatchEvent, WatchParams};
use podherd::api::{DrainStep::*, *};
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    drain_rig::*,
    support::{pods::merged, *},
};

/// No timer comes to the rescue of a drain that missed a change.
const CONFIG: &str = "drain: {retry_interval: 1h, termination_headroom: 1s}";

/// A control plane and a podherd for one test.
struct Rig {
    server: Podherd,
    cluster: Cluster,
}

impl Rig {
    async fn start() -> Self {
        let cluster = Cluster::own(&[]).await;
        Self { server: Podherd::start(&cluster, CONFIG).await, cluster }
    }

    /// Checks how many pods were deleted past a budget, by the metric and by the audit log. Stops podherd.
    async fn assert_forced(&self, pods: u8) {
        assert_eq!(self.server.metric("podherd_drain_forced_deletions_total").await, f64::from(pods));
        let lines = json_lines(&self.server.stop_and_read_log().await);
        assert_eq!(lines.iter().filter(|line| line["action"] == "force_delete").count(), usize::from(pods));
    }
}

#[tokio::test]
async fn a_deployment_never_drops_below_its_budget() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    const REPLICAS: u32 = 6;
    const MIN_AVAILABLE: usize = 4;
    let spare = site.cluster.new_node().await;
    site.workload("Deployment", REPLICAS, json!({})).await;
    let mut ready = HashSet::new();
    let mut version = String::new();
    for _ in 0..REPLICAS {
        let pod = site.place_next(&site.node).await;
        ready.insert(uid(&pod).to_owned());
        version = pod["metadata"]["resourceVersion"].as_str().unwrap().into();
    }
    site.budget("web", MIN_AVAILABLE as u32, REPLICAS).await;
    let api = kube::Api::<Pod>::namespaced(site.cluster.client.clone(), &site.namespace);
    let mut changes = std::pin::pin!(api.watch(&WatchParams::default(), &version).await.unwrap());

    let mut drain = Draining::start(server, site.request()).await;
    // The budget's slack is used before any replacement is ready.
    drain.until(|step| step.step() == Gone && step.remaining == MIN_AVAILABLE as i32).await;
    for _ in 0..REPLICAS {
        site.place_next(&spare).await;
    }
    drain.done().await;
    assert_eq!(drain.pods(Evicted).len(), REPLICAS as usize);

    let (original, mut lowest) = (ready.clone(), ready.len());
    while !ready.is_disjoint(&original) {
        let (pod, exists) = match within("a change", changes.try_next()).await.unwrap().unwrap() {
            WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (pod, true),
            WatchEvent::Deleted(pod) => (pod, false),
            WatchEvent::Bookmark(_) => continue,
            WatchEvent::Error(error) => panic!("{error:?}"),
        };
        let conditions = pod.status.and_then(|status| status.conditions).unwrap_or_default();
        let is_ready = conditions.iter().any(|it| it.type_ == "Ready" && it.status == "True");
        let uid = pod.metadata.uid.unwrap();
        ready.remove(&uid);
        ready.extend((exists && is_ready && pod.metadata.deletion_timestamp.is_none()).then_some(uid));
        lowest = lowest.min(ready.len());
    }
    assert_eq!(lowest, MIN_AVAILABLE);
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn a_budget_is_named_and_holds_until_it_allows() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let task = site.task("task", web()).await;
    site.service("free", json!({})).await;
    let budget = site.budget("web-budget", 1, 1).await;
    let mut watcher = Watcher::synced(server, in_namespace(&site.namespace)).await;

    let mut drain = Draining::start(server, DrainNodeRequest { wait_for_tasks: seconds(0), ..site.request() }).await;
    let wait = drain.waits("task", "DisruptionBudget").await;
    assert!(wait.contains("web-budget") && wait.contains("override_budgets"), "{wait}");
    drain.step(Gone, "free").await;
    site.assert_untouched(&task).await;
    let node = site.node_now().await;
    assert_eq!(
        (&node["spec"]["unschedulable"], &node["metadata"]["labels"]["lifecycle-status"]),
        (&json!(true), &json!("draining"))
    );
    let listed = site.listed(server).await.unwrap();
    assert_eq!((listed.state(), listed.remaining, &listed.holds[0].message), (DrainState::Draining, 1, &wait));
    let table = String::from_utf8(server.cli(&["drains"]).await.stdout).unwrap();
    assert!(table.contains(site.name()) && table.contains(&wait), "{table}");

    drop(drain);
    site.cluster.patch(&budget, json!({"spec": {"minAvailable": 0}})).await;
    let verdict = watcher.verdict("task").await;
    assert_eq!((outcome(&verdict), verdict.retryable), ((TaskState::Killed, "NodeDrained"), true));
    site.until_event("Drained").await;
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn two_budgets_hold_a_pod_until_a_second_call_escalates() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let pod = site.service("twice", web()).await;
    site.budget("first", 0, 1).await;
    site.budget("second", 0, 1).await;
    let budgets_are_cached = async || {
        let mut plan = Draining::start(server, DrainNodeRequest { dry_run: true, ..site.request() }).await;
        plan.ending().await.unwrap();
        plan.pods(Waiting).first().map(drop)
    };
    eventually("both budgets to be cached", budgets_are_cached).await;

    let mut first = Draining::start(server, site.request()).await;
    assert!(first.waits("twice", "SeveralBudgets").await.contains("first, second"));
    let started = site.listed(server).await.unwrap().start_time;

    let by_default = DrainNodeRequest { override_budgets: Some(OverrideBudgets::default()), ..site.request() };
    let mut second = Draining::start(server, by_default).await;
    let wait = second.until(|step| step.until.is_some()).await;
    assert!(wait.message.contains("grace_period until") && wait.message.contains("min_pod_age until"), "{wait:?}");
    first.step(OptionsChanged, "").await;
    assert_eq!(site.listed(server).await.unwrap().start_time, started);
    site.assert_untouched(&pod).await;

    let mut third =
        Draining::start(server, DrainNodeRequest { override_budgets: force_every(0), ..site.request() }).await;
    for caller in [&mut first, &mut second, &mut third] {
        caller.done().await;
        assert_eq!(caller.pods(Forced), ["twice"]);
    }
    site.until_event("DrainForced").await;
    rig.assert_forced(1).await;
}

#[tokio::test]
async fn a_stateful_pod_recreated_under_its_name_is_left_alone() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    site.workload("StatefulSet", 1, json!({})).await;
    let old = site.place_next(&site.node).await;
    let task = site.task("task", json!({})).await;

    let mut drain = Draining::start(server, site.request()).await;
    let new = site.place_next(&site.cluster.new_node().await).await;
    assert!(name(&new) == name(&old) && uid(&new) != uid(&old));
    assert_eq!(drain.step(Gone, "web-0").await.uid, uid(&old));
    site.cluster.delete(&task, None).await;
    drain.done().await;
    site.assert_untouched(&new).await;
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn a_finalizer_is_named() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let pod = site.service("kept", json!({"metadata": {"finalizers": ["example.com/keep"]}})).await;
    let mut drain = Draining::start(server, site.request()).await;
    assert!(drain.waits("kept", "Finalizer").await.contains("example.com/keep"));
    site.cluster.patch(&pod, json!({"metadata": {"finalizers": null}})).await;
    drain.done().await;
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn a_node_with_no_kubelet_is_explained_and_times_out() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    site.service("stuck", json!({"spec": {"terminationGracePeriodSeconds": 1}})).await;
    let mut drain = Draining::start(server, site.request()).await;
    drain.waits("stuck", "StuckTerminating").await;
    site.cluster.set_status(&site.node, json!({"conditions": [{"type": "Ready", "status": "Unknown"}]})).await;
    drain.waits("stuck", "NodeUnreachable").await;

    let mut bounded = Draining::start(server, DrainNodeRequest { timeout: seconds(1), ..site.request() }).await;
    for caller in [&mut drain, &mut bounded] {
        assert_fails(caller.ending().await, Code::DeadlineExceeded, "/stuck (NodeUnreachable)");
    }
    site.until_event("DrainTimedOut").await;
    assert_eq!(site.node_now().await["spec"]["unschedulable"], true);
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn a_pod_that_tolerates_the_cordon_is_not_chased_for_ever() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    // Its grace period keeps the node from being empty between one pod and the next.
    let spec =
        json!({"nodeName": site.name(), "tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 600});
    site.workload("Deployment", 1, spec).await;
    eventually("its pod", async || site.pods().await.pop()).await;

    let mut drain = Draining::start(server, site.request()).await;
    let wait = drain.until(|step| step.reason == "KeepsReturning").await;
    assert!(wait.message.contains("ReplicaSet web-") && wait.message.contains("tolerates the cordon"), "{wait:?}");
    for pod in site.pods().await {
        if name(&pod) == wait.pod_name {
            site.cluster.patch(&pod, json!({"metadata": {"labels": {"cluster.x-k8s.io/drain": "skip"}}})).await;
        } else {
            site.cluster.delete(&pod, Some(0)).await;
        }
    }
    drain.done().await;
    assert_eq!((drain.pods(Evicted).len(), drain.pods(Skipped)), (3, vec![wait.pod_name.as_str()]));
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn a_denial_is_never_forced_and_leaves_no_mark() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let pod = site.task("guarded", json!({})).await;
    site.service("other", json!({"spec": {"priorityClassName": priority_class(&site, 10).await}})).await;
    deny_evictions(site.cluster, &pod).await;
    let mut watcher = Watcher::synced(server, in_namespace(&site.namespace)).await;

    let request = DrainNodeRequest { wait_for_tasks: seconds(0), override_budgets: force_every(0), ..site.request() };
    let mut drain = Draining::start(server, request).await;
    assert!(drain.waits("guarded", "AdmissionDenied").await.contains("a backup is running"));
    drain.step(Gone, "other").await;

    let unmarked = site.cluster.current(&pod).await.unwrap();
    let denials = async || server.metric("podherd_drain_evictions_total{cluster=\"default\",answer=\"Denied\"").await;
    let before = denials().await;
    eventually("another try", async || (denials().await > before).then_some(())).await;
    site.assert_untouched(&unmarked).await;

    site.cluster.delete(&pod, None).await;
    assert_eq!(outcome(&watcher.verdict("guarded").await), (TaskState::Killed, "Deleted"));
    drain.done().await;
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn a_dry_run_gives_the_plan_and_changes_nothing() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let annotated = |key: &str| json!({"metadata": {"annotations": {key: "true"}}});
    let always = json!({"spec": {"restartPolicy": "Always"}});
    let finished = site.task("finished", json!({})).await;
    let pods = [
        site.task("bare", always.clone()).await,
        site.task("daemon", merged(always, owned_by("DaemonSet"))).await,
        site.cluster.set_status(&finished, pods::status("Succeeded", &[("worker", pods::exited(0))])).await,
        site.service("marked", annotated("karpenter.sh/do-not-disrupt")).await,
        site.service("mirror", annotated("kubernetes.io/config.mirror")).await,
        site.service("scratch", json!({"spec": {"volumes": [{"name": "tmp", "emptyDir": {}}]}})).await,
        site.task("task", json!({})).await,
    ];
    let mut plan = Draining::start(server, DrainNodeRequest { dry_run: true, ..site.request() }).await;
    plan.ending().await.unwrap();
    let expected = [
        (Planned, "", "Cordon"),
        (Waiting, "bare", "Unmanaged"),
        (Skipped, "daemon", "DaemonSet"),
        (Skipped, "finished", "Finished"),
        (Waiting, "marked", "DoNotDisrupt"),
        (Skipped, "mirror", "Mirror"),
        (Planned, "scratch", "Evict"),
        (Warning, "scratch", "EmptyDir"),
        (Waiting, "task", "RunningTask"),
    ];
    assert_eq!(Vec::from_iter(plan.steps.iter().map(|it| (it.step(), &*it.pod_name, &*it.reason))), expected);
    assert_eq!(site.listed(server).await, None);
    assert!(site.is_in_service().await);
    for pod in &pods {
        site.assert_untouched(pod).await;
    }

    let flags = ["--wait-for-tasks=0", "--evict-unmanaged", "--override-markers"];
    let output = server.cli(&[&["drain", site.name()], flags.as_slice()].concat()).await;
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.matches("EVICTED").count() == 4, "{output:?}");
    assert_eq!(Vec::from_iter(site.pods().await.iter().map(name)), ["daemon", "finished", "mirror"]);
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn tasks_finish_first_and_latecomers_are_taken() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let running = site.task("running", json!({})).await;
    let pending = site.cluster.create(&pods::task_on(site.name(), &site.namespace, "pending")).await;
    let mut drain = Draining::start(server, site.request()).await;
    for task in ["running", "pending"] {
        assert!(drain.waits(task, "RunningTask").await.contains("wait_for_tasks"));
    }
    let late = merged(pods::task_on(site.name(), &site.namespace, "late"), owned_by("Widget"));
    site.cluster
        .create(&merged(late, json!({"spec": {"restartPolicy": "Always", "terminationGracePeriodSeconds": 0}})))
        .await;
    drain.step(Gone, "late").await;
    for task in [running, pending] {
        site.assert_untouched(&task).await;
        site.cluster.set_status(&task, pods::status("Succeeded", &[("worker", pods::exited(0))])).await;
    }
    drain.done().await;
    assert_eq!((drain.pods(Evicted), drain.pods(Gone).len()), (vec!["late"], 3));
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn a_finished_task_keeps_its_helper_and_its_pod() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let mut watcher = Watcher::synced(server, in_namespace(&site.namespace)).await;
    let mut finished = Vec::new();
    // Nothing says how to stop the second, and a simulated node could not.
    for (pod, companion) in [("helped", "airflow-xcom-sidecar"), ("followed", "mystery")] {
        let annotations = json!({"podherd.dev/sidecars": "mystery"});
        let extra = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [pods::container(companion, "true")]}});
        let status = pods::status("Running", &[("worker", pods::exited(0)), (companion, pods::running())]);
        finished.push(site.cluster.set_status(&site.task(pod, extra).await, status).await);
        watcher.in_state(pod, TaskState::Succeeded).await;
    }
    let mut drain = Draining::start(server, site.request()).await;
    assert!(drain.waits("helped", "RunningHelper").await.contains("airflow-xcom-sidecar"));
    assert!(drain.waits("followed", "SidecarNotStopped").await.contains("wait_for_tasks"));
    for pod in &finished {
        site.assert_untouched(pod).await;
    }
    Draining::start(server, DrainNodeRequest { wait_for_tasks: seconds(0), ..site.request() }).await.done().await;
    assert!(site.pods().await.is_empty());
    rig.assert_forced(0).await;
}

async fn priority_class(site: &Site<'_>, value: i32) -> String {
    let metadata = json!({"name": unique("class")});
    let class =
        json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": metadata, "value": value});
    site.cluster.create(&class).await;
    let probe =
        merged(pods::task(&site.namespace, "probe", "true"), json!({"spec": {"priorityClassName": name(&class)}}));
    let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", site.namespace);
    eventually("admission to know the class", async || site.cluster.try_request("POST", &path, &probe).await.ok())
        .await;
    name(&class).into()
}

#[tokio::test]
async fn pods_go_by_priority_and_critical_ones_last() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let class = |name: &str| json!({"spec": {"priorityClassName": name}});
    let critical = site.service("a-critical", class("system-cluster-critical")).await;
    site.service("b-high", class(&priority_class(&site, 1000).await)).await;
    let low = site.service("c-low", json!({"spec": {"terminationGracePeriodSeconds": 600}})).await;
    let task = site.task("task", json!({})).await;
    Watcher::open(server, in_namespace(&site.namespace)).await.in_state("task", TaskState::Running).await;

    let mut drain = Draining::start(server, site.request()).await;
    drain.step(Gone, "b-high").await;
    site.cluster.delete(&task, None).await;
    drain.step(Gone, "task").await;
    drain.waits("a-critical", "SystemCritical").await;
    site.assert_untouched(&critical).await;
    site.cluster.delete(&low, Some(0)).await;
    drain.done().await;
    assert_eq!(drain.pods(Evicted), ["c-low", "b-high", "a-critical"]);
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn volumes_are_awaited_but_for_those_of_pods_that_stay() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let (volume, modes, size) = (unique("volume"), ["ReadWriteOnce"], json!({"storage": "1Gi"}));
    let csi = json!({"driver": "csi.example.com", "volumeHandle": "logs"});
    let spec = json!({"accessModes": modes, "capacity": size, "csi": csi});
    site.cluster
        .create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}))
        .await;
    let metadata = json!({"namespace": site.namespace, "name": "logs"});
    let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": volume});
    site.cluster
        .create(&json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}))
        .await;
    let mount = json!({"spec": {"volumes": [{"name": "logs", "persistentVolumeClaim": {"claimName": "logs"}}]}});
    site.task("daemon", merged(owned_by("DaemonSet"), mount)).await;
    let attach = async |handles: &[&str]| {
        let entry = |handle| json!({"name": format!("kubernetes.io/csi/csi.example.com^{handle}"), "devicePath": ""});
        site.cluster
            .set_status(&site.node, json!({"volumesAttached": Value::from_iter(handles.iter().map(entry))}))
            .await
    };
    attach(&["logs", "data"]).await;

    let mut drain = Draining::start(server, DrainNodeRequest { wait_for_volumes: Some(true), ..site.request() }).await;
    drain
        .until(|step| {
            step.reason == "VolumesAttached" && step.message.ends_with(": kubernetes.io/csi/csi.example.com^data")
        })
        .await;
    attach(&["logs"]).await;
    drain.done().await;
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn a_drain_ends_by_cancellation_uncordon_or_deletion() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let task = site.task("task", json!({})).await;
    let start = async || {
        let mut drain = Draining::start(server, site.request()).await;
        assert_eq!(drain.step(Cordoned, "").await.reason, "Started");
        drain.waits("task", "RunningTask").await;
        drain
    };
    let mut drain = start().await;
    for _ in 0..2 {
        assert!(server.cli(&["drain", site.name(), "--cancel"]).await.status.success());
    }
    assert_fails(drain.ending().await, Code::Cancelled, "stays cordoned");
    assert_eq!(site.listed(server).await.unwrap().state(), DrainState::Cancelled);
    assert_eq!(site.node_now().await["spec"]["unschedulable"], true);

    let mut drain = start().await;
    site.cluster.patch(&site.node, json!({"spec": {"unschedulable": null}})).await;
    assert_fails(drain.ending().await, Code::Cancelled, "uncordoned");
    eventually("the marks to be cleared", async || site.is_in_service().await.then_some(())).await;

    let mut drain = start().await;
    site.assert_untouched(&task).await;
    site.cluster.delete(&site.node, None).await;
    assert_fails(drain.ending().await, Code::NotFound, "was deleted");
    rig.assert_forced(0).await;
}

#[tokio::test]
async fn bad_input_is_refused() {
    let rig = Rig::start().await;
    let server = &rig.server;
    let site = Site::new(&rig.cluster).await;
    let call = async |server, request| Draining::call(server, request).await.map(drop);
    assert_fails(call(server, drain_of("")).await, Code::InvalidArgument, "node: a name is required");
    assert_fails(call(server, drain_of("../pods")).await, Code::InvalidArgument, "is not valid");
    assert_fails(call(server, drain_of("nowhere")).await, Code::NotFound, "there is no node nowhere");
    let negative = Some(prost_types::Duration { seconds: -1, nanos: 0 });
    assert_fails(
        call(server, DrainNodeRequest { timeout: negative, ..site.request() }).await,
        Code::InvalidArgument,
        "timeout",
    );
    let cancel = CancelDrainRequest { node: site.name().into(), ..Default::default() };
    assert_fails(server.client().await.cancel_drain(cancel).await, Code::NotFound, "has no drain");
    let confined = Podherd::confined(site.cluster, &site.namespace, "").await;
    assert_fails(call(&confined, site.request()).await, Code::FailedPrecondition, "all namespaces");
    assert!(site.is_in_service().await);

    let store = |record: &str| {
        site.cluster.patch(&site.node, json!({"metadata": {"annotations": {"podherd.dev/drain": record}}}))
    };
    store(r#"{"version": 3}"#).await;
    assert_fails(call(server, site.request()).await, Code::FailedPrecondition, "newer podherd");
    store("{damaged").await;
    Draining::start(server, site.request()).await.done().await;
    rig.assert_forced(0).await;
}
