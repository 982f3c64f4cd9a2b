//! busybox stand-ins for sidecars, and the namespace in which a test runs them.

use serde_json::{Value, json};

use crate::support::{pods::*, *};

pub const ANSWER_200: &str = r"printf 'HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n'";
pub const QUIT: &str = "touch /tmp/quit";

/// Runs until /tmp/quit exists, then exits with `code`.
pub fn until_quit(code: i32) -> String {
    format!("trap 'exit 143' TERM; until [ -e /tmp/quit ]; do sleep 0.5; done; exit {code}")
}

/// Listens on loopback only. It logs each request line, and runs `reaction` on a POST to `path`.
pub fn listener(port: u16, path: &str, reaction: &str) -> String {
    format!(
        r#"cat >/tmp/answer <<'SH'
#!/bin/sh
read -r method path _
while read -r header && [ ${{#header}} -gt 1 ]; do :; done
echo "request $method $path" >/proc/1/fd/1
[ "$method $path" = "POST {path}" ] || exec printf 'HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n'
{reaction}
SH
chmod +x /tmp/answer
# busybox is built with one of two netcats, which take the address differently.
address=127.0.0.1
if nc --help 2>&1 | grep -q -e '-s ADDR'; then address="-s $address"; fi
nc -ll -p {port} $address -e /tmp/answer &
until netstat -ltn | grep -q 127.0.0.1:{port}; do sleep 0.1; done
"#
    )
}

/// A sidecar with an endpoint. The kubelet reports it as running only once it listens.
pub fn serving(name: &str, port: u16, path: &str, reaction: &str, code: i32) -> Value {
    let script = format!("{}touch /tmp/up; {}", listener(port, path, reaction), until_quit(code));
    let until_up = ["sh", "-c", "until [ -e /tmp/up ]; do sleep 0.1; done"];
    merged(container(name, &script), json!({"lifecycle": {"postStart": {"exec": {"command": until_up}}}}))
}

/// Answers 200 and exits with `code`.
pub fn obedient(name: &str, port: u16, path: &str, code: i32) -> Value {
    serving(name, port, path, &format!("{ANSWER_200}; {QUIT}"), code)
}

pub fn istio() -> Value {
    obedient("istio-proxy", 15020, "/quitquitquit", 0)
}

pub struct Yard {
    pub cluster: Cluster,
    pub namespace: String,
    _node: tokio::sync::RwLockReadGuard<'static, ()>,
}

impl Yard {
    pub async fn new() -> Self {
        let (_node, cluster) = (share_node().await, Cluster::shared().await);
        Self { namespace: cluster.new_namespace().await, cluster, _node }
    }

    pub async fn serve(&self, config: &str) -> Podherd {
        Podherd::confined(&self.cluster, &self.namespace, config).await
    }

    /// Creates a pod whose `worker` runs `script`, with `extra` laid over it.
    pub async fn create(&self, name: &str, script: &str, sidecars: &[Value], extra: Value) -> Value {
        let spec = json!({"containers": sidecars, "automountServiceAccountToken": false});
        let pod = merged(merged(task(&self.namespace, name, script), json!({"spec": spec})), extra);
        self.cluster.create(&pod).await
    }

    /// A pod whose work has succeeded, and whose sidecars run.
    pub async fn finished(&self, name: &str, sidecars: &[Value], extra: Value) -> Value {
        let pod = self.create(name, "true", sidecars, extra).await;
        self.until_held(&pod).await;
        pod
    }

    /// Waits until `worker` has exited at least once, and every other container runs.
    pub async fn until_held(&self, pod: &Value) {
        let is_set = |it: &Value| match it["name"] == "worker" {
            true => it["state"]["terminated"].is_object() || it["lastState"]["terminated"].is_object(),
            false => it["state"]["running"].is_object(),
        };
        self.until(pod, |status| status["containerStatuses"].as_array().is_some_and(|all| all.iter().all(is_set)))
            .await;
    }

    pub async fn until_phase(&self, pod: &Value, phase: &str) {
        self.until(pod, |status| status["phase"] == phase).await;
    }

    async fn until(&self, pod: &Value, check: impl Fn(&Value) -> bool) {
        eventually(name(pod), async || {
            // Many pods are awaited at once.
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            check(&self.cluster.current(pod).await?["status"]).then_some(())
        })
        .await;
    }

    pub async fn log(&self, pod: &Value, container: &str) -> String {
        let log = self.cluster.get(&format!("{}/log?container={container}", path(pod))).await.unwrap();
        log.as_str().unwrap().into()
    }

    /// How many HTTP requests a stand-in has had.
    pub async fn requests(&self, pod: &Value, container: &str) -> usize {
        self.log(pod, container).await.matches("request ").count()
    }

    /// Frees the node of whatever still runs.
    pub async fn clear(self) {
        let pods = format!("/api/v1/namespaces/{}/pods", self.namespace);
        self.cluster.request("DELETE", &pods, &json!({"gracePeriodSeconds": 0})).await;
    }
}
