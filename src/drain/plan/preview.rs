//! A dry run: the first plan, spelled out.

use super::{
    Action, Decision,
    attempts::Attempts,
    input::{NodeView, Work},
    plan,
    steps::{Report, Step, StepKind},
    warnings,
};
use crate::drain::config::Config;

pub fn steps(view: &NodeView, config: &Config) -> Vec<Step> {
    let plan = plan(view, &Attempts::default(), config);
    let remaining = plan.remaining();
    let node = &view.node.meta.name;
    let cordon = if view.node.unschedulable { "stay" } else { "be" };
    let message =
        format!("the node {node} would {cordon} cordoned, and drained with {}", view.record.options.describe());
    let mut steps = vec![Report::new(StepKind::WouldCordon, message).into_step(None, remaining, view.now)];

    for decision in &plan.decisions {
        let pod = &decision.subject.pod;
        steps.push(report(decision).into_step(Some(pod), remaining, view.now));
        for warning in warnings::about(decision, &plan.decisions, &view.record.options) {
            steps.push(warning.into_step(Some(pod), remaining, view.now));
        }
    }
    steps
}

fn report(decision: &Decision<'_>) -> Report {
    let work = &decision.subject.work;
    match (decision.action, Report::of(&decision.status)) {
        (Some(Action::Force), _) => Report::new(StepKind::WouldForce, "it would be deleted past its disruption budget"),
        (Some(Action::StopSidecars), _) => Report::new(
            StepKind::WouldStopSidecars,
            format!("{}, so its sidecars would be stopped", work.describe_end()),
        ),
        (_, Some(report)) => report,
        (_, None) if *work == Work::NeverRan => Report::new(
            StepKind::WouldEvict,
            "it would be evicted: its task is stuck and never ran, so no work is lost",
        ),
        (_, None) if work.is_unfinished() => {
            Report::new(StepKind::WouldEvict, "it would be evicted, which kills its task")
        }
        (_, None) => Report::new(StepKind::WouldEvict, "it would be evicted"),
    }
}
