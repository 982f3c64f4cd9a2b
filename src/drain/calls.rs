//! Starting, previewing, inspecting and cancelling a drain.

use std::sync::Arc;

use futures::{
    StreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use jiff::Timestamp;

use super::{
    DrainError, Drains, Key, OptionChanges, Options, Result, Step, StepKind, WaitReason,
    nodes::{Edit, stored_record},
    plan::{
        preview,
        record::{Record, State},
        roll::membership::Membership,
        rules,
        steps::Report,
    },
    require_current, supervisor, view,
};
use crate::{
    cluster::Severity,
    model::{Node, Text},
    runner::CACHE_LAG,
};

/// A drain or a roll that a caller follows.
pub struct Following<T> {
    pub id: Text,
    /// An error ends the stream.
    pub steps: BoxStream<'static, Result<T>>,
}

/// Whether the caller has the right to delete pods, which a drain with `override_budgets` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forcing {
    Allowed,
    Forbidden,
}

impl Forcing {
    pub(super) fn check(self, options: &Options) -> Result<()> {
        if self == Self::Forbidden && options.override_budgets.is_some() {
            return Err(DrainError::MayNotForce);
        }
        Ok(())
    }
}

/// Where a node's drain stands.
#[derive(Clone, Debug)]
pub struct DrainStatus {
    pub node: Text,
    pub phase: Phase,
    pub started: Timestamp,
    pub options: Options,
    pub last_forced: Option<Timestamp>,
    /// How many pods have yet to go.
    pub remaining: usize,
    /// The waits that apply now.
    pub waits: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Queued,
    Draining,
    Drained,
    TimedOut,
    Cancelled,
}

/// What a start means for its node.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Begins,
    ChangesOptions,
    Attaches,
}

impl Drains {
    /// Cordons the node and begins its drain, or joins the one under way. The drain goes on if the stream is dropped.
    pub async fn start_drain(
        self: &Arc<Self>,
        name: &str,
        changes: &OptionChanges,
        forcing: Forcing,
    ) -> Result<Following<Step>> {
        self.require_watches()?;
        // Checks the Lease first, so that a node that nobody could drain is not cordoned.
        let (node, access) = tokio::join!(self.read_node(name), self.leader.leases().check_access());
        let node = node?;
        access.map_err(DrainError::NoLease)?;

        let edit = |node: &Node| {
            let (record, start) = self.next_record(node, changes)?;
            forcing.check(&record.options)?;
            let patch = (start != Start::Attaches).then(|| record.patch(node, self.config.label.as_ref()));
            // Subscribes before the write, which is what sets the drain off.
            let reader = self.logs.read(&Key::of(node, &record));
            Ok(Edit { patch, outcome: (record, start, reader) })
        };
        let (node, (record, start, reader)) = self.edit_node(node, edit).await?;

        let options = record.options.describe();
        match start {
            Start::Begins => self.announce(&node, Severity::Normal, "DrainStarted", &format!("with {options}")),
            Start::ChangesOptions => {
                self.announce(&node, Severity::Normal, "DrainChanged", &format!("now with {options}"))
            }
            Start::Attaches => {}
        }
        self.until_cached(&node).await?;
        supervisor::update_queue(self, name);
        supervisor::ensure_reconciler(self, Key::of(&node, &record));

        let opening = if start == Start::Begins {
            let mut message = format!("the node {name} is cordoned, and its drain begins with {options}");
            if let Some(roll) = Membership::of(&node).filter(|roll| roll.ending.is_none()) {
                message += &format!("; it is part of the roll {}, whose limit does not hold this drain back", roll.id);
            }
            Report::new(StepKind::Started, message)
        } else {
            attached(&node, &record)
        };
        let opening = opening.into_step(None, self.remaining(&node, &record), self.view.now());
        Ok(Following { id: record.id, steps: stream::iter([Ok(opening)]).chain(reader.into_stream()).boxed() })
    }

    /// Follows the node's drain with this id, and never begins one. If it has ended, the stream ends as it did.
    pub async fn follow_drain(self: &Arc<Self>, name: &str, id: &str, forcing: Forcing) -> Result<Following<Step>> {
        self.require_watches()?;
        let node = self.read_node(name).await?;
        let record = stored_record(&node, self.view.now())?.filter(|record| record.id == id);
        let record = record.ok_or_else(|| DrainError::Withdrawn(name.into()))?;
        forcing.check(&record.options)?;
        self.until_cached(&node).await?;

        // A reconciler that finds its drain ended says so at once.
        let key = Key::of(&node, &record);
        let reader = self.logs.read(&key);
        supervisor::update_queue(self, name);
        supervisor::ensure_reconciler(self, key);
        let opening = attached(&node, &record).into_step(None, self.remaining(&node, &record), self.view.now());
        Ok(Following { id: record.id, steps: stream::iter([Ok(opening)]).chain(reader.into_stream()).boxed() })
    }

