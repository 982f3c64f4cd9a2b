//! The gRPC and admin servers.

mod access;
mod admin;
mod admission;
mod info;
mod limits;
mod quota;
mod requests;
mod run;
mod service;
mod tasks;
mod tls;
mod watch;

pub use self::{access::AuthConfig, limits::Limits, run::serve, tls::TlsConfig};
