//! A Job succeeds only on successes that podherd saw, stored or can still see, and none of those is missed.

use std::{collections::BTreeMap, time::Duration};

use podherd::{
    api::{
        Fault::{self, Infrastructure, Unknown, User},
        TaskState::{Failed, Killed, Lost, Running, Succeeded},
    },
    engine::{Engine, Evidence, Sharing, StoredRow},
    explain,
    model::{self, Job, Listing, Pod, Uid, Update, Version},
    work::Kind,
};
use serde_json::{Value, json};

use crate::{jobs::*, stage::*};

const SHARED: Sharing = Sharing::Shared { guess_wait: Duration::from_secs(5) };
const SHORT_RETENTION: &str = "tasks: {retention: 3s}";

/// A store's rows, with their evidence passed through JSON.
#[derive(Clone, Default)]
struct Rows(BTreeMap<Uid, StoredRow>);

impl Rows {
    /// Writes the stage's next batch, and returns the verdicts in it.
    fn commit(&mut self, stage: &mut Stage) -> Vec<StoredRow> {
        let Some(batch) = stage.engine.take_batch(stage.now) else { return Vec::new() };
        let effects = stage.engine.batch_stored(Vec::new(), stage.now);
        stage.carry_out(effects).take_changes();
        let mut verdicts = Vec::new();
        for (snapshot, evidence) in batch.rows() {
            let json = evidence.as_ref().map_or("{}".into(), |evidence| serde_json::to_vec(evidence).unwrap());
            let row = (snapshot.clone(), Evidence::from_json(snapshot.kind, &json).unwrap());
            verdicts.extend(snapshot.state.is_terminal().then(|| row.clone()));
            self.0.insert(snapshot.uid.clone(), row);
        }
        verdicts
    }

    /// Starts a replica on the rows that `is_kept` passes. It has listed nothing yet.
    fn restart(&self, config: &str, sharing: Sharing, second: i64, is_kept: impl Fn(&str) -> bool) -> Stage {
        let mut stage = Stage::new(config);
        stage.now = at(second);
        stage.engine = Engine::new("east", &[], rules(config), stage.now);
        stage.engine.restore(self.0.values().filter(|row| is_kept(&row.0.uid)).cloned(), sharing, stage.now);
        stage.update::<model::Event>(Update::Listed(Listing::default()));
        stage
    }
}

impl Stage {
    /// Lists these Jobs and then these pods, and stores that.
    fn list(&mut self, jobs: &[Value], pods: &[Value]) -> &mut Self {
        let objects = jobs.iter().map(|job| self.decode::<Job>(job).into()).collect();
        self.update(Update::Listed(Listing { objects, ..Listing::default() }));
        let objects = pods.iter().map(|pod| self.decode::<Pod>(pod).into()).collect();
        self.update(Update::Listed(Listing { objects, ..Listing::default() }));
        Rows::default().commit(self);
        self
    }

    fn adopt(&mut self, rows: Vec<StoredRow>) -> &mut Self {
        let effects = self.engine.adopt(rows, self.now);
        self.carry_out(effects)
    }

    /// Sees a pod being evicted, exit 0 and go.
    fn witness_eviction(&mut self, number: i32) -> &mut Self {
        let evicted = try_of(number, "Running", running()).deleted(99, 30).disrupted("EvictionByEvictionAPI", "", 99);
        self.show(evicted).delete(evicted_with_exit_0(number))
    }

    fn pods_reach(&mut self, version: &str) -> &mut Self {
        self.update::<Pod>(Update::Reached(Version(version.into())))
    }

    #[track_caller]
    fn job_waits(&mut self) -> &mut Self {
        assert!(!self.job().state().is_terminal(), "{}", self.job().message);
        self
    }

    #[track_caller]
    fn job_succeeded(&mut self) -> &mut Self {
        self.job_is(Succeeded, "Completed", Fault::Unspecified)
    }

    #[track_caller]
    fn job_is_unverified(&mut self) -> &mut Self {
        let job = self.job_is(Lost, "Unverified", Unknown).job();
        assert_eq!((&*job.condition_reason, job.started, job.retryable), ("CompletionsReached", true, false));
        self
    }
}

