//! `--kubeconfig`, through the API server's and the kubelet's real port-forward.
//!
//! Each replica is a podherd process, behind an idle pod on the node's network. So a replica can die while its pod
//! still counts as ready, as happens between two probes.

use serde_json::{Value, json};

use crate::support::{command::*, pods::*, *};

async fn start_pod_for(cluster: &Cluster, namespace: &str, name: &str, server: &Podherd) {
    let port: u16 = server.grpc.rsplit_once(':').unwrap().1.parse().unwrap();
    let mut pod = merged(task(namespace, name, UNTIL_TERM), json!({"spec": {"hostNetwork": true}}));
    pod["metadata"]["labels"] = json!({"app": "podherd"});
    pod["spec"]["containers"][0]["ports"] = json!([{"name": "grpc", "containerPort": port}]);
    cluster.create(&pod).await;
    let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    eventually("a ready pod", async || {
        cluster.current(&pod).await?["status"]["conditions"].as_array()?.iter().any(is_ready).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_watch_through_a_port_forward_moves_to_another_replica() {
    let (cluster, files) = (Cluster::shared().await, Files::new());
    let namespace = cluster.new_namespace().await;
    files.issue("server", &format!("podherd.{namespace}.svc"));
    let config = json!({"auth": {"enabled": true}, "tls": files.server_tls()}).to_string();
    let start = async |name: &str| {
        let server = Podherd::confined(&cluster, &namespace, &config).await;
        start_pod_for(&cluster, &namespace, name, &server).await;
        server
    };
    let rights = ["get services", "list pods", "watch pods", "get pods/portforward", "create pods/portforward"];
    let rights = [&rights[..], &["get configmaps", "get secrets"]].concat();
    let token = cluster.token_with(&namespace, false, rules(&rights)).await;
    let (mut first, _second) = tokio::join!(start("podherd-0"), start("podherd-1"));
    let create = async |kind: &str, name: &str, rest: Value| {
        let object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"namespace": namespace, "name": name}});
        cluster.create(&merged(object, rest)).await
    };
    let ports = json!([{"name": "tls", "port": 50051, "targetPort": "grpc"}]);
    create("Service", "podherd", json!({"spec": {"selector": {"app": "podherd"}, "ports": ports}})).await;
    let kubeconfig = files.kubeconfig(&cluster, json!({"token": token}), json!({"namespace": namespace}));
    let flags = format!("--kubeconfig {kubeconfig} --service {namespace}");

    let authority = json!({"ca.crt": files.read("server-ca.pem")});
    run(&format!("get {flags}")).await.assert_fails("you can read no ca.crt in the ConfigMap");
    run(&format!("get {flags} --ca-file {}", files.path("server-ca.pem"))).await.assert_prints("podherd-1");
    create("Secret", "podherd", json!({"stringData": authority})).await;
    run(&format!("doctor {flags}")).await.assert_prints("by the CA in the Secret");
    create("ConfigMap", "podherd-ca", json!({"data": authority})).await;
    run(&format!("doctor {flags}")).await.assert_prints("by the CA in the ConfigMap");

    let mut watch = LongCommand::start(&format!("watch {flags}"));
    watch.until("synced").await;
    first.kill().await;
    watch.until("reset").await;
    cluster.create(&task_on("nowhere", &namespace, "later")).await;
    watch.until("later").await;
}
