//! What the engine publishes, and when, with a store behind it.

use std::time::Duration;

use jiff::SignedDuration;
use podherd::{
    api::TaskState::{self, Killed, Lost, Running, Succeeded},
    engine::{Effect, Engine, Evidence, Sharing, StoredRow},
    model::{self, Listing, Update},
    work::Change,
};
use serde_json::{Value, json};

use crate::stage::*;

const SHARED: Sharing = Sharing::Shared { guess_wait: Duration::from_secs(5) };

fn empty(sharing: Sharing, config: &str) -> Stage {
    let mut stage = Stage::new(config);
    stage.engine.restore([], sharing, stage.now);
    stage
}

/// A stage that has seen the worker run, and has stored that.
fn stored(sharing: Sharing) -> Stage {
    let mut stage = empty(sharing, "");
    stage.show(worker("Running", running()));
    commit(&mut stage, Vec::new());
    stage.take_changes();
    stage
}

/// Writes the next batch, if there is one, to a store that has `winners` already. Returns its rows.
fn commit(stage: &mut Stage, winners: Vec<StoredRow>) -> Vec<StoredRow> {
    let Some(batch) = stage.engine.take_batch(stage.now) else { return Vec::new() };
    let effects = stage.engine.batch_stored(winners, stage.now);
    stage.carry_out(effects);
    batch
        .rows()
        .map(|(task, evidence)| (task.clone(), evidence.as_deref().cloned().unwrap_or(Evidence::empty(task.kind))))
        .collect()
}

fn adopt(stage: &mut Stage, rows: Vec<StoredRow>) {
    let effects = stage.engine.adopt(rows, stage.now);
    stage.carry_out(effects);
}

/// What a replica commits that saw the worker succeed and its pod go.
fn witnessed_success() -> Vec<StoredRow> {
    let mut witness = stored(SHARED);
    witness.show(worker("Succeeded", exited(0))).delete(worker("Succeeded", exited(0)));
    commit(&mut witness, Vec::new())
}

fn numbered(pod: Value, namespace: &str, number: usize) -> Value {
    pod.with(
        json!({"metadata": {"uid": format!("uid-{number}"), "name": format!("p{number}"), "namespace": namespace}}),
    )
}

fn published(stage: &mut Stage) -> Vec<(String, TaskState)> {
    let state = |change| match change {
        Change::Updated { snapshot, .. } => (snapshot.uid.to_string(), snapshot.state),
        other => panic!("{other:?}"),
    };
    stage.take_changes().into_iter().map(state).collect()
}

#[test]
fn a_verdict_and_its_tasks_later_changes_wait_for_the_store_and_nothing_else_does() {
    let mut stage = stored(Sharing::Private);
    let other = worker("Running", running()).with(json!({"metadata": {"uid": "uid-2", "name": "other"}}));
    stage.show(worker("Succeeded", exited(0))).delete(worker("Succeeded", exited(0))).show(other);
    assert_eq!(published(&mut stage), [("uid-2".into(), Running)]);

    commit(&mut stage, Vec::new());
    assert_eq!(published(&mut stage), [("uid-1".into(), Succeeded)]);
    assert!(stage.engine.take_batch(at(0)).is_none());
}

#[test]
fn a_verdict_that_comes_during_a_write_waits_for_the_next() {
    let mut stage = stored(Sharing::Private);
    stage.update::<model::Pod>(Update::Reached(model::Version("7".into())));
    stage.engine.take_batch(at(0)).unwrap();
    stage.show(worker("Succeeded", exited(0)));
    let effects = stage.engine.batch_stored(Vec::new(), at(0));
    assert_eq!(published(stage.carry_out(effects)), []);

    commit(&mut stage, Vec::new());
    assert_eq!(published(&mut stage), [("uid-1".into(), Succeeded)]);
}

#[test]
fn it_is_synced_once_every_namespace_is_listed_and_stored() {
    let mut engine = Engine::new("east", &["a".into(), "b".into()], rules(""), at(0));
    let list = |engine: &mut Engine, namespace| {
        engine.apply::<model::Pod>(Some(namespace), [Update::Listed(Listing::default())], at(0));
    };
    engine.restore([], Sharing::Private, at(0));
    list(&mut engine, "a");
    list(&mut engine, "b");
    assert!(!engine.health().is_synced());

    engine.take_batch(at(0)).unwrap();
    assert!(engine.batch_stored(Vec::new(), at(0)).iter().any(|effect| matches!(effect, Effect::Synced)));
    assert!(engine.health().is_live());
}

#[test]
fn a_replica_that_loses_the_race_shows_only_the_winners_verdict() {
    let mut loser = stored(SHARED);
    loser.delete(worker("Running", running())).is(Killed, "Deleted");
    let winners = witnessed_success();
    commit(&mut loser, winners.clone());

    assert_eq!(published(&mut loser), [("uid-1".into(), Succeeded)]);
    assert_eq!(loser.task(), winners[0].0.task());
}

