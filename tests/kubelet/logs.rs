//! Logs from a real kubelet, while the pod exists and after it is gone.

use podherd::api::{TaskState::Running, *};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{jobs::*, pods::*, *};

const KEEP: &str = "logs: {keep_tail: true, tail_lines: 5}";

/// The command's success, output and messages.
async fn logs(server: &Podherd, arguments: &[&str]) -> (bool, String, String) {
    let output = server.cli(&[&["logs"], arguments].concat()).await;
    (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[tokio::test]
async fn the_error_of_a_cron_jobs_pod_outlasts_the_pod_and_podherd_and_needs_the_right_to_read_logs() {
    let _node = share_node().await;
    let (cluster, directory) = (Cluster::shared().await, TempDir::new().unwrap());
    let namespace = cluster.new_namespace().await;
    let args = ["-n", &namespace, "--data-dir", directory.path().to_str().unwrap()];
    let mut server = Podherd::spawn(&cluster.kubeconfig, KEEP, &args).await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;

    let script = r"printf 'no such table: \033[31msecret_orders\n' >&2; exit 2";
    let template = job(&namespace, "nightly", script, json!({"backoffLimit": 0, "ttlSecondsAfterFinished": 0}));
    let cron_job = cluster.start_cron_job(&template, json!({})).await;
    let task = watcher.any_task("a deleted pod", |task| task.pod_deleted).await;
    cluster.delete(&cron_job, None).await;
    assert_eq!(task.exit_code, Some(2));
    let audited = server.logged(|line| line["message"] == "verdict").await;
    assert_eq!((&audited["uid"], &audited["state"]), (&json!(task.uid), &json!("FAILED")));
    server.logged(|line| line["event"] == "delete").await;
    let everything_else = format!("{:?}{}{}", watcher.events, server.log_so_far(), server.http("/metrics").await.1);
    assert!(!everything_else.contains("secret_orders"));

    server.kill().await;
    let config = format!("{KEEP}\nauth: {{enabled: true}}");
    let server = Podherd::spawn(&cluster.kubeconfig, &config, &args).await.ready().await;
    let token_file = async |resources: &[&str]| {
        let rules = json!([{"apiGroups": ["", "batch"], "verbs": ["get", "list", "watch"], "resources": resources}]);
        let path = directory.path().join(unique("token"));
        std::fs::write(&path, cluster.token_with(&namespace, false, rules).await).unwrap();
        path.to_str().unwrap().to_owned()
    };
    let (allowed, forbidden) = (token_file(&["pods", "jobs", "pods/log"]).await, token_file(&["pods", "jobs"]).await);
    for target in [task.pod_name.clone(), format!("job/{}", task.job_name)] {
        let (is_ok, output, messages) = logs(&server, &[&target, "--token-file", &allowed]).await;
        assert!(is_ok && messages.contains("what podherd kept of container worker"), "{messages}");
        assert_eq!(output, "no such table: \\u{1b}[31msecret_orders\n");

        let (is_ok, output, messages) = logs(&server, &[&target, "--token-file", &forbidden]).await;
        assert!(!is_ok && output.is_empty() && messages.contains("may not get pods/log"), "{messages}");
    }
}

#[tokio::test]
async fn the_last_words_are_kept_of_an_evicted_pod_and_of_one_that_is_deleted_on_its_verdict() {
    let _node = share_node().await;
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, KEEP).await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;
    let script = "trap 'sleep 1; echo saved a checkpoint; exit 0' TERM; echo working; sleep 600 & wait";
    let evicted = cluster.create(&task(&namespace, "evicted", script)).await;
    let failed = cluster.create(&task(&namespace, "failed", "seq 100; exit 1")).await;
    let succeeded = cluster.create(&task(&namespace, "succeeded", "echo fine")).await;

    for pod in [&failed, &succeeded] {
        watcher.verdict(name(pod)).await;
        cluster.delete(pod, Some(0)).await;
    }
    watcher.in_state("evicted", Running).await;
    let following = logs(&server, &["evicted", "--follow"]);
    let evicting = async {
        eventually("the live log", async || (logs(&server, &["evicted"]).await.1 == "working\n").then_some(())).await;
        eventually("the follower", async || {
            (server.metric("podherd_calls_total{call=\"GetTaskLogs").await >= 2.0).then_some(())
        })
        .await;
        cluster.evict(&evicted).await;
    };
    assert_eq!(tokio::join!(following, evicting).0, (true, "working\nsaved a checkpoint\n".into(), String::new()));
    for name in ["evicted", "failed", "succeeded"] {
        watcher.task(name, |task| task.pod_deleted).await;
    }

    assert_eq!(logs(&server, &["evicted"]).await.1, "working\nsaved a checkpoint\n");
    let (_, output, messages) = logs(&server, &["failed"]).await;
    assert!(
        output == "96\n97\n98\n99\n100\n" && messages.contains("only its last lines were kept"),
        "{output}{messages}"
    );
    assert_eq!(logs(&server, &["failed", "--tail", "1"]).await.1, "100\n");
    let (is_ok, _, messages) = logs(&server, &["succeeded"]).await;
    assert!(
        !is_ok && messages.contains("the pod is gone, and podherd keeps only those of tasks that failed"),
        "{messages}"
    );
    let request = GetTaskLogsRequest { pod_name: "failed".into(), container: "other".into(), ..Default::default() };
    assert_fails(server.client().await.get_task_logs(request).await, tonic::Code::InvalidArgument, "it has worker");
}

#[tokio::test]
async fn the_tail_is_of_the_run_that_crashed_and_of_the_container_that_was_interrupted() {
    let _node = share_node().await;
    let cluster = Cluster::shared().await;
    let namespace = cluster.new_namespace().await;
    let server = Podherd::confined(&cluster, &namespace, KEEP).await;
    let mut watcher = Watcher::synced(&server, in_namespace(&namespace)).await;

    let script = "trap 'sleep 1; exit 143' TERM; echo starting; sleep 8 & wait; echo no such table; exit 2";
    let spec = merged(pod_spec(json!({"restartPolicy": "OnFailure"})), json!({"backoffLimit": 1}));
    cluster.create(&job(&namespace, "restarts", script, spec)).await;
    let mut two = task(&namespace, "two", "trap 'echo last words; exit 0' TERM; echo up; sleep 600 & wait");
    let done = merged(task(&namespace, "two", "echo done")["spec"]["containers"][0].take(), json!({"name": "done"}));
    two["spec"]["containers"].as_array_mut().unwrap().insert(0, done);
    let two = cluster.create(&two).await;

    watcher.task("two", |task| task.containers.iter().any(|it| it.exit_code == Some(0))).await;
    let (_, _, messages) =
        eventually("the live log", async || Some(logs(&server, &["two"]).await).filter(|it| it.1 == "up\n")).await;
    assert!(messages.contains("container worker"), "{messages}");
    let restarted = watcher.any_task("the Job's pod", |task| task.job_name == "restarts" && task.pod_deleted).await;
    let (_, output, messages) = logs(&server, &[&restarted.pod_name]).await;
    assert!(output.starts_with("starting\nno such table\n"), "{output}{messages}");
    cluster.evict(&two).await;
    watcher.task("two", |task| task.pod_deleted).await;
    assert_eq!(logs(&server, &["two"]).await.1, "up\nlast words\n");
}
