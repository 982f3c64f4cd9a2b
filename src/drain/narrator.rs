//! Writes one drain's steps and errors to its progress log.

use jiff::Timestamp;
use tonic::Code;

use super::{
    Result, Step,
    plan::{DrainEnding, NodeView, ReportedDrain, callers_deadline},
};
use crate::{error::Error, model::Text, reconciler::ProgressLog};

/// What a drain's callers on this replica are told.
pub struct DrainNarrator {
    pub reported: ReportedDrain,
    log: ProgressLog<Step>,
    node: Text,
    /// The last deadline that passed with no ending on the node.
    missed_deadline: Option<Timestamp>,
}

impl DrainNarrator {
    pub fn new(node: Text, log: ProgressLog<Step>) -> Self {
        Self { reported: ReportedDrain::default(), log, node, missed_deadline: None }
    }

    /// Sends the new steps. Also ends the present callers' wait if nobody has recorded the timeout in time.
    pub fn publish(&mut self, view: &NodeView) {
        self.send_steps(view.now);
        let Some(deadline) = callers_deadline(&view.record) else { return };
        // Leaves the log open, and does this once for each deadline: the cache may only have missed an extension.
        if deadline <= view.now && self.missed_deadline != Some(deadline) {
            self.missed_deadline = Some(deadline);
            self.log.fail_readers(self.timed_out());
        }
    }

    /// Sends the last steps, and returns what the log is to end with.
    pub fn finish(&mut self, ending: DrainEnding, now: Timestamp) -> Result<()> {
        let node = self.node.clone();
        if ending == DrainEnding::Drained {
            self.reported.note_drained(&node, now);
        }
        self.send_steps(now);
        match ending {
            DrainEnding::Drained => Ok(()),
            DrainEnding::TimedOut => Err(self.timed_out()),
            DrainEnding::Cancelled => {
                Err(cancelled(format!("the drain of {node} was cancelled, and the node stays cordoned")))
            }
            DrainEnding::Withdrawn => Err(withdrawn(&node)),
            DrainEnding::NodeDeleted => {
                Err(Error::not_found("NODE_DELETED", format!("the node {node} was deleted during its drain")))
            }
        }
    }

    fn send_steps(&mut self, now: Timestamp) {
        if let Some(update) = self.reported.take_update(now) {
            self.log.publish(update.steps, update.summary);
        }
    }

    fn timed_out(&self) -> Error {
        let (node, remaining) = (&self.node, self.reported.describe_remaining());
        timed_out(format!("the drain of {node} timed out, and the node stays cordoned; it was held by {remaining}"))
    }
}

pub fn timed_out(message: String) -> Error {
    Error::new(Code::DeadlineExceeded, "DRAIN_TIMED_OUT", message)
}

pub fn cancelled(message: String) -> Error {
    Error::new(Code::Cancelled, "DRAIN_CANCELLED", message)
}

pub fn withdrawn(node: &str) -> Error {
    cancelled(format!("the drain of {node} was cancelled: the node was uncordoned, or the drain taken off it"))
}
