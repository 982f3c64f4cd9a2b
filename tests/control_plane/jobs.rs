//! Jobs under the real Job controller, with written pod statuses: restarts, replicas and missing rights.

use podherd::api::{
    Fault::{Unspecified, User},
    TaskState::{Failed, Killed, Pending, Running, Succeeded},
    watch_job_states_response::Event,
    *,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::{
    support::{jobs::*, pods::*, *},
    watch::{finish, start_task},
};

/// Creates a Job, and has its one pod run.
async fn start_job(cluster: &Cluster, namespace: &str, name: &str, spec: Value) -> (Value, Value) {
    let job = cluster.create(&job(namespace, name, "true", spec)).await;
    let pod = cluster.active_pods(&job, 1).await.remove(0);
    (job, cluster.set_status(&pod, status("Running", &[("worker", running())])).await)
}

async fn until_gone(cluster: &Cluster, object: &Value) {
    eventually("the deletion", async || cluster.current(object).await.is_none().then_some(())).await;
}

async fn get(server: &Podherd, name: &str) -> Result<Job, tonic::Status> {
    let request = GetJobRequest { name: name.into(), ..Default::default() };
    server.client().await.get_job(request).await.map(|found| found.into_inner().job.unwrap())
}

#[tokio::test]
async fn a_job_that_ends_and_is_deleted_while_podherd_is_down_keeps_its_verdict_on_either_back_end() {
    let (cluster, directory, database) = (Cluster::shared().await, TempDir::new().unwrap(), Postgres::start().await);
    for store in [["--data-dir", directory.path().to_str().unwrap()], ["--store", &database.url()]] {
        let namespace = cluster.new_namespace().await;
        let args = [&store[..], &["-n", &namespace]].concat();
        let fleeting = json!({"backoffLimit": 0, "ttlSecondsAfterFinished": 0});
        let mut server = Podherd::spawn(&cluster.kubeconfig, "", &args).await;
        let mut watcher = JobWatcher::synced(&server, &namespace).await;
        let (_, pod) = start_job(&cluster, &namespace, "before", fleeting.clone()).await;
        let (during, during_pod) = start_job(&cluster, &namespace, "during", fleeting.clone()).await;
        finish(&cluster, &pod, 0).await;
        let before = watcher.ended("before").await;

        server.kill().await;
        finish(&cluster, &during_pod, 4).await;
        let (unseen, pod) = start_job(&cluster, &namespace, "unseen", fleeting).await;
        finish(&cluster, &pod, 0).await;
        until_gone(&cluster, &during).await;
        until_gone(&cluster, &unseen).await;

        let server = Podherd::spawn(&cluster.kubeconfig, "", &args).await;
        let mut watcher = JobWatcher::synced(&server, &namespace).await;
        assert_eq!(watcher.ended("before").await.history, before.history);
        assert_eq!(verdict(&watcher.ended("during").await), (Failed, "Error", User, Some(4)));
        assert_eq!(verdict(&watcher.ended("unseen").await), (Succeeded, "Completed", Unspecified, Some(0)));
        let tasks = server.client().await.list_tasks(ListTasksRequest::default()).await.unwrap().into_inner().tasks;
        assert!(tasks.len() == 3 && tasks.iter().all(|task| !task.job_name.is_empty()), "{tasks:?}");
    }
}

#[tokio::test]
async fn a_replica_that_never_saw_the_interrupted_pod_gives_the_verdict_of_the_one_that_did() {
    let (cluster, database) = (Cluster::shared().await, Postgres::start().await);
    let namespace = cluster.new_namespace().await;
    let args = ["--store", &database.url(), "-n", &namespace];
    let witness = Podherd::spawn(&cluster.kubeconfig, "", &args).await;
    let mut watcher = JobWatcher::synced(&witness, &namespace).await;
    let spec = merged(json!({"podReplacementPolicy": "Failed"}), pod_spec(json!({"nodeName": "nowhere"})));
    let (_, pod) = start_job(&cluster, &namespace, "fooled", spec).await;
    cluster.evict(&pod).await;
    finish(&cluster, &pod, 0).await;
    cluster.delete(&pod, Some(0)).await;
    let seen = watcher.ended("fooled").await;
    until_gone(&cluster, &pod).await;

    let newcomer = Podherd::spawn(&cluster.kubeconfig, "", &args).await.ready().await;
    let alone = Podherd::confined(&cluster, &namespace, "").await;

    assert_eq!(verdict(&seen), (Killed, "Evicted", Fault::Infrastructure, Some(0)));
    assert_eq!(verdict(&get(&newcomer, "fooled").await.unwrap()), verdict(&seen));
    // With no store, nothing is left to show it.
    assert_eq!(JobWatcher::synced(&alone, &namespace).await.ended("fooled").await.reason, "Unverified");
    let (_, metrics) = alone.http("/metrics").await;
    let is_lost_job = |line: &&str| line.starts_with("podherd_job") && line.contains("LOST") && !line.ends_with(" 0");
    assert_eq!(metrics.lines().find(is_lost_job), None, "it ended before this podherd first ran");
}

#[tokio::test]
async fn a_watch_on_jobs_filters_resumes_and_says_what_left_it_and_a_reused_name_is_a_new_job() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, "").await;
    let request = WatchJobStatesRequest { label_selector: "job-name=etl".into(), ..Default::default() };
    let mut watcher = JobWatcher::with(&server, request.clone()).await;
    start_job(&cluster, &namespace, "other", json!({})).await;
    let (first, pod) = start_job(&cluster, &namespace, "etl", json!({})).await;
    watcher.until(|job| job.state() == Running).await;

    finish(&cluster, &pod, 0).await;
    eventually("the verdict", async || (get(&server, "etl").await.ok()?.state() == Succeeded).then_some(())).await;
    let mut resumed = JobWatcher::with(&server, WatchJobStatesRequest { resume_token: watcher.token, ..request }).await;
    assert!(resumed.jobs.iter().all(|job| job.name == "etl") && resumed.jobs.last().unwrap().state() == Succeeded);
    cluster.patch(&first, json!({"metadata": {"labels": {"job-name": "renamed"}}})).await;
    let removed = loop {
        if let Event::Removed(removed) = within("the removal", resumed.next()).await {
            break removed;
        }
    };
    assert_eq!(removed, RemovedJob { uid: uid(&first).into(), namespace: namespace.clone(), name: "etl".into() });

    cluster.request("DELETE", &path(&first), &json!({"propagationPolicy": "Background"})).await;
    let second = cluster.create(&job(&namespace, "etl", "true", json!({}))).await;
    assert_eq!(get(&server, "etl").await.unwrap().uid, uid(&second));
    assert_fails(get(&server, "absent").await, Code::NotFound, "there is no Job");

    let mut request = ListJobsRequest { page_size: 2, ..Default::default() };
    let page = server.client().await.list_jobs(request.clone()).await.unwrap().into_inner();
    request.page_token = page.next_page_token;
    let rest = server.client().await.list_jobs(request).await.unwrap().into_inner();
    assert_eq!((page.jobs.len(), rest.jobs.len(), &*rest.next_page_token), (2, 1, ""));
}

