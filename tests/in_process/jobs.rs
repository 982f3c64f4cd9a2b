//! Jobs whose pods podherd does not see in time, or at all.

use serde_json::Value;

use crate::support::*;

fn complete_job(name: &str, server: &ApiServer) -> Value {
    let condition = json!({"type": "Complete", "status": "True", "reason": "CompletionsReached", "lastTransitionTime": server.now()});
    json!({
        "apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"namespace": NAMESPACE, "name": name, "uid": name},
        "spec": {"completions": 1},
        "status": {"succeeded": 1, "conditions": [condition]},
    })
}

async fn verdict(replica: &Replica, name: &str) -> String {
    let request = GetJobRequest { uid: name.into(), ..Default::default() };
    let get = async || replica.client().get_job(request.clone()).await.ok()?.into_inner().job;
    eventually("the Job's verdict", async || get().await.is_some_and(|job| job.state().is_terminal())).await;
    let job = get().await.unwrap();
    format!("{} ({})", job.state().label(), job.reason)
}

#[tokio::test(start_paused = true)]
async fn a_jobs_verdict_waits_for_a_watch_on_pods_that_has_gone_silent() {
    for seconds in [5, 100] {
        let server = ApiServer::new();
        let replica = Replica::start(&server).await;
        replica.link.silence_watches(Kind::Pod);
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": true});
        let eviction = json!({
            "type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI", "lastTransitionTime": server.now(),
        });
        server.put(task_pod("p").with(json!({
            "metadata": {"ownerReferences": [owner], "deletionTimestamp": server.now()},
            "status": {"conditions": [eviction]},
        })));
        server.patch(Kind::Pod, "p", succeeded(server.now()));
        server.remove(Kind::Pod, "p");
        server.put(complete_job("j", &server));

        pass(seconds).await;
        replica.link.mend();
        assert_eq!(verdict(&replica, "j").await, "KILLED (Evicted)", "{seconds}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_ended_before_podherd_first_ran_is_in_no_metric() {
    let server = ApiServer::new();
    server.put(complete_job("old", &server));
    pass(100).await;
    // Counters are the process's, so the cluster's name keeps other tests out.
    let replica = Replica::start_with(&server, server.link(), "clusters: [{name: young}]").await;
    server.put(complete_job("new", &server));

    assert_eq!(verdict(&replica, "old").await, "LOST (Unverified)");
    assert_eq!(verdict(&replica, "new").await, "LOST (Unverified)");
    let (_, metrics) = replica.http("/metrics").await;
    assert!(metrics.contains("podherd_job_verdicts_total{cluster=\"young\",state=\"LOST\"} 1\n"), "{metrics}");
}

#[tokio::test(start_paused = true)]
async fn a_job_does_not_go_backward_where_its_pod_was_shown_and_then_vanished_unstored() {
    let server = ApiServer::new();
    let data = Replica::start_in(&server, TempDir::new().unwrap(), "").await.crash().await;
    // The pod that the last process showed has failed since, and is gone with the API server's history.
    server.put(complete_job("j", &server).with(json!({"status": {"succeeded": 0, "failed": 1, "conditions": []}})));
    server.compact();
    let replica = Replica::start_in(&server, data, "").await;
    let job = replica.client().get_job(GetJobRequest { uid: "j".into(), ..Default::default() }).await;
    assert_eq!(job.unwrap().into_inner().job.unwrap().state(), TaskState::Running);
}
