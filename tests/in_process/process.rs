//! What only a process of its own shows: standard error, signals, and the metrics at its start. These run on real time.

use std::{process::Stdio, time::Duration};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    net::{TcpSocket, TcpStream},
    process::{Child, ChildStderr, Command},
    time::{sleep, timeout},
};

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(30);

/// `podherd serve`, whose log is read only when the test reads it.
struct Process {
    child: Child,
    link: Link,
    log: Lines<BufReader<ChildStderr>>,
    grpc: String,
    admin: String,
    _files: TempDir,
}

impl Process {
    async fn start(server: &ApiServer) -> Self {
        Self::start_with(server, "{}").await
    }

    async fn start_with(server: &ApiServer, config: &str) -> Self {
        Self::start_with_env(server, config, &[("PODHERD_LOG", "info,audit=debug")]).await
    }

    async fn start_with_env(server: &ApiServer, config: &str, env: &[(&str, &str)]) -> Self {
        let link = server.link();
        let address = link.listen().await;
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "users": [{"name": "test", "user": {}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{address}")}}],
        });
        let files = tempfile::tempdir().unwrap();
        std::fs::write(files.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        std::fs::write(files.path().join("config"), config).unwrap();
        // The shell gives it a low limit on open files, and a lower soft one, as many container runtimes do.
        let mut child = Command::new("/bin/sh")
            .args(["-c", r#"ulimit -Sn 64 && ulimit -Hn 320 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_podherd")])
            .args(["serve", "--config", "config", "--kubeconfig", "kubeconfig", "--log-format", "json"])
            .args(["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"])
            .current_dir(files.path())
            .env_clear()
            .env("XDG_STATE_HOME", files.path())
            .envs(env.iter().copied())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        let listening: serde_json::Value = serde_json::from_str(&log.next_line().await.unwrap().unwrap()).unwrap();
        let [grpc, admin] = ["grpc", "admin"].map(|port| listening[port].as_str().unwrap().into());
        Self { child, link, log, grpc, admin, _files: files }
    }

    /// The whole response to a GET on the admin port.
    async fn http(&self, path: &str) -> String {
        let exchange = async {
            let mut socket = TcpStream::connect(&self.admin).await.unwrap();
            socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
            let mut response = String::new();
            socket.read_to_string(&mut response).await.unwrap();
            response
        };
        timeout(PATIENCE, exchange).await.unwrap_or_else(|_| panic!("{path} did not answer"))
    }

    async fn metric(&self, name: &str) -> Option<f64> {
        let metrics = self.http("/metrics").await;
        let line = metrics.lines().find(|line| line.starts_with(name))?;
        Some(line.rsplit(' ').next().unwrap().parse().unwrap())
    }

    async fn until_metric(&self, name: &str, is_right: impl Fn(f64) -> bool) {
        let polling = async {
            while !self.metric(name).await.is_some_and(&is_right) {
                sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(2 * PATIENCE, polling).await.unwrap_or_else(|_| panic!("{name} did not get there"));
    }

    /// Sends SIGTERM and expects a clean exit.
    async fn terminate(&mut self) {
        let signal = format!("kill -TERM {}", self.child.id().unwrap());
        assert!(Command::new("sh").args(["-c", &signal]).status().await.unwrap().success());
        let status = timeout(PATIENCE, self.child.wait()).await.expect("SIGTERM did not end it").unwrap();
        assert!(status.success(), "{status}");
    }
}

fn cluster_with_tasks(count: usize) -> ApiServer {
    let server = ApiServer::new();
    for number in 0..count {
        server.put(task_pod(&format!("p{number}")));
    }
    server
}

#[tokio::test]
async fn a_log_that_nobody_reads_blocks_neither_the_server_nor_its_exit() {
    // Their audit lines are several times what a pipe holds.
    let mut podherd = Process::start(&cluster_with_tasks(1000)).await;
    podherd.until_metric("podherd_synced", |synced| synced == 1.0).await;
    assert!(podherd.http("/live").await.contains("200 OK"));
    podherd.terminate().await;
}

#[tokio::test]
async fn a_log_that_is_read_has_every_line_up_to_the_last() {
    let mut podherd = Process::start(&cluster_with_tasks(1000)).await;
    let mut pods = 0;
    loop {
        let line = timeout(PATIENCE, podherd.log.next_line()).await.unwrap().unwrap().unwrap();
        if line.contains(r#""message":"synced""#) {
            break;
        }
        pods += usize::from(line.contains(r#""message":"pod""#));
    }
    assert_eq!(pods, 1000);

    podherd.terminate().await;
    let mut rest = String::new();
    podherd.log.into_inner().read_to_string(&mut rest).await.unwrap();
    assert!(rest.contains("shutting down"), "{rest}");
}

#[tokio::test]
async fn the_default_log_has_a_line_for_each_verdict_and_none_for_other_changes() {
    let server = cluster_with_tasks(3);
    server.put(task_pod("done").with(exited(0, server.now())));
    let mut podherd = Process::start_with_env(&server, "{}", &[]).await;
    let mut audited = Vec::new();
    loop {
        let line = timeout(PATIENCE, podherd.log.next_line()).await.unwrap().unwrap().unwrap();
        let line: serde_json::Value = serde_json::from_str(&line).unwrap();
        if line["target"] == "audit" {
            audited.push(format!("{} {}", line["message"], line["pod"]));
        }
        if line["message"] == "verdict" {
            break;
        }
    }
    assert_eq!(audited, [r#""verdict" "done""#]);
}

/// A connection from 127.0.0.`host`, unless podherd closes it instead of sending its HTTP/2 settings.
async fn connect_from(host: u8, address: &str) -> Option<TcpStream> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, host], 0).into()).unwrap();
    let mut stream = socket.connect(address.parse().unwrap()).await.unwrap();
    timeout(PATIENCE, stream.read_u8()).await.expect("neither served nor closed").ok().map(|_| stream)
}

/// As many connections from one address as podherd allows.
async fn flood_from(host: u8, address: &str) -> Vec<TcpStream> {
    let mut held = Vec::new();
    while let Some(stream) = connect_from(host, address).await {
        held.push(stream);
    }
    held
}

#[tokio::test]
async fn the_command_line_names_the_limit_that_refused_its_connection() {
    let podherd = Process::start_with(&ApiServer::new(), "limits: {connections_per_caller: 2}").await;
    let _held = flood_from(1, &podherd.grpc).await;
    for server in [podherd.grpc.clone(), format!("https://{}", podherd.grpc)] {
        let mut watch = Command::new(env!("CARGO_BIN_EXE_podherd"));
        let output = watch.args(["watch", "--server", &server]).env_clear().output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains("limits.connections_per_caller"), "{server}: {said}");
    }
}

#[tokio::test]
async fn addresses_that_hold_all_they_can_leave_connections_for_others_and_for_probes() {
    let mut podherd = Process::start_with(&ApiServer::new(), "limits: {connections_per_caller: 100}").await;
    let mut held = Vec::new();
    for host in 2..6 {
        held.push(flood_from(host, &podherd.grpc).await);
    }
    // The port has three quarters of the 320 open files, and keeps a quarter of that for addresses with few.
    assert_eq!(Vec::from_iter(held.iter().map(Vec::len)), [100, 80, 4, 4]);
    assert_eq!(podherd.metric(r#"podherd_refused_connections_total{port="grpc"}"#).await, Some(4.0));

    held.clear();
    let retrying = async { while connect_from(2, &podherd.grpc).await.is_none() {} };
    timeout(PATIENCE, retrying).await.expect("closed connections still count");
    podherd.terminate().await;
    let mut log = String::new();
    podherd.log.into_inner().read_to_string(&mut log).await.unwrap();
    assert!(log.contains("limits.connections_per_caller"), "{log}");
}

#[tokio::test]
async fn metrics_without_labels_start_at_zero() {
    let podherd = Process::start(&ApiServer::new()).await;
    for name in
        ["log_dropped_lines_total", "watch_resets_total", "undecodable_objects_total", "store_commit_seconds_count"]
    {
        assert_eq!(podherd.metric(&format!("podherd_{name}")).await, Some(0.0), "{name}");
    }
}

#[tokio::test]
async fn a_fatal_error_is_the_last_line_whatever_the_log_level() {
    let output = Command::new(env!("CARGO_BIN_EXE_podherd"))
        .args(["serve", "--kubeconfig", "absent.yaml", "--no-store", "--log-level", "off"])
        .args(["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"])
        .env_clear()
        .output()
        .await
        .unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(log.starts_with("podherd: cannot use the kubeconfig") && log.lines().count() == 1, "{log}");
}

#[tokio::test]
async fn a_wait_goes_on_through_an_outage_and_names_it() {
    let server = cluster_with_tasks(1);
    let podherd = Process::start(&server).await;
    podherd.until_metric("podherd_synced", |synced| synced == 1.0).await;
    podherd.link.cut();
    let uid = server.get(Kind::Pod, "p0").unwrap()["metadata"]["uid"].as_str().unwrap().to_owned();
    let wait = async |target: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_podherd"));
        let output = command
            .arg("wait")
            .args(target)
            .args(["--timeout", "2s", "--server", &podherd.grpc])
            .output()
            .await
            .unwrap();
        assert_eq!(output.status.code(), Some(124), "{output:?}");
        String::from_utf8(output.stderr).unwrap().lines().last().unwrap().to_owned()
    };
    let by_uid = ["--uid", &uid];
    let (by_name, by_uid) = tokio::join!(wait(&["p0", "-n", NAMESPACE]), wait(&by_uid));
    assert!(by_name.contains("502") || by_name.contains("refused"), "{by_name}");
    assert!(by_uid.contains("watch on the cluster is down since"), "{by_uid}");
}
