//! All of podherd against a scripted API server, in one process and on paused time. docs/testing.md has an example.

#![allow(clippy::unwrap_used)]

mod api_server;
mod support;

mod drains;
mod kills;
mod leases;
mod metrics;
mod missing;
mod process;
mod sidecars;
mod watches;
