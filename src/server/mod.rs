//! The gRPC and admin servers, and what every call can reach: the options, and each cluster's features.

mod access;
mod admission;
mod certificates;
mod connections;
mod cron_jobs;
mod diagnosis;
mod drains;
mod intake;
mod jobs;
mod limits;
mod paging;
mod ports;
mod requests;
mod response_body;
mod searches;
mod service;
mod state_stream;
mod tasks;
mod webhooks;

/// The generated service trait. It sends the feed's frames, whose tasks are already encoded.
#[allow(clippy::all)]
mod stub {
    include!(concat!(env!("OUT_DIR"), "/server/podherd.v1.rs"));
}

use std::{sync::Arc, time::Duration};

use self::limits::{Caller, Quotas};
pub use self::{
    access::AuthConfig,
    certificates::TlsConfig,
    limits::Limits,
    requests::from_duration,
    stub::pod_lifecycle_service_server::{PodLifecycleService, PodLifecycleServiceServer},
};
pub(crate) use self::{
    access::Guard,
    certificates::Tls,
    connections::{Connections, Port},
    diagnosis::{Doctor, Setup},
    ports::{Readiness, admin_router, listen, routes},
    webhooks::webhook_router,
};
use crate::{
    bad_nodes::BadNodes,
    drain::Drains,
    error::{Error, Result},
    kill::Killer,
    lifecycle::Lifecycle,
    logs::LogReader,
    lookup::{Lookup, MissingKeys, Searcher},
    protect::Protector,
    runner::View,
    sidecar::Sidecars,
    workloads::Workloads,
};

#[derive(Clone, Debug)]
pub struct ServerOptions {
    pub limits: Limits,
    pub auth: AuthConfig,
    /// Calls that would change a cluster are refused.
    pub read_only: bool,
    pub heartbeat_interval: Duration,
    /// How long a watch waits before it reports expected keys as missing.
    pub missing_after: Duration,
}

pub struct Cluster {
    pub view: View,
    pub lookup: Lookup,
    pub killer: Killer,
    pub logs: LogReader,
    pub searcher: Searcher,
    pub missing_keys: MissingKeys,
    pub workloads: Arc<Workloads>,
    pub sidecars: Arc<Sidecars>,
    pub drains: Arc<Drains>,
    pub bad_nodes: Arc<BadNodes>,
    pub doctor: Doctor,
    /// Only for the cluster whose API server calls the webhooks.
    pub protector: Option<Arc<Protector>>,
    /// Only with authentication.
    pub guard: Option<Guard>,
}

struct RpcService {
    /// At least one. The first is the default one.
    pub clusters: Vec<Cluster>,
    pub config: ServerOptions,
    pub quotas: Quotas,
    /// Each caller's calls take turns at running.
    pub turns: moka::future::Cache<Caller, Arc<tokio::sync::Mutex<()>>>,
    pub lifecycle: Lifecycle,
}

impl RpcService {
    fn cluster(&self, name: &str) -> Result<&Cluster> {
        self.clusters.iter().find(|cluster| name.is_empty() || cluster.view.name() == name).ok_or_else(|| {
            let known: Vec<&str> = self.clusters.iter().map(|cluster| cluster.view.name()).collect();
            // Not NOT_FOUND, which clients read as "the task is gone".
            Error::invalid("cluster", format!("there is no cluster {name:?}; there are {}", known.join(", ")))
        })
    }
}
