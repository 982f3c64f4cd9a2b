//! The time of day. Decisions take it as an argument, and the code that calls them reads it here.

use jiff::Timestamp;
use tokio::time::Instant;

use crate::model::time;

/// The system's clock by default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    /// For a simulated clock: what it read at which instant of tokio's clock.
    origin: Option<(Timestamp, Instant)>,
}

impl Clock {
    /// A clock that reads `start` now and then follows tokio's, which a test can pause and advance.
    pub fn simulated(start: Timestamp) -> Self {
        Self { origin: Some((start, Instant::now())) }
    }

    pub fn now(self) -> Timestamp {
        match self.origin {
            Some((start, instant)) => time::after(start, instant.elapsed()),
            None => Timestamp::now(),
        }
    }
}
