//! The verdict table and the rules of what came first, from written statuses.
//! OOM kills are tested only here: no test may provoke a real one.

use podherd::api::{
    Fault::{self, Infrastructure, Unknown, User},
    TaskState::{Failed, Killed, Lost, Running, Starting, Succeeded, Terminating},
};
use podherd::model;
use serde_json::{Value, json};

use crate::stage::*;

fn oom(code: i32) -> Value {
    ended(code, "OOMKilled", 100)
}

fn beside_proxy(phase: &str, worker: Value, proxy: Value) -> Value {
    pod(phase, &[("istio-proxy", proxy), ("worker", worker)])
}

#[test]
fn an_oom_kill_of_a_main_or_init_container_fails_the_task_even_with_exit_0() {
    let limited = worker("Failed", oom(137)).set("/spec/containers/0/resources", json!({"limits": {"memory": "64Mi"}}));
    assert_eq!(cold(limited).ends(Failed, "OOMKilled", User, "memory limit of 64Mi").exit_code, Some(137));
    assert_eq!(
        cold(worker("Succeeded", oom(0))).ends(Failed, "OOMKilled", User, "one of its processes").exit_code,
        Some(0)
    );

    let in_init = cold(pod("Failed", &[("init", oom(137)), ("worker", waiting("PodInitializing"))])).ends(
        Failed,
        "OOMKilled",
        User,
        "init container init",
    );
    assert!(!in_init.started && in_init.stop_confirmed);
    // The kubelet may go on after an init container that exits 0, and then the work must end first.
    cold(pod("Running", &[("init", oom(0)), ("worker", running())]))
        .is(Running, "OOMKilled")
        .show(pod("Succeeded", &[("init", oom(0)), ("worker", exited(0))]))
        .is(Failed, "OOMKilled");
}

#[test]
fn an_oom_kill_is_no_failure_in_a_sidecar_or_where_the_profile_says_so() {
    cold(beside_proxy("Failed", exited(0), oom(137))).ends(Succeeded, "Completed", Fault::Unspecified, "exited 0");
    let lenient = || Stage::new("profiles: [{name: generic, oom_with_exit_zero_succeeds: true}]");
    lenient().show(worker("Succeeded", oom(0))).is(Succeeded, "Completed");
    lenient().show(worker("Failed", oom(137))).is(Failed, "OOMKilled");
}

#[test]
fn each_cause_that_the_kubelet_reports_wins_over_exit_0() {
    for (status_reason, message, state, reason, fault) in [
        ("Evicted", "The node was low on resource: memory.", Killed, "NodePressure", Infrastructure),
        (
            "Evicted",
            "Container worker exceeded its local ephemeral storage limit \"1Mi\".",
            Failed,
            "StorageLimitExceeded",
            User,
        ),
        ("Evicted", "Pod was rejected: The node had condition: [DiskPressure].", Failed, "Evicted", Infrastructure),
        (
            "Terminated",
            "Pod was terminated in response to imminent node shutdown.",
            Killed,
            "NodeShutdown",
            Infrastructure,
        ),
        ("Preempting", "Preempted in order to admit critical pod", Killed, "Preempted", Infrastructure),
    ] {
        cold(worker("Failed", exited(0)).because(status_reason, message)).ends(state, reason, fault, message);
    }
    for (message, reason) in
        [("imminent node shutdown", "NodeShutdown"), ("The node was low on resource: memory", "NodePressure")]
    {
        // Stamped after the containers stopped.
        warm().show(worker("Succeeded", exited(0)).disrupted("TerminationByKubelet", message, 120)).ends(
            Killed,
            reason,
            Infrastructure,
            message,
        );
    }
}