#[test]
fn a_guess_waits_and_gives_way_to_a_witness() {
    let mut lost = stored(SHARED);
    lost.vanish().is(Lost, "PodNotFound");
    let mut doubtful = empty(SHARED, "");
    doubtful.show(worker("Succeeded", exited(0)).deleted(101, 30)).is(Killed, "Deleted");

    for mut stage in [lost, doubtful] {
        assert!(commit(stage.advance_to(4), Vec::new()).is_empty());
        adopt(&mut stage, witnessed_success());
        assert!(commit(stage.advance_to(60), Vec::new()).is_empty());
        assert_eq!(published(&mut stage), [("uid-1".into(), Succeeded)]);
    }
}

#[test]
fn a_guess_that_nobody_betters_is_committed_after_its_wait_which_an_outage_restarts() {
    let mut stage = stored(SHARED);
    stage.vanish().engine.store_failed("down".into(), at(1));
    assert!(commit(stage.advance_to(100), Vec::new()).is_empty());
    stage.engine.store_works(at(100));
    assert!(commit(stage.advance_to(104), Vec::new()).is_empty());

    commit(stage.advance_to(105), Vec::new());
    assert_eq!(published(&mut stage), [("uid-1".into(), Lost)]);
}

#[test]
fn a_guess_waits_as_long_whichever_way_the_clock_jumps() {
    for step in [-3600, 3600] {
        let mut stage = stored(SHARED);
        stage.vanish().engine.follow_clock(SignedDuration::from_secs(step));
        assert!(commit(stage.advance_to(step + 4), Vec::new()).is_empty());
        commit(stage.advance_to(step + 5), Vec::new());
        assert_eq!(published(&mut stage), [("uid-1".into(), Lost)]);
    }
}

#[test]
fn stored_times_that_lie_in_the_future_stretch_no_wait() {
    let config = "tasks: {retention: 60s, node_lost_after: 30s}";
    let mut ahead = empty(SHARED, config);
    ahead.advance_to(3600).show(node("True")).show(worker("Running", running())).delete(node("True"));
    let rows = commit(ahead.delete(numbered(worker("Succeeded", exited(0)), "batch", 2)), Vec::new());

    let mut restarted = Stage::new(config);
    restarted.engine.restore(rows.clone(), SHARED, at(0));
    restarted.show(worker("Running", running())).advance_to(30).is(Killed, "NodeLost");
    let mut other_replica = empty(SHARED, config);
    adopt(&mut other_replica, rows.into_iter().filter(|(task, _)| task.state.is_terminal()).collect());
    for mut stage in [restarted, other_replica] {
        assert!(stage.advance_to(59).engine.tracker().get("uid-2").is_some());
        assert!(stage.advance_to(60).engine.tracker().get("uid-2").is_none());
    }
}

#[test]
fn a_start_is_timed_by_the_corrected_clock() {
    let mut stage = Stage::new("");
    assert!(stage.advance_to(3610).show(worker("Pending", waiting("ImagePullBackOff"))).task().stuck);
    stage.engine.follow_clock(SignedDuration::from_hours(-1));
    assert!(!stage.advance_to(10).task().stuck);
    assert!(stage.advance_to(302).task().stuck);
}

#[test]
fn a_guess_whose_pod_is_gone_outlives_a_restart_during_its_wait() {
    let mut before = empty(SHARED, "");
    before.delete(worker("Succeeded", exited(0)).deleted(101, 30)).is(Killed, "Deleted");
    // The stored position passes the pod's deletion, so no restart replays that.
    before.update::<model::Pod>(Update::Reached(model::Version("7".into())));
    let rows = commit(&mut before, Vec::new());
    assert!(rows.iter().all(|(task, _)| !task.state.is_terminal()), "a witness must still be able to win");
    assert_eq!(published(&mut before), []);
    assert!(before.engine.take_batch(at(1)).is_none());

    let mut after = Engine::new("east", &[], rules(""), at(2));
    after.restore(rows, SHARED, at(0));
    after.apply::<model::Pod>(None, [Update::Listed(Listing::default())], at(2));
    assert_eq!(after.take_batch(at(6)).unwrap().rows().count(), 0, "it is still a guess");
    after.batch_stored(Vec::new(), at(6));
    let batch = after.take_batch(at(7)).expect("the guess should be proposed");
    let verdicts = Vec::from_iter(batch.rows().map(|(task, _)| task.verdict()));
    assert_eq!(verdicts, [before.engine.tracker().get("uid-1").unwrap().verdict()]);
}

