//! Replicas on one PostgreSQL.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use podherd::api::{
    GetTaskRequest, Heartbeat, KillTaskRequest, ListTasksRequest, SummarizeTasksRequest, Task,
    TaskState::{Failed, Killed, Lost, Running, Succeeded},
    WatchTaskStatesRequest,
    watch_task_states_response::Event,
};
use serde_json::Value;
use tempfile::TempDir;
use tonic::{Code, Status, transport::Endpoint};

use crate::{
    support::{pods::*, *},
    watch::{finish, start_task},
};

struct Site {
    cluster: Cluster,
    namespace: String,
    database: Postgres,
}

impl Site {
    async fn on(cluster: Cluster) -> Self {
        Self { namespace: cluster.new_namespace().await, cluster, database: Postgres::start().await }
    }

    async fn new() -> Self {
        Self::on(Cluster::shared().await).await
    }

    async fn replica(&self, config: &str) -> (Podherd, Watcher) {
        self.replica_at(&self.database.url(), config).await
    }

    async fn replica_at(&self, url: &str, config: &str) -> (Podherd, Watcher) {
        let server = Podherd::spawn(&self.cluster.kubeconfig, config, &["-n", &self.namespace, "--store", url]).await;
        let watcher = Watcher::synced(&server, in_namespace(&self.namespace)).await;
        (server, watcher)
    }

    async fn run_task(&self, name: &str) -> Value {
        start_task(&self.cluster, &self.namespace, name).await
    }

    async fn end_and_delete(&self, pod: &Value, code: i32) {
        finish(&self.cluster, pod, code).await;
        self.cluster.delete(pod, None).await;
    }

    /// Waits until `condition` holds for exactly `count` rows.
    async fn until_rows(&self, count: usize, condition: &str) {
        let select = format!("SELECT count(*) FROM podherd_tasks WHERE {condition}");
        eventually(&select, async || (self.database.sql(&select).await == count.to_string()).then_some(())).await;
    }

    async fn assert_refused(&self, cluster: &Cluster, url: &str, complaint: &str) {
        let mut server = Podherd::launch(&cluster.kubeconfig, "", &["--store", url, "--log-level", "trace"]);
        assert_eq!(server.exit_status().await.code(), Some(1));
        let log = server.log();
        let error = log.lines().find(|line| line.starts_with("podherd: "));
        assert!(error.is_some_and(|line| line.contains(complaint)), "{error:?}");
        assert!(!log.contains(DATABASE_PASSWORD));
    }
}

async fn get(server: &Podherd, uid: &str) -> Result<Task, Status> {
    let request = GetTaskRequest { uid: uid.into(), ..Default::default() };
    server.client().await.get_task(request).await.map(|found| found.into_inner().task.unwrap())
}

async fn heartbeat(watcher: &mut Watcher, is_it: impl Fn(&Heartbeat) -> bool) -> Heartbeat {
    let pick = |event| match event {
        Event::Heartbeat(beat) if is_it(&beat) => Some(beat),
        _ => None,
    };
    watcher.until("a heartbeat", pick).await
}

#[tokio::test]
async fn replicas_start_together_through_a_pooler_and_a_new_one_serves_what_it_never_saw() {
    let site = Site::new().await;
    let pooler = site.database.pooler().await;
    let mut replicas = futures::future::join_all([(); 4].map(|()| site.replica_at(&pooler.url, ""))).await;
    for number in 0..20 {
        site.end_and_delete(&site.run_task(&format!("job-{number}")).await, number % 3).await;
    }
    site.until_rows(20, "gone_at IS NOT NULL").await;
    replicas.push(site.replica_at(&pooler.url, "").await);

    for number in 0..20 {
        let mut verdicts = Vec::new();
        for (_, watcher) in &mut replicas {
            let task = watcher.verdict(&format!("job-{number}")).await;
            verdicts.push((task.state(), task.exit_code, task.message, task.history));
        }
        assert_eq!((verdicts[0].0 == Succeeded, verdicts[0].1), (number % 3 == 0, Some(number % 3)));
        assert!(verdicts.iter().all(|verdict| *verdict == verdicts[0]), "{verdicts:#?}");
    }
    for (server, _) in &replicas {
        assert!(!server.stop_and_read_log().await.contains("ERROR"));
    }
}