#[test]
fn an_exit_well_before_the_kubelets_cause_stands() {
    let shutdown = |second| {
        beside_proxy("Failed", exited(0), ended(137, "Error", second)).disrupted(
            "TerminationByKubelet",
            "node shutdown",
            second,
        )
    };
    cold(shutdown(133)).is(Succeeded, "Completed");
    cold(shutdown(132)).is(Killed, "NodeShutdown");

    let deadline = |seconds: i64| {
        worker("Failed", exited(0)).because("DeadlineExceeded", "").set("/spec/activeDeadlineSeconds", json!(seconds))
    };
    cold(deadline(101)).is(Succeeded, "Completed");
    cold(deadline(100)).ends(Failed, "DeadlineExceeded", User, "of 1m 40s");
    cold(worker("Succeeded", exited(0)).set("/spec/activeDeadlineSeconds", json!(10))).is(Succeeded, "Completed");
}

#[test]
fn the_watch_order_beats_timestamps() {
    warm()
        .show(worker("Running", exited(0)))
        .show(worker("Succeeded", exited(0)).deleted(50, 30))
        .is(Succeeded, "Completed");
    warm()
        .show(worker("Running", running()).deleted(150, 30))
        .is(Terminating, "Deleted")
        .show(worker("Succeeded", exited(0)).deleted(150, 30))
        .ends(Killed, "Deleted", Unknown, "the pod was deleted");
}

#[test]
fn where_both_show_at_once_the_exit_must_be_over_two_seconds_earlier() {
    let done = || worker("Succeeded", exited(0));
    cold(done().deleted(103, 30)).is(Succeeded, "Completed");
    cold(done().deleted(102, 30)).is(Killed, "Deleted");
    cold(done().deleted(150, 30).disrupted("PreemptionByScheduler", "", 101)).is(Killed, "Preempted");
    // The kubelet's last delete hides when the deletion began.
    cold(done().deleted(133, 0)).is(Succeeded, "Completed");
    cold(done().deleted(132, 0)).is(Killed, "Deleted");
    let generations = |observed: i64| {
        done().deleted(103, 0).with(json!({"metadata": {"generation": 2}, "status": {"observedGeneration": observed}}))
    };
    cold(generations(1)).is(Succeeded, "Completed");
    cold(generations(2)).is(Killed, "Deleted");
    // KillTask can have given a longer grace period than the pod's own.
    cold(done().deleted(190, 0).annotated("podherd.dev/ended-by", "kill")).is(Killed, "Cancelled");
}

#[test]
fn of_two_causes_the_earlier_names_the_end() {
    let late =
        || worker("Failed", exited(137)).because("DeadlineExceeded", "").set("/spec/activeDeadlineSeconds", json!(90));
    cold(late().deleted(80, 30)).is(Killed, "Deleted");
    cold(late().deleted(105, 0)).is(Failed, "DeadlineExceeded");
}

#[test]
fn a_disruption_or_a_mark_alone_ends_nothing() {
    let marked = |state| {
        worker("Running", state).disrupted("EvictionByEvictionAPI", "", 50).annotated("podherd.dev/ended-by", "drain")
    };
    warm()
        .show(marked(running()))
        .is(Running, "")
        .show(marked(exited(0)).set("/status/phase", json!("Succeeded")))
        .is(Succeeded, "Completed");

    let withdrawn = worker("Running", running())
        .disrupted("PreemptionByScheduler", "", 50)
        .set("/status/conditions/0/status", json!("False"));
    warm().delete(withdrawn.deleted(100, 0)).is(Killed, "Deleted");
}

#[test]
fn a_mark_names_the_deletion_that_it_announced() {
    let marked = |by| {
        worker("Running", running())
            .deleted(100, 0)
            .annotated("podherd.dev/ended-by", by)
            .annotated("podherd.dev/ended-note", "why")
    };
    warm().delete(marked("kill")).ends(Killed, "Cancelled", User, "cancelled: why");
    warm().delete(marked("drain").disrupted("EvictionByEvictionAPI", "", 100)).ends(
        Killed,
        "NodeDrained",
        Infrastructure,
        "n1",
    );
    warm().delete(marked("drain").disrupted("PreemptionByScheduler", "by batch-scheduler", 100)).ends(
        Killed,
        "Preempted",
        Infrastructure,
        "by batch-scheduler",
    );
    warm().delete(marked("something-newer")).is(Killed, "Deleted");
}

