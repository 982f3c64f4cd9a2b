//! A real PostgreSQL on loopback, with TLS and a password, for one test.

use std::{
    fs,
    net::TcpListener,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Stdio,
};

use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::eventually;

pub const DATABASE_PASSWORD: &str = "hunter2-in-no-log";

pub struct Postgres {
    directory: TempDir,
    pub port: u16,
}

/// PgBouncer in transaction mode.
pub struct Pooler {
    pub url: String,
    _process: Child,
}

impl Postgres {
    pub async fn start() -> Self {
        let this = Self { directory: TempDir::new().unwrap(), port: free_port() };
        fs::write(this.path("password"), DATABASE_PASSWORD).unwrap();
        let flags = ["--username=podherd", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "--no-locale"];
        run(this.command("initdb").args(flags).args(["--encoding=UTF8", "data"])).await;

        let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        fs::write(this.certificate(), certified.cert.pem()).unwrap();
        fs::write(this.path("data/server.key"), certified.signing_key.serialize_pem()).unwrap();
        fs::set_permissions(this.path("data/server.key"), fs::Permissions::from_mode(0o600)).unwrap();
        let settings = format!("port={}\nssl=on\nunix_socket_directories=''\nshared_buffers=32MB\n", this.port);
        fs::write(this.path("data/postgresql.auto.conf"), settings).unwrap();
        this.resume().await;
        this
    }

    pub fn url(&self) -> String {
        url_for(self.port)
    }

    /// The server's self-signed certificate, which is for `localhost`.
    pub fn certificate(&self) -> PathBuf {
        self.path("data/server.crt")
    }

    /// Stops it at once, as a crash would.
    pub async fn crash(&self) {
        run(&mut self.stop_command()).await;
    }

    pub async fn resume(&self) {
        run(self.command("pg_ctl").args(["start", "--pgdata=data", "--log=log", "--wait"])).await;
    }

    /// The rows that `statement` gives, as text with `|` between the columns.
    pub async fn sql(&self, statement: &str) -> String {
        let flags = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--command", statement];
        run(self.command("psql").args(flags).arg(self.url())).await
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    pub async fn pooler(&self) -> Pooler {
        let port = free_port();
        fs::write(self.path("users"), format!(r#""podherd" "{DATABASE_PASSWORD}""#)).unwrap();
        let settings = [
            "[databases]",
            &format!("postgres = host=127.0.0.1 port={}", self.port),
            "[pgbouncer]",
            &format!("listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir ="),
            "auth_type = scram-sha-256\nauth_file = users",
            // So that a client's transactions move between server connections.
            "pool_mode = transaction\ndefault_pool_size = 2\nmin_pool_size = 2\nserver_round_robin = 1\n",
        ];
        fs::write(self.path("pgbouncer.ini"), settings.join("\n")).unwrap();
        let mut command = self.command("pgbouncer");
        let process = command.arg("pgbouncer.ini").stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        eventually("the pooler", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.ok()).await;
        Pooler { url: url_for(port), _process: process }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    /// These programs refuse to run as root, so root runs them in a user namespace where it has another number.
    fn command(&self, program: &str) -> Command {
        let is_root = fs::metadata(self.directory.path()).unwrap().uid() == 0;
        let mut command = Command::new(if is_root { "unshare" } else { program });
        if is_root {
            command.args(["--map-user=65534", "--map-group=65534", program]);
        }
        command.current_dir(self.directory.path());
        command
    }

    fn stop_command(&self) -> Command {
        let mut command = self.command("pg_ctl");
        command.args(["stop", "--pgdata=data", "--mode=immediate", "--wait"]);
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self.stop_command().as_std_mut().output();
    }
}

pub fn url_for(port: u16) -> String {
    format!("postgres://podherd:{DATABASE_PASSWORD}@localhost:{port}/postgres")
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

async fn run(command: &mut Command) -> String {
    let output = command.output().await.expect("PostgreSQL should be on PATH: run this tier through scripts/test");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}