#[tokio::test]
async fn replicas_that_would_disagree_show_the_verdict_that_was_committed_first() {
    let site = Site::new().await;
    let (_plain, mut plain) = site.replica("").await;
    let rule = "fault_rules: [{name: mine, exit_codes: [3], fault: infrastructure, reason: Mine}]";
    let (_ruled, mut ruled) = site.replica(rule).await;
    for number in 0..20 {
        let name = format!("job-{number}");
        site.end_and_delete(&site.run_task(&name).await, 3).await;
        let (one, other) = (plain.verdict(&name).await, ruled.verdict(&name).await);
        assert_eq!((&one.reason, one.retryable, &one.fault_rule), (&other.reason, other.retryable, &other.fault_rule));
    }
}

#[tokio::test]
async fn a_replica_that_is_cut_off_gets_the_verdicts_of_the_one_that_saw_them() {
    let site = Site::new().await;
    let proxy = Proxy::to(site.cluster.address()).await;
    let kubeconfig = site.cluster.kubeconfig_with(Some(&proxy.address), None);
    let blind = Podherd::spawn(kubeconfig.path(), "", &["-n", &site.namespace, "--store", &site.database.url()]).await;
    let mut watcher = Watcher::synced(&blind, in_namespace(&site.namespace)).await;
    let _witness = site.replica("").await;
    let seen = site.run_task("seen").await;
    watcher.in_state("seen", Running).await;

    proxy.set(Link::Cut);
    site.end_and_delete(&seen, 0).await;
    site.end_and_delete(&site.run_task("unseen").await, 3).await;

    assert_eq!((watcher.verdict("seen").await.state(), watcher.verdict("unseen").await.state()), (Succeeded, Failed));
}

#[tokio::test]
async fn a_replica_with_an_empty_disk_catches_up_from_the_database() {
    let site = Site::new().await;
    let pod = site.run_task("job").await;
    site.replica("").await.0.kill().await;
    site.end_and_delete(&pod, 3).await;

    let (_server, watcher) = site.replica("").await;
    assert_eq!(Vec::from_iter(watcher.tasks().map(outcome)), [(Failed, "Error")]);
}

#[tokio::test]
async fn while_the_database_is_down_verdicts_wait_and_all_else_flows() {
    let site = Site::new().await;
    let (server, mut watcher) = site.replica("tasks: {retention: 1s}").await;
    let ends = site.run_task("ends").await;
    watcher.in_state("ends", Running).await;

    site.database.crash().await;
    assert!(!heartbeat(&mut watcher, |beat| beat.store_down_since.is_some()).await.live);
    site.end_and_delete(&ends, 3).await;
    site.run_task("starts").await;
    watcher.in_state("starts", Running).await;
    assert_fails(get(&server, "no-such-uid").await, Code::Unavailable, "store is down");
    assert_eq!(server.metric("podherd_store_up").await, 0.0);
    let args = ["-n", &site.namespace, "--store", &site.database.url()];
    let late = Podherd::spawn(&site.cluster.kubeconfig, "", &args).await;
    eventually("its complaint", async || late.http("/ready").await.1.contains("database localhost").then_some(()))
        .await;
    heartbeat(&mut watcher, |_| true).await;
    assert!(!watcher.tasks().any(|task| task.state().is_terminal()));

    site.database.resume().await;
    assert_eq!(outcome(&watcher.verdict("ends").await), (Failed, "Error"));
    heartbeat(&mut watcher, |beat| beat.live && beat.store_down_since.is_none()).await;
    assert_eq!(get(&late.ready().await, uid(&ends)).await.unwrap().state(), Failed);
    assert_fails(get(&server, "no\0such-uid").await, Code::NotFound, "there is no task");
    assert!(!server.stop_and_read_log().await.contains(DATABASE_PASSWORD));
}

#[tokio::test]
async fn a_task_whose_verdict_waits_for_the_database_is_not_killed() {
    let site = Site::new().await;
    let (mut server, mut watcher) = site.replica("").await;
    let mut pod = task_on("nowhere", &site.namespace, "job");
    pod["spec"]["containers"].as_array_mut().unwrap().push(container("airflow-xcom-sidecar", ""));
    let pod = site.cluster.create(&pod).await;
    let beside_sidecar = |state| status("Running", &[("worker", state), ("airflow-xcom-sidecar", running())]);
    site.cluster.set_status(&pod, beside_sidecar(running())).await;
    watcher.in_state("job", Running).await;

    site.database.crash().await;
    heartbeat(&mut watcher, |beat| beat.store_down_since.is_some()).await;
    site.cluster.set_status(&pod, beside_sidecar(exited(0))).await;
    site.run_task("later").await;
    watcher.in_state("later", Running).await;
    let kill = KillTaskRequest { uid: uid(&pod).into(), ..Default::default() };
    assert_fails(server.client().await.kill_task(kill.clone()).await, Code::Unavailable, "store is down");
    assert!(site.cluster.current(&pod).await.unwrap()["metadata"]["deletionTimestamp"].is_null());

    server.signal("TERM").await;
    assert!(server.exit_status().await.success());
    assert!(server.log().contains("stopping with verdicts that are not stored"));
    site.database.resume().await;
    let (server, _) = site.replica("").await;
    let task = server.client().await.kill_task(kill).await.unwrap().into_inner().task.unwrap();
    assert_eq!(task.state(), Succeeded);
}