#[test]
fn a_verdict_waits_ten_seconds_for_the_terminal_phase_unless_a_sidecar_runs() {
    warm()
        .show(worker("Running", exited(0)))
        .advance_to(109)
        .is(Running, "")
        .advance_to(110)
        .is(Succeeded, "Completed");
    warm()
        .show(worker("Running", exited(0)))
        .show(worker("Failed", exited(0)).because("Terminated", "node shutdown"))
        .is(Killed, "NodeShutdown");
    assert!(cold(beside_proxy("Running", exited(0), running())).is(Succeeded, "Completed").task().stop_confirmed);
}

#[test]
fn a_success_under_a_storage_limit_waits_for_a_late_event() {
    let limited = worker("Succeeded", exited(0)).set("/spec/volumes", json!([{"emptyDir": {"sizeLimit": "1Mi"}}]));
    let eviction = |second| event("Evicted", "Usage of EmptyDir volume \"scratch\" exceeds the limit \"1Mi\".", second);
    warm().show(limited.clone()).is(Running, "").show(eviction(100)).ends(Failed, "StorageLimitExceeded", User, "1Mi");
    warm().show(limited).advance_to(102).is(Succeeded, "Completed");
    // Events can run ahead of pods, as in a catch-up.
    warm().show(eviction(150)).show(beside_proxy("Running", exited(0), running())).is(Succeeded, "Completed");
}

