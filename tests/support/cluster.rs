//! A real API server, driven with plain JSON.

use std::path::{Path, PathBuf};

use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{eventually, required_env, unique};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cluster");

pub struct Cluster {
    pub kubeconfig: PathBuf,
    pub client: kube::Client,
    own: Option<OwnDirectory>,
}

struct OwnDirectory(TempDir);

impl Drop for OwnDirectory {
    fn drop(&mut self) {
        let _ = std::process::Command::new(SCRIPT).arg("stop").arg(self.0.path()).status();
    }
}

impl Cluster {
    /// The one that the tier's tests share. Each keeps to namespaces and nodes of its own.
    pub async fn shared() -> Self {
        Self::at(required_env("PODHERD_TEST_KUBECONFIG").into(), None).await
    }

    /// A control plane for one test, which may stop it. `env` is for `scripts/cluster start`.
    pub async fn own(env: &[(&str, &str)]) -> Self {
        let directory = OwnDirectory(TempDir::new().unwrap());
        script("start", directory.0.path(), env).await;
        Self::at(directory.0.path().join("kubeconfig"), Some(directory)).await
    }

    async fn at(kubeconfig: PathBuf, own: Option<OwnDirectory>) -> Self {
        let file = Kubeconfig::read_from(&kubeconfig).unwrap();
        let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
        config.default_retry = false;
        Self { kubeconfig, client: config.try_into().unwrap(), own }
    }

    /// Runs one of the faults of `scripts/cluster`, such as `stop-apiserver` or `compact`.
    pub async fn control(&self, command: &str) {
        script(command, self.own.as_ref().expect("only a test's own cluster may be disturbed").0.path(), &[]).await;
    }