    /// The steps that `start_drain` would plan first. Changes nothing.
    pub async fn preview(&self, name: &str, changes: &OptionChanges) -> Result<Vec<Step>> {
        self.require_watches()?;
        let node = self.read_node(name).await?;
        let pods = self.read_pods_on(&node).await?.pods;
        let (record, _) = self.next_record(&node, changes)?;
        let view = view::gather(self, Arc::new(node), record, pods, self.view.now());
        Ok(preview::steps(&view, &self.config))
    }

    /// The drain of every node that has one, in the order of their names.
    pub async fn statuses(&self) -> Result<Vec<DrainStatus>> {
        self.require_watches()?;
        let mut nodes = Vec::from_iter(self.view.cache().nodes.iter().filter(|node| Record::is_on(node)).cloned());
        nodes.sort_unstable_by(|a, b| a.meta.name.cmp(&b.meta.name));
        Ok(join_all(nodes.iter().map(|node| self.status_of(node))).await.into_iter().flatten().collect())
    }

    /// Ends the node's drain, and leaves the node cordoned. A drain that has ended stays as it is.
    pub async fn cancel_drain(&self, name: &str) -> Result<DrainStatus> {
        self.require_whole_cluster()?;
        let edit = |node: &Node| {
            let mut record = match stored_record(node, self.view.now())? {
                Some(record) if node.unschedulable => record,
                _ => return Err(DrainError::NoDrain(node.meta.name.clone())),
            };
            if record.state != State::Draining {
                return Ok(Edit { patch: None, outcome: (record, false) });
            }
            record.state = State::Cancelled;
            record.notes.clear();
            Ok(Edit { patch: Some(record.patch(node, None)), outcome: (record, true) })
        };
        let (node, (record, was_draining)) = self.edit_node(self.read_node(name).await?, edit).await?;
        if was_draining {
            self.announce(&node, Severity::Normal, "DrainCancelled", "the node stays cordoned");
            // Ignores a cache that is late, since the cancellation is stored.
            let _ = self.until_cached(&node).await;
        }
        Ok(self.describe(&node, &record).await)
    }

    pub(super) fn require_watches(&self) -> Result<()> {
        self.require_whole_cluster()?;
        require_current(&self.view.health().borrow())
    }

    /// The record that the node has after a start with `changes`.
    fn next_record(&self, node: &Node, changes: &OptionChanges) -> Result<(Record, Start)> {
        let now = self.view.now();
        match stored_record(node, now)? {
            Some(mut record) if node.unschedulable && record.is_open(now) => {
                let options = record.options.updated(changes);
                let start = if options == record.options { Start::Attaches } else { Start::ChangesOptions };
                record.options = options;
                Ok((record, start))
            }
            earlier => {
                let mut record = Record::begin(node, earlier, self.config.label.as_ref(), now);
                record.options = record.options.updated(changes);
                Ok((record, Start::Begins))
            }
        }
    }

    async fn status_of(&self, node: &Node) -> Option<DrainStatus> {
        let record = Record::in_force(node, self.view.now())?;
        Some(self.describe(node, &record).await)
    }

    async fn describe(&self, node: &Node, record: &Record) -> DrainStatus {
        let mut waits = Vec::new();
        if record.state == State::Draining {
            // Waits a moment for the first plan, since the supervisor may only be about to start the reconciler.
            let summary = self.logs.read(&Key::of(node, record)).summary();
            waits = tokio::time::timeout(CACHE_LAG / 10, summary).await.unwrap_or_default();
            waits.retain(|step| matches!(step.kind, StepKind::Waiting { .. }));
        }
        let is_queued =
            waits.iter().any(|step| matches!(step.kind, StepKind::Waiting { reason: WaitReason::Queued, .. }));
        let phase = match record.state {
            State::Draining if is_queued => Phase::Queued,
            State::Draining => Phase::Draining,
            State::Drained => Phase::Drained,
            State::TimedOut => Phase::TimedOut,
            State::Cancelled => Phase::Cancelled,
        };
        DrainStatus {
            node: node.meta.name.clone(),
            phase,
            started: record.started,
            options: record.options.clone(),
            last_forced: record.last_forced,
            remaining: self.remaining(node, record),
            waits,
        }
    }

    fn remaining(&self, node: &Node, record: &Record) -> usize {
        let cache = self.view.cache();
        cache.pods_on(&node.meta.name).filter(|pod| rules::skip(pod, record.started, &self.config).is_none()).count()
    }
}

fn attached(node: &Node, record: &Record) -> Report {
    let (name, options) = (&node.meta.name, record.options.describe());
    Report::new(
        StepKind::Attached,
        format!("the node {name} has been draining since {:.0}, with {options}", record.started),
    )
}
