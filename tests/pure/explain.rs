//! `podherd explain` on each thing that kubectl prints, and on what it should refuse.

use std::{
    io::Write,
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};

use crate::stage::*;

/// Standard output, or standard error if it failed.
fn explain(input: impl AsRef<[u8]>, args: &[&str]) -> Result<String, String> {
    let output = run(input, args);
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

fn run(input: impl AsRef<[u8]>, args: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_podherd"));
    let mut child = command
        .args(["explain", "-"])
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    child.wait_with_output().unwrap()
}

fn reason(input: impl AsRef<[u8]>) -> String {
    serde_json::from_str::<Value>(&explain(input, &["-o", "json"]).unwrap()).unwrap()["reason"].as_str().unwrap().into()
}

/// Block-style YAML.
fn yaml(value: &Value, indent: &str) -> String {
    let nested = |value| yaml(value, &format!("{indent}  "));
    match value {
        Value::Object(map) if !map.is_empty() => {
            map.iter().map(|(key, value)| format!("\n{indent}{}:{}", json!(key), nested(value))).collect()
        }
        Value::Array(items) if !items.is_empty() => {
            items.iter().map(|item| format!("\n{indent}-{}", nested(item))).collect()
        }
        scalar => format!(" {scalar}"),
    }
}

#[test]
fn every_form_of_a_recording_gives_the_same_verdict() {
    for (name, wanted) in [
        ("storage-evicted-exits-0", "StorageLimitExceeded"),
        ("force-deleted", "Deleted"),
        ("missing-volume", "FailedMount"),
    ] {
        let wrapped = trace(name);
        let bare: Vec<Value> = wrapped.iter().map(|line| line["object"].clone()).collect();
        let (pods, events): (Vec<&Value>, Vec<&Value>) = bare.iter().partition(|object| object["kind"] == "Pod");
        let list = json!({"kind": "List", "items": ([&pods[pods.len() - 1..], &events].concat())});
        let untyped = (*pods.last().unwrap()).clone().set("/kind", Value::Null);
        let typed_lists =
            [json!({"kind": "PodList", "items": [untyped]}), json!({"kind": "EventList", "items": events})];
        for documents in [&wrapped[..], &bare, &[list], &typed_lists] {
            let json: String = documents.iter().map(|document| format!("{document:#}\n")).collect();
            let yaml = documents.iter().map(|document| yaml(document, "")).collect::<Vec<_>>().join("\n---");
            let windows: Vec<u8> =
                format!("\u{feff}{}", yaml.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert_eq!(
                [reason(&json), reason(format!("\u{feff}{json}")), reason(yaml), reason(windows)],
                [wanted; 4],
                "{name}"
            );
        }
    }
}

#[test]
fn a_person_is_told_what_happened_and_why() {
    let text = explain(std::fs::read(trace_path("preempted-exits-0.jsonl")).unwrap(), &[]).unwrap();
    for part in [
        "batch/preempted-exits-0: KILLED (Preempted)",
        "higher priority",
        "a retry may well succeed",
        "phase says Succeeded",
        "TERMINATING",
    ] {
        assert!(text.contains(part), "{text} lacks {part:?}");
    }
}

#[test]
fn text_from_a_pod_can_not_steer_the_terminal_and_args_never_show() {
    let state = exited(1).with(json!({"terminated": {"message": "\u{1b}[2Jboom\u{202e}"}}));
    let pod = worker("Failed", state)
        .set("/spec/containers/0/args", json!(["hunter2"]))
        .set("/spec/containers/0/env", json!([{"name": "T", "value": "hunter2"}]));
    let text = explain(pod.to_string(), &[]).unwrap();
    assert!(text.contains(r"\u{1b}[2Jboom\u{202e}") && !text.contains("hunter2"), "{text}");
    assert!(!explain(pod.to_string(), &["-o", "json"]).unwrap().contains("hunter2"));
}

#[test]
fn bad_input_gets_one_line_that_names_the_cause() {
    let bad_code = worker("Failed", json!({"terminated": {"exitCode": "three"}}));
    let aliases: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    for (input, complaint) in [
        (b"".to_vec(), "the input has no pod"),
        (b"NAME   READY   STATUS\njob    0/1     Error\n".to_vec(), "not a Kubernetes object"),
        (format!("{}\n{{\"kind\": \"Pod\", ", worker("Running", running())).into_bytes(), "line 2"),
        (b"kind: Pod\nmetadata: {name: cut}\n".to_vec(), "has no spec.containers"),
        (bad_code.to_string().into_bytes(), "\"job\" is not valid among pods: invalid type: string \"three\""),
        (b"kind: Pod\n\xff\xfe".to_vec(), "line 2 is not valid UTF-8"),
        (b"Name:         job\nNamespace:    batch\nStatus:       Failed\n".to_vec(), "`kubectl describe`"),
        (b"[2026-01-02 03:04:05] ERROR - Pod job returned a failure".to_vec(), "pass what `kubectl get"),
        (b"2026-01-02 03:04:05 ERROR pod: job: failed".to_vec(), "pass what `kubectl get"),
        (b"{'api_version': 'v1', 'kind': 'Pod'}".to_vec(), "json.dumps"),
        (b"metadata: {name: job}".to_vec(), "it has no `kind`"),
        ("[".repeat(100_000).into_bytes(), "recursion limit"),
        (format!("a: {}", "[".repeat(100_000)).into_bytes(), "not valid YAML"),
        (format!("a0: &a0 x\n{aliases}").into_bytes(), "not valid YAML"),
    ] {
        let error = explain(input, &[]).unwrap_err();
        assert!(error.contains(complaint) && error.lines().count() == 1, "{error:?} lacks {complaint:?}");
    }
}

#[test]
fn the_python_clients_spelling_reads_as_kubernetes_own_and_leaves_labels_alone() {
    fn snake_case(value: &Value) -> Value {
        let respell = |key: &str| -> String {
            key.replace("IP", "Ip")
                .chars()
                .flat_map(|c| c.is_uppercase().then_some('_').into_iter().chain(c.to_lowercase()))
                .collect()
        };
        match value {
            Value::Array(items) => items.iter().map(snake_case).collect(),
            Value::Object(fields) => {
                let is_opaque = |key: &str| ["labels", "annotations", "limits"].contains(&key);
                fields
                    .iter()
                    .map(|(key, it)| (respell(key), if is_opaque(key) { it.clone() } else { snake_case(it) }))
                    .collect()
            }
            scalar => scalar.clone(),
        }
    }
    for name in ["preempted-exits-0", "storage-evicted-exits-0", "airflow-istio-worker"] {
        let lines = Value::from(trace(name));
        assert!(snake_case(&lines).to_string().contains("container_statuses"));
        assert_eq!(
            explain(snake_case(&lines).to_string(), &["-o", "json"]),
            explain(lines.to_string(), &["-o", "json"])
        );
    }
}

#[test]
fn of_two_spellings_the_one_with_a_value_counts_and_two_values_are_refused() {
    let spelled = |exit: Value| worker("Failed", json!({"terminated": exit})).to_string();
    for exit in [json!({"exitCode": 3, "exit_code": null}), json!({"exitCode": null, "exit_code": 3})] {
        assert!(explain(spelled(exit), &[]).unwrap().contains("exit 3"));
    }
    let error = explain(spelled(json!({"exitCode": 0, "exit_code": 3})), &[]).unwrap_err();
    assert!(error.contains("duplicate field `exitCode`"), "{error}");
}

#[test]
fn whatever_is_skipped_is_named() {
    let pod = |name: &str| worker("Failed", exited(1)).with(json!({"metadata": {"name": name, "uid": name}}));
    let forged = event("Evicted", "The node was low on resource", 50)
        .with(json!({"metadata": {"namespace": "other"}, "involvedObject": {"uid": "fine"}}));
    let items = [
        pod("fine"),
        pod("misspelt").set("/kind", json!("Pdo")),
        pod("trimmed").set("/spec/restartPolicy", Value::Null),
        pod("renamed").set("/spec/containers/0/name", json!("other")),
        forged,
    ];
    let output = run(json!({"kind": "List", "items": items}).to_string(), &[]);
    let notes = String::from_utf8(output.stderr).unwrap();
    for note in [r#"item 2: Pdo "misspelt""#, "no valid spec.restartPolicy", r#"container "worker""#, "other/Evicted"] {
        assert!(notes.contains(note) && !notes.contains("Always"), "{notes} lacks {note:?}");
    }
    assert!(String::from_utf8(output.stdout).unwrap().starts_with("batch/fine: FAILED (Error)"));
}

#[test]
fn the_fault_rule_that_matched_is_named() {
    let text = explain(std::fs::read(trace_path("start-error.jsonl")).unwrap(), &[]).unwrap();
    assert!(text.lines().any(|line| line.contains("fault rule") && line.ends_with("bad-command")), "{text}");
}

#[test]
fn a_listed_pod_of_the_python_client_is_read_and_an_exit_without_a_code_is_not() {
    assert_eq!(reason(worker("Failed", exited(1)).set("/kind", Value::Null).to_string()), "Error");
    let misspelt = worker("Failed", json!({"terminated": {"exitcode": 1}}));
    assert!(explain(misspelt.to_string(), &[]).unwrap_err().contains("has no exitCode"));
}

#[test]
fn a_job_that_cannot_create_a_pod_is_explained_without_one() {
    let (began, refused) = ("2026-01-01T00:00:00Z", "2026-01-01T00:00:01Z");
    let job = json!({
        "apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"namespace": "t", "name": "nightly", "uid": "j", "creationTimestamp": began},
        "spec": {"parallelism": 1, "completions": 1}, "status": {"startTime": began},
    });
    let event = json!({
        "kind": "Event", "metadata": {"namespace": "t", "name": "e"}, "involvedObject": {"kind": "Job", "uid": "j"},
        "type": "Warning", "reason": "FailedCreate", "message": "exceeded quota", "lastTimestamp": refused,
    });
    let output = run(format!("{job}\n{event}"), &[]);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("FailedCreate") && text.contains("exceeded quota"), "{text}");
    assert_eq!(String::from_utf8(output.stderr).unwrap(), "");
}

#[test]
fn jobs_are_printed_in_place_of_tasks_when_asked_for_also_one_that_is_alone() {
    use crate::jobs::{having, job, try_of};

    let failed = having(&job(json!({})), "Failed", "BackoffLimitExceeded", 101);
    let pod = try_of(1, "Failed", exited(3));
    for (input, reason) in [(json!([failed, pod]), "Error"), (failed.clone(), "BackoffLimitExceeded")] {
        let printed: Value =
            serde_json::from_str(&explain(input.to_string(), &["--jobs", "-o", "json"]).unwrap()).unwrap();
        assert_eq!((&printed["name"], &printed["reason"]), (&json!("etl"), &json!(reason)));
        assert!(explain(input.to_string(), &["--jobs"]).unwrap().starts_with("batch/job/etl: FAILED"));
    }
    assert!(explain(failed.to_string(), &["-o", "json"]).unwrap_err().contains("add --jobs"));
    assert!(explain(pod.to_string(), &["--jobs"]).unwrap_err().contains("has no Job"));
}
