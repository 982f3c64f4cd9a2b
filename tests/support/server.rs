//! The real podherd binary, as a process.

use std::{
    fs::{self, File},
    path::Path,
    process::{ExitStatus, Output},
};

use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::{Child, Command},
};
use tonic::transport::Channel;

use super::{Cluster, eventually, within};

pub const BINARY: &str = env!("CARGO_BIN_EXE_podherd");

pub type Client = podherd::api::Client<Channel>;

/// Killed when dropped. If the test is failing then, its log is printed.
pub struct Podherd {
    pub grpc: String,
    pub admin: String,
    child: Child,
    directory: TempDir,
}

impl Podherd {
    /// Starts one with the YAML `config`, and waits until it is ready.
    pub async fn start(cluster: &Cluster, config: &str) -> Self {
        Self::spawn(&cluster.kubeconfig, config, &[]).await.ready().await
    }

    /// One that is confined to `namespace`, and so sees no other test's pods.
    pub async fn confined(cluster: &Cluster, namespace: &str, config: &str) -> Self {
        Self::spawn(&cluster.kubeconfig, config, &["--namespace", namespace]).await.ready().await
    }

    /// Returns once it listens, on free ports unless `args` has `--listen`.
    pub async fn spawn(kubeconfig: &Path, config: &str, args: &[&str]) -> Self {
        Self::launch(kubeconfig, config, args).listening().await
    }

    pub async fn listening(mut self) -> Self {
        let line = self.logged(|line| line["message"] == "listening").await;
        [self.grpc, self.admin] = ["grpc", "admin"].map(|key| line[key].as_str().unwrap().to_owned());
        self
    }

    /// Returns at once, for a podherd that is expected to fail.
    pub fn launch(kubeconfig: &Path, config: &str, args: &[&str]) -> Self {
        Self::launch_at_home(kubeconfig, config, args, None)
    }

    /// With the default data directory below `home`. Without one it gets its own, and so starts with nothing.
    pub fn launch_at_home(kubeconfig: &Path, config: &str, args: &[&str], home: Option<&Path>) -> Self {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("config.yaml"), config).unwrap();
        let child = Command::new(BINARY)
            .args(["serve", "--log-format", "json", "--admin-listen", "127.0.0.1:0", "--config"])
            .arg(directory.path().join("config.yaml"))
            .args((!args.contains(&"--listen")).then_some("--listen=127.0.0.1:0"))
            .args(args)
            .env("PODHERD_LOG", "info,audit=debug")
            .env("KUBECONFIG", kubeconfig)
            .env("XDG_STATE_HOME", home.unwrap_or(directory.path()))
            .stderr(File::create(directory.path().join("log")).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Self { grpc: String::new(), admin: String::new(), child, directory }
    }

    pub async fn ready(self) -> Self {
        eventually("podherd to be ready", async || (self.http("/ready").await.0 == 200).then_some(())).await;
        self
    }

    pub async fn channel(&self) -> Channel {
        Channel::from_shared(format!("http://{}", self.grpc)).unwrap().connect().await.unwrap()
    }

    pub async fn client(&self) -> Client {
        Client::new(self.channel().await)
    }

    /// Runs a client command, such as `["get", "-o", "json"]`, against this server.
    pub async fn cli(&self, args: &[&str]) -> Output {
        within("the command", Command::new(BINARY).args(args).args(["--server", &self.grpc]).output()).await.unwrap()
    }

    /// The admin server's status and body.
    pub async fn http(&self, path: &str) -> (u16, String) {
        let connected = TcpStream::connect(&self.admin).await;
        let (mut socket, mut reply) = (connected.expect("podherd should be running"), String::new());
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        socket.read_to_string(&mut reply).await.unwrap();
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// The sum of the samples whose line begins with `prefix`.
    pub async fn metric(&self, prefix: &str) -> f64 {
        let text = self.http("/metrics").await.1;
        text.lines()
            .filter(|line| line.starts_with(prefix))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    /// The whole log of a podherd that has exited.
    pub fn log(&self) -> String {
        assert!(self.child.id().is_none(), "lines may still be queued: use `stop_and_read_log` or `until_logged`");
        self.log_so_far()
    }

    /// Sends SIGTERM, and returns every line that was logged before it. The line for the signal shows that they are
    /// all written, so this is the way to show that something was not logged.
    pub async fn stop_and_read_log(&self) -> String {
        self.signal("TERM").await;
        let last = r#""message":"shutting down""#;
        self.until_logged(last).await;
        self.log_so_far().split_inclusive('\n').take_while(|line| !line.contains(last)).collect()
    }

    /// Waits until the log has this text.
    pub async fn until_logged(&self, text: &str) {
        eventually(text, async || self.log_so_far().contains(text).then_some(())).await;
    }

    /// What has been written, without the lines that are still queued.
    pub fn log_so_far(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    /// Waits for a log line.
    pub async fn logged(&mut self, is_it: impl Fn(&Value) -> bool) -> Value {
        eventually("a log line", async || {
            let has_exited = self.child.try_wait().unwrap().is_some();
            json_lines(&self.log_so_far())
                .into_iter()
                .find(&is_it)
                .or_else(|| has_exited.then(|| panic!("podherd has exited")))
        })
        .await
    }

    pub fn pid(&self) -> u32 {
        self.child.id().expect("podherd should be running")
    }

    /// Sends a signal, such as `TERM` or `STOP`.
    pub async fn signal(&self, name: &str) {
        assert!(Command::new("kill").args(["-s", name, &self.pid().to_string()]).status().await.unwrap().success());
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }

    pub async fn exit_status(&mut self) -> ExitStatus {
        within("podherd to exit", self.child.wait()).await.unwrap()
    }
}

pub fn json_lines(log: &str) -> Vec<Value> {
    log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

impl Drop for Podherd {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log_so_far();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- the end of podherd's log\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
