//! The fault table: the built-in rules, and those that an operator adds.

use podherd::{
    api::{
        Fault::{self, Infrastructure, Unknown, User},
        TaskState::{Failed, Killed, Starting, Succeeded},
    },
    app::config::Config,
};
use serde_json::{Value, json};

use crate::stage::*;

const EXIT_75: &str = "fault_rules: [{name: tempfail, exit_codes: [75], fault: infrastructure, reason: TempFail}]";

fn given_up(reason: &str, note: &str) -> Value {
    worker("Pending", waiting(reason))
        .annotated("podherd.dev/ended-by", &format!("stuck-start:{reason}"))
        .annotated("podherd.dev/ended-note", note)
        .deleted(100, 0)
}

fn deleted() -> Value {
    worker("Failed", ended(143, "Error", 101)).deleted(100, 30)
}

#[test]
fn a_start_error_is_the_users_or_the_infrastructures_only_on_known_evidence() {
    for (message, fault) in [
        (r#"exec: "pyhton": executable file not found in $PATH: unknown"#, User),
        (r#"exec: "/run.sh": permission denied"#, User),
        ("container init was OOM-killed (memory limit too low?)", User),
        ("failed to create shim task: context deadline exceeded", Infrastructure),
        ("open /sys/fs/cgroup/kubepods/cpu.max: no such file or directory", Infrastructure),
        ("nvidia-container-cli: initialization error: nvml error: driver not loaded", Infrastructure),
        (r#"exec: "/opt/cgroup-report.sh": stat /opt/cgroup-report.sh: no such file or directory"#, User),
        (
            r#"unable to retrieve OCI runtime error (open log.json): exec: "runc": executable file not found"#,
            Infrastructure,
        ),
        ("error running hook #0: fork/exec /usr/bin/gpu-hook: no such file or directory", Infrastructure),
        ("failed to create containerd task: something new", Unknown),
    ] {
        let exit = json!({"terminated": {"exitCode": 128, "reason": "StartError", "message": message}});
        cold(worker("Failed", exit.clone())).ends(Failed, "StartError", fault, message);
        let in_init = pod("Failed", &[("init", exit), ("worker", waiting("PodInitializing"))]);
        cold(in_init).ends(Failed, "InitContainerFailed", fault, message);
    }
}

#[test]
fn so_is_a_start_that_was_given_up_on() {
    for (reason, note, fault) in [
        ("ImagePullBackOff", "failed to resolve reference \"r.example/a:1\": r.example/a:1: not found", User),
        ("ImagePullBackOff", "pull access denied, repository does not exist", User),
        ("ErrImagePull", "failed to authorize: unexpected status: 502 Bad Gateway", Infrastructure),
        ("ErrImagePull", "dial tcp 192.0.2.1:443: i/o timeout", Infrastructure),
        ("ImagePullBackOff", "Back-off pulling image \"r.example/toomanyrequests-429/timeout\"", Unknown),
        ("ErrImagePull", "code = NotFound desc = parent snapshot sha256:cd does not exist: not found", Infrastructure),
        ("ErrImagePull", "code = NotFound desc = commit failed: lease does not exist: not found", Infrastructure),
        ("CreateContainerError", "mkdir /var/lib/containerd/containers/ab: read-only file system", Infrastructure),
        ("FailedMount", "configmap \"kube-root-ca.crt\" not found", Infrastructure),
        ("FailedCreatePodSandBox", "cannot find a network-attachment-definition (typo) in namespace (a)", User),
        ("FailedCreatePodSandBox", "no runtime for \"gvsior\" is configured", Unknown),
        ("InvalidImageName", "", User),
        ("CreateContainerConfigError", "secret \"db\" not found", User),
        (
            "CreateContainerConfigError",
            "failed to sync secret cache: timed out waiting for the condition",
            Infrastructure,
        ),
        ("CreateContainerError", "failed to reserve container name \"a\"", Infrastructure),
        ("CreateContainerError", "something new", Unknown),
        ("FailedMount", "MountVolume.SetUp failed for volume \"c\" : configmap \"c\" not found", User),
        ("FailedMount", "object \"batch\"/\"kube-root-ca.crt\" not registered", Infrastructure),
        ("FailedMount", "Unable to attach or mount volumes", Unknown),
        ("FailedCreatePodSandBox", "failed to assign an IP address to container", Infrastructure),
        ("Unschedulable", "0/3 nodes are available", Unknown),
    ] {
        Stage::new("").delete(given_up(reason, note)).ends(Failed, reason, fault, note);
    }
}

#[test]
fn where_only_an_event_says_why_a_pull_failed_it_counts_and_is_shown() {
    let failure = container_event("worker", "Failed", "Failed to pull image \"a\": 429 Too Many Requests", 10);
    let mut stage = Stage::new("");
    stage.show(failure).show(worker("Pending", waiting("ImagePullBackOff"))).is(Starting, "ImagePullBackOff");
    assert!(stage.task().message.contains("429"));
    stage.delete(given_up("ImagePullBackOff", "Back-off")).ends(Failed, "ImagePullBackOff", Infrastructure, "gave up");
}

#[test]
fn a_controller_that_announces_a_deletion_names_it() {
    let kueue = |reason, message| cold(deleted().with_condition("TerminationTarget", "True", reason, message));
    kueue("WorkloadEvictedDueToPodsReadyTimeout", "").ends(Killed, "Evicted", Infrastructure, "Kueue");
    kueue("WorkloadEvicted", "Preempted to accommodate a workload").ends(Killed, "Preempted", Infrastructure, "Kueue");
    kueue("WorkloadEvictedDueToDeactivated", "exceeding the maximum execution time").is(Failed, "DeadlineExceeded");
    kueue("WorkloadDeleted", "").ends(Killed, "Deleted", Unknown, "Kueue");

    let reclaimed = "Pod is evicted, because of reclaim";
    cold(deleted().with_condition("Ready", "False", "Evict", reclaimed)).is(Killed, "Preempted");
    warm().show(event("Evict", reclaimed, 100)).show(deleted()).is(Killed, "Preempted");

    let scale_down = |second| event("ScaleDown", "deleting pod for node scale down", second);
    warm().show(scale_down(100)).show(deleted()).ends(Killed, "Evicted", Infrastructure, "autoscaler");
    warm().show(scale_down(3000)).show(deleted()).ends(Killed, "Deleted", Unknown, "");
    warm().show(scale_down(-100)).show(deleted()).ends(Killed, "Deleted", Unknown, "");
    warm().show(scale_down(100)).show(worker("Failed", exited(1))).ends(Failed, "Error", User, "");
    warm().show(node("True").deleted(50, 0)).show(deleted()).ends(Killed, "Evicted", Infrastructure, "its node");
}

#[test]
fn a_crash_loop_that_ends_in_a_deletion_has_the_fault_of_the_crash() {
    let looping = |config, state: Value, crash: i32| -> Fault {
        let status =
            json!({"name": "worker", "restartCount": 2, "state": state, "lastState": ended(crash, "Error", 90)});
        let pod = deleted().on_failure().set("/status/containerStatuses", json!([status]));
        Stage::new(config).delete(pod).task().fault()
    };
    let stopped = |started| ended(143, "Error", 101).set("/terminated/startedAt", json!(at(started)));
    assert_eq!(looping("", waiting("CrashLoopBackOff"), 1), User);
    assert_eq!(looping("", stopped(95), 1), User);
    assert_eq!(looping(EXIT_75, waiting("CrashLoopBackOff"), 75), Infrastructure);
    assert_eq!(looping("", stopped(95), 137), Unknown);
    // It had been running well for a long time.
    assert_eq!(looping("", stopped(5), 1), Unknown);
}

#[test]
fn an_operators_rule_comes_first_and_is_named() {
    let task =
        Stage::new(EXIT_75).show(worker("Failed", exited(75))).ends(Failed, "TempFail", Infrastructure, "code 75");
    assert_eq!(task.fault_rule, "tempfail");
    assert_eq!(Stage::new(EXIT_75).show(worker("Failed", exited(74))).ends(Failed, "Error", User, "").fault_rule, "");
    // The code with which a container answers a SIGTERM is not why it ended.
    Stage::new(EXIT_75).show(worker("Failed", exited(75)).deleted(99, 30)).ends(Killed, "Deleted", Unknown, "");

    let replaced = "fault_rules: [{name: bad-image-reference, reasons: [InvalidImageName], fault: unknown}]";
    Stage::new(replaced).delete(given_up("InvalidImageName", "")).ends(Failed, "InvalidImageName", Unknown, "");
}

#[test]
fn no_rule_touches_a_success_or_a_cancellation() {
    let everything = || Stage::new("fault_rules: [{name: all, profiles: [generic], fault: infrastructure}]");
    everything().show(worker("Failed", exited(1))).ends(Failed, "Error", Infrastructure, "");
    everything().show(worker("Succeeded", exited(0))).ends(Succeeded, "Completed", Fault::Unspecified, "");
    everything().show(deleted().annotated("podherd.dev/ended-by", "kill")).ends(Killed, "Cancelled", User, "");
}

#[test]
fn a_rule_that_could_mislead_is_refused() {
    for (rule, complaint) in [
        ("exit_codes: [1], fault: user, state: succeeded", "succeeded"),
        ("exit_codes: [1], fault: user, reason: Completed", "no rule can make a success"),
        ("exit_codes: [1], fault: user, reason: two words", "letters and digits"),
        ("exit_codes: [1], fault: none", "none"),
        ("exit_codes: [1]", "missing field `fault`"),
        ("exit_code: 1, fault: user", "unknown field `exit_code`"),
        ("exit_codes: [], fault: user", "would never match"),
        ("exit_codes: [1], messages: , fault: user", "has no value"),
        ("exit_codes: [1], messages: [''], fault: user", "would match every ending"),
        ("exit_codes: [1], fault: user, reason: Succeeded", "no rule can make a success"),
        ("event: {reasons: [Pulled]}, fault: user", "does not watch"),
        ("event: {reasons: [Evict], messages: []}, fault: user", "would never match"),
        ("condition: {type: Initialized}, fault: user", "does not keep"),
        ("fault: user", "tests nothing"),
        ("profiles: [sprak], fault: user", "\"sprak\", which does not exist"),
    ] {
        let error = format!("{:#}", Config::parse(&format!("fault_rules: [{{name: a, {rule}}}]")).unwrap_err());
        assert!(error.contains(complaint), "{rule} gave {error:?}");
    }
}

#[test]
fn a_condition_is_matched_in_either_spelling() {
    for status in ["false", "'False'"] {
        let rule =
            format!("fault_rules: [{{name: a, condition: {{type: Gpu, status: {status}}}, fault: infrastructure}}]");
        let failed = |status| worker("Failed", exited(1)).with_condition("Gpu", status, "", "");
        Stage::new(&rule).show(failed("False")).ends(Failed, "Error", Infrastructure, "");
        Stage::new(&rule).show(failed("True")).ends(Failed, "Error", User, "");
    }
}

#[test]
fn a_container_that_the_user_did_not_write_is_not_their_fault() {
    let failed_init = |name: &str, code, labels| {
        let pod = pod("Failed", &[("init", exited(code)), ("main", waiting("PodInitializing"))]).labelled(labels);
        let pod = pod
            .set("/spec/initContainers/0/name", json!(name))
            .set("/status/initContainerStatuses/0/name", json!(name));
        cold(pod).is(Failed, "InitContainerFailed").task().fault()
    };
    assert_eq!(failed_init("init", 1, json!({"workflows.argoproj.io/workflow": "w"})), Unknown);
    assert_eq!(failed_init("prepare", 1, json!({"tekton.dev/taskRun": "r"})), Unknown);
    assert_eq!(failed_init("vault-agent-init", 1, json!({})), Unknown);
    assert_eq!(failed_init("prepare", 1, json!({})), User);
    assert_eq!(failed_init("prepare", 137, json!({})), Unknown);

    for (name, fault) in [("istio-proxy", Unknown), ("worker", User)] {
        let pod = given_up("CrashLoopBackOff", &format!("container {name} is waiting: back-off"));
        let proxy = json!([{"name": "istio-proxy", "restartPolicy": "Always"}]);
        Stage::new("").delete(pod.set("/spec/initContainers", proxy)).ends(Failed, "CrashLoopBackOff", fault, name);
    }
}
