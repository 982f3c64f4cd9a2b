//! Emptying a node within its disruption budgets.

use std::sync::Arc;

use serde::Deserialize;

use crate::{
    api::*,
    error::{Error, Result, Steps},
    herd::Herd,
    sidecar::Sidecars,
};

/// The pod annotations that a drain reads, besides podherd's own.
pub const POD_ANNOTATIONS: &[&str] = &[];

/// The `drain` section of the configuration.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}

pub struct Drains;

fn not_built<T>() -> Result<T> {
    Err(Error::new(tonic::Code::Unimplemented, "UNIMPLEMENTED", "drains are not built yet"))
}

impl Drains {
    pub fn start(_: Arc<Herd>, _: Arc<Sidecars>, _: &Config) -> Arc<Self> {
        Arc::new(Self)
    }

    pub async fn drain(self: &Arc<Self>, _: DrainNodeRequest) -> Result<Steps<DrainNodeResponse>> {
        not_built()
    }

    pub async fn list(&self, _: ListDrainsRequest) -> Result<ListDrainsResponse> {
        not_built()
    }

    pub async fn cancel(&self, _: CancelDrainRequest) -> Result<CancelDrainResponse> {
        not_built()
    }

    pub async fn resume(self: &Arc<Self>, _: ResumeNodesRequest) -> Result<Steps<ResumeNodesResponse>> {
        not_built()
    }
}
