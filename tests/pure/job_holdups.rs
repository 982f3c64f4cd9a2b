//! What holds a Job up: while it waits, and in the verdict of its deadline.

use podherd::api::{
    Fault::{self, Infrastructure, Unknown, Unspecified, User},
    TaskState::{Failed, Pending, Running, Terminating},
};
use serde_json::{Value, json};

use crate::{jobs::*, stage::*};

const REGISTRY_DOWN: &str = "failed to pull: 503 Service Unavailable";
const NO_IMAGE: &str = "failed to pull: manifest unknown";
const WEBHOOK_DOWN: &str =
    r#"Error creating: Internal error occurred: failed calling webhook "a.b": connection refused"#;

fn timed_out(job: &Value, counted: i32) -> Value {
    let job = having(job, "Failed", "DeadlineExceeded", 1000).with(json!({"status": {"failed": counted}}));
    job.set("/status/conditions/0/message", json!("Job was active longer than specified deadline"))
}

fn pulling(number: i32, message: &str) -> Value {
    try_of(number, "Pending", json!({"waiting": {"reason": "ErrImagePull", "message": message}}))
}

/// A Job whose deadline ends these pods.
fn after_deadline(pods: &[Value]) -> Stage {
    let job = job(json!({}));
    let mut stage = watching_jobs();
    stage.show(job.clone()).advance_to(1000);
    for pod in pods {
        stage.show(pod.clone());
    }
    stage.show(timed_out(&job, i32::try_from(pods.len()).unwrap()));
    for pod in pods {
        stage.delete(pod.clone().deleted(1000, 30));
    }
    stage.advance_to(1100);
    stage
}

#[test]
fn a_deadline_takes_its_fault_from_the_pod_that_could_not_start() {
    let runs = |number| try_of(number, "Running", running());
    let waits_in_init = pod("Pending", &[("init", running()), ("worker", waiting("PodInitializing"))])
        .set("/metadata", runs(4)["metadata"].clone());
    let last_moment = pulling(2, REGISTRY_DOWN).with(json!({"metadata": {"creationTimestamp": at(990)}}));
    let cases: [(&[Value], Fault, &str); 6] = [
        (&[pulling(1, REGISTRY_DOWN)], Infrastructure, "never ran"),
        (&[pulling(1, NO_IMAGE)], User, "manifest unknown"),
        (&[runs(1), pulling(2, REGISTRY_DOWN), runs(3), waits_in_init], Infrastructure, "pod etl-2"),
        (&[pulling(1, REGISTRY_DOWN), pulling(2, NO_IMAGE), pulling(3, REGISTRY_DOWN)], User, "pod etl-2"),
        (&[try_of(1, "Failed", ended(1, "Error", 980)), last_moment], User, "503"),
        (&[try_of(1, "Failed", ended(3, "Error", 980))], User, "exited with code 3"),
    ];
    for (pods, fault, text) in cases {
        after_deadline(pods).job_is(Failed, "DeadlineExceeded", fault).job_says(text);
    }
}

#[test]
fn a_deadline_says_why_the_job_could_not_create_a_pod() {
    let job = job(json!({}));
    let refused = |message, second| owner_event("Job", "job-1", "FailedCreate", message, second);
    let denied = r#"admission webhook "a.b" denied the request: no root"#;
    for (message, fault) in [(WEBHOOK_DOWN, Infrastructure), (denied, User), ("exceeded quota: cpu", Unknown)] {
        let mut stage = watching_jobs();
        stage.show(job.clone()).show(refused(message, 900)).advance_to(1000).delete(timed_out(&job, 0));
        stage.job_is(Failed, "DeadlineExceeded", fault).job_says("never ran").job_says(&message[16..]);
        assert_eq!(explained(&[timed_out(&job, 0), refused(message, 900)]).jobs[0].fault(), fault);
    }

    // The webhook came back, and a pod ran: one that podherd saw, or one that only Kubernetes counted.
    let pod = try_of(1, "Running", running()).with(json!({"metadata": {"creationTimestamp": at(4)}})).deleted(1000, 30);
    for (pods, fault) in [(vec![pod], User), (vec![], Unknown)] {
        let objects = [vec![timed_out(&job, 1), refused(WEBHOOK_DOWN, 2)], pods].concat();
        assert_eq!(explained(&objects).jobs[0].fault(), fault);
    }
}

