//! ShutdownSidecar's guards and waits. The pods' node does not exist, so the API server refuses
//! every port-forward, and the tests write the exits.

use podherd::api::{ShutdownSidecarRequest, SidecarStep};
use serde_json::{Value, json};
use tonic::Code;

use crate::support::{pods::*, *};

/// Goes on asking until the test has played the kubelet.
const TIRELESS: &str = "sidecars: {tries: 10000, retry_delay: 100ms}";

struct Stage {
    cluster: Cluster,
    namespace: String,
}

impl Stage {
    async fn new() -> Self {
        let cluster = Cluster::shared().await;
        Self { namespace: cluster.new_namespace().await, cluster }
    }

    async fn serve(&self, config: &str) -> Podherd {
        Podherd::confined(&self.cluster, &self.namespace, config).await
    }

    /// A pod with a `worker` and an `istio-proxy` in these states.
    async fn pod(&self, name: &str, worker: Value, proxy: Value, extra: Value) -> Value {
        let sidecar = json!({"spec": {"containers": [container("istio-proxy", "true")]}});
        let pod = merged(merged(task_on("no-such-node", &self.namespace, name), sidecar), extra);
        self.set(&self.cluster.create(&pod).await, worker, proxy).await
    }

    async fn finished(&self, name: &str, extra: Value) -> Value {
        self.pod(name, exited(0), running(), extra).await
    }

    async fn set(&self, pod: &Value, worker: Value, proxy: Value) -> Value {
        self.cluster.set_status(pod, status("Running", &[("istio-proxy", proxy), ("worker", worker)])).await
    }
}

#[tokio::test]
async fn bad_requests_say_what_is_wrong() {
    let stage = Stage::new().await;
    let server = stage.serve("").await;
    let pod = stage.pod("busy", running(), running(), json!({})).await;
    type Edit = fn(&mut ShutdownSidecarRequest);
    let cases: [(Edit, Code, &str, &str); 9] = [
        (|it| it.namespace.clear(), Code::InvalidArgument, "INVALID_FIELD", "namespace: a name is required"),
        (|it| it.pod_name = "busy/exec".into(), Code::InvalidArgument, "INVALID_FIELD", "pod_name: \"busy/exec\""),
        (|it| it.containers = vec!["a b".into()], Code::InvalidArgument, "INVALID_FIELD", "containers: \"a b\""),
        (|it| it.containers = vec!["other".into()], Code::InvalidArgument, "INVALID_FIELD", "no container other"),
        (|it| it.namespace = "other".into(), Code::FailedPrecondition, "NAMESPACE_NOT_WATCHED", "other"),
        (|it| it.pod_name = "absent".into(), Code::NotFound, "POD_NOT_FOUND", "/absent"),
        (|it| it.uid = "another".into(), Code::NotFound, "POD_NOT_FOUND", "another pod has its name"),
        (
            |it| it.containers = vec!["worker".into()],
            Code::FailedPrecondition,
            "NOT_A_SIDECAR",
            "main container worker",
        ),
        (|_| (), Code::FailedPrecondition, "WORK_NOT_DONE", "the main container worker still runs"),
    ];
    for (edit, code, reason, text) in cases {
        let mut request = shutdown_of(&pod);
        edit(&mut request);
        Shutdown::run(&server, request).await.assert_failed(code, reason, text);
    }
}

#[tokio::test]
async fn a_read_only_server_allows_the_dry_run_alone() {
    let stage = Stage::new().await;
    let server = stage.serve("{read_only: true, sidecars: {auto: {enabled: true}}}").await;
    stage.finished("done", json!({})).await;
    let command = ["shutdown-sidecar", "done", "-n", &stage.namespace];

    let dry = server.cli(&[&command[..], &["--dry-run"]].concat()).await;
    let text = String::from_utf8_lossy(&dry.stdout);
    assert!(dry.status.success() && text.lines().count() == 2, "{dry:?}");
    assert!(text.contains("PLANNED    istio-proxy: POST /quitquitquit on port 15020"), "{text}");
    assert!(text.ends_with("DONE       would stop istio-proxy\n"), "{text}");

    let real = server.cli(&command).await;
    assert!(!real.status.success() && String::from_utf8_lossy(&real.stderr).contains("read-only"), "{real:?}");
    let log = server.stop_and_read_log().await;
    assert!(log.contains("stops no sidecars automatically") && !log.contains("took the lease"));
}

