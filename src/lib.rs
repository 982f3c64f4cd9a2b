//! podherd takes pod-lifecycle handling off batch schedulers. docs/architecture.md has the map.

pub mod api;
pub mod cache;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod drain;
pub mod error;
pub mod explain;
pub mod feed;
pub mod herd;
pub mod input;
pub mod lifecycle;
pub mod log;
pub mod metrics;
pub mod model;
pub mod server;
pub mod sidecar;
pub mod task;
