//! Everything that can be shown without a cluster.

#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../support/pods.rs"]
mod pods;
mod stage;

mod config;
mod explain;
mod feed;
mod profiles;
mod progress;
mod properties;
mod traces;
mod verdicts;