#[test]
fn an_exit_that_would_be_restarted_is_never_the_result() {
    warm()
        .show(beside_proxy("Running", exited(1), running()).on_failure())
        .advance_to(500)
        .is(Running, "")
        .show(
            beside_proxy("Running", waiting("CrashLoopBackOff"), running())
                .on_failure()
                .set("/status/containerStatuses/1/lastState", exited(1)),
        )
        .is(Running, "CrashLoopBackOff")
        .show(beside_proxy("Failed", exited(1), exited(0)).on_failure().deleted(500, 30))
        .is(Killed, "Deleted");
    cold(worker("Failed", exited(1)).on_failure()).is(Failed, "Unknown");

    let ruled = |code, action: &str, operator: &str| {
        let rules = json!([{"action": action, "exitCodes": {"operator": operator, "values": [0, 42]}}]);
        beside_proxy("Running", exited(code), running())
            .set("/spec/containers/1/restartPolicy", json!("Never"))
            .set("/spec/containers/1/restartPolicyRules", rules)
            .on_failure()
    };
    cold(ruled(0, "Restart", "In")).is(Running, "");
    cold(ruled(1, "Restart", "In")).is(Failed, "Error");
    cold(ruled(1, "Restart", "NotIn")).is(Running, "");
    cold(ruled(42, "Restart", "NotIn")).is(Failed, "Error");

    let restart_all = json!([{"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [88]}}]);
    cold(beside_proxy("Running", exited(0), exited(88)).set("/spec/containers/0/restartPolicyRules", restart_all))
        .advance_to(500)
        .is(Running, "");
}

#[test]
fn with_several_main_containers_the_first_failure_decides_once_all_have_ended() {
    let pair = |phase, a, b| pod(phase, &[("a", a), ("b", b)]);
    let task = cold(pair("Running", running(), exited(2)))
        .is(Running, "Error")
        .show(pair("Running", running(), exited(2)).deleted(200, 30))
        .is(Terminating, "Error")
        .show(pair("Failed", ended(143, "Error", 201), exited(2)).deleted(200, 30))
        .ends(Failed, "Error", User, "container b exited with code 2");
    assert_eq!((task.exit_code, &*task.reason_container), (Some(2), "b"));

    assert_eq!(cold(pair("Failed", ended(1, "Error", 100), ended(2, "Error", 90))).task().exit_code, Some(2));
    cold(pair("Running", exited(0), running()))
        .is(Running, "WaitingForContainers")
        .delete(pair("Succeeded", exited(0), ended(0, "Completed", 201)).deleted(200, 5))
        .is(Killed, "Deleted");
}

#[test]
fn a_lost_container_is_the_nodes_fault_unless_something_else_came_first() {
    let task = warm().show(worker("Failed", lost())).ends(
        Killed,
        "NodeLost",
        Infrastructure,
        "lost track of container worker",
    );
    assert_eq!((task.exit_code, task.started, task.stop_confirmed), (None, true, false));
    warm().show(worker("Failed", ended(255, "Unknown", 100))).is(Killed, "NodeLost");
    warm()
        .show(worker("Failed", waiting("ContainerCreating")).set("/status/containerStatuses/0/lastState", lost()))
        .is(Killed, "NodeLost");
    warm().show(worker("Running", exited(0))).show(worker("Failed", lost())).is(Succeeded, "Completed");
    cold(pod("Succeeded", &[("init", lost()), ("worker", exited(0))])).is(Succeeded, "Completed");

    let task = cold(worker("Failed", lost()).deleted(50, 30)).ends(Killed, "Deleted", Unknown, "");
    assert!(!task.started && task.stop_confirmed);
}

#[test]
fn an_unreachable_node_ends_nothing_and_a_deleted_one_does_unless_it_returns() {
    let mut stage = warm();
    stage.show(node("Unknown")).advance_to(1000).is(Running, "NodeUnreachable").show(node("True")).is(Running, "");
    stage
        .delete(node("True"))
        .is(Running, "NodeLost")
        .advance_to(1059)
        .show(node("True"))
        .advance_to(2000)
        .is(Running, "");
    stage.delete(node("True")).advance_to(2059).is(Running, "NodeLost").advance_to(2060);
    assert!(!stage.ends(Killed, "NodeLost", Infrastructure, "n1").stop_confirmed);

    let collected = worker("Failed", running()).disrupted("DeletionByPodGC", "", 100);
    assert!(!warm().show(collected).ends(Killed, "NodeLost", Infrastructure, "n1").stop_confirmed);
}

#[test]
fn a_pod_with_no_container_status_is_judged_by_its_phase() {
    let bare = |phase| worker(phase, json!({})).set("/status/containerStatuses", json!([]));
    assert_eq!(cold(bare("Succeeded")).is(Succeeded, "Completed").task().exit_code, None);
    cold(bare("Failed").because("", "the provider gave up")).ends(Failed, "Unknown", Unknown, "the provider gave up");
    cold(bare("Failed").because("NodeAffinity", "Pod Predicate NodeAffinity failed")).ends(
        Failed,
        "NodeAffinity",
        Infrastructure,
        "refused",
    );
    cold(bare("Succeeded").deleted(100, 30)).is(Killed, "Deleted");
    cold(bare("Pending")).is(Starting, "");
    // A damaged status must not read as exit 0.
    assert_ne!(cold(worker("Succeeded", json!({"terminated": {}}))).task().state(), Succeeded);
}

#[test]
fn a_pod_that_vanishes_is_lost_only_if_nothing_pointed_to_its_end() {
    assert!(!warm().vanish().ends(Lost, "PodNotFound", Unknown, "outcome is unknown").stop_confirmed);
    warm().show(worker("Running", exited(3))).vanish().is(Failed, "Error");
    warm()
        .show(worker("Running", running()).deleted(100, 30).disrupted("EvictionByEvictionAPI", "", 100))
        .vanish()
        .is(Killed, "Evicted");
}

#[test]
fn a_stop_that_is_reported_late_is_dated_by_the_last_exit() {
    let stopped = || beside_proxy("Failed", exited(0), ended(137, "Error", 132));
    warm().show(stopped().disrupted("TerminationByKubelet", "node shutdown", 135)).is(Killed, "NodeShutdown");
    cold(stopped().deleted(135, 0)).is(Killed, "Deleted");
}

#[test]
fn a_second_delete_or_eviction_does_not_move_the_deletion() {
    let stopping = || beside_proxy("Running", exited(0), running());
    cold(stopping().deleted(99, 30).disrupted("EvictionByEvictionAPI", "", 110)).is(Killed, "Evicted");
    cold(stopping().deleted(110, 1)).is(Killed, "Deleted");
}

#[test]
fn a_mark_that_was_left_behind_does_not_claim_a_disruption() {
    let marked = || worker("Running", running()).annotated("podherd.dev/ended-by", "kill").deleted(100, 30);
    warm().show(marked().disrupted("PreemptionByScheduler", "", 100)).is(Terminating, "Preempted");
    cold(marked().disrupted("EvictionByEvictionAPI", "", 110)).is(Terminating, "Cancelled");
}

#[test]
fn neither_the_phase_nor_an_oom_kill_makes_a_restartable_exit_count() {
    let always = json!({"metadata": {"labels": {"spark-role": "driver"}}, "spec": {"restartPolicy": "Always"}});
    cold(worker("Succeeded", exited(0)).with(always)).is(Failed, "Unknown");
    let initializing = pod("Pending", &[("init", oom(0)), ("worker", waiting("PodInitializing"))]);
    cold(initializing.on_failure()).advance_to(250).is(Starting, "");
}

#[test]
fn no_wait_ends_a_task_while_the_pods_are_not_current() {
    let mut stage = warm();
    stage.show(worker("Running", exited(0))).interrupt::<model::Pod>();
    stage.advance_to(500).show(node("True")).is(Running, "");
    stage.catch_up::<model::Pod>().advance_to(501).is(Succeeded, "Completed");
}

#[test]
fn an_event_from_another_namespace_changes_nothing() {
    let eviction = event("Evicted", "The node was low on resource: memory.", 90);
    let elsewhere = |event: Value| event.set("/metadata/namespace", json!("other"));
    warm().show(eviction.clone()).is(Terminating, "NodePressure");
    warm()
        .show(elsewhere(eviction))
        .show(elsewhere(killing("worker", 99)))
        .is(Running, "")
        .show(worker("Succeeded", exited(0)))
        .is(Succeeded, "Completed");
}

#[test]
fn a_running_pod_that_a_restarted_kubelet_refuses_may_still_run() {
    let refused =
        || worker("Failed", json!({})).because("NodeAffinity", "Pod was rejected: Predicate NodeAffinity failed");
    let mut stage = warm();
    assert!(!stage.show(refused()).ends(Failed, "NodeAffinity", Infrastructure, "refused").stop_confirmed);
    assert!(stage.show(refused().set("/status/containerStatuses/0/state", exited(137))).task().stop_confirmed);
    assert!(cold(refused()).task().stop_confirmed);
}

#[test]
fn an_exit_code_that_a_virtual_kubelet_made_up_is_no_success() {
    let message = "Container was terminated. The exit code may not reflect the real exit code";
    let made_up = ended(0, "Terminated", 100).with(json!({"terminated": {"message": message}}));
    assert_eq!(cold(worker("Succeeded", made_up).deleted(150, 30)).is(Killed, "Deleted").task().exit_code, None);
}

#[test]
fn a_deleted_node_ends_nothing_while_the_nodes_are_not_current() {
    let mut stage = warm();
    stage.show(node("True")).delete(node("True"));
    stage.interrupt::<model::Node>();
    stage.advance_to(500).is(Running, "NodeLost");
    assert_eq!(stage.engine.next_alarm(), None, "a deadline that has passed must not keep waking the server");
    stage.catch_up::<model::Node>();
    stage.advance_to(501).is(Killed, "NodeLost");
}
