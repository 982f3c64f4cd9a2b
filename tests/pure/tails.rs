//! When the engine asks for a log, and how long a verdict waits for it.

use podherd::{
    api::TaskState::{Failed, Running, Succeeded, Terminating},
    task::TailTiming::{self, Follow, Later, Now},
};

use crate::stage::*;

fn keeping() -> Stage {
    let mut stage = Stage::new("logs: {keep_tail: true, max_delay: 2s}");
    stage.show(worker("Running", running())).advance_to(100);
    stage
}

fn timings(stage: &Stage) -> Vec<TailTiming> {
    stage.tail_requests.iter().map(|request| request.timing).collect()
}

#[test]
fn a_failure_waits_for_its_log_and_no_longer_than_the_stated_time() {
    let mut stage = keeping();
    stage.show(worker("Failed", exited(1))).advance_to(101).is(Running, "Error").advance_to(102).is(Failed, "Error");
    assert_eq!(timings(&stage), [Now]);

    let mut stage = keeping();
    stage.show(worker("Failed", exited(1)));
    let effects = stage.engine.tail_done(&stage.tail_requests[0], stage.now);
    stage.carry_out(effects).is(Failed, "Error");
    assert_eq!(timings(&stage), [Now]);
}

#[test]
fn a_container_that_is_being_stopped_is_followed_and_nothing_else_waits() {
    let mut stage = keeping();
    stage.show(worker("Running", running()).deleted(100, 30)).is(Terminating, "Deleted");
    stage.show(worker("Failed", exited(143)).deleted(100, 30));
    assert_eq!(timings(&stage), [Follow, Now]);

    let mut stage = keeping();
    stage.advance_to(1000).show(worker("Failed", exited(1))).is(Failed, "Error");
    assert_eq!(timings(&stage), [Later]);

    assert!(timings(keeping().show(worker("Succeeded", exited(0))).is(Succeeded, "Completed")).is_empty());
    assert!(timings(warm().show(worker("Failed", exited(1))).is(Failed, "Error")).is_empty());
}
