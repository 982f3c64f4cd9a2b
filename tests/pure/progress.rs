//! Around the verdict: history, stuck tasks, placement, cleanup and retention.

use podherd::{
    api::{
        Fault, Task,
        TaskState::{self, Failed, Killed, Pending, Running, Scheduled, Starting, Succeeded, Terminating},
    },
    task::{DueDeletion, Mark},
    work::Change,
};
use serde_json::{Value, json};

use crate::stage::*;

/// Each state, its second, and whether it is inferred.
fn history(task: &Task) -> Vec<(TaskState, i64, bool)> {
    task.history
        .iter()
        .map(|step| (step.state(), step.time.unwrap().seconds - at(0).as_second(), step.inferred))
        .collect()
}

fn unscheduled(reason: &str) -> Value {
    let condition =
        json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": "0/3 nodes are available"});
    worker("Pending", json!({})).set("/spec/nodeName", json!("")).set("/status", json!({"conditions": [condition]}))
}

#[test]
fn missed_states_are_filled_in_from_the_pods_timestamps() {
    let mut stage = Stage::new("");
    stage.show(unscheduled("").set("/status", Value::Null)).is(Pending, "");
    let scheduled = json!([{"type": "PodScheduled", "status": "True", "lastTransitionTime": at(1)}]);
    stage.advance_to(300).show(worker("Failed", exited(137)).deleted(70, 30).set("/status/conditions", scheduled));
    let passed = [
        (Pending, 0, false),
        (Scheduled, 1, true),
        (Starting, 2, true),
        (Running, 5, true),
        (Terminating, 70, true),
        (Killed, 100, false),
    ];
    assert_eq!(history(&stage.task()), passed);
}

#[test]
fn a_start_that_failed_gets_its_attempt_and_never_runs() {
    let failed = json!({"terminated": {"exitCode": 128, "reason": "StartError", "startedAt": "1970-01-01T00:00:00Z", "finishedAt": at(4)}});
    let task = Stage::new("").show(worker("Failed", failed)).task();
    assert_eq!(history(&task), [(Pending, 0, true), (Scheduled, 0, true), (Starting, 2, true), (Failed, 4, false)]);
}

#[test]
fn a_start_is_stuck_a_set_time_after_its_last_progress() {
    let mut stage = Stage::new("tasks: {stuck_after: 1m}");
    assert!(!stage.show(unscheduled("Unschedulable")).advance_to(59).is(Pending, "Unschedulable").task().stuck);
    assert!(stage.advance_to(60).task().stuck && stage.due_deletion().is_none());

    let after_long_init = pod("Pending", &[("init", exited(0)), ("worker", waiting("ErrImagePull"))]);
    assert!(!stage.advance_to(159).show(after_long_init).is(Starting, "ErrImagePull").task().stuck);
    assert!(stage.advance_to(160).task().stuck);
    assert!(!stage.show(worker("Running", running())).is(Running, "").task().stuck);

    assert!(
        !Stage::new("")
            .show(unscheduled("SchedulingGated"))
            .advance_to(9000)
            .is(Pending, "SchedulingGated")
            .task()
            .stuck
    );
}

#[test]
fn a_cause_that_only_an_event_shows_lasts_while_it_is_repeated() {
    let creating = || worker("Pending", waiting("ContainerCreating"));
    let mut stage = Stage::new("");
    stage.show(creating()).show(event("FailedMount", "configmap not found", 3)).is(Starting, "FailedMount");
    assert!(stage.advance_to(400).task().stuck);
    assert!(stage.advance_to(500).is(Starting, "NoProgress").task().stuck);
    stage.show(event("FailedMount", "again", 500)).is(Starting, "FailedMount");
    stage.show(creating().set("/status/podIP", json!("10.0.0.9"))).is(Starting, "NoProgress");
}

