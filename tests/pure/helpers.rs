//! Helpers whose work is part of the result: Argo's `wait` and `supervisor`, and Flyte's uploader.

use podherd::api::{
    Fault::{Infrastructure, Unknown, User},
    TaskState::{Failed, Killed, Lost, Running, Succeeded, Terminating},
};
use serde_json::{Value, json};

use crate::stage::*;

fn argo(phase: &str, main: Value, helper: Value) -> Value {
    argo_with(phase, &[("wait", helper), ("main", main)])
}

fn argo_with(phase: &str, containers: &[(&str, Value)]) -> Value {
    pod(phase, containers).labelled(json!({"workflows.argoproj.io/workflow": "w"}))
}

/// A Flyte pod whose uploader is a native sidecar.
fn flyte(phase: &str, main: Value, uploader: Value) -> Value {
    let name = "flyte-copilot-uploader";
    worker(phase, main)
        .labelled(json!({"execution-id": "e", "node-id": "n0"}))
        .set("/spec/initContainers", json!([{"name": name, "restartPolicy": "Always"}]))
        .set("/status/initContainerStatuses", json!([{"name": name, "state": uploader}]))
}

#[test]
fn a_success_waits_for_its_helper_and_fails_with_it() {
    for make in [argo, flyte] {
        let uploading = || {
            let mut stage = cold(make("Running", exited(0), running()));
            assert!(!stage.is(Running, "WaitingForHelper").task().stuck);
            stage
        };
        let ends_with = |phase, code| make(phase, exited(0), ended(code, "Error", 200));
        uploading().show(ends_with("Succeeded", 0)).is(Succeeded, "Completed");
        for phase in ["Succeeded", "Failed"] {
            let task =
                uploading().show(ends_with(phase, 137)).ends(Failed, "HelperFailed", Unknown, "helper container");
            assert_eq!(task.exit_code, Some(137));
        }
        assert!(uploading().advance_to(400).is(Running, "WaitingForHelper").task().stuck);
        uploading().vanish().is(Lost, "PodNotFound");
    }
    let supervised = argo_with("Failed", &[("supervisor", exited(64)), ("main", exited(0))]);
    cold(supervised).is(Failed, "HelperFailed");
}

#[test]
fn an_outside_cause_that_ends_the_helper_names_the_end_even_with_exit_0() {
    for make in [argo, flyte] {
        let evicted = |pod: Value| pod.deleted(200, 30).disrupted("EvictionByEvictionAPI", "", 200);
        cold(make("Running", exited(0), running()))
            .show(evicted(make("Running", exited(0), running())))
            .is(Terminating, "Evicted")
            .show(evicted(make("Succeeded", exited(0), ended(0, "Completed", 201))))
            .ends(Killed, "Evicted", Infrastructure, "Eviction API");
    }
}

#[test]
fn a_main_containers_failure_waits_for_nothing_and_outranks_the_helpers() {
    for make in [argo, flyte] {
        cold(make("Running", exited(3), running())).ends(Failed, "Error", User, "code 3");
        cold(make("Failed", exited(3), ended(1, "Error", 90))).is(Failed, "Error");
    }
    cold(argo("Running", running(), exited(1))).is(Running, "HelperFailed");
}

#[test]
fn a_native_helper_is_judged_by_its_last_run_and_is_always_stopped() {
    cold(flyte("Running", running(), exited(1)))
        .is(Running, "")
        .show(killing("flyte-copilot-uploader", 100))
        .show(flyte("Succeeded", exited(0), ended(0, "Completed", 101)))
        .is(Succeeded, "Completed");
    let mut stage = cold(argo("Running", exited(0), running()));
    stage.show(killing("wait", 200)).show(argo("Succeeded", exited(0), ended(0, "Completed", 200)));
    stage.is(Killed, "StoppedByKubelet");
}

#[test]
fn other_helpers_are_not_waited_for() {
    let with_plugin =
        argo_with("Running", &[("wait", exited(0)), ("main", exited(0)), ("artifact-plugin-a", running())]);
    cold(with_plugin).is(Succeeded, "Completed");
    let with_xcom = pod("Running", &[("worker", exited(0)), ("airflow-xcom-sidecar", running())]);
    let mut stage = Stage::new("profiles: [{name: generic, wait_for: ['airflow-*']}]");
    stage.show(with_xcom).is(Succeeded, "Completed");
}
