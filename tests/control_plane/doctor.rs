//! `podherd doctor`, and what `Diagnose` tells whom.

use podherd::api::DiagnoseRequest;
use serde_json::{Value, json};
use tonic::Code;

use crate::support::{command::*, pods::*, *};

/// The exit status and the JSON.
async fn doctor(server: &Podherd, flags: &str) -> (i32, Value) {
    let ran = run(&format!("doctor -o json --server {} {flags}", server.grpc)).await;
    (ran.status, serde_json::from_str(&ran.stdout).unwrap())
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    let found = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {report}"))
}

#[track_caller]
fn assert_check(report: &Value, name: &str, status: &str, text: &str) {
    let check = check(report, name);
    assert!(check["status"] == status && check.to_string().contains(text), "wanted {status} and {text:?}: {check}");
}

async fn start_with_sidecar(cluster: &Cluster, namespace: &str, name: &str, sidecar: Value, worker: Value) {
    let sidecar_name = sidecar["name"].as_str().unwrap().to_owned();
    let annotations = json!({"podherd.dev/main-container": "worker"});
    let extra = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [sidecar]}});
    let pod = cluster.create(&merged(task_on("nowhere", namespace, name), extra)).await;
    cluster.set_status(&pod, status("Running", &[("worker", worker), (&sidecar_name, running())])).await;
}

#[tokio::test]
async fn it_names_the_sidecars_that_could_not_be_stopped_and_what_podherd_lacks() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let hidden_port = merged(container("istio-proxy", ""), json!({"args": ["--statusPort=s3cret"]}));
    for (name, sidecar, worker) in [
        ("fine", container("istio-proxy", ""), running()),
        ("needs-exec", container("shipper", ""), running()),
        ("odd-port", hidden_port, running()),
        ("unknown", container("mystery", ""), exited(0)),
    ] {
        start_with_sidecar(&cluster, &namespace, name, sidecar, worker).await;
    }
    let rights = ["get pods", "list pods", "watch pods", "list events", "watch events", "patch pods"];
    let rights = [&rights[..], &["get pods/portforward", "create pods/portforward"]].concat();
    let kubeconfig = cluster.kubeconfig_with(None, Some(&cluster.token_with(&namespace, false, rules(&rights)).await));
    let config = "sidecars: {catalog: [{name: shipper, containers: [shipper], signal: TERM}]}";
    let server = Podherd::spawn(kubeconfig.path(), config, &["-n", &namespace, "--no-store"]).await.ready().await;

    let (status, report) = doctor(&server, "").await;
    assert_eq!((status, &report["ok"]), (1, &json!(false)));
    assert_check(&report, "podherd's permissions", "fail", "\"may not delete pods in the namespace");
    assert_check(&report, "podherd's permissions", "fail", "optional: may not list nodes, for placement");
    assert!(!check(&report, "podherd's permissions").to_string().contains("patch pods"));
    assert_check(&report, "your permissions", "skip", "authentication is off");
    assert_check(&report, "store", "warn", "a restart forgets verdicts");
    assert_check(&report, "sidecars", "warn", "4 running tasks with sidecars; podherd could not stop them in 3");
    let found = report["diagnosis"]["sidecars"]["unstoppable"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(found.map(|pod| json!([pod["podName"], pod["reason"], pod["workDone"]]))),
        json!([
            ["unknown", "SIDECAR_UNKNOWN", true],
            ["needs-exec", "API_SERVER_FORBADE", null],
            ["odd-port", "NO_WAY_TO_STOP", null]
        ])
    );
    assert!(!report.to_string().contains("s3cret"));

    let config = format!("{config}\nfeatures: {{kill: false, placement: false, sidecar_exec: false}}");
    let server = Podherd::spawn(kubeconfig.path(), &config, &["-n", &namespace]).await.ready().await;
    let (status, report) = doctor(&server, "").await;
    let permissions = check(&report, "podherd's permissions").to_string();
    assert_eq!(status, 0, "{report}");
    assert!(["delete pods", "nodes", "pods/exec"].iter().all(|off| !permissions.contains(off)), "{permissions}");
    assert_check(&report, "sidecars", "warn", "features.sidecar_exec switched off");
}

