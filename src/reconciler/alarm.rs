//! When to plan again, even if nothing changes.

use std::time::Duration;

use jiff::Timestamp;

/// How long the leader is given to act before callers hear that it has not.
pub const LEADER_PATIENCE: Duration = Duration::from_secs(2);

/// Keeps the earliest of the times that it is given and that are still to come.
pub struct Alarm {
    now: Timestamp,
    earliest: Option<Timestamp>,
}

impl Alarm {
    pub fn new(now: Timestamp) -> Self {
        Self { now, earliest: None }
    }

    pub fn add(&mut self, time: impl Into<Option<Timestamp>>) {
        let Some(time) = time.into() else { return };
        if self.now < time && self.earliest.is_none_or(|earliest| time < earliest) {
            self.earliest = Some(time);
        }
    }

    pub fn time(&self) -> Option<Timestamp> {
        self.earliest
    }
}
