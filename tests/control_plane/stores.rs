//! What every `Store` has to do, and then what one that replicas share has to. searches.rs compares their searches at length.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use podherd::{
    api::{self, Job, Task, TaskState, Transition},
    engine::{Batch, Evidence, Row},
    model::Version,
    search::{Claim, Coverage, Criteria, Dimension, Facts, Order, Page, SpanKey, Tally},
    store::{self, *},
    work::{Kind, Retention, Snapshot},
};
use serde_json::json;
use tempfile::TempDir;

use crate::support::Postgres;

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const TAIL_LIMITS: TailLimits = TailLimits { age: Duration::from_secs(1000), max_bytes: 50_000 };

/// Runs each check on a new store of each kind.
macro_rules! for_each_store {
    ($($check:ident),* $(,)?) => {
        mod data_directory {
            $(#[tokio::test]
            async fn $check() {
                let directory = super::TempDir::new().unwrap();
                super::$check(super::Install::in_directory(&directory)).await;
            })*
        }
        mod postgres {
            $(#[tokio::test]
            async fn $check() {
                let database = super::Postgres::start().await;
                super::$check(super::Install::in_database(&database)).await;
            })*
        }
    };
}

for_each_store!(
    a_restart_finds_tasks_jobs_and_positions,
    a_restart_leaves_each_namespace_its_share,
    pruning_takes_what_is_too_old_and_then_what_is_over_a_share,
    other_namespaces_stay_stored_and_unserved,
    a_search_covers_the_retained_tasks_and_the_history_once,
    counts_follow_the_history_before_and_after_each_pruning,
    tails_keep_to_their_limits,
    spans_only_grow_and_never_reach_into_the_future,
    every_verdict_that_is_given_up_leaves_a_gap,
    many_spans_are_folded_into_wider_gaps,
    jobs_have_a_history_of_their_own,
    the_newest_namesake_is_found_in_each_namespace,
);

/// One podherd's configuration.
#[derive(Clone)]
struct Install {
    settings: StoreSettings,
    scope: Scope,
}

impl Install {
    fn in_directory(directory: &TempDir) -> Self {
        Self::at(Place::Directory(DataPath { path: directory.path().join("east.redb"), in_use: Vec::new() }))
    }

    fn in_database(database: &Postgres) -> Self {
        let url = UrlSource::Given(database.url().try_into().unwrap());
        Self::at(Place::Database { url, guess_wait: Duration::ZERO, import: None })
    }

    fn at(place: Place) -> Self {
        let retention = Retention { age: HOUR, max_count: 1000, max_bytes: 1 << 20 };
        let settings = StoreSettings { place, retention, history: HistoryLimits { age: 10 * DAY, max_bytes: 1 << 20 } };
        Self { settings, scope: Scope { cluster: "east".into(), identity: None, namespaces: Vec::new() } }
    }

    fn watching(&self, namespace: &str) -> Self {
        Self { scope: Scope { namespaces: vec![namespace.into()], ..self.scope.clone() }, ..self.clone() }
    }

    async fn open(&self) -> Arc<dyn Store> {
        store::open(&self.settings, &self.scope, Timestamp::now()).await.unwrap().0
    }

    async fn contents(&self) -> Contents {
        store::open(&self.settings, &self.scope, Timestamp::now()).await.unwrap().1
    }

    async fn loaded_uids(&self) -> Vec<String> {
        let mut uids = Vec::from_iter(self.contents().await.tasks.iter().map(|(task, _)| task.uid.to_string()));
        uids.sort();
        uids
    }
}

/// A task that failed, and whose pod went, this long ago. Its namespace is its UID up to the dash.
fn ended(uid: &str, ago: Duration) -> Row {
    let time = Timestamp::from_second((Timestamp::now() - ago).as_second()).unwrap();
    let state = TaskState::Failed.into();
    let task = Task {
        uid: uid.into(),
        namespace: uid.split('-').next().unwrap().into(),
        state,
        history: vec![Transition { state, time: Some(api::timestamp(time)), ..Default::default() }],
        pod_deleted: true,
        workload: "nightly".into(),
        ..Task::default()
    };
    let evidence = serde_json::from_value(json!({"decided_at": time, "gone_at": time})).unwrap();
    (Arc::new(Snapshot::from_task(task)), Some(Box::new(Evidence::Task(evidence))))
}

