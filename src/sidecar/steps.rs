//! The messages of a ShutdownSidecar stream.

use jiff::Timestamp;

use super::plan::{Fate, Plan};
use crate::api::{self, ShutdownSidecarResponse as Step, SidecarStep};

pub fn step(kind: SidecarStep, container: &str, message: impl Into<String>) -> Step {
    let time = Some(api::timestamp(Timestamp::now()));
    Step { step: kind.into(), container: container.into(), message: message.into(), time, exit_code: None }
}

pub fn of_fate(container: &str, fate: &Fate) -> Step {
    match fate {
        Fate::Skip(why) => step(SidecarStep::Skipped, container, *why),
        Fate::Ended(code) => Step {
            exit_code: Some(*code),
            ..step(SidecarStep::Stopped, container, format!("it exited with code {code}"))
        },
        Fate::Stop(target) => {
            let ways: Vec<String> = target.ways.iter().map(ToString::to_string).collect();
            let when = if target.container.is_running() { "" } else { ", once it runs" };
            step(SidecarStep::Planned, container, format!("{}{when}", ways.join(", else ")))
        }
    }
}

pub fn of_plan(plan: &Plan) -> impl Iterator<Item = Step> {
    plan.iter().map(|(container, fate)| of_fate(container, fate))
}

pub fn done(plan: &Plan, is_dry_run: bool) -> Step {
    let stopped: Vec<&str> = plan.iter().filter(|(_, fate)| fate.target().is_some()).map(|(name, _)| &**name).collect();
    let message = match (stopped.join(", "), is_dry_run) {
        (names, _) if names.is_empty() => "there is no sidecar to stop".into(),
        (names, true) => format!("would stop {names}"),
        (names, false) => format!("stopped {names}"),
    };
    step(SidecarStep::Done, "", message)
}
