//! The composition root: reads the whole configuration, and gives each module its part.

pub mod config;
pub mod logging;
mod serve;
mod start;
mod store;

pub use self::{config::Config, serve::serve, start::App};