/// A replica on an empty store that has seen the Job begin, at second 100.
fn replica(config: &str, sharing: Sharing, job: &Value) -> Stage {
    let mut stage = Rows::default().restart(config, sharing, 100, |_| true);
    stage.list(&[], &[]).show(job.clone());
    stage
}

fn success(number: i32) -> Value {
    try_of(number, "Succeeded", exited(0))
}

fn at_version(job: Value, version: &str) -> Value {
    job.with(json!({"metadata": {"resourceVersion": version}}))
}

#[test]
fn a_job_whose_pod_went_in_a_gap_is_no_success() {
    let job = job(json!({}));
    let mut rows = Rows::default();
    rows.commit(replica("", Sharing::Private, &job).show(try_of(1, "Running", running())));

    let mut stage = rows.restart("", Sharing::Private, 200, |_| true);
    stage.list(&[complete(&job, 1, 0)], &[]).is(Lost, "PodNotFound").job_is_unverified();
    assert!(!stage.job().predates_podherd);
}

#[test]
fn only_the_successes_that_were_seen_meet_completions_and_policies() {
    let indexed = |extra| json!({"completionMode": "Indexed", "completions": 3}).with(extra);
    let policy = |rule| indexed(json!({"successPolicy": {"rules": [rule]}}));
    for (spec, seen_indexes, expected) in [
        (json!({"completions": 0}), &[][..], Succeeded),
        (json!({"completions": null}), &[], Lost),
        (json!({"completions": null}), &[0], Succeeded),
        (json!({"completions": 3}), &[0, 1], Lost),
        (indexed(json!({})), &[0, 1, 1], Lost),
        (indexed(json!({})), &[0, 1, 2], Succeeded),
        (policy(json!({"succeededIndexes": "0"})), &[1, 2], Lost),
        (policy(json!({"succeededIndexes": "0"})), &[0], Succeeded),
        (policy(json!({"succeededCount": 2})), &[2], Lost),
    ] {
        let job = job(spec);
        let mut stage = replica("", Sharing::Private, &job);
        for (number, index) in (1..).zip(seen_indexes) {
            stage.delete(with_index(success(number), *index));
        }
        stage.show(complete(&job, 3, 0)).advance_to(110);
        assert_eq!(stage.job().state(), expected, "{}", job["spec"]);
    }
}

#[test]
fn a_verdict_waits_until_the_watch_on_pods_has_reached_the_jobs_version() {
    let job = job(json!({}));
    let ahead = |ended: Value| {
        let mut stage = replica("", Sharing::Private, &job);
        stage.pods_reach("10").show(at_version(ended, "20")).advance_to(120).job_waits();
        stage
    };
    ahead(complete(&job, 1, 0)).witness_eviction(1).job_is(Killed, "Evicted", Infrastructure);
    ahead(complete(&job, 1, 0)).delete(success(1)).job_succeeded();
    let failed = having(&job, "Failed", "BackoffLimitExceeded", 101).with(json!({"status": {"failed": 1}}));
    ahead(failed).show(try_of(1, "Failed", exited(3))).job_is(Failed, "Error", User);

    // A watch that moves is behind for as long as it takes. One that has run to its timeout has nothing to bring.
    let mut stage = ahead(complete(&job, 1, 0));
    stage.pods_reach("15").advance_to(140).pods_reach("19").advance_to(160).job_waits();
    stage.pods_reach("21").advance_to(161).job_is_unverified();
    ahead(complete(&job, 1, 0)).advance_to(125).job_is_unverified();
    ahead(complete(&job, 1, 0)).interrupt::<Pod>().advance_to(5000).job_waits();
    ahead(complete(&job, 1, 0)).show(try_of(1, "Running", running())).advance_to(400).job_waits();
}

#[test]
fn a_success_that_waits_for_the_watch_on_events_keeps_its_job_waiting() {
    let job = job(json!({}));
    let probed = success(1).set("/spec/containers", json!([{"name": "worker", "livenessProbe": {"exec": {}}}]));
    let mut stage = replica("", Sharing::Private, &job);
    stage.interrupt::<model::Event>().show(probed).show(complete(&job, 1, 0)).advance_to(1000).job_waits();
    stage.catch_up::<model::Event>().advance_to(1001).job_succeeded();
}