#[tokio::test]
async fn tls_is_verified_and_a_database_that_cannot_be_used_is_refused_without_its_password() {
    let site = Site::new().await;
    let url = site.database.url();
    let verified = format!("{url}?sslmode=verify-full&sslrootcert={}", site.database.certificate().display());
    let url_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&url_file, format!("{verified}\n")).unwrap();
    let config = format!("store: {{url_file: {}}}", url_file.path().display());
    let _server = Podherd::confined(&site.cluster, &site.namespace, &config).await;
    let connections = "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'podherd'";
    assert_eq!(site.database.sql(&format!("SELECT DISTINCT ssl FROM {connections}")).await, "t");

    for (url, complaint) in [
        (format!("{url}?sslmode=verify-full"), "certificate"),
        (verified.replace("localhost", "127.0.0.1"), "certificate"),
        (url.replace("@", "-wrong@"), "password authentication failed"),
        (format!("{url}x"), "does not exist"),
        (format!("{url}?passwd={DATABASE_PASSWORD}"), "has a parameter that is not one of"),
        (format!("{url}&password={DATABASE_PASSWORD}"), "has a password inside another part"),
        (format!("{url}?sslmode=disable?password={DATABASE_PASSWORD}"), "has a password inside another part"),
        (url.replace("podherd:", "podherd:5/"), "percent-encoded"),
        (url.replace("postgres://", "mysql://"), "must be such as postgres://"),
    ] {
        site.assert_refused(&site.cluster, &url, complaint).await;
    }
    let mut mixed_up = Podherd::launch(&site.cluster.kubeconfig, &format!("store: {{url_file: '{url}'}}"), &[]);
    assert!(!mixed_up.exit_status().await.success());
    assert!(mixed_up.log().contains("store.url_file is a URL") && !mixed_up.log().contains(DATABASE_PASSWORD));

    site.database.sql("INSERT INTO podherd_schema VALUES (2)").await;
    site.assert_refused(&site.cluster, &url, "it has schema version 2, and this podherd reads 1").await;
}

#[tokio::test]
async fn clusters_share_a_database_under_their_own_names_and_keep_their_rows_through_a_rename() {
    let site = Site::new().await;
    let (server, mut watcher) = site.replica("").await;
    let pod = site.run_task("job").await;
    site.end_and_delete(&pod, 3).await;
    watcher.verdict("job").await;
    drop(server);

    let other = Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await;
    let url = site.database.url();
    site.assert_refused(&other, &url, "belongs to another cluster").await;
    let west = Podherd::spawn(&other.kubeconfig, "clusters: [{name: west}]", &["--store", &url]).await.ready().await;
    assert_fails(get(&west, uid(&pod)).await, Code::NotFound, "there is no task");

    let (_renamed, mut watcher) = site.replica("clusters: [{name: east}]").await;
    assert_eq!(watcher.verdict("job").await.cluster, "east");
}

