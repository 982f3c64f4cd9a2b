//! The order of drains, for `drain.max_concurrent`.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::model::Text;

/// When each unfinished drain began, by node. Every replica derives the same order from it.
#[derive(Default)]
pub struct Queue(HashMap<Text, Timestamp>);

impl Queue {
    /// Notes when the node's drain began, or with `None` that it has none. Returns whether that is a change.
    pub fn set(&mut self, node: &str, started: Option<Timestamp>) -> bool {
        let before = match started {
            Some(started) => self.0.insert(node.into(), started),
            None => self.0.remove(node),
        };
        before != started
    }

    /// How many other drains come before the one that `started` on this node.
    pub fn count_ahead_of(&self, node: &Text, started: Timestamp) -> usize {
        self.0.iter().filter(|(other, at)| *other != node && (**at, *other) < (started, node)).count()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Text> {
        self.0.keys()
    }
}