#[tokio::test]
async fn a_job_whose_service_account_is_missing_says_so() {
    let cluster = Cluster::own(&[("PODHERD_SERVICE_ACCOUNTS", "true")]).await;
    let server = Podherd::start(&cluster, "tasks: {stuck_after: 2s}").await;
    let mut watcher = JobWatcher::synced(&server, "default").await;

    cluster.create(&job("default", "etl", "true", pod_spec(json!({"serviceAccountName": "absent"})))).await;

    let stuck = watcher.until(|job| job.stuck && job.reason == "FailedCreate").await;
    assert!(stuck.state() == Pending && stuck.message.contains("serviceaccount \"absent\" not found"), "{stuck:?}");
    let waited = server.cli(&["wait", "job/etl", "--timeout", "2s"]).await;
    let messages = String::from_utf8(waited.stderr).unwrap();
    assert!(waited.status.code() == Some(124) && messages.contains("it is stuck: FailedCreate"), "{messages}");
}

#[tokio::test]
async fn without_the_right_to_watch_jobs_only_the_calls_for_jobs_fail() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let rules = json!([{"apiGroups": [""], "verbs": ["get", "list", "watch"], "resources": ["pods", "events"]}]);
    let kubeconfig = cluster.kubeconfig_with(None, Some(&cluster.token_with(&namespace, false, rules).await));
    let server = Podherd::spawn(kubeconfig.path(), "", &["-n", &namespace]).await.ready().await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;

    finish(&cluster, &start_task(&cluster, &namespace, "plain").await, 0).await;
    let (_, pod) = start_job(&cluster, &namespace, "etl", json!({"backoffLimit": 0})).await;
    cluster.delete(&pod, None).await;

    assert_eq!(watcher.verdict("plain").await.state(), Succeeded);
    let deleted = watcher.verdict(name(&pod)).await;
    assert_eq!((outcome(&deleted), &*deleted.job_name), ((Killed, "Deleted"), "etl"));
    let mut client = server.client().await;
    assert_fails(get(&server, "etl").await, Code::PermissionDenied, "podherd cannot watch Jobs");
    assert_fails(client.list_jobs(ListJobsRequest::default()).await, Code::PermissionDenied, "jobs.batch");
    assert_fails(client.watch_job_states(WatchJobStatesRequest::default()).await, Code::PermissionDenied, "jobs.batch");
    assert!(!server.http("/metrics").await.1.contains("kind=\"jobs\""));
}
