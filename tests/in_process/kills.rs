//! `KillTask`, and who gets the credit for a deletion.

use std::time::Duration;

use crate::support::*;

async fn one_task() -> (ApiServer, Replica) {
    let server = ApiServer::new();
    server.put(node(NODE));
    server.put(task_pod("p"));
    server.run_kubelets();
    let replica = Replica::start(&server).await;
    (server, replica)
}

fn kill_p() -> KillTaskRequest {
    KillTaskRequest { namespace: NAMESPACE.into(), pod_name: "p".into(), ..Default::default() }
}

#[tokio::test(start_paused = true)]
async fn a_killed_task_is_cancelled() {
    let (server, replica) = one_task().await;
    replica.client().kill_task(kill_p()).await.unwrap();
    pass(30).await;
    assert_eq!(replica.status("p").await, "KILLED (Cancelled)");
    assert_eq!(server.get(Kind::Pod, "p"), None);
}

#[tokio::test(start_paused = true)]
async fn a_kill_whose_patch_answer_is_lost_takes_no_credit_for_anothers_deletion() {
    let (server, replica) = one_task().await;
    replica.link.inject(Verb::Patch, Kind::Pod, Fault::LoseAnswer);
    let error = replica.client().kill_task(kill_p()).await.unwrap_err();
    assert_eq!(error.code(), tonic::Code::Unavailable);
    pass(1).await;

    server.remove(Kind::Pod, "p");
    pass(30).await;
    assert_eq!(replica.status("p").await, "KILLED (Deleted)");
}

#[tokio::test(start_paused = true)]
async fn a_slow_deletion_spares_a_successor_of_the_same_name() {
    let (server, replica) = one_task().await;
    replica.link.inject(Verb::Delete, Kind::Pod, Fault::Delay(Duration::from_secs(5)));
    let replace = async {
        eventually("the deletion", async || !replica.link.sent(Verb::Delete, Kind::Pod).is_empty()).await;
        server.remove(Kind::Pod, "p");
        server.put(task_pod("p"))
    };
    let mut client = replica.client();
    let (killed, successor) = tokio::join!(client.kill_task(kill_p()), replace);
    killed.unwrap();
    pass(30).await;
    assert_eq!(server.get(Kind::Pod, "p"), Some(successor));
}

#[tokio::test(start_paused = true)]
async fn a_kill_by_name_needs_the_namespace() {
    let (server, replica) = one_task().await;
    server.put(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": NAMESPACE, "name": "j"}}));
    let of_task = replica.client().kill_task(KillTaskRequest { namespace: String::new(), ..kill_p() }).await;
    assert_eq!(of_task.unwrap_err().code(), tonic::Code::InvalidArgument);
    let of_job = replica.client().kill_job(KillJobRequest { name: "j".into(), ..Default::default() }).await;
    assert_eq!(of_job.unwrap_err().code(), tonic::Code::InvalidArgument);
    assert!(server.get(Kind::Pod, "p").is_some() && server.get(Kind::Job, "j").is_some());
}