#[tokio::test]
async fn history_outlasts_the_retention_until_its_age_or_its_namespaces_share_is_over() {
    let site = Site::new().await;
    let (server, _) = site.replica("tasks: {retention: 100ms}").await;
    let mut pods = Vec::new();
    for name in ["old", "middle", "new"] {
        site.end_and_delete(pods.push_mut(site.run_task(name).await), 3).await;
    }
    site.until_rows(3, "gone_at IS NOT NULL").await;
    eventually("the retention to end", async || (server.metric("podherd_tasks{").await == 0.0).then_some(())).await;
    assert_eq!(get(&server, uid(&pods[0])).await.unwrap().exit_code, Some(3));
    drop(server);

    let age = |pod, days| {
        format!("UPDATE podherd_tasks SET ended_at = now() - interval '{days} days' WHERE uid = '{}'", uid(pod))
    };
    site.database.sql(&age(&pods[0], 31)).await;
    site.database.sql(&age(&pods[1], 29)).await;
    let (server, _) = site.replica("tasks: {retention: 100ms}").await;
    site.until_rows(2, "true").await;
    assert_fails(get(&server, uid(&pods[0])).await, Code::NotFound, "there is no task");
    drop(server);

    // The oldest of all is now the only task of another namespace.
    let copy = "INSERT INTO podherd_tasks SELECT cluster, 'quiet', 'quiet', is_job, task, 100, evidence, verdict, \
                ended_at - interval '1 hour', gone_at, 0, now(), 0, 0 FROM podherd_tasks ORDER BY ended_at LIMIT 1";
    site.database.sql(copy).await;
    let limit = site.database.sql("SELECT max(bytes) + 200 FROM podherd_tasks").await;
    let _server = site.replica(&format!("tasks: {{retention: 100ms, max_history_bytes: {limit}}}")).await;
    site.until_rows(2, "true").await;
    site.until_rows(2, &format!("uid IN ('quiet', '{}')", uid(&pods[2]))).await;
}

#[tokio::test]
async fn the_limit_on_history_spares_retained_verdicts() {
    let site = Site::new().await;
    let (server, _) = site.replica("").await;
    for name in ["history", "retained", "also-retained"] {
        site.end_and_delete(&site.run_task(name).await, 3).await;
    }
    site.until_rows(3, "gone_at IS NOT NULL").await;
    drop(server);
    // The last to end was the first to go.
    let age = "UPDATE podherd_tasks SET ended_at = now(), gone_at = now() - interval '2 days' \
               WHERE position('history' IN task) > 0";
    site.database.sql(age).await;

    let config = "tasks: {retention: 24h, max_history_bytes: 1}";
    let _pruner = site.replica(config).await;
    site.until_rows(0, "gone_at < now() - interval '1 day'").await;
    let (_new, watcher) = site.replica(config).await;
    assert_eq!(watcher.tasks().count(), 2);
}

#[tokio::test]
async fn an_install_with_short_limits_leaves_the_verdicts_and_tails_of_other_namespaces_alone() {
    let site = Site::new().await;
    let (server, _) = site.replica("").await;
    site.end_and_delete(&site.run_task("job").await, 3).await;
    site.until_rows(1, "gone_at IS NOT NULL").await;
    drop(server);
    // Another install's task, and a tail for each task.
    let copy = "INSERT INTO podherd_tasks SELECT cluster, 'other', 'other', is_job, task, bytes, evidence, verdict, \
                ended_at, gone_at, 0, now(), 0, 0 FROM podherd_tasks; \
                INSERT INTO podherd_log_tails SELECT cluster, uid, namespace, extract(epoch FROM now()) * 1000 - 5000, \
                1, '', '', '' FROM podherd_tasks";
    site.database.sql(copy).await;

    let _short = site.replica("{tasks: {retention: 1ms, history: 1ms}, logs: {keep_tail: true, max_age: 1s}}").await;

    for table in ["podherd_tasks", "podherd_log_tails"] {
        let select = format!("SELECT uid FROM {table}");
        let left = async || Some(site.database.sql(&select).await).filter(|uids| uids.lines().count() < 2);
        assert_eq!(eventually("its own rows to go", left).await, "other", "{table}");
    }
}

#[tokio::test]
async fn a_quiet_namespace_keeps_its_verdict_through_a_restart() {
    let site = Site::new().await;
    let quiet = site.cluster.new_namespace().await;
    let args = ["-n", &site.namespace, "-n", &quiet, "--store", &site.database.url()];
    let start =
        async || Podherd::spawn(&site.cluster.kubeconfig, "tasks: {max_retained: 3}", &args).await.ready().await;
    let server = start().await;
    site.end_and_delete(&start_task(&site.cluster, &quiet, "nightly").await, 0).await;
    for number in 0..5 {
        site.end_and_delete(&site.run_task(&format!("busy-{number}")).await, 0).await;
    }
    site.until_rows(6, "gone_at IS NOT NULL").await;
    drop(server);

    let server = start().await;
    let watcher = Watcher::synced(&server, WatchTaskStatesRequest::default()).await;
    let names = BTreeSet::from_iter(watcher.tasks().map(|task| task.pod_name.as_str()));
    assert_eq!(names, ["busy-3", "busy-4", "nightly"].into());
}

