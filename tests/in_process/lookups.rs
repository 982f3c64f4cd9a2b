//! A name or a key never gives an earlier object's verdict for one that the watch has yet to show.

use serde_json::Value;
use tonic::{Code, Status};

use crate::support::*;

const CONFIG: &str = "profiles: [{name: etl, selectors: [run], keys: ['{label:run}']}]";

fn try_of_run(name: &str) -> Value {
    task_pod(name).with(json!({"metadata": {"labels": {"run": "nightly"}}}))
}

fn job(name: &str) -> Value {
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"namespace": NAMESPACE, "name": name}, "spec": {}})
}

fn uid_of(object: &Value) -> String {
    object["metadata"]["uid"].as_str().unwrap().into()
}

/// A pod and a Job named `export` have come and gone. The pod has the key `nightly`, and succeeded.
async fn after_a_success() -> (ApiServer, Replica) {
    let server = ApiServer::new();
    let replica = Replica::start_with(&server, server.link(), CONFIG).await;
    server.put(job("export"));
    server.put(try_of_run("export").with(succeeded(server.now())));
    server.remove(Kind::Pod, "export");
    server.remove(Kind::Job, "export");
    pass(30).await;
    assert_eq!(replica.status("export").await, "SUCCEEDED (Completed)");
    (server, replica)
}

/// The UID that each call takes `export` or `nightly` to mean.
async fn meant_uids(replica: &Replica) -> Vec<Result<String, Status>> {
    let named = |pod_name: &str, key: &str| GetTaskRequest {
        namespace: NAMESPACE.into(),
        pod_name: pod_name.into(),
        key: key.into(),
        ..Default::default()
    };
    let in_any_namespace = GetTaskRequest { namespace: String::new(), ..named("export", "") };
    let mut uids = Vec::new();
    for request in [named("export", ""), named("", "nightly"), in_any_namespace] {
        let GetTaskRequest { pod_name, key, .. } = request.clone();
        uids.push(replica.client().get_task(request).await.map(|found| found.into_inner().task.unwrap().uid));
        let request = KillTaskRequest { namespace: NAMESPACE.into(), pod_name, key, ..Default::default() };
        uids.push(replica.client().kill_task(request).await.map(|found| found.into_inner().task.unwrap().uid));
    }
    uids
}

async fn meant_job(replica: &Replica) -> Result<String, Status> {
    let request = GetJobRequest { namespace: NAMESPACE.into(), name: "export".into(), ..Default::default() };
    replica.client().get_job(request).await.map(|found| found.into_inner().job.unwrap().uid)
}

#[tokio::test(start_paused = true)]
async fn a_namesake_does_not_pass_for_an_object_that_the_watch_has_not_shown() {
    let faults: [fn(&Link, Kind); 2] = [Link::cut_watches, Link::silence_watches];
    for (break_watches, is_gone_again) in faults.into_iter().flat_map(|fault| [(fault, false), (fault, true)]) {
        let (server, replica) = after_a_success().await;
        break_watches(&replica.link, Kind::Pod);
        break_watches(&replica.link, Kind::Job);
        let failed = exited(1, server.now()).with(json!({"status": {"phase": "Failed"}}));
        let new_pod = uid_of(&server.put(try_of_run("export").with(failed)));
        let new_job = uid_of(&server.put(job("export")));
        if is_gone_again {
            server.remove(Kind::Pod, "export");
            server.remove(Kind::Job, "export");
        }
        let logs = GetTaskLogsRequest { namespace: NAMESPACE.into(), pod_name: "export".into(), ..Default::default() };
        let mut client = replica.client();
        let (uids, job, logs) = tokio::join!(meant_uids(&replica), meant_job(&replica), client.get_task_logs(logs));
        for answer in uids.into_iter().chain([job, logs.map(|_| "a log".into())]) {
            assert_eq!(answer.map_err(|status| status.code()), Err(Code::Unavailable));
        }

        replica.link.mend();
        pass(60).await;
        for answer in meant_uids(&replica).await {
            assert_eq!(answer.unwrap(), new_pod);
        }
        assert_eq!(meant_job(&replica).await.unwrap(), new_job);
    }
}

