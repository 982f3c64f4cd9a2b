//! Turns one plan of a roll after another into steps, so that callers hear only of what has changed.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Member, NodeState, RollWait, membership::Settings};
use crate::{
    api::{self, DrainNodesResponse, DrainStep},
    drain::plan::{
        drain_steps::{Report, Step},
        wait_reason::some_of,
    },
    model::Text,
};

#[derive(Clone, Debug, PartialEq)]
pub struct RollStep {
    /// Empty for a step about the whole roll.
    pub node: Text,
    pub step: Step,
    /// It comes from the node's drain.
    pub is_of_drain: bool,
    /// How many nodes have been drained or have left, and how many the roll began with.
    pub drained: usize,
    pub total: usize,
}

impl RollStep {
    pub fn into_message(self, roll_id: &str) -> DrainNodesResponse {
        let Step { step, namespace, pod_name, uid, reason, message, time, remaining, until, .. } = self.step;
        DrainNodesResponse {
            step,
            node: self.node.into(),
            namespace,
            pod_name,
            uid,
            reason,
            message,
            time,
            remaining,
            until,
            roll_id: roll_id.into(),
            drained_nodes: api::count(self.drained),
            total_nodes: api::count(self.total),
        }
    }
}

/// What callers have been told of a roll.
#[derive(Default)]
pub struct ReportedRoll {
    nodes: BTreeMap<Text, NodeState>,
    holds: Vec<RollStep>,
    settings: Option<Settings>,
    drained: usize,
    total: usize,
}

impl ReportedRoll {
    /// The steps from the last report to this one. `is_deleted` is asked about the nodes that are members no more.
    pub fn note(
        &mut self,
        members: &[(&Member, NodeState)],
        holds: &[RollWait],
        is_deleted: impl Fn(&str) -> bool,
        now: Timestamp,
    ) -> Vec<RollStep> {
        let nodes = BTreeMap::from_iter(members.iter().map(|(member, state)| (member.node.meta.name.clone(), *state)));
        self.total = members.first().map_or(self.total, |(member, _)| member.membership.size);
        self.drained = self.total.saturating_sub(nodes.values().filter(|state| **state < NodeState::Drained).count());

        let mut steps = Vec::new();
        for name in self.nodes.keys().filter(|name| !nodes.contains_key(*name)) {
            let report = if is_deleted(name) {
                Report::new(DrainStep::Finished, "NodeDeleted", "it has been deleted")
            } else {
                Report::new(DrainStep::Finished, "LeftRoll", "someone has taken it out of the roll")
            };
            steps.push(self.step(name, report, now));
        }
        // Nodes that are further on come first, so that the steps never show too many as unavailable.
        let mut changed = Vec::from_iter(nodes.iter().filter(|(name, state)| self.nodes.get(*name) != Some(state)));
        changed.sort_by_key(|(_, state)| std::cmp::Reverse(**state));
        for (name, state) in changed {
            if self.nodes.get(name) == Some(&NodeState::Waiting) && *state > NodeState::Draining {
                steps.push(self.step(name, report_of(NodeState::Draining), now));
            }
            let mut report = report_of(*state);
            let has_adopted = |member: &Member| member.membership.turn.as_ref().is_some_and(|turn| turn.is_adopted);
            if *state == NodeState::Draining
                && members.iter().any(|(it, _)| it.node.meta.name == *name && has_adopted(it))
            {
                report.message = "its turn has come: it has a drain already, which keeps its own options".into();
            }
            steps.push(self.step(name, report, now));
        }
        self.nodes = nodes;

        if let Some((member, _)) = members.first() {
            let settings = &member.membership.settings;
            if self.settings.replace(settings.clone()).is_some_and(|earlier| earlier != *settings) {
                let message = format!("the roll goes on with {}", settings.describe());
                steps.push(self.step("", Report::new(DrainStep::OptionsChanged, "OptionsChanged", message), now));
            }
        }
        let holds = Vec::from_iter(holds.iter().map(|hold| self.hold_step(hold, now)));
        steps.extend(holds.iter().filter(|hold| !self.holds.iter().any(|told| says_same(told, hold))).cloned());
        self.holds = holds;
        steps
    }

    /// Where each node stands, and what holds the roll.
    pub fn summary(&self, now: Timestamp) -> Vec<RollStep> {
        let nodes = self.nodes.iter().map(|(name, state)| self.step(name, report_of(*state), now));
        nodes.chain(self.holds.iter().cloned()).collect()
    }

    pub fn step(&self, node: &str, report: Report, now: Timestamp) -> RollStep {
        RollStep { is_of_drain: false, ..self.step_of_drain(node, report.into_step(None, 0, now)) }
    }

    pub fn step_of_drain(&self, node: &str, step: Step) -> RollStep {
        RollStep { node: node.into(), step, is_of_drain: true, drained: self.drained, total: self.total }
    }

    fn hold_step(&self, hold: &RollWait, now: Timestamp) -> RollStep {
        let step = Report::from(&hold.wait).into_step(hold.pod.as_deref(), 0, now);
        RollStep { is_of_drain: false, ..self.step_of_drain(&hold.node, step) }
    }
}

/// Whether two waits differ at most in when they were reported.
fn says_same(a: &RollStep, b: &RollStep) -> bool {
    a.node == b.node && a.step == Step { time: a.step.time, ..b.step.clone() }
}

fn report_of(state: NodeState) -> Report {
    match state {
        NodeState::Waiting => Report::new(DrainStep::Queued, "AwaitingTurn", "it waits for its turn"),
        NodeState::Draining => {
            Report::new(DrainStep::Cordoned, "Started", "its turn has come: it is cordoned, and being drained")
        }
        NodeState::Drained => Report::new(DrainStep::Done, "Drained", "it is drained"),
        NodeState::Returning => Report::new(DrainStep::Resumed, "Resumed", "it was drained, and has been resumed"),
        NodeState::Done => Report::new(DrainStep::Finished, "BackInService", "it is back in service"),
    }
}

/// What a roll that was stopped has left undone.
pub fn describe_left(members: &[Member], now: Timestamp) -> String {
    let names =
        |test: &dyn Fn(&Member) -> bool| some_of(members.iter().filter(|it| test(it)).map(|it| &it.node.meta.name));
    let lists = [
        ("cordoned", names(&|member| member.has_turn() && member.node.unschedulable)),
        ("not drained", names(&|member| member.state(now) < NodeState::Drained)),
    ];
    let lists = lists.iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what}: {names}"));
    let text = Vec::from_iter(lists).join("; ");
    if text.is_empty() { "none of its nodes is left to drain".into() } else { text }
}
