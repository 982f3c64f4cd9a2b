//! Moving a task forward, with the states that it passed on the way.

use jiff::Timestamp;

use crate::api::{self, Task, TaskState, Transition};

/// A state that the pod shows it has reached, and when, if it says.
pub type Milestone = (TaskState, Option<Timestamp>);

/// Enters each of `milestones` that lies ahead. All but the last were missed, and are marked inferred.
pub fn enter(task: &mut Task, milestones: &[Milestone], now: Timestamp) {
    for (index, &(state, _)) in milestones.iter().enumerate() {
        if !task.state().comes_before(state) {
            continue;
        }
        // A state with no time of its own was entered no later than the next one.
        let time = milestones[index..].iter().find_map(|(_, time)| *time).unwrap_or(now);
        let previous = task.history.last().and_then(|last| api::from_timestamp(last.time?));
        task.history.push(Transition {
            state: state.into(),
            time: Some(api::timestamp(previous.map_or(time, |previous| time.max(previous)))),
            inferred: index + 1 < milestones.len(),
        });
        task.set_state(state);
    }
}
