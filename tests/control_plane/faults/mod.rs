//! The watch promises under faults. docs/testing.md says how to run it at full size.

mod injector;
mod replica;
mod subscriber;
mod workload;

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    fs,
    path::PathBuf,
    sync::OnceLock,
};

use parking_lot::Mutex;
use podherd::api::{TaskState, watch_task_states_response::Event};
use tokio::sync::watch;

use self::{
    injector::{Fault, FaultInjector},
    subscriber::{Subscriber, subscribers},
    workload::Workload,
};
use crate::support::{
    promises::breaches,
    record::{Entry, History, Record, ending_of},
    *,
};

const PODS_PER_FAULT: usize = 50;

/// What the workload, the fault injector and the subscribers share.
struct World {
    cluster: Cluster,
    record: Mutex<Record>,
    /// Each replica's latest process.
    servers: Mutex<Vec<Incarnation>>,
    /// The logs of the processes that have ended, by incarnation.
    logs: Mutex<BTreeMap<usize, String>>,
    /// Of the pods that were created, in order.
    recent_keys: Mutex<Vec<String>>,
    /// The highest that the workload has been told of.
    latest_version: Cell<u64>,
    /// Whether the subscribers that pause do so now.
    is_reading_paused: watch::Sender<bool>,
    last_pod: OnceLock<String>,
}

/// One podherd process, and its addresses.
#[derive(Clone, Default)]
struct Incarnation {
    number: usize,
    direct: String,
    proxied: String,
}

impl World {
    async fn new(replicas: usize) -> Self {
        Self {
            cluster: Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await,
            record: Mutex::new(Record { replicas, ..Record::default() }),
            servers: Mutex::new(vec![Incarnation::default(); replicas]),
            logs: Mutex::default(),
            recent_keys: Mutex::default(),
            latest_version: Cell::default(),
            is_reading_paused: watch::Sender::default(),
            last_pod: OnceLock::new(),
        }
    }

    fn has_verdict(&self, subscriber: usize, uid: &str) -> bool {
        self.record.lock().histories[subscriber].tasks().any(|(_, task)| task.uid == uid && task.state().is_terminal())
    }

    fn note_version(&self, version: u64) {
        self.latest_version.update(|latest| latest.max(version));
    }
}

/// A run that fails, even halfway, leaves its record and podherd's logs behind.
impl Drop for World {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(unique("fault-run"));
        fs::create_dir_all(&directory).unwrap();
        self.record.get_mut().save(&directory.join("record.json"));
        for (incarnation, log) in self.logs.get_mut() {
            fs::write(directory.join(format!("incarnation-{incarnation}.log")), log).unwrap();
        }
        eprintln!("the record and the logs are in {}", directory.display());
    }
}

#[tokio::test]
async fn the_promises_hold_for_one_replica_with_a_data_directory() {
    run(1, None, Fault::OF_ONE_REPLICA).await;
}

#[tokio::test]
async fn the_promises_hold_for_two_replicas_with_a_database() {
    run(2, Some(Postgres::start().await), Fault::OF_TWO_REPLICAS).await;
}

async fn run(replicas: usize, database: Option<Postgres>, kinds: &[Fault]) {
    let (seed, pods) = (number_from_env("PODHERD_FAULT_SEED", 1), number_from_env("PODHERD_FAULT_PODS", 200));
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let mut faults = Vec::from_iter(kinds.iter().copied().cycle().take(kinds.len().max(pods / PODS_PER_FAULT)));
    rng.shuffle(&mut faults);
    let world = &World::new(replicas).await;
    let (mut workload, mut injector) =
        (Workload::new(rng.fork(), pods), FaultInjector::new(world, database, rng.fork()).await);

    let mut subscribers = futures::future::join_all(subscribers(world, replicas).into_iter().map(Subscriber::run));
    let injection = async {
        let steps = workload.steps_left().div_ceil(3 * faults.len());
        injector.settle().await;
        for &fault in &faults {
            println!("{:.3} {fault:?}", jiff::Timestamp::now());
            world.is_reading_paused.send_replace(rng.bool());
            tokio::join!(workload.advance(world, steps), injector.begin(fault));
            workload.advance(world, steps).await;
            injector.note_progress(fault).await;
            tokio::join!(workload.advance(world, steps), injector.end(fault));
            injector.settle().await;
        }
        world.is_reading_paused.send_replace(false);
        world.last_pod.set(uid(&workload::marker(world).await).into()).unwrap();
    };
    tokio::select! {
        () = injection => {}
        _ = &mut subscribers => unreachable!("they wait for the last pod"),
        never = world.cluster.renew_leases() => never,
    }
    let have_caught_up = tokio::time::timeout(PATIENCE, subscribers).await.is_ok();
    injector.read_store().await;

    let record = world.record.lock();
    println!("seed {seed}: {} pods, {} faults\n{:#?}", record.lives.len(), faults.len(), tally(&record));
    let breaches = breaches(&record);
    assert!(breaches.is_empty() && have_caught_up, "caught up: {have_caught_up}; breaches: {breaches:#?}");
}

/// How the pods ended for the first witness, and what all subscribers went through.
fn tally(record: &Record) -> BTreeMap<String, usize> {
    let last_versions: HashMap<_, _> = record.histories[0].tasks().map(|(_, task)| (&task.uid, task)).collect();
    let endings = record.lives.iter().map(|(uid, life)| {
        let verdict = match last_versions.get(uid).map(|task| outcome(task)) {
            Some((state, reason)) if ending_of(state, reason) == life.ending => "the true verdict",
            Some((TaskState::Lost, _)) => "LOST",
            Some((state, _)) if state.is_terminal() => "another verdict",
            Some(_) => "no verdict",
            None => "never seen",
        };
        match record.gap_with_removal(life).or(record.gap_with_exit(life)) {
            Some(gap) => format!("pods in the gap of {}: {verdict}", gap.cause),
            None => format!("pods with history: {verdict}"),
        }
    });
    let entries = record.histories.iter().flat_map(|history| &history.entries).filter_map(|(_, entry)| match entry {
        Entry::Event(Event::Reset(reset)) => Some(format!("reset: {}", reset.reason)),
        Entry::Event(Event::Task(_)) => Some("task messages".into()),
        Entry::Event(Event::Synced(_)) => Some("synced".into()),
        Entry::Event(Event::Removed(_)) => Some("removed".into()),
        Entry::Event(Event::Missing(_)) => Some("missing".into()),
        Entry::Found(_) => Some("look-ups: found".into()),
        Entry::NotFound(_) => Some("look-ups: not found".into()),
        _ => None,
    });
    let mut counts = BTreeMap::new();
    endings
        .chain(entries)
        .chain(record.histories.iter().flat_map(steps_back))
        .for_each(|what| *counts.entry(what).or_default() += 1);
    counts
}

/// One line for each task that a replica showed in an earlier state than another had.
fn steps_back(history: &History) -> impl Iterator<Item = String> {
    let (mut states, mut left) = (HashMap::new(), HashMap::new());
    for (_, task) in history.tasks() {
        if let Some(before) = states.insert(&task.uid, task.state()).filter(|before| *before > task.state()) {
            left.insert(&task.uid, if before.is_terminal() { "a verdict" } else { "an unfinished state" });
        }
    }
    left.into_values().map(|what| format!("tasks that went back from {what} after a fail-over"))
}
