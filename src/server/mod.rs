//! The gRPC and admin servers.

mod access;
mod admin;
mod admission;
mod connections;
mod diagnosis;
mod drains;
mod grpc;
mod info;
mod intake;
mod jobs;
mod limits;
mod paging;
mod requests;
mod searches;
mod service;
mod sidecars;
mod state;
mod state_stream;
mod tasks;
mod tls;

/// The generated service trait. It sends the feed's frames, whose tasks are already encoded.
#[allow(clippy::all)]
mod stub {
    include!(concat!(env!("OUT_DIR"), "/server/podherd.v1.rs"));
}

pub use self::{
    access::AuthConfig,
    limits::Limits,
    requests::from_duration,
    state::ServerOptions,
    stub::pod_lifecycle_service_server::{PodLifecycleService, PodLifecycleServiceServer},
    tls::TlsConfig,
};
pub(crate) use self::{
    access::Guard,
    admin::{Readiness, router as admin_router},
    connections::{Connections, Port},
    diagnosis::{Doctor, Setup},
    grpc::{listen, routes},
    state::Cluster,
    tls::Tls,
};
