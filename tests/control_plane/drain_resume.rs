//! `ResumeNodes`, on simulated nodes.

use futures::TryStreamExt;
use podherd::api::{ResumeStep::*, *};
use serde_json::{Value, json};
use tonic::{Code, Status, Streaming};

use crate::{drain_rig::Site, support::*};

async fn call(server: &Podherd, request: ResumeNodesRequest) -> Result<Streaming<ResumeNodesResponse>, Status> {
    Ok(server.client().await.resume_nodes(request).await?.into_inner())
}

async fn resume(server: &Podherd, request: ResumeNodesRequest) -> Result<Vec<ResumeStep>, Status> {
    within("the resumption", call(server, request).await?.map_ok(|step| step.step()).try_collect()).await
}

async fn until(steps: &mut Streaming<ResumeNodesResponse>, reason: &str) -> ResumeNodesResponse {
    loop {
        let step = within(reason, steps.message()).await.unwrap().unwrap_or_else(|| panic!("it ended before {reason}"));
        if step.reason == reason {
            return step;
        }
    }
}

fn named(node: &Value) -> ResumeNodesRequest {
    ResumeNodesRequest { nodes: vec![name(node).into()], ..Default::default() }
}

fn selected(label_selector: &str) -> ResumeNodesRequest {
    ResumeNodesRequest { label_selector: label_selector.into(), ..Default::default() }
}

#[tokio::test]
async fn nodes_are_resumed() {
    let cluster = Cluster::own(&[]).await;
    let server = &Podherd::start(&cluster, "drain: {max_heartbeat_age: 1h}").await;
    tokio::join!(
        its_own_cordon_is_lifted_and_its_marks_cleared(&cluster, server),
        another_cordon_is_lifted_only_on_request(&cluster, server),
        it_waits_for_health_and_for_enough_nodes(&cluster, server),
        an_empty_selection_is_refused(server),
    );
}

async fn its_own_cordon_is_lifted_and_its_marks_cleared(cluster: &Cluster, server: &Podherd) {
    let site = Site::new(cluster).await;
    cluster.patch(&site.node, json!({"metadata": {"labels": {"lifecycle-status": "ready"}}})).await;
    // The second drain finds the node cordoned and labelled, and must remember by whom.
    for _ in 0..2 {
        Draining::start(server, site.request()).await.done().await;
    }
    let drained = site.node_now().await;
    assert_eq!(
        resume(server, ResumeNodesRequest { dry_run: true, ..named(&site.node) }).await.unwrap(),
        [Planned, Ready]
    );
    site.assert_untouched(&drained).await;

    assert_eq!(resume(server, named(&site.node)).await.unwrap(), [Uncordoned, Ready, Done]);
    let node = site.node_now().await;
    assert_eq!(
        (&node["spec"]["unschedulable"], &node["metadata"]["labels"]),
        (&Value::Null, &json!({"lifecycle-status": "ready"}))
    );
    assert!(!node["metadata"]["annotations"].to_string().contains("podherd"), "{node:#}");
    assert_eq!(site.listed(server).await, None);

    assert!(server.cli(&["resume", site.name()]).await.status.success());
    site.assert_untouched(&node).await;
}

async fn another_cordon_is_lifted_only_on_request(cluster: &Cluster, server: &Podherd) {
    let site = Site::new(cluster).await;
    cluster.patch(&site.node, json!({"spec": {"unschedulable": true}})).await;
    site.task("task", json!({})).await;
    let mut drain = Draining::start(server, site.request()).await;

    assert_eq!(resume(server, named(&site.node)).await.unwrap(), [Skipped, Done]);
    assert_eq!(drain.ending().await.unwrap_err().code(), Code::Cancelled);
    assert_eq!(site.node_now().await["spec"]["unschedulable"], true);
    let insistent = ResumeNodesRequest { lift_other_cordons: true, ..named(&site.node) };
    assert_eq!(resume(server, insistent).await.unwrap(), [Uncordoned, Ready, Done]);
}

async fn it_waits_for_health_and_for_enough_nodes(cluster: &Cluster, server: &Podherd) {
    let join_pool =
        async || cluster.patch(&cluster.new_node().await, json!({"metadata": {"labels": {"pool": "night"}}})).await;
    let node = join_pool().await;
    let report = async |ready: &str, pressure: &str| {
        let ready = json!({"type": "Ready", "status": ready, "lastHeartbeatTime": "2020-01-01T00:00:00Z"});
        cluster.set_status(&node, json!({"conditions": [ready, {"type": "DiskPressure", "status": pressure}]})).await
    };
    report("False", "True").await;
    let hurried = ResumeNodesRequest { timeout: seconds(1), ..named(&node) };
    assert_fails(resume(server, hurried).await, Code::DeadlineExceeded, &format!("{} (NotReady)", name(&node)));

    let mut steps = call(server, ResumeNodesRequest { min_nodes: 2, ..selected("pool=night") }).await.unwrap();
    until(&mut steps, "TooFewNodes").await;
    report("True", "True").await;
    until(&mut steps, "DiskPressure").await;
    report("True", "False").await;
    until(&mut steps, "StaleHeartbeat").await;
    let metadata = json!({"namespace": "kube-node-lease", "name": name(&node)});
    let spec = json!({"renewTime": format!("{:.6}", jiff::Timestamp::now())});
    cluster
        .create(&json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}))
        .await;
    let ready = until(&mut steps, "Ready").await;
    assert_eq!((ready.ready, ready.wanted), (1, 2));
    join_pool().await;
    assert_eq!(until(&mut steps, "Resumed").await.ready, 2);
    assert_eq!(steps.message().await.unwrap(), None);
}

async fn an_empty_selection_is_refused(server: &Podherd) {
    for nothing in ["", " "] {
        assert_fails(resume(server, selected(nothing)).await, Code::InvalidArgument, "name the nodes");
    }
    assert_fails(resume(server, selected("pool in (")).await, Code::InvalidArgument, "label_selector");
    assert_fails(resume(server, selected("pool=none")).await, Code::NotFound, "no node matches");
    let nowhere = named(&json!({"metadata": {"name": "nowhere"}}));
    assert_fails(resume(server, nowhere.clone()).await, Code::NotFound, "there is no node nowhere");
    assert_fails(
        resume(server, ResumeNodesRequest { min_nodes: 2, ..nowhere }).await,
        Code::InvalidArgument,
        "min_nodes",
    );
}
