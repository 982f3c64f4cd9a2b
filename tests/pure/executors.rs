//! Spark's executors, which their driver deletes.

use podherd::api::{
    Fault,
    TaskState::{Failed, Killed, Running, Terminating},
};
use serde_json::{Value, json};

use crate::stage::*;

fn driver(phase: &str, state: Value) -> Value {
    let pod = worker(phase, state).labelled(json!({"spark-role": "driver", "spark-app-selector": "app"}));
    pod.with(json!({"metadata": {"name": "driver", "uid": "driver"}}))
}

fn executor(phase: &str, state: Value) -> Value {
    let owner = json!({"kind": "Pod", "name": "driver", "uid": "driver", "controller": true});
    let pod = worker(phase, state).labelled(json!({"spark-role": "executor", "spark-app-selector": "app"}));
    pod.with(json!({"metadata": {"ownerReferences": [owner]}}))
}

fn application() -> Stage {
    let mut stage = Stage::new("");
    stage.show(driver("Running", running())).show(executor("Running", running())).advance_to(100);
    stage
}

#[test]
fn a_deleted_executor_was_released_unless_its_driver_asks_for_another() {
    let deleted = executor("Succeeded", exited(0)).deleted(99, 30);
    let mut stage = application();
    stage.delete(deleted.clone()).is(Terminating, "Deleted").show(driver("Succeeded", exited(0))).advance_to(101);
    stage.ends(Killed, "Released", Fault::None, "its Spark application has ended");

    let mut stage = application();
    stage.delete(deleted.clone()).advance_to(109).is(Terminating, "Deleted").advance_to(110);
    stage.ends(Killed, "Released", Fault::None, "asked for no other");

    let next = json!({"metadata": {"name": "next", "uid": "next", "creationTimestamp": at(101)}});
    let mut stage = application();
    stage.delete(deleted.clone()).show(executor("Running", running()).with(next)).advance_to(102);
    stage.ends(Killed, "Deleted", Fault::Unknown, "deleted");

    let mut stage = application();
    stage
        .show(driver("Succeeded", exited(0)))
        .delete(deleted.disrupted("EvictionByEvictionAPI", "", 99))
        .is(Killed, "Evicted");
}

#[test]
fn an_executor_that_fails_for_want_of_its_driver_is_released() {
    let mut stage = application();
    stage.show(executor("Failed", exited(1))).is(Running, "Error").show(driver("Failed", ended(1, "Error", 99)));
    stage.advance_to(101).is(Killed, "Released");

    let mut stage = application();
    stage.show(executor("Failed", exited(1))).show(driver("Failed", ended(1, "Error", 102)));
    stage.advance_to(102).ends(Failed, "Error", Fault::User, "exited with code 1");
    application().show(executor("Failed", exited(1))).advance_to(103).is(Failed, "Error");
}
