//! The gRPC and admin servers.

mod admin;
mod info;
mod limits;
mod requests;
mod run;
mod service;
mod tasks;
mod watch;

pub use self::{limits::Limits, run::serve};
