//! The fault run's checkers pass a good record, and each catches its own breaches.

use podherd::api::{
    self, Heartbeat, Missing, Removed, Reset, Synced, Task,
    TaskState::{self, *},
    Transition,
    watch_task_states_response::Event,
};

use crate::{
    promises::*,
    record::{Entry, History, Life, Record},
    stage::at,
};

/// A version of the task `name`, which was seen in each of `states`.
fn task(name: &str, states: &[TaskState], second: i64) -> Entry {
    let time = Some(api::timestamp(at(second)));
    let history = states.iter().map(|state| Transition { state: (*state).into(), time, inferred: false }).collect();
    let state = *states.last().unwrap();
    let reason = if state == Succeeded { "Completed" } else { "" }.into();
    let (uid, pod_name) = (name.into(), name.into());
    Entry::Event(Event::Task(Task { uid, pod_name, state: state.into(), reason, history, ..Task::default() }))
}

fn called(incarnation: usize) -> Entry {
    Entry::Called { incarnation, expected_keys: vec!["ghost".into(), "a".into()] }
}

fn heartbeat(live: bool) -> Entry {
    Entry::Event(Event::Heartbeat(Heartbeat { live, stale_since: (!live).then(Default::default), interval: None }))
}

fn missing(key: &str) -> Entry {
    Entry::Event(Event::Missing(Missing { key: key.into() }))
}

/// The task `a` succeeds, and `b` vanishes in a gap. Each entry's second is its index.
fn good() -> Record {
    let synced = || Entry::Event(Event::Synced(Synced {}));
    let succeeded = || task("a", &[Scheduled, Running, Succeeded], 0);
    let entries = [
        /* 0 */ called(1),
        /* 1 */ task("a", &[Scheduled], 0),
        /* 2 */ synced(),
        /* 3 */ task("b", &[Running], 0),
        /* 4 */ called(1),
        /* 5 */ task("a", &[Scheduled, Running], 0),
        /* 6 */ synced(),
        /* 7 */ succeeded(),
        /* 8 */ heartbeat(false),
        /* 9 */ heartbeat(true),
        /* 10 */ called(2),
        /* 11 */ Entry::Event(Event::Reset(Reset::default())),
        /* 12 */ succeeded(),
        /* 13 */ task("b", &[Running, Lost], 10),
        /* 14 */ synced(),
        /* 15 */ missing("ghost"),
    ];
    let life = |name: &str, deletion| {
        let ending = (Succeeded, "Completed");
        (name.into(), Life { name: name.into(), created: at(0), ending, leaves_selector: false, deletion })
    };
    let entries = (0..).map(at).zip(entries).collect();
    Record {
        lives: [life("a", None), life("b", Some(at(8)..at(9)))].into(),
        outages: vec![at(8)..at(9)],
        gaps: vec![at(7)..at(10)],
        histories: vec![History { name: "sam", has_selector: true, is_prompt: true, entries }],
    }
}

/// The good record with some entries replaced. A live heartbeat stands in for one that is left out.
fn with(changes: impl IntoIterator<Item = (usize, Entry)>) -> Record {
    let mut record = good();
    changes.into_iter().for_each(|(index, entry)| record.histories[0].entries[index].1 = entry);
    record
}

fn without(indexes: &[usize]) -> Record {
    with(indexes.iter().map(|index| (*index, heartbeat(true))))
}

#[track_caller]
fn assert_breach(checker: Checker, record: Record, text: &str) {
    let breach = checker(&record).unwrap_err();
    assert!(breach.contains(text), "{breach:?} lacks {text:?}");
}

#[test]
fn each_passes_a_good_record_and_fails_an_empty_one() {
    let silent = Record { histories: vec![History::default()], ..good() };
    for (promise, checker) in PROMISES {
        assert_eq!(checker(&good()), Ok(()), "{promise}");
        assert!(checker(&Record::default()).is_err() && checker(&silent).is_err(), "{promise}");
    }
}

#[test]
fn complete_catches_a_short_snapshot_and_a_pod_never_shown() {
    assert_breach(complete, without(&[12]), "lacks a");
    assert_breach(complete, without(&[1, 5, 7, 12]), "never saw a");
    assert_breach(complete, without(&[2, 6, 14]), "never synced");
}

#[test]
fn ordered_catches_a_step_back_and_a_changed_verdict() {
    assert_breach(ordered, with([(12, task("a", &[Running], 0))]), "from Succeeded back to Running");
    assert_breach(ordered, with([(12, task("a", &[Running, Killed], 0))]), "two verdicts");
    assert_breach(ordered, with([(12, task("a", &[Scheduled, Running, Succeeded], 1))]), "two verdicts");
}

#[test]
fn closed_catches_an_ending_that_is_missed_wrong_or_passed_off_as_a_removal() {
    assert_breach(closed, without(&[13]), "never saw the end of [\"b\"]");
    assert_breach(closed, with([(7, task("a", &[Running, Failed], 0))]), "saw a end (Failed");
    let removed = Entry::Event(Event::Removed(Removed { uid: "b".into(), ..Removed::default() }));
    assert_breach(closed, with([(13, removed)]), "rid of b");
}

#[test]
fn resumable_catches_a_gap_a_repeat_and_a_token_that_outlives_a_restart() {
    assert_breach(resumable, without(&[5]), "missed a version of a");
    assert_breach(resumable, with([(3, task("b", &[Scheduled, Running], 0))]), "missed a version of b");
    assert_breach(resumable, with([(5, task("a", &[Scheduled], 0))]), "twice");
    assert_breach(resumable, without(&[11]), "across a restart");
}

#[test]
fn honest_catches_a_hidden_outage_and_a_loss_that_is_needless_or_early() {
    assert_breach(honest, without(&[8]), "not told of the outage");
    assert_breach(honest, Record { gaps: Vec::new(), ..good() }, "b was lost to sam");
    assert_breach(honest, with([(12, Entry::NotFound("a".into()))]), "a was lost to sam");
    assert_breach(honest, with([(13, task("b", &[Running, Lost], 8))]), "declared lost during");
}

#[test]
fn reconciling_catches_silence_and_a_false_report() {
    assert_breach(reconciling, without(&[15]), "never told");
    assert_breach(reconciling, with([(14, missing("a"))]), "a is missing");
    assert_breach(reconciling, with([(14, missing("ghost"))]), "twice");
}
