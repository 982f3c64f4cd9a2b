//! All traffic with the API server.

mod api;
mod connect;
mod error;
mod events;
mod evict;
mod informer;
mod lease;
mod list;
mod manifest;
mod nodes;
mod pods;
mod rate;
mod review;
mod socket;
mod tunnel;
pub mod wire;

pub use self::{
    api::Api,
    connect::{ConnectError, connect},
    error::{ApiError, Refusal},
    events::{Severity, Subject},
    evict::Obstacle,
    informer::{Informer, Update},
    lease::{Leases, Tenure},
    list::{Freshness, Listing},
    manifest::{Launch, Manifest},
    review::{Right, User},
    tunnel::Reply,
};
