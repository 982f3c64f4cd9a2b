//! Everything that can be shown without a cluster.

#![allow(clippy::unwrap_used)]

mod traces;
