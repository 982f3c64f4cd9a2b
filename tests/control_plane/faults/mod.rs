//! The watch promises under faults. docs/testing.md says how to run it at full size.

mod saboteur;
mod subscriber;
mod workload;

use std::{
    collections::{BTreeMap, HashMap},
    sync::OnceLock,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use podherd::api::{TaskState, watch_task_states_response::Event};
use tokio::sync::watch;

use self::{
    saboteur::{Fault, Saboteur},
    subscriber::{SUBSCRIBERS, Subscriber},
    workload::Workload,
};
use crate::support::{
    promises::PROMISES,
    record::{Entry, Record},
    *,
};

const PODS_PER_FAULT: usize = 50;

/// What the workload, the saboteur and the subscribers share.
struct World {
    cluster: Cluster,
    record: Mutex<Record>,
    server: Mutex<Incarnation>,
    /// Of the pods that were created, in order.
    recent_keys: Mutex<Vec<String>>,
    /// Sleepy subscribers don't read meanwhile.
    is_night: watch::Sender<bool>,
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
    fn has_verdict(&self, subscriber: usize, uid: &str) -> bool {
        self.record.lock().histories[subscriber].tasks().any(|(_, task)| task.uid == uid && task.state().is_terminal())
    }
}

#[tokio::test]
async fn the_six_promises_hold_under_faults() {
    let (seed, pods) = (number_from_env("PODHERD_FAULT_SEED", 1), number_from_env("PODHERD_FAULT_PODS", 200));
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let mut faults = Vec::from_iter(Fault::ALL.into_iter().cycle().take(Fault::ALL.len().max(pods / PODS_PER_FAULT)));
    rng.shuffle(&mut faults);
    let (record, server, recent_keys, is_night, last_pod) = Default::default();
    let cluster = Cluster::own(&[("PODHERD_CONTROLLERS", "namespace")]).await;
    let world = &World { cluster, record, server, recent_keys, is_night, last_pod };
    let (mut workload, mut saboteur) = (Workload::new(rng.fork(), pods), Saboteur::new(world, rng.fork()).await);

    let subscribers = SUBSCRIBERS.map(|(name, habits)| Subscriber::new(world, name, habits).run());
    let mut subscribers = futures::future::join_all(subscribers);
    let sabotage = async {
        let steps = workload.steps_left().div_ceil(3 * faults.len());
        let mut settled = saboteur.settle().await;
        for &fault in &faults {
            world.is_night.send_replace(rng.bool());
            tokio::join!(workload.play(world, steps), saboteur.begin(fault));
            workload.play(world, steps).await;
            tokio::join!(workload.play(world, steps), saboteur.end(fault));
            let before = std::mem::replace(&mut settled, saboteur.settle().await);
            world.record.lock().gaps.extend(fault.loses_history().then(|| before..Timestamp::now()));
        }
        world.is_night.send_replace(false);
        world.last_pod.set(workload::marker(world).await).unwrap();
    };
    tokio::select! {
        () = sabotage => {}
        _ = &mut subscribers => unreachable!("they wait for the last pod"),
    }
    let have_caught_up = tokio::time::timeout(PATIENCE, subscribers).await.is_ok();

    let record = world.record.lock();
    println!("seed {seed}: {} pods, {} faults\n{:#?}", record.lives.len(), faults.len(), tally(&record));
    let breaches = PROMISES.iter().filter_map(|(promise, check)| Some(format!("{promise}: {}", check(&record).err()?)));
    let breaches = Vec::from_iter(breaches);
    assert!(breaches.is_empty() && have_caught_up, "caught up: {have_caught_up}; breaches: {breaches:#?}");
}

/// How the pods ended for the witness, and what all subscribers went through.
fn tally(record: &Record) -> BTreeMap<String, usize> {
    let last_versions: HashMap<_, _> = record.histories[0].tasks().map(|(_, task)| (&task.uid, task)).collect();
    let endings = record.lives.iter().map(|(uid, life)| {
        let verdict = match last_versions.get(uid).map(|task| outcome(task)) {
            Some(verdict) if verdict == life.ending => "the true verdict",
            Some((TaskState::Lost, _)) => "LOST",
            Some((state, _)) if state.is_terminal() => "another verdict",
            Some(_) => "no verdict",
            None => "never seen",
        };
        format!("pods {}: {verdict}", if record.vanished_in_gap(life) { "deleted in a gap" } else { "with history" })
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
    endings.chain(entries).for_each(|what| *counts.entry(what).or_default() += 1);
    counts
}