fn changed((task, evidence): Row, change: impl FnOnce(&mut Task)) -> Row {
    let mut task = task.task();
    change(&mut task);
    (Arc::new(Snapshot::from_task(task)), evidence)
}

/// As `ended`, for a run of the CronJob `nightly`.
fn ended_job(uid: &str, ago: Duration) -> Row {
    let (task, evidence) = ended(uid, ago);
    let Task { uid, namespace, state, history, .. } = task.task();
    let job = Job {
        name: uid.clone(),
        uid,
        namespace,
        state,
        history,
        cron_job: "nightly".into(),
        workload: "nightly".into(),
        condition_reason: "BackoffLimitExceeded".into(),
        job_deleted: true,
        ..Job::default()
    };
    let evidence = Evidence::from_json(Kind::Job, &serde_json::to_vec(&evidence).unwrap()).unwrap();
    (Arc::new(Snapshot::from_job(job)), Some(Box::new(evidence)))
}

fn watched(start: i64) -> SpanKey {
    SpanKey { kind: Kind::Task, claim: Claim::Watched, namespace: "".into(), start }
}

fn spans(spans: impl IntoIterator<Item = (SpanKey, i64)>) -> Batch {
    Batch { coverage: spans.into_iter().collect(), ..Batch::default() }
}

fn uids(found: Vec<Arc<Snapshot>>) -> Vec<String> {
    let mut uids = Vec::from_iter(found.iter().map(|it| it.uid.to_string()));
    uids.sort();
    uids
}

fn retained(rows: impl IntoIterator<Item = Row>) -> Batch {
    Batch { changed: rows.into_iter().map(|row| (row.0.uid.clone(), Some(row))).collect(), ..Batch::default() }
}

fn expired(rows: impl IntoIterator<Item = Row>) -> Batch {
    Batch { expired: rows.into_iter().collect(), ..Batch::default() }
}

async fn write(store: &Arc<dyn Store>, batch: Batch) {
    assert!(store.write(batch.into()).await.unwrap().is_empty());
}

fn search_of_all(in_memory: &[Row]) -> Search {
    Search {
        criteria: Criteria { ended: Some(0..i64::MAX), ..Criteria::default() },
        in_memory: in_memory.iter().map(|(task, _)| task.clone()).collect(),
        abandoned: Default::default(),
    }
}

/// The UIDs that a search finds, oldest first.
async fn found(store: &Arc<dyn Store>, in_memory: &[Row]) -> Vec<String> {
    let page = Page { order: Order::OldestFirst, after: None, limit: 100, max_bytes: 1 << 20 };
    store.page(search_of_all(in_memory), page).await.unwrap().iter().map(|task| task.uid.to_string()).collect()
}

fn tail() -> LogTail {
    LogTail { container: "worker".into(), data: b"\0\xff\n".repeat(300), note: "cut".into() }
}

async fn a_restart_finds_tasks_jobs_and_positions(install: Install) {
    let running = Task { uid: "a-running".into(), state: TaskState::Running.into(), ..Task::default() };
    let job = Job { uid: "a-job".into(), ..Job::default() };
    let rows = [
        ended("a-failed", Duration::ZERO),
        (Arc::new(Snapshot::from_job(job)), None),
        (Arc::new(Snapshot::from_task(running)), None),
    ];
    let at = |version: &str| [(String::new(), Version(version.into()))].into();
    write(&install.open().await, Batch { positions: at("7"), job_positions: at("5"), ..retained(rows.clone()) }).await;

    let mut contents = install.contents().await;

    contents.tasks.sort_by_key(|(task, _)| task.uid.clone());
    assert!(
        contents.tasks
            == rows.map(|(task, evidence)| (task.clone(), evidence.map_or(Evidence::empty(task.kind), |it| *it)))
    );
    assert_eq!((contents.positions, contents.job_positions), (at("7"), at("5")));
}

async fn a_restart_leaves_each_namespace_its_share(install: Install) {
    let busy = |number: u64| ended(&format!("busy-{number:02}"), Duration::from_secs(100 - number));
    write(&install.open().await, retained((0..30).map(busy).chain([ended("calm-00", HOUR / 2)]))).await;

    let size = busy(0).0.encoded_len();
    for (max_count, max_bytes) in [(10, usize::MAX), (usize::MAX, 10 * size)] {
        let mut install = install.clone();
        install.settings.retention = Retention { age: HOUR, max_count, max_bytes };
        let loaded = install.loaded_uids().await;
        let newest = (21..30).map(|number| format!("busy-{number}"));
        assert!(loaded.ends_with(&Vec::from_iter(newest.chain(["calm-00".into()]))), "{loaded:?}");
    }
}

