//! podherd's clock jumps by an hour, and the cluster's does not.

use std::time::Duration;

use jiff::SignedDuration;

use crate::{drains::node_with, support::*};

const HOUR: SignedDuration = SignedDuration::from_hours(1);

/// Returns a replica one second before its clock jumps.
async fn before_step(server: &ApiServer, step: SignedDuration, config: &str) -> Replica {
    let clock = server.clock().stepping(step, Duration::from_secs(10));
    let ready = tokio::time::sleep(Duration::from_secs(9));
    let replica = Replica::start_on(clock, server.link(), config).await;
    ready.await;
    replica
}

/// The success of this pod waits 3 s for an Event that would show that the kubelet stopped it.
fn probed_pod() -> serde_json::Value {
    let container = json!({"name": "main", "livenessProbe": {"exec": {"command": ["true"]}}});
    task_pod("p").with(json!({"spec": {"containers": [container]}}))
}

#[tokio::test(start_paused = true)]
async fn a_step_stretches_and_cuts_neither_a_verdicts_wait_nor_the_retention() {
    for step in [-HOUR, HOUR] {
        let server = ApiServer::new();
        server.put(probed_pod());
        server.put(task_pod("gone").with(succeeded(server.now())));
        let replica = before_step(&server, step, "tasks: {retention: 60s}").await;
        server.patch(Kind::Pod, "p", succeeded(server.now()));
        server.remove(Kind::Pod, "gone");

        pass(4).await;
        assert_eq!(replica.status("p").await, "SUCCEEDED (Completed)", "{step}");
        pass(55).await;
        assert_eq!(replica.pod_names().await.len(), 2, "{step}");
        pass(2).await;
        assert_eq!(replica.pod_names().await, ["p"], "{step}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_forward_during_or_before_the_wait_for_an_event_makes_no_false_success() {
    for exit_after in [0, 5] {
        let server = ApiServer::new();
        let pod = server.put(probed_pod());
        let replica = before_step(&server, HOUR, "").await;
        pass(exit_after).await;
        let exited_at = server.now();
        server.patch(Kind::Pod, "p", succeeded(exited_at));
        pass(2).await;
        server.patch(Kind::Pod, "p", json!({"metadata": {"labels": {"looked-at": "again"}}}));
        tokio::time::sleep(Duration::from_millis(500)).await;

        let message = "Container main failed liveness probe";
        server.put(event(&pod, "Normal", "Killing", exited_at).with(json!({"message": message})));
        pass(5).await;
        assert_eq!(replica.status("p").await, "FAILED (ProbeFailed)", "{exit_after}");
    }
}

fn evict_tasks_after_a_minute() -> DrainNodeRequest {
    DrainNodeRequest { wait_for_tasks: Some(duration(Duration::from_secs(60))), ..Default::default() }
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_for_a_task_as_long_whichever_way_the_clock_jumps() {
    for step in [-HOUR, HOUR] {
        let server = node_with([task_pod("p")]);
        let replica = before_step(&server, step, "").await;
        let _drain = replica.drain(evict_tasks_after_a_minute()).await;
        pass(58).await;
        assert_eq!(replica.status("p").await, "RUNNING", "{step}");
        pass(6).await;
        assert_eq!(replica.status("p").await, "KILLED (NodeDrained)", "{step}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_began_before_a_step_back_and_a_restart_counts_from_the_restart() {
    let server = node_with([task_pod("p")]);
    let ahead = Replica::start_on(server.clock().stepping(HOUR, Duration::ZERO), server.link(), "").await;
    drop(ahead.drain(evict_tasks_after_a_minute()).await);
    ahead.stop().await;

    let replica = Replica::start(&server).await;
    pass(55).await;
    assert_eq!(replica.status("p").await, "RUNNING");
    pass(30).await;
    assert_eq!(replica.status("p").await, "KILLED (NodeDrained)");
}