#[test]
fn a_blind_replica_takes_the_tasks_that_a_witness_commits_and_waits_out_an_outage_for_them() {
    let job = job(json!({}));
    let eviction = Rows::default().commit(replica("", SHARED, &job).witness_eviction(1));
    let success = Rows::default().commit(replica("", SHARED, &job).delete(success(1)));
    for (witnessed, expected) in [(eviction, Killed), (success, Succeeded)] {
        // The retention of the witness's task is over by the time that it is read.
        let mut blind = replica(SHORT_RETENTION, SHARED, &job);
        blind.show(complete(&job, 1, 0)).advance_to(102).advance_to(106).job_waits();
        blind.engine.store_failed("down".into(), at(106));
        blind.advance_to(200).job_waits().adopt(witnessed);
        assert_eq!(blind.job().state(), expected);
    }
}

#[test]
fn an_unverified_job_gives_way_to_a_witness_and_outlives_a_restart_with_a_time_to_live_of_0() {
    let job = job(json!({}));
    let mut rows = Rows::default();
    let mut blind = replica("", SHARED, &job);
    rows.commit(blind.delete(complete(&job, 1, 0)).advance_to(102));
    assert!(rows.commit(blind.advance_to(107).job_is_unverified()).is_empty(), "it is a guess");

    let mut restarted = rows.restart("", SHARED, 110, |_| true);
    restarted.list(&[], &[]).advance_to(111).advance_to(116).job_is_unverified();
    assert_eq!(rows.commit(restarted.advance_to(121)).len(), 1);

    let mut witness = replica("", SHARED, &job);
    witness.witness_eviction(1).delete(complete(&job, 1, 0));
    blind.adopt(Rows::default().commit(&mut witness)).job_is(Killed, "Evicted", Infrastructure);
}

#[test]
fn an_eviction_that_kubernetes_counted_as_a_failure_is_not_blamed_for_a_success_that_was_missed() {
    let job = job(json!({}));
    let mut stage = replica("", Sharing::Private, &job);
    stage.witness_eviction(1).show(complete(&job, 1, 1)).advance_to(110).job_is_unverified();
}

#[test]
fn a_failed_job_is_not_blamed_on_an_earlier_try_when_its_last_was_missed() {
    let job = job(json!({}));
    let failed = having(&job, "Failed", "BackoffLimitExceeded", 101).with(json!({"status": {"failed": 2}}));
    let mut stage = replica("", Sharing::Private, &job);
    stage.show(try_of(1, "Failed", ended(1, "Error", 50))).show(failed).advance_to(110);
    assert_eq!(stage.job_is(Failed, "BackoffLimitExceeded", Unknown).job().exit_code, None);
}

#[test]
fn a_replica_that_starts_midway_counts_what_expired_before_and_what_it_adopts_before_its_first_list() {
    let job = job(json!({"completions": 4}));
    let mut rows = Rows::default();
    let mut first = replica(SHORT_RETENTION, SHARED, &job);
    rows.commit(first.witness_eviction(9).delete(success(1)));

    let mut second = rows.restart(SHORT_RETENTION, SHARED, 106, |uid| uid == "job-1");
    second.adopt(rows.commit(first.advance_to(106).delete(success(2)))).list(std::slice::from_ref(&job), &[]);
    second.delete(success(3)).delete(success(4)).show(complete(&job, 4, 1)).job_succeeded();
}

#[test]
fn a_success_counts_once_although_a_lagging_watch_shows_it_after_its_retention() {
    let job = job(json!({"completions": 2}));
    let mut stage = replica(SHORT_RETENTION, SHARED, &job);
    stage.adopt(Rows::default().commit(replica("", SHARED, &job).delete(success(1)))).advance_to(110);
    stage.delete(success(1)).witness_eviction(2).show(complete(&job, 2, 0));
    stage.job_is(Killed, "Evicted", Infrastructure);
}