async fn pruning_takes_what_is_too_old_and_then_what_is_over_a_share(mut install: Install) {
    install.settings.history.max_bytes = 3 * ended("busy-1", DAY).0.encoded_len() as u64;
    let store = install.open().await;
    let ages = [("calm-0", 11), ("calm-1", 9), ("busy-1", 4), ("busy-2", 3), ("busy-3", 2), ("busy-4", 1)];
    write(&store, expired(ages.map(|(uid, days)| ended(uid, days * DAY)))).await;

    store.prune(Timestamp::now()).await.unwrap();

    assert_eq!(found(&store, &[]).await, ["calm-1", "busy-3", "busy-4"]);
    assert!(store.find_in_history(Kind::Task, "calm-0").await.unwrap().is_none());
    assert!(store.find_in_history(Kind::Task, "calm-1").await.unwrap().is_some());
}

async fn other_namespaces_stay_stored_and_unserved(install: Install) {
    write(&install.open().await, retained(["a-1", "b-1"].map(|uid| ended(uid, HOUR / 2)))).await;

    assert_eq!(install.watching("a").loaded_uids().await, ["a-1"]);
    install.watching("a").open().await.prune(Timestamp::now()).await.unwrap();
    assert_eq!(install.loaded_uids().await, ["a-1", "b-1"]);
}

async fn a_search_covers_the_retained_tasks_and_the_history_once(install: Install) {
    let store = install.open().await;
    let in_memory = [ended("a-leaving", HOUR), ended("b-new", Duration::ZERO)];
    write(&store, retained(in_memory.clone())).await;
    write(&store, expired([ended("a-old", DAY), in_memory[0].clone()])).await;

    assert_eq!(found(&store, &in_memory).await, ["a-old", "a-leaving", "b-new"]);
    let summary = store.summarize(search_of_all(&in_memory), vec![Dimension::Namespace]).await.unwrap().unwrap();
    let groups = Vec::from_iter(summary.groups.iter().map(|(values, counts)| (values[0].as_str(), counts.tasks)));
    assert_eq!(groups, [("a", 2), ("b", 1)]);
}

async fn spans_only_grow_and_never_reach_into_the_future(install: Install) {
    let store = install.open().await;
    let next_month = (Timestamp::now() + 30 * DAY).as_millisecond();
    write(&store, spans([(watched(1), 20), (watched(30), next_month), (watched(next_month), next_month)])).await;
    write(&store, spans([(watched(1), 10)])).await;
    drop(store);

    let stored = install.open().await.coverage().await.unwrap();

    let [(_, 20), (_, end)] = Vec::from_iter(stored.iter())[..] else { panic!("{stored:?}") };
    assert!(end <= Timestamp::now().as_millisecond() && end > (Timestamp::now() - HOUR).as_millisecond());
}

async fn every_verdict_that_is_given_up_leaves_a_gap(mut install: Install) {
    let rows = [ended("a-1", 12 * DAY), ended("a-2", 11 * DAY), ended_job("b-1", 13 * DAY), ended("c-1", DAY)];
    let loss_of =
        |(lost, _): &Row| (SpanKey::of_loss(lost.kind, Claim::Dropped, &lost.namespace), Facts::of(lost).time);
    let mut losses = Coverage::from_iter(rows[1..3].iter().map(loss_of));
    write(&install.open().await, expired(rows.clone())).await;
    let after_pruning = async |install: &Install| {
        install.open().await.prune(Timestamp::now()).await.unwrap();
        install.open().await.coverage().await.unwrap()
    };
    assert_eq!(after_pruning(&install).await, losses);

    install.settings.history.max_bytes = 0;
    losses.extend([loss_of(&rows[3])]);
    assert_eq!(after_pruning(&install).await, losses);

    let mut without_history = install.clone();
    without_history.settings.history.age = Duration::ZERO;
    let unkept = ended("d-1", DAY);
    losses.extend([loss_of(&unkept)]);
    write(&without_history.open().await, expired([unkept])).await;
    assert_eq!(after_pruning(&install).await, losses);
}

