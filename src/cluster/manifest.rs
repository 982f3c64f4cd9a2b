//! The parts of a pod that the cache never holds, read afresh for one decision.
//!
//! Args and env can hold secrets, so nothing here implements `Debug`.

use std::collections::HashMap;

use http::Method;
use serde::Deserialize;

use super::{Api, ApiError, api::unless_absent, wire::Kind};
use crate::model::Pod;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    metadata: Metadata,
    pub spec: Spec,
    status: Status,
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
    pub ports: Vec<Port>,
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
pub struct Port {
    pub name: String,
    pub container_port: i32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    container_statuses: Vec<Readiness>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Readiness {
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

impl Api {
    /// The pod as it is now, bypassing the cache.
    pub async fn get_with_manifest(&self, namespace: &str, name: &str) -> Result<Option<(Pod, Manifest)>, ApiError> {
        let path = format!("{}/{name}", Pod::path(Some(namespace)));
        let Some(body) = unless_absent(self.call(Method::GET, &path, None::<&()>).await)? else { return Ok(None) };
        // serde's own error would quote the value.
        let manifest = serde_json::from_slice(&body).map_err(|_| ApiError::Malformed("an unreadable pod".into()))?;
        Ok(Some((self.decode(&body)?, manifest)))
    }
}
