//! Everything that can be shown without a cluster.

#![allow(clippy::unwrap_used)]

#[path = "../support/parsers.rs"]
mod parsers;
#[allow(dead_code)]
#[path = "../support/pods.rs"]
mod pods;
#[path = "../support/promises.rs"]
mod promises;
#[allow(dead_code)]
#[path = "../support/record.rs"]
mod record;
#[path = "../support/reports.rs"]
mod reports;
#[allow(dead_code)]
#[path = "../support/reviews.rs"]
mod reviews;
mod stage;

mod bad_nodes;
mod chart_schema;
mod checkers;
mod config;
mod corrections;
mod cron_jobs;
mod deadlines;
mod engine;
mod executors;
mod explain;
mod fault_rules;
mod feed;
mod finals;
mod gangs;
mod helpers;
mod job_holdups;
mod job_successes;
mod jobs;
mod kubelet_stops;
#[path = "../support/maintenance.rs"]
mod maintenance;
mod maintenance_checkers;
mod manual;
mod mutations;
mod node_faults;
mod operators;
mod profiles;
mod progress;
mod properties;
mod restarts;
mod runners;
mod store;
mod tails;
mod traces;
mod usage;
mod verdicts;
mod workloads;