async fn many_spans_are_folded_into_wider_gaps(install: Install) {
    let store = install.open().await;
    let loss = |namespace: &str| SpanKey::of_loss(Kind::Task, Claim::Dropped, namespace);
    write(&store, spans((1..=1200).flat_map(|time| [(watched(time), time), (loss(&format!("n{time}")), time)]))).await;
    store.prune(Timestamp::now()).await.unwrap();

    let newest = (201..=1200).flat_map(|time| [(watched(time), time), (loss(&format!("n{time}")), time)]);
    assert!(store.coverage().await.unwrap() == newest.chain([(loss(""), 200)]).collect());
}

async fn jobs_have_a_history_of_their_own(install: Install) {
    let store = install.open().await;
    write(&store, expired([ended_job("a-job", DAY), ended("a-task", DAY)])).await;
    let of_jobs = async |cron_job: &str, reason: &str| {
        let mut search = search_of_all(&[]);
        search.criteria.kind = Kind::Job;
        search.criteria.cron_jobs.insert(cron_job.into());
        search.criteria.reasons.insert(reason.into());
        let page = Page { order: Order::NewestFirst, after: None, limit: 9, max_bytes: 1 << 20 };
        uids(store.page(search, page).await.unwrap())
    };

    assert_eq!(found(&store, &[]).await, ["a-task"]);
    assert_eq!(of_jobs("nightly", "BackoffLimitExceeded").await, ["a-job"]);
    assert!(of_jobs("hourly", "BackoffLimitExceeded").await.is_empty() && of_jobs("nightly", "Error").await.is_empty());
    assert!(store.find_in_history(Kind::Job, "a-job").await.unwrap().is_some());
    assert!(store.find_in_history(Kind::Task, "a-job").await.unwrap().is_none());
}

async fn the_newest_namesake_is_found_in_each_namespace(install: Install) {
    let store = install.open().await;
    // Too long for an index entry of PostgreSQL, also when it is compressed.
    let long_key = String::from_iter((0..3000_u64).map(|number| format!("{:x}", number * number * 7919 % 65_521)));
    let namesake = |uid: &str, created_days_ago: u32, ended_days_ago: u32| {
        changed(ended(uid, ended_days_ago * DAY), |task| {
            task.pod_name = "export".into();
            task.key = long_key.clone();
            let time = Some(api::timestamp(Timestamp::now() - created_days_ago * DAY));
            task.history.insert(0, Transition { time, ..Transition::default() });
        })
    };
    let other = changed(ended("c-other", DAY), |task| task.key = format!("{long_key}x"));
    write(&store, expired([namesake("a-new", 4, 3), namesake("a-ended-last", 5, 1), namesake("b-1", 5, 5), other]))
        .await;

    let by_name = Criteria { pod_names: ["export".into()].into(), ..Criteria::default() };
    let by_key = Criteria { keys: [long_key.as_str().into(), "absent".into()].into(), ..Criteria::default() };
    for criteria in [by_name, by_key] {
        assert_eq!(uids(store.newest_in_history(criteria.clone()).await.unwrap()), ["a-new", "b-1"]);
        let in_b = Criteria { namespaces: ["b".into()].into(), ..criteria };
        assert_eq!(uids(store.newest_in_history(in_b).await.unwrap()), ["b-1"]);
    }
}

#[tokio::test]
async fn an_import_brings_the_spans_and_lets_a_true_ending_beat_only_another_files_guess() {
    let database = Postgres::start().await;
    let lost = |uid| changed(ended(uid, DAY), |task| task.set_state(TaskState::Lost));
    write(&Install::in_database(&database).open().await, expired([lost("a-shown")])).await;
    let files =
        [[lost("a-1"), ended("a-2", DAY), lost("a-shown")], [ended("a-1", DAY), lost("a-2"), ended("a-shown", DAY)]];
    for (start, rows) in (1..).zip(files) {
        let directory = TempDir::new().unwrap();
        let file = Install::in_directory(&directory);
        let rows = rows.into_iter().chain([ended_job("a-job", DAY)]);
        write(
            &file.open().await,
            Batch {
                positions: [(String::new(), Version(start.to_string().into()))].into(),
                expired: rows.collect(),
                ..spans([(watched(start), 9)])
            },
        )
        .await;
        let mut install = Install::in_database(&database);
        if let (Place::Database { import, .. }, Place::Directory(path)) =
            (&mut install.settings.place, file.settings.place)
        {
            *import = Some(path);
        }
        install.open().await;
    }

    let store = Install::in_database(&database).open().await;
    for (uid, state) in [("a-1", TaskState::Failed), ("a-2", TaskState::Failed), ("a-shown", TaskState::Lost)] {
        assert_eq!(store.find_in_history(Kind::Task, uid).await.unwrap().unwrap().state, state, "{uid}");
    }
    assert!(store.find_in_history(Kind::Job, "a-job").await.unwrap().is_some());
    assert_eq!(store.coverage().await.unwrap(), [(watched(1), 9), (watched(2), 9)].into_iter().collect());
}

