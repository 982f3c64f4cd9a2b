//! Stopping the sidecars that keep a finished pod alive.

use std::sync::Arc;

use serde::Deserialize;

use crate::{
    api::{ShutdownSidecarRequest, ShutdownSidecarResponse},
    error::{Error, Result, Steps},
    herd::Herd,
    model::{ContainerPattern, Glob},
};

/// The `sidecars` section of the configuration.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}

impl Config {
    /// `--auto-shutdown-sidecars`.
    pub fn enable_auto(&mut self) {}
}

pub struct Catalog;

impl Catalog {
    pub fn new(_: &Config) -> Result<Self, String> {
        Ok(Self)
    }

    /// The containers that are known sidecars, and so never a task's main one by default.
    pub fn patterns(&self) -> Vec<ContainerPattern> {
        vec![ContainerPattern { names: vec![Glob("istio-proxy".into())], images: vec![Glob("*/proxyv2".into())] }]
    }
}

pub struct Sidecars;

impl Sidecars {
    pub fn start(_: Arc<Herd>, _: Arc<Catalog>, _: &Config) -> Arc<Self> {
        Arc::new(Self)
    }

    pub async fn shutdown(self: &Arc<Self>, _: ShutdownSidecarRequest) -> Result<Steps<ShutdownSidecarResponse>> {
        Err(Error::new(tonic::Code::Unimplemented, "UNIMPLEMENTED", "ShutdownSidecar is not built yet"))
    }
}