    /// One request. An error is the HTTP status, or 0 where there was no answer, and its text.
    pub async fn try_request(&self, method: &str, path: &str, body: &Value) -> Result<Value, (u16, String)> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        match self.client.request_text(request.body(body).unwrap()).await {
            Ok(text) => Ok(serde_json::from_str(&text).unwrap_or(Value::String(text))),
            Err(kube::Error::Api(status)) => Err((status.code, status.message)),
            Err(error) => Err((0, error.to_string())),
        }
    }

    pub async fn request(&self, method: &str, path: &str, body: &Value) -> Value {
        self.try_request(method, path, body).await.unwrap_or_else(|error| panic!("{method} {path}: {error:?}"))
    }

    /// Repeats a request until the API server takes it. `None` where an earlier try turns out to have worked.
    pub async fn insist(&self, method: &str, path: &str, body: Value) -> Option<Value> {
        eventually(&format!("{method} {path}"), async || match self.try_request(method, path, &body).await {
            Ok(answer) => Some(Some(answer)),
            Err((404, _)) if method == "DELETE" => Some(None),
            Err((409, problem)) if problem.contains("already exists") => Some(None),
            Err(_) => None,
        })
        .await
    }

    /// As `create`, through an outage.
    pub async fn insist_on_creating(&self, object: &Value) -> Value {
        match self.insist("POST", &collection(object), object.clone()).await {
            Some(created) => created,
            None => self.insist("GET", &path(object), Value::Null).await.unwrap(),
        }
    }

    /// etcd's revision, which counts the changes of all kinds.
    pub async fn current_version(&self) -> u64 {
        version(&self.insist("GET", "/api/v1/pods?limit=1", Value::Null).await.unwrap())
    }

    /// The oldest version from which the API server can replay a collection, such as `/api/v1/pods`.
    pub async fn oldest_version(&self, collection: &str) -> u64 {
        let path = &format!("{collection}?watch=true&resourceVersion=1&timeoutSeconds=1");
        eventually("the oldest version", async || {
            let event = self.try_request("GET", path, &Value::Null).await.ok()?;
            let message = event["object"]["message"].as_str()?;
            message.strip_prefix("too old resource version: 1 (")?.strip_suffix(')')?.parse().ok()
        })
        .await
    }

    /// Renews Leases for ever, 20 times a second as the kubelets of 200 nodes do, so that versions pass without pods.
    pub async fn renew_leases(&self) -> ! {
        let metadata = json!({"namespace": "default", "name": unique("kubelet")});
        let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata});
        self.insist_on_creating(&lease).await;
        loop {
            let renewal = json!({"spec": {"renewTime": format!("{:.6}", jiff::Timestamp::now())}});
            self.insist("PATCH", &path(&lease), renewal).await;
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    }

    pub async fn get(&self, path: &str) -> Option<Value> {
        match self.try_request("GET", path, &Value::Null).await {
            Err((404, _)) => None,
            other => Some(other.unwrap()),
        }
    }

    /// Creates `object` in the collection that its `apiVersion`, `kind` and namespace name.
    pub async fn create(&self, object: &Value) -> Value {
        self.request("POST", &collection(object), object).await
    }

    pub async fn current(&self, object: &Value) -> Option<Value> {
        self.get(&path(object)).await
    }

    pub async fn patch(&self, object: &Value, patch: Value) -> Value {
        self.request("PATCH", &path(object), &patch).await
    }

    /// Plays the kubelet's part.
    pub async fn set_status(&self, object: &Value, status: Value) -> Value {
        self.request("PATCH", &format!("{}/status", path(object)), &json!({"status": status})).await
    }

    pub async fn delete(&self, object: &Value, grace_seconds: Option<u32>) {
        self.request("DELETE", &path(object), &json!({"gracePeriodSeconds": grace_seconds})).await;
    }

    pub async fn evict(&self, pod: &Value) {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(pod)}});
        self.request("POST", &format!("{}/eviction", path(pod)), &eviction).await;
    }

    pub async fn new_namespace(&self) -> String {
        let name = unique("test");
        self.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await;
        name
    }

    /// A Ready node with no kubelet behind it.
    pub async fn new_node(&self) -> Value {
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": super::pods::now()});
        let status = json!({"conditions": [ready], "addresses": [{"type": "InternalIP", "address": "192.0.2.7"}]});
        self.create(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": unique("node")}, "status": status}),
        )
        .await
    }

    /// A new service account's token. It has `rules` in `namespace`, or everywhere if `is_cluster_wide`.
    pub async fn token_with(&self, namespace: &str, is_cluster_wide: bool, rules: Value) -> String {
        let (name, rbac) = (unique("account"), "rbac.authorization.k8s.io");
        let account = self.create(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": namespace}})).await;
        let (role, scope) = if is_cluster_wide { ("ClusterRole", None) } else { ("Role", Some(namespace)) };
        let (version, metadata) = (format!("{rbac}/v1"), json!({"name": name, "namespace": scope}));
        self.create(&json!({"apiVersion": version, "kind": role, "metadata": metadata, "rules": rules})).await;
        self.create(&json!({
            "apiVersion": version, "kind": format!("{role}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": rbac, "kind": role, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        }))
        .await;
        let issued = self.request("POST", &format!("{}/token", path(&account)), &json!({"spec": {}})).await;
        issued["status"]["token"].as_str().unwrap().into()
    }

    /// The API server's `host:port`.
    pub fn address(&self) -> String {
        self.read_kubeconfig()["clusters"][0]["cluster"]["server"]
            .as_str()
            .unwrap()
            .trim_start_matches("https://")
            .into()
    }

    /// The kubeconfig, with another address or another token.
    pub fn kubeconfig_with(&self, address: Option<&str>, token: Option<&str>) -> tempfile::NamedTempFile {
        self.edited_kubeconfig(|cluster, user| {
            if let Some(address) = address {
                cluster["server"] = format!("https://{address}").into();
            }
            if let Some(token) = token {
                *user = json!({"token": token});
            }
        })
    }

    /// The kubeconfig, after `edit` has had its cluster and its user.
    pub fn edited_kubeconfig(&self, edit: impl FnOnce(&mut Value, &mut Value)) -> tempfile::NamedTempFile {
        let mut config = self.read_kubeconfig();
        let mut user = config["users"][0]["user"].take();
        edit(&mut config["clusters"][0]["cluster"], &mut user);
        config["users"][0]["user"] = user;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        file
    }

    fn read_kubeconfig(&self) -> Value {
        serde_saphyr::from_str(&std::fs::read_to_string(&self.kubeconfig).unwrap()).unwrap()
    }
}

async fn script(command: &str, directory: &Path, env: &[(&str, &str)]) {
    let status =
        tokio::process::Command::new(SCRIPT).arg(command).arg(directory).envs(env.iter().copied()).status().await;
    assert!(status.unwrap().success(), "scripts/cluster {command} failed");
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

pub fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap()
}

pub fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

pub fn path(object: &Value) -> String {
    format!("{}/{}", collection(object), name(object))
}

fn collection(object: &Value) -> String {
    let version = object["apiVersion"].as_str().unwrap();
    let kind = object["kind"].as_str().unwrap().to_lowercase();
    let plural = match kind.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if kind.ends_with('s') => format!("{kind}es"),
        None => format!("{kind}s"),
    };
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    format!("/{}/{version}{scope}/{plural}", if version == "v1" { "api" } else { "apis" })
}
