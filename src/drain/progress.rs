//! Writes one drain's steps and errors to its log.

use jiff::Timestamp;

use super::{
    DrainError, Result, Step,
    logs::Log,
    plan::{
        diff::Reported,
        input::NodeView,
        status::{self, Ending},
    },
};
use crate::model::Text;

/// What a drain's callers on this replica are told.
pub struct Progress {
    pub reported: Reported,
    log: Log<Step>,
    node: Text,
    /// The last deadline that passed with no ending on the node.
    missed_deadline: Option<Timestamp>,
}

impl Progress {
    pub fn new(node: Text, log: Log<Step>) -> Self {
        Self { reported: Reported::default(), log, node, missed_deadline: None }
    }

    /// Sends the new steps. Also ends the present callers' wait if nobody has recorded the timeout in time.
    pub fn publish(&mut self, view: &NodeView) {
        self.send_steps(view.now);
        let Some(deadline) = status::callers_deadline(&view.record) else { return };
        // Leaves the log open, and does this once for each deadline: the cache may only have missed an extension.
        if deadline <= view.now && self.missed_deadline != Some(deadline) {
            self.missed_deadline = Some(deadline);
            self.log.fail_readers(self.timed_out());
        }
    }

    /// Sends the last steps, and returns what the log is to end with.
    pub fn finish(&mut self, ending: Ending, now: Timestamp) -> Result<()> {
        let node = self.node.clone();
        if ending == Ending::Drained {
            self.reported.note_drained(&node, now);
        }
        self.send_steps(now);
        match ending {
            Ending::Drained => Ok(()),
            Ending::TimedOut => Err(self.timed_out()),
            Ending::Cancelled => Err(DrainError::Cancelled(node)),
            Ending::Withdrawn => Err(DrainError::Withdrawn(node)),
            Ending::NodeDeleted => Err(DrainError::NodeDeleted(node)),
        }
    }

    fn send_steps(&mut self, now: Timestamp) {
        if let Some(update) = self.reported.take_update(now) {
            self.log.publish(update.steps, update.summary);
        }
    }

    fn timed_out(&self) -> DrainError {
        DrainError::TimedOut { node: self.node.clone(), remaining: self.reported.describe_remaining() }
    }
}