#[test]
fn a_stuck_start_fails_only_once_its_pod_is_deleted() {
    let pulling = || worker("Pending", waiting("ImagePullBackOff"));
    let mut stage = Stage::new("profiles: [{name: generic, fail_stuck_start: true, stuck_after: 10s}]");
    assert_eq!(stage.show(pulling()).advance_to(11).due_deletion(), None);
    let Some(DueDeletion::FailStart(mark @ Mark::StuckStart { .. })) = stage.advance_to(12).due_deletion().cloned()
    else {
        panic!("no deletion is due")
    };
    stage.is(Starting, "ImagePullBackOff");

    let marked =
        mark.annotations().into_iter().fold(pulling(), |pod, (key, value)| pod.annotated(key, &value.unwrap()));
    assert_eq!(stage.show(marked.clone().deleted(12, 30)).is(Terminating, "ImagePullBackOff").due_deletion(), None);
    assert!(!stage.delete(marked.deleted(13, 0)).ends(Failed, "ImagePullBackOff", Fault::Unknown, "gave up").started);
}

#[test]
fn a_task_past_its_grace_is_stuck_and_a_profile_may_give_up() {
    let deleted = worker("Running", running()).deleted(100, 30);
    let mut patient = Stage::new("");
    assert!(!patient.show(deleted.clone()).advance_to(130).task().stuck);
    assert!(patient.advance_to(9000).is(Terminating, "Deleted").task().stuck);

    let mut stage = Stage::new("profiles: [{name: generic, give_up_terminating_after: 1m}]");
    let task =
        stage.show(deleted).advance_to(189).is(Terminating, "Deleted").advance_to(190).is(Killed, "Deleted").task();
    assert!(!task.stop_confirmed && !task.stuck);
    assert!(stage.show(worker("Succeeded", exited(0)).deleted(100, 30)).is(Killed, "Deleted").task().stop_confirmed);
}

#[test]
fn placement_follows_the_node_and_outlives_it() {
    let labels = json!({"topology.kubernetes.io/zone": "z1", "failure-domain.beta.kubernetes.io/region": "r1", "node.kubernetes.io/instance-type": "m5"});
    let addresses = json!([{"type": "InternalIP", "address": "fd00::1"}, {"type": "ExternalIP", "address": "192.0.2.9"}, {"type": "InternalIP", "address": "10.0.0.1"}]);
    let node = node("True").with(json!({"metadata": {"labels": labels}, "spec": {"providerID": "aws:///i-1"}, "status": {"addresses": addresses}}));
    let mut stage = Stage::new("tasks: {copy: {node_annotations: [rack], pod_annotations: [team]}}");
    let runs = worker("Running", running()).set("/status/podIPs", json!([{"ip": "10.1.0.5"}, {"ip": "fd01::5"}]));
    stage.show(runs.annotated("team", "ads").annotated("secret", "x")).show(node.clone()).take_changes();

    stage.show(node.clone().annotated("other", "x"));
    assert!(stage.take_changes().is_empty());
    stage.show(node.clone().annotated("rack", "7"));
    assert!(matches!(stage.take_changes()[..], [Change::Updated { .. }]));
    assert_eq!(stage.task().attributes, [("rack".into(), "7".into()), ("team".into(), "ads".into())].into());

    let task = stage.delete(node.annotated("rack", "7")).delete(worker("Failed", running())).task();
    let placed = task.node.unwrap();
    assert_eq!(
        [placed.name, placed.ip, placed.zone, placed.region, placed.instance_type, placed.provider_id],
        ["n1", "10.0.0.1", "z1", "r1", "m5", "aws:///i-1"]
    );
    assert_eq!(
        (task.pod_ips, task.attributes),
        (vec!["10.1.0.5".into(), "fd01::5".into()], [("rack".into(), "7".into())].into())
    );
}