#[tokio::test]
async fn one_callers_slow_reports_hold_up_neither_another_caller_nor_a_search_of_the_memory() {
    let site = Site::new().await;
    let (server, _) = site.replica("").await;
    let until_running = async |query: &str, count: usize| {
        let sql = format!(
            "SELECT count(*) >= {count} FROM pg_stat_activity WHERE state = 'active' AND query LIKE '{query}%'"
        );
        eventually(query, async || (site.database.sql(&sql).await == "t").then_some(())).await;
    };
    let ever = Some(Default::default());
    let reports = async {
        until_running("BEGIN; LOCK", 1).await;
        let request = SummarizeTasksRequest { ended_after: ever, ..Default::default() };
        let report = async || server.client().await.summarize_tasks(request.clone()).await;
        futures::future::select_all((0..7).map(|_| Box::pin(report()))).await.0
    };
    let others = async {
        until_running("SELECT count(*) OVER", 2).await;
        server.client().await.summarize_tasks(SummarizeTasksRequest::default()).await.unwrap();

        // Without authentication, a caller is an address.
        let endpoint = Endpoint::from_shared(format!("http://{}", server.grpc)).unwrap();
        let mut other = Client::new(endpoint.local_address(Some([127, 0, 0, 2].into())).connect().await.unwrap());
        tokio::select! {
            answer = other.list_tasks(ListTasksRequest { ended_after: ever, ..Default::default() }) => panic!("{answer:?}"),
            () = until_running("SELECT task, evidence, is_job FROM (", 1) => {}
        }
    };
    tokio::select! {
        _ = site.database.sql("BEGIN; LOCK podherd_tasks; SELECT pg_sleep(600)") => panic!("the lock has ended"),
        answer = reports => panic!("the others waited until a report had ended: {answer:?}"),
        () = others => {}
    }
}