#[tokio::test]
async fn a_tenant_is_told_only_what_their_own_rights_show() {
    let (cluster, files) = (Cluster::shared().await, Files::new());
    let (own, other) = (cluster.new_namespace().await, cluster.new_namespace().await);
    start_with_sidecar(&cluster, &own, "mine", container("mystery", ""), running()).await;
    start_with_sidecar(&cluster, &other, "theirs", container("mystery", ""), running()).await;
    let token = files.write("token", &cluster.token_with(&own, false, rules(&["list pods"])).await);
    let config = "auth: {enabled: true, cache_for: 100ms}";
    let server = Podherd::spawn(&cluster.kubeconfig, config, &["-n", &own, "-n", &other]).await.ready().await;
    let as_tenant = async |flags: &str| doctor(&server, &format!("--token-file {token} {flags}")).await;

    let in_own = format!("-n {own}");
    let (_, report) = eventually("the right", async || Some(as_tenant(&in_own).await).filter(|it| it.0 == 0)).await;
    assert_check(&report, "your permissions", "warn", "may not delete pods");
    assert_check(&report, "sidecars", "warn", "/mine");
    assert_check(&report, "podherd's permissions", "ok", "were not checked");
    let shown = report["diagnosis"]["serverPermissions"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(shown.iter().map(|it| &it["permission"])),
        [&json!(format!("list pods in the namespace {own:?}"))]
    );
    assert_eq!(as_tenant(&format!("{in_own} --strict")).await.0, 1);

    for flags in [String::new(), format!("-n {other}")] {
        let (status, report) = as_tenant(&flags).await;
        assert_eq!(status, 1);
        assert_check(&report, "your permissions", "fail", "may make no call");
        assert_check(&report, "sidecars", "skip", "you may not list pods");
        assert!(!report.to_string().contains("theirs"));
    }
    assert_check(&as_tenant("-n a/b").await.1, "diagnosis", "fail", "is not valid");
    assert_check(&doctor(&server, "").await.1, "identity", "fail", "send a Kubernetes token");
    assert_fails(server.client().await.diagnose(DiagnoseRequest::default()).await, Code::Unauthenticated, "token");
}

#[tokio::test]
async fn it_fails_when_the_store_or_the_server_is_down() {
    let (cluster, database) = tokio::join!(Cluster::shared(), Postgres::start());
    let config = json!({"store": {"url": database.url()}}).to_string();
    let mut server = Podherd::confined(&cluster, &cluster.new_namespace().await, &config).await;
    let healthy = run(&format!("doctor --strict --server {}", server.grpc)).await;
    healthy.assert_prints("ok    store: PostgreSQL works");

    database.crash().await;
    let (status, report) = doctor(&server, "").await;
    assert_eq!(status, 1);
    assert_check(&report, "store", "fail", "store is down");
    assert!(!report.to_string().contains(DATABASE_PASSWORD));

    server.kill().await;
    let (status, report) = doctor(&server, "").await;
    assert_eq!(status, 1);
    assert_check(&report, "connection", "fail", "cannot reach podherd");
}

#[tokio::test]
async fn a_caller_has_only_its_share_of_diagnoses() {
    let cluster = Cluster::shared().await;
    let proxy = Proxy::to(cluster.address()).await;
    let (kubeconfig, namespace) = (cluster.kubeconfig_with(Some(&proxy.address), None), cluster.new_namespace().await);
    let server = Podherd::spawn(kubeconfig.path(), "limits: {diagnoses_per_caller: 1}", &["-n", &namespace]).await;
    let server = server.ready().await;
    let (mut first, mut second) = (server.client().await, server.client().await);

    proxy.set(Link::Stalled);
    let refused = tokio::select! {
        answer = first.diagnose(DiagnoseRequest::default()) => answer,
        answer = second.diagnose(DiagnoseRequest::default()) => answer,
    };
    assert_fails(refused, Code::ResourceExhausted, "limits.diagnoses_per_caller");
}