#[tokio::test]
async fn missing_permissions_are_named() {
    let stage = Stage::new().await;
    let rules = json!([{"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["get", "list", "watch"]}]);
    let token = stage.cluster.token_with(&stage.namespace, false, rules).await;
    let kubeconfig = stage.cluster.kubeconfig_with(None, Some(&token));
    let server = Podherd::spawn(kubeconfig.path(), "", &["--namespace", &stage.namespace]).await.ready().await;
    let call = Shutdown::run(&server, shutdown_of(&stage.finished("done", json!({})).await)).await;
    for permission in ["`get` and `create` on pods/portforward", "`get` and `create` on pods/exec"] {
        call.assert_failed(Code::PermissionDenied, "API_SERVER_FORBADE", permission);
    }
}

#[tokio::test]
async fn a_sidecar_is_waited_for_and_callers_share_its_shutdown() {
    let stage = Stage::new().await;
    let server = stage.serve(TIRELESS).await;
    let pod = stage.pod("late", exited(0), json!({"waiting": {"reason": "ContainerCreating"}}), json!({})).await;
    let mut first = Shutdown::begin(&server, shutdown_of(&pod)).await;
    first.until(SidecarStep::Waiting).await;
    stage.set(&pod, exited(0), running()).await;
    first.until(SidecarStep::Retrying).await;
    let seen_by_first = std::mem::take(&mut first.steps);
    drop(first);

    let second = Shutdown::begin(&server, shutdown_of(&pod)).await;
    let by_name = ShutdownSidecarRequest { containers: vec!["istio-proxy".into()], ..shutdown_of(&pod) };
    let queued = Shutdown::begin(&server, by_name).await;
    stage.set(&pod, exited(0), exited(0)).await;
    let (second, queued) = (second.finish().await, queued.finish().await);
    let afterwards = Shutdown::run(&server, shutdown_of(&pod)).await;
    assert!(second.steps.starts_with(&seen_by_first), "{second}");
    assert!(queued.having(SidecarStep::Requested).is_empty() && afterwards.steps.len() == 2, "{queued} {afterwards}");
    for call in [second, queued, afterwards] {
        call.assert_stopped(&[("istio-proxy", 0)]);
    }
}

#[tokio::test]
async fn the_pod_is_judged_again_between_tries() {
    let stage = Stage::new().await;
    let server = stage.serve(TIRELESS).await;
    let begin = async |name| {
        let pod = stage.finished(name, json!({})).await;
        let mut call = Shutdown::begin(&server, shutdown_of(&pod)).await;
        call.until(SidecarStep::Retrying).await;
        (pod, call)
    };
    let ((replaced, of_replaced), (promoted, of_promoted), (tidied, of_tidied)) =
        tokio::join!(begin("replaced"), begin("promoted"), begin("tidied"));

    // While podherd is frozen, it can see no state in between.
    server.signal("STOP").await;
    stage.cluster.delete(&replaced, Some(0)).await;
    stage.finished("replaced", json!({})).await;
    let now_main = json!({"metadata": {"annotations": {"podherd.dev/main-container": "istio-proxy"}}});
    stage.cluster.patch(&promoted, now_main).await;
    stage.set(&tidied, exited(0), exited(0)).await;
    stage.cluster.delete(&tidied, Some(0)).await;
    server.signal("CONT").await;

    of_replaced.finish().await.assert_failed(Code::NotFound, "POD_NOT_FOUND", "before istio-proxy was seen to stop");
    of_promoted.finish().await.assert_failed(Code::FailedPrecondition, "NOT_A_SIDECAR", "main container istio-proxy");
    of_tidied.finish().await.assert_stopped(&[("istio-proxy", 0)]);
}

#[tokio::test]
async fn a_sidecar_that_never_starts_ends_the_call() {
    let stage = Stage::new().await;
    let server = stage.serve("sidecars: {start_timeout: 1s}").await;
    let pod = stage.pod("stuck", exited(0), json!({"waiting": {"reason": "ImagePullBackOff"}}), json!({})).await;
    let call = Shutdown::run(&server, shutdown_of(&pod)).await;
    call.assert_failed(Code::DeadlineExceeded, "SIDECAR_NOT_STARTED", "ImagePullBackOff");
}

#[tokio::test]
async fn automatic_mode_keeps_to_its_pods_and_reports_one_that_resists() {
    let (stage, elsewhere) = (Stage::new().await, Stage::new().await);
    let labelled = |labels: Value| json!({"metadata": {"labels": labels}});
    let chosen = || labelled(json!({"team": "etl", "batch.kubernetes.io/job-name": "job"}));
    stage.finished("other-team", merged(chosen(), labelled(json!({"team": "web"})))).await;
    stage.finished("other-profile", labelled(json!({"team": "etl"}))).await;
    elsewhere.finished("other-namespace", chosen()).await;
    let auto = json!({"enabled": true, "namespaces": [stage.namespace], "selector": "team=etl", "profiles": ["job"], "backoff": "100ms", "concurrency": 1});
    let config = json!({"namespaces": [stage.namespace, elsewhere.namespace], "sidecars": {"tries": 1, "request_timeout": "100ms", "auto": auto}});
    let server = Podherd::start(&stage.cluster, &config.to_string()).await;

    let pod = stage.finished("resists", chosen()).await;
    assert!(shutdown_warning(&stage.cluster, &pod).await.starts_with("istio-proxy did not stop"));
    let resisting = async |count| (server.metric("podherd_sidecar_resisting_pods").await == count).then_some(());
    eventually("the gauge to rise", async || resisting(1.0).await).await;
    let actions = || json_lines(&server.log_so_far()).into_iter().filter(|line| line["action"] == "shutdown_sidecars");
    eventually("a second attempt", async || actions().nth(1)).await;
    assert!(actions().all(|line| line["pod"] == "resists" && line["target"] == "audit"), "{}", server.log_so_far());

    stage.set(&pod, exited(0), exited(0)).await;
    eventually("the gauge to fall", async || resisting(0.0).await).await;
}
