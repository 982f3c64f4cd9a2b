//! Running a client command, and the certificates and kubeconfigs that it is given.

use std::{fs, process::Stdio};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::{BINARY, Cluster, unique, within};

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub async fn from(command: &mut Command) -> Self {
        let output = within("the command", command.output()).await.unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    pub fn assert_prints(&self, text: &str) {
        assert!(self.status == 0 && self.stdout.contains(text), "wanted {text:?}, got {self:?}");
    }

    #[track_caller]
    pub fn assert_fails(&self, text: &str) {
        assert!(self.status == 1 && self.stderr.contains(text), "wanted a failure with {text:?}, got {self:?}");
    }
}

/// `podherd` with these words. It can't find the current kube context.
pub fn command(line: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(line.split_whitespace()).env("KUBECONFIG", "/nonexistent").kill_on_drop(true);
    command
}

pub async fn run(line: &str) -> Ran {
    Ran::from(&mut command(line)).await
}

/// A command that goes on, such as `watch`.
pub struct LongCommand {
    _child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl LongCommand {
    pub fn start(line: &str) -> Self {
        let mut child = command(line).stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), _child: child }
    }

    pub async fn until(&mut self, text: &str) {
        while !within(text, self.lines.next_line()).await.unwrap().expect("the command has ended").contains(text) {}
    }
}

/// A directory of files for commands and servers.
pub struct Files(TempDir);

impl Files {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    pub fn write(&self, name: &str, text: &str) -> String {
        fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes `NAME.pem` and `NAME.key` for the user `NAME` and for `host`, and their own CA as `NAME-ca.pem`.
    pub fn issue(&self, name: &str, host: &str) {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, unique("ca"));
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (mut leaf, key) = (CertificateParams::new([host.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        leaf.distinguished_name.push(DnType::CommonName, name);
        self.write(&format!("{name}-ca.pem"), &authority.pem());
        self.write(&format!("{name}.pem"), &leaf.signed_by(&key, &authority).unwrap().pem());
        self.write(&format!("{name}.key"), &key.serialize_pem());
    }

    /// The `tls` section for the certificate that was issued as `server`.
    pub fn server_tls(&self) -> Value {
        json!({"cert_file": self.path("server.pem"), "key_file": self.path("server.key")})
    }

    /// Writes a kubeconfig for `cluster`, whose context `test` has this user and these fields.
    pub fn kubeconfig(&self, cluster: &Cluster, user: Value, context: Value) -> String {
        let mut config: Value = serde_saphyr::from_str(&fs::read_to_string(&cluster.kubeconfig).unwrap()).unwrap();
        config["users"][0]["user"] = user;
        let context = super::pods::merged(config["contexts"][0]["context"].take(), context);
        config["contexts"] = json!([{"name": "test", "context": context}]);
        config["current-context"] = "test".into();
        self.write("kubeconfig", &config.to_string())
    }
}

/// RBAC rules from `"verb resource"`.
pub fn rules(rights: &[&str]) -> Value {
    let rule = |(verb, resource): (&str, &str)| {
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        json!({"apiGroups": [group], "verbs": [verb], "resources": [resource]})
    };
    rights.iter().filter_map(|right| right.split_once(' ')).map(rule).collect()
}