#[test]
fn a_verdict_is_adopted_for_a_pod_never_seen_or_seen_late_and_never_over_one_that_was_shown() {
    let mut unaware = empty(SHARED, "");
    adopt(&mut unaware, witnessed_success());
    assert_eq!(published(&mut unaware), [("uid-1".into(), Succeeded)]);
    unaware.show(worker("Running", running())).delete(worker("Running", running())).is(Succeeded, "Completed");

    let mut shown = stored(SHARED);
    commit(shown.delete(worker("Running", running())), Vec::new());
    adopt(&mut shown, witnessed_success());
    assert_eq!(published(&mut shown), [("uid-1".into(), Killed)]);
}

#[test]
fn an_outage_of_the_store_outlasts_the_retention_but_not_the_bound_on_memory() {
    let mut stage = empty(SHARED, "tasks: {retention: 1s}");
    stage.engine.store_failed("down".into(), at(0));
    let large = worker("Succeeded", exited(0)).with(json!({"metadata": {"labels": {"a": "x".repeat(1 << 20)}}}));
    for number in 0..40 {
        stage.delete(numbered(large.clone(), "batch", number)).advance_to(2 * number as i64 + 2);
    }
    assert_eq!(stage.engine.unpublished(podherd::work::Kind::Task).count(), 31, "32 MiB");

    let effects = stage.engine.store_works(stage.now);
    assert!(matches!(effects[0], Effect::StoreRecovered { dropped_verdicts: 9 }), "{effects:?}");
    assert_eq!(commit(&mut stage, Vec::new()).len(), 31);
    let verdicts =
        stage.take_changes().into_iter().filter(|change| matches!(change, Change::Updated { ended: true, .. }));
    assert_eq!(verdicts.count(), 31);
}

#[test]
fn past_a_limit_of_retention_the_namespace_that_has_most_loses_its_oldest() {
    let padded = |bytes| worker("Succeeded", exited(0)).with(json!({"metadata": {"labels": {"a": "x".repeat(bytes)}}}));
    for (config, bytes) in [("tasks: {max_retained: 4}", 0), ("tasks: {max_retained_bytes: 25000}", 10_000)] {
        let mut stage = Stage::new(config);
        for number in 0..8 {
            let pod =
                if number < 2 { numbered(padded(0), "quiet", number) } else { numbered(padded(bytes), "loud", number) };
            stage.delete(pod).advance_to(number as i64 + 1);
        }
        let mut kept = Vec::from_iter(stage.engine.tracker().tasks().map(|task| task.name.as_str()));
        kept.sort_unstable();
        assert_eq!(kept, ["p0", "p1", "p6", "p7"], "{config}");
    }
}

#[test]
fn a_running_task_follows_its_profile_and_its_cluster_through_a_rename() {
    let profile = |name| format!("profiles: [{{name: {name}, selectors: [team=ads], main_containers: [worker]}}]");
    let beside_helper = |state| {
        pod("Running", &[("worker", state), ("shipper", running())])
            .with(json!({"metadata": {"labels": {"team": "ads"}}}))
    };
    let mut before = empty(Sharing::Private, &profile("old"));
    let rows = commit(before.show(beside_helper(running())), Vec::new());

    let mut after = Engine::new("west", &[], rules(&profile("new")), at(0));
    after.restore(rows, Sharing::Private, at(0));
    after.apply::<model::Pod>(None, [Update::Applied(before.decode(&beside_helper(exited(0))))], at(200));

    let task = after.tracker().get("uid-1").unwrap().task();
    assert_eq!((task.state(), &*task.profile, &*task.cluster), (Succeeded, "new", "west"));
}

#[test]
fn a_task_whose_pod_is_gone_follows_its_profile_through_a_rename() {
    let profile = |name| format!("profiles: [{{name: {name}, selectors: [team=ads]}}]");
    let labelled = |pod: Value| pod.with(json!({"metadata": {"labels": {"team": "ads"}}}));
    let profile_of = |engine: &Engine| engine.tracker().get("uid-1").unwrap().task().profile;
    let renamed = || Engine::new("default", &[], rules(&profile("new")), at(0));
    let mut before = empty(Sharing::Private, &profile("old"));
    let unfinished = commit(before.show(labelled(pod("Running", &[("worker", running())]))), Vec::new());
    let ended = commit(before.delete(labelled(pod("Succeeded", &[("worker", exited(0))]))), Vec::new());

    let mut restarted = renamed();
    restarted.restore(ended.clone(), Sharing::Private, at(0));
    assert_eq!(profile_of(&restarted), "new");

    let mut other_replica = renamed();
    other_replica.restore([], SHARED, at(0));
    other_replica.adopt(ended, at(200));
    assert_eq!(profile_of(&other_replica), "new");

    let mut missed_the_ending = renamed();
    missed_the_ending.restore(unfinished, Sharing::Private, at(0));
    missed_the_ending.apply::<model::Pod>(None, [Update::Listed(Listing::default())], at(200));
    assert_eq!(profile_of(&missed_the_ending), "new");
}
