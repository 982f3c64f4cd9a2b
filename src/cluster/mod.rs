//! All traffic with the API server.

mod api;
mod connect;
mod context;
mod error;
mod events;
mod evict;
mod informer;
mod install;
mod jobs;
mod lease;
mod list;
mod logs;
mod manifest;
mod nodes;
mod pods;
mod rate;
mod renewal;
mod review;
mod socket;
mod tunnel;
mod watch;
pub mod wire;

pub use self::{
    api::Api,
    connect::{ConnectError, connect, connect_both},
    context::{ContextError, KubeContext, Login},
    events::{Severity, Subject},
    informer::Informer,
    lease::{LeaseGuard, Leases},
    list::Freshness,
    logs::{LogOptions, LogStream},
    rate::Requester,
    renewal::Clients,
    review::{Right, User},
};
pub use crate::model::{ApiError, Refusal};
