//! The parts of a pod that the cache never holds, read afresh for one decision.
//!
//! Args and env can hold secrets, so nothing here implements `Debug`.

use std::collections::HashMap;

use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    metadata: Metadata,
    pub spec: Spec,
    status: ManifestStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    annotations: HashMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    containers: Vec<Launch>,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    pub share_process_namespace: bool,
    pub runtime_class_name: Option<String>,
}

/// How one regular container is started.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Launch {
    name: String,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub env: Vec<Variable>,
    pub ports: Vec<ContainerPort>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
    /// `None` where it is empty or comes from elsewhere, such as a Secret.
    pub value: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub container_port: i32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ManifestStatus {
    container_statuses: Vec<ContainerReadiness>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerReadiness {
    name: String,
    ready: bool,
}

impl Manifest {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }

    pub fn launch(&self, container: &str) -> Option<&Launch> {
        self.spec.containers.iter().find(|launch| launch.name == container)
    }

    pub fn is_ready(&self, container: &str) -> bool {
        self.status.container_statuses.iter().any(|status| status.name == container && status.ready)
    }
}