#[test]
fn a_stored_count_that_is_behind_the_stored_tasks_is_made_exact() {
    for (completions, expected) in [(600, Succeeded), (601, Lost)] {
        let job = job(json!({"completions": completions}));
        let mut rows = Rows::default();
        let mut stage = replica("", Sharing::Private, &job);
        let mut behind = Rows::default();
        for number in 1..=600 {
            stage.delete(try_of(number, "Succeeded", ended(0, "Completed", (number / 10).into())));
            if number == 550 {
                rows.commit(&mut stage);
                behind = rows.clone();
            }
        }
        rows.commit(&mut stage);
        rows.0.insert("job-1".into(), behind.0["job-1"].clone());

        let is_kept = |uid: &str| uid.strip_prefix("uid-").is_none_or(|number| number.parse::<i32>().unwrap() > 100);
        let mut restarted = rows.restart("", Sharing::Private, 200, is_kept);
        assert_eq!(restarted.list(&[complete(&job, completions, 0)], &[]).job().state(), expected);
    }
}

#[test]
fn a_job_that_ran_under_version_0_2_keeps_its_count() {
    for (completions, expected) in [(4, Succeeded), (5, Lost)] {
        let job = job(json!({"completions": completions}));
        let mut rows = Rows::default();
        rows.commit(replica("", Sharing::Private, &job).show(success(3)));
        let released = r#"{"job":{"ending":null,"failed_tries":[],"released":null,"successes":3,"succeeded_indexes":[],"is_gone":false}}"#;
        rows.0.get_mut("job-1").unwrap().1 = Evidence::from_json(Kind::Job, released.as_bytes()).unwrap();

        let mut upgraded = rows.restart("", Sharing::Private, 200, |_| true);
        upgraded.list(&[complete(&job, completions, 0)], &[success(3), success(4)]);
        assert_eq!(upgraded.job().state(), expected);
    }
}

#[test]
fn a_job_with_more_completions_than_podherd_retains_tasks_succeeds_and_stays_small() {
    const COMPLETIONS: i32 = 55_000;
    let job = job(json!({"completions": COMPLETIONS}));
    let mut stage = replica("", Sharing::Private, &job);
    let mut rows = Rows::default();
    let mut pod: Pod = stage.decode(&success(0));
    for number in 0..COMPLETIONS {
        pod.meta.uid = format!("uid-{number}").into();
        stage.update(Update::Deleted(pod.clone())).advance_to(100);
    }
    rows.commit(&mut stage);
    assert_eq!(stage.engine.tracker().tasks().count(), 50_000);
    assert!(serde_json::to_vec(&rows.0["job-1"].1).unwrap().len() < 10_000);

    let mut restarted = rows.restart("", Sharing::Private, 200, |uid| uid == "job-1");
    restarted.list(&[complete(&job, COMPLETIONS, 0)], &[]).job_succeeded();
}

#[test]
fn successes_that_expire_before_the_watch_shows_their_job_count() {
    let job = job(json!({"completions": 2}));
    let mut stage = Stage::new(SHORT_RETENTION);
    stage.update::<Job>(Update::Listed(Listing::default())).interrupt::<Job>();
    stage.advance_to(100).delete(success(1)).advance_to(1000).advance_to(2000).advance_to(3000).show(success(2));
    stage.show(complete(&job, 2, 0)).job_succeeded();
}

#[test]
fn pods_that_match_no_profile_are_judged_for_their_job() {
    let config = "profiles: [{name: job, selectors: [mine]}, {name: generic, selectors: [mine]}]";
    let job = job(json!({"completions": 2}));
    for (second, expected) in [(success(2), Succeeded), (evicted_with_exit_0(2), Killed)] {
        let mut stage = replica(config, Sharing::Private, &job);
        stage.show(try_of(1, "Running", running())).job_is(Running, "", Fault::Unspecified);
        stage.show(success(1)).delete(success(1).deleted(100, 0)).show(second).show(complete(&job, 2, 0));
        assert_eq!((stage.job().state(), stage.engine.tracker().tasks().count()), (expected, 0));
    }
}