async fn tails_keep_to_their_limits(install: Install) {
    let store = install.open().await;
    check_tails(|limits| Tails::new(store.clone().tails(), limits)).await;
}

#[tokio::test]
async fn tails_in_memory_keep_to_their_limits() {
    let file = Arc::new(TailFile::in_memory());
    check_tails(|limits| Tails::new(file.clone(), limits)).await;
}

/// A namespace over its share loses its own oldest tails, and all go in time.
async fn check_tails(with_limits: impl Fn(TailLimits) -> Tails) {
    let tails = with_limits(TAIL_LIMITS);
    let start = Timestamp::now() - Duration::from_secs(500);
    let second = |second: usize| start + Duration::from_secs(second as u64);
    let tail = tail();
    assert_eq!(tails.get(&"quiet".into()).await.unwrap(), None);
    tails.put(&"quiet".into(), &"quiet".into(), tail.clone(), second(0)).await.unwrap();
    tails.put(&"quiet".into(), &"quiet".into(), LogTail::default(), second(0)).await.unwrap();
    let mut kept = Vec::new();
    for number in 0..200 {
        tails.put(&number.to_string().into(), &"loud".into(), tail.clone(), second(number)).await.unwrap();
    }
    for number in 0..200 {
        kept.extend(tails.get(&number.to_string().into()).await.unwrap().map(|_| number));
    }

    assert!(kept.len() > 30 && kept.len() * tail.data.len() < 50_000, "{kept:?}");
    assert_eq!(kept, Vec::from_iter(200 - kept.len()..200));
    assert_eq!(tails.get(&"quiet".into()).await.unwrap().as_ref(), Some(&tail));
    with_limits(TailLimits { age: Duration::from_secs(490), ..TAIL_LIMITS }).prune(Timestamp::now()).await.unwrap();
    assert!(tails.get(&"quiet".into()).await.unwrap().is_none() && tails.get(&"199".into()).await.unwrap().is_some());
}

#[tokio::test]
async fn a_replica_whose_clock_is_ahead_prunes_nothing_early() {
    let database = Postgres::start().await;
    let store = Install::in_database(&database).open().await;
    let tails = Tails::new(store.clone().tails(), TAIL_LIMITS);
    write(&store, retained([ended("a-1", Duration::ZERO)])).await;
    tails.put(&"a-1".into(), &"a".into(), tail(), Timestamp::now()).await.unwrap();

    store.prune(Timestamp::now() + 31 * DAY).await.unwrap();
    tails.prune(Timestamp::now() + 31 * DAY).await.unwrap();

    assert_eq!(found(&store, &[]).await, ["a-1"]);
    assert_eq!(tails.get(&"a-1".into()).await.unwrap(), Some(tail()));
}

#[tokio::test]
async fn only_the_old_rows_of_namespaces_that_nobody_watches_count_as_abandoned() {
    let database = Postgres::start().await;
    let install = Install::in_database(&database);
    let store = install.watching("mine").open().await;
    let tails = Tails::new(store.clone().tails(), TAIL_LIMITS);
    let ages = [("left-old", 100), ("theirs-old", 99), ("left-new", 80)];
    let positions = ["left", "theirs"].map(|namespace| (namespace.into(), Version("1".into()))).into();
    write(&store, Batch { positions, ..expired(ages.map(|(uid, days)| ended(uid, days * DAY))) }).await;
    for (uid, days) in ages {
        let namespace = uid.split('-').next().unwrap();
        tails.put(&uid.into(), &namespace.into(), tail(), Timestamp::now() - days * DAY).await.unwrap();
    }
    database.sql("UPDATE podherd_positions SET written_at = now() - interval '91 days' WHERE namespace = 'left'").await;

    store.prune(Timestamp::now()).await.unwrap();
    tails.prune(Timestamp::now()).await.unwrap();

    assert_eq!(found(&store, &[]).await, ["theirs-old", "left-new"]);
    assert_eq!(database.sql("SELECT uid FROM podherd_log_tails ORDER BY kept_ms").await, "theirs-old\nleft-new");
}