#[test]
fn cleanup_comes_a_set_time_after_the_verdict_and_spares_pods_that_are_needed() {
    let is_cleaned = |pods: &str, pod: Value| {
        let mut stage = Stage::new(&format!("profiles: [{{name: generic, cleanup: {{pods: {pods}, after: 1m}}}}]"));
        assert_eq!(stage.advance_to(1000).show(pod).advance_to(1059).due_deletion(), None);
        stage.advance_to(1060).due_deletion() == Some(&DueDeletion::CleanUp)
    };
    let (succeeded, failed) = (worker("Succeeded", exited(0)), worker("Failed", exited(1)));
    assert!(is_cleaned("completed", succeeded.clone()) && !is_cleaned("completed", failed.clone()));
    assert!(
        is_cleaned("all", failed)
            && !is_cleaned("none", succeeded.clone())
            && !is_cleaned("all", worker("Running", running()))
    );
    assert!(!is_cleaned(
        "all",
        succeeded.set("/metadata/ownerReferences", json!([{"kind": "Job", "controller": true}]))
    ));
    assert!(!is_cleaned("all", pod("Running", &[("worker", exited(0)), ("airflow-xcom-sidecar", running())])));
    assert!(is_cleaned("all", pod("Running", &[("worker", exited(0)), ("istio-proxy", running())])));
}

#[test]
fn an_ended_task_is_remembered_up_to_an_age_and_a_count() {
    let mut stage = Stage::new("tasks: {retention: 1h, max_retained: 2}");
    let done = |n: i64| {
        worker("Succeeded", exited(0))
            .with(json!({"metadata": {"uid": format!("uid-{n}"), "name": format!("job-{n}")}}))
    };
    let remembered = |stage: &mut Stage| {
        std::collections::BTreeSet::from_iter(
            stage.engine.tracker().tasks().map(|task| task.uid[4..].parse::<i64>().unwrap()),
        )
    };
    stage.show(done(1)).advance_to(9000).is(Succeeded, "Completed");
    for n in 2..=4 {
        stage.advance_to(9000 + n).delete(done(n));
    }
    assert_eq!(remembered(stage.advance_to(9005)), [1, 3, 4].into());
    assert_eq!(remembered(stage.advance_to(9003 + 3600)), [1, 4].into());
}

#[test]
fn a_start_is_not_given_up_on_for_a_trouble_that_may_be_over() {
    let creating = || {
        let mut stage = Stage::new("profiles: [{name: generic, fail_stuck_start: true}]");
        stage.show(worker("Pending", waiting("ContainerCreating")));
        stage
    };
    let mut stage = creating();
    assert_eq!(stage.show(event("FailedMount", "timed out", 3)).advance_to(400).due_deletion(), None);
    assert!(stage.show(event("FailedMount", "timed out", 400)).due_deletion().is_some());
    assert_eq!(creating().show(node("Unknown")).advance_to(400).is(Starting, "NodeUnreachable").due_deletion(), None);
}

const STRICT: &str = "profiles: [{name: generic, fail_stuck_start: true}]";

#[test]
fn a_start_that_nothing_explains_is_stuck_too_and_can_be_given_up_on() {
    let no_scheduler = unscheduled("").set("/status", Value::Null);
    let no_kubelet = worker("Pending", json!({})).set("/status", Value::Null);
    let creating = worker("Pending", waiting("ContainerCreating"));
    for (pod, state, step) in [
        (no_scheduler, Pending, "no scheduler"),
        (no_kubelet, Scheduled, "n1 has not reported"),
        (creating, Starting, "container worker has not started"),
    ] {
        let mut stage = Stage::new(STRICT);
        assert!(!stage.show(pod.clone()).advance_to(299).is(state, "").task().stuck && stage.due_deletion().is_none());
        let task = stage.advance_to(302).is(state, "NoProgress").task();
        assert!(task.stuck && task.message.contains(step), "{task:?}");

        let Some(DueDeletion::FailStart(mark)) = stage.due_deletion().cloned() else { panic!("no deletion is due") };
        let marked = mark.annotations().into_iter().fold(pod, |pod, (key, value)| pod.annotated(key, &value.unwrap()));
        stage.delete(marked.deleted(302, 0)).ends(Failed, "NoProgress", Fault::Unknown, step);
    }
}