#[test]
fn a_job_that_is_managed_elsewhere_follows_its_own_status() {
    let managed = job(json!({"managedBy": "kueue.x-k8s.io/multikueue"}));
    let mut stage = replica("", SHARED, &managed);
    assert!(!stage.advance_to(1000).job().stuck);
    stage.show(managed.clone().with(json!({"status": {"active": 1}}))).job_is(Running, "", Fault::Unspecified);
    stage.show(complete(&managed, 1, 0)).job_succeeded();

    let failed = having(&managed, "Failed", "BackoffLimitExceeded", 100).with(json!({"status": {"failed": 1}}));
    replica("", SHARED, &managed).show(failed).job_is(Failed, "BackoffLimitExceeded", Unknown);

    let built_in = job(json!({"managedBy": "kubernetes.io/job-controller"}));
    replica("", Sharing::Private, &built_in).show(complete(&built_in, 1, 0)).advance_to(110).job_is_unverified();
}

#[test]
fn a_job_predates_podherd_only_if_no_earlier_one_on_the_store_has_watched_its_namespace() {
    for (watched, predates) in [(&[][..], true), (&["other"], true), (&["batch"], false), (&[""], false)] {
        let mut stage = Rows::default().restart("", Sharing::Private, 1000, |_| true);
        stage.engine.resume_jobs(&watched.iter().map(|scope| (scope.to_string(), Version::default())).collect());
        stage.list(&[complete(&job(json!({})), 1, 0)], &[]).job_is_unverified();
        assert_eq!(stage.job().predates_podherd, predates, "{watched:?}");
    }
}

#[test]
fn explain_calls_a_job_a_success_only_with_its_pods() {
    let job = complete(&job(json!({})), 1, 0);
    for (objects, expected) in [(json!([job]), Lost), (json!([job, success(1)]), Succeeded)] {
        let items = explain::parse(&objects.to_string(), &Stage::new("").decoder).unwrap();
        assert_eq!(explain::explain(rules(""), items).jobs[0].state(), expected);
    }
}

#[test]
fn scattered_indexes_are_stored_small_and_still_count_after_a_restart() {
    const COMPLETIONS: i32 = 6000;
    let job = job(json!({"completions": COMPLETIONS, "completionMode": "Indexed"}));
    let succeed = |stage: &mut Stage, indexes: &mut dyn Iterator<Item = i32>| {
        let mut pod: Pod = stage.decode(&success(0));
        for index in indexes {
            pod.meta.uid = format!("uid-{index}").into();
            pod.meta.annotations =
                [("batch.kubernetes.io/job-completion-index", &*index.to_string())].into_iter().collect();
            stage.update(Update::Deleted(pod.clone())).advance_to(200);
        }
    };
    let mut stage = replica("", Sharing::Private, &job);
    succeed(&mut stage, &mut (0..COMPLETIONS).step_by(2));
    let mut rows = Rows::default();
    rows.commit(&mut stage);
    let stored = serde_json::to_vec(&rows.0["job-1"].1).unwrap().len();
    assert!(stored < 20_000, "{stored}");

    for (first_odd, expected) in [(1, Succeeded), (3, Lost)] {
        let mut restarted = rows.restart("", Sharing::Private, 200, |uid| uid == "job-1");
        succeed(restarted.list(std::slice::from_ref(&job), &[]), &mut (first_odd..COMPLETIONS).step_by(2));
        assert_eq!(restarted.show(complete(&job, COMPLETIONS, 0)).advance_to(900).job().state(), expected);
    }
}

#[test]
fn the_indexes_that_version_0_2_stored_still_count() {
    for (ranges, expected) in [("[[0,1],[3,3]]", Succeeded), ("[[0,1],[4,4]]", Lost)] {
        let job = job(json!({"completions": 4, "completionMode": "Indexed"}));
        let mut rows = Rows::default();
        rows.commit(&mut replica("", Sharing::Private, &job));
        let released = format!(r#"{{"job":{{"successes":3,"succeeded_indexes":{ranges}}}}}"#);
        rows.0.get_mut("job-1").unwrap().1 = Evidence::from_json(Kind::Job, released.as_bytes()).unwrap();

        let mut upgraded = rows.restart("", Sharing::Private, 200, |_| true);
        upgraded.list(&[complete(&job, 4, 0)], &[with_index(success(2), 2)]);
        assert_eq!(upgraded.job().state(), expected);
    }
}