#[test]
fn a_deadline_says_that_the_work_had_ended_behind_a_sidecar() {
    for (code, text) in [(0, "had succeeded, but the sidecar istio-proxy"), (3, "had failed, but the sidecar")] {
        let held = pod("Running", &[("worker", exited(code)), ("istio-proxy", running())])
            .set("/metadata", try_of(1, "Running", running())["metadata"].clone());
        let mut stage = after_deadline(&[held]);
        assert_eq!(stage.job_is(Failed, "DeadlineExceeded", User).job_says(text).job().exit_code, Some(code));
    }
}

fn with_status(job: &Value, status: Value) -> Value {
    job.clone().with(json!({"status": status}))
}

fn held_by(pod: Value, finalizer: &str) -> Value {
    pod.with(json!({"metadata": {"finalizers": [finalizer]}}))
}

#[test]
fn a_job_that_cannot_remove_its_finalizer_from_a_pod_is_stuck() {
    let job = job(json!({}));
    let uncounted = with_status(&job, json!({"uncountedTerminatedPods": {"failed": ["uid-1"]}}));
    for pod in [try_of(1, "Succeeded", exited(0)), try_of(1, "Failed", exited(1))] {
        let mut stage = started(&job);
        stage.show(held_by(pod, "batch.kubernetes.io/job-tracking")).show(uncounted.clone());
        assert_ne!(stage.advance_to(110).job().reason, "WaitingForFinalizer");
        assert!(!stage.advance_to(140).job_is(Running, "WaitingForFinalizer", Unspecified).job().stuck);
        assert!(stage.advance_to(500).job_says("pod etl-1").job().stuck);

        stage.show(having(&uncounted, "FailureTarget", "BackoffLimitExceeded", 101));
        assert!(stage.job_says("finalizer").job().stuck);
    }

    // A pod's finalizers are no part of its task, and its Job can show after it.
    let pod = try_of(1, "Succeeded", exited(0));
    let mut stage = watching_jobs();
    stage.show(held_by(pod.clone(), "batch.kubernetes.io/job-tracking")).show(job.clone()).advance_to(140);
    stage.job_says("pod etl-1").show(pod).advance_to(500).job_is(Running, "NoProgress", Unspecified);

    let mut stage = started(&job);
    stage.show(job.with(json!({"metadata": {"deletionTimestamp": at(100)}})));
    stage.show(held_by(try_of(1, "Failed", exited(143)).deleted(99, 30), "example.com/audit")).advance_to(500);
    assert!(stage.job_is(Terminating, "Deleted", Unspecified).job_says("example.com/audit").job().stuck);
}

#[test]
fn a_job_whose_pods_podherd_cannot_see_says_so() {
    let ready = json!({"active": 2, "ready": 2});
    let elsewhere = job(json!({"managedBy": "kueue.x-k8s.io/multikueue"}));
    for (job, state, reason, is_stuck) in [
        (with_status(&job(json!({})), ready.clone()), Running, "PodsNotSeen", false),
        (with_status(&job(json!({})), json!({"active": 2})), Pending, "PodsNotSeen", true),
        (with_status(&elsewhere, ready), Running, "", false),
    ] {
        let mut stage = watching_jobs();
        assert_eq!(
            stage.show(job).advance_to(500).job_is(state, reason, Unspecified).job_says("2 active").job().stuck,
            is_stuck
        );
    }
}

#[test]
fn a_job_that_does_not_go_on_after_its_pod_is_stuck() {
    let job = with_status(&job(json!({"completions": 2})), json!({"succeeded": 1}));
    let mut stage = started(&job);
    stage.show(try_of(1, "Succeeded", exited(0))).advance_to(200).job_is(Running, "", Unspecified);
    assert!(stage.advance_to(500).job_is(Running, "NoProgress", Unspecified).job().stuck);
    // Its next pod shows on the Job first.
    assert!(!stage.show(with_status(&job, json!({"active": 1}))).job_is(Running, "", Unspecified).job().stuck);
}

#[test]
fn a_pod_that_has_stopped_is_not_stuck_however_late_podherd_hears_of_it() {
    let stopped = try_of(1, "Succeeded", ended(0, "Completed", 100)).deleted(100, 0);
    let mut stage = started(&job(json!({})));
    stage.advance_to(120).show(stopped.clone()).delete(stopped);

    assert_eq!((stage.task().state(), stage.task().stuck, stage.job().stuck), (Terminating, false, false));
}

#[test]
fn a_pods_deletion_is_no_wait_in_its_jobs_history() {
    let mut stage = started(&job(json!({})));
    stage.advance_to(100).show(try_of(1, "Running", running()).deleted(100, 30));

    stage.job_is(Running, "Deleted", Unspecified);
    assert_eq!(stage.job().history.last().unwrap().reason, "");
}
