//! The commands of docs/grpcurl.md.

use serde_json::json;

use crate::{
    support::{pods::*, *},
    watch::start_task,
};

#[tokio::test]
async fn every_command_on_the_page_prints_what_it_shows() {
    let cluster = Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await;
    let extra = json!({"metadata": {"labels": {"app": "etl"}}, "spec": {"containers": [container("istio-proxy", "")]}});
    let report = cluster.create(&merged(task_on("node-1", "default", "report"), extra)).await;
    cluster.set_status(&report, status("Running", &[("worker", exited(0)), ("istio-proxy", running())])).await;
    start_task(&cluster, "default", "backfill").await;
    cluster.create(&task_on("node-2", "default", "training")).await;
    let ready = json!({"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now()}]});
    cluster.create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-2"}, "status": ready})).await;
    let server = Podherd::start(&cluster, "drain: {max_heartbeat_age: 1h}").await;

    let blocks =
        include_str!("../../docs/grpcurl.md").split("```console").skip(1).map(|rest| rest.split("```").next().unwrap());
    let examples: Vec<_> =
        blocks.flat_map(|block| block.split("\n$ ").skip(1)).map(|it| it.split_once('\n').unwrap()).collect();
    assert_eq!(examples.len(), 14);
    for (command, shown) in examples {
        let script = format!("{} 2>&1", command.replace("127.0.0.1:50051", &server.grpc));
        let output = within(command, tokio::process::Command::new("sh").args(["-c", &script]).output()).await.unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        let mut rest = printed.as_str();
        for piece in shown.split(['\n', '…']).map(str::trim) {
            rest = rest.split_once(piece).unwrap_or_else(|| panic!("{command}\nlacks {piece:?}:\n{printed}")).1;
        }
    }
}
