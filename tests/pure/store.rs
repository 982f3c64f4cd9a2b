//! The data file: what earlier releases wrote still opens, and damage is never believed.

use std::{collections::BTreeMap, fs, path::Path, process::Command, sync::Arc};

use podherd::{
    api::{
        Task,
        TaskState::{self, *},
    },
    engine::{Batch, Evidence, Sharing},
    model::{Listing, Pod, Update},
    store::{Contents, DataFile, HistoryFile},
    work::{Kind, Snapshot},
};
use serde_json::Value;
use tempfile::TempDir;

use crate::stage::Stage;

const CLUSTER: &str = "e439097f-7452-4510-a787-d6d4e8f51c99";

fn format_1() -> Vec<u8> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/format-1.redb.gz");
    Command::new("gzip").args(["-dc", path]).output().unwrap().stdout
}

fn open(path: &Path, bytes: &[u8]) -> Result<Contents, String> {
    fs::write(path, bytes).unwrap();
    DataFile::open(path, Some(CLUSTER)).map(|(_, contents)| contents).map_err(|error| error.to_string())
}

#[test]
fn a_file_of_format_1_opens_with_its_verdicts_and_its_evidence() {
    let directory = TempDir::new().unwrap();
    let contents = open(&directory.path().join("data"), &format_1()).unwrap();
    assert_eq!(Vec::from_iter(contents.positions.iter().map(|(scope, at)| (&**scope, &*at.0))), [("", "222")]);

    let by_name: BTreeMap<_, _> =
        contents.tasks.iter().map(|(task, evidence)| (&*task.name, (task.task(), evidence))).collect();
    let failed = &by_name["failed"].0;
    assert_eq!((failed.exit_code, failed.pod_deleted, failed.history.len()), (Some(3), true, 5));
    assert_eq!((&*failed.message, &*failed.labels["team"]), ("container worker exited with code 3", "ads"));
    // Evidence that is no longer understood would be dropped without an error.
    for (name, pointer, value) in [
        ("failed", "/decided_at", None),
        ("failed", "/gone_at", None),
        ("evicted", "/causes/0/origin", Some("deletion")),
        ("evicted", "/causes/0/began", None),
        ("half-failed", "/exits/0/container", Some("worker")),
        ("half-failed", "/exits/0/exit/finished", None),
        ("node-gone", "/node_gone_since", None),
    ] {
        let evidence = serde_json::to_value(by_name[name].1).unwrap();
        let found = evidence.pointer(pointer).and_then(Value::as_str);
        assert!(found.is_some() && (value.is_none() || found == value), "{name}{pointer} in {evidence}");
    }

    let mut stage = Stage::new("");
    stage.engine.restore(contents.tasks.clone(), Sharing::Private, stage.now);
    let tracker = stage.update::<Pod>(Update::Listed(Listing::default())).engine.tracker();
    let expected: [(&str, TaskState, TaskState, &str); 6] = [
        // The pod, its stored state, and its verdict if the pod is gone.
        ("succeeded", Succeeded, Succeeded, "Completed"),
        ("failed", Failed, Failed, "Error"),
        ("running", Running, Lost, "PodNotFound"),
        ("evicted", Terminating, Killed, "Evicted"),
        ("half-failed", Running, Failed, "Error"),
        ("node-gone", Running, Lost, "PodNotFound"),
    ];
    assert_eq!(by_name.len(), expected.len());
    for (name, stored, state, reason) in expected {
        let (before, _) = &by_name[name];
        let after = tracker.get(&before.uid).unwrap().task();
        assert_eq!((before.state(), after.state(), &*after.reason), (stored, state, reason), "{name}");
    }
}

#[test]
fn a_damaged_file_is_refused_untouched_unless_the_damage_is_harmless() {
    let directory = TempDir::new().unwrap();
    let (path, crashed) = (directory.path().join("data"), format_1());
    let intact = open(&path, &crashed).unwrap();
    let closed = fs::read(&path).unwrap();

    let mut rng = fastrand::Rng::with_seed(1);
    for file in [crashed, closed] {
        let used = Vec::from_iter((0..file.len()).filter(|at| file[*at] != 0));
        let mut refusals = 0;
        for round in 0..60 {
            let mut damaged = file.clone();
            match round % 6 {
                0 => damaged.truncate(*rng.choice(&used).unwrap()),
                // The header.
                1 | 2 => damaged[rng.usize(..320)] ^= 1 << rng.u8(..8),
                _ => damaged[*rng.choice(&used).unwrap()] ^= 1 << rng.u8(..8),
            }
            match open(&path, &damaged) {
                Ok(read) => assert!(read.tasks == intact.tasks && read.positions == intact.positions, "round {round}"),
                Err(error) => {
                    assert!(error.contains("it is damaged"), "round {round}: {error}");
                    assert!(fs::read(&path).unwrap() == damaged, "round {round} changed the file");
                    refusals += 1;
                }
            }
        }
        assert!(refusals > 10, "{refusals}");
    }
}

