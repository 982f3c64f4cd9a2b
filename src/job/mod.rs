//! Jobs: a state and a verdict for each batch Job, from its conditions and its tasks. No I/O, and time is an argument.
//!
//! - `pods` keeps count of a Job's tasks, and `tries` of those that did not succeed.
//! - `ending` notes what ends the Job, and says what that means for the pods that it deletes.
//! - `judge` gives the verdict, and `progress` says what holds up a Job that has none yet.
//! - `advance` turns all that into the next `Job`, and `tracker` does so for a whole cluster.

mod advance;
mod ending;
mod judge;
mod pods;
mod progress;
mod successes;
mod tracker;
mod tries;

pub use self::tracker::{JobTracker, Surroundings};
