//! Writes one roll's steps to its progress log, with those of its nodes' drains among them.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream, SelectAll},
};

use super::no_roll;
use crate::{
    api::DrainStep,
    drain::{
        Drains, NodeState, Result, RollOutcome, RollStep, Step,
        narrator::{cancelled, timed_out},
        plan::{
            DrainKey, Member, PoolView, Report, ReportedRoll, RollEnding, RollWait,
            roll::{replacements, roll_steps::describe_left},
            some_of,
        },
    },
    model::Text,
    reconciler::{ProgressLog, ProgressReader},
};

/// What a roll's callers on this replica are told.
pub struct RollNarrator {
    drains: Arc<Drains>,
    id: Text,
    log: ProgressLog<RollStep>,
    reported: ReportedRoll,
    unsent: Vec<RollStep>,
    /// The drains whose steps are passed on, by node. `None` once a drain's steps have ended.
    followed: HashMap<Text, Option<DrainKey>>,
    /// Each drain's steps with its node, and then `None`.
    steps_of_drains: SelectAll<BoxStream<'static, (Text, Option<Step>)>>,
}

impl RollNarrator {
    pub fn new(drains: Arc<Drains>, id: Text, log: ProgressLog<RollStep>) -> Self {
        Self {
            drains,
            id,
            log,
            reported: ReportedRoll::default(),
            unsent: Vec::new(),
            followed: HashMap::new(),
            steps_of_drains: SelectAll::new(),
        }
    }

    /// Passes the steps of a drain on from now.
    pub fn follow(&mut self, key: DrainKey, reader: ProgressReader<Step>) {
        let node = key.node.clone();
        // The roll has words of its own for how a drain has ended.
        let steps = reader.into_stream().filter_map(async |step| step.ok().filter(|it| it.step() != DrainStep::Done));
        let steps = steps.map(Some).chain(stream::iter([None]));
        self.followed.insert(node.clone(), Some(key.clone()));
        self.steps_of_drains.push(steps.map(move |step| (node.clone(), step)).boxed());
        // The stream ends only when a reconciler says so, so even a drain that is over by now needs one.
        self.drains.reconcile(key);
    }

    /// Waits for a drain's next step, and takes in all that have come. Safe to cancel.
    pub async fn next_steps_of_drains(&mut self) {
        let Some(mut next) = self.steps_of_drains.next().await else { return std::future::pending().await };
        loop {
            match next {
                (node, Some(step)) => self.unsent.push(self.reported.step_of_drain(&node, step)),
                (node, None) => _ = self.followed.insert(node, None),
            }
            let Some(Some(more)) = self.steps_of_drains.next().now_or_never() else { return };
            next = more;
        }
    }

    pub fn follows_any_drain(&self) -> bool {
        self.followed.values().any(Option::is_some)
    }

    /// Sends what has changed.
    pub fn publish(&mut self, view: &PoolView, holds: &[RollWait]) {
        for member in &view.members {
            if member.state(view.now) == NodeState::Draining
                && !self.followed.contains_key(&member.node.meta.name)
                && let Some(drain) = member.membership.drain(&member.node, view.now)
            {
                let key = DrainKey::of(&member.node, &drain);
                let reader = self.drains.drain_supervisor.follow(&key);
                self.follow(key, reader);
            }
        }
        // A node counts as draining until its drain's last steps are out, so that they come in their order.
        let is_followed = |node: &Text| self.followed.get(node).is_some_and(Option::is_some);
        let state = |member: &Member| {
            let state = member.state(view.now);
            if is_followed(&member.node.meta.name) { state.min(NodeState::Draining) } else { state }
        };
        let members = Vec::from_iter(view.members.iter().map(|member| (member, state(member))));
        let is_due = |hold: &&RollWait| hold.pod.is_some() || !is_followed(&hold.node);
        let holds = Vec::from_iter(holds.iter().filter(is_due).cloned());
        let steps = self.reported.note(&members, &holds, |name| view.deleted_names.contains(name), view.now);
        self.unsent.extend(steps);

        let mut summary = self.reported.summary(view.now);
        for key in self.followed.values().flatten() {
            let steps =
                self.drains.drain_supervisor.summary(key).into_iter().filter(|step| step.step() != DrainStep::Done);
            summary.extend(steps.map(|step| self.reported.step_of_drain(&key.node, step)));
        }
        self.log.publish(std::mem::take(&mut self.unsent), summary);
    }

    /// Sends the last steps, and returns what the log is to end with.
    pub fn finish(&mut self, view: &PoolView, ending: RollEnding) -> Result<()> {
        self.followed.values_mut().for_each(|key| *key = None);
        let RollEnding { outcome, node, .. } = ending;
        if outcome == RollOutcome::Done {
            self.publish(view, &[]);
            let mut message = format!("the roll {} is complete", self.id);
            let evicted_from = view.members.iter().chain(&view.deleted);
            let unplaced =
                evicted_from.flat_map(|member| replacements::holds(member, view)).filter_map(|hold| hold.pod);
            let unplaced = BTreeSet::from_iter(unplaced.map(|pod| format!("{}/{}", pod.meta.namespace, pod.meta.name)));
            if !unplaced.is_empty() {
                message += &format!(", but these pods can't be scheduled: {}", some_of(unplaced));
            }
            let last = self.reported.step("", Report::new(DrainStep::Done, "RollComplete", message), view.now);
            let summary = self.reported.summary(view.now).into_iter().chain([last.clone()]).collect();
            self.log.publish(vec![last], summary);
            return Ok(());
        }
        // Reports no node as drained any more, since that would set a caller to work on it.
        self.log.publish(std::mem::take(&mut self.unsent), Vec::new());
        let (roll, left) = (self.id.clone(), describe_left(&view.members, view.now));
        if outcome == RollOutcome::TimedOut {
            return Err(timed_out(format!("the roll {roll} has stopped, since the drain of {node} timed out; {left}")));
        }
        if view.members.is_empty() {
            return Err(no_roll(&roll));
        }
        let cause = if node.is_empty() { String::new() } else { format!(", since the drain of {node} was") };
        Err(cancelled(format!("the roll {roll} was cancelled{cause}; {left}")))
    }
}