#[tokio::test]
async fn lost_commits_are_noticed_after_another_replica_has_taken_their_revisions() {
    let database = Postgres::start().await;
    let install = Install::in_database(&database);
    let ours = install.open().await;
    for uid in ["a-kept", "a-lost"] {
        write(&ours, retained([ended(uid, Duration::ZERO)])).await;
        assert!(!ours.read_news().await.unwrap().has_lost_commits);
    }

    database.sql("DELETE FROM podherd_tasks WHERE revision > 1; UPDATE podherd_clusters SET revision = 1").await;
    let theirs = install.open().await;
    for uid in ["b-1", "b-2"] {
        write(&theirs, retained([ended(uid, Duration::ZERO)])).await;
    }

    let news = ours.read_news().await.unwrap();
    assert!(news.has_lost_commits);
    assert_eq!(Vec::from_iter(news.tasks.iter().map(|(task, _)| &*task.uid)), ["b-1", "b-2"]);
    assert!(!ours.read_news().await.unwrap().has_lost_commits);
}

/// Both stores count from a compacted copy of the history, which pruning brings up to date.
async fn counts_follow_the_history_before_and_after_each_pruning(mut install: Install) {
    install.settings.history.max_bytes = 1 << 30;
    let store = install.open().await;
    let mut random = fastrand::Rng::with_seed(1);
    let mut rows = BTreeMap::new();
    // The first round fills several sections of a history file. Later ones add, replace and outlive some of it.
    for (count, oldest) in [(2500, 2 * DAY), (100, 12 * DAY), (20, DAY)] {
        let mut written = BTreeMap::new();
        for _ in 0..count {
            let uid = format!("{}-{}", random.choice(["a", "b"]).unwrap(), random.u32(..10_000));
            let ago = 2 * HOUR + oldest.mul_f64(random.f64());
            let row = rows.get(&uid).cloned().unwrap_or_else(|| ended(&uid, ago));
            // This is no part of the verdict, so a later version can change it.
            let row = changed(row, |task| {
                task.profile = random.choice(["spark", "job"]).unwrap().into();
                task.labels = [("team".into(), task.profile.clone())].into();
            });
            written.insert(uid, row);
        }
        write(&store, expired(written.values().cloned())).await;
        rows.extend(written);
        check_counts(&store, rows.values(), &mut random).await;

        let now = Timestamp::now();
        store.prune(now).await.unwrap();
        rows.retain(|_, (task, _)| Facts::of(task).time >= (now - 10 * DAY).as_millisecond());
        check_counts(&store, rows.values(), &mut random).await;
    }
}

async fn check_counts(store: &Arc<dyn Store>, rows: impl Iterator<Item = &Row>, random: &mut fastrand::Rng) {
    let tasks = Vec::from_iter(rows.map(|(task, _)| Facts::of(task)));
    let mut time = || random.choice(&tasks).unwrap().time;
    let [first, second, third] = [time(), time(), time()];
    for ended in [i64::MIN..i64::MAX, first.min(second)..first.max(second), third..third + 1] {
        for dimensions in [vec![Dimension::Namespace, Dimension::Profile], vec![Dimension::Label("team".into())]] {
            let mut expected = Tally::new(dimensions.clone());
            tasks.iter().filter(|task| ended.contains(&task.time)).for_each(|task| expected.add(task));
            let expected = expected.finish().unwrap();
            // All of them failed, but a store keeps failures apart.
            for states in [BTreeSet::new(), [TaskState::Failed].into()] {
                let criteria = Criteria { states, ended: Some(ended.clone()), ..Criteria::default() };
                let search = Search { criteria: criteria.clone(), ..search_of_all(&[]) };
                assert_eq!(
                    store.summarize(search, dimensions.clone()).await.unwrap().unwrap(),
                    expected,
                    "{criteria:?}"
                );
            }
        }
    }
}
