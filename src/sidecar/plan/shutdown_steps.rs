//! The steps of a shutdown, as callers are told of them.

use jiff::Timestamp;

use super::{ShutdownPlan, SidecarDecision};
use crate::api::{self, ShutdownSidecarResponse, SidecarStep};

pub type ShutdownStep = ShutdownSidecarResponse;

/// `container` is empty for a step about the whole pod.
pub fn step(kind: SidecarStep, container: &str, message: impl Into<String>, time: Timestamp) -> ShutdownStep {
    let time = Some(api::timestamp(time));
    ShutdownStep { step: kind.into(), container: container.into(), message: message.into(), time, ..Default::default() }
}

pub fn of_decision(container: &str, decision: &SidecarDecision, now: Timestamp) -> ShutdownStep {
    match decision {
        SidecarDecision::Skip(why) => step(SidecarStep::Skipped, container, *why, now),
        SidecarDecision::Ended(code) => ShutdownStep {
            exit_code: Some(*code),
            ..step(SidecarStep::Stopped, container, format!("it exited with code {code}"), now)
        },
        SidecarDecision::Stop(target) => {
            let methods: Vec<String> = target.methods.iter().map(ToString::to_string).collect();
            let when = if target.container.is_running() { "" } else { ", once it runs" };
            let message = format!("{}{when}", methods.join(", else "));
            ShutdownStep {
                may_hold_data: !target.flush_time.is_zero(),
                ..step(SidecarStep::Planned, container, message, now)
            }
        }
    }
}

pub fn of_plan(plan: &ShutdownPlan, now: Timestamp) -> impl Iterator<Item = ShutdownStep> {
    plan.iter().map(move |(container, decision)| of_decision(container, decision, now))
}

pub fn of_dry_run(plan: &ShutdownPlan, now: Timestamp) -> Vec<ShutdownStep> {
    of_plan(plan, now).chain([last_step(plan, "would stop", now)]).collect()
}

/// The last step of a plan that was carried out.
pub fn done(plan: &ShutdownPlan, now: Timestamp) -> ShutdownStep {
    last_step(plan, "stopped", now)
}

fn last_step(plan: &ShutdownPlan, verb: &str, now: Timestamp) -> ShutdownStep {
    let stopped = plan.iter().filter(|(_, decision)| decision.target().is_some());
    let names: Vec<&str> = stopped.map(|(name, _)| name.as_str()).collect();
    let message =
        if names.is_empty() { "there is no sidecar to stop".into() } else { format!("{verb} {}", names.join(", ")) };
    step(SidecarStep::Done, "", message, now)
}