#[test]
fn a_file_whose_creation_was_cut_short_is_made_anew() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("east.redb.new"), "redb").unwrap();

    let (_store, contents) = DataFile::open(&directory.path().join("east.redb"), None).unwrap();

    assert!(contents.tasks.is_empty());
    assert_eq!(Vec::from_iter(directory.path().read_dir().unwrap().map(|it| it.unwrap().file_name())), ["east.redb"]);
}

/// A batch is appended to an empty table, and merged into any other.
#[test]
fn batches_read_back_whether_or_not_the_store_was_empty() {
    let directory = TempDir::new().unwrap();
    let (path, mut random) = (directory.path().join("data"), fastrand::Rng::with_seed(1));
    let mut expected = BTreeMap::new();
    // The first batch is larger than the store's cache, and the third empties the store.
    for (count, kept_of_ten) in [(3000, 9), (300, 5), (3000, 0), (10, 10)] {
        let mut batch = Batch::default();
        for number in 0..count {
            let uid = number.to_string();
            let labels = [("random".into(), "x".repeat(random.usize(..3000)))].into();
            let task = Task { uid: uid.clone(), labels, ..Task::default() };
            let gone_at = random.bool().then(|| jiff::Timestamp::from_second(number).unwrap());
            let evidence = gone_at.map(|gone_at| {
                Evidence::Task(serde_json::from_value(serde_json::json!({"gone_at": gone_at})).unwrap())
            });
            let row = (Arc::new(Snapshot::from_task(task.clone())), evidence.clone().map(Box::new));
            let is_kept = random.u8(..10) < kept_of_ten;
            batch.changed.insert(uid.as_str().into(), is_kept.then_some(row));
            match is_kept {
                true => expected.insert(uid, (task, evidence.unwrap_or(Evidence::empty(Kind::Task)))),
                false => expected.remove(&uid),
            };
        }
        DataFile::open(&path, None).unwrap().0.write(&batch).unwrap();

        let stored = DataFile::open(&path, None).unwrap().1.tasks;
        assert!(stored.into_iter().map(|(task, evidence)| (task.task(), evidence)).eq(expected.values().cloned()));
    }
}

#[test]
fn the_history_file_drops_what_is_too_old_and_then_what_is_over_a_namespaces_share() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("east.history");
    let second = |second| jiff::Timestamp::from_second(second).unwrap();
    let row = |number: i64| {
        let namespace = if number < 10 { "quiet" } else { "loud" }.into();
        let task = Task { uid: format!("{number:04}"), namespace, state: Failed.into(), ..Task::default() };
        let evidence = Box::new(Evidence::Task(
            serde_json::from_value(serde_json::json!({"decided_at": second(number)})).unwrap(),
        ));
        (Arc::new(Snapshot::from_task(task)), Some(evidence))
    };
    let rows = Vec::from_iter((0..2500).map(row));
    HistoryFile::open(&path).unwrap().add(&rows).unwrap();
    let history = HistoryFile::open(&path).unwrap();
    history.add(&rows[..20]).unwrap();

    let kept = Vec::from_iter((5..10).chain(2490..2500));
    let limit = kept.iter().map(|number| row(*number).0.encoded_len() as u64).sum();
    while history.prune_some(second(5), limit).unwrap() > 0 {}

    let left = history.page_after(podherd::work::Kind::Task, "").unwrap();
    assert_eq!(Vec::from_iter(left.iter().map(|(task, _)| task.uid.parse::<i64>().unwrap())), kept);
    assert_eq!(history.bytes().unwrap(), limit);
    let has = |uid| history.search().unwrap().get(podherd::work::Kind::Task, uid).unwrap().is_some();
    assert!(has("0007") && !has("0004"));
}
