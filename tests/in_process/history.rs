//! What has left the memory is still found.

use podherd::api::watch_task_states_response::Event;
use serde_json::Value;
use tonic::Code;

use crate::support::*;

const CONFIG: &str = "{tasks: {retention: 10s}, watch: {missing_after: 1s}, profiles: [{name: runs, selectors: [run], keys: ['{label:run}']}]}";

/// A pod with the key `run`, which is created now.
fn try_of(run: &str, name: &str, server: &ApiServer) -> Value {
    task_pod(name).with(json!({"metadata": {"uid": name, "labels": {"run": run}, "creationTimestamp": server.now()}}))
}

fn come_and_go(server: &ApiServer, run: &str, name: &str) {
    server.put(try_of(run, name, server).with(succeeded(server.now())));
    server.remove(Kind::Pod, name);
}

#[tokio::test(start_paused = true)]
async fn the_newest_try_is_found_and_sent_although_an_older_one_is_still_in_memory() {
    let server = ApiServer::new();
    let replica = Replica::start_in(&server, TempDir::new().unwrap(), CONFIG).await;
    server.put(
        try_of("twice", "first", &server).with(exited(1, server.now())).with(json!({"status": {"phase": "Failed"}})),
    );
    pass(5).await;
    come_and_go(&server, "twice", "second");
    come_and_go(&server, "once", "only");
    pass(60).await;
    assert_eq!(replica.pod_names().await, ["first"]);

    let by_key = GetTaskRequest { key: "twice".into(), ..Default::default() };
    assert_eq!(replica.client().get_task(by_key).await.unwrap().into_inner().task.unwrap().pod_name, "second");
    assert_eq!(replica.get_task("only").await.unwrap().task.unwrap().state(), TaskState::Succeeded);

    let unknown = Vec::from_iter((0..1200).map(|number| format!("never-{number}")));
    let expected = Vec::from_iter(unknown.iter().map(String::as_str).chain(["once", "twice"]));
    let mut sent = Vec::new();
    let mut missing = 0;
    for event in replica.subscribe(&expected).await.read_for(60).await {
        match event {
            Event::Task(task) => sent.push(task.pod_name),
            Event::Missing(_) => missing += 1,
            _ => {}
        }
    }
    assert_eq!(sent, ["first", "only", "second"]);
    assert_eq!(missing, unknown.len());
}

#[tokio::test(start_paused = true)]
async fn a_namesake_in_another_namespaces_history_makes_a_name_ambiguous() {
    let server = ApiServer::new();
    let replica = Replica::start_in(&server, TempDir::new().unwrap(), CONFIG).await;
    come_and_go(&server, "run", "export");
    pass(60).await;
    server.put(try_of("run", "export", &server).with(json!({"metadata": {"namespace": "other", "uid": "theirs"}})));
    pass(1).await;

    let anywhere = GetTaskRequest { pod_name: "export".into(), ..Default::default() };
    assert_eq!(replica.client().get_task(anywhere).await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(replica.get_task("export").await.unwrap().task.unwrap().uid, "export");
}

#[tokio::test(start_paused = true)]
async fn a_job_is_found_and_listed_past_its_retention_and_a_restart() {
    let server = ApiServer::new();
    let replica = Replica::start_in(&server, TempDir::new().unwrap(), CONFIG).await;
    for name in ["older", "newer"] {
        let failed = json!({"type": "Failed", "status": "True", "reason": "DeadlineExceeded", "lastTransitionTime": server.now()});
        server.put(json!({
            "apiVersion": "batch/v1", "kind": "Job",
            "metadata": {"namespace": NAMESPACE, "name": name, "uid": name},
            "spec": {}, "status": {"conditions": [failed]},
        }));
        pass(60).await;
        server.remove(Kind::Job, name);
    }
    pass(60).await;
    let replica = Replica::start_in(&server, replica.crash().await, CONFIG).await;
    let names = async |request| {
        let jobs = replica.client().list_jobs(request).await.unwrap().into_inner().jobs;
        Vec::from_iter(jobs.into_iter().map(|job| job.name))
    };

    assert!(names(ListJobsRequest::default()).await.is_empty());
    let ever = ListJobsRequest { ended_after: Some(Default::default()), newest_first: true, ..Default::default() };
    assert_eq!(names(ever.clone()).await, ["newer", "older"]);
    assert!(names(ListJobsRequest { states: vec![TaskState::Succeeded.into()], ..ever }).await.is_empty());
    let by_name = GetJobRequest { name: "older".into(), ..Default::default() };
    for request in [by_name, GetJobRequest { uid: "older".into(), ..Default::default() }] {
        let job = replica.client().get_job(request).await.unwrap().into_inner().job.unwrap();
        assert_eq!(job.condition_reason, "DeadlineExceeded");
    }
}
