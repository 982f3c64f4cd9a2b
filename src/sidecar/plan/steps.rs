//! The steps of a shutdown, as callers are told of them.

use jiff::Timestamp;

use super::{Decision, Plan};
use crate::api::SidecarStep;

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub kind: SidecarStep,
    /// Empty for a step about the whole pod.
    pub container: String,
    pub message: String,
    pub time: Timestamp,
    pub exit_code: Option<i32>,
}

impl Step {
    pub fn new(kind: SidecarStep, container: &str, message: impl Into<String>, time: Timestamp) -> Self {
        Self { kind, container: container.into(), message: message.into(), time, exit_code: None }
    }
}

pub fn of_decision(container: &str, decision: &Decision, now: Timestamp) -> Step {
    match decision {
        Decision::Skip(why) => Step::new(SidecarStep::Skipped, container, *why, now),
        Decision::Ended(code) => Step {
            exit_code: Some(*code),
            ..Step::new(SidecarStep::Stopped, container, format!("it exited with code {code}"), now)
        },
        Decision::Stop(target) => {
            let methods: Vec<String> = target.methods.iter().map(ToString::to_string).collect();
            let when = if target.container.is_running() { "" } else { ", once it runs" };
            Step::new(SidecarStep::Planned, container, format!("{}{when}", methods.join(", else ")), now)
        }
    }
}

pub fn of_plan(plan: &Plan, now: Timestamp) -> impl Iterator<Item = Step> {
    plan.iter().map(move |(container, decision)| of_decision(container, decision, now))
}

pub fn of_dry_run(plan: &Plan, now: Timestamp) -> Vec<Step> {
    of_plan(plan, now).chain([last_step(plan, "would stop", now)]).collect()
}

/// The last step of a plan that was carried out.
pub fn done(plan: &Plan, now: Timestamp) -> Step {
    last_step(plan, "stopped", now)
}

fn last_step(plan: &Plan, verb: &str, now: Timestamp) -> Step {
    let stopped = plan.iter().filter(|(_, decision)| decision.target().is_some());
    let names: Vec<&str> = stopped.map(|(name, _)| name.as_str()).collect();
    let message =
        if names.is_empty() { "there is no sidecar to stop".into() } else { format!("{verb} {}", names.join(", ")) };
    Step::new(SidecarStep::Done, "", message, now)
}