#[test]
fn an_init_container_that_runs_is_progress_however_long_it_takes() {
    let mut stage = Stage::new(STRICT);
    stage.show(pod("Pending", &[("init", running()), ("worker", waiting("PodInitializing"))]));
    assert!(!stage.advance_to(9000).is(Starting, "").task().stuck && stage.due_deletion().is_none());
}

#[test]
fn time_behind_a_scheduling_gate_does_not_count_towards_a_stuck_start() {
    let mut stage = Stage::new(STRICT);
    stage.show(unscheduled("SchedulingGated")).advance_to(9000).show(unscheduled("Unschedulable"));
    assert!(!stage.advance_to(9299).task().stuck && stage.due_deletion().is_none());
    assert!(stage.advance_to(9300).task().stuck && stage.due_deletion().is_some());
}

#[test]
fn a_pending_pod_shows_the_reason_in_its_status() {
    let refused = worker("Pending", json!({})).because("ProviderFailed", "no capacity");
    assert_eq!(Stage::new("").show(refused).is(Starting, "ProviderFailed").task().message, "no capacity");
}

#[test]
fn main_containers_that_outlive_others_are_named_with_the_annotation_that_would_settle_it() {
    let pair = |first| pod("Running", &[("work", first), ("shipper", running()), ("istio-proxy", running())]);
    for (exit, reason) in [(exited(0), "WaitingForContainers"), (exited(1), "Error")] {
        let mut stage = cold(pair(exit));
        let task = stage.advance_to(399).is(Running, reason).task();
        let advice = "podherd.dev/main-container=work or podherd.dev/sidecars=shipper";
        assert!(!task.stuck && task.message.contains(advice), "{task:?}");
        assert!(stage.advance_to(400).is(Running, reason).task().stuck);
    }
    let settled = |key: &str, value| cold(pair(exited(0)).annotated(&format!("podherd.dev/{key}"), value));
    settled("main-container", "work").is(Succeeded, "Completed");
    settled("sidecars", "shipper").is(Succeeded, "Completed");
    assert!(!settled("main-container", "work,shipper").advance_to(9000).is(Running, "").task().stuck);
}

#[test]
fn a_main_container_that_cannot_start_beside_one_that_runs_is_stuck() {
    for (state, reason) in [("ImagePullBackOff", "ImagePullBackOff"), ("ContainerCreating", "NoProgress")] {
        let pair = pod("Pending", &[("logs", running()), ("work", waiting(state))]);
        let mut stage = Stage::new(STRICT);
        assert!(!stage.show(pair.clone()).advance_to(304).task().stuck);
        assert!(stage.advance_to(305).is(Running, reason).task().stuck);
        // For all that podherd knows, the container that runs does the work.
        assert_eq!(stage.due_deletion(), None);
        assert!(stage.show(pair.annotated("podherd.dev/main-container", "logs,work")).due_deletion().is_some());
    }
}

#[test]
fn a_restart_that_cannot_pull_is_stuck_and_never_given_up_on() {
    for (reason, is_stuck) in [("ImagePullBackOff", true), ("CrashLoopBackOff", false)] {
        let status = json!([{"name": "worker", "restartCount": 1, "state": waiting(reason), "lastState": exited(1)}]);
        let pod = worker("Running", running()).on_failure().set("/status/containerStatuses", status);
        let mut stage = Stage::new(STRICT);
        assert!(!stage.show(pod.annotated("podherd.dev/main-container", "worker")).advance_to(399).task().stuck);
        assert_eq!((stage.advance_to(400).is(Running, reason).task().stuck, stage.due_deletion()), (is_stuck, None));
    }
}
