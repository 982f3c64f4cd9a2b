//! The recordings from a real kubelet: whole, and with pieces missing.

use std::{collections::BTreeMap, process::Command, sync::Arc};

use podherd::{
    api::{Task, TaskState},
    config,
    explain::{self, Item, Object},
    model::{State, Uid},
    task::Rules,
};
use serde_json::Value;

use crate::stage::{rules, trace_path};

/// Each recording's rows of `expected.tsv`, without the name and the description.
pub fn expected() -> BTreeMap<String, Vec<Vec<String>>> {
    let mut expected = BTreeMap::<_, Vec<_>>::new();
    for line in std::fs::read_to_string(trace_path("expected.tsv")).unwrap().lines().skip(1) {
        let cells: Vec<String> = line.split('\t').map(Into::into).collect();
        expected.entry(cells[0].clone()).or_default().push(cells[1..6].to_vec());
    }
    assert_eq!(expected.len(), 34);
    expected
}

fn items(name: &str, rules: &Rules) -> Vec<Item> {
    let text = std::fs::read_to_string(trace_path(&format!("{name}.jsonl"))).unwrap();
    explain::parse(&text, &config::decoder(rules)).unwrap()
}

fn tasks(rules: &Arc<Rules>, items: Vec<Item>) -> Vec<Task> {
    explain::explain(rules.clone(), items).tasks.into_iter().filter_map(|explained| explained.task).collect()
}

fn is_pod(item: &Item) -> bool {
    matches!(item.object, Object::Pod(_))
}

#[test]
fn every_recording_gives_its_expected_verdict() {
    for (name, rows) in expected() {
        let output = Command::new(env!("CARGO_BIN_EXE_podherd"))
            .args(["explain", "-o", "json"])
            .arg(trace_path(&format!("{name}.jsonl")))
            .output()
            .unwrap();
        let printed: Vec<Value> =
            str::from_utf8(&output.stdout).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(printed.len(), rows.len(), "{name}");
        for (task, row) in printed.iter().zip(&rows) {
            let text = |field: &str, prefix: &str| {
                task[field].as_str().unwrap_or_default().trim_start_matches(prefix).to_owned()
            };
            let exit_code = task["exitCode"].as_i64().map(|code| code.to_string()).unwrap_or_default();
            let actual = [
                text("state", "TASK_STATE_"),
                text("reason", ""),
                text("fault", "FAULT_"),
                exit_code,
                (task["started"] == true).to_string(),
            ];
            assert!(
                actual.iter().zip(row).all(|(actual, wanted)| wanted == "*" || wanted == actual),
                "{name}: {actual:?}, not {row:?}"
            );
        }
    }
}

/// Moves the times that the kubelet writes.
fn skewed(mut items: Vec<Item>, seconds: i64) -> Vec<Item> {
    let shift =
        |time: &mut Option<jiff::Timestamp>| *time = time.map(|time| time + jiff::SignedDuration::from_secs(seconds));
    for item in &mut items {
        match &mut item.object {
            Object::Pod(pod) => {
                shift(&mut pod.start_time);
                for container in &mut pod.containers {
                    match &mut container.state {
                        State::Running { since } => shift(since),
                        State::Terminated(exit) => [&mut exit.started, &mut exit.finished].into_iter().for_each(shift),
                        _ => {}
                    }
                }
            }
            Object::Event(event) => shift(&mut event.first_time),
            _ => {}
        }
    }
    items
}

/// A run that begins at the first version is a cold start.
#[test]
fn no_dropped_run_of_updates_gives_a_false_success() {
    let (rules, mut checked, mut needless_kills) = (rules(""), 0, Vec::new());
    for name in expected().keys() {
        let whole = items(name, &rules);
        let truth: BTreeMap<Uid, TaskState> =
            tasks(&rules, whole.clone()).iter().map(|task| (task.uid.as_str().into(), task.state())).collect();
        for skew in [-1, 0, 1] {
            let all = skewed(whole.clone(), skew);
            for (from, to) in (0..all.len()).flat_map(|from| (from..=all.len()).map(move |to| (from, to))) {
                let kept = all.iter().enumerate().filter(|(index, item)| !is_pod(item) || !(from..to).contains(index));
                for task in tasks(&rules, kept.map(|(_, item)| item.clone()).collect()) {
                    let truth = truth[&*task.uid];
                    assert!(
                        task.state() != TaskState::Succeeded || truth == TaskState::Succeeded,
                        "{name} without {from}..{to}, skew {skew}"
                    );
                    needless_kills.extend(
                        (task.state() == TaskState::Killed && truth != TaskState::Killed).then(|| (name.clone(), skew)),
                    );
                    checked += 1;
                }
            }
        }
    }
    assert!(checked > 3000, "only {checked} cases");
    // docs/verdicts.md says where a cold start errs towards KILLED. These are the recordings in which it does.
    needless_kills.dedup();
    let (airflow, sidecar) = ("airflow-istio-worker", "sidecar-outlives-then-deleted");
    let known = [(airflow, -1), (airflow, 0), (airflow, 1), (sidecar, 1)];
    assert_eq!(needless_kills, known.map(|(name, skew)| (name.to_owned(), skew)));
}

#[test]
fn no_single_version_with_its_events_gives_a_false_success() {
    let rules = rules("");
    for (name, _) in expected().iter().filter(|(_, rows)| rows.iter().all(|row| row[0] != "SUCCEEDED")) {
        let all = items(name, &rules);
        for (index, pod) in all.iter().enumerate().filter(|(_, item)| is_pod(item)) {
            let events = all[..index].iter().filter(|item| !is_pod(item));
            let listed = [pod].into_iter().chain(events).map(|item| Item { is_ordered: false, ..item.clone() });
            assert_ne!(
                tasks(&rules, listed.collect())[0].state(),
                TaskState::Succeeded,
                "{name} at line {}",
                index + 1
            );
        }
    }
}