#[tokio::test]
async fn commits_that_hang_do_not_use_up_the_databases_connections() {
    let site = Site::new().await;
    let (_server, mut watcher) = site.replica("").await;
    let require_standby = async |name: &str| {
        site.database.sql(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'")).await;
        site.database.sql("SELECT pg_reload_conf()").await;
    };
    let waiting = async || {
        let select = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' OR wait_event_type = 'Lock'";
        Vec::from_iter(site.database.sql(select).await.lines().map(String::from))
    };
    require_standby("absent").await;
    site.end_and_delete(&site.run_task("job").await, 3).await;

    let mut seen = BTreeSet::new();
    let third_try = async || {
        seen.extend(waiting().await);
        (seen.len() >= 3).then_some(())
    };
    eventually("the third try", third_try).await;
    eventually("only the first and the latest to be left", async || (waiting().await.len() <= 2).then_some(())).await;

    require_standby("").await;
    assert_eq!(outcome(&watcher.verdict("job").await), (Failed, "Error"));
}

#[tokio::test]
async fn a_replica_stores_its_verdicts_again_in_a_database_that_has_lost_them() {
    let site = Site::new().await;
    let (server, _) = site.replica("").await;
    let pod = site.run_task("job").await;
    site.end_and_delete(&pod, 3).await;
    site.until_rows(1, "gone_at IS NOT NULL").await;

    let restore = "DELETE FROM podherd_tasks; UPDATE podherd_clusters SET revision = 0; \
                   SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'podherd'";
    site.database.sql(restore).await;

    site.until_rows(1, "verdict IS NOT NULL").await;
    server.until_logged("has lost commits").await;
    assert_eq!(get(&site.replica("").await.0, uid(&pod)).await.unwrap().exit_code, Some(3));
}

#[tokio::test]
async fn sslrootcert_is_the_only_authority_that_is_trusted() {
    let site = Site::new().await;
    let url = site.database.url();
    let right = site.database.certificate();
    let wrong = tempfile::NamedTempFile::new().unwrap();
    fs::write(&wrong, rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap().cert.pem()).unwrap();
    let wrong = wrong.path().display();

    for (parameters, complaint) in [
        (format!("sslmode=require&sslrootcert={wrong}"), "certificate"),
        (format!("sslmode=verify-ca&sslrootcert={wrong}"), "certificate"),
        (format!("sslmode=verify-full&sslrootcert={wrong}"), "certificate"),
        (format!("sslrootcert={wrong}"), "certificate"),
        ("sslmode=verify-ca".into(), "needs the authority's file as sslrootcert"),
        ("sslmode=require&sslrootcert=/no/ca.pem".into(), "sslrootcert /no/ca.pem: No such file"),
        (format!("sslcert={wrong}&sslkey=/no/key.pem"), "sslkey /no/key.pem: No such file"),
    ] {
        let mut podherd = tokio::process::Command::new(BINARY);
        podherd.args(["serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "-n", &site.namespace]);
        podherd.env("KUBECONFIG", &site.cluster.kubeconfig).env("PODHERD_STORE", format!("{url}?{parameters}"));
        // The system trusts the server.
        let output =
            within(&parameters, podherd.env("SSL_CERT_FILE", &right).kill_on_drop(true).output()).await.unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && log.contains(complaint), "{parameters}: {log}");
    }

    // Only verify-full checks the name.
    let by_address = url.replace("localhost", "127.0.0.1");
    for mode in ["require", "verify-ca"] {
        site.replica_at(&format!("{by_address}?sslmode={mode}&sslrootcert={}", right.display()), "").await;
    }
}

#[tokio::test]
async fn a_password_that_rotates_is_read_from_its_file_again() {
    let site = Site::new().await;
    site.database.sql("CREATE USER rotating SUPERUSER PASSWORD 'first'").await;
    let url_file = tempfile::NamedTempFile::new().unwrap();
    let write_url = |password| {
        fs::write(&url_file, format!("postgres://rotating:{password}@localhost:{}/postgres", site.database.port))
            .unwrap();
    };
    write_url("first");
    let config = format!("store: {{url_file: {}}}", url_file.path().display());
    let _server = Podherd::confined(&site.cluster, &site.namespace, &config).await;

    write_url("second");
    site.database.sql("ALTER USER rotating PASSWORD 'second'").await;
    site.database.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'rotating'").await;

    site.end_and_delete(&site.run_task("job").await, 3).await;
    site.until_rows(1, "verdict IS NOT NULL").await;
}

/// The sample is from the first release, and from another cluster, so this podherd may not read its own cluster's UID.
#[tokio::test]
async fn a_data_directory_of_the_first_release_is_imported_once_and_left_whole() {
    let site = Site::on(Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await).await;
    let rules =
        serde_json::json!([{"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["get", "list", "watch"]}]);
    let token = site.cluster.token_with(&site.namespace, true, rules).await;
    let kubeconfig = site.cluster.kubeconfig_with(None, Some(&token));
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/format-1.redb.gz");
    let bytes = std::process::Command::new("gzip").args(["-dc", sample]).output().unwrap().stdout;
    let data = TempDir::new().unwrap();
    let file = data.path().join("default.redb");
    fs::write(&file, &bytes).unwrap();

    let url = site.database.url();
    let (directory, store) = (["--data-dir", data.path().to_str().unwrap()], ["--store", &url]);
    let both = [directory, store].concat();
    let snapshot = async |args: &[&str]| {
        let config = "{tasks: {retention: 36500d}, store: {guess_wait: 0s}}";
        let server = Podherd::spawn(kubeconfig.path(), config, args).await;
        let watcher = Watcher::synced(&server, WatchTaskStatesRequest::default()).await;
        BTreeMap::from_iter(watcher.tasks().map(|task| (task.pod_name.clone(), task.clone())))
    };
    let mut knows_better = Podherd::launch(&site.cluster.kubeconfig, "", &both);
    assert!(
        !knows_better.exit_status().await.success() && knows_better.log().contains("it belongs to another cluster")
    );

    let imported = snapshot(&both).await;
    let states = Vec::from_iter(imported.iter().map(|(name, task)| (name.as_str(), task.state())));
    let expected = [
        ("evicted", Killed),
        ("failed", Failed),
        ("half-failed", Failed),
        ("node-gone", Lost),
        ("running", Lost),
        ("succeeded", Succeeded),
    ];
    assert_eq!(states, expected);
    assert_eq!(snapshot(&store).await, imported);
    site.database.sql(&format!("DELETE FROM podherd_tasks WHERE uid = '{}'", imported["failed"].uid)).await;
    assert_eq!(snapshot(&both).await.len(), 5, "it was imported again");
    assert!(fs::read(&file).unwrap() == bytes && data.path().read_dir().unwrap().count() == 1);

    let alone = snapshot(&directory).await;
    assert_eq!(Vec::from_iter(alone.iter().map(|(name, task)| (name.as_str(), task.state()))), expected);
    assert_eq!(alone["failed"], imported["failed"]);
}
