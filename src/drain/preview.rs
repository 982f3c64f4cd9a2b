//! A dry run: the first plan, spelled out.

use super::{
    config::Config,
    hold::Hold,
    memory::Memory,
    plan::{Action, plan},
    scene::{Scene, Work},
    story,
};
use crate::api::{DrainNodeResponse, DrainStep};

pub fn steps(scene: &Scene, config: &Config) -> Vec<DrainNodeResponse> {
    let plan = plan(scene, &Memory::default(), config);
    let remaining = plan.remaining();
    let (node, options) = (&scene.node.meta.name, scene.record.options.describe());
    let cordon = if scene.node.unschedulable { "stay" } else { "be" };
    let opening = Hold::new("Cordon", format!("the node {node} would {cordon} cordoned, and drained with {options}"));
    let mut steps = vec![story::step(DrainStep::Planned, None, opening, remaining)];

    for decision in plan.decisions {
        let (pod, work) = (&decision.resident.pod, &decision.resident.work);
        let planned = |reason, message| (DrainStep::Planned, Hold::new(reason, message));
        let (kind, hold) = match (decision.action, decision.hold) {
            (Some(Action::Force), _) => planned("Force", "it would be deleted past its disruption budget"),
            (Some(Action::StopSidecars), _) => {
                planned("StopSidecars", "its task has finished, so its sidecars would be stopped")
            }
            (_, Some(hold)) => (if decision.stays { DrainStep::Skipped } else { DrainStep::Waiting }, hold),
            (_, None) if *work == Work::Unfinished => planned("Evict", "it would be evicted, which kills its task"),
            (_, None) => planned("Evict", "it would be evicted"),
        };
        steps.push(story::step(kind, Some(&pod.meta), hold, remaining));
        if pod.has_empty_dir && !decision.stays && pod.deletion.is_none() {
            let warning = Hold::new("EmptyDir", "the data in its emptyDir volumes would be lost");
            steps.push(story::step(DrainStep::Warning, Some(&pod.meta), warning, remaining));
        }
    }
    steps
}