#[tokio::test(start_paused = true)]
async fn a_look_up_waits_for_a_watch_that_is_a_moment_behind() {
    let (server, replica) = after_a_success().await;
    replica.link.silence_watches(Kind::Pod);
    let next_try = uid_of(&server.put(try_of_run("export-2")));
    let request = GetTaskRequest { key: "nightly".into(), ..Default::default() };
    let mut client = replica.client();
    let mend = async {
        pass(2).await;
        replica.link.mend();
    };
    let (found, ()) = tokio::join!(client.get_task(request), mend);
    assert_eq!(found.unwrap().into_inner().task.unwrap().uid, next_try);
}

#[tokio::test(start_paused = true)]
async fn a_running_task_does_not_pass_for_its_unseen_successor() {
    let server = ApiServer::new();
    let old = uid_of(&server.put(task_pod("export")));
    let replica = Replica::start(&server).await;
    replica.link.silence_watches(Kind::Pod);
    server.remove(Kind::Pod, "export");
    server.put(task_pod("export"));
    assert_eq!(replica.get_task("export").await.unwrap_err().code(), Code::Unavailable);

    replica.link.cut();
    let by_uid = replica.client().get_task(GetTaskRequest { uid: old, ..Default::default() }).await;
    assert_eq!(by_uid.unwrap().into_inner().task.unwrap().state(), TaskState::Running);
}

#[tokio::test(start_paused = true)]
async fn a_task_does_not_pass_for_a_later_pod_that_is_no_task() {
    let (server, replica) = after_a_success().await;
    server.put(service_pod("export"));
    let error = replica.get_task("export").await.unwrap_err();
    assert_eq!(error.code(), Code::NotFound);
    assert!(error.message().contains("no profile matches"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn look_ups_share_their_checks_of_the_watch() {
    let (server, replica) = after_a_success().await;
    server.put(node(NODE));
    let before = replica.link.sent(Verb::List, Kind::Pod).len();
    let answers = futures::future::join_all((0..100).map(|_| replica.get_task("export"))).await;
    assert!(answers.iter().all(Result::is_ok));
    assert!(replica.link.sent(Verb::List, Kind::Pod).len() - before <= 3);
}

#[tokio::test(start_paused = true)]
async fn of_namesakes_from_one_second_the_later_wins_after_a_restart_and_in_the_history() {
    for config in ["", "tasks: {retention: 5s}"] {
        let server = ApiServer::new();
        let data = Replica::start_in(&server, TempDir::new().unwrap(), config).await.crash().await;
        // The UIDs sort the other way round, and all arrives in one step.
        for (uid, code) in [("c", 0), ("b", 0), ("a", 3)] {
            let phase =
                json!({"metadata": {"uid": uid}, "status": {"phase": if code == 0 { "Succeeded" } else { "Failed" }}});
            server.put(task_pod("export").with(exited(code, server.now())).with(phase));
            server.remove(Kind::Pod, "export");
        }
        let replica = Replica::start_in(&server, data, config).await;
        pass(30).await;
        let replica = Replica::start_in(&server, replica.crash().await, config).await;
        assert_eq!(replica.get_task("export").await.unwrap().task.unwrap().uid, "a", "{config}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_says_that_a_namesake_may_have_come_and_gone_in_a_gap() {
    let (server, replica) = after_a_success().await;
    assert_eq!(replica.get_task("export").await.unwrap().gaps, []);
    replica.link.cut();
    server.put(try_of_run("export"));
    server.remove(Kind::Pod, "export");
    server.compact();
    pass(30).await;
    replica.link.mend();
    pass(30).await;

    let found = replica.get_task("export").await.unwrap();
    assert_eq!(found.gaps[0].cause, "Missed");
    let by_uid = GetTaskRequest { uid: found.task.unwrap().uid, ..Default::default() };
    assert_eq!(replica.client().get_task(by_uid).await.unwrap().into_inner().gaps, []);
}
